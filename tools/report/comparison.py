"""Compares two runs."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from ...stream.analysis.time.idle import CAUSES
from ...stream.model.latencies import family_of
from ...stream.model.tally import COUNT, OTHER
from ...stream.model.text import duration_text, kernel_label, short_label
from ...stream.recording.summary import Summary
from ...stream.results.describe import label_of
from .changes import COMPARED, Change, Diff, Obstacle, SpanChange, Verdict
from .comparability import not_comparable, unlike_coverage
from .documents import VERSION, source_of
from .side import Side, has_steps, one_run
from .step_sample import FEWEST_STEPS, UNLIKE_COVERAGE, like_steps

_LEAST_ROW_SHARE = 0.0005  # of a step, for a change to have a row in the breakdown
_LEAST_PAUSE_SHARE = 0.05
Times = Mapping[str, float]


def diff_of(before: Summary, after: Summary, fail_over: float | None, top: int) -> Diff:
    runs = one_run(before, "before"), one_run(after, "after")
    by_step = all(map(has_steps, runs))
    sides = Side(before, runs[0], by_step), Side(after, runs[1], by_step)
    compared = like_steps(sides[0].all_steps, sides[1].all_steps, sides[0].ranks)
    sides[0].compared, sides[1].compared = compared.before, compared.after
    totals = _totals(*sides, by_step)
    exceeded = [
        name
        for name, total in totals.items()
        if fail_over is not None and total.change_ns * 100 > fail_over * total.before_ns
    ]
    reasons, coverages = not_comparable(*sides, totals), [side.coverage for side in sides]
    if not (by_step and compared.is_fair):
        reasons += unlike_coverage(*sides, None if fail_over is None else exceeded)
    tables: dict[str, Any] = {table: _ranked(table, *sides)[:top] for table in COMPARED}
    diff = Diff(
        version=VERSION,
        simulated=before.simulated or after.simulated,
        verdict=_verdict(reasons, exceeded, fail_over),
        not_comparable=reasons,
        fail_over=fail_over,
        exceeded=exceeded,
        sides=[source_of(before), source_of(after)],
        per_step=by_step,
        steps=[side.steps for side in sides],
        totals=totals,
        breakdown=_breakdown(*sides, top),
        lines=_changed(*lines)[:top] if all(lines := [side.lines for side in sides]) else [],
        spans=_changed_spans(*sides)[:top],
        op_coverage=None if coverages == [None, None] else coverages,
        **tables,
    )
    if by_step:
        diff.tail = _tail(*sides)
        _add_confidence(diff, *sides)
    return diff


def _verdict(reasons: list[Obstacle], exceeded: list[str], fail_over: float | None) -> Verdict:
    if reasons:
        return "not_comparable"
    return "regression" if exceeded else "not_judged" if fail_over is None else "pass"


def _change(before: float, after: float, label: str | None = None) -> Change:
    percent = (after / before - 1) * 100 if before else None
    return Change(round(before), round(after), round(after - before), percent, label)


def _totals(before: Side, after: Side, by_step: bool) -> dict[str, Change]:
    totals = {}
    if by_step:
        totals["step"] = _change(before.compared.median_ns, after.compared.median_ns)
        totals["mean_step"] = _change(before.mean_ns, after.mean_ns)
    else:
        totals["period"] = _change(before.mean_ns, after.mean_ns)
    if any(gpu_ns := [side.per_step("ops").total() for side in (before, after)]):
        totals["gpu"] = _change(gpu_ns[0], gpu_ns[1])
    elif not by_step:
        old, new = before.outermost_ops_ns, after.outermost_ops_ns
        if old is None or new is None:
            old, new = (side.per_step("cpu_ops").total() for side in (before, after))
        totals["cpu_ops"] = _change(old, new)
    return totals


def _tail(before: Side, after: Side) -> dict[str, Change]:
    tail = {"max": _change(before.compared.max_ns, after.compared.max_ns)}
    if (old := before.compared.p99_ns) is not None and (new := after.compared.p99_ns) is not None:
        tail = {"p99": _change(old, new)} | tail
    return tail


def _breakdown(before: Side, after: Side, top: int) -> dict[str, list[Change]]:
    whole = _change(before.mean_ns, after.mean_ns)
    return {
        view: _adding_up(*times, whole, top)
        for view, times_of in _VIEWS.items()
        if all(times := (times_of(before), times_of(after)))
        or (any(times) and view not in ("lines", "phases"))  # which both sides must have
    }


def _add_confidence(diff: Diff, before: Side, after: Side) -> None:
    """The margin is about the 95% interval of the change of the mean."""
    errors, notes = [side.compared.error_ns(side.ranks) for side in (before, after)], []
    margin_ns = None if None in errors else round(2 * math.hypot(*filter(None, errors)))
    is_within = None if margin_ns is None else abs(after.mean_ns - before.mean_ns) <= margin_ns
    fewest = min(side.steps // side.ranks for side in (before, after))
    if fewest < FEWEST_STEPS:
        notes.append(f"This rests on too few steps: {fewest}, where {FEWEST_STEPS} are needed.")
    if margin_ns and is_within:
        spread = duration_text(margin_ns)
        notes.append(f"The change of the mean is within the spread of the steps, +/- {spread}.")
    if abs(after.pause_ns - before.pause_ns) > _LEAST_PAUSE_SHARE * before.mean_ns:
        old, new = map(duration_text, (before.pause_ns, after.pause_ns))
        notes.append(f"The time between two steps went from {old} to {new}. It is not judged.")
    notes += _coverage_notes(before, after)
    if before.is_being_recorded or after.is_being_recorded:
        notes.append("A run is unfinished: it is still being recorded.")
    diff.margin_ns, diff.within_spread = margin_ns, is_within
    diff.too_few_steps, diff.notes = fewest < FEWEST_STEPS, notes


def _coverage_notes(before: Side, after: Side) -> list[str]:
    old, new = before.all_steps.coverage, after.all_steps.coverage
    if abs(new - old) <= UNLIKE_COVERAGE:
        return []
    observed = f"Ops were observed in {old:.0%} of the steps before and {new:.0%} after"
    if abs(after.compared.coverage - before.compared.coverage) > UNLIKE_COVERAGE:
        side = "after" if after.compared.coverage > before.compared.coverage else "before"
        return [f"{observed}, so the steps {side} hold more of our own cost."]
    return [
        f"{observed}, so step times are from steps of like coverage. "
        "The other tables are from all steps, and hold some of our own cost."
    ]


def _by_cause(side: Side) -> Times:
    prefix = "idle: " * side.has_gpu
    times = {
        prefix + (CAUSES[key[:-1]].words if key[:-1] in CAUSES else key): time_ns
        for key, time_ns in side.causes.items()
    }
    exposed_ns = side.split["exposed_communication"]
    busy = {"GPU work": side.split["busy"] - exposed_ns, "exposed communication": exposed_ns}
    return times | (busy if side.has_gpu else {})


def _by_line(side: Side) -> Times:
    return side.lines and side.lines | ({"GPU busy": side.split["busy"]} if side.has_gpu else {})


def _by_annotation(side: Side) -> Times:
    """The GPU work that was launched in each, and the idle time during it."""
    if not side.steps:
        return {}
    times = dict(side.idle_annotations)
    for name, time_ns in side.per_step("annotations").items():
        if name not in ("", "ProfilerStep"):
            times[family_of[name]] = times.get(family_of[name], 0) + time_ns / side.devices
    outside = {"outside any annotation": max(side.mean_ns - sum(times.values()), 0)}
    named = {short_label(name): time_ns for name, time_ns in times.items() if name != OTHER}
    return named and named | outside


def _by_kernel(side: Side) -> Times:
    own = side.per_step("kernels").items()
    times = {kernel_label(name): time_ns / side.devices for name, time_ns in own if name != OTHER}
    return times and times | {"GPU idle": side.mean_ns - side.split["busy"]}


_VIEWS: dict[str, Callable[[Side], Times]] = {
    "phases": lambda side: side.phases,
    "causes": _by_cause,
    "lines": _by_line,
    "annotations": _by_annotation,
    "kernels": _by_kernel,
}


def _adding_up(before: Times, after: Times, whole: Change, top: int) -> list[Change]:
    """The largest changes, and last whatever else it takes to give the whole."""
    least_ns = _LEAST_ROW_SHARE * whole.before_ns
    rows = [row for row in _changed(before, after) if abs(row.change_ns) > least_ns][:top]
    old_ns = whole.before_ns - sum(row.before_ns for row in rows)
    rest = _change(old_ns, whole.after_ns - sum(row.after_ns for row in rows), "all else")
    rest.change_ns, rest.rest = whole.change_ns - sum(row.change_ns for row in rows), True
    return [*rows, rest]


def _changed(old: Times, new: Times) -> list[Change]:
    rows = (_change(old.get(name, 0), new.get(name, 0), name) for name in sorted({*old, *new}))
    return sorted((row for row in rows if row.change_ns), key=lambda row: -abs(row.change_ns))


def _ranked(table: str, before: Side, after: Side) -> list[Change]:
    old_counts, new_counts = (side.per_step(table, COUNT) for side in (before, after))
    rows = _changed(before.per_step(table), after.per_step(table))
    for row in rows:
        row.name = name = row.label or ""
        row.label = label_of(table, name) or "none"
        row.before_count, row.after_count = old_counts[name], new_counts[name]
    return rows


def _changed_spans(before: Side, after: Side) -> list[SpanChange]:
    """Those that both have. Latencies are per call, and not per step."""
    rows = [
        SpanChange(
            new.name if new.name == old.name else family,
            new.label if new.label == old.label else family,
            old.count,
            new.count,
            p50=_change(old.p50_ns, new.p50_ns),
            p99=_change(old.p99_ns, new.p99_ns),
            max=_change(old.max_ns, new.max_ns),
        )
        for family, new in after.spans.items()
        if (old := before.spans.get(family))
    ]
    return sorted(rows, key=lambda row: -max(abs(row.p50.change_ns), abs(row.p99.change_ns)))
