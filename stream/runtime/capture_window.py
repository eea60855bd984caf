"""Picks out of a stream what one capture has asked for. No I/O."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..config.capture_request import DEFAULT_SECONDS, Request
from ..link.correlator import WAIT_NS
from ..link.steps import steps_in
from ..model.batch import Batch
from ..model.errors import KinestreamError
from ..model.incident import Incident
from ..model.kinds import ALL_KINDS
from ..model.losses import Loss
from ..model.metadata import mark_unfinished
from ..model.process import Process
from ..model.rows import FOREVER, NO_ROWS, NO_TIME, Rows

# For the last kernels to be flushed and shipped.
SETTLE_NS = 300_000_000
LONGEST_WAIT_NS = 30 * 10**9  # for a process that still reports, but is behind
_STEPS_KEPT = 16


@dataclass
class _Period:
    start_ns: int = FOREVER
    end_ns: int = FOREVER
    last_step: int | None = None

    def overlaps(self, other: Loss | Incident) -> bool:
        return other.end_ns >= self.start_ns and other.start_ns < self.end_ns


@dataclass
class _Progress:
    clock_ns: int
    open_spans: Rows
    complete_ns: int  # up to here its GPU work and its stacks have come too
    heard_ns: int  # when its clock last moved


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
        self._clock_ns = self._now_ns = ready_ns
        self._has_heard = False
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
        self._note_progress(batch)
        return replace(
            batch,
            rows=self._inside(batch.rows, period),
            losses=tuple(filter(period.overlaps, batch.losses)),
            incidents=tuple(filter(period.overlaps, batch.incidents)),
            final=False,
        )

    def is_done(self, now_ns: int | None = None) -> bool:
        """`now_ns` lets it end when no process says anything."""
        now_ns = self._now_ns = max(self._now_ns, now_ns or NO_TIME)
        if now_ns <= self._shared.end_ns + (SETTLE_NS if self._has_heard else WAIT_NS):
            return False
        return all(
            now_ns > min(max(end_ns, progress.heard_ns) + WAIT_NS, end_ns + LONGEST_WAIT_NS)
            for _, progress, end_ns in self._behind()
        )

    def warnings(self) -> list[str]:
        """For a window that is done, of each process that it has stopped waiting for."""
        return [
            f"pid {process.pid} had not reported all of the window, so the capture may lack its end"
            for process, _, _ in self._behind()
        ]

    def unfinished(self) -> Iterator[Batch]:
        """The spans that reach into the window and have not ended yet."""
        for process, progress in self._progress.items():
            spans = self._inside(progress.open_spans, self._own.get(process, self._shared))
            yield Batch(process, mark_unfinished(spans), progress.clock_ns)

    def _note_progress(self, batch: Batch) -> None:
        process, clock_ns = batch.process, batch.clock_ns
        self._now_ns, self._has_heard = max(self._now_ns, clock_ns), True
        if batch.final:
            self._progress.pop(process, None)
            return
        known = self._progress.get(process)
        heard_ns = known.heard_ns if known and known.clock_ns >= clock_ns else self._now_ns
        behind_ns = max(min(batch.snapshot.gpu_lag_ns + SETTLE_NS, WAIT_NS), batch.stack_lag_ns)
        self._progress[process] = _Progress(
            clock_ns, batch.open_spans, clock_ns - behind_ns, heard_ns
        )

    def _behind(self) -> Iterator[tuple[Process, _Progress, int]]:
        """Each process that has more to send, with the end of its window."""
        for process, progress in self._progress.items():
            if progress.complete_ns <= (end_ns := self._own.get(process, self._shared).end_ns):
                yield process, progress, end_ns

    def _inside(self, rows: Rows, period: _Period) -> Rows:
        if not len(rows):
            return NO_ROWS
        launched = rows["launch_ns"] != NO_TIME
        starts = np.where(launched, rows["launch_ns"], rows["start_ns"])
        ends = np.where(launched, starts, rows["end_ns"])
        overlaps = (starts < period.end_ns) & (np.maximum(starts, ends) > period.start_ns)
        return rows.where(overlaps & rows.is_kind(self._request.activities or ALL_KINDS))

    def _follow_steps(self, batch: Batch) -> None:
        numbers, steps = steps_in(batch.rows)
        steps = steps.replace(number=numbers)
        for number, start_ns, end_ns in steps.tuples("number", "start_ns", "end_ns"):
            is_first = not self._own
            period = self._own.setdefault(batch.process, self._shared if is_first else _Period())
            if period.start_ns == FOREVER:
                self._begin_after(period, number, end_ns)
                steps_left = (self._request.start_iteration or 0) - number - 2
                if number:  # by the fastest, since one slow step does not put the rest off
                    self._steps_ns.append(end_ns - start_ns)
                self._step_wait_ns = steps_left * min(self._steps_ns, default=0)
            elif period.last_step is not None and number >= period.last_step:
                last_ns = end_ns if number == period.last_step else start_ns
                period.end_ns = min(period.end_ns, last_ns)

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
