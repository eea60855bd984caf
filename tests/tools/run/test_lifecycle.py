"""Whatever the job or the agent does, the job comes first."""

import os
import signal
import socket
import sys
import venv
from collections import Counter

from tests.support import JOBS, KINESTREAM, children_of, eventually


def test_four_forked_dataloader_workers_neither_hang_nor_duplicate(simulate):
    job = simulate("""
        import torch
        from torch.utils.data import DataLoader

        class Items(torch.utils.data.Dataset):
            def __len__(self):
                return 16

            def __getitem__(self, index):
                return torch.full((2,), index).cumsum(0)

        with torch.profiler.record_function("open at the fork"), sim.op("before the fork"):
            sim.launch("kernel")
            loader = DataLoader(Items(), num_workers=4, multiprocessing_context="fork")
            print(sum(int(batch[0, 0]) for batch in loader))
    """).succeeds()
    traces = job.traces()
    counts = Counter(traces.names("cpu_op", "user_annotation", "kernel"))
    assert job.stdout == "120\n"
    assert [
        counts[name] for name in ("open at the fork", "before the fork", "kernel", "aten::cumsum")
    ] == [1, 1, 1, 16]
    pids = {
        (path.parent.name == "helpers", trace["kinestream"]["pid"])
        for path, trace in zip(traces.paths, traces.files, strict=True)
    }
    assert Counter(is_helper for is_helper, _ in pids) == {True: 4, False: 1}


def test_spawn_exec_and_os_exit_lose_nothing(run):
    job = run("""
        import multiprocessing, os, pickle, sys, nvtx

        if __name__ == "__main__" and len(sys.argv) == 1:
            spawn = multiprocessing.get_context("spawn")
            child = spawn.Process(target=nvtx.mark, args=("spawned",))
            child.start()
            child.join()
            assert pickle.loads(pickle.dumps(os._exit)) is os._exit and os.execve in os.supports_fd
            nvtx.mark("before exec")
            os.execl(sys.executable, sys.executable, __file__, "again")
        elif __name__ == "__main__":
            nvtx.mark("before _exit")
            os._exit(5)
    """).finish()
    assert job.status == 5 and "was killed" not in job.stderr
    assert job.traces().names("instant") == ["spawned", "before exec", "before _exit"]


def test_thousands_of_short_lived_threads(simulate):
    job = simulate(
        """
        import threading

        def work():
            with sim.op("op"):
                sim.launch("kernel")

        for _ in range(3000):
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
    """,
        release="12.9",
    ).succeeds()
    assert job.traces().links() == [("kernel", "op")] * 3000


def test_job_in_another_environment_keeps_its_own_sitecustomize(run, tmp_path):
    venv.create(tmp_path / "other")
    (packages,) = (tmp_path / "other").glob("lib/*/site-packages")
    (packages / "sitecustomize.py").write_text("MINE = 'my own'")
    (packages / "torch.py").write_text("")  # not a PyTorch that we can build against
    script = """
        import importlib.util, sys, sitecustomize, torch
        print(sitecustomize.MINE, importlib.util.find_spec("trio"), "numpy" in sys.modules)
        print([entry for entry in sys.path if "collector/site" in entry])
    """
    job = run(script, python=tmp_path / "other" / "bin" / "python", PYTHONPATH="").succeeds()
    assert job.stdout == "my own None False\n[]\n"
    assert "no PyTorch ops" in job.stderr


def test_job_that_closes_every_descriptor_gets_none_of_our_bytes(simulate):
    job = simulate("""
        import os, socket
        sim.flush()
        os.closerange(3, 256)
        pairs = [socket.socketpair() for _ in range(8)]
        sim.launch("after closing")
        sim.flush()
        sim.flush()
        for end in (end for pair in pairs for end in pair):
            end.setblocking(False)
            try:
                print(end.recv(9))
            except BlockingIOError:
                pass
    """).succeeds()
    assert job.stdout == "" and job.traces().names("kernel") == ["after closing"]


FLOOD = """
    def resident_mb():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if "VmRSS" in line) / 1024

    sim.launch("warm")
    sim.flush()
    sim.checkpoint()
    before = resident_mb()
    for launch in range(1500):
        sim.graph_launch("node", 1000)
        # Or the figure is of how many buffers the stand-in has yet to hand back.
        sim.wait()
        sim.gpu.cuptiActivityFlushAll(0)
        # Names fill their own budget, and those of the kernels must be in it first.
        for number in range(60_000 * (launch == 100)):
            with sim.annotation(f"request {number} " + "x" * 200):
                pass
    sim.checkpoint(resident_mb() - before)
"""


def test_stopped_agent_costs_the_job_at_most_64_mib_and_every_drop_is_counted(simulate):
    job = simulate(FLOOD, "--no-trace", "--linger", 50)
    job.line()
    job.get("healthz")
    os.kill(job.agent_pid, signal.SIGSTOP)
    job.tell()
    assert 40 < float(job.line()) < 64
    os.kill(job.agent_pid, signal.SIGCONT)
    # A job that ends waits only so long, and declares the rest as lost without a count.
    eventually(lambda: job.metric("activities_total") + job.metric("dropped_total") > 1_560_000)
    job.tell()
    job.says("serving for")
    dropped = job.metric("dropped_total", stage="collector", reason="backlog_full")
    arrived = job.metric("activities_total") - job.metric(
        "activities_total", kind="gpu_user_annotation"
    )
    assert dropped > 0
    assert (
        arrived + job.metric("dropped_total", stage="sink:prometheus") + dropped
        == 2 + 60_000 + 1500 * 1001
    ), job.stderr
    assert job.stop().status == 0


