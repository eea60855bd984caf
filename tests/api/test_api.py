"""The Python API, typed metadata and trace IDs, through real child processes."""

import json
import math
import subprocess
import sys
import textwrap

import kinestream as api
import pytest

from tests.support import JOBS, Traces
from tests.traces import Trace

VALUES = {
    "shard": 3,
    "low": -(2**63),
    "high": 2**64 - 1,
    "path": "a",
    "looks_odd": "NaN",
    "ratio": 0.5,
    "whole": 2.0,
    "hot": True,
    "dims": [2, 3],
    "Input Dims": [[2, 3], []],
    "nothing": None,
}


def typed(values):
    return json.dumps(values, sort_keys=True, default=float)


def test_values_keep_their_types_in_files_on_the_socket_and_in_tail(run, kinestream):
    script = f"""
        import kinestream, numpy
        raw = kinestream.RawJson('{{"a": [1, null]}}')
        with kinestream.span("load", **{VALUES!r}, raw=raw, name=numpy.float32(1.5)):
            kinestream.mark("odd", nan=float("nan"), low=float("-inf"), nested=[float("inf")])
            kinestream.counter("loss", 0.25)
    """
    job = run(script, "--linger", 50)
    job.says("serving for")
    expected = VALUES | {"raw": {"a": [1, None]}, "name": 1.5}
    traces = job.traces()
    args = traces.of("user_annotation")[0]["args"]
    assert args.pop("External id") and typed(args) == typed(expected)
    assert traces.of("instant")[0]["args"].items() >= {"nan": "NaN", "nested": ["Infinity"]}.items()
    assert [(event["ph"], event["args"]) for event in traces.of("counter")] == [
        ("C", {"value": 0.25})
    ]

    with api.subscribe(job.url, history=True) as stream:
        seen = {one.name: one for batch in stream for one in batch}
    assert typed(seen["load"].metadata) == typed(expected)
    assert math.isnan(seen["odd"].metadata["nan"]) and seen["odd"].metadata["low"] == -math.inf
    tail = kinestream("tail", job.url, "--history", "--name", "lo?d").succeeds()
    assert typed(json.loads(tail.stdout)["metadata"]) == typed(expected)
    job.stop()


def test_wrong_type_for_a_catalog_field_is_a_warning_in_a_job_and_an_error_outside(run):
    script = """
        import kinestream
        loop = []
        loop.append(loop)
        for _ in range(3):
            with kinestream.span("s", kept=1, loop=loop, correlation=1, **{"Group size": "two"}):
                pass
        with kinestream.span("large", text="x" * 100_000):
            pass
    """
    job = run(script, PYTHONWARNINGS="error").succeeds()
    assert job.stderr.count("metadata field 'Group size' must be a signed 64-bit integer") == 1
    assert "'loop' was left out" in job.stderr and "over 64 KiB" in job.stderr
    assert job.traces().of("user_annotation", name="s")[0]["args"].keys() == {"External id", "kept"}
    assert len(job.traces().of("user_annotation")) == 4

    wrong = api.Activity(api.Kind.KERNEL, "kernel", 1, 2, metadata={"grid": "big"})
    with pytest.raises(api.MetadataTypeError, match="'grid' must be a list of integers"):
        api.Shipment.of(api.Process(1), [wrong])


def test_every_field_that_the_collector_writes_is_in_the_catalog(simulate):
    script = """
        import train
        train.train_step()
        sim.graph_launch("node", 1), sim.memcpy(8, peer=1), sim.memset(8)
        sim.gpu.standin_sync(1, 1, 1)
    """
    job = simulate(script, "--record-shapes").succeeds()
    written = {key for event in job.traces().events if event["ph"] == "X" for key in event["args"]}
    assert len(written) > 20 and written <= api.CATALOG.keys()


DECORATED = """
    import asyncio, sys, kinestream

    @kinestream.span("plain")
    def countdown(n):
        return n and countdown(n - 1)

    @kinestream.span("coroutine")
    async def wait():
        await asyncio.sleep(0)
        return [item async for item in stream()][0]

    @kinestream.span("async generator")
    async def stream():
        yield 1
        kinestream.mark("inside")

    @kinestream.span("generator")
    def items():
        yield 2

    try:
        with kinestream.span("raising \\0 \\ud800"):
            raise KeyError
    except KeyError:
        print(countdown(2), asyncio.run(wait()), list(items()), countdown.__name__)
    kinestream.counter("c", 1), kinestream.step()
    print({"numpy", "trio"} & sys.modules.keys())
"""


def test_span_decorates_any_function_and_does_nothing_when_not_profiled(run):
    alone = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(DECORATED)], capture_output=True, text=True
    )
    job = run(DECORATED).succeeds()
    assert (alone.stdout, alone.stderr) == (job.stdout, "") == ("0 1 [2] countdown\nset()\n", "")
    spans = job.traces().of("user_annotation")
    assert [span["name"] for span in spans[2:]] == [
        *["plain"] * 3,
        "coroutine",
        "async generator",
        "generator",
    ]
    assert spans[-2]["start_ns"] < job.traces().of("instant")[0]["start_ns"] < spans[-2]["end_ns"]


