"""Prints a report or a diff."""

import json
import secrets
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console, Group, RenderableType

from ...stream.analysis.split import PARTS
from ...stream.config.times import period_text
from ...stream.model.losses import dropped_text
from ...stream.model.text import duration_text
from ...stream.wire.store.tables import Steps
from .. import terminal
from .documents import COMPARED
from .history_lines import hang_stacks, incident_lines, runs_table, source_lines, trend_lines

_TOTALS = {"step": "Median step", "gpu": "GPU time", "cpu_ops": "Time in ops"}
_DEVICE_TABLES = {"classes": "Kernel class", "copies": "Copies", "collectives": "Collectives"}
_RUNS_SHOWN = 4
_STEPS_AT_ONCE = 1 << 12


def print_json(document: dict[str, Any]) -> None:
    """An hour has hundreds of thousands of steps, which are written a few at a time."""
    tables: list[Steps] = []

    def placeholder(steps: Steps) -> str:
        tables.append(steps)
        return mark

    mark = secrets.token_hex()
    pieces = json.dumps(document, indent=2, default=placeholder).split(f'"{mark}"')
    for piece, steps in zip(pieces, tables, strict=False):
        sys.stdout.write(piece + "[")
        for first in range(0, len(steps), _STEPS_AT_ONCE):
            lines = _step_lines(steps.between(first, first + _STEPS_AT_ONCE))
            sys.stdout.write("," * bool(first) + ",".join(lines))
        sys.stdout.write("\n      ]" if len(steps) else "]")
    print(pieces[-1])


def _step_lines(steps: Steps) -> Iterator[str]:
    """As `listed_steps` has them, at a quarter of the cost."""
    parts = ", ".join(f'"{part}": %d' for part in PARTS)
    columns = "number", "start_ns", "duration_ns", "slow", *(f"{part}_ns" for part in PARTS)
    for pace_ns, number, start_ns, duration_ns, is_slow, *split in zip(
        steps.times.tolist(), *(steps[name].tolist() for name in columns), strict=True
    ):
        yield (
            f'\n        {{"number": {number}, "start_ns": {start_ns}, '
            f'"duration_ns": {duration_ns}, '
            f'"gpu_pace_ns": {pace_ns if split[0] >= 0 else "null"}, '
            f'"split_ns": {{{parts % tuple(split) if split[0] >= 0 else ""}}}, '
            f'"slow": {"true" if is_slow else "false"}}}'
        )


def print_parts(
    document: dict[str, Any], parts: Iterable[RenderableType], console: Console | None = None
) -> None:
    console = console or terminal.open_console()
    if document["simulated"]:
        console.print(terminal.line("The GPU activity is simulated.", "bold"))
    for at, part in enumerate(parts):
        if at:
            console.print()
        console.print(part)


def report_parts(document: dict[str, Any], top: int) -> Iterator[RenderableType]:
    yield runs_table(document["runs"])
    totals = f"{document['activities']:,} activities; {dropped_text(document['dropped'])}"
    yield Group(*source_lines(document), terminal.line(totals))
    ranks = [one for one in document["processes"] if one["devices"] or not one["helper"]]
    runs = [run for run in document["runs"] if any(one["run"] == run["run"] for one in ranks)]
    runs = runs or document["runs"]
    if len(runs) > _RUNS_SHOWN:
        yield terminal.line(f"The last {_RUNS_SHOWN} runs follow; choose another with --run.")
    for run in runs[-_RUNS_SHOWN:]:
        keys = {one["key"] for one in document["processes"] if one["run"] == run["run"]}
        if len(document["runs"]) > 1:
            job = f", job {run['job']}" * bool(run["job"])
            yield terminal.line(f"Run {run['run']}{job}", "bold underline")
        yield from trend_lines(run)
        incidents = [one for one in document["incidents"] if one["process"] in keys]
        yield from incident_lines(incidents, top)
        yield from hang_stacks(incidents)
        jobs = [job for job in document["jobs"] if job["run"] in (run["run"], None)]
        yield from _run_parts(run, [one for one in ranks if one["key"] in keys], jobs, top)


