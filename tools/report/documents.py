"""The contents of a report and of a diff, as `--json` prints them. See docs/answers.md."""

import statistics
from collections import Counter
from typing import Any

from ...stream.analysis.estimates import coverage_of, with_estimates
from ...stream.analysis.plain_data import (
    across,
    describe_job,
    describe_names,
    describe_process,
    describe_time,
)
from ...stream.model.tally import COUNT, NS
from ...stream.model.text import kernel_label, short_label
from .study import Study

VERSION = 1
COMPARED = ("kernels", "ops", "cpu_ops")


def report_of(study: Study, top: int) -> dict[str, Any]:
    status = study.status
    processes = [
        describe_process(process)
        | describe_time(found.tables, top)
        | {
            "steps": [
                {
                    "number": step.number,
                    "start_ns": step.start_ns,
                    "duration_ns": step.end_ns - step.start_ns,
                    "split_ns": step.split,
                    "slow": step.is_slow,
                }
                for step in found.steps
            ],
        }
        for process, found in study.processes.items()
    ]
    return {
        "version": VERSION,
        "simulated": status.simulated,
        "activities": status.totals.activities,
        "dropped": status.ledger.listed(),
        "processes": processes,
        **describe_names([found.tables for found in study.processes.values()], top),
        "incidents": study.incidents,
        "jobs": [describe_job(key, job) for key, job in status.answers.jobs.items()],
    }


class _Side:
    """A trace's times per step and rank. With no steps, each rank's whole trace is one."""

    def __init__(self, study: Study, by_step: bool) -> None:
        ranks = [found for process, found in study.processes.items() if not process.helper]
        ranks = ranks or list(study.processes.values())
        durations = [one.end_ns - one.start_ns for own in ranks for one in own.steps if one.number]
        self.steps = len(durations)
        self.step_ns = statistics.median(durations) if by_step else None
        self._shares = self.steps if by_step else len(ranks)
        self._tables = [with_estimates(own.in_steps if by_step else own.tables) for own in ranks]
        self.coverage = coverage_of(own.tables for own in ranks)
        self.simulated = study.status.simulated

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


def _has_steps(study: Study) -> bool:
    return any(
        step.number and not process.helper
        for process, found in study.processes.items()
        for step in found.steps
    )


def diff_of(before: Study, after: Study, fail_over: float | None, top: int) -> dict[str, Any]:
    by_step = _has_steps(before) and _has_steps(after)
    sides = _Side(before, by_step), _Side(after, by_step)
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
        "simulated": any(side.simulated for side in sides),
        "per_step": by_step,
        "steps": [side.steps for side in sides],
        "totals": totals,
        **{table: _ranked(table, *sides)[:top] for table in COMPARED},
        **({} if coverages == [None, None] else {"op_coverage": coverages}),
        "fail_over": fail_over,
        "exceeded": exceeded,
    }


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
