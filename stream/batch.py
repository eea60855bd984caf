"""What sources send and what sinks receive."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .kinds import LINKED, Kind
from .losses import Loss
from .metadata import decode_metadata
from .process import Process
from .rows import NO_ROWS, NO_TIME, Array, Rows

FOREVER = int(np.iinfo(np.int64).max)


@dataclass(frozen=True)
class Shipment:
    """Unlinked activities of one process, with what the correlator needs to link them."""

    process: Process
    rows: Rows = NO_ROWS
    # Which op each call was made in: the columns `correlation` and `op_id`.
    externals: Rows = NO_ROWS
    # Every span begun before the watermark has been shipped, or is among `open_spans`.
    # None while the source is partway through a backlog, and vouches for nothing new.
    watermark_ns: int | None = FOREVER
    open_spans: Rows = NO_ROWS
    # Every CUPTI buffer with a lower number has been shipped.
    buffers_done: int = FOREVER
    # Where the stream has got to, on the activities' clock.
    clock_ns: int = 0
    # The time that waiting is measured in. It never steps back.
    steady_ns: int = 0
    # False while the process has no GPU source, so that its ops need not be retained.
    may_launch: bool = True
    losses: tuple[Loss, ...] = ()
    final: bool = False


@dataclass(frozen=True, slots=True)
class Activity:
    """One thing that happened. A field that does not apply to it is None."""

    kind: Kind
    category: str
    name: str
    start_ns: int
    end_ns: int
    pid: int
    tid: int  # the stream, on a device
    device: int | None
    external_id: int | None
    correlation: int | None
    op: str | None
    annotation: str | None
    launch_ns: int | None
    metadata: dict[str, Any]

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns

    @property
    def launch_delay_ns(self) -> int | None:
        """From launch to start. Never negative, though GPU clocks can say so."""
        return None if self.launch_ns is None else max(self.start_ns - self.launch_ns, 0)


@dataclass(frozen=True, eq=False)
class Batch:
    """Linked activities of one process, in no particular order.

    `batch["name"]` is a read-only NumPy column. Iterating gives `Activity` objects, which is
    simpler and far slower. A batch may be empty, and still tells that the process is alive.
    """

    process: Process
    rows: Rows
    clock_ns: int
    open_spans: Rows = NO_ROWS
    losses: tuple[Loss, ...] = ()  # what this sink has missed since the process's last batch
    final: bool = False

    def __post_init__(self) -> None:
        # Every sink gets the same arrays.
        for column in (*self.rows.columns.values(), *self.open_spans.columns.values()):
            column.flags.writeable = False

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, column: str) -> Array:
        return self.rows[column]

    def __iter__(self) -> Iterator[Activity]:
        return activities(self.rows)


def external_ids(rows: Rows) -> Array:
    """Kineto's `External id` for each row, or 0 where there is none."""
    own = np.maximum(rows["id"], 0)
    return np.where(rows.is_kind(LINKED), rows["op_id"], own)


def activities(rows: Rows) -> Iterator[Activity]:
    if not len(rows):
        return
    columns = {name: rows[name].tolist() for name in _READ}
    for at, external_id in enumerate(external_ids(rows).tolist()):
        row = {name: column[at] for name, column in columns.items()}
        metadata = decode_metadata(row["metadata"])
        if row["sequence"] >= 0:
            metadata["Sequence number"] = row["sequence"]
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
    *("op", "annotation", "launch_ns", "metadata", "sequence", "gb_per_s"),
)
