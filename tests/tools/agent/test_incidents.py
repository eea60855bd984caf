"""Faults planted in a real profiled process, on the simulated GPU."""

import os
import signal

from tests.support import Traces, eventually

TRAINING = """
    import gc, time, sim, torch
    with torch.device("cuda"):
        import train

    class Data(torch.utils.data.Dataset):
        delay = 0
        def __len__(self):
            return 8
        def __getitem__(self, at):
            time.sleep(self.delay)
            return at

    def epoch():
        for _ in torch.utils.data.DataLoader(Data()):
            train.train_step()

    train.train_step()
    counted = train.optimizer.state[train.model[0].weight]["step"]
    while fault := sim.checkpoint(int(counted)):
        exec(fault)
        train.train_step()
"""


def test_slow_loader_long_collection_and_slow_step_are_each_named(on_cuda, report_on):
    # Steps take milliseconds here, so a factor this high keeps a busy test machine out of it.
    options = "--observer", "jsonl", "--slow-step-factor", 20
    job = on_cuda(TRAINING, *options)
    job.line()

    def plant(fault):
        """Returns how many more seconds of idle time each cause has afterwards."""

        def causes():
            job.tell("pass")
            steps = int(job.line())  # with step 0, which the metric leaves out
            eventually(lambda: job.metric("step_duration_seconds_count") >= steps - 1)
            return {one.labels["cause"]: one.value for one in job.samples("gpu_idle_seconds_total")}

        before = causes()
        job.tell(fault), job.line()
        eventually(lambda: job.metric("activities_total", kind="instant") >= len(planted))
        return {cause: seconds - before[cause] for cause, seconds in causes().items()}

    planted, mark = [], "; import kinestream; kinestream.mark('done')"
    planted.append("Data.delay = 0.1; epoch(); Data.delay = 0" + mark)
    grown = plant(planted[-1])
    assert 0.8 <= grown["data_loading"] < 3

    planted.append(
        "gc.disable(); junk = [[] for _ in range(10**6)]; began = time.time(); gc.collect(); "
        "open('gc', 'w').write(str(time.time() - began)); gc.enable()" + mark
    )
    grown, collecting = plant(planted[-1]), float((job.folder.parent / "gc").read_text())
    assert grown["gc"] > 0.8 * collecting and grown["data_loading"] == 0

    job.tell(
        "[epoch() for _ in range(5)]; scope = torch.profiler.record_function('save checkpoint'); "
        "scope.__enter__(); time.sleep(3); scope.__exit__(None, None, None)"
    )
    job.line()
    (slow,) = eventually(lambda: job.incidents(name="save checkpoint"))
    assert slow["type"] == "slow_step"
    assert slow["end_ns"] - slow["start_ns"] > 3e9
    assert job.metric("span_gpu_idle_seconds_total", span="save checkpoint") >= 3
    job.succeeds()

    report = report_on(job.folder)
    assert slow["text"].split(";")[0] in [one["text"].split(";")[0] for one in report["incidents"]]
    assert report["processes"][0]["devices"][0]["idle_ns"]["data_loading"] >= 0.8e9


def test_slow_step_saves_the_flight_recorder(simulate):
    script = """
        import time, kinestream
        for step in range(12):
            with kinestream.span("evaluate" if step == 10 else "train"):
                time.sleep(1.5 if step == 10 else 0.001)
                sim.launch("kernel")
            kinestream.step()
    """
    job = simulate(script, "--observer", "jsonl").succeeds()
    (slow,) = job.incidents("slow_step", step=10, cause="annotation", name="evaluate")
    (step,) = job.traces().of("user_annotation", name="ProfilerStep#10")
    assert (slow["start_ns"], slow["end_ns"]) == (step["start_ns"], step["end_ns"])
    assert slow["details"]["time_ns"] >= 1.45e9
    assert slow["text"] in job.stderr
    assert "evaluate" in Traces(job.folder / "captures" / "slow-step").names("user_annotation")


def test_stuck_launch_is_a_hang_with_its_place_and_a_captured_launch_is_none(simulate):
    script = """
        sim.launch("gemm")
        with sim.annotation("capture"), sim.Graph():
            for _ in range(100):
                sim.launch("captured")
            sim.checkpoint()
        for per_buffer in (0, 1):
            sim.flush()
            sim.set_knobs(stuck=1, buffer_records=per_buffer)
            with sim.annotation("backward"):
                with sim.op("c10d::allreduce_"):
                    sim.launch("ncclDevKernel_AllReduce")
                with sim.op("aten::item"):
                    sim.checkpoint()
            sim.set_knobs(stuck=0)
            sim.checkpoint()
    """
    job = simulate(script, "--hang-seconds", 1, "--observer", "jsonl")
    job.line()
    eventually(lambda: job.metric("span_gpu_idle_seconds_total", span="capture") > 1.5)
    assert not job.incidents() and not (job.folder / "captures").exists()
    job.tell()
    for count in (1, 3):
        job.line()
        eventually(lambda count=count: len(job.incidents()) == count)
        eventually(lambda: job.metric("hang_seconds") >= 1)
        job.says("hang: saved the flight recorder")
        job.tell(), job.line()
        eventually(lambda count=count: len(job.incidents()) == count + 1)
        job.tell()
    job.succeeds()
    hidden, ended, known, _ = job.incidents()
    for hang in (hidden, known):
        (thread,) = hang["details"]["threads"]
        assert [one["name"] for one in thread["spans"]] == ["backward", "aten::item"]
        assert hang["details"]["cause"] == "gpu"
    # The launch's record shares the stuck kernel's buffer the first time, and not the second.
    assert (hidden["details"]["launch"], hidden["details"]["ops"]) == (None, ["c10d::allreduce_"])
    assert known["details"]["launch"]["op"] == "c10d::allreduce_"
    assert ended["type"] == "hang_ended" and "GPU work has not finished" in job.stderr
    (saved,) = Traces(job.folder / "captures" / "hang").of("cpu_op", name="aten::item")
    assert saved["args"]["unfinished"]


def test_stopped_process_is_a_hang(run):
    job = run(
        "import kinestream, os; kinestream.mark('up'); print(os.getpid(), flush=True); input()",
        *("--hang-seconds", 2, "--observer", "jsonl"),
    )
    pid = int(job.line())
    eventually(lambda: job.metric("activities_total", kind="instant"))
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: job.incidents("hang", cause="silent"))
    os.kill(pid, signal.SIGCONT)
    eventually(lambda: job.incidents("hang_ended"))
    job.tell()
    job.succeeds()
