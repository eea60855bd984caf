"""Processes that come and go faster than the agent reads them, or more than it has room for."""

import json
import os
import re
import signal
import sys
from pathlib import Path

from tests.support import KINESTREAM, children_of, eventually

CHILDREN = """
import gc, os, sys
from kinestream import span
gc.disable()
with span("parent"):
    print("ready", flush=True)
for _ in range(int(input())):
    if not (pid := os.fork()):
        with span("child"):
            pass
        os._exit(0)
    os.waitpid(pid, 0)
print("done", flush=True)
"""


def limited(start, descriptors, script, *options, **env):
    shell = "sh", "-c", f'ulimit -n {descriptors}; exec "$@"', "sh"
    return start(*shell, KINESTREAM, "run", *options, "--", sys.executable, "-c", script, **env)


def test_children_that_end_long_before_their_turn_all_reach_the_report(start, report_on):
    """The agent has room for 16 at once, and reads none until they and their parent have ended."""
    job = limited(start, 96, CHILDREN, "--observer=jsonl", RANK=0, WORLD_SIZE=2)
    assert job.line() == "ready"
    eventually(lambda: job.metric("processes"))
    os.kill(job.agent_pid, signal.SIGSTOP)  # `run` lets it go on when the job has ended
    job.tell("150")
    said = job.succeeds().stderr
    assert job.counts()["activities"]["user_annotation"] == 151 and "dropped: nothing" in said
    assert "warning" not in said and "stacks" not in said
    report = report_on(job.folder)
    assert {span["name"]: span["count"] for span in report["spans"]} == {"parent": 1, "child": 150}
    assert [process["helper"] for process in report["processes"]].count(False) == 1
    assert job.traces().names("user_annotation").count("child") == 150


POOL = """
import multiprocessing, os, signal, time
from kinestream import span
def work(ready):
    with span("child"):
        ready.wait()
        time.sleep(100)
ready = multiprocessing.Barrier(21)
workers = [multiprocessing.Process(target=work, args=(ready,)) for _ in range(20)]
with span("parent"):
    for worker in workers:
        worker.start()
ready.wait()
print("ready", flush=True)
input()
for worker in workers:
    os.kill(worker.pid, signal.SIGTERM)
"""


def test_a_worker_that_is_greeted_before_its_parent_is_no_rank_when_it_is_ended(start):
    """An agent that starts late reads the waiting connections in any order."""
    shell = "sh", "-c", 'read line; exec "$@"', "sh"
    job = start(KINESTREAM, "run", "--", *shell, sys.executable, "-c", POOL)
    os.kill(job.agent_pid, signal.SIGSTOP)
    job.tell("start")
    assert job.line() == "ready"
    os.kill(job.agent_pid, signal.SIGCONT)
    eventually(lambda: job.metric("processes"))
    job.tell("end")
    assert "crash" not in job.succeeds().stderr


def test_children_that_a_full_queue_turns_away_are_declared(start, report_on, tmp_path):
    (tmp_path / "short.c").write_text("""
        #include <sys/syscall.h>
        #include <unistd.h>
        int listen(int socket, int backlog) { return syscall(SYS_listen, socket, 20); }
    """)
    start("cc", "-shared", "-fPIC", "-o", "short.so", "short.c").succeeds()
    job = limited(start, 1024, CHILDREN, LD_PRELOAD=tmp_path / "short.so")
    assert job.line() == "ready"
    eventually(lambda: job.metric("processes"))
    os.kill(job.agent_pid, signal.SIGSTOP)
    job.tell("40")
    assert "dropped: an unknown number (socket backlog_full" in job.succeeds().stderr
    report = report_on(job.folder)
    (loss,) = report["dropped"]
    assert (loss["stage"], loss["reason"]) == ("socket", "backlog_full")
    spans = job.traces().of("user_annotation", name="child")
    assert len(spans) == 21 and loss["start_ns"] < spans[-1]["end_ns"] < loss["end_ns"]


CROWD = """
import os, sys, _kinestream_job
for rank in range(12):
    if not os.fork():
        os.environ["RANK"] = str(rank)
        _kinestream_job.collector()
        sys.stdin.read()
        os._exit(0)
for _ in range(12):
    os.wait()
"""


def test_py_spy_has_a_bounded_number_of_places_and_the_log_says_when_they_are_taken(start):
    job = limited(start, 128, CROWD, "--no-trace", WORLD_SIZE=12)
    job.says("4 processes are sampled already. For the rest, Python stacks are taken only in hangs")
    sampled = set()

    def count_samplers():
        for pid in children_of(job.agent_pid):
            sampled.update(re.findall(rb"--pid\0(\d+)", read_or_nothing(f"/proc/{pid}/cmdline")))
        return job.metric("activities_total", kind="other")

    eventually(count_samplers)
    assert len(sampled) == 4

    def ranks_with_stacks():
        jobs = json.loads(job.get("stacks"))["jobs"]
        return sum(len(group["ranks"]) for known in jobs for group in known["groups"])

    eventually(lambda: ranks_with_stacks() == 12)
    assert "dropped: nothing" in job.succeeds().stderr


def read_or_nothing(path):
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


SLOW_EXIT = """
import ctypes, sys, kinestream
kinestream.mark("here")
libc = ctypes.CDLL(None)
# After Python has taken itself apart, as the destructors of a large library do.
libc.__cxa_atexit(libc.getchar, None, None)
"""


def test_a_process_that_is_exiting_is_not_said_to_be_unreadable(run):
    job = run(SLOW_EXIT, "--no-trace")
    agent_pid, looks = job.agent_pid, []

    def has_given_up_py_spy():
        looks.append(bool(children_of(agent_pid)))
        return any(looks) and not any(looks[-12:])

    eventually(has_given_up_py_spy)
    assert "stacks" not in job.succeeds().stderr and "dropped: nothing" in job.stderr
