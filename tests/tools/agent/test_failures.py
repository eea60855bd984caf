"""An agent whose stages raise, or that is killed, goes on and says what is missing."""

import os
import re
import signal
import sys
import time

from kinestream import read
from kinestream.tools.agent.frozen import has_exited

from tests.support import JOBS, Traces, children_of, eventually

MARKS_ONLY = "--activities", "instant"
MARKING = """
import kinestream, sys
kinestream.mark("hello")
for line in sys.stdin:
    kinestream.mark(line.strip())
"""


def serve_jobs(kinestream, *options):
    agent = kinestream("serve", "--socket", "socket", *MARKS_ONLY, *options, PYTHONPATH=JOBS)
    agent.says("jobs join")
    job = "run", "--attach", "socket", "--", sys.executable, "-c", MARKING
    return agent, lambda: kinestream(*job, KINESTREAM_ACTIVITIES="instant")


def test_a_stage_that_raises_costs_only_what_it_held_of_that_process(kinestream):
    agent, attach = serve_jobs(kinestream, "--observer", "raising:observer")
    broken, healthy, viewer = attach(), attach(), agent.viewer()
    viewer.wait_for(lambda: len(viewer.activities("instant")) == 2)
    stages = "decode", "link", "analyse", "answers", "websocket", "prometheus", "trace", "file"
    for stage in stages:
        eventually(lambda: not agent.metric("queued_activities"))
        broken.tell(stage)
        agent.says(f"error: internal error in .*RuntimeError: in {stage} .*raising.py")
    for job in (broken, healthy):
        job.tell("after")
        job.succeeds()
    eventually(lambda: not agent.metric("processes") and not agent.metric("queued_activities"))

    dropped = {
        (one.labels["stage"], one.labels["reason"]): one.value
        for one in agent.samples("dropped_total")
        if one.value
    }
    assert dropped.pop(("agent", "analysis_failed")) >= 1
    assert dropped == {
        ("agent", "decode_failed"): 1,
        ("agent", "link_failed"): 1,
        ("trace_file", "write_failed"): 1,
        **{(f"sink:{name}", "sink_failed"): 1 for name in ("websocket", "prometheus", "trace")},
    }
    for sink in ("sink:websocket", "sink:prometheus", "sink:trace"):
        assert agent.metric("produced_activities_total", stage=sink) == 10
        assert agent.metric("delivered_activities_total", stage=sink) == 9
    # The history has what the WebSocket's sink has lost.
    late = agent.viewer()
    late.wait_for(lambda: late.of_type("history_end"))
    assert [one.name for one in late.activities("instant")].count("websocket") == 1

    assert agent.stop().status == 0 and "1 agent link_failed" in agent.stderr
    traces = agent.traces()
    assert sorted(traces.names("instant")) == sorted(["hello", "after"] * 2 + list(stages[2:6]))
    assert sum(traces.dropped().values()) == 4


COUNTING = """
    import ctypes, kinestream, os, select, sys, time
    made = 0
    while not (is_told := select.select([sys.stdin], [], [], 0.002)[0]) or sys.stdin.readline():
        kinestream.mark(f"{made} {time.time_ns()}")
        made += 1
        if is_told:
            ctypes.PyDLL(os.environ["KINESTREAM_COLLECTOR"]).ks_flush()
            print("shipped", flush=True)
    print(made)
"""


def assert_gap_is_declared(traces, made, declared):
    """Each mark is in the files once, or lies within the declared period."""
    times = dict(map(int, name.split()) for name in traces.names("instant"))
    assert len(times) == len(traces.names("instant"))
    missing = sorted(set(range(made)) - times.keys())
    assert missing, "the test must lose something"
    assert (
        declared["start_ns"] <= times[missing[0] - 1] < times[missing[-1] + 1] <= declared["end_ns"]
    )


