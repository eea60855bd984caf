"""Adds a live process's lines of code to its digests, and names the line of each slow step."""

from collections import deque
from typing import NamedTuple

import numpy as np

from ...model.digest import CPU, STEPS, Digest, Step, merge_tables
from ...model.process import Process
from ...model.rows import FOREVER, NO_ROWS, NO_TIME, Rows
from ...model.stacks import StackProgress
from ...model.tally import Tally, merge, tally_of
from ..time.idle import Explanation
from ..time.startup import Startup
from ..time.symptoms import Symptoms
from .lines import Attributed, Lines, StretchLines, by_line

LONGEST_WAIT_NS = 30 * 10**9
_MAX_STEPS, _MOST_LINES = 1 << 16, 512
_NO_STEP = -1
_NO_LINES = StretchLines(tally_of({}), tally_of({}), tally_of({}))


class _EndedStep(NamedTuple):
    number: int  # _NO_STEP for the time between two steps
    done_ns: int  # when the GPU had finished its work
    is_slow: bool


class LineAccounting:
    def __init__(self, process: Process, startup: Startup) -> None:
        self._lines, self._startup = Lines(process), startup
        self._until_ns, self._done_ns = FOREVER, NO_TIME
        self._open_calls = NO_ROWS
        self.step_lines: dict[int, StretchLines] = {}
        self._steps: deque[_EndedStep] = deque(maxlen=_MAX_STEPS)
        self._in_step = _NO_LINES  # so far

    @property
    def _is_on(self) -> bool:
        return self._until_ns != FOREVER or self._lines.has_stacks or bool(len(self._open_calls))

    def add(self, parts: list[Rows], progress: StackProgress, open_calls: Rows) -> None:
        self._lines.add(parts)
        self._until_ns, self._open_calls = progress.until_ns, open_calls

    def add_gaps(
        self, device: int, gaps: Rows, explanation: Explanation, symptoms: Symptoms
    ) -> None:
        if self._is_on:
            self._lines.add_gaps(device, gaps, explanation)
            self._lines.add_symptoms(symptoms)

    def end_step(self, step: Step | None, done_ns: int, is_slow: bool) -> None:
        self._steps.append(_EndedStep(step.number if step else _NO_STEP, done_ns, is_slow))

    def account(self, digest: Digest, until_ns: int, main_tid: int, has_ended: bool) -> None:
        """`until_ns` is how far the gaps are known."""
        if not has_ended and not self._lines.is_full:
            until_ns = min(until_ns, max(self._until_ns, until_ns - LONGEST_WAIT_NS))
            if until_ns > self._done_ns and self._is_on:
                until_ns = self._lines.between_waits(until_ns)
        steps = []
        while self._steps and (has_ended or self._steps[0].done_ns <= until_ns):
            steps.append(last := self._steps.popleft())
            if not last.number:  # start-up says nothing of the waits in steps
                self._account(digest, last.done_ns, steps, main_tid)
                self._lines.forget_earlier()
                steps = []
        self._account(digest, until_ns, steps, main_tid)

    def _account(
        self, digest: Digest, until_ns: int, steps: list[_EndedStep], main_tid: int
    ) -> None:
        if until_ns <= self._done_ns and not steps:
            return
        from_ns, self._done_ns = self._done_ns, max(until_ns, self._done_ns)
        found = self._lines.take(from_ns, self._done_ns, main_tid, self._open_calls)
        if not (found.idle or len(found.wall) or self._in_step.summed.names):
            self.step_lines |= {one.done_ns: _NO_LINES for one in steps if one.is_slow}
            return
        digest.tables = merge_tables([digest.tables, found.tables()])
        self._startup.add_lines(found, from_ns)
        self._end_steps(digest, steps, found)

    def start_over(self) -> None:
        self._done_ns, self._in_step = NO_TIME, _NO_LINES

    def _end_steps(self, digest: Digest, steps: list[_EndedStep], found: Attributed) -> None:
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
        if count := sum(one.number > 0 for one in steps):
            counted = Tally([STEPS], np.array([[count, 0]]))
            lines = {("step_lines", CPU): merge([counted, *in_steps])}
            digest.tables = merge_tables([digest.tables, lines])
