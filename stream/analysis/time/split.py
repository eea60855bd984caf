"""How a stretch of one device's time divides, with work that overlaps counted once."""

from collections.abc import Iterable
from enum import IntEnum

import numpy as np

from ...columns.intervals import (
    complement,
    covered_before,
    groups,
    intersect,
    union,
    union_of_ordered,
)
from ...columns.table import Array
from ...model.losses import Loss, periods_of
from ...model.rows import LATEST_NS, Rows

PARTS = ("busy", "idle", "compute", "communication", "exposed_communication", "copy")
# The last so much of a gap is put down to the thread that ends it, and the rest, which cannot wait
# for that, to the thread that launched the work before.
OPEN_GAP_NS = 10**9


class Part(IntEnum):
    COMPUTE = 0
    COMMUNICATION = 1
    COPY = 2  # and fills
    PAGEABLE_COPY = 3


class Split:
    """Divides a stretch by what the GPU did. `work` is one device's, as a Window has it.

    While records were lost, a time with no work is not known to be idle, and is in no part.
    """

    def __init__(self, work: Rows, from_ns: int, to_ns: int, losses: Iterable[Loss] = ()) -> None:
        self._from_ns, self._to_ns = self.period = from_ns, to_ns
        self._around = work = _by_start(work)
        self._work = work = work.where((work["end_ns"] > from_ns) & (work["start_ns"] < to_ns))
        self._starts = np.maximum(work["start_ns"], from_ns)
        self._ends = np.minimum(work["end_ns"], to_ns)
        self.busy = union_of_ordered(self._starts, self._ends)
        lost = periods_of(losses)
        self._no_data = intersect(*lost, *complement(*self.busy))[:2] if len(lost[0]) else lost

    @property
    def no_data_ns(self) -> int:
        return int(np.diff(covered_before(*self._no_data, np.array(self.period)))[0])

    def between(self, cuts: Array) -> Array:
        """A row of PARTS for each stretch between two neighbouring times."""
        cuts = cuts.clip(self._from_ns, self._to_ns)
        parts = self._work["part"] if len(self._work) else np.zeros(0, np.uint8)

        def covered(mask: Array) -> Array:
            if mask.all():
                return busy
            return covered_before(*union_of_ordered(self._starts[mask], self._ends[mask]), cuts)

        busy = covered_before(*self.busy, cuts)
        compute = covered(parts == Part.COMPUTE.value)
        columns = (
            busy,
            cuts - self._from_ns - busy - covered_before(*self._no_data, cuts),
            compute,
            covered(parts == Part.COMMUNICATION.value),
            covered(parts < Part.COPY.value) - compute,
            covered(parts >= Part.COPY.value),
        )
        return np.diff(np.column_stack(columns), axis=0)

    def exposed_communication(self) -> tuple[Array, Array]:
        return self._exposed(Part.COMMUNICATION, hidden_by=Part.COMPUTE)

    def exposed_pageable_copies(self) -> tuple[Array, Array]:
        return self._exposed(Part.PAGEABLE_COPY, hidden_by=Part.COMMUNICATION)

    def _exposed(self, part: Part, hidden_by: Part) -> tuple[Array, Array]:
        """When that part ran, and none up to `hidden_by`."""
        is_own, hides = self._work["part"] == part.value, self._work["part"] <= hidden_by.value
        own = union_of_ordered(self._starts[is_own], self._ends[is_own])
        if not len(own[0]):
            return own
        hidden = union_of_ordered(self._starts[hides], self._ends[hides])
        return intersect(*own, *complement(*hidden))[:2]

    def gaps(self, main_tid: int) -> Rows:
        """The idle stretches, each with the thread that it waits for, and that thread's launch.

        `gap_start_ns` and `gap_end_ns` are those of the whole gap, of which it may be a part, and
        `busy_since_ns` is the end of the gap before.
        """
        work = self._around
        starts, ends = union_of_ordered(work["start_ns"], work["end_ns"])
        first = work["start_ns"].searchsorted(starts)
        tids = np.append(main_tid, work["launch_tid"])  # each is that of the work before
        gaps = Rows(
            {
                "gap_start_ns": np.append(-LATEST_NS, ends),
                "gap_end_ns": np.append(starts, LATEST_NS),
                "busy_since_ns": np.append(-LATEST_NS, starts),
                "launch_ns": np.append(work["launch_ns"].take(first), LATEST_NS),
                "tid": np.append(work["launch_tid"].take(first), 0),
            }
        )
        closing_ns = np.maximum(gaps["gap_end_ns"] - OPEN_GAP_NS, gaps["gap_start_ns"])
        closing = self._clipped(gaps, closing_ns, gaps["gap_end_ns"])
        earlier = gaps.replace(tid=tids.take(np.append(first, len(work))))
        gaps = Rows.concat([self._clipped(earlier, gaps["gap_start_ns"], closing_ns), closing])
        if len(gaps) > len(closing):
            gaps = gaps.take(gaps["start_ns"].argsort(kind="stable"))
        if not len(self._no_data[0]):
            return gaps
        starts, ends, at = intersect(*complement(*self._no_data), gaps["start_ns"], gaps["end_ns"])
        return gaps.take(at).replace(start_ns=starts, end_ns=ends)

    def _clipped(self, gaps: Rows, starts: Array, ends: Array) -> Rows:
        starts, ends = np.maximum(starts, self._from_ns), np.minimum(ends, self._to_ns)
        return gaps.replace(start_ns=starts, end_ns=ends).where(ends > starts)


def _by_start(work: Rows) -> Rows:
    """Of work that begins at once, the earliest launch is first, in whatever order it has come."""
    order = work["start_ns"].argsort(kind="stable")
    if not np.diff(work["start_ns"].take(order)).all():
        order = np.lexsort((work["launch_tid"], work["launch_ns"], work["start_ns"]))
    return work.take(order)


def last_begun(work: Rows) -> Rows:
    """Each device's last."""
    lasts = []
    for _, at in groups(work["device"]):
        starts = work["start_ns"].take(at)
        tied = _by_start(work.take(at[starts == starts.max()]))
        lasts.append(tied.between(len(tied) - 1, len(tied)))
    return Rows.concat(lasts)


def last_busy(work: Rows, until_ns: int) -> Rows:
    """Each device's last busy stretch by then, as its first work drawn out to the stretch's end."""
    stretches = []
    for _, at in groups(work["device"]):
        starts = work["start_ns"].take(at)
        if (has_begun := starts <= until_ns).any():
            since, until = union(starts[has_begun], work["end_ns"].take(at[has_begun]))
            first = _by_start(work.take(at[starts == since[-1]])).between(0, 1)
            stretches.append(first.replace(end_ns=np.minimum(until[-1:], until_ns)))
    return Rows.concat(stretches)
