"""Whether a budget holds, whether the bill is right, and how good the estimates are."""

import itertools
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from .clients import watch
from .harness import JOBS, LOAD, Bench, Job, Result, Served, served

SECONDS = 40
STEPS = 2000
_MOST_MINUTE_SECONDS = 70
_SMALL_BUDGET = "--budget", 0.2  # the stand-in's ops are cheap, since they bypass PyTorch


class _Run(NamedTuple):
    slowdown: float
    error: float  # its standard error
    shown: float  # the mean of kinestream_overhead_ratio
    coverage: float
    longest_blind_s: float


def _pass_first_minute(agent: Served, job: Job) -> None:
    for _second in range(_MOST_MINUTE_SECONDS):
        job.ask(seconds=1)
        if any("first minute" in line for line in agent.log):
            return
    raise RuntimeError(f"every op was still recorded after {_MOST_MINUTE_SECONDS} s")


def _transformer(budget: float | str | None) -> _Run:
    """With None the agent has no options, and the job is measured after its first minute."""
    with served(budget=budget, one_core=True) as agent, ThreadPoolExecutor(1) as waiting:
        with agent.attach(*JOBS, "transformer_slowdown") as job:
            watch(agent)
            if budget is None:
                _pass_first_minute(agent, job)
            answer, seen, gauges = waiting.submit(job.ask, seconds=SECONDS), {}, []
            while not agent.values("overhead_ratio") and not answer.done():
                time.sleep(0.5)
            while not answer.done():
                seen[agent.metric("activities_total", "kind")["cpu_op"]] = time.monotonic()
                gauges.append(
                    [agent.values(f"{one}_ratio")[""] for one in ("overhead", "op_coverage")]
                )
                time.sleep(2)
    blind_s = max(later - earlier for earlier, later in itertools.pairwise(seen.values()))
    shown, coverage = map(statistics.mean, zip(*gauges[5:], strict=True))
    slowdown, error = answer.result()
    return _Run(slowdown, error, shown, coverage, blind_s)


def _note(run: _Run) -> str:
    return (
        f"give or take {run.error:.3f}; {run.shown:.1%} shown; coverage {run.coverage:.1%}; "
        f"new ops at least every {run.longest_blind_s:.0f} s"
    )


def _slowdowns() -> Iterator[Result]:
    full, default = _transformer("none"), _transformer(None)
    yield Result(
        *(f"transformer with no options, the {SECONDS} s after its first minute", default.slowdown),
        unit="x",
        peer="--budget none",
        peers=full.slowdown,
        note=_note(default),
        target=(
            "at most 1.02, ops in every 10 s",
            default.slowdown <= 1.02 and default.longest_blind_s <= 10,
        ),
    )
    for budget, least, most in ((1, 0, 1.02), (5, 1.03, 1.07)):
        run = _transformer(budget)
        yield Result(
            *(f"transformer at --budget {budget}, for {SECONDS} s", run.slowdown, "x"),
            *("--budget none", full.slowdown, _note(run)),
            (
                f"{f'{least} to' if least else 'at most'} {most}, ops in every 10 s",
                least <= run.slowdown <= most and run.longest_blind_s <= 10,
            ),
        )
    measured = full.slowdown - 1
    yield Result(
        *("kinestream_overhead_ratio, with --budget none", full.shown, "", "measured", measured),
        target=("within a third", abs(full.shown - measured) <= measured / 3),
    )


def _model(bench: Bench, *options: object, **load: int) -> tuple[dict[str, float], object, float]:
    """GPU time by op, the kernels' totals, and the share of GPU work whose op was observed."""
    with served(*options) as agent:
        with agent.attach(*LOAD, KINESTREAM_LIBCUPTI=bench.standin) as job:
            job.ask(do="run_model", **load)
        while agent.metric("processes").total():
            agent.settle()
        ops = agent.values(f"{'estimated_' * bool(options)}op_gpu_seconds_total", "op")
        kernels = [
            agent.values(f"kernel_duration_seconds_{one}", "kernel") for one in ("sum", "count")
        ]
        work, missed = (
            agent.metric(f"{one}gpu_activities_total")[""] for one in ("", "unobserved_")
        )
    return ops, kernels, 1 - missed / work


def _estimates(bench: Bench) -> Iterator[Result]:
    load = {"steps": STEPS, "kernel_ns": 10_000, "host_ns": 400_000}
    true, kernels, _ = _model(bench, **load)
    estimated, sampled_kernels, coverage = _model(bench, *_SMALL_BUDGET, **load)
    top = sorted(true, key=true.__getitem__)[-10:]
    errors = {op: 100 * abs(estimated[op] / true[op] - 1) for op in top}
    yield Result(
        *(f"top ten ops over {STEPS:,} steps: worst error of GPU time", max(errors.values()), "%"),
        note=f"against a full run, at coverage {coverage:.1%}; "
        f"{errors['clip_gradients']:.2f}% for the op of every tenth step",
        target=(
            "within 10, kernel totals exact",
            max(errors.values()) <= 10 and kernels == sampled_kernels,
        ),
    )
    # The same ops as densely, but the GPU's work takes longer than the host's.
    bound = _model(bench, *_SMALL_BUDGET, **load | {"kernel_ns": 200_000})[2]
    yield Result(
        *("coverage of a job that is bound by its GPU", 100 * bound, "%"),
        *("bound by its host", 100 * coverage),
        target=("over 95", bound > 0.95),
    )


def budget_cost(bench: Bench) -> Iterator[Result]:
    yield from _slowdowns()
    yield from _estimates(bench)
