"""What sampling Python stacks costs the job and the host."""

import contextlib
import math
import os
import random
import signal
import statistics
import time
from pathlib import Path

from ...sources.collector.procfs import stat_fields
from .agents import Agent, served
from .figures import show
from .programs import TORCH_JOB, Job

SECONDS = 120
_BLOCK_SECONDS = 0.02
_SETTLING_SECONDS = 30  # until the rate has been fitted to what a sample costs
_NO_OPS = "--activities=user_annotation,other"  # so that little else is in the figures


def _train(job: Job, seconds: float) -> float:
    """At about ten steps a second, as real training has. Returns the mean time of a batch."""
    return float(job.ask("mean_step_ns", seconds=seconds, batches=80))


def _cpu_with_samplers_s(agent: Agent) -> float:
    ticks = sum(map(int, stat_fields(agent.process.pid)[13:15]))  # of its children that have ended
    return agent.cpu_seconds() + ticks / os.sysconf("SC_CLK_TCK")


def _signal_samplers(agent: Agent, number: int) -> None:
    pid = agent.process.pid
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(child), number)


def _host_percent(*options: str) -> float:
    with served(_NO_OPS, *options) as agent, agent.attach(TORCH_JOB) as job:
        _train(job, _SETTLING_SECONDS)
        before_s, began_s = _cpu_with_samplers_s(agent), time.monotonic()
        _train(job, SECONDS / 2)
        return 100 * (_cpu_with_samplers_s(agent) - before_s) / (time.monotonic() - began_s)


def _paired_ratio(agent: Agent, job: Job) -> float:
    """Of two blocks to the one of them in which py-spy is stopped.

    It makes up for the samples that it has missed, so the other block bears the cost of both.
    """
    times = {}
    for number in random.sample([signal.SIGSTOP, signal.SIGCONT], 2):
        _signal_samplers(agent, number)
        times[number] = _train(job, _BLOCK_SECONDS)
    return math.sqrt(times[signal.SIGCONT] / times[signal.SIGSTOP])


def stack_cost() -> None:
    with served(_NO_OPS) as agent, agent.attach(TORCH_JOB) as job:
        _train(job, _SETTLING_SECONDS)
        ratios = [_paired_ratio(agent, job) for _ in range(round(SECONDS / _BLOCK_SECONDS / 2))]
        _signal_samplers(agent, signal.SIGCONT)
    slowdown = statistics.geometric_mean(ratios)
    error = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
    note = f"± {error:.4f}; median {statistics.median(ratios):.4f}"
    show("transformer with its stacks sampled", slowdown, "x", at_most=1.005, note=note)
    percent, peer = _host_percent(), ("--stack-hz 0", _host_percent("--stack-hz=0"))
    show("share of a core for one rank, agent and py-spy", percent, "%", peer, at_most=peer[1] + 2)
