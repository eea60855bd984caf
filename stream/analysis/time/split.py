"""How a stretch of one device's time divides, with work that overlaps counted once."""

from collections.abc import Iterable
from enum import IntEnum

import numpy as np

from ...columns.intervals import complement, covered_before, intersect, union_of_ordered
from ...columns.table import Array
from ...model.digest import Tables
from ...model.losses import Loss, periods_of
from ...model.rows import Rows
from ...model.tally import tally_of

PARTS = ("busy", "idle", "compute", "communication", "exposed_communication", "copy")


class Part(IntEnum):
    COMPUTE = 0
    COMMUNICATION = 1
    COPY = 2  # and fills
    PAGEABLE_COPY = 3


class Split:
    """Divides a stretch by what the GPU did. `work` must hold all that overlaps it.

    While records were lost, a time with no work is not known to be idle, and is in no part.
    """

    def __init__(self, work: Rows, from_ns: int, to_ns: int, losses: Iterable[Loss] = ()) -> None:
        self._from_ns, self._to_ns = self.period = from_ns, to_ns
        inside = ((work["end_ns"] > from_ns) & (work["start_ns"] < to_ns)).nonzero()[0]
        self._work = work = work.take(inside.take(work["start_ns"][inside].argsort(kind="stable")))
        self._starts = np.maximum(work["start_ns"], from_ns)
        self._ends = np.minimum(work["end_ns"], to_ns)
        self.busy = union_of_ordered(self._starts, self._ends)
        lost = periods_of(losses)
        self._no_data = intersect(*lost, *complement(*self.busy))[:2] if len(lost[0]) else lost

    def no_data(self, device: int) -> Tables:
        before, after = covered_before(*self._no_data, np.array(self.period)).tolist()
        return {("no_data", device): tally_of({"": after - before})} if after > before else {}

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

    def gaps(self, last_tid: int) -> Rows:
        """The idle stretches, each with the launch that ended it.

        One that nothing has ended yet is put down to `last_tid`, which has not launched.
        """
        starts, ends = self.busy
        first = self._starts.searchsorted(starts)
        gaps = {
            "start_ns": np.append(self._from_ns, ends),
            "end_ns": np.append(starts, self._to_ns),
            "launch_ns": np.append(self._work["launch_ns"].take(first), self._to_ns),
            "tid": np.append(self._work["launch_tid"].take(first), last_tid),
        }
        found = Rows(gaps).where(gaps["end_ns"] > gaps["start_ns"])
        if not len(self._no_data[0]):
            return found
        starts, ends, at = intersect(
            *complement(*self._no_data), found["start_ns"], found["end_ns"]
        )
        return found.take(at).replace(start_ns=starts, end_ns=ends)
