"""The contents of a diff, as `--json` prints them. See docs/answers.md."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...stream.analysis.idle import CAUSES
from ...stream.model.latencies import family_of
from ...stream.model.tally import COUNT, OTHER
from ...stream.model.text import duration_text, kernel_label, short_label
from .documents import VERSION, source_of
from .side import Side, has_steps, one_run
from .study import Study

COMPARED = ("kernels", "ops", "cpu_ops")
FEWEST_STEPS = 10
_MOST_DROPPED, _LEAST_WORK, _MOST_STEPS_WITHOUT_GPU = 0.1, 0.2, 0.2
_LEAST_ROW_SHARE = 0.0005  # of a step, for a change to have a row in the breakdown
_NAMES = "BEFORE", "AFTER"
Times = Mapping[str, float]


def diff_of(before: Study, after: Study, fail_over: float | None, top: int) -> dict[str, Any]:
    runs = one_run(before, "before"), one_run(after, "after")
    by_step = all(map(has_steps, runs))
    sides = Side(before, runs[0], by_step), Side(after, runs[1], by_step)
    totals = _totals(*sides, by_step)
    exceeded = [
        name
        for name, total in totals.items()
        if fail_over is not None and total["change_ns"] * 100 > fail_over * total["before_ns"]
    ]
    reasons, coverages = [*_not_comparable(*sides, totals)], [side.coverage for side in sides]
    return {
        "version": VERSION,
        "simulated": before.simulated or after.simulated,
        "verdict": _verdict(reasons, exceeded, fail_over),
        "not_comparable": reasons,
        "sides": [source_of(before), source_of(after)],
        "per_step": by_step,
        "steps": [side.steps for side in sides],
        "totals": totals,
        **(_of_steps(*sides, top) if by_step else {}),
        **{table: _ranked(table, *sides)[:top] for table in COMPARED},
        "lines": _changed(*_lines(*sides))[:top],
        "spans": _changed_spans(*sides)[:top],
        **({} if coverages == [None, None] else {"op_coverage": coverages}),
        "fail_over": fail_over,
        "exceeded": exceeded,
    }


def _verdict(reasons: list[dict[str, str]], exceeded: list[str], fail_over: float | None) -> str:
    if reasons:
        return "not_comparable"
    return "regression" if exceeded else "not_judged" if fail_over is None else "pass"


def _change(before: float, after: float) -> dict[str, Any]:
    return {
        "before_ns": round(before),
        "after_ns": round(after),
        "change_ns": round(after - before),
        "percent": (after / before - 1) * 100 if before else None,
    }


def _totals(before: Side, after: Side, by_step: bool) -> dict[str, dict[str, Any]]:
    totals = {}
    if by_step:
        totals["step"] = _change(before.figures["median_ns"], after.figures["median_ns"])
        totals["mean_step"] = _change(before.mean_ns, after.mean_ns)
    if any(gpu_ns := [side.per_step("ops").total() for side in (before, after)]):
        totals["gpu"] = _change(*gpu_ns)
    elif not by_step:
        totals["cpu_ops"] = _change(*(side.per_step("cpu_ops").total() for side in (before, after)))
    return totals


def _not_comparable(
    before: Side, after: Side, totals: dict[str, dict[str, Any]]
) -> Iterator[dict[str, str]]:
    """Missing data looks like a gain, and a gate must not pass it."""

    def reason(code: str, text: str) -> dict[str, str]:
        return {"reason": code, "text": text}

    for name, other_name, own, other in zip(
        _NAMES, _NAMES[::-1], (before, after), (after, before), strict=True
    ):
        if other.has_gpu and not own.has_gpu:
            yield reason("no_gpu_data", f"{name} has no GPU work, and {other_name} has")
        elif own.has_gpu and own.has_steps and other.has_steps:
            if (share := own.share_without_gpu) > other.share_without_gpu + _MOST_STEPS_WITHOUT_GPU:
                yield reason("no_gpu_data", f"{share:.0%} of the steps of {name} have no GPU work")
        if other.has_steps and not own.has_steps:
            yield reason("no_steps", f"{name} has no whole step, and {other_name} has")
        if own.dropped_share > _MOST_DROPPED:
            yield reason("dropped", f"{name} has lost {own.dropped_share:.0%} of its activities")
    if after.ranks < before.ranks:
        yield reason("fewer_ranks", f"AFTER has {after.ranks:,} of {before.ranks:,} ranks")
    if not any(one["before_ns"] or one["after_ns"] for one in totals.values()):
        yield reason("nothing_to_compare", "neither side has steps, GPU work or ops")
    elif "step" not in totals and before.has_gpu == after.has_gpu:
        ((table, total),) = totals.items()
        old, new = (
            side.per_step("ops" if table == "gpu" else table, COUNT).total()
            for side in (before, after)
        )
        if new < _LEAST_WORK * old and total["after_ns"] < _LEAST_WORK * total["before_ns"]:
            what = "GPU activities" if table == "gpu" else "ops"
            yield reason("ended_early", f"AFTER ends after {new:,.0f} {what}, of {old:,.0f}")


def _of_steps(before: Side, after: Side, top: int) -> dict[str, Any]:
    tail = {"max": _change(before.figures["max_ns"], after.figures["max_ns"])}
    if (old := before.p99_ns) is not None and (new := after.p99_ns) is not None:
        tail = {"p99": _change(old, new)} | tail
    views: dict[str, tuple[Times, Times]] = {
        "causes": (_by_cause(before), _by_cause(after)),
        "lines": _lines(before, after),
        "annotations": (_by_annotation(before), _by_annotation(after)),
        "kernels": (_by_kernel(before), _by_kernel(after)),
    }
    whole = _change(before.mean_ns, after.mean_ns)
    return {
        "tail": tail,
        **_confidence(before, after),
        "breakdown": {
            view: _adding_up(view, times, before, after, whole, top)
            for view, times in views.items()
            if any(times)
        },
    }


def _confidence(before: Side, after: Side) -> dict[str, Any]:
    """The margin is about the 95% interval of the change of the mean."""
    errors, notes = [side.error_ns for side in (before, after)], []
    margin_ns = None if None in errors else round(2 * math.hypot(*(one or 0 for one in errors)))
    is_within = None if margin_ns is None else abs(after.mean_ns - before.mean_ns) <= margin_ns
    fewest = min(side.steps // side.ranks for side in (before, after))
    if fewest < FEWEST_STEPS:
        notes.append(f"This rests on too few steps: {fewest}, where {FEWEST_STEPS} are needed.")
    if margin_ns and is_within:
        spread = duration_text(margin_ns)
        notes.append(f"The change of the mean is within the spread of the steps, +/- {spread}.")
    return {
        "margin_ns": margin_ns,
        "within_spread": is_within,
        "too_few_steps": fewest < FEWEST_STEPS,
        "notes": notes,
    }


def _by_cause(side: Side) -> Times:
    prefix = "idle: " * side.has_gpu
    times = {
        prefix + (CAUSES[key[:-1]].words if key[:-1] in CAUSES else key): time_ns
        for key, time_ns in side.causes.items()
    }
    exposed_ns = side.split["exposed_communication"]
    busy = {"GPU work": side.split["busy"] - exposed_ns, "exposed communication": exposed_ns}
    return times | (busy if side.has_gpu else {})


def _lines(before: Side, after: Side) -> tuple[Times, Times]:
    return (before.lines, after.lines) if before.lines and after.lines else ({}, {})


def _by_annotation(side: Side) -> Times:
    """The GPU work that was launched in each, and the idle time during it."""
    times = dict(side.idle_annotations)
    for name, time_ns in side.per_step("annotations").items():
        if name not in ("", "ProfilerStep"):
            times[family_of[name]] = times.get(family_of[name], 0) + time_ns / side.devices
    return {short_label(name): time_ns for name, time_ns in times.items() if name != OTHER}


def _by_kernel(side: Side) -> Times:
    own = side.per_step("kernels").items()
    return {kernel_label(name): time_ns / side.devices for name, time_ns in own if name != OTHER}


# What a view has no names for, but can still tell apart from the rest.
_BESIDES = {"lines": ("GPU busy", "busy"), "kernels": ("GPU idle", "idle")}


def _adding_up(
    view: str,
    times: tuple[Times, Times],
    before: Side,
    after: Side,
    whole: dict[str, Any],
    top: int,
) -> list[dict[str, Any]]:
    """The largest changes, and last whatever else it takes to give the whole."""
    if view in _BESIDES and before.has_gpu:
        label, part = _BESIDES[view]
        times = {**times[0], label: before.split[part]}, {**times[1], label: after.split[part]}
    least_ns = _LEAST_ROW_SHARE * whole["before_ns"]
    rows = [row for row in _changed(*times) if abs(row["change_ns"]) > least_ns][:top]
    old, new = (whole[key] - sum(row[key] for row in rows) for key in ("before_ns", "after_ns"))
    rest = _change(old, new) | {"change_ns": whole["change_ns"] - sum(r["change_ns"] for r in rows)}
    return [*rows, {"label": "all else", "rest": True} | rest]


def _changed(
    old: Times, new: Times, describe: Callable[[str], dict[str, Any]] = lambda name: {"label": name}
) -> list[dict[str, Any]]:
    rows = [
        describe(name) | _change(old.get(name, 0), new.get(name, 0))
        for name in sorted(old.keys() | new.keys())
    ]
    return sorted((row for row in rows if row["change_ns"]), key=lambda row: -abs(row["change_ns"]))


def _ranked(table: str, before: Side, after: Side) -> list[dict[str, Any]]:
    old, new = (side.per_step(table, COUNT) for side in (before, after))
    label = kernel_label if table == "kernels" else short_label

    def describe(name: str) -> dict[str, Any]:
        counts = {"before_count": old[name], "after_count": new[name]}
        return {"name": name, "label": label(name) or "none"} | counts

    return _changed(before.per_step(table), after.per_step(table), describe)


def _changed_spans(before: Side, after: Side) -> list[dict[str, Any]]:
    """Those that both have. Latencies are per call, and not per step."""
    rows = [
        {key: new[key] if new[key] == old[key] else name for key in ("name", "label")}
        | {"before_count": old["count"], "after_count": new["count"]}
        | {key: _change(old[f"{key}_ns"], new[f"{key}_ns"]) for key in ("p50", "p99", "max")}
        for name, new in after.spans.items()
        if (old := before.spans.get(name))
    ]
    return sorted(rows, key=lambda row: -max(abs(row[key]["change_ns"]) for key in ("p50", "p99")))
