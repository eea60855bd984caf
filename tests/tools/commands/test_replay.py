"""`kinestream replay` and `demo`."""

import json
import re
import shutil
import signal

import pytest

from tests.support import ROOT, shared, shared_tool


@pytest.mark.parametrize(
    "name",
    [
        "a100_ddp_nccl.json.gz",
        "h100_qwen.json.gz",
        "b200_eager_overlap.json.gz",
        "rtx5080_cudagraph_manual.json",
    ],
)
def test_real_trace_replays_with_no_fault(cli, name):
    path = shared(f"traces/{name}")
    replay = cli("replay", path, "--speed", "max").succeeds()
    assert shared_tool("check_trace").check(replay.folder, path)[0] == []


def test_metrics_equal_plain_sums_over_a_real_trace(kinestream):
    path = shared("traces/b200_eager_overlap.json.gz")
    checker = shared_tool("check_trace")
    slices = checker.slices_of(checker.parse(checker.read_text(path)))
    kernels = [one for one in slices if one.category == "kernel"]
    busy_ns = reached_ns = 0
    for one in sorted(
        (s for s in slices if s.category in checker.GPU_WORK), key=lambda s: s.start_ns
    ):
        busy_ns += max(one.end_ns - max(one.start_ns, reached_ns), 0)
        reached_ns = max(reached_ns, one.end_ns)

    replay = kinestream(
        "replay", path, "--speed", "max", "--no-trace", "--linger", 80, "--trace-id", "t"
    )
    replay.says("serving for")
    assert replay.metric("kernel_duration_seconds_count") == len(kernels)
    assert len(replay.samples("kernel_duration_seconds_count")) == len(
        {one.name for one in kernels}
    )
    kernel_seconds = sum(one.end_ns - one.start_ns for one in kernels) / 1e9
    assert replay.metric("kernel_duration_seconds_sum") == pytest.approx(kernel_seconds, abs=1e-12)
    assert replay.metric("gpu_busy_seconds_total") == busy_ns / 1e9
    assert replay.metric("session_info", trace_id="t") == 1
    assert replay.stop().status == 0
    assert not replay.folder.exists()


def write_trace(folder, events):
    (folder / "trace.json").write_text(json.dumps({"traceEvents": events}))
    return folder / "trace.json"


def test_unknown_category_and_typed_arguments_are_kept(cli, tmp_path):
    args = {
        "n": -3,
        "big": 2**64 - 1,
        "x": 0.5,
        "on": True,
        "s": "1",
        "list": [[1], []],
        "o": {"a": None},
    }
    event = {
        "ph": "X",
        "cat": "mine",
        "name": "n",
        "pid": 1,
        "tid": 2,
        "ts": 5.001,
        "dur": 0.002,
        "args": args,
    }
    replay = cli("replay", write_trace(tmp_path, [event])).succeeds()
    (written,) = replay.traces().of("mine")
    assert (written["start_ns"], written["end_ns"]) == (5001, 5003)
    assert json.dumps(written["args"], default=float) == json.dumps(args)


def test_files_roll_by_time_into_window_folders(cli, tmp_path):
    events = [
        {"ph": "X", "cat": "cpu_op", "name": f"{s}", "pid": 9, "tid": 9, "ts": s * 10**6, "dur": 1}
        for s in range(6)
    ]
    replay = cli("replay", write_trace(tmp_path, events), "--speed", "max", "--roll-seconds", 2)
    traces = replay.succeeds().traces()
    assert [str(path.relative_to(replay.folder)) for path in traces.paths] == [
        f"19700101T00000{second}.000001Z/replay-rank0-9.pt.trace.json.gz" for second in (0, 2, 4)
    ]
    assert [trace["kinestream_counts"]["activities"] for trace in traces.files] == [2, 2, 2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_demo_is_labelled_simulated_and_drains_on_a_signal(kinestream, number):
    demo = kinestream("demo", "--simulated")
    viewer = demo.viewer()
    viewer.wait_for(lambda: viewer.activities("gpu_user_annotation"))
    assert demo.metric("session_info", simulated="true") == 1
    demo.process.send_signal(number)
    traces = demo.succeeds().traces()
    assert "simulated GPU" in demo.stderr
    assert all(trace["kinestream"]["simulated"] for trace in traces.files)
    written = sum(trace["kinestream_counts"]["activities"] for trace in traces.files)
    assert written == len(viewer.until_end().activities()) == viewer.messages[-1]["activities"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["kinestream-traces"],
        [".", "--observer", "jsonl", "--config", "../capture.conf"],
        ["../link", "--trace-dir", "kinestream-traces", "--keep-mb", 0.01],
    ],
)
def test_an_input_is_never_written_to_or_deleted(cli, tmp_path, arguments):
    folder = tmp_path / "work"
    shutil.copytree(ROOT / "tests/release/files/window", folder / "kinestream-traces")
    (tmp_path / "link").symlink_to(min(folder.rglob("*.gz")))
    (tmp_path / "capture.conf").write_text("ACTIVITIES_DURATION_SECS=1")

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before = contents()
    replay = cli("replay", "--speed", "max", *arguments, cwd=folder).succeeds()
    assert contents() == before
    assert "writing no files, because kinestream-traces overlaps the input" in replay.stderr
    assert re.search(r"[1-9]\d* activities", replay.stderr)
