"""Prints a report or a diff."""

import secrets
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from rich import filesize
from rich.console import Console, Group, RenderableType

from ...stream.config.times import instant_text
from ...stream.model.losses import dropped_text
from ...stream.model.text import duration_text
from ...stream.results.encoding import json_text
from ...stream.results.records import NameRow, ShapeRow
from ...stream.wire.store.tables import Steps
from .. import terminal
from ..dumps import DUMP_HOST
from . import history_lines
from .documents import ReportDocument, ReportedRun, listed_steps
from .goodput_lines import goodput_tables
from .stop_lines import stop_lines, stops_among

_RUNS_SHOWN = 4
_STEPS_AT_ONCE = 1 << 12


def print_json(report: ReportDocument) -> None:
    """An hour has hundreds of thousands of steps, which are written a few at a time."""
    mark, encoder = secrets.token_hex(), msgspec.json.Encoder()

    def without_steps(value: Any) -> Any:
        return mark if isinstance(value, Steps) else value

    *pieces, last = json_text(report, without_steps).split(f'"{mark}"')
    for piece, process in zip(pieces, report.processes, strict=True):
        sys.stdout.write(piece + "[")
        for first in range(0, len(process.steps), _STEPS_AT_ONCE):
            steps = listed_steps(process.steps.between(first, first + _STEPS_AT_ONCE))
            lines = "\n" + encoder.encode_lines(steps).decode().rstrip()
            lines = lines.replace("\n", ",\n        ")
            sys.stdout.write(lines if first else lines.removeprefix(","))
        sys.stdout.write("\n      ]" if len(process.steps) else "]")
    print(last)


def print_parts(
    parts: Iterable[RenderableType], is_simulated: bool, console: Console | None = None
) -> None:
    console = console or terminal.open_console()
    if is_simulated:
        console.print(terminal.line("The GPU activity is simulated.", "bold"))
    for at, part in enumerate(parts):
        if at:
            console.print()
        console.print(part)


def report_parts(report: ReportDocument, top: int) -> Iterator[RenderableType]:
    yield from stop_lines(stops_among(report.incidents))
    if all(process.host == DUMP_HOST for process in report.processes):
        return
    yield from terminal.finding_lines(report.findings, len(report.runs) > 1)
    yield from history_lines.runs_table(report.runs)
    totals = terminal.line(f"{report.activities:,} activities; {dropped_text(report.dropped)}")
    yield Group(*history_lines.source_lines(report), totals, *history_lines.left_out_lines(report))
    yield from goodput_tables(report.goodput)
    with_ranks = {own.run for own in report.processes if own.devices or not own.helper}
    runs = [run for run in report.runs if run.run in with_ranks] or report.runs
    if len(runs) > _RUNS_SHOWN:
        yield terminal.line(f"The last {_RUNS_SHOWN} runs follow; choose another with --run.")
    for run in runs[-_RUNS_SHOWN:]:
        if len(report.runs) > 1:
            job = f", job {run.job}" if run.job else ""
            yield terminal.line(f"Run {run.run}{job}", "bold underline")
        yield from _run_parts(report, run, top)


