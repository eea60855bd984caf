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
    if not (rows := [_row_of(activity, pid) for activity in given]):
        return NO_ROWS
    return Rows.of(**{name: [row[name] for row in rows] for name in rows[0]})


def _row_of(activity: Activity, pid: int) -> dict[str, object]:
    if not 0 <= activity.start_ns <= activity.end_ns < LATEST_NS:
        raise ValueError(f"activity {activity.name!r} needs 0 <= start_ns <= end_ns")
    for name, value in activity.metadata.items():
        check_user_field(name, value)
    kind, external_id = Kind(activity.kind), activity.external_id or 0
    return {
        "kind": kind,
        "category": valid_unicode(activity.category or kind.label),
        "name": valid_unicode(activity.name),
        "metadata": encode_shallow_metadata(activity.metadata),
        "start_ns": activity.start_ns,
        "end_ns": activity.start_ns if kind in POINTS else activity.end_ns,
        "pid": activity.pid or pid,
        "tid": activity.tid,
        "device": -1 if activity.device is None else activity.device,
        "id": 0 if kind in LINKED else external_id,
        "op_id": external_id if kind in LINKED else 0,
        "correlation": -1 if activity.correlation is None else activity.correlation,
        "orphan": activity.correlation is None,
    }
