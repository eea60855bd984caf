"""For how long a rank has waited for batches, and how much of that new workers cost. No I/O."""

import bisect
from collections import deque

import numpy as np

from ....stream.analysis.tables.classify import Role, span_role
from ....stream.columns.memo import of_distinct
from ....stream.model.batch import Shipment
from ....stream.model.kinds import Kind
from ....stream.model.rows import NO_TIME, Period, Rows

_MOST_KEPT = 1024


def _loading_in(rows: Rows) -> list[Period]:
    if not len(rows) or not (is_annotation := rows["kind"] == Kind.USER_ANNOTATION.value).any():
        return []
    spans = rows.pick(is_annotation, "name", "start_ns", "end_ns")
    roles = of_distinct(spans.held("name"), span_role.__getitem__, np.uint8)
    return sorted(spans.where(roles == Role.LOADING.value).tuples("start_ns", "end_ns"))


class LoadingWaits:
    """The very first wait is start-up, and is left out."""

    def __init__(self) -> None:
        self._waits: deque[Period] = deque(maxlen=_MOST_KEPT)  # since the latest workers began
        self._starts_ns: deque[int] = deque(maxlen=_MOST_KEPT)  # of workers, until judged
        self._counted_ns = self._judged_ns = NO_TIME
        self._waited_ns = 0

    def see(self, shipment: Shipment) -> None:
        for start_ns, end_ns in _loading_in(shipment.rows):
            self._count(start_ns, end_ns)
            if not self._waits or end_ns > self._waits[-1][1]:  # or it lies inside that one
                self._waits.append((start_ns, end_ns))
            self._judged_ns = end_ns if self._judged_ns == NO_TIME else self._judged_ns
        for start_ns, _ in _loading_in(shipment.open_spans)[:1]:
            self._count(start_ns, shipment.clock_ns)

    def _count(self, start_ns: int, end_ns: int) -> None:
        if self._waits:
            self._waited_ns += max(end_ns - max(start_ns, self._counted_ns), 0)
        self._counted_ns = max(self._counted_ns, end_ns)

    def note_start(self, at_ns: int) -> None:
        """Of a worker. It may be told more than once."""
        if at_ns > self._judged_ns:
            self._starts_ns.append(at_ns)

    def take_waited_ns(self) -> int:
        waited_ns, self._waited_ns = self._waited_ns, 0
        return waited_ns

    def take_restarts(self) -> list[int]:
        """What each has cost: the wait in which old workers ended, and the first for new ones.

        Workers that stay would also take time over their first batch. So each of the two counts
        only beyond the longest other wait of the epoch.
        """
        costs_ns, waits = [], self._waits
        for start_ns in sorted(self._starts_ns):
            if start_ns <= self._judged_ns:
                continue
            if (first := bisect.bisect_left(waits, start_ns, key=lambda wait: wait[1])) == len(
                waits
            ):
                break
            before = [waits.popleft() for _ in range(first)]
            times_ns = [end_ns - begin_ns for begin_ns, end_ns in (*before[1:], waits[0])]
            usual_ns = max(times_ns[:-2], default=0)
            costs_ns.append(sum(max(time_ns - usual_ns, 0) for time_ns in times_ns[-2:]))
            self._judged_ns = waits[0][1]
        later = [start_ns for start_ns in self._starts_ns if start_ns > self._judged_ns]
        self._starts_ns = deque(later, _MOST_KEPT)
        return costs_ns
