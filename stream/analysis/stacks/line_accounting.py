"""Decides when a window's stacks have come, and sums its lines of code, also by step."""

from collections import deque
from typing import NamedTuple

import numpy as np

from ...model.digest import STEPS, Step, Tables, merge_tables
from ...model.extent import CPU
from ...model.process import Process
from ...model.rows import FOREVER, NO_ROWS, NO_TIME, Rows
from ...model.stacks import traced_calls_in
from ...model.tally import Tally, merge, tally_of
from ..time.account import DeviceAccount
from ..time.startup import Startup
from ..time.step_queue import LULL
from .imports import Imports
from .lines import Attributed, Lines, StretchLines, by_line

LONGEST_WAIT_NS = 30 * 10**9
_MAX_STEPS, _MOST_LINES = 1 << 16, 512
_NO_LINES = StretchLines(tally_of({}), tally_of({}), tally_of({}))


class _EndedStep(NamedTuple):
    number: int  # LULL for the time between two steps
    done_ns: int  # when the GPU had finished its work
    is_slow: bool


class LineAccounting:
    def __init__(self, process: Process, startup: Startup, since_ns: int) -> None:
        self.step_lines: dict[int, StretchLines] = {}  # of slow steps, by when they were done
        self._process, self._lines, self._startup = process, Lines(process, since_ns), startup
        self._done_ns, self._stacks_until_ns = since_ns, FOREVER
        self._open_calls, self._imports = NO_ROWS, Imports()
        self._steps: deque[_EndedStep] = deque(maxlen=_MAX_STEPS)
        self._in_step = _NO_LINES  # so far

    @property
    def _is_on(self) -> bool:
        return (
            self._stacks_until_ns != FOREVER
            or self._lines.has_stacks
            or bool(len(self._open_calls))
        )

    def add(self, parts: list[Rows], open_spans: Rows, stacks_until_ns: int) -> None:
        self._lines.add(parts)
        self._open_calls, self._stacks_until_ns = traced_calls_in(open_spans), stacks_until_ns

    def add_gaps(self, account: DeviceAccount) -> None:
        if self._is_on:
            self._lines.add_gaps(account)
            if self._startup.takes_imports:
                self._imports.add_gaps(account)

    def end_step(self, step: Step | None, done_ns: int) -> None:
        number, is_slow = (step.number, step.is_slow) if step else (LULL, False)
        self._steps.append(_EndedStep(number, done_ns, is_slow))

    def settle(self, until_ns: int, main_tid: int, is_final: bool) -> Tables:
        """`until_ns` is how far the gaps are known."""
        if not is_final and not self._lines.is_full:
            until_ns = min(until_ns, max(self._stacks_until_ns, until_ns - LONGEST_WAIT_NS))
            if until_ns > self._done_ns and self._is_on:
                until_ns = self._lines.between_waits(until_ns)
        # Start-up says nothing of the waits in steps.
        first_steps = {step.done_ns for step in self._steps if not step.number}
        edges = (edge for edge in {self._startup.until_ns, *first_steps} if edge < until_ns)
        tables = []
        for edge_ns in [*sorted(edge for edge in edges if edge > self._done_ns), until_ns]:
            tables.append(self._account(edge_ns, main_tid))
            if edge_ns in first_steps:
                self._lines.forget_earlier()
        return merge_tables(tables)

    def _account(self, until_ns: int, main_tid: int) -> Tables:
        steps = []
        while self._steps and self._steps[0].done_ns <= until_ns:
            steps.append(self._steps.popleft())
        if until_ns <= self._done_ns and not steps:
            return {}
        from_ns, self._done_ns = self._done_ns, max(until_ns, self._done_ns)
        found = self._lines.take(from_ns, self._done_ns, main_tid, self._open_calls)
        if not (found.idle or len(found.wall) or self._in_step.summed.names):
            self.step_lines |= {step.done_ns: _NO_LINES for step in steps if step.is_slow}
            return {}
        self._startup.add(tables := found.tables(), self._done_ns)
        if self._startup.takes_imports:
            self._startup.add_imports(*self._imports.take(found, self._done_ns), self._done_ns)
        return tables | self._squares(steps, found) | self._end_steps(steps, found)

    def _squares(self, steps: list[_EndedStep], found: Attributed) -> Tables:
        """With the plain sums they give the line that makes a rank late now and then."""
        if (self._process.world_size or 0) < 2 or not steps:
            return {}
        edges = np.array([NO_TIME, *(step.done_ns for step in steps)])
        lines, times = found.lines_by_stretch(edges, by_line(self._in_step.summed))
        squares = (np.round(times[[step.number > 0 for step in steps]] / 1e6) ** 2).sum(axis=0)
        own = {line: int(square) for line, square in zip(lines, squares, strict=True) if square}
        return {("step_line_squares", CPU): tally_of(own)} if own else {}

    def _end_steps(self, steps: list[_EndedStep], found: Attributed) -> Tables:
        def up_to(time_ns: int) -> StretchLines:
            new = found.lines_between(edge_ns, time_ns)
            return StretchLines(*map(merge, zip(self._in_step, new, strict=True)))

        edge_ns, in_steps = NO_TIME, []
        for ended, following in zip(steps, [*steps[1:], None], strict=False):
            # Ordinary steps in a row are summed at once.
            if not following or any(one.is_slow or one.number <= 0 for one in (ended, following)):
                own = up_to(ended.done_ns)
                edge_ns, self._in_step = ended.done_ns, _NO_LINES
                if ended.number > 0:  # step 0 holds the job's start-up
                    in_steps.append(by_line(own.summed))
                if ended.is_slow:
                    self.step_lines[ended.done_ns] = own
        self._in_step = StretchLines(*(one.heaviest(_MOST_LINES) for one in up_to(FOREVER)))
        if not (count := sum(step.number > 0 for step in steps)):
            return {}
        return {("step_lines", CPU): merge([Tally([STEPS], np.array([[count, 0]])), *in_steps])}
