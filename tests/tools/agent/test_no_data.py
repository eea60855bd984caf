"""Time with no data is unknown, and never idle. The GPU is simulated."""

import os
import signal

import kinestream

from tests.support import eventually
from tests.traces import Trace

# Busy for all but a moment of each step, whoever holds CUPTI.
STEADY = """
    import time, kinestream

    def train(steps):
        for _ in range(steps):
            for _ in range(KERNELS):
                sim.launch("gemm", ns=50_000_000 // KERNELS)
            sim.wait()
            kinestream.step()
"""


def device_in(path, **selection):
    report = kinestream.report(path, **selection)
    (process,) = [process for process in report["processes"] if process["devices"]]
    return report, process, process["devices"][0]


def readings_of(job):
    """From the store's digests, from its exact activities, and from the trace files."""
    first_ns = kinestream.report(job.folder)["start_ns"]
    (window,) = job.folder.glob("*Z")
    return [device_in(job.folder), device_in(job.folder, start=first_ns + 1), device_in(window)]


def test_gpu_is_not_idle_once_its_data_has_ended(simulate):
    ending = '\n    train(20); sim.collector.ks_stand_down(b"torch.profiler"); train(60)'
    job = simulate(STEADY.replace("KERNELS", "1") + ending).succeeds()
    assert "an unknown number (cupti gpu_data_stopped, from " in job.stderr
    for report, process, device in readings_of(job):
        split = device["split_ns"]
        assert split["idle"] < split["busy"]
        assert [loss["reason"] for loss in report["dropped"]] == ["gpu_data_stopped"]
        assert sum(line["total_ns"] for line in device["lines"]) <= split["idle"]
        assert [bool(step["split_ns"]) for step in process["steps"]][21:] == [False] * 59
        assert all(step["split_ns"]["busy"] for step in process["steps"][:19])


def test_gpu_whose_data_goes_on_is_idle_for_as_long_as_it_has_no_work(cli, tmp_path):
    trace = Trace()
    for start_us in (*range(50_000, 1_050_000, 50_000), 4_050_000):
        trace.launch("aten::mm", "gemm", start_us, 50_000)
    replay = cli("replay", trace.write(tmp_path / "idle.json"), "--speed", "max").succeeds()
    assert "gpu_data_stopped" not in replay.stderr
    for report, _, device in readings_of(replay):
        assert device["split_ns"]["busy"] == 21 * 50_000_000 and not report["dropped"]
        assert device["split_ns"]["idle"] == 3 * 10**9


def test_time_in_which_records_were_dropped_is_unknown_and_blames_nothing(simulate, tmp_path):
    (tmp_path / "small.conf").write_text("ACTIVITIES_MAX_GPU_BUFFER_SIZE_MB=1")
    script = STEADY.replace("KERNELS", "2500") + (
        "\n    train(10); sim.flush(); sim.checkpoint(); train(80)"
        "\n    sim.checkpoint(); train(10); sim.checkpoint()"
    )
    job = simulate(script, "--config", "small.conf")
    job.line()
    eventually(lambda: job.metric("activities_total", kind="kernel") > 0)
    os.kill(agent := job.agent_pid, signal.SIGSTOP)
    job.tell()
    job.line()
    os.kill(agent, signal.SIGCONT)
    job.tell()
    eventually(lambda: job.metric("gpu_unknown_seconds_total") > 1)
    job.succeeds()
    for report, _, device in readings_of(job):
        kernels_ns = report["kernels"][0]["total_ns"]
        assert device["unknown_ns"] >= 100 * 50_000_000 - kernels_ns > 10**9
        assert sum(device["idle_ns"].values()) == device["split_ns"]["idle"]
        assert sum(line["total_ns"] for line in device["lines"]) <= device["split_ns"]["idle"]
        assert "Unknown (no data)" in str(report)


def test_each_of_a_million_distinct_span_names_arrives_or_is_counted(run):
    job = run(
        """
        import kinestream
        letters = str.maketrans("0123456789", "ghijklmnop")
        for number in range(1_000_000):
            with kinestream.span(f"span_{number}".translate(letters)):
                pass
        """,
        *("--activities", "user_annotation", "--stack-hz", 0),
    ).succeeds()
    report = kinestream.report(job.folder)
    assert all(loss["count"] for loss in report["dropped"])
    in_the_job = sum(loss["count"] for loss in report["dropped"] if loss["stage"] == "collector")
    assert report["activities"] + in_the_job == 1_000_000
    assert sum(span["count"] for span in report["spans"]) == report["activities"]
