"""Tables as plain data, in the one form that the page, `top` and `report --json` share."""

import json
from collections.abc import Sequence
from typing import Any, cast

from ..analysis.model.flops import flops_of, is_attention
from ..analysis.model.memory import peaks_in
from ..analysis.model.shapes import Shape
from ..analysis.stacks.lines import by_line
from ..analysis.tables.classify import kernel_class
from ..analysis.tables.declarations import LISTED
from ..analysis.tables.view import coverage_of
from ..analysis.time.idle import STARTUP, in_words
from ..analysis.time.split import PARTS
from ..model.digest import CPU, Tables
from ..model.frames import parsed_frame
from ..model.latencies import distributions, folded, percentile_ns
from ..model.process import Process
from ..model.tally import BYTES, COUNT, NS, OTHER, Tally, merge
from ..model.text import kernel_label, short_label

_ALL = 16  # of a table whose names are ours
_COLUMNS = ("count", "total_ns", "bytes")


def describe_process(process: Process) -> dict[str, Any]:
    names = "key", "pid", "host", "name", "rank", "world_size", "helper", "simulated", "job"
    return {name: getattr(process, name) for name in names}


def listed(table: str, tally: Tally | None, most: int) -> list[dict[str, Any]]:
    """The heaviest names, and then the rest as `other`."""
    if tally is None:
        return []
    top = tally.narrowed(3 if table in ("copies", "collectives") else 2).heaviest(most)
    rows = []
    for at, (name, values) in enumerate(zip(top.names, top.values.tolist(), strict=True)):
        row: dict[str, Any] = {"name": name, "label": short_label(name) or "none"}
        if table == "kernels":
            row |= {"label": kernel_label(name), "class": kernel_class[name]}
        row |= dict(zip(_COLUMNS, values, strict=False))
        if top.longest is not None and top.longest[at].any():
            max_ns, start_ns = top.longest[at].tolist()
            row |= {"max_ns": max_ns, "max_start_ns": start_ns or None}
        rows.append(row)
    return rows


def _collectives(tables: Tables, device: int) -> list[dict[str, Any]]:
    """`bus_ns` is the time of those calls whose bytes on the bus are known."""
    bus = tables.get(("bus", device))
    times, sizes = (bus.column(NS), bus.column(BYTES)) if bus else ({}, {})
    return [
        row | {"bus_bytes": sizes.get(row["name"], 0), "bus_ns": times.get(row["name"], 0)}
        for row in listed("collectives", tables.get(("collectives", device)), _ALL)
    ]


def describe_shapes(all_tables: list[Tables], most: int) -> list[dict[str, Any]]:
    on_gpus = [{key: one for key, one in own.items() if key[1] != CPU} for own in all_tables]
    table = across(on_gpus if any(on_gpus) else all_tables, "shapes")
    rows = []
    for row in listed("shapes", table and table.without(OTHER), most)[:most]:
        op, dims, dtype, causal = Shape.of(row["name"])
        flops = flops_of(op, dims or [], causal)
        sizes = (
            "too many to show" if dims is None else " ".join(json.dumps(one) for one in dims if one)
        )
        rows.append(
            row
            | {"name": op, "label": short_label(op), "dims": dims, "dtype": dtype}
            | {
                "shape_label": f"{sizes} {dtype}{' causal' * bool(causal)}".strip(),
                "flops": flops and flops * row["count"],
                "tflops": flops * row["count"] / row["total_ns"] / 1e3
                if flops and row["total_ns"]
                else None,
                "at_most": is_attention(op) and causal is None,  # a causal mask would halve it
            }
        )
    return rows


def describe_memory(tables: Tables) -> list[dict[str, Any]]:
    described = []
    for (device, ops), size, at_ns in peaks_in(tables.get(("peak_memory", CPU))):
        held = [
            {"name": op, "label": op or "outside any op", "bytes": own} for op, own in ops or ()
        ]
        if ops is not None and (rest := size - sum(own for _, own in ops)) > 0:
            held.append({"name": OTHER, "label": "other ops, and before the trace", "bytes": rest})
        peak = {"bytes": size, "at_ns": at_ns, "sampled": ops is None, "ops": held}
        described.append({"device": None if device == CPU else device} | peak)
    return described


def idle_causes(idle: Tally | None, most: int) -> list[dict[str, Any]]:
    return [
        {"cause": key.partition(":")[0], "name": key.partition(":")[2], "label": in_words(key)}
        | {"total_ns": time_ns}
        for key, time_ns in (idle.heaviest(most).column().items() if idle else ())
        if time_ns
    ]


