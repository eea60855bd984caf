"""Prints a report or a diff."""

import json
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from ...stream.config.settings import Config
from ...stream.model.losses import dropped_text
from ...stream.model.text import duration_text
from .. import terminal
from .documents import COMPARED, diff_of, report_of
from .study import study

_TOTALS = {"step": "Median step", "gpu": "GPU time", "cpu_ops": "Time in ops"}
_DEVICE_TABLES = {"classes": "Kernel class", "copies": "Copies", "collectives": "Collectives"}


def print_report(config: Config, paths: Sequence[Path], top: int, as_json: bool) -> int:
    document = report_of(study(config, paths), top)
    _print(document, None if as_json else _report_parts(document, top))
    return 0


def print_diff(
    config: Config, before: Path, after: Path, fail_over: float | None, top: int, as_json: bool
) -> int:
    studies = [study(config, [path], by_step=True) for path in (before, after)]
    document = diff_of(studies[0], studies[1], fail_over, top)
    _print(document, None if as_json else _diff_parts(document))
    return int(bool(document["exceeded"]))


def _print(document: dict[str, Any], parts: Iterable[RenderableType] | None) -> None:
    console = terminal.open_console()
    if parts is None:
        console.out(json.dumps(document, indent=2))
        return
    if document["simulated"]:
        console.print(terminal.line("The GPU activity is simulated.", "bold"))
    for at, part in enumerate(parts):
        if at:
            console.print()
        console.print(part)


def _report_parts(document: dict[str, Any], top: int) -> Iterator[RenderableType]:
    processes = [one for one in document["processes"] if one["devices"] or not one["helper"]]
    dropped = dropped_text(document["dropped"])
    yield terminal.line(f"{document['activities']:,} activities; {dropped}")
    yield from terminal.estimate_lines(document.get("op_coverage"))
    yield from terminal.job_lines(document["jobs"])
    incidents = [one for one in document["incidents"] if one["type"] != "straggler"]
    yield from map(terminal.incident_line, incidents[:top])
    if len(incidents) > top:
        yield terminal.line(f"and {len(incidents) - top:,} more incidents; --json lists them all")
    yield from terminal.device_tables(processes)
    yield from terminal.thread_tables(processes, top)
    if steps := [_step_row(process) for process in processes if process["steps"]]:
        headings = ["Steps", "Count", "Median", "Slowest", "Busy", "Exposed comm"]
        yield terminal.table(headings, steps)
    for job in document["jobs"]:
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
        if document[table] and (table != "cpu_ops" or not document["kernels"]):
            heading = terminal.heading_of(table, "op_coverage" in document)
            yield terminal.name_table(heading, document[table])


def _step_row(process: dict[str, Any]) -> list[str]:
    steps = [one for one in process["steps"] if one["number"]] or process["steps"]
    durations = [one["duration_ns"] for one in steps]
    busy, idle, exposed = (
        sum(one["split_ns"].get(part, 0) for one in steps)
        for part in ("busy", "idle", "exposed_communication")
    )
    times = map(duration_text, (statistics.median(durations), max(durations)))
    shares = (terminal.share(part, busy + idle) for part in (busy, exposed))
    return [terminal.who(process), f"{len(steps):,}", *times, *shares]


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


def _diff_parts(document: dict[str, Any]) -> Iterator[RenderableType]:
    before, after = document["steps"]
    yield terminal.line(
        f"Per step and rank, from {before:,} steps before and {after:,} after"
        if document["per_step"]
        else "Whole traces per rank, since at least one has no steps"
    )
    yield from terminal.estimate_lines(*document.get("op_coverage", ()))
    headings = ["Before", "After", "Change", ""]
    totals = ([_TOTALS[name], *_change_cells(row)] for name, row in document["totals"].items())
    yield terminal.table(["", *headings], totals)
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
