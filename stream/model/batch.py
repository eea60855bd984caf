"""What sources send and what sinks receive."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..columns.table import Array
from .activity import Activity, activities, rows_of
from .digest import Digest, Standing, merge_digests
from .ending import Ending
from .incident import Incident
from .losses import Loss, compact_losses
from .process import Process
from .rows import FOREVER, NO_ROWS, Rows
from .snapshot import Snapshot, snapshot_of
from .stacks import StackProgress

_NO_SNAPSHOT = snapshot_of(Process(0, key=-1))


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
    # Annotations may have gone unseen since the last shipment: in a pause, or by an earlier agent.
    after_blindness: bool = False
    losses: tuple[Loss, ...] = ()
    final: bool = False
    # All GPU work that was launched before this time has been shipped. None for `clock_ns`.
    settled_ns: int | None = None
    steps_undecided_ns: int = FOREVER  # from when on a step may yet turn out to have ended
    has_more_work: bool = True  # False after the last GPU work of a file
    is_crowded: bool = False  # its source will soon drop, unless the agent takes more
    timed_ops: tuple[int, int] = (0, 0)  # a count, and the nanoseconds that beginning them took
    spans_ns: int = 0  # what all other spans and marks have cost the job since the last shipment
    stacks: StackProgress = field(default_factory=StackProgress)
    open_calls: Rows = NO_ROWS  # the calls of a file that have yet to end, with their true ends
    may_be_rank: bool = True  # False for a launcher, and for a worker of a rank
    lag_ns: int = 0  # for how long it has waited for the agent
    ending: Ending | None = None  # once the process is failing, and with its last shipment

    def emptied(self) -> "Shipment":
        """Only what it says of the state of its process."""
        return replace(self, rows=NO_ROWS, externals=NO_ROWS, losses=())

    @staticmethod
    def declaring(*losses: Loss) -> "Shipment":
        """Under a process of the agent's own, since those that they concern are not known."""
        process = Process(os.getpid(), name="kinestream", helper=True)
        return Shipment(process, clock_ns=time.time_ns(), losses=losses, final=True)

    @staticmethod
    def of(process: Process, given: Iterable[Activity], *, final: bool = False) -> "Shipment":
        """For a plug-in source. A catalog field of the wrong type raises MetadataTypeError."""
        rows = rows_of(given, process.pid)
        clock_ns = int(rows["end_ns"].max()) if len(rows) else time.time_ns()
        return Shipment(
            process, rows, clock_ns=clock_ns, steady_ns=time.monotonic_ns(), final=final
        )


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
    digest: Digest | None = None  # the answers for all of the process's batches since the last one
    is_repeat: bool = False  # an earlier hub has had it, so it is in the trace files already
    number: int = 0  # its place in the agent's history, or 0 if the history has no copy
    incidents: tuple[Incident, ...] = ()  # what the agent said on seeing it, as it said it
    stack_lag_ns: int = 0  # the stacks of this much time before `clock_ns` are still to come
    standings: Mapping[Process, Standing] = field(default_factory=dict)  # of the ranks it changed
    # `process` goes on changing, so other threads use it only as a key, and read this.
    snapshot: Snapshot = field(default=_NO_SNAPSHOT, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if self.snapshot.key != self.process.key:  # `replace` keeps it, unless for another process
            taken = snapshot_of(self.process, self.rows, self.open_spans)
            object.__setattr__(self, "snapshot", taken)
        # Every sink gets the same arrays.
        for column in (*self.rows.columns.values(), *self.open_spans.columns.values()):
            if isinstance(column, np.ndarray):
                column.flags.writeable = False

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, column: str) -> Array:
        return self.rows[column]

    def __iter__(self) -> Iterator[Activity]:
        return activities(self.rows)


class Relayed(NamedTuple):
    """What a hub's source sends: a batch that another agent has already linked and analysed."""

    batch: Batch
    lag_ns: int = 0


def coalesced(batches: Iterable[Batch], with_digests: bool = True) -> list[Batch]:
    """One batch for each process."""
    by_process: dict[Process, list[Batch]] = {}
    for batch in batches:
        by_process.setdefault(batch.process, []).append(batch)
    joined = []
    for own in by_process.values():
        rows = Rows.concat(batch.rows for batch in own)
        losses = compact_losses(loss for batch in own for loss in batch.losses)
        digests = [batch.digest for batch in own if batch.digest and with_digests]
        digest = merge_digests(digests) if digests else None
        said = tuple(incident for batch in own for incident in batch.incidents)
        standings = {rank: now for batch in own for rank, now in batch.standings.items()}
        snapshot = own[-1].snapshot.with_names_of(*(batch.snapshot for batch in own))
        whole = replace(own[-1], rows=rows, losses=losses, digest=digest, snapshot=snapshot)
        joined.append(replace(whole, incidents=said, standings=standings))
    return joined
