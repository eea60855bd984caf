"""The steps, and the lulls between them, that wait for their time to be accounted for.

A step is known only once it has ended. If it follows a lull, as a server's does, its time can be
told from the lull's only if accounting has not yet passed its start.
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from ...model.digest import Cut
from ...model.kinds import Kind
from ...model.losses import Loss
from ...model.rows import FOREVER, NO_TIME, Rows

MAX_STEPS = 1 << 18  # more than one digest can bring
LULL = -1  # in place of a step's number
_SHORTEST_LULL_NS = 5_000_000


class Queued(NamedTuple):
    number: int
    start_ns: int
    end_ns: int
    is_whole: bool = True  # or else some of its time was taken for a lull's, or the reverse
    notes: bytes = b""  # its metadata


class StepQueue:
    def __init__(self, cut: Cut | None) -> None:
        self.queued = deque[Queued](maxlen=MAX_STEPS)
        self.accounted_ns = NO_TIME
        self._end_ns = cut.period[0] if cut else NO_TIME  # of the last that was added
        self._whole_within = cut.period if cut and cut.whole_steps_only else (NO_TIME, FOREVER)
        self._has_lulls = self._is_second = self._has_begun = self._was_late = False

    def add(
        self,
        number: int,
        start_ns: int,
        end_ns: int,
        notes: bytes = b"",
        losses: Iterable[Loss] = (),
    ) -> None:
        if start_ns < self._whole_within[0] or end_ns > self._whole_within[1]:
            return
        is_whole = not self._has_begun or abs(start_ns - self._end_ns) <= _SHORTEST_LULL_NS
        if NO_TIME < self._end_ns < start_ns - _SHORTEST_LULL_NS:
            self.queued.append(Queued(LULL, self._end_ns, start_ns))
            is_whole = start_ns >= self.accounted_ns
            hidden = (loss for loss in losses if loss.start_ns < start_ns)
            self._has_lulls |= not any(loss.end_ns > self._end_ns for loss in hidden)
        # One whose end has come late has taken some of the next one's time.
        is_late, follows_late = end_ns < self.accounted_ns, self._was_late
        is_whole, self._was_late = is_whole and not (is_late or follows_late), is_late
        self.queued.append(Queued(number, start_ns, end_ns, is_whole, notes))
        self._end_ns, self._is_second, self._has_begun = end_ns, number == 0, False

    def hold_back(self, open_spans: Rows, losses: Iterable[Loss], earliest_ns: int) -> int:
        """How far time can be accounted for. It waits for nothing from before `earliest_ns`."""
        if self._end_ns == NO_TIME or self._has_begun:
            return FOREVER
        # A step's call is an annotation. A loss may have hidden the end of a step.
        starts = open_spans["start_ns"][open_spans["kind"] == Kind.USER_ANNOTATION.value]
        called_ns = int(starts[starts > self._end_ns].min(initial=FOREVER))
        if self._has_lulls and self.accounted_ns <= called_ns < earliest_ns + _SHORTEST_LULL_NS:
            self.queued.append(Queued(LULL, self._end_ns, called_ns))
            self._end_ns, self._has_begun = called_ns, True
            return FOREVER
        possible = [loss.end_ns for loss in losses if loss.end_ns > self._end_ns]
        if called_ns != FOREVER and (self._has_lulls or self._is_second):
            possible.append(called_ns - _SHORTEST_LULL_NS)
        return min((at_ns for at_ns in possible if at_ns >= earliest_ns), default=FOREVER)
