"""What sampling Python stacks costs the job and the host."""

import contextlib
import math
import os
import random
import signal
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from .harness import JOBS, Bench, Job, Result, Served, served

SECONDS = 120
_BLOCK_SECONDS = 0.02
_SETTLING_SECONDS = 30  # until the rate has been fitted to what a sample costs


def _children_cpu_s(agent: Served) -> float:
    fields = Path(f"/proc/{agent.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def _signal_samplers(agent: Served, number: int) -> None:
    pid = agent.process.pid
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(child), number)


def _host_share(*options: object) -> float:
    """Of the agent and its py-spy together, with ops off so that little else is in it."""
    with served("--activities", "user_annotation,other", *options) as agent:
        with agent.attach(*JOBS, "mean_batch_ns") as job:
            job.ask(seconds=_SETTLING_SECONDS)
            before_s, began_s = agent.cpu_seconds() + _children_cpu_s(agent), time.monotonic()
            job.ask(seconds=SECONDS / 2)
            used_s = agent.cpu_seconds() + _children_cpu_s(agent) - before_s
            return used_s / (time.monotonic() - began_s)


def _paired_ratios(agent: Served, job: Job) -> Iterator[float]:
    """Of two blocks to the one of them in which py-spy is stopped.

    It makes up for the samples that it has missed, so the other block bears the cost of both.
    """
    for _ in range(round(SECONDS / _BLOCK_SECONDS / 2)):
        times = {}
        for number in random.sample([signal.SIGSTOP, signal.SIGCONT], 2):
            _signal_samplers(agent, number)
            times[number] = job.ask(seconds=_BLOCK_SECONDS)
        yield math.sqrt(times[signal.SIGCONT] / times[signal.SIGSTOP])
    _signal_samplers(agent, signal.SIGCONT)


def stack_cost(_: Bench) -> Iterator[Result]:
    with served("--activities", "user_annotation,other") as agent:
        with agent.attach(*JOBS, "mean_batch_ns") as job:
            job.ask(seconds=_SETTLING_SECONDS)
            ratios = list(_paired_ratios(agent, job))
    slowdown = statistics.geometric_mean(ratios)
    error = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
    yield Result(
        *("transformer with its stacks sampled", slowdown, "x", "with py-spy stopped", 1),
        note=f"± {error:.4f}; median {statistics.median(ratios):.4f}",
        target=("under 1.005", slowdown < 1.005),
    )
    with_stacks, without = _host_share(), _host_share("--stack-hz", 0)
    yield Result(
        *("share of a core for one rank, agent and py-spy", 100 * with_stacks, "%"),
        *("--stack-hz 0", 100 * without),
        target=("under 2 more", with_stacks - without < 0.02),
    )