def test_job_finishes_with_its_result_while_the_agent_stays_stopped(simulate):
    job = simulate(FLOOD + "    print('result')\n    raise SystemExit(7)", "--no-trace")
    job.line()
    os.kill(job.agent_pid, signal.SIGSTOP)
    job.finish()
    assert job.status == 7 and job.stdout.endswith("result\n")
    assert "could not finish sending; what it still held is missing" in job.stderr


def test_killed_agent_is_replaced_and_the_collector_resends_its_names(simulate):
    job = simulate(
        """
        with sim.annotation("all along"):
            while True:
                with sim.op("same op"):
                    sim.launch("same kernel")
                if not sim.checkpoint():
                    break
        print("result")
    """,
        "--roll-seconds",
        3600,
    )
    first = job.viewer()
    first.wait_for(lambda: first.activities("kernel"))
    os.kill(job.agent_pid, signal.SIGKILL)
    job.says("starting another")
    second = job.viewer()
    second.wait_for(lambda: second.batches)
    job.tell()
    (kernel,) = second.wait_for(lambda: second.activities("kernel"))
    assert (kernel.name, kernel.op, kernel.annotation) == ("same kernel", "same op", "all along")
    assert second.messages[0]["trace_id"] == first.messages[0]["trace_id"]
    assert job.succeeds().stdout.endswith("result\n")


def test_job_outlives_an_agent_that_is_gone_for_good(simulate, cli):
    job = simulate("sim.checkpoint(); sim.launch('unseen'); print('result')")
    job.line()
    job.get("healthz")
    os.kill(job.agent_pid, signal.SIGTERM)
    job.says("the job goes on unprofiled")
    assert job.succeeds().stdout == "result\n"
    for said in (job.stderr, cli("report", job.folder).succeeds().stdout):
        assert "dropped: an unknown number (agent stopped, from " in said


def test_killed_job_leaves_valid_traces_up_to_its_last_250_ms(simulate):
    job = simulate("""
        import os, time
        sim.checkpoint()
        with sim.annotation("never closed"):
            for _ in range(500):
                with sim.op("tick"):
                    time.sleep(0.002)
            print(time.time_ns(), flush=True)
            os.kill(os.getpid(), 9)
    """)
    job.line()
    job.get("healthz")
    traces = job.finish().traces()
    assert job.status == -9 and not list(job.folder.rglob("*.part"))
    assert int(job.stdout) - traces.of("cpu_op")[-1]["end_ns"] < 250e6
    assert traces.of("user_annotation")[0]["args"]["unfinished"] is True
    assert "a process was killed" in job.stderr


def test_exit_during_a_stuck_flush_with_a_stalled_browser(simulate):
    job = simulate(
        """
        import time
        sim.checkpoint()
        for _ in range(200):
            sim.graph_launch("node", 1000)
        sim.flush()
        flushes = sim.knob("flushes")
        sim.set_knobs(flush_delay_ms=3_600_000)
        while sim.knob("flushes") == flushes:
            time.sleep(0.01)
        raise SystemExit(9)
    """,
        *("--no-trace", "--observer", "jsonl"),
    )
    job.line()
    with socket.create_connection(("127.0.0.1", int(job.url.split(":")[2][:-1]))) as browser:
        browser.sendall(
            b"GET /ws HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
        )
        assert b"101" in browser.recv(20)
        assert job.finish().status == 9
    assert job.counts()["activities"]["kernel"] == 200_000
    assert "did not finish in time" not in job.stderr


def test_agent_serves_on_when_run_itself_is_killed_and_ends_with_the_job(simulate):
    job = simulate("sim.checkpoint(); sim.launch('after')")
    job.line()
    assert job.agent_pid in children_of(job.process.pid)
    job.process.kill()
    job.finish()
    assert eventually(lambda: job.traces().names("kernel")) == ["after"]


def test_closed_stdin_and_stdout_and_a_script_with_no_shebang(start, tmp_path):
    (tmp_path / "script").write_text(
        f"{sys.executable} -c 'import nvtx, sys; nvtx.mark(repr(sys.stdin))'"
    )
    (tmp_path / "script").chmod(0o755)
    job = start("sh", "-c", 'exec "$0" run -- ./script <&- >&-', KINESTREAM).succeeds()
    assert job.traces().names("instant") == ["None"]


def test_job_that_overwrites_pythonpath_is_told_why_it_has_no_ops(kinestream, build_standin):
    script = "import torch, sim; sim.launch('kernel'); sim.flush(); input()"
    job = kinestream(
        "run",
        "--",
        "env",
        f"PYTHONPATH={JOBS}",
        sys.executable,
        "-c",
        script,
        KINESTREAM_LIBCUPTI=build_standin(),
    )
    job.says("no PyTorch ops: Python needs the PYTHONPATH")
    job.tell()
    assert job.succeeds().traces().names("kernel") == ["kernel"]
