"""Makes the records of records.py from tables."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import asdict, replace

from ..analysis.model.flops import flops_of, is_attention
from ..analysis.model.memory import peaks_in
from ..analysis.model.shapes import Shape
from ..analysis.ranks.job_summary import JobSummary
from ..analysis.stacks.lines import by_line
from ..analysis.tables.classify import kernel_class
from ..analysis.tables.declarations import LISTED, TABLES
from ..analysis.tables.view import coverage_of
from ..analysis.time.idle import STARTUP, in_words
from ..analysis.time.split import PARTS
from ..model.digest import Tables
from ..model.extent import CPU
from ..model.frames import parsed_frame
from ..model.latencies import distributions, folded, percentile_ns
from ..model.process import Process
from ..model.tally import BYTES, COUNT, NS, OTHER, Tally, merge, tally_of
from ..model.text import kernel_label, short_label
from ..recording.summary import ProcessSummary
from . import records
from .records import Line, NameRow, ProcessInfo, SpanBucket, SpanRow
from .trend import step_figures

NO_NAMES = tally_of({})
_ALL = 16  # of a table whose names are ours


def across(all_tables: list[Tables], table: str) -> Tally:
    """One table, summed over processes and devices."""
    found = [tally for tables in all_tables for key, tally in tables.items() if key[0] == table]
    return merge(tally.narrowed(TABLES[table].kept_width) for tally in found) if found else NO_NAMES


def label_of(table: str, name: str) -> str:
    """Empty for the row with no name."""
    return kernel_label(name) if TABLES[table].names_kernels else short_label(name)


def name_rows(table: str, tally: Tally, most: int) -> list[NameRow]:
    """The heaviest names, and then the rest as `other`."""
    top, rows = tally.narrowed(TABLES[table].kept_width).heaviest(most), []
    for at, (name, values) in enumerate(zip(top.names, top.values.tolist(), strict=True)):
        row = NameRow(name, label_of(table, name) or "none", values[NS], values[COUNT])
        if len(values) > BYTES:
            row.bytes = values[BYTES]
        if TABLES[table].names_kernels:
            row.kernel_class = kernel_class[name]
        if top.longest is not None and top.longest[at].any():
            row.max_ns, start_ns = top.longest[at].tolist()
            row.max_start_ns = start_ns or None
        rows.append(row)
    return rows


def describe_names(
    all_tables: list[Tables], most: int, keys: Sequence[int] = ()
) -> records.NameTables:
    return records.NameTables(
        **{table: name_rows(table, across(all_tables, table), most) for table in LISTED},
        shapes=_shapes(all_tables, most),
        spans=describe_spans(all_tables, most, keys),
        op_coverage=coverage_of(all_tables),
    )


def _shapes(all_tables: list[Tables], most: int) -> list[records.ShapeRow]:
    on_gpus = [{key: tally for key, tally in own.items() if key[1] != CPU} for own in all_tables]
    shapes = across(on_gpus if any(on_gpus) else all_tables, "shapes").without(OTHER)
    return [_shape(row) for row in name_rows("shapes", shapes, most)[:most]]


def _shape(row: NameRow) -> records.ShapeRow:
    op, dims, dtype, causal = Shape.of(row.name)
    flops = (flops_per_call := flops_of(op, dims or [], causal)) and flops_per_call * row.count
    sizes = (
        msgspec.json.format(msgspec.json.encode(size), indent=0) for size in dims or () if size
    )
    label = "too many to show" if dims is None else b" ".join(sizes).decode()
    label = f"{label} {dtype}{' causal' if causal else ''}".strip()
    tflops = flops / row.total_ns / 1e3 if flops and row.total_ns else None
    at_most = is_attention(op) and causal is None
    return records.ShapeRow(
        op, short_label(op), row.total_ns, row.count, dims, dtype, label, flops, tflops, at_most
    )


def describe_spans(all_tables: list[Tables], most: int, keys: Sequence[int] = ()) -> list[SpanRow]:
    """By total time. With each table's process `keys`, they have their `buckets` too."""
    if not (table := across(all_tables, "spans")).names:
        return []
    owners = {
        tuple(longest): key
        for key, tables in zip(keys, all_tables, strict=False)
        if (own := tables.get(("spans", CPU))) and own.longest is not None
        for longest in own.longest.tolist()
    }
    rows = []
    for name, buckets in distributions(folded(table, most, is_rough=False)):
        # A wide bucket of old history can come last and hold shorter calls than a fine one.
        longest = max(buckets, key=lambda bucket: bucket.max_ns)
        listed = [
            SpanBucket(upper_ns, count, max_ns, start_ns, owners.get((max_ns, start_ns)))
            for upper_ns, count, _, max_ns, start_ns in buckets
        ]
        row = SpanRow(
            name,
            short_label(name) or "none",
            total_ns=sum(bucket.total_ns for bucket in buckets),
            count=sum(bucket.spans for bucket in buckets),
            p50_ns=percentile_ns(buckets, 0.5),
            p99_ns=percentile_ns(buckets, 0.99),
            max_ns=longest.max_ns,
            max_start_ns=longest.max_start_ns,
            buckets=listed if keys else None,
        )
        rows.append(row)
    return sorted(rows, key=lambda row: (row.name == OTHER, -row.total_ns))


