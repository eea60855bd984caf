"""The contents of a report, as `--json` prints them. See docs/answers.md."""

from typing import Any

import msgspec

from ...stream.config.times import zone_text
from ...stream.recording.runs import Run
from ...stream.recording.summary import Summary, ranks_among
from ...stream.results.describe import describe_names, describe_process, describe_time
from ...stream.results.findings import MOST_FINDINGS, findings_of
from ...stream.results.trend import step_figures, trend
from ...stream.wire.store.summaries import steps_from
from ...stream.wire.store.tables import Minutes, Steps

VERSION = 1
TREND_CELLS = 48


def report_of(study: Summary, top: int) -> dict[str, Any]:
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
        **source_of(study),
        "findings": _findings(study),
        "runs": [_describe_run(study, run, top) for run in study.runs],
        "activities": study.activities,
        "dropped": msgspec.to_builtins(study.dropped),
        "processes": processes,
        **describe_names([found.tables for found in study.processes.values()], top),
        "incidents": msgspec.to_builtins(study.incidents),
        "jobs": [msgspec.to_builtins(job) | {"run": run and run.number} for run, job in study.jobs],
    }


def _findings(study: Summary) -> list[dict[str, Any]]:
    found = [
        finding | {"run": run.number}
        for run in study.runs
        for finding in findings_of(
            {process: own.tables for process, own in study.of(run).items()},
            [job for own, job in study.jobs if own in (run, None)],
        )
    ]
    return sorted(found, key=lambda one: -one["saving_ns"])[:MOST_FINDINGS]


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


def source_of(study: Summary) -> dict[str, Any]:
    return {
        "start_ns": study.period[0],
        "end_ns": study.period[1],
        "zone": zone_text(study.period[1]),
        "detail": "exact" if study.is_exact else "summaries",
    }


def _describe_run(study: Summary, run: Run, top: int) -> dict[str, Any]:
    own, first = study.of(run), run.first
    periods = Minutes.concat(found.periods for found in ranks_among(own))
    shown = int(periods["start_ns"].min(initial=run.end_ns)), int(periods["end_ns"].max(initial=0))
    return {
        "run": run.number,
        "start_ns": run.start_ns,
        "end_ns": run.end_ns,
        "unfinished": run.is_unfinished,
        "being_recorded": run.is_being_recorded,
        "command": first.command or first.name,
        "job": first.job,
        "hosts": sorted({one.host for one in run.processes}),
        "ranks": len({one.rank for one in run.processes}),
        **{name: first.trace_ids.get(name) for name in ("trace_id", "group_trace_id")},
        "step_times": step_figures(periods),
        "trend": trend(periods, *shown, TREND_CELLS),
        **describe_names([found.tables for found in own.values()], top),
    }
