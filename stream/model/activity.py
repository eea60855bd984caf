"""Activities one at a time, for people who would rather not work in columns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..columns.table import Array
from .catalog import check_user_field
from .kinds import LINKED, POINTS, Kind
from .metadata import decode_metadata, encode_shallow_metadata
from .rows import LATEST_NS, NO_ROWS, NO_TIME, Rows
from .text import valid_unicode


@dataclass(frozen=True, slots=True)
class Activity:
    """One thing that happened. A field that does not apply to it is None."""

    kind: Kind
    name: str
    start_ns: int
    end_ns: int
    category: str = ""  # the kind's label, unless a replayed file gave another
    pid: int = 0
    tid: int = 0  # the stream, on a device
    device: int | None = None
    external_id: int | None = None
    correlation: int | None = None
    op: str | None = None
    annotation: str | None = None
    launch_ns: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns

    @property
    def launch_delay_ns(self) -> int | None:
        """From launch to start. Never negative, though GPU clocks can say so."""
        return None if self.launch_ns is None else max(self.start_ns - self.launch_ns, 0)


def external_ids(rows: Rows) -> Array:
    """Kineto's `External id` for each row, or 0 where there is none."""
    own = np.maximum(rows["id"], 0)
    own[rows["kind"] == Kind.COUNTER.value] = 0  # each argument of a counter is drawn as a series
    return np.where(rows.is_kind(LINKED), np.maximum(rows["op_id"], 0), own)


def graph_fields(node: int) -> dict[str, int]:
    return {"graph id": node >> 32, "graph node id": node}


def activities(rows: Rows) -> Iterator[Activity]:
    for values, external_id in zip(rows.tuples(*_READ), external_ids(rows).tolist(), strict=True):
        row = dict(zip(_READ, values, strict=True))
        metadata = decode_metadata(row["metadata"])
        if row["sequence"] >= 0:
            metadata["Sequence number"] = row["sequence"]
        if row["graph_node"]:
            metadata |= graph_fields(row["graph_node"])
        if row["gb_per_s"] >= 0:
            metadata["memory bandwidth (GB/s)"] = row["gb_per_s"]
        yield Activity(
            kind=Kind(row["kind"]),
            category=row["category"],
            name=row["name"],
            start_ns=row["start_ns"],
            end_ns=row["end_ns"],
            pid=row["pid"],
            tid=row["tid"],
            device=None if row["device"] < 0 else row["device"],
            external_id=external_id or None,
            correlation=None if row["correlation"] < 0 else row["correlation"],
            op=row["op"] or None,
            annotation=row["annotation"] or None,
            launch_ns=None if row["launch_ns"] == NO_TIME else row["launch_ns"],
            metadata=metadata,
        )


_READ = (
    *("kind", "category", "name", "start_ns", "end_ns", "pid", "tid", "device", "correlation"),
    *("op", "annotation", "launch_ns", "metadata", "sequence", "gb_per_s", "graph_node"),
)


def rows_of(given: Iterable[Activity], pid: int) -> Rows:
    """Raises TypeError, ValueError or RecursionError for an activity that cannot be stored."""
    listed = list(given)
    for activity in listed:
        if not 0 <= activity.start_ns <= activity.end_ns < LATEST_NS:
            raise ValueError(f"activity {activity.name!r} needs 0 <= start_ns <= end_ns")
        for name, value in activity.metadata.items():
            check_user_field(name, value)
    if not listed:
        return NO_ROWS
    return Rows.of(
        kind=[Kind(activity.kind) for activity in listed],
        category=[
            valid_unicode(activity.category or Kind(activity.kind).label) for activity in listed
        ],
        name=[valid_unicode(activity.name) for activity in listed],
        metadata=[encode_shallow_metadata(activity.metadata) for activity in listed],
        start_ns=[activity.start_ns for activity in listed],
        end_ns=[
            activity.start_ns if activity.kind in POINTS else activity.end_ns for activity in listed
        ],
        pid=[activity.pid or pid for activity in listed],
        tid=[activity.tid for activity in listed],
        device=[-1 if activity.device is None else activity.device for activity in listed],
        id=[0 if activity.kind in LINKED else activity.external_id or 0 for activity in listed],
        op_id=[activity.external_id or 0 if activity.kind in LINKED else 0 for activity in listed],
        correlation=[
            -1 if activity.correlation is None else activity.correlation for activity in listed
        ],
        orphan=[activity.correlation is None for activity in listed],
    )