@pytest.mark.parametrize(
    "script",
    [
        "import train\nfor _ in range(3): train.train_step()",
        "import kinestream\nfor _ in range(3): kinestream.step()",
    ],
    ids=["optimizer", "step"],
)
def test_steps_get_profiler_step_spans(run, script):
    spans = run(script).succeeds().traces().of("user_annotation")
    steps = [span for span in spans if "ProfilerStep" in span["name"]]
    assert [span["name"] for span in steps] == [f"ProfilerStep#{n}" for n in range(3)]
    assert [span["start_ns"] for span in steps[1:]] == [span["end_ns"] for span in steps[:-1]]


def test_profile_works_twice_in_one_interpreter_and_leaves_nothing_behind(start, tmp_path):
    script = """if True:
        import os, subprocess, sys, kinestream, train
        before = dict(os.environ)
        train.torch.zeros(1)
        with kinestream.profile(trace_dir="first", trace_id="given") as first:
            first.trace_id, first.group_trace_id = "loses", "set"
            with kinestream.profile():
                train.torch.ones(1)
            first.pause()
            train.torch.eye(1)
            first.resume()
            subprocess.run([sys.executable, "-c", "import kinestream; kinestream.mark('child')"])
            outliving = kinestream.span("outliving")
            outliving.__enter__()
        outliving.__exit__(None, None, None)
        train.torch.rand(1)
        second = kinestream.profile(trace_dir="second", activities=["cpu_op"]).start()
        train.torch.ones(2)
        second.stop()
        try:
            kinestream.profile(sink="no_such_module:sink").start()
        except kinestream.KinestreamError as error:
            print(error)
        print(first.trace_id, second.trace_id, os.environ == before)
    """
    job = start(sys.executable, "-c", script, PYTHONPATH=JOBS).succeeds()
    complaint, ids = job.stdout.splitlines()
    first, second = Traces(tmp_path / "first"), Traces(tmp_path / "second")
    assert "cannot load the sink no_such_module:sink" in complaint
    assert ids == f"given {second.files[0]['trace_id']} True"
    assert {(trace["trace_id"], trace["group_trace_id"]) for trace in first.files} == {
        ("given", "set")
    }
    ops = ["aten::ones", "aten::empty", "aten::fill_"]
    assert first.names("cpu_op", "instant", "user_annotation") == [*ops, "child", "outliving"]
    assert second.names("cpu_op", "user_annotation", "python_gc") == ops


def test_a_later_profile_has_the_gpu_work_of_its_first_moment(start, build_standin, tmp_path):
    script = """if True:
        import kinestream, sim
        for name in ("first", "second"):
            with kinestream.profile(trace_dir=name):
                sim.init()
                sim.launch(name)
                sim.wait()
            sim.launch("between")
    """
    libcupti = build_standin()
    start(sys.executable, "-c", script, PYTHONPATH=JOBS, KINESTREAM_LIBCUPTI=libcupti).succeeds()
    for name in ("first", "second"):
        assert Traces(tmp_path / name).names("kernel") == [name]


def test_trace_ids_reach_files_greeting_metrics_and_observers(kinestream, tmp_path):
    (tmp_path / "ids.conf").write_text('REQUEST_TRACE_ID=a "b"\n')
    ranks = 'for rank in 0 1; do RANK=$rank "$0" -c "import nvtx; nvtx.mark(\'m\')"; done'
    options = "--config", "ids.conf", "--observer", "jsonl", "--linger", 50
    job = kinestream("run", *options, "--", "sh", "-c", ranks, sys.executable)
    job.says("serving for")
    greeting = job.viewer().messages[0]
    ids = {"trace_id": 'a "b"', "group_trace_id": greeting["group_trace_id"]}
    assert len(ids["group_trace_id"]) == 32 and job.metric("session_info", **ids) == 1
    assert {trace["distributedInfo"]["rank"] for trace in job.traces().files} == {0, 1}
    assert all(ids.items() <= one.items() for one in (greeting, *job.traces().files))
    job.stop()
    events = map(json.loads, (job.folder / "events.jsonl").read_text().splitlines())
    assert [event["data"] for event in events if event["type"] == "trace_ids"] == [ids]


def test_ranks_with_an_agent_each_share_a_group_id(cli, tmp_path):
    path = Trace().add("cpu_op", "op", 1, 1).write(tmp_path / "trace.json")

    def ids_of(rank, port):
        meeting = {"RANK": rank, "MASTER_ADDR": "localhost", "MASTER_PORT": port}
        cli("replay", path, "--trace-dir", f"{rank}-{port}", **meeting).succeeds()
        (trace,) = Traces(tmp_path / f"{rank}-{port}").files
        return trace["trace_id"], trace["group_trace_id"]

    first, second, other_job = ids_of(0, 1), ids_of(1, 1), ids_of(0, 2)
    assert first[0] != second[0] and first[1] == second[1] != other_job[1]
