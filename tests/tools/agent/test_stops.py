"""Real jobs that crash and hang."""

import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest
import trio
from kinestream.sources.collector.exits import ExitWatch
from kinestream.sources.collector.host.oom_kills import OomWatch

from tests.planted_stops import check_stops
from tests.sinks.notify.receiver import Receiver
from tests.support import JOBS, eventually, free_port

GLOO = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": JOBS}
STEPPING = """
    import logging, os, pickle, signal, sys, threading
    from sys import exit
    import kinestream
    def load(): raise KeyError("shard 7")
    for _ in range(3):
        with kinestream.span("work"):
            kinestream.step()
"""


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("shape", "culprit"), [("mesh", 2), ("pipeline", 1)])
def test_each_fault_names_its_rank_live_later_and_on_a_hub(
    kinestream, report_on, broker, shape, culprit
):
    check_stops(kinestream, report_on, broker(), sys.executable, shape, culprit, **GLOO)


def test_a_timeout_before_the_limit_of_a_hang_names_the_rank_that_was_waited_for(kinestream, cli):
    command = sys.executable, JOBS / "stopping.py", "pipeline", 3, "none", "lock", "size_in_pair"
    options = "--observer", "jsonl", "--hang-seconds", 12
    job = kinestream("run", *options, "--", *command, TIMEOUT=8, **GLOO)
    assert [job.line().strip() for _ in range(3)] == ["none", "lock", "size_in_pair"]
    timeout, abort = job.finish().incidents("crash")
    assert not job.incidents("hang") and "a process was killed" not in job.stderr
    assert timeout["details"]["culprits"] == abort["details"]["culprits"] == [3]
    assert "rank 3 never came, and was at `read_shard`" in timeout["text"]
    assert (
        "Timed out" in timeout["details"]["exception"] and timeout["details"]["first_failed"] != 3
    )
    assert abort["text"].startswith("rank 3 sends 8 elements")
    report = cli("report", job.folder, "--job", "lock").succeeds().stdout
    assert (
        report.startswith("Crash at ") and "bf16" not in report and "Waiting for one" not in report
    )


def test_a_victim_that_is_killed_keeps_the_numbers_of_its_calls(kinestream):
    """The victims have finished the call of the wrong size, and wait in later ones."""
    command = sys.executable, JOBS / "stopping.py", "mesh", 2, "size"
    job = kinestream("run", "--observer", "jsonl", "--", *command, TIMEOUT=8, **GLOO)
    assert job.line().strip() == "size"
    (crash,) = job.finish().incidents("crash")
    assert crash["details"]["culprits"] == [2]
    assert crash["text"].startswith("rank 2 sends 8 elements and the others 4, in all_reduce #13")