def _run_parts(
    run: dict[str, Any], processes: list[dict[str, Any]], jobs: list[dict[str, Any]], top: int
) -> Iterator[RenderableType]:
    yield from terminal.estimate_lines(run.get("op_coverage"))
    yield from terminal.job_lines(jobs)
    yield from terminal.device_tables(processes)
    yield from terminal.thread_tables(processes, top)
    yield from terminal.line_tables(processes, top)
    yield from terminal.startup_lines(processes)
    yield from terminal.step_tables(processes)
    yield from terminal.span_tables(run["spans"])
    for job in jobs:
        if job["matched"]:
            waits = ([f"rank {rank}", duration_text(ns)] for rank, ns in job["waited_ns"])
            yield terminal.table(["Waiting in collectives", "Time"], waits)
    for table, heading in _DEVICE_TABLES.items():
        if rows := _summed(table, processes):
            yield (
                _with_bytes(heading, rows)
                if "bytes" in rows[0]
                else terminal.name_table(heading, rows)
            )
    for table in terminal.NAME_TABLES:
        if run[table] and (table != "cpu_ops" or not run["kernels"]):
            yield terminal.name_table(terminal.heading_of(table, "op_coverage" in run), run[table])


def _summed(table: str, processes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    sums: dict[str, dict[str, Any]] = {}
    for row in (row for one in processes for device in one["devices"] for row in device[table]):
        known = sums.setdefault(row["name"], {"label": row["label"]})
        for key in row.keys() & {"count", "total_ns", "bytes"}:
            known[key] = known.get(key, 0) + row[key]
    return sorted(sums.values(), key=lambda row: -row["total_ns"])


def _with_bytes(heading: str, rows: list[dict[str, Any]]) -> RenderableType:
    return terminal.table(
        [heading, "Calls", "Time", "Bytes"],
        (
            [one["label"], f"{one['count']:,}", duration_text(one["total_ns"]), f"{one['bytes']:,}"]
            for one in rows
        ),
    )


def _change_cells(row: dict[str, Any]) -> list[str]:
    before, after, change = (
        duration_text(row[f"{key}_ns"]) for key in ("before", "after", "change")
    )
    percent = "new" if row["percent"] is None else f"{row['percent']:+.1f}%"
    return [before, after, "+" * (row["change_ns"] > 0) + change, percent]


def diff_parts(document: dict[str, Any]) -> Iterator[RenderableType]:
    before, after = document["steps"]
    sides = (
        f"{name}: {period_text(side['start_ns'], side['end_ns'])} {side['zone']}"
        + ", from summaries alone" * (side["detail"] != "exact")
        for name, side in zip(("Before", "After"), document["sides"], strict=True)
    )
    yield Group(*map(terminal.line, sides))
    yield terminal.line(
        f"Per step and rank, from {before:,} steps before and {after:,} after"
        if document["per_step"]
        else "Whole traces per rank, since at least one has no steps"
    )
    yield from terminal.estimate_lines(*document.get("op_coverage", ()))
    headings = ["Before", "After", "Change", ""]
    totals = ([_TOTALS[name], *_change_cells(row)] for name, row in document["totals"].items())
    yield terminal.table(["", *headings], totals)
    if lines := [[row["label"], *_change_cells(row)] for row in document["lines"]]:
        yield terminal.table(["Idle by line of code (estimate)", *headings], lines)
    for key in ("p50", "p99"):
        if rows := [
            [
                one["label"],
                *_change_cells(one[key]),
                f"{one['before_count']:,} > {one['after_count']:,}",
            ]
            for one in document["spans"]
        ]:
            yield terminal.table([f"Span, {key}", *headings, "Count"], rows)
    for table in COMPARED:
        rows = [
            [row["label"], *_change_cells(row), f"{row['before_count']:g} > {row['after_count']:g}"]
            for row in document[table]
        ]
        if rows:
            heading = terminal.heading_of(table, "op_coverage" in document)
            yield terminal.table([heading, *headings, "Calls"], rows)
    for name in document["exceeded"]:
        yield terminal.line(
            f"{_TOTALS[name]} grew by more than {document['fail_over']:g}%", "bold red"
        )
