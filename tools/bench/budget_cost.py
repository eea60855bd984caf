"""Whether a budget holds, whether the bill is right, and how good the estimates are."""

import itertools
import time
from math import inf
from statistics import mean
from typing import NamedTuple

from .agents import Agent, served
from .clients import watch
from .figures import check, show
from .jobs import PeerTransformer
from .programs import LOAD, TORCH_JOB, Job, alone_once

SECONDS = 40
STEPS = 2000
_MOST_MINUTE_SECONDS = 70
_SMALL_BUDGET = 0.2  # the stand-in's ops are cheap, since they bypass PyTorch


def _pass_first_minute(agent: Agent, job: Job) -> None:
    for _second in range(_MOST_MINUTE_SECONDS):
        job.ask("transformer_slowdown", seconds=1)
        if any("first minute" in line for line in agent.log):
            return
    raise RuntimeError(f"every op was still recorded after {_MOST_MINUTE_SECONDS} s")


def _transformer(
    budget: float | str | None, least: float = -inf, most: float = inf
) -> tuple[float, float]:
    """Returns the share by which the job is slower, and the share that the agent shows."""
    ops_seen_at, overheads, coverages = {}, [], []
    with served(budget=budget, one_core=True) as agent, agent.attach(TORCH_JOB) as job:
        watch(agent)
        if budget is None:
            _pass_first_minute(agent, job)
        job.tell("transformer_slowdown", seconds=SECONDS)
        while not agent.values("overhead_ratio") and not job.has_answered():
            time.sleep(0.5)
        while not job.has_answered():
            ops_seen_at[agent.counts("activities_total", "kind")["cpu_op"]] = time.monotonic()
            overheads.append(agent.values("overhead_ratio")[""])
            coverages.append(agent.values("op_coverage_ratio")[""])
            time.sleep(2)
        slowdown, error = job.answer()
    shown, coverage = mean(overheads[5:]), mean(coverages[5:])
    options = f"--budget {budget}" if budget else "no options, after its first minute"
    note = f"give or take {error:.3f}; {shown:.1%} shown; coverage {coverage:.1%}"
    show(f"transformer with {options}", slowdown, "x", at_least=least, at_most=most, note=note)
    blind_s = max(later - earlier for earlier, later in itertools.pairwise(ops_seen_at.values()))
    show("  longest time with no new ops", blind_s, "s", at_most=10)
    return slowdown - 1, shown


class _Profile(NamedTuple):
    op_seconds: dict[str, float]  # of GPU time
    kernels: list[dict[str, float]]  # their seconds, and their counts
    coverage: float  # the percentage of GPU work whose op was observed


def _model(budget: float | str, kernel_ns: int) -> _Profile:
    with served(budget=budget) as agent:
        with agent.attach(LOAD) as job:
            job.ask("run_model", steps=STEPS, kernel_ns=kernel_ns, host_ns=400_000)
        while agent.total("processes"):
            agent.settle()
        prefix = "" if budget == "none" else "estimated_"
        missed = agent.total("unobserved_gpu_activities_total")
        return _Profile(
            agent.values(f"{prefix}op_gpu_seconds_total", "op"),
            [agent.values(f"kernel_duration_seconds_{end}", "kernel") for end in ("sum", "count")],
            100 * (1 - missed / agent.total("gpu_activities_total")),
        )


def _estimates() -> None:
    full, sampled = _model("none", 10_000), _model(_SMALL_BUDGET, 10_000)
    top = sorted(full.op_seconds, key=full.op_seconds.__getitem__)[-10:]
    errors = {op: 100 * abs(sampled.op_seconds[op] / full.op_seconds[op] - 1) for op in top}
    measure = f"top ten ops over {STEPS:,} steps: worst error of GPU time"
    show(measure, max(errors.values()), "%", at_most=10)
    show("  of the op in every tenth step", errors["clip_gradients"], "%")
    check("the kernels' totals are those of a full run", sampled.kernels == full.kernels)
    # The same ops as densely, but the GPU's work takes longer than the host's.
    bound, peer = _model(_SMALL_BUDGET, 200_000), ("bound by its host", sampled.coverage)
    show("coverage of a job that is bound by its GPU", bound.coverage, "%", peer, at_least=95)


def budget_cost() -> None:
    true, shown = _transformer("none")
    show("  error of kinestream_overhead_ratio", 100 * abs(shown / true - 1), "%", at_most=100 / 3)
    peer = PeerTransformer(*alone_once("transformer_peer"))
    note = f"blind {peer.blind_share:.0%} of the time"
    show("transformer under torch.profiler", peer.slowdown, "x", note=note)
    _transformer(None, most=1.02)
    _transformer(1, most=1.02)
    _transformer(5, least=1.03, most=1.07)
    _estimates()
