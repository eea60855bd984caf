"""Our files in the programs that people open them with."""

import json
import shutil
import subprocess
import sys

import kinestream as api
import pytest

from tests.browsing import Tab
from tests.support import SHARED, require, shared, shared_tool, trace_paths

REAL_TRACES = sorted(str(path.relative_to(SHARED)) for path in SHARED.glob("traces/**/*.json*"))


def in_perfetto(paths):
    """The number of slices that it loaded. Any import error or dropped slice fails."""
    require(shutil.which("node"), "node")
    command = [sys.executable, "-B", shared("tools/perfetto_check.py"), *paths]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return sum(json.loads(line[line.index("{") :])["slice"] for line in done.stdout.splitlines())


@pytest.mark.parametrize("name", REAL_TRACES or ["traces"])
def test_real_trace_replays_rolled_and_our_output_replays_to_itself(cli, tmp_path, name):
    original, checker = shared(name), shared_tool("check_trace")
    cli(
        "replay", original, "--speed", "max", "--roll-seconds", 0.05, "--trace-dir", "rolled"
    ).succeeds()
    cli("replay", "rolled", "--speed", "max", "--trace-dir", "again").succeeds()
    written = []
    for folder in ("rolled", "again"):
        faults, slices = checker.check(tmp_path / folder, original)
        assert faults == []
        written.append(
            sorted(
                (one.identity, json.dumps(one.args, sort_keys=True, default=float))
                for one in slices
            )
        )
    assert written[0] == written[1]
    assert in_perfetto(trace_paths(tmp_path / "again")) >= len(slices)


def test_overlapping_kernels_are_all_visible_and_busy_time_is_their_union(kinestream, tmp_path):
    kernels = [
        {"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "ts": 10 * n, "dur": 25}
        for n in range(20)
    ]
    (tmp_path / "t.json").write_text(json.dumps(kernels))
    replay = kinestream("replay", "t.json", "--linger", 50)
    replay.says("serving for")
    assert replay.metric("gpu_busy_seconds_total") == 215e-6
    assert len({kernel["tid"] for kernel in replay.stop().traces().of("kernel")}) == 3
    assert in_perfetto(trace_paths(replay.folder)) == 20


def test_ops_a_nanosecond_apart_keep_their_order_in_the_browser(kinestream, tmp_path, page):
    year_us = 365 * 86400 * 10**6
    events = ",".join(
        f'{{"ph":"X","cat":"cpu_op","name":"{n}","pid":1,"tid":1,"ts":{year_us}.00{n},"dur":0.001}}'
        for n in (2, 0, 1)
    )
    (tmp_path / "t.json").write_text(
        f'{{"baseTimeNanoseconds":1700000000000000000,"traceEvents":[{events}]}}'
    )
    replay = kinestream("replay", "t.json", "--linger", 50)
    replay.says("serving for")
    spans = Tab(page, replay.url).until("""timeline.near.at(-1)?.lanes[0]?.items.map(
        ({ label, start }) => [label, start - camera.held.start])""")
    assert spans == [["0", 0], ["1", 1], ["2", 2]]
    assert replay.stop().traces().names("cpu_op") == ["0", "1", "2"]


def test_hta_breakdowns_of_our_copy_equal_those_of_the_original(cli, tmp_path, hta):
    from pandas.testing import assert_frame_equal

    original = shared("traces/a100_ddp_nccl.json.gz")
    (tmp_path / "original").mkdir()
    shutil.copy(original, tmp_path / "original")
    (window,) = cli("replay", original, "--speed", "max").succeeds().folder.glob("*Z")
    theirs, ours = hta(tmp_path / "original"), hta(window)
    # HTA holds times as doubles, whose last digits depend on the base time.
    same = {"check_exact": False, "rtol": 1e-6}
    assert_frame_equal(
        *(one.get_temporal_breakdown(visualize=False) for one in (theirs, ours)), **same
    )
    for frames in zip(
        *(one.get_gpu_kernel_breakdown(visualize=False) for one in (theirs, ours)), strict=True
    ):
        assert_frame_equal(*frames, **same)


def test_live_single_gpu_script_with_no_rank_opens_in_hta_and_perfetto(on_cuda, hta):
    script = """
        import sim, torch
        torch.set_default_device("cuda")
        import train
        for _ in range(3):
            with torch.cuda.nvtx.range("step"):
                train.train_step()
        sim.gpu.standin_overhead()
    """
    job = on_cuda(script, "--roll-seconds", 10**6).succeeds()
    (window,) = job.folder.glob("*Z")
    analysis = hta(window)
    assert analysis.t.get_iterations(0) == [0, 1, 2]
    assert analysis.get_temporal_breakdown(visualize=False)["compute_time(us)"][0] > 0
    faults, slices = shared_tool("check_trace").check(job.folder)
    assert faults == [] and in_perfetto(trace_paths(job.folder)) >= len(slices)


@pytest.mark.parametrize(
    "name",
    [
        *("a100_alexnet_false_ids.json.gz", "a100_ddp_nccl.json.gz", "a100_event_sync.json.gz"),
        *("b200_eager_overlap.json.gz", "dlrm_8_ranks/rank3.json.gz", "h100_bert_small.json.gz"),
        *("h100_qwen.json.gz", "rtx5080_cudagraph_manual.json"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_time_split_and_overlap_are_within_a_point_of_htas(tmp_path, hta, name):
    shutil.copy(shared(f"traces/{name}"), tmp_path)
    (process,) = (report := api.report(tmp_path, top=1000))["processes"]
    split, theirs = process["devices"][0]["split_ns"], hta(tmp_path)
    # HTA knows only NCCL as communication, and counts any other as compute.
    split["compute"] += sum(
        one["total_ns"]
        for one in report["kernels"]
        if one["class"] == "communication" and "nccl" not in one["name"]
    )
    shares = theirs.get_temporal_breakdown(visualize=False).iloc[0]
    for part in ("idle", "compute"):
        ours = 100 * split[part] / (split["busy"] + split["idle"])
        assert ours == pytest.approx(shares[f"{part}_time_pctg"], abs=1)
    if split["communication"]:
        overlap = theirs.get_comm_comp_overlap(visualize=False).comp_comm_overlap_pctg[0]
        ours = 100 * (1 - split["exposed_communication"] / split["communication"])
        assert ours == pytest.approx(overlap, abs=1)
