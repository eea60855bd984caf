"""Finds a job's steps, and gives each a `ProfilerStep#N` span."""

from collections import Counter, deque

import numpy as np

from ..columns.memo import Memo, of_distinct
from ..columns.table import Array
from ..model.catalog import OPTIMIZER_FIELD
from ..model.kinds import Kind
from ..model.metadata import decode_metadata, encode_metadata, join_metadata, mark_unfinished
from ..model.process import Process
from ..model.rows import FOREVER, NO_ROWS, NO_TIME, Rows
from .backward import BackwardPasses, outside_requests
from .boundaries import WITHOUT_OPTIMIZER, Boundary, Sort, Source, number_in, sort_of
from .iterations import Iterations

# A lane of their own: a step that ends with the optimizer's would cross the job's annotations.
STEP_TID = 999_999_999
_MARKERS = frozenset({Kind.USER_ANNOTATION, Kind.INSTANT})
# In a step's metadata: it is a server's call, or the first step of a notebook's cell.
CALL, RESUMED = b'"Server call":true', b'"First of its cell":true'
_MOST_PASSED = 1 << 13
# How often another source must have passed, at the least, before the usual one has stopped.
_PATIENCE, _PATIENCE_WITH_MARKS = 2, 32


_FINAL_PATIENCE: dict[int, int] = {Sort.PROFILER: 0, Sort.MARK: _PATIENCE_WITH_MARKS}


def _fields_in(members: bytes) -> list[int]:
    values = decode_metadata(members)
    given = (values.get(key) for key in ("step", "call_ns", OPTIMIZER_FIELD))
    return [value if type(value) is int and 0 <= value < 1 << 60 else -1 for value in given]


def _sizes_in(members: bytes) -> bytes:
    """What a mark says of its step, beside its number and its time."""
    if members.count(b":") <= 2:
        return b""
    values = decode_metadata(members)
    return encode_metadata({key: values[key] for key in values if key not in ("step", "call_ns")})


_fields = Memo(_fields_in, limit=4096)


def steps_in(rows: Rows) -> tuple[Array, Rows]:
    """The number and the row of each step that has ended, in order."""
    is_annotation = rows["kind"] == Kind.USER_ANNOTATION.value
    spans = rows.only("name", "start_ns", "end_ns").where(is_annotation)
    numbers = of_distinct(spans.held("name"), number_in, np.int64)
    at = (numbers >= 0).nonzero()[0]
    at = at.take(spans["end_ns"].take(at).argsort())
    return numbers.take(at), spans.take(at)