def describe_lines(lines: Tally | None, most: int) -> list[dict[str, Any]]:
    """The user's lines, each with the innermost frame that took most of its time."""
    if lines is None:
        return []
    innermost = {}
    for key in reversed(lines.heaviest(len(lines.names)).names):
        line, _, inner = key.partition("\n")
        innermost[line] = parsed_frame[inner].as_data() if inner else None
    times = by_line(lines).heaviest(most + 1).column()
    return [
        parsed_frame[line].as_data() | {"innermost": innermost[line], "total_ns": time_ns}
        for line, time_ns in times.items()
        if line != OTHER
    ][:most]


def _worker_lines(tables: Tables, most: int) -> list[dict[str, Any]]:
    """The wait for data, shared out by what the workers were doing in the meantime."""
    if not (lines := tables.get(("worker_lines", CPU))):
        return []
    idle = (one.column() for (table, _), one in tables.items() if table == "idle")
    waited_ns = max((own.get("data_loading:", 0) for own in idle), default=0)
    whole_ns = max(int(lines.values[:, NS].sum()), 1)
    return [
        one | {"total_ns": one["total_ns"] * waited_ns // whole_ns}
        for one in describe_lines(lines, most)
    ]


def describe_time(tables: Tables, most: int) -> dict[str, Any]:
    """Where one process's time went."""
    idle = tables.get(("idle", CPU))
    main_thread = idle_causes(idle and idle.without(f"{STARTUP}:"), most)
    return {
        "devices": describe_devices(tables, most),
        "main_thread": main_thread,
        "lines": describe_lines(tables.get(("lines", CPU)), most),
        "startup": _describe_startup(tables, most),
        "worker_lines": _worker_lines(tables, most),
        "memory": describe_memory(tables),
        **describe_coverage([tables]),
    }


def _describe_startup(shown: Tables, most: int) -> dict[str, Any] | None:
    idle = across([shown], "idle")
    if not idle or not (total_ns := idle.column().get(f"{STARTUP}:")):
        return None
    return {"total_ns": total_ns, "lines": describe_lines(across([shown], "startup_lines"), most)}


def describe_spans(
    all_tables: list[Tables], most: int, keys: Sequence[int] = ()
) -> list[dict[str, Any]]:
    """By total time. With each table's process `keys`, they have their `buckets` too."""
    if not (table := across(all_tables, "spans")):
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
        longest = max(buckets, key=lambda one: one.max_ns)
        row = {"name": name, "label": short_label(name) or "none"} | {
            "count": sum(one.spans for one in buckets),
            "total_ns": sum(one.total_ns for one in buckets),
            "p50_ns": percentile_ns(buckets, 0.5),
            "p99_ns": percentile_ns(buckets, 0.99),
            "max_ns": longest.max_ns,
            "max_start_ns": longest.max_start_ns,
        }
        listed = [[one.upper_ns, one.spans, *one[3:], owners.get(one[3:])] for one in buckets]
        rows.append(row | ({"buckets": listed} if keys else {}))
    return sorted(rows, key=lambda row: (row["name"] == OTHER, -cast(int, row["total_ns"])))


def describe_coverage(all_tables: list[Tables]) -> dict[str, float]:
    """Only where times by op are estimates: the share of the time that they rest on."""
    coverage = coverage_of(all_tables)
    return {} if coverage is None else {"op_coverage": coverage}


def describe_devices(tables: Tables, most: int) -> list[dict[str, Any]]:
    """Each device's time split, and why it was idle."""
    described = []
    for device in sorted({device for table, device in tables if table != "throttling"} - {CPU}):
        split = tables["split", device].column() if ("split", device) in tables else {}
        delays = tables.get(("delays", device))
        count, total_ns = delays.values[0, [COUNT, NS]].tolist() if delays else (0, 0)
        idle, no_data = tables.get(("idle", device)), tables.get(("no_data", device))
        causes = idle.renamed(lambda key: key.partition(":")[0]).column() if idle else {}
        described.append(
            {
                "device": device,
                "split_ns": {part: split.get(part, 0) for part in PARTS},
                "unknown_ns": int(no_data.values[:, NS].sum()) if no_data else 0,
                "idle_ns": causes,
                "idle": idle_causes(idle, most),
                "lines": describe_lines(tables.get(("lines", device)), most),
                "mean_launch_delay_ns": total_ns // count if count else None,
                "classes": listed("classes", tables.get(("classes", device)), _ALL),
                "copies": listed("copies", tables.get(("copies", device)), _ALL),
                "collectives": _collectives(tables, device),
            }
        )
    return described


def across(all_tables: list[Tables], table: str) -> Tally | None:
    """One table, summed over processes and devices."""
    found = [one for tables in all_tables for key, one in tables.items() if key[0] == table]
    return merge(one.narrowed() for one in found) if found else None


def describe_names(all_tables: list[Tables], most: int, keys: Sequence[int] = ()) -> dict[str, Any]:
    named = {table: listed(table, across(all_tables, table), most) for table in LISTED}
    named["shapes"] = describe_shapes(all_tables, most)
    return named | {"spans": describe_spans(all_tables, most, keys)} | describe_coverage(all_tables)
