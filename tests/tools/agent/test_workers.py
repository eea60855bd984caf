"""A whole agent with a worker, under jobs on the simulated GPU."""

import os
import signal
import sys

import pytest
from kinestream import report
from kinestream.sources.collector.procfs import stat_fields
from kinestream.stream.runtime.usage import usable_cores
from kinestream.tools.agent.frozen import has_exited

from tests.support import JOBS, Traces, eventually, workers_of

pytestmark = pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")

# For each line, steps of 100 kernels that have that name.
JOB = """
import kinestream, sim, sys
sim.init()
kinestream.mark("hello")
for line in sys.stdin:
    for _ in range(10):
        with kinestream.span("forward"):
            for _ in range(100):
                with sim.op("aten::mm"):
                    sim.launch(line.strip())
        kinestream.step()
    sim.wait()
"""


@pytest.fixture
def node(kinestream, build_standin):
    """An agent, two ranks that its worker has, and that worker's pid."""
    options = "--observer", "eager_workers:observer", "--stack-hz", 0, "--trace-dir", "out"
    agent = kinestream("serve", "--socket", "socket", *options, PYTHONPATH=JOBS)
    agent.says("jobs join")
    job = "run", "--attach", "socket", "--", sys.executable, "-c", JOB
    shared = {"KINESTREAM_LIBCUPTI": build_standin(), "PYTHONPATH": JOBS, "KINESTREAM_JOB": "j"}
    ranks = [kinestream(*job, RANK=rank, WORLD_SIZE=2, **shared) for rank in range(2)]
    launch(agent, ranks, "before")
    return agent, ranks, worker_of(agent)


def worker_of(agent):
    def cpu_s():
        return agent.metric("worker_cpu_seconds_total")

    # It tells its CPU time with each reply: to a move, or later to a shipment.
    for _ in range(4):
        eventually(lambda before_s=cpu_s(): cpu_s() > before_s)  # noqa: B008
    assert agent.metric("workers") == 1 and agent.metric("worker_resident_memory_bytes") > 1e7
    (pid,) = workers_of(agent.process.pid)
    return pid


def launch(agent, ranks, name):
    for rank in ranks:
        rank.tell(name)
    eventually(lambda: agent.metric("kernel_duration_seconds_count", kernel=name) == 2000)


def test_clients_and_files_get_all_from_a_worker_which_outlasts_a_signal_to_all(node, tmp_path):
    agent, ranks, worker = node
    viewer = agent.viewer()
    os.kill(worker, signal.SIGTERM)
    launch(agent, ranks, "after")
    for rank in ranks:
        rank.tell("last")
        rank.succeeds()
    agent.stop()
    assert "dropped: nothing" in agent.stderr and "error" not in agent.stderr
    kernels = viewer.until_end().activities("kernel")
    assert {(own.op, own.annotation) for own in kernels} == {("aten::mm", "forward")}
    assert len(kernels) == len(Traces(tmp_path / "out").of("kernel")) == 6000
    assert [row["count"] for row in report(tmp_path / "out" / "store")["kernels"]] == [2000] * 3
    assert not stat_fields(worker)


def test_a_killed_worker_is_a_declared_gap_and_is_replaced(node, tmp_path):
    agent, ranks, worker = node
    os.kill(worker, signal.SIGKILL)
    agent.says("error: a worker was killed by signal 9")
    assert worker_of(agent) != worker
    launch(agent, ranks, "after")
    for rank in ranks:
        rank.succeeds()
    agent.stop()
    assert "agent worker_died" in agent.stderr
    assert "worker_died" in {loss["reason"] for loss in report(tmp_path / "out")["dropped"]}


def test_a_worker_ends_with_its_killed_agent(node):
    agent, _, worker = node
    agent.process.kill()
    eventually(lambda: has_exited(worker) or not stat_fields(worker))


def test_a_light_job_gets_no_worker(kinestream, build_standin):
    variables = {"KINESTREAM_LIBCUPTI": build_standin(), "PYTHONPATH": JOBS}
    run = kinestream("run", "--", sys.executable, "-c", JOB, **variables)
    launch(run, [run, run], "light")
    assert run.metric("workers") == run.metric("worker_cpu_seconds_total") == 0