def _run_parts(report: ReportDocument, run: ReportedRun, top: int) -> Iterator[RenderableType]:
    members = {process.key: process for process in report.processes if process.run == run.run}
    working = [own for own in members.values() if own.devices or not own.helper]
    # Plain Python runs no op, and so is taken for a helper.
    ranks = terminal.named(working or [own for own in members.values() if own.lines])
    incidents = [incident for incident in report.incidents if incident.process in members]
    jobs = [job for job in report.jobs if job.run in (run.run, None)]
    yield from history_lines.trend_table(run.trend)
    yield from history_lines.incident_lines(incidents, top)
    if report.start_ns <= run.start_ns and run.end_ns <= report.end_ns:
        yield from terminal.no_step_lines(ranks)
    yield from history_lines.hang_stacks(incidents)
    yield from terminal.estimate_lines(run.op_coverage)
    yield from terminal.job_lines(jobs)
    yield from terminal.time_tables(ranks, top, top)
    yield from terminal.startup_lines(ranks)
    yield from terminal.earlier_work_lines(ranks)
    yield from terminal.step_table(ranks)
    yield from terminal.span_table(run.spans)
    for job in jobs:
        if job.matched:
            waits = ([f"rank {rank}", duration_text(ns)] for rank, ns in job.waited_ns)
            yield from terminal.table(["Waiting in collectives", "Time"], waits)
    devices = [device for rank in ranks.values() for device in rank.devices]
    yield from terminal.name_table("Kernel class", _summed(gpu.classes for gpu in devices))
    yield from _transfers("Copies", "Bandwidth", _summed(gpu.copies for gpu in devices))
    yield from _transfers(
        "Collectives", "Bus bandwidth", _summed(gpu.collectives for gpu in devices)
    )
    yield from terminal.name_tables(run, ranks, run.end_ns)
    heading = f"{'GPU' if terminal.has_kernels(ranks) else 'CPU'} time by op and shape"
    heading += "" if run.op_coverage is None else ", where observed"
    headings = [heading, "", "Calls", "Time", "TFLOP/s"]
    yield from terminal.table(headings, map(_shape_cells, run.shapes), names=2)
    yield from _memory_table(ranks, run.end_ns)


def _shape_cells(shape: ShapeRow) -> list[str]:
    rate = ""
    if shape.tflops is not None:
        digits = 1 if shape.tflops >= 1 else 3
        rate = f"{'up to ' if shape.at_most else ''}{shape.tflops:,.{digits}f}"
    return [shape.label, shape.shape_label, f"{shape.count:,}", duration_text(shape.total_ns), rate]


def _memory_table(processes: terminal.Processes, now_ns: int) -> Iterator[RenderableType]:
    rows = []
    for name, process in processes.items():
        for peak in process.memory:
            device = "CPU" if peak.device is None else f"GPU {peak.device}"
            what = "highest reading" if peak.sampled else "peak"
            when = f"{what} at {instant_text(peak.at_ns, now_ns)}"
            rows.append([f"{name}, {device}", when, filesize.decimal(peak.bytes)])
            ops = [op for op in peak.ops if op.bytes > peak.bytes / 1000]
            shown = ops if len(processes) == 1 else ops[:1]
            rows += (["", op.label, filesize.decimal(op.bytes)] for op in shown)
    return terminal.table(["Allocated memory", "", "Size"], rows, names=2)


def _summed(tables: Iterable[list[NameRow]]) -> list[NameRow]:
    sums: dict[str, NameRow] = {}
    for row in (row for table in tables for row in table):
        total = sums.setdefault(row.name, NameRow(row.name, row.label, 0, 0))
        total.transfer_share = row.transfer_share
        for column in ("count", "total_ns", "bytes", "bus_bytes", "bus_ns"):
            if (value := getattr(row, column)) is not None:
                setattr(total, column, (getattr(total, column) or 0) + value)
    return sorted(sums.values(), key=lambda row: -row.total_ns)


def _transfers(heading: str, rate_heading: str, rows: list[NameRow]) -> Iterator[RenderableType]:
    def cells(row: NameRow) -> list[str]:
        size, time_ns = row.bytes, row.total_ns
        if row.bus_ns is not None:
            size, time_ns = row.bus_bytes, row.bus_ns
        rate = f"{size / time_ns:,.1f} GB/s" if size and time_ns else "-"
        if row.bus_ns and row.transfer_share is None:
            rate = f"at least {rate}"
        waits = [] if row.transfer_share is None else [terminal.share(1 - row.transfer_share, 1)]
        moved = f"{row.bytes:,}" if row.bytes else "-"
        return [row.label, f"{row.count:,}", duration_text(row.total_ns), moved, rate, *waits]

    waiting = ["Waiting"] * any(row.transfer_share is not None for row in rows)
    headings = [heading, "Calls", "Time", "Bytes", rate_heading, *waiting]
    return terminal.table(headings, map(cells, rows))
