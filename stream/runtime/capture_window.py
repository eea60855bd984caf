"""Picks out of a stream what one capture has asked for. No I/O."""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from ..config.capture_request import DEFAULT_SECONDS, Request
from ..link.correlator import WAIT_NS
from ..link.steps import steps_in
from ..model.batch import Batch
from ..model.errors import KinestreamError
from ..model.kinds import ALL_KINDS
from ..model.metadata import mark_unfinished
from ..model.process import Process
from ..model.rows import FOREVER, NO_ROWS, NO_TIME, Rows

# For the last kernels to be flushed and shipped.
SETTLE_NS = 300_000_000
_STEPS_KEPT = 16


@dataclass
class _Period:
    start_ns: int = FOREVER
    end_ns: int = FOREVER
    last_step: int | None = None


@dataclass
class _Progress:
    clock_ns: int
    open_spans: Rows
    behind_ns: int  # its GPU work or its stacks


class CaptureWindow:
    """An activity is taken if it overlaps the window; GPU work, if it was launched in it.

    Counted in steps, each rank has its own window, and processes without steps share the first.
    """

    def __init__(self, request: Request, ready_ns: int) -> None:
        self._request = request
        self._duration_ns = round((request.seconds or DEFAULT_SECONDS) * 1e9)
        self.lateness_s = request.lateness_s(ready_ns)
        self._ready_ns = max(
            ready_ns + round((request.warmup_seconds or 0) * 1e9), request.start_ns or NO_TIME
        )
        self._shared = _Period()
        if not request.counts_steps:
            self._shared = _Period(self._ready_ns, self._ready_ns + self._duration_ns)
        self._own: dict[Process, _Period] = {}
        self._progress: dict[Process, _Progress] = {}
        self._clock_ns = ready_ns
        self._step_wait_ns = 0  # how soon the step can come at which it begins
        self._steps_ns = deque[int](maxlen=_STEPS_KEPT)

    def begins_within(self, time_ns: int) -> bool:
        """Or has begun."""
        if self._request.start_iteration:
            return self._step_wait_ns <= time_ns
        return self._ready_ns - self._clock_ns <= time_ns

    def feed(self, batch: Batch) -> Batch:
        if self._request.counts_steps:
            self._follow_steps(batch)
        period = self._own.get(batch.process, self._shared)
        self._clock_ns = max(self._clock_ns, batch.clock_ns)
        if batch.final:
            self._progress.pop(batch.process, None)
        else:
            behind_ns = max(batch.process.gpu_lag_ns, batch.process.stack_lag_ns - SETTLE_NS)
            self._progress[batch.process] = _Progress(batch.clock_ns, batch.open_spans, behind_ns)
        losses = (
            one
            for one in batch.losses
            if one.end_ns >= period.start_ns and one.start_ns < period.end_ns
        )
        said = (
            one
            for one in batch.incidents
            if one.end_ns >= period.start_ns and one.start_ns < period.end_ns
        )
        rows = self._inside(batch.rows, period)
        return replace(batch, rows=rows, losses=tuple(losses), incidents=tuple(said), final=False)

    def is_done(self, now_ns: int | None = None) -> bool:
        """`now_ns` lets it end when no process says anything."""
        clock_ns = max(self._clock_ns, now_ns or NO_TIME)
        ends = [self._own.get(process, self._shared).end_ns for process in self._progress]
        if clock_ns > max([self._shared.end_ns, *ends]) + WAIT_NS:
            return True
        return clock_ns > self._shared.end_ns + SETTLE_NS and all(
            progress.clock_ns - progress.behind_ns > end_ns + SETTLE_NS
            for progress, end_ns in zip(self._progress.values(), ends, strict=True)
        )

    def unfinished(self) -> list[Batch]:
        """The spans that reach into the window and have not ended yet."""
        return [
            Batch(
                process,
                mark_unfinished(
                    self._inside(progress.open_spans, self._own.get(process, self._shared))
                ),
                progress.clock_ns,
            )
            for process, progress in self._progress.items()
        ]

    def _inside(self, rows: Rows, period: _Period) -> Rows:
        if not len(rows):
            return NO_ROWS
        launched = rows["launch_ns"] != NO_TIME
        starts = np.where(launched, rows["launch_ns"], rows["start_ns"])
        ends = np.where(launched, starts, rows["end_ns"])
        overlaps = (starts < period.end_ns) & (
            (ends > period.start_ns) | (starts > period.start_ns)
        )
        return rows.where(overlaps & rows.is_kind(self._request.activities or ALL_KINDS))

    def _follow_steps(self, batch: Batch) -> None:
        numbers, steps = steps_in(batch.rows)
        ended = zip(
            numbers.tolist(), steps["start_ns"].tolist(), steps["end_ns"].tolist(), strict=True
        )
        for number, start_ns, end_ns in ended:
            is_first = not self._own
            period = self._own.setdefault(batch.process, self._shared if is_first else _Period())
            if period.start_ns == FOREVER:
                self._begin_after(period, number, end_ns)
                steps_left = (self._request.start_iteration or 0) - number - 2
                if number:  # by the fastest, since one slow step does not put the rest off
                    self._steps_ns.append(end_ns - start_ns)
                self._step_wait_ns = steps_left * min(self._steps_ns, default=0)
            elif period.last_step is not None and number >= period.last_step:
                period.end_ns = min(
                    period.end_ns, end_ns if number == period.last_step else start_ns
                )

    def _begin_after(self, period: _Period, number: int, end_ns: int) -> None:
        wanted = self._request.start_iteration or None  # as in Kineto, 0 is as soon as it can
        if wanted is not None and number >= wanted:
            raise KinestreamError(
                f"PROFILE_START_ITERATION is {wanted}, and the job is past step {number}"
            )
        if end_ns >= self._ready_ns if wanted is None else number + 1 >= wanted:
            period.start_ns = end_ns
            if self._request.iterations is None:
                period.end_ns = end_ns + self._duration_ns
            else:
                period.last_step = number + self._request.iterations
