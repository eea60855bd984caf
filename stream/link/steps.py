"""Finds a job's steps, and gives each a `ProfilerStep#N` span."""

import re

import numpy as np

from ..columns.memo import Memo
from ..columns.table import Array
from ..model.kinds import Kind
from ..model.metadata import decode_metadata
from ..model.process import Process
from ..model.rows import NO_ROWS, Rows

STEP_MARK = "kinestream.step"
# A lane of their own: a step that ends with the optimizer's would cross the job's annotations.
STEP_TID = 999_999_999
_MARKERS = frozenset({Kind.USER_ANNOTATION, Kind.INSTANT})
# In rising order of authority. Once a higher one is seen, the lower ones are ignored.
_NONE, _OPTIMIZER, _MARK, _PROFILER = range(4)


def _number_in(name: str) -> int:
    found = re.fullmatch(r"ProfilerStep#([0-9]{1,18})", name)
    return int(found[1]) if found else -1


def _sort_of(name: str) -> int:
    if name.startswith("Optimizer.step#"):
        return _OPTIMIZER
    return _MARK if name == STEP_MARK else _PROFILER if _number_in(name) >= 0 else _NONE


_sorts, _numbers = Memo(_sort_of, limit=4096), Memo(_number_in, limit=4096)


def steps_in(rows: Rows) -> tuple[Array, Rows]:
    """The number and the row of each step that has ended, in order."""
    spans = rows.only("name", "start_ns", "end_ns").where(
        rows["kind"] == Kind.USER_ANNOTATION.value
    )
    numbers = _numbers.column(spans["name"], np.int64)
    at = (numbers >= 0).nonzero()[0]
    at = at.take(spans["end_ns"].take(at).argsort())
    return numbers.take(at), spans.take(at)


class Steps:
    """Step 0 runs from the process's start to the first boundary."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._sort = _NONE
        self._optimizer: str | None = None
        self._number = 0
        self._may_have_missed_one = False
        self._start_ns: int | None = None

    @property
    def end_name(self) -> str:
        """How the name of what ends a step begins; empty while there are no steps."""
        names = {_OPTIMIZER: self._optimizer, _MARK: STEP_MARK, _PROFILER: "ProfilerStep#"}
        return names.get(self._sort) or ""

    def feed(self, rows: Rows, after_blindness: bool) -> Rows:
        self._may_have_missed_one |= after_blindness
        markers = rows.only("name", "start_ns", "end_ns", "metadata").where(rows.is_kind(_MARKERS))
        if not len(markers):
            return NO_ROWS
        sorts = _sorts.column(markers["name"], np.uint8)
        if (best := int(sorts.max())) > self._sort:
            self._sort, self._number, self._start_ns = best, 0, None
        if self._sort not in (_OPTIMIZER, _MARK):
            return NO_ROWS
        markers = markers.where(sorts == self._sort)
        ordered = markers.take(markers["end_ns"].argsort(kind="stable")).columns.values()
        steps = [
            step for row in zip(*map(list, ordered), strict=True) if (step := self._end_step(*row))
        ]
        if not steps:
            return NO_ROWS
        self._process.name_thread(self._process.pid, STEP_TID, "steps")
        names, starts, ends = zip(*steps, strict=True)
        return Rows.of(
            kind=Kind.USER_ANNOTATION,
            name=names,
            start_ns=starts,
            end_ns=ends,
            pid=self._process.pid,
            tid=STEP_TID,
        )

    def _end_step(
        self, name: str, start_ns: int, end_ns: int, metadata: bytes
    ) -> tuple[str, int, int] | None:
        began_ns = self._process.started_ns if self._start_ns is None else self._start_ns
        if self._sort == _OPTIMIZER:
            # Only one of several optimizers, and not the wrapper around one that has just ended.
            self._optimizer = self._optimizer or name
            if name != self._optimizer or start_ns < began_ns:
                return None
            number = self._number
        else:
            number = decode_metadata(metadata).get("step", "")
            if type(number) is not int:
                return None
        # A mark says by its number whether one was missed. The optimizer's steps have none.
        is_whole = number == self._number if self._sort == _MARK else not self._may_have_missed_one
        self._may_have_missed_one = False
        self._number, self._start_ns = number + 1, end_ns
        return (f"ProfilerStep#{number}", min(began_ns, end_ns), end_ns) if is_whole else None
