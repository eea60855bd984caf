"""Follows how fast a process makes activities and steps, and finds where its steps end. No I/O."""

import math
from typing import NamedTuple

import numpy as np

from ...stream.link.steps import steps_in
from ...stream.model.batch import Batch
from ...stream.model.rows import NO_TIME

SECOND = 10**9
# Ranks that reach one step number further apart than this count their steps in different ways.
SKEW_NS = 10 * SECOND
_STEPS_KEPT, _STEPS_AVERAGED = 1 << 13, 256
_RATE_SECONDS = 3.0
_LONGEST_STALL_NS = 60 * SECOND


class Edge(NamedTuple):
    """Where a window begins or ends: at the end of the step with this number, at about this time.

    A process that has no such step takes its next one, and one that has no steps takes the time.
    """

    time_ns: int
    number: int | None = None  # None for the time itself


class Pace:
    def __init__(self) -> None:
        self.start_over()

    def start_over(self) -> None:
        self.clock_ns = NO_TIME
        self._numbers = self._ends = np.zeros(0, np.int64)
        self._rows = self._seconds = 0.0  # lately
        self._rows_in_step = 0  # the one that is going on

    def see(self, batch: Batch) -> None:
        if self.clock_ns != NO_TIME:
            elapsed_s = max(batch.clock_ns - self.clock_ns, 0) / SECOND
            kept = math.exp(-elapsed_s / _RATE_SECONDS)
            self._rows, self._seconds = self._rows * kept, self._seconds * kept + elapsed_s
        self.clock_ns = max(self.clock_ns, batch.clock_ns)
        self._rows += len(batch)
        self._rows_in_step += len(batch)
        if len(batch) and len((found := steps_in(batch.rows))[0]):
            self._numbers = np.append(self._numbers, found[0])[-_STEPS_KEPT:]
            self._ends = np.append(self._ends, found[1]["end_ns"])[-_STEPS_KEPT:]
            self._rows_in_step = 0

    @property
    def rows_per_s(self) -> float:
        return self._rows / max(self._seconds, 1)

    @property
    def number(self) -> int:
        """Of the last step that has ended."""
        return int(self._numbers[-1])

    @property
    def step_ns(self) -> int:
        """From the end of one to the end of the next. 0 if it has no steps, or has left off."""
        if len(ends := self._ends[-_STEPS_AVERAGED:]) < 2:
            return 0
        step_ns = max(int(ends[-1] - ends[0]) // (len(ends) - 1), 1)
        late_ns = self.clock_ns - int(ends[-1]) - 3 * step_ns
        # A step that only stalls costs nothing to wait for.
        is_busy = self._rows_in_step > self.rows_per_s * (step_ns / SECOND + 1)
        return 0 if late_ns > (SECOND if is_busy else _LONGEST_STALL_NS) else step_ns

    def time_of(self, edge: Edge, earliest_ns: int = NO_TIME) -> int | None:
        """None while that step has not ended."""
        time_ns, step_ns = max(edge.time_ns, earliest_ns), self.step_ns
        if edge.number is None:
            return time_ns
        ends, reach_ns = self._ends, SKEW_NS + step_ns
        same = ends[(self._numbers == edge.number) & (abs(ends - edge.time_ns) <= reach_ns)]
        if len(same) and same[-1] >= earliest_ns:
            return int(same[-1])
        if step_ns and (steps_left := edge.number - self.number) > 0:
            if int(ends[-1]) + steps_left * step_ns <= edge.time_ns + reach_ns:
                return None
        if len(later := ends[(ends >= time_ns) & (ends <= time_ns + reach_ns)]):
            return int(later[0])
        return None if step_ns and self.clock_ns <= time_ns + reach_ns else time_ns

    def edges_around(self, start_ns: int, end_ns: int) -> tuple[Edge, Edge]:
        """Of the whole steps that hold this period, unless they are far longer."""
        numbers, ends, step_ns = self._numbers, self._ends, self.step_ns
        start, end = Edge(start_ns), Edge(end_ns)
        if len(at := np.flatnonzero((ends <= start_ns) & (ends >= start_ns - SKEW_NS))):
            start = Edge(int(ends[at[-1]]), int(numbers[at[-1]]))
        if len(at := np.flatnonzero((ends >= end_ns) & (ends <= end_ns + SKEW_NS))):
            end = Edge(int(ends[at[0]]), int(numbers[at[0]]))
        elif 0 < step_ns <= SKEW_NS and end_ns > ends[-1]:
            steps_left = math.ceil((end_ns - int(ends[-1])) / step_ns)
            end = Edge(end_ns, self.number + steps_left)
        return start, end