def test_killed_agents_gap_is_declared_in_files_metrics_and_the_runs_summary(run, report_on):
    job = run(COUNTING, *MARKS_ONLY)
    eventually(lambda: job.metric("activities_total") > 1000)
    os.kill(job.agent_pid, signal.SIGSTOP)  # so that it dies with marks that it has not written
    job.tell()
    assert job.line() == "shipped"
    os.kill(job.agent_pid, signal.SIGKILL)
    job.says("starting another")
    eventually(lambda: job.metric("activities_total"))
    assert job.metric("uncounted_losses_total", stage="agent", reason="died") == 1
    start_s, end_s = (
        job.metric(f"uncounted_loss_{end}_timestamp_seconds") for end in ("start", "end")
    )
    made, traces = int(job.succeeds().stdout), job.traces()
    assert_gap_is_declared(traces, made, {"start_ns": start_s * 1e9, "end_ns": end_s * 1e9})

    assert re.search(r"dropped: an unknown number \(agent died, from \S+Z to \S+Z\)", job.stderr)
    counted = int(re.search(r"at least ([\d,]+) activities", job.stderr)[1].replace(",", ""))
    assert 900 < counted <= made
    for pattern, reasons in (("*Z", {"died", "unfinished_file"}), ("store", {"died"})):
        losses = {loss["reason"]: loss for loss in report_on(*job.folder.glob(pattern))["dropped"]}
        assert losses.keys() == reasons
        assert_gap_is_declared(traces, made, losses["died"])
    stored = {one.name for batch in read(job.folder) for one in batch}
    only_traced = [one["start_ns"] for one in traces.of("instant") if one["name"] not in stored]
    assert losses["died"]["start_ns"] <= min(only_traced, default=losses["died"]["start_ns"])


def test_agent_that_dies_as_the_job_ends_is_replaced_to_sum_up(run):
    job = run(MARKING)
    eventually(lambda: job.metric("activities_total"))
    os.kill(agent_pid := job.agent_pid, signal.SIGSTOP)
    job.process.send_signal(signal.SIGSTOP)  # or `run` wakes the agent, which may end in time
    job.process.stdin.close()
    eventually(lambda: any(map(has_exited, children_of(job.process.pid))))
    os.kill(agent_pid, signal.SIGKILL)
    job.process.send_signal(signal.SIGCONT)
    assert "an unknown number (agent died" in job.succeeds().stderr
    assert not list(job.folder.rglob("*.part")) and "died" in job.traces().dropped()


def test_serve_declares_a_killed_predecessor_when_no_job_is_left_to_tell_it(kinestream):
    began_ns, (agent, attach) = time.time_ns(), serve_jobs(kinestream)
    attach().succeeds()
    ended_ns = time.time_ns()
    agent.kill()
    agent, _ = serve_jobs(kinestream)
    eventually(lambda: agent.metric("uncounted_losses_total"))
    traces = agent.stop().succeeds().traces()
    (loss,) = (one["args"] for one in traces.of("kinestream"))
    assert (
        loss["reason"] == "died" and began_ns - 2e9 < loss["start_ns"] < ended_ns < loss["end_ns"]
    )


def test_serve_declares_a_killed_predecessor_and_each_killed_job_but_no_orderly_stop(kinestream):
    agent, attach = serve_jobs(kinestream)
    jobs = attach(), attach()
    for ending, is_declared in ((signal.SIGTERM, 0), (signal.SIGKILL, 1)):
        eventually(lambda agent=agent: agent.metric("processes") == 2)
        agent.process.send_signal(ending)
        assert is_declared or "dropped: nothing" in agent.succeeds().stderr
        agent.finish()
        agent, _ = serve_jobs(kinestream)
        eventually(lambda agent=agent: agent.metric("processes") == 2)
        assert agent.metric("uncounted_losses_total", stage="agent") == is_declared
    for job in jobs:
        job.tell("a rank")
    eventually(lambda: agent.metric("activities_total") == 2)
    for job in jobs:
        job.kill()
        agent.says(f"a process was killed.*pid {job.process.pid}")
    assert "an unknown number (job cut_off" in agent.stop().succeeds().stderr
    assert Traces(agent.folder).dropped() == {"died": 0, "cut_off": 0}
