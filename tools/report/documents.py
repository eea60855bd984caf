"""The contents of a report and of a diff, as `--json` prints them. See docs/answers.md."""

from collections import Counter, defaultdict
from typing import Any

from ...stream.analysis.estimates import coverage_of, with_estimates
from ...stream.analysis.lines import by_line
from ...stream.analysis.plain_data import (
    across,
    describe_names,
    describe_process,
    describe_spans,
    describe_time,
)
from ...stream.analysis.runs import Run
from ...stream.analysis.startup import with_startup_apart
from ...stream.analysis.trend import step_figures, trend
from ...stream.config.times import period_text, zone_text
from ...stream.model.digest import CPU, STEPS
from ...stream.model.errors import KinestreamError
from ...stream.model.frames import parsed_frame
from ...stream.model.latencies import family_of
from ...stream.model.process import Process
from ...stream.model.tally import COUNT, NS, OTHER
from ...stream.model.text import kernel_label, short_label
from ...stream.wire.store.summaries import steps_from
from ...stream.wire.store.tables import Minutes, Steps
from .study import Findings, Study

VERSION = 1
COMPARED = ("kernels", "ops", "cpu_ops")
TREND_CELLS = 48
_RUNS_NAMED, _MOST_SPANS = 8, 256


def report_of(study: Study, top: int) -> dict[str, Any]:
    """Each process's `steps` is still a table, for `listed_steps`."""
    numbers = {process: run.number for run in study.runs for process in run.processes}
    processes = [
        describe_process(process)
        | describe_time(found.tables, top)
        | {"run": numbers[process], "step_times": step_figures(found.periods), "steps": found.steps}
        for process, found in study.processes.items()
    ]
    return {
        "version": VERSION,
        "simulated": study.simulated,
        **_source_of(study),
        "runs": [_describe_run(study, run, top) for run in study.runs],
        "activities": study.activities,
        "dropped": study.dropped,
        "processes": processes,
        **describe_names([found.tables for found in study.processes.values()], top),
        "incidents": study.incidents,
        "jobs": [job | {"run": run and run.number} for run, job in study.jobs],
    }


def listed_steps(steps: Steps) -> list[dict[str, Any]]:
    return [
        {
            "number": step.number,
            "start_ns": step.start_ns,
            "duration_ns": step.end_ns - step.start_ns,
            "gpu_pace_ns": step.time_ns if step.split else None,
            "split_ns": step.split,
            "slow": step.is_slow,
        }
        for step in steps_from(steps)
    ]


def _source_of(study: Study) -> dict[str, Any]:
    return {
        "start_ns": study.period[0],
        "end_ns": study.period[1],
        "zone": zone_text(study.period[1]),
        "detail": "exact" if study.is_exact else "summaries",
    }


def _ranks(processes: dict[Process, Findings]) -> list[Findings]:
    return [one for process, one in processes.items() if not process.helper] or [
        *processes.values()
    ]


def _describe_run(study: Study, run: Run, top: int) -> dict[str, Any]:
    own, first = study.of(run), run.first
    periods = Minutes.concat(found.periods for found in _ranks(own))
    shown = int(periods["start_ns"].min(initial=run.end_ns)), int(periods["end_ns"].max(initial=0))
    return {
        "run": run.number,
        "start_ns": run.start_ns,
        "end_ns": run.end_ns,
        "command": first.command or first.name,
        "job": first.job,
        "hosts": sorted({one.host for one in run.processes}),
        "ranks": len({one.rank for one in run.processes}),
        **{name: first.trace_ids.get(name) for name in ("trace_id", "group_trace_id")},
        "step_times": step_figures(periods),
        "trend": trend(periods, *shown, TREND_CELLS),
        **describe_names([found.tables for found in own.values()], top),
    }


def _one_run(study: Study, side: str) -> dict[Process, Findings]:
    """A launcher or a preparing script that has no steps is no reason to refuse."""
    runs = [run for run in study.runs if not run.first.helper] or study.runs
    runs = [run for run in runs if any(one.counted_steps for one in study.of(run).values())] or runs
    if len(runs) > 1:
        named = (
            f"{one.number} ({period_text(one.start_ns, one.end_ns)})" for one in runs[-_RUNS_NAMED:]
        )
        raise KinestreamError(
            f"{side.upper()} holds {len(runs):,} runs, among them {', '.join(named)}; "
            f"choose one with --{side}-run"
        )
    return study.of(runs[0])


def _lines_of(own: Findings, by_step: bool) -> dict[str, float]:
    """For each step, and by label, since two checkouts of one program have different paths."""
    lines, shares = (
        across([with_startup_apart(own.tables)], "lines"),
        max(own.counted_steps, 1) if by_step else 1,
    )
    if by_step and (in_steps := own.tables.get(("step_lines", CPU))):
        lines, shares = in_steps, max(in_steps.column(COUNT).get(STEPS, 0), 1)
    times = by_line(lines).renamed(lambda line: parsed_frame[line].label).column() if lines else {}
    return {line: time_ns / shares for line, time_ns in times.items() if line not in (OTHER, STEPS)}


