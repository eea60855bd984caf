"""Why two sides cannot be compared. Missing data looks like a gain, and must not pass a gate."""

from collections.abc import Iterator

from ...stream.model.tally import COUNT
from .changes import Change, Obstacle
from .side import Side
from .step_sample import UNLIKE_COVERAGE

_MOST_DROPPED, _LEAST_WORK, _MOST_STEPS_WITHOUT_GPU = 0.1, 0.2, 0.2
_SMALL_OVERHEAD = 0.015
Totals = dict[str, Change]


def not_comparable(before: Side, after: Side, totals: Totals) -> list[Obstacle]:
    return [
        *_lacks("BEFORE", before, "AFTER", after),
        *_lacks("AFTER", after, "BEFORE", before),
        *_has_shrunk(before, after, totals),
        *_has_too_little(before, after, totals),
    ]


def unlike_coverage(before: Side, after: Side, exceeded: list[str] | None) -> list[Obstacle]:
    """If our own cost may have made the verdict. `exceeded` is None if none was asked for."""
    old, new = before.compared_coverage, after.compared_coverage
    is_cheap = all(
        side.overhead is not None and side.overhead < _SMALL_OVERHEAD for side in (before, after)
    )
    if abs(new - old) <= UNLIKE_COVERAGE or is_cheap:
        return []
    # Observing more can only add time, and adds none to kernels.
    if exceeded is not None and ("gpu" in exceeded or bool(exceeded) == (new < old)):
        return []
    text = (
        f"ops were observed in {old:.0%} of BEFORE and {new:.0%} of AFTER, which costs time; "
        "give both runs the same --budget"
    )
    return [Obstacle("op_coverage", text)]


def _lacks(name: str, own: Side, other_name: str, other: Side) -> Iterator[Obstacle]:
    if other.has_gpu and not own.has_gpu:
        yield Obstacle("no_gpu_data", f"{name} has no GPU work, and {other_name} has")
    elif own.has_gpu and own.has_steps and other.has_steps:
        if (share := own.share_without_gpu) > other.share_without_gpu + _MOST_STEPS_WITHOUT_GPU:
            yield Obstacle("no_gpu_data", f"{share:.0%} of the steps of {name} have no GPU work")
    if other.has_steps and not own.has_steps:
        yield Obstacle("no_steps", f"{name} has no whole step, and {other_name} has")
    if own.is_cut_short:
        yield Obstacle("cut_short", f"{name} is unfinished, or a file of it is cut short")
    if own.dropped_share > _MOST_DROPPED:
        yield Obstacle("dropped", f"{name} has lost {own.dropped_share:.0%} of its activities")


def _has_shrunk(before: Side, after: Side, totals: Totals) -> Iterator[Obstacle]:
    if after.ranks < before.ranks:
        yield Obstacle("fewer_ranks", f"AFTER has {after.ranks:,} of {before.ranks:,} ranks")
    elif 0 < after.gpus < before.gpus:
        yield Obstacle("no_gpu_data", f"AFTER has work on {after.gpus:,} of {before.gpus:,} GPUs")
    # Fused kernels come with fewer launches, or inside a graph, with quicker steps.
    if (
        "gpu" in totals
        and 0 < after.work_per_call < before.work_per_call / 2
        and totals["gpu"].after_ns < totals["gpu"].before_ns / 2
        and after.calls < 1.25 * before.calls
        and after.mean_ns > 0.9 * before.mean_ns
    ):
        yield Obstacle("no_gpu_data", "AFTER has as many CUDA calls, and under half of their work")


def _has_too_little(before: Side, after: Side, totals: Totals) -> Iterator[Obstacle]:
    if "step" in totals or before.has_gpu != after.has_gpu:
        return
    table, what = ("ops", "GPU activities") if "gpu" in totals else ("cpu_ops", "ops")
    total = totals.get("gpu") or totals["cpu_ops"]
    old, new = (side.per_step(table, COUNT).total() for side in (before, after))
    if not old and not new:
        yield Obstacle("nothing_to_compare", "neither side has steps, GPU work or ops")
    elif new < _LEAST_WORK * old and total.after_ns < _LEAST_WORK * total.before_ns:
        yield Obstacle("ended_early", f"AFTER ends after {new:,.0f} {what}, of {old:,.0f}")