class Steps:
    """Step 0 runs from the process's start to the first boundary.

    One source ends the steps: the job's own step annotations, its marks, one of its optimizers
    or its backward passes. If that stops while another goes on, the other takes over from there.
    """

    def __init__(self, process: Process) -> None:
        self._process = process
        self._source = Source()
        self._number, self._start_ns = 0, NO_TIME  # of the step that is going on
        self._passed: deque[Boundary] = deque(maxlen=_MOST_PASSED)  # in it, of other sources
        self._counts, self._usual = Counter[Source](), Counter[Source]()  # in it, and in any
        self._next_marks: dict[int, int] = {}
        self._may_have_missed_one = self._trains = False
        self._inner_ns, self._own_steps_hold_one = NO_TIME, True
        self._found: list[tuple[str, int, int, bytes]] = []
        self._passes, self._iterations = BackwardPasses(), Iterations()
        self._is_resumed = False

    @property
    def undecided_ns(self) -> int:
        """From when on a step may yet turn out to have ended."""
        return self._iterations.undecided_ns if self._source.sort < Sort.MARK else FOREVER

    @property
    def end_name(self) -> str:
        """How the name of what ends a step begins; empty while there are no steps."""
        return self._source.name

    def feed(
        self, rows: Rows, after_blindness: bool, open_spans: Rows = NO_ROWS, final: bool = False
    ) -> tuple[Rows, Rows]:
        """Returns the rows, among which a step may now be unfinished, and the new steps."""
        self._may_have_missed_one |= after_blindness
        if after_blindness:
            self._iterations.start_over()
        at = rows.is_kind(_MARKERS).nonzero()[0]
        if len(at):
            at = at[of_distinct(rows.held("name").take(at), sort_of, np.uint8) != Sort.NONE]
        passes = outside_requests(self._passes.feed(rows, open_spans, final), rows, open_spans)
        if len(at) or len(passes):
            rows = self._take_markers(rows, at, passes, open_spans)
        for boundary in self._iterations.finish() if final else ():
            self._take(boundary)
        if final and self._passed:
            self._take_over(_FINAL_PATIENCE.get(self._source.sort, 1))
        return rows, self._as_rows()

    def _take_markers(self, rows: Rows, at: Array, passes: Rows, open_spans: Rows) -> Rows:
        columns = "name", "start_ns", "end_ns", "metadata"
        markers = Rows.concat([passes.only(*columns), rows.only(*columns).take(at)])
        order = markers["end_ns"].argsort(kind="stable")
        at = np.append(np.full(len(passes), -1), at).take(order)
        boundaries = [self._boundary(*row) for row in markers.take(order).tuples(*columns)]
        open_ns = int(steps_in(open_spans)[1]["start_ns"].min(initial=FOREVER))
        own = deque(found for found in boundaries if found.source.sort == Sort.PROFILER)
        marks_ns = (found.end_ns for found in boundaries if found.source.sort == Sort.MARK)
        marked_ns = next(marks_ns, NO_TIME)
        for place, boundary in zip(at.tolist(), boundaries, strict=True):
            sort = boundary.source.sort
            if sort == Sort.PROFILER:
                own.popleft()
                if self._is_cut_short(boundary, is_last=not own and open_ns == FOREVER):
                    metadata = rows["metadata"].copy()
                    metadata[place] = mark_unfinished(rows.between(place, place + 1))["metadata"][0]
                    rows, self._start_ns = rows.replace(metadata=metadata), boundary.end_ns
                    continue
            elif boundary.end_ns >= min(own[0].start_ns if own else FOREVER, open_ns):
                self._inner_ns = boundary.end_ns
                self._iterations.start_over()
                continue
            for found in self._iterations_ended_by(boundary):
                if found.end_ns <= marked_ns and max(sort, self._source.sort) < Sort.MARK:
                    self._counts[found.source] += 1
                else:
                    self._take(found)
        return rows

    def _iterations_ended_by(self, boundary: Boundary) -> list[Boundary]:
        match boundary.source.sort:
            case Sort.OPTIMIZER:
                return self._iterations.after_call(boundary)
            case Sort.BACKWARD:
                origin = self._process.origin
                has_none = WITHOUT_OPTIMIZER in boundary.metadata or not origin.has_optimizer
                return self._iterations.after_pass(boundary, has_optimizer=not has_none)
            case Sort.CELL:
                if self._start_ns != NO_TIME:
                    self._start_ns, self._is_resumed = boundary.end_ns, True
                return []
        return [boundary]

    def _boundary(self, name: str, start_ns: int, end_ns: int, metadata: bytes) -> Boundary:
        sort, follows_gap = sort_of(name), False
        number, call_ns, optimizer = _fields[metadata] if metadata else (-1, -1, -1)
        if sort == Sort.PROFILER:
            name, number = "ProfilerStep#", number_in(name)
        elif sort in (Sort.OPTIMIZER, Sort.BACKWARD):
            number, self._trains = -1, True
        else:  # a mark says by its number whether one was missed
            follows_gap = number < 0 or number != self._next_marks.get(sort, 0)
            self._next_marks[sort] = number + 1
        source = Source(sort, name, max(optimizer, 0))
        return Boundary(source, start_ns, end_ns, number, max(call_ns, 0), follows_gap, metadata)

    def _is_cut_short(self, step: Boundary, is_last: bool) -> bool:
        """torch.profiler opens one more step before it stops, and closes it with nothing in it."""
        holds_one = self._inner_ns >= step.start_ns
        is_usual = self._own_steps_hold_one and self._source.sort == Sort.PROFILER
        if is_last and is_usual and not holds_one:
            return True
        self._own_steps_hold_one &= holds_one
        return False

    def _take(self, boundary: Boundary) -> None:
        source = boundary.source
        if source.sort > self._source.sort:
            if source.sort == Sort.MARK:
                self._counts[self._source] += self._number
            elif self._source.sort == Sort.MODEL:
                self._number = 0
            self._source = source
        if source.sort == Sort.OPTIMIZER and boundary.start_ns < self._start_ns:
            return  # the wrapper around an optimizer that has just ended
        if source.sort == Sort.BACKWARD and boundary.end_ns <= self._start_ns:
            return  # of a step that a mark has ended
        if source == self._source:
            self._end_step(boundary)
        elif source.sort != Sort.MODEL and len(self._counts) < _MOST_PASSED:
            self._passed.append(boundary)
            self._counts[source] += 1
            patience = _PATIENCE_WITH_MARKS if self._source.sort == Sort.MARK else _PATIENCE
            if self._counts[source] > max(patience, 2 * self._usual[source]):
                self._take_over(1)

    def _take_over(self, patience: int) -> None:
        """By a source that has passed more often than usual, and than `patience`."""
        counts, usual = self._counts, self._usual
        going_on = [source for source in counts if counts[source] > max(patience, usual[source])]
        if going_on:
            self._source = max(going_on, key=lambda source: source.sort)
            for boundary in list(self._passed):
                self._counts.clear()
                if boundary.source == self._source:
                    self._end_step(boundary)

    def _end_step(self, boundary: Boundary) -> None:
        sort, end_ns = boundary.source.sort, boundary.end_ns
        number = self._number if boundary.number < 0 else boundary.number
        began_ns = self._process.started_ns if self._start_ns == NO_TIME else self._start_ns
        is_counted_here = sort in (Sort.OPTIMIZER, Sort.BACKWARD)
        is_whole = not (self._may_have_missed_one if is_counted_here else boundary.follows_gap)
        notes, self._is_resumed = RESUMED * self._is_resumed, False
        if sort == Sort.BACKWARD:
            notes = join_metadata(notes, WITHOUT_OPTIMIZER)
        if boundary.call_ns and number and not self._trains:
            # A server's time between two calls is a lull in traffic, and part of no step.
            began_ns, is_whole = max(began_ns, end_ns - boundary.call_ns), True
            notes = join_metadata(CALL, _sizes_in(boundary.metadata))
        if is_whole and sort != Sort.PROFILER:
            self._found.append((f"ProfilerStep#{number}", min(began_ns, end_ns), end_ns, notes))
        # torch.profiler counts from its own start.
        self._number = max(number, self._number * (sort == Sort.PROFILER)) + 1
        self._start_ns, self._may_have_missed_one = end_ns, False
        if self._counts:
            if len(self._usual) > _MOST_PASSED:
                self._usual.clear()
            self._usual |= self._counts
            self._counts.clear()
        self._passed.clear()

    def _as_rows(self) -> Rows:
        if not self._found:
            return NO_ROWS
        pid, (names, starts, ends, notes) = self._process.pid, zip(*self._found, strict=True)
        self._found = []
        self._process.name_thread(pid, STEP_TID, "steps")
        return Rows.of(
            kind=Kind.USER_ANNOTATION,
            name=names,
            start_ns=starts,
            end_ns=ends,
            metadata=notes,
            pid=pid,
            tid=STEP_TID,
        )
