"""Prints a report or a diff."""

import json
import secrets
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from rich import filesize
from rich.console import Console, Group, RenderableType

from ...stream.analysis.time.split import PARTS
from ...stream.config.times import instant_text
from ...stream.model.losses import Dropped, dropped_text
from ...stream.model.text import duration_text
from ...stream.wire.store.tables import Steps
from .. import terminal
from .history_lines import (
    hang_stacks,
    incident_lines,
    runs_table,
    source_lines,
    trend_lines,
    unfinished_lines,
)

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
    yield from terminal.finding_lines(document["findings"], len(document["runs"]) > 1)
    yield runs_table(document["runs"])
    dropped = dropped_text(msgspec.convert(document["dropped"], list[Dropped]))
    totals = f"{document['activities']:,} activities; {dropped}"
    yield Group(*unfinished_lines(document["runs"]), *source_lines(document), terminal.line(totals))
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
            heading = terminal.heading_of(table, "op_coverage" in run)
            yield terminal.name_table(heading, run[table], now_ns=run["end_ns"])
    if run["shapes"]:
        yield _shapes_table(run["shapes"], bool(run["kernels"]), "op_coverage" in run)
    yield from _memory_tables(processes, run["end_ns"])


def _shapes_table(shapes: list[dict[str, Any]], has_gpu: bool, is_sampled: bool) -> RenderableType:
    heading = f"{'GPU' if has_gpu else 'CPU'} time by op and shape{', where observed' * is_sampled}"
    rows = (
        [
            one["label"],
            one["shape_label"],
            f"{one['count']:,}",
            duration_text(one["total_ns"]),
            ""
            if (rate := one["tflops"]) is None
            else f"{'up to ' * one['at_most']}{rate:,.{1 if rate >= 1 else 3}f}",
        ]
        for one in shapes
    )
    return terminal.table([heading, "", "Calls", "Time", "TFLOP/s"], rows, names=2)


def _memory_tables(processes: list[dict[str, Any]], now_ns: int) -> Iterator[RenderableType]:
    peaks = [(place, peak) for place, one in terminal.named(processes) for peak in one["memory"]]
    rows = []
    for place, peak in peaks:
        device = "CPU" if peak["device"] is None else f"GPU {peak['device']}"
        when = f"{'highest reading' if peak['sampled'] else 'peak'} at "
        when += instant_text(peak["at_ns"], now_ns)
        rows.append([f"{place}, {device}", when, filesize.decimal(peak["bytes"])])
        held = [one for one in peak["ops"] if one["bytes"] > peak["bytes"] / 1000]
        rows += (
            ["", one["label"], filesize.decimal(one["bytes"])]
            for one in held[: None if len(processes) == 1 else 1]
        )
    if rows:
        yield terminal.table(["Allocated memory", "", "Size"], rows, names=2)


def _summed(table: str, processes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    sums: dict[str, dict[str, Any]] = {}
    for row in (row for one in processes for device in one["devices"] for row in device[table]):
        known = sums.setdefault(row["name"], {"label": row["label"]})
        for key in row.keys() & {"count", "total_ns", "bytes", "bus_bytes", "bus_ns"}:
            known[key] = known.get(key, 0) + row[key]
    return sorted(sums.values(), key=lambda row: -row["total_ns"])


def _with_bytes(heading: str, rows: list[dict[str, Any]]) -> RenderableType:
    def cells(row: dict[str, Any]) -> list[str]:
        size, time_ns = row.get("bus_bytes", row["bytes"]), row.get("bus_ns", row["total_ns"])
        rate = f"{size / time_ns:,.1f} GB/s" if size and time_ns else "-"
        moved = f"{row['bytes']:,}" if row["bytes"] else "-"
        return [row["label"], f"{row['count']:,}", duration_text(row["total_ns"]), moved, rate]

    rate = "Bus bandwidth" if "bus_ns" in rows[0] else "Bandwidth"
    return terminal.table([heading, "Calls", "Time", "Bytes", rate], map(cells, rows))