class _Side:
    """A run's times per step and rank. With no steps, each rank's whole time is one."""

    def __init__(self, processes: dict[Process, Findings], by_step: bool) -> None:
        ranks = _ranks(processes)
        figures = step_figures(Minutes.concat(own.periods for own in ranks if own.counted_steps))
        self.steps = figures.get("count", 0)
        self.step_ns = figures["median_ns"] if by_step else None
        self._shares = sum(own.counted_steps for own in ranks) if by_step else len(ranks)
        self._tables = [with_estimates(own.in_steps if by_step else own.tables) for own in ranks]
        self.lines = defaultdict[str, float](float)
        for own in ranks:
            for line, time_ns in _lines_of(own, by_step).items():
                self.lines[line] += time_ns / len(ranks)
        spans = describe_spans([own.tables for own in processes.values()], _MOST_SPANS)
        self.spans = {family_of[one["name"]]: one for one in spans}
        self.coverage = coverage_of(own.tables for own in ranks)

    def per_step(self, table: str, column: int) -> Counter[str]:
        found = across(self._tables, table)
        values = found.column(column) if found else {}
        return Counter({name: value / self._shares for name, value in values.items()})


def _change(before: float, after: float) -> dict[str, Any]:
    return {
        "before_ns": round(before),
        "after_ns": round(after),
        "change_ns": round(after - before),
        "percent": (after / before - 1) * 100 if before else None,
    }


def _has_steps(processes: dict[Process, Findings]) -> bool:
    return any(one.counted_steps and not process.helper for process, one in processes.items())


def diff_of(before: Study, after: Study, fail_over: float | None, top: int) -> dict[str, Any]:
    runs = _one_run(before, "before"), _one_run(after, "after")
    by_step = all(map(_has_steps, runs))
    sides = _Side(runs[0], by_step), _Side(runs[1], by_step)
    totals = {}
    if sides[0].step_ns is not None and sides[1].step_ns is not None:
        totals["step"] = _change(sides[0].step_ns, sides[1].step_ns)
    gpu_ns = [side.per_step("ops", NS).total() for side in sides]
    if any(gpu_ns):
        totals["gpu"] = _change(*gpu_ns)
    elif not by_step:
        totals["cpu_ops"] = _change(*(side.per_step("cpu_ops", NS).total() for side in sides))
    exceeded = [
        name
        for name, total in totals.items()
        if fail_over is not None and total["change_ns"] * 100 > fail_over * total["before_ns"]
    ]
    coverages = [side.coverage for side in sides]
    return {
        "version": VERSION,
        "simulated": before.simulated or after.simulated,
        "sides": [_source_of(before), _source_of(after)],
        "per_step": by_step,
        "steps": [side.steps for side in sides],
        "totals": totals,
        **{table: _ranked(table, *sides)[:top] for table in COMPARED},
        "lines": _changed_lines(*sides)[:top],
        "spans": _changed_spans(*sides)[:top],
        **({} if coverages == [None, None] else {"op_coverage": coverages}),
        "fail_over": fail_over,
        "exceeded": exceeded,
    }


def _changed_spans(before: _Side, after: _Side) -> list[dict[str, Any]]:
    """Those that both have. Latencies are per call, and not per step."""
    rows = [
        {key: new[key] if new[key] == old[key] else name for key in ("name", "label")}
        | {"before_count": old["count"], "after_count": new["count"]}
        | {key: _change(old[f"{key}_ns"], new[f"{key}_ns"]) for key in ("p50", "p99", "max")}
        for name, new in after.spans.items()
        if (old := before.spans.get(name))
    ]
    return sorted(rows, key=lambda row: -max(abs(row[key]["change_ns"]) for key in ("p50", "p99")))


def _changed_lines(before: _Side, after: _Side) -> list[dict[str, Any]]:
    """None unless both have stacks."""
    old, new = before.lines, after.lines
    lines = sorted(old.keys() | new.keys()) if old and new else []
    rows = [{"label": line, **_change(old[line], new[line])} for line in lines]
    return sorted((row for row in rows if row["change_ns"]), key=lambda row: -abs(row["change_ns"]))


def _ranked(table: str, before: _Side, after: _Side) -> list[dict[str, Any]]:
    old, new = (side.per_step(table, NS) for side in (before, after))
    old_counts, new_counts = (side.per_step(table, COUNT) for side in (before, after))
    label = kernel_label if table == "kernels" else short_label
    rows = [
        {"name": name, "label": label(name) or "none", **_change(old[name], new[name])}
        | {"before_count": old_counts[name], "after_count": new_counts[name]}
        for name in sorted(old.keys() | new.keys())
    ]
    return sorted((row for row in rows if row["change_ns"]), key=lambda row: -abs(row["change_ns"]))