def test_each_crash_that_torchrun_restarts_is_saved_counted_and_posted(kinestream, tmp_path):
    script = """
        import os, torch, torch.distributed as dist
        attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
        if (attempt, rank) == ("0", 0):
            import no_such_module
        dist.init_process_group("gloo", f"file://{os.getcwd()}/{attempt}", rank=rank, world_size=2)
        for step in range(5):
            if (attempt, rank, step) == ("1", 1, 3):
                raise RuntimeError("<!channel> ECC error")
            dist.all_reduce(torch.ones(4))
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    launcher = sys.executable, "-m", "torch.distributed.run", "--max-restarts", 2
    launcher += "--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", 2
    with Receiver() as receiver:
        options = "--observer", "jsonl", "--linger", 100, "--notify", receiver.url
        job = kinestream("run", *options, "--", *launcher, "job.py", **GLOO)
        job.says("serving for")
        posted = [message["kinestream"] for message in receiver.of_type("crash")]
    first, second = job.incidents("crash")
    assert (first["rank"], first["details"]["victims"], second["rank"]) == (0, [1], 1)
    assert first["details"]["exception"].startswith("ModuleNotFoundError")
    assert [(own["rank"], own["pid"]) for own in posted] == [(0, first["pid"]), (1, second["pid"])]
    counted = {own.labels["process"] for own in job.samples("crashes_total") if own.value}
    assert counted == {str(first["pid"]), str(second["pid"])}
    assert job.stderr.count("crash: saved the flight recorder") == 2


ENDINGS = {
    "load()": ("exception", "KeyError: 'shard 7'", "load"),
    "sys.excepthook = lambda *_: print('own hook'); load()": ("exception", "KeyError", "load"),
    "try: load()\nexcept KeyError: logging.exception('so'); sys.exit(1)": (
        "exception",
        "KeyError",
        "load",
    ),
    "raise ValueError('x ' * 5000)": ("exception", "ValueError: x x", "<module>"),
    "raise OSError('gave up\\x1b[2J: --api-key s3cr3t')": ("exception", "key REDACTED", "<module>"),
    "sys.exit(3)": ("exit", "exited with status 3", None),
    "raise SystemExit(4)": ("exit", "exited with status 4", None),
    "os._exit(5)": ("exit", "exited with status 5", None),
    "sys.exit(143)": ("preempted", "by SIGTERM", None),
    "os.kill(os.getpid(), signal.SIGINT); signal.pause()": ("interrupted", "Ctrl-C", "<module>"),
    "os.kill(os.getpid(), signal.SIGTERM)": ("preempted", "by SIGTERM, as in a preemption", None),
    "os.kill(os.getpid(), signal.SIGKILL)": ("killed", "was killed by SIGKILL", None),
    "os.abort()": ("signal", "died of SIGABRT", None),
    "pickle.dumps(exit); type('A', (), {'end': sys.exit})().end(0)": None,
    "try: sys.exit(2)\nexcept SystemExit: pass": None,
    "try: load()\nexcept KeyError: __import__('traceback').print_exc()": None,
    "threading.Thread(target=sys.exit, args=[1]).start()": None,
    "os.execv('/bin/true', ['true'])": None,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_each_ending_is_told_apart_and_the_jobs_output_and_status_stay(run, tmp_path, ending):
    job = run(textwrap.dedent(STEPPING) + ending, "--observer", "jsonl").finish()
    alone = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True)
    own_lines = [line for line in job.stderr.splitlines() if not line.startswith("kinestream: ")]
    assert (job.status, job.stdout) == (alone.returncode, alone.stdout)
    assert own_lines == alone.stderr.splitlines()
    if not ENDINGS[ending]:
        assert not job.incidents()
        return
    (cause, words, function), (crash,) = ENDINGS[ending], job.incidents("crash")
    assert crash["details"]["cause"] == cause and words in crash["text"]
    assert len(crash["text"]) < 400 and "\x1b" not in crash["text"]
    assert not function or crash["details"]["line"]["function"] == function
    assert ("warning: rank 0" in job.stderr) == (cause != "interrupted")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_that_raises_has_crashed_and_one_that_its_parent_ends_has_not(run, method):
    script = f"""
        import multiprocessing, time, kinestream
        def work(fails, began):
            with kinestream.span("work"):
                pass
            began.set()
            time.sleep(0 if fails else 100)
            raise ValueError("bad batch")
        if __name__ == "__main__":
            context = multiprocessing.get_context("{method}")
            for fails in (False, True):
                worker = context.Process(target=work, args=[fails, began := context.Event()])
                worker.start(), began.wait()
                if not fails:
                    worker.terminate()
                worker.join()
    """
    (crash,) = run(script, "--observer", "jsonl").finish().incidents("crash")
    assert "raised ValueError: bad batch, at `work` (job.py:8)" in crash["text"]


def test_a_hang_lasts_as_long_for_an_agent_that_was_stopped_during_it(run):
    script = """
        import time, kinestream
        with kinestream.span("dataloader"):
            print(began := time.time_ns(), flush=True)
            input()
        print(time.time_ns() - began, flush=True)
        kinestream.step(), input()
    """
    job = run(script, "--hang-seconds", 2, "--observer", "jsonl")
    began_ns = int(job.line())
    eventually(lambda: job.metric("hang_seconds") > 2)
    os.kill(job.agent_pid, signal.SIGSTOP)
    subprocess.run(["sleep", "3"], check=True)  # the time that the agent is to be behind by
    job.tell()
    lasted_ns = int(job.line())
    subprocess.run(["sleep", "2"], check=True)
    os.kill(job.agent_pid, signal.SIGCONT)
    (over,) = eventually(lambda: job.incidents("hang_ended"))
    assert over["start_ns"] == pytest.approx(began_ns, abs=10**9)
    assert over["end_ns"] == pytest.approx(began_ns + lasted_ns, abs=10**9)


@pytest.mark.parametrize(("kills", "cause"), [(1, "out_of_memory"), (0, "killed")])
def test_only_the_kernels_count_makes_a_kill_one_for_memory(tmp_path, kills, cause):
    (counts := tmp_path / "proc" / "vmstat").parent.mkdir()
    counts.write_text("oom_kill 7\n")
    with subprocess.Popen(["sleep", "100"]) as child:
        watch = ExitWatch(child.pid, {}, OomWatch(child.pid, str(tmp_path)))
        assert trio.run(watch.ending, None, 1, False) is None  # only its connection has closed
        counts.write_text(f"oom_kill {7 + kills}\n")
        watch.close()  # as on a kernel whose pidfd keeps no status
        child.kill()
        ending = trio.run(watch.ending, None, 1, False)
    assert (ending.cause, ending.signal) == (cause, "SIGKILL")


def test_a_kill_is_told_with_the_growth_of_its_memory(run):
    script = """
        import os, time, kinestream
        kept = []
        for _ in range(160):
            with kinestream.span("work"):
                kept.append(b"x" * 3_000_000), time.sleep(0.05)
            kinestream.step()
        os.kill(os.getpid(), 9)
    """
    (crash,) = run(script, "--observer", "jsonl").finish().incidents("crash")
    told = re.match(
        r"rank 0 was killed while its memory was growing by (\S+) MB a step", crash["text"]
    )
    assert crash["details"]["cause"] == "killed" and float(told[1]) == pytest.approx(3, rel=0.2)


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGINT, "interrupted"), (15, "preempted")])
def test_a_job_that_answers_a_signal_with_a_kill_has_only_been_stopped(run, number, cause):
    script = """
        signal.signal(signal.SIGINT, answer := lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        signal.signal(signal.SIGTERM, answer)
        print(flush=True), input()
    """
    job = run(textwrap.dedent(STEPPING) + textwrap.dedent(script), "--observer", "jsonl")
    job.line(), eventually(lambda: job.metric("processes"))
    job.process.send_signal(number)
    (crash,) = eventually(lambda: job.incidents("crash"))
    assert (crash["details"]["cause"], crash["details"]["culprits"]) == (cause, [])


def test_a_child_that_has_only_inherited_its_rank_may_be_ended(run):
    script = """
        import subprocess, sys, torch
        torch.ones(1, requires_grad=True).sum().backward()
        if sys.argv[1:]:
            torch.optim.SGD([torch.ones(1)]).step(), input()
        else:
            child = subprocess.Popen([sys.executable, "job.py", "child"], stdin=subprocess.PIPE)
            input(), child.terminate(), child.wait()
    """
    job = run(script, "--observer", "jsonl", RANK=0, WORLD_SIZE=2)
    eventually(lambda: len(job.samples("process_info")) == 2)
    job.tell()
    assert not job.succeeds().incidents("crash")
