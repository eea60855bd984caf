"""Sorts one process's activities into the windows of its job, and leaves out the rest. No I/O."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...stream.columns.table import Array
from ...stream.model.batch import Batch
from ...stream.model.kinds import Kind
from ...stream.model.periods import without
from ...stream.model.rows import FOREVER, NO_ROWS, NO_TIME, Period, Rows
from .pace import SECOND, Pace
from .schedule import Window

RECALL_NS = 120 * SECOND  # how far back an incident can reach. A hang is told after a minute
_MOST_PENDING, _MOST_PASSED = 64, 4096
# The history's copy of a batch, while it has one.
CopyOf = Callable[[Batch], Batch | None]


@dataclass(eq=False)
class Stretch:
    """A window, in the time of one process."""

    window: Window
    from_ns: int
    whole_from_ns: int  # none of its activities is missing from then on
    earlier: list["Stretch"]  # that it may overlap, and which have the activities of that time
    to_ns: int = FOREVER
    is_deferred: bool = False  # its activities are to be read from the store
    is_finished: bool = False  # it takes no more

    @property
    def periods(self) -> list[Period]:
        """The time that is its own."""
        taken = [(other.from_ns, other.to_ns) for other in self.earlier]
        return without([(self.from_ns, self.to_ns)], taken)

    @property
    def whole(self) -> list[Period]:
        return without(self.periods, [(NO_TIME, self.whole_from_ns)])


class Piece(NamedTuple):
    stretch: Stretch
    rows: Rows
    around: Rows = NO_ROWS  # annotations that reach into it, and belong to another stretch
    is_recalled: bool = False  # its rows had been left out


@dataclass
class Passed:
    """A batch of which something was left out."""

    batch: Batch  # with no rows, which only the history may keep alive
    from_ns: int
    to_ns: int
    left_out: int


class Stretches:
    """With `by_launch`, GPU work goes where its launch does. Otherwise also to the time it runs."""

    def __init__(self, first: Batch, by_launch: bool) -> None:
        self.pace, self.latest, self.job = Pace(), first, first.snapshot.job
        self.stretches: list[Stretch] = []  # an activity belongs to the first that it overlaps
        self.pending = deque[Window](maxlen=_MOST_PENDING)
        self.thinned_ns = FOREVER  # since when some of its activities are left out
        self.passed = deque[Passed]()
        self.gone_ns = NO_TIME  # what was left out before this cannot be recalled
        self.lead_ns = 0  # how long after its launch GPU work has lately ended
        self._by_launch = by_launch
        self._sorted_ns = NO_TIME  # no edge can be put before this

    @property
    def is_gapless(self) -> bool:
        return any(not stretch.window.end for stretch in self.stretches)

    def begin(self, window: Window | None) -> None:
        """In the gapless stretch that its job is in, if there is one."""
        if window and not window.start:
            self.stretches = [Stretch(window, NO_TIME, NO_TIME, [])]
            return
        self.stretches = self.stretches[:1]
        for stretch in self.stretches:
            stretch.to_ns = self._sorted_ns
        self.thinned_ns = max(self._sorted_ns, self.latest.snapshot.started_ns)
        self.pending += [window] if window else []

    def follow_clock(self, clock_ns: int) -> None:
        """After it was set back, the windows of the old time would never end."""
        self.pace.start_over()
        self._sorted_ns, self.pending = (
            NO_TIME,
            deque((window for window in self.pending if not window.end), _MOST_PENDING),
        )
        for stretch in self.stretches:
            stretch.from_ns = min(stretch.from_ns, clock_ns)
            if stretch.window.end:
                stretch.to_ns = min(stretch.to_ns, clock_ns)
                self.thinned_ns = min(self.thinned_ns, clock_ns)

    def find_edges(self) -> list[Stretch]:
        """Returns the stretches of incidents that have now begun."""
        begun = []
        for window in list(self.pending):
            assert window.start
            earliest_ns = NO_TIME if window.is_for_incident else self._sorted_ns
            if (from_ns := self.pace.time_of(window.start, earliest_ns)) is not None:
                self.pending.remove(window)
                earlier = [other for other in self.stretches if other.to_ns > from_ns]
                self.stretches.append(Stretch(window, from_ns, from_ns, earlier))
                begun.append(self.stretches[-1])
        for stretch in self.stretches:
            if stretch.to_ns == FOREVER and (end := stretch.window.end):
                is_past = stretch.window.is_for_incident and stretch in begun
                earliest_ns = max(stretch.from_ns + 1, NO_TIME if is_past else self._sorted_ns)
                if (to_ns := self.pace.time_of(end, earliest_ns)) is not None:
                    stretch.to_ns = to_ns
                    if not stretch.window.is_for_incident:
                        self.thinned_ns = min(self.thinned_ns, to_ns)
        return [stretch for stretch in begun if stretch.window.is_for_incident]

    def sort(self, batch: Batch) -> tuple[list[Piece], int]:
        """Returns also how many are left out. `latest` is this batch without its rows."""
        if not len(rows := batch.rows):
            return [], 0
        last_ns = int(rows["end_ns"].max())
        self._sorted_ns = max(self._sorted_ns, min(last_ns, batch.clock_ns + SECOND))
        if self.thinned_ns == FOREVER:
            return [Piece(self.stretches[0], rows)], 0
        starts, ends = self._times(rows)
        first_ns, pieces, is_free = int(starts.min()), [], np.ones(len(rows), np.bool_)
        if self._by_launch:
            self.lead_ns = max(self.lead_ns // 2, int((rows["end_ns"] - ends).max()))
        near = [own for own in self.stretches if own.to_ns > first_ns and own.from_ns < last_ns]
        left_out = len(rows)
        for stretch in near:
            if not stretch.is_finished:
                piece = self._take(stretch, rows, (starts, ends), is_free)
                if not stretch.is_deferred:
                    pieces.append(piece)
                    left_out -= len(piece.rows)
        for stretch in self.stretches if self._by_launch else ():
            if first_ns < stretch.from_ns < last_ns:
                _note_missing_work(stretch, rows, ends, is_free)
        if left_out:
            self.passed.append(Passed(self.latest, first_ns, last_ns, left_out))
        return pieces, left_out

    def _times(self, rows: Rows) -> tuple[Array, Array]:
        """The period by which each activity is sorted. A mark at a step's end is of that step."""
        ends = rows["end_ns"]
        starts = np.minimum(rows["start_ns"], ends - 1)
        if "launch_ns" not in rows.columns:
            return starts, ends
        launches = rows["launch_ns"]
        is_launched = launches != NO_TIME
        if self._by_launch:
            return np.where(is_launched, launches, starts), np.where(
                is_launched, launches + 1, ends
            )
        return np.where(is_launched, np.minimum(launches, starts), starts), ends

    def _take(
        self, stretch: Stretch, rows: Rows, times: tuple[Array, Array], is_free: Array
    ) -> Piece:
        is_inside = (times[1] > stretch.from_ns) & (times[0] < stretch.to_ns)
        is_own, around = is_inside & is_free, NO_ROWS
        if self._by_launch:
            around = rows.where(is_inside & ~is_free & (rows["kind"] == Kind.USER_ANNOTATION.value))
        is_free &= ~is_inside
        return Piece(stretch, rows.where(is_own), around)

    def recall(self, stretch: Stretch, copy_of: CopyOf) -> Iterator[Piece]:
        """What the history has of a stretch that was planned after its time."""
        stretch.whole_from_ns = max(stretch.from_ns, self.gone_ns)
        for passed in self.passed:
            if passed.to_ns > stretch.from_ns and passed.from_ns < stretch.to_ns:
                if (copy := copy_of(passed.batch)) is not None:
                    (piece,) = self.recalled(stretch, [copy.rows])
                    passed.left_out -= len(piece.rows)
                    yield piece

    def recalled(self, stretch: Stretch, parts: Iterable[Rows]) -> Iterator[Piece]:
        """Those of these activities that belong to the stretch, and are in no other."""
        before = self.stretches[: self.stretches.index(stretch)]
        for rows in parts:
            starts, ends = times = self._times(rows)
            is_free = np.ones(len(rows), np.bool_)
            first_ns = starts.min()
            for other in before:
                if other.to_ns > first_ns:
                    is_free &= (ends <= other.from_ns) | (starts >= other.to_ns)
            piece = self._take(stretch, rows, times, is_free)
            _note_missing_work(stretch, rows, ends, is_free)
            yield piece._replace(is_recalled=True)

    def forget(self, copy_of: CopyOf, everything: bool = False) -> int:
        """Gives up what can no longer be recalled. Returns how many activities that leaves out."""
        old_ns, count, passed = self.pace.clock_ns - RECALL_NS, 0, self.passed
        while passed and (
            everything
            or len(passed) > _MOST_PASSED
            or passed[0].to_ns < old_ns
            or copy_of(passed[0].batch) is None
        ):
            self.gone_ns = max(self.gone_ns, passed[0].to_ns)
            count += passed.popleft().left_out
        return count

    def forget_stretches(self) -> None:
        """The oldest become one, which holds the long spans that began in any of them."""
        stretches, old_ns = self.stretches, self.pace.clock_ns - 2 * RECALL_NS
        old = [own for own in stretches if own.to_ns < old_ns and not own.is_deferred]
        for stretch in old:
            if stretch.earlier and not stretch.whole:  # an incident in a gapless stretch
                stretches.remove(stretch)
        while len(stretches) > 2 and stretches[0] in old and stretches[1] in old:
            oldest, merged = stretches.pop(0), stretches[0]
            merged.from_ns = min(oldest.from_ns, merged.from_ns)
            merged.to_ns = merged.whole_from_ns = max(oldest.to_ns, merged.to_ns)
            merged.earlier = []


def _note_missing_work(stretch: Stretch, rows: Rows, ends: Array, is_free: Array) -> None:
    """Where the host runs ahead, the GPU begins a window with work of the steps before it."""
    is_earlier = is_free & (ends <= stretch.from_ns)
    stretch.whole_from_ns = int(rows["end_ns"].max(where=is_earlier, initial=stretch.whole_from_ns))