def describe_process(process: Process) -> ProcessInfo:
    return ProcessInfo(*(getattr(process, name) for name in ProcessInfo.__struct_fields__))


def describe_time(process: Process, summary: ProcessSummary, most: int) -> records.ProcessTimes:
    """Where one process's time went."""
    tables = summary.tables
    devices = {device for table, device in tables if table != "throttling"} - {CPU}
    startup = None
    if startup_ns := across([tables], "idle").column().get(f"{STARTUP}:"):
        startup = records.Startup(startup_ns, _lines(across([tables], "startup_lines"), most))
    return records.ProcessTimes(
        **asdict(describe_process(process)),
        devices=[_device_times(tables, device, most) for device in sorted(devices)],
        main_thread=_idle_causes(tables.get(("idle", CPU), NO_NAMES).without(f"{STARTUP}:"), most),
        lines=_lines(tables.get(("lines", CPU), NO_NAMES), most),
        startup=startup,
        worker_lines=_worker_lines(tables, most),
        regular_phases=name_rows("regular_phases", across([tables], "regular_phases"), most),
        memory=_memory_peaks(tables),
        step_times=step_figures(summary.periods),
        op_coverage=coverage_of([tables]),
        lines_ns=summary.lines_ns,
    )


def _device_times(tables: Tables, device: int, most: int) -> records.DeviceTimes:
    def own(table: str) -> Tally:
        return tables.get((table, device), NO_NAMES)

    launches, delay_ns = own("delays").values[:, [COUNT, NS]].sum(axis=0).tolist()
    bus = {row.name: row for row in name_rows("bus", own("bus"), len(own("bus").names))}
    collectives = name_rows("collectives", own("collectives"), _ALL)
    for row in collectives:
        known = bus.get(row.name)
        row.bus_bytes, row.bus_ns = (known.bytes, known.total_ns) if known else (0, 0)
    return records.DeviceTimes(
        device,
        split_ns={part: own("split").column().get(part, 0) for part in PARTS},
        unknown_ns=sum(own("no_data").column().values()),
        idle_ns=own("idle").renamed(lambda key: key.partition(":")[0]).column(),
        idle=_idle_causes(own("idle"), most),
        lines=_lines(own("lines"), most),
        mean_launch_delay_ns=delay_ns // launches if launches else None,
        classes=name_rows("classes", own("classes"), _ALL),
        copies=name_rows("copies", own("copies"), _ALL),
        collectives=collectives,
        earlier_ns=sum(own("earlier_ops").column().values()),
    )


def without_waits(collectives: list[NameRow], job: JobSummary) -> None:
    """Gives the rows of all a job's devices the bus time of their transfers alone."""
    for name, share in job.transfer_shares.items():
        rows = [row for row in collectives if row.name == name]
        size = sum(row.bus_bytes or 0 for row in rows)
        time_ns = share * sum(row.bus_ns or 0 for row in rows)
        for row in rows:
            row.bus_ns = round(time_ns * (row.bus_bytes or 0) / max(size, 1))
            row.transfer_share = share


def _idle_causes(idle: Tally, most: int) -> list[records.IdleCause]:
    return [
        records.IdleCause(key.partition(":")[2], in_words(key), time_ns, key.partition(":")[0])
        for key, time_ns in idle.heaviest(most).column().items()
        if time_ns
    ]


def _lines(lines: Tally, most: int) -> list[Line]:
    """The user's lines, each with the innermost frame that took most of its time."""
    innermost = {}
    for key in reversed(lines.heaviest(len(lines.names)).names):
        line, _, inner = key.partition("\n")
        innermost[line] = parsed_frame[inner].described if inner else None
    return [
        Line(**parsed_frame[line].as_data(), innermost=innermost[line], total_ns=time_ns)
        for line, time_ns in by_line(lines).heaviest(most + 1).column().items()
        if line != OTHER
    ][:most]


def _worker_lines(tables: Tables, most: int) -> list[Line]:
    """The wait for data, shared out by what the workers were doing in the meantime."""
    lines = tables.get(("worker_lines", CPU), NO_NAMES)
    idle = (tally.column() for (table, _), tally in tables.items() if table == "idle")
    waited_ns = max((causes.get("data_loading:", 0) for causes in idle), default=0)
    whole_ns = max(sum(lines.column().values()), 1)
    return [
        replace(line, total_ns=line.total_ns * waited_ns // whole_ns)
        for line in _lines(lines, most)
    ]


def _memory_peaks(tables: Tables) -> list[records.MemoryPeak]:
    peaks = []
    for (device, ops), size, at_ns in peaks_in(tables.get(("peak_memory", CPU))):
        held = [records.HeldMemory(op, op or "outside any op", own) for op, own in ops or ()]
        if ops is not None and (rest := size - sum(own for _, own in ops)) > 0:
            held.append(records.HeldMemory(OTHER, "other ops, and before the trace", rest))
        gpu = None if device == CPU else device
        peaks.append(records.MemoryPeak(gpu, size, at_ns, sampled=ops is None, ops=held))
    return peaks
