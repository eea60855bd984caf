"""A trace has the same report, however its whole numbers are written."""

import functools
import gzip
import random
import re
from pathlib import Path

import kinestream as api
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support import shared
from tests.traces import Trace

OURS = Path(__file__).parents[2] / "release" / "files"
SPELLINGS = ["{}", "{}.0", '"{}"', '"{}.0"']
# A text is matched only to be passed over.
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|-?[0-9][0-9.eE+-]*')


def respelled(text, spellings, seed):
    dice = random.Random(seed)

    def spell(found):
        is_whole = re.fullmatch("-?[0-9]+", found[0])
        return dice.choice(spellings).format(found[0]) if is_whole else found[0]

    return _TOKEN.sub(spell, text)


def report_of(folder, text):
    (folder / "t.json").write_text(text)
    return without_keys(dict(api.report(folder / "t.json")))


def without_keys(value):
    """Each reading gives its processes new ones."""
    if isinstance(value, dict):
        return {
            key: without_keys(own) for key, own in value.items() if key not in ("key", "process")
        }
    return list(map(without_keys, value)) if isinstance(value, list) else value


def made_up(folder):
    """With what the real ones lack: memory, a counter, and a period that was cut out."""
    trace = Trace().launch("aten::mm", "gemm", 1000, 8, op_args={"Input Dims": [[4, 5], [5, 6]]})
    trace.add("gpu_memcpy", "Memcpy HtoD", 1010, 2, pid=3, tid=7, device=0, stream=7, bytes=64)
    memory = {"Total Allocated": 512, "Bytes": 512, "Addr": 1 << 46, "Device Type": 1}
    point = {"pid": 100, "tid": 1, "ts": 995}
    trace.events.append(point | {"ph": "i", "name": "[memory]", "args": memory | {"Device Id": 2}})
    trace.events.append(point | {"ph": "C", "name": "queue", "args": {"depth": 3}})
    base_ns = 1_700_000_000_000_000_001
    ours = {"format": 1, "pid": 100, "job": "17", "period_ns": [base_ns, base_ns + 1_250_000]}
    ranks = {"rank": 3, "world_size": 4}
    header = {"baseTimeNanoseconds": base_ns, "kinestream": ours, "distributedInfo": ranks}
    return trace.write(folder / "made_up.json", **header)


@functools.cache
def original(name, folder):
    if name == "made up":
        path = made_up(folder)
    elif name.startswith("traces/"):
        path = shared(name)
    else:
        path = min((OURS / name).rglob("*.json.gz"))
    text = (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()).decode()
    return text, report_of(folder, text)


@pytest.mark.fuzz
@pytest.mark.parametrize(
    "name", ["made up", "window", "capture", "traces/a100_alexnet_false_ids.json.gz"]
)
@settings(max_examples=3, deadline=None)
@given(spellings=st.lists(st.sampled_from(SPELLINGS), min_size=2), seed=st.integers(0, 1000))
@example(spellings=["{}.0"], seed=0)
@example(spellings=['"{}"'], seed=0)
def test_the_report_is_the_same(tmp_path_factory, name, spellings, seed):
    text, expected = original(name, folder := tmp_path_factory.getbasetemp())
    assert report_of(folder, respelled(text, spellings, seed)) == expected


def test_the_numbers_mean_what_they_say_and_a_text_stays_one(tmp_path):
    report = report_of(tmp_path, respelled(made_up(tmp_path).read_text(), ['"{}"'], 0))
    (process,) = report["processes"]
    (device,) = process["devices"]
    assert (process["rank"], process["world_size"], process["job"]) == (3, 4, "17")
    assert (device["split_ns"]["busy"], device["split_ns"]["idle"]) == (10_000, 1_240_000)
    assert device["copies"][0]["bytes"] == 64
