"""Holds the work of the step that is going on, so that a whole step can be replayed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...model.digest import Step
from ...model.kinds import CALLS, Kind
from ...model.rows import NO_ROWS, NO_TIME, Rows
from ..tables.classify import Role

MOST_ROWS = 1 << 19  # a longer step is not replayed
_ROWS_BEFORE_STEPS = 1 << 14  # a process may never have any
_ROLES = np.isin(np.arange(256), (Role.LOADING, Role.SYNC, Role.GLOO))


class WholeStep(NamedTuple):
    """One of which nothing was lost. Its times are the GPU's, if that finished after the host."""

    step: Step
    begun_ns: int
    done_ns: int


class StepWork(NamedTuple):
    steps: list[WholeStep]
    work: Rows  # in order of launch
    spans: Rows  # in which the host loads data, collects garbage or may be held up


class HeldWork:
    def __init__(self) -> None:
        self._work: list[Rows] = []
        self._spans: list[Rows] = []
        self._most_rows, self._lacks_until_ns = _ROWS_BEFORE_STEPS, NO_TIME

    def add_work(self, work: Rows) -> None:
        """Once it has been accounted for, so that it is not held twice."""
        if len(work):
            self._work.append(work.without("launch_tid"))

    def add_spans(self, spans: Rows) -> None:
        if len(spans):
            is_kept = _ROLES.take(spans["role"]) | spans.is_kind(CALLS | {Kind.PYTHON_GC})
            if is_kept.any():
                self._spans.append(spans.where(is_kept))

    def take(self, steps: Sequence[WholeStep], ended_ns: int | None) -> StepWork:
        """`ended_ns` is when the host ended the latest step, whole or not, if one is new."""
        if ended_ns is None:
            self._shed()
            return StepWork([], NO_ROWS, NO_ROWS)
        work, spans = Rows.concat(self._work), Rows.concat(self._spans)
        if (np.diff(work["launch_ns"]) < 0).any():
            work = work.sorted_by("launch_ns")
        held = [whole for whole in steps if whole.step.start_ns > self._lacks_until_ns]
        self._work = [work.take(np.flatnonzero(work["end_ns"] > ended_ns))]
        self._spans = [spans.take(np.flatnonzero(spans["end_ns"] > ended_ns))]
        self._most_rows = MOST_ROWS
        self._shed()
        return StepWork(held, work, spans)

    def _shed(self) -> None:
        for parts in (self._work, self._spans):
            while sum(map(len, parts)) > self._most_rows or len(parts) > 1024:
                gone = parts.pop(0)
                self._lacks_until_ns = int(gone["end_ns"].max(initial=self._lacks_until_ns))
