"""Lines of code in `report` and `diff`, from files that have Python's calls."""

import gzip
import json
from collections import Counter

import kinestream as api
import numpy as np
import pytest

from tests.support import shared


def trace(path, folder, loading_ms):
    """Ten steps as torch.profiler writes them with `with_stack`, and a start-up that is no step."""
    events = []

    def add(category, name, start_ms, length_ms, pid=1, **args):
        place = {"pid": pid, "tid": 1, "ts": 1000 * start_ms, "dur": 1000 * length_ms}
        events.append({"ph": "X", "cat": category, "name": name, "args": args} | place)

    add("python_function", f"{folder}/train.py(1): <module>", 0, 100_000)
    for number in range(11):
        at, waited = number * 1000, loading_ms if number else 900
        add("user_annotation", f"ProfilerStep#{number}", at, 1000)
        add("python_function", f"{folder}/train.py(12): load", at + 1, waited - 1)
        add("python_function", "<built-in method read of X object at 0x7f>", at + 1, waited - 1)
        for ids, start, length in (
            (2 * number + 1, at, 1),
            (2 * number + 2, at + waited, 1000 - waited),
        ):
            add("cuda_runtime", "cudaLaunchKernel", start, 0, correlation=ids)
            add("kernel", "gemm", start, length, 0, correlation=ids, device=0, stream=1)
    path.write_text(json.dumps(events))
    return path


def test_diff_gives_the_change_per_step_by_line_across_checkouts(kinestream, tmp_path):
    sides = trace(tmp_path / "a.json", "/old", 10), trace(tmp_path / "b.json", "/new", 40)
    (line,) = json.loads(kinestream("diff", *sides, "--json").succeeds().stdout)["lines"]
    assert (line["label"], line["before_ns"], line["after_ns"]) == ("load (train.py:12)", 9e6, 39e6)
    (line,) = api.report(sides[1], steps="2-3")["processes"][0]["devices"][0]["lines"]
    assert (line["total_ns"], line["innermost"]["label"]) == (78e6, "read")


def test_a_flame_graph_never_replaces_an_input(kinestream, tmp_path):
    before = (path := trace(tmp_path / "a.json", "/old", 10)).read_bytes()
    refused = kinestream("report", ".", "--flame", "a.json").finish()
    assert "would overwrite an input" in refused.stderr and path.read_bytes() == before


def test_a_real_traces_idle_time_goes_to_the_frames_that_a_plain_search_finds():
    path = shared("traces/h100_qwen.json.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    launches = {
        e["args"]["correlation"]: e["ts"] for e in events if e.get("cat", "")[:5] == "cuda_"
    }
    work = [e for e in events if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    own = [e for e in events if e.get("cat") == "python_function" and e["name"].startswith("moca/")]
    expected, free_us = Counter(), None
    for one in sorted(work, key=lambda e: e["ts"]):
        launched_us = min(launches.get(one["args"]["correlation"], 0), one["ts"])
        for at_us in np.arange(free_us or launched_us, launched_us, 0.5):
            around = [e for e in own if e["ts"] <= at_us < e["ts"] + e["dur"]]
            expected[max(around, key=lambda e: e["ts"])["name"]] += 500
        free_us = max(free_us or 0, one["ts"] + one["dur"])
    lines = api.report(path)["processes"][0]["devices"][0]["lines"]
    found = {f"{one['file']}({one['line']}): {one['function']}": one["total_ns"] for one in lines}
    heaviest, time_ns = expected.most_common(1)[0]
    assert next(iter(found)) == heaviest and found[heaviest] == pytest.approx(time_ns, rel=0.02)
