"""Turns one process's batches into digests."""

from collections import deque
from dataclasses import replace

import numpy as np

from ..link.steps import Steps
from ..model.batch import Batch, Shipment
from ..model.digest import Digest, Step, merge_digests
from ..model.losses import CUT_OFF, GPU_STOPPED, PAUSED, UNCOUNTED, Loss, hides_activities
from ..model.process import Process
from ..model.rows import FOREVER, NO_ROWS, NO_TIME, Period, Rows
from ..model.sampling import is_sampled
from .budget.cost import CostMeter
from .incidents.base import News
from .incidents.detectors import ProcessDetectors
from .ranks.collective_numbers import CollectiveNumbers
from .stops.call_log import CallLog
from .tables.readings import readings_in
from .tables.sums import with_roles
from .time.accountant import Accountant
from .time.interruptions import InterruptionFinder
from .time.signs import signs_in
from .time.split import OPEN_GAP_NS
from .time.steps import notes_in, steps_among

# Live batches are small, and most of the cost is per digest and not per activity.
DIGEST_NS = 500_000_000
DIGEST_ROWS = 1 << 16
_IDLE_AFTER_NS, _IDLE_DELAY_NS = 6 * 10**9, 10**9  # an idle process has fewer
_BACKLOG_DIGEST_NS = 4 * 10**9  # of the job's time, or a whole hang could fit into one
_STALL_NS = 5 * 10**9  # after which a rank's digests say which calls it is in
_CLOCK_STEP_BACK_NS, _CLOCK_STEP_AHEAD_NS = 10**9, 30 * 10**9
_FOR_STEPS = "kind", "name", "start_ns", "end_ns", "tid", "metadata", "sequence", "origin_tid"


class Analyser:
    def __init__(
        self,
        process: Process,
        hang_seconds: float,
        slow_step_factor: float,
        is_restart: bool = False,
    ) -> None:
        self.meter, self.collects_ops, self.collects_gpu_work = CostMeter(), True, True
        self.detectors = ProcessDetectors(process, hang_seconds, slow_step_factor)
        self.pauses: tuple[Loss, ...] = ()  # one that ended with the latest batch
        self._process, self._collectives = process, CollectiveNumbers(process)
        self._calls, hang_ns = CallLog(process), round(hang_seconds * 1e9)
        self._stall_ns = min(hang_ns // 4 or _STALL_NS, _STALL_NS)
        self.accountant = self._new_accountant(process.origin.has_startup and not is_restart)
        self._inferred_steps = Steps(process) if process.origin.lacks_steps else None
        self._told_steps = deque(process.cut.steps or () if process.cut else ())
        self._parts: list[Rows] = []
        self._losses: list[Loss] = []
        self._open = self._open_calls = NO_ROWS
        self._latest: Shipment | None = None
        self._rows = self._silent_ns = 0
        self._settled_ns = self._digested_ns = self._due_ns = self._active_ns = NO_TIME
        self._last_activity_ns = NO_TIME
        self._paused_ns = self._gpu_stop_ns = FOREVER
        self._clock_lead_ns = NO_TIME  # the most that its clock has been ahead of the steady one
        self._skipped: Period | None = None  # by the clock, when it was last set ahead

    def _new_accountant(self, has_startup: bool) -> Accountant:
        judge = self.detectors.step_times.judge
        self._interruptions = InterruptionFinder(self._process)
        return Accountant(self._process, self._process.cut, judge, has_startup)

    def feed(self, batch: Batch, shipment: Shipment, is_paused: bool = False) -> Digest | None:
        """`is_paused` says that collection is paused, so that silence means nothing."""
        before, self._latest, self._silent_ns = self._latest or shipment, shipment.emptied(), 0
        if self._digested_ns == NO_TIME:
            self._digested_ns = int(batch["start_ns"].min(initial=batch.clock_ns))
        is_complete = shipment.watermark_ns is not None
        self._see(batch, shipment, before)
        rows, earlier = batch.rows, []
        if self._clock_has_stepped(before, shipment):
            is_ahead = before.clock_ns < batch.clock_ns
            self._skipped = (before.clock_ns, batch.clock_ns) if is_ahead else None
            rows = self._without_skipped_time(rows)
            starts = rows["start_ns"]
            is_old = abs(starts - before.clock_ns) < abs(starts - batch.clock_ns)
            self._add(rows.where(is_old))
            rows, earlier = rows.where(~is_old), [self._start_over(before, batch.clock_ns)]
        self._add(self._without_skipped_time(rows))
        self._follow_pause(rows, is_paused, before.clock_ns, batch.clock_ns)
        if is_complete:
            self._open = self._without_skipped_time(batch.open_spans)
            self._open_calls = self._without_skipped_time(shipment.open_calls)
            if not batch.final:  # what the end of a process cuts short has not finished
                self._calls.note_open(self._open)
            settled_ns = shipment.settled_ns
            self._settled_ns = batch.clock_ns if settled_ns is None else settled_ns
        if len(batch) or len(batch.open_spans) or batch.losses:
            self._active_ns = shipment.steady_ns
        is_idle = shipment.steady_ns > self._active_ns + _IDLE_AFTER_NS
        due_ns = self._due_ns + _IDLE_DELAY_NS * is_idle
        is_due = shipment.steady_ns >= due_ns or self._rows >= DIGEST_ROWS
        is_due |= bool(shipment.lag_ns) and batch.clock_ns > self._digested_ns + _BACKLOG_DIGEST_NS
        # Partway through a backlog, the spans that enclose these have not come.
        if batch.final or (is_due and is_complete) or self._rows >= 2 * DIGEST_ROWS:
            digest = self._digest(shipment, batch.final)
            if earlier:
                return replace(merge_digests([*earlier, digest]), start_ns=digest.start_ns)
            return digest
        return earlier[0] if earlier else None

    def tick(self, elapsed_ns: int) -> Digest | None:
        """Call as real time passes, for a source that has gone quiet."""
        was_silent, self._silent_ns = self._silent_ns > 0, self._silent_ns + elapsed_ns
        if self._latest and was_silent and (self._parts or self._process.origin.has_heartbeat):
            return self._digest(self._latest)
        return None

    def _see(self, batch: Batch, shipment: Shipment, before: Shipment) -> None:
        if batch.losses:
            stops = (loss.start_ns for loss in batch.losses if loss.reason == GPU_STOPPED)
            self._gpu_stop_ns = min([self._gpu_stop_ns, *stops])
            self._losses += filter(hides_activities, batch.losses)
            drops = (loss for loss in batch.losses if loss.reason != PAUSED)
            batch = replace(batch, losses=tuple(filter(hides_activities, drops)))
        if batch.losses or shipment.after_blindness:
            self._collectives.note_drop()
        # A kill loses only the last calls, and the others keep their numbers.
        if shipment.after_blindness or any(loss.reason != CUT_OFF for loss in batch.losses):
            self._calls.note_drop()
        # A backlog is read in less time than it covers, and a clock can be set ahead.
        steady_ns = (shipment.steady_ns - shipment.lag_ns) - (before.steady_ns - before.lag_ns)
        self.detectors.see(
            batch, shipment, max(min(batch.clock_ns - before.clock_ns, steady_ns), 0)
        )
        self.meter.add_timing(*shipment.timed_ops)
        self.meter.add_stack_cost(shipment.stacks.cost_ns)
        self.meter.add_span_cost(shipment.spans_ns)

    def _add(self, rows: Rows) -> None:
        if len(rows):
            self._parts.append(rows)
            self._rows += len(rows)

    def _follow_pause(self, rows: Rows, is_paused: bool, before_ns: int, now_ns: int) -> None:
        """A pause is declared when it ends, so that every record of the stream leaves it out."""
        self.pauses, since_ns = (), self._paused_ns
        if since_ns != FOREVER and not is_paused and self._last_activity_ns != NO_TIME:
            until_ns = int(rows["start_ns"][rows["start_ns"] > since_ns].min(initial=now_ns))
            self.pauses = (
                Loss("collection", PAUSED, UNCOUNTED, since_ns, max(until_ns, since_ns)),
            )
            self._losses += self.pauses
        self._last_activity_ns = int(rows["end_ns"].max(initial=self._last_activity_ns))
        self._paused_ns = FOREVER
        if is_paused:
            self._paused_ns = max(min(since_ns, before_ns), self._last_activity_ns)
            self.detectors.start_over()

    def _clock_has_stepped(self, before: Shipment, now: Shipment) -> bool:
        if not self._process.origin.has_heartbeat:
            return False
        lead_ns, most_ns = now.clock_ns - now.steady_ns, self._clock_lead_ns
        # A backlog only ever makes the clock seem behind.
        is_ahead = most_ns != NO_TIME and lead_ns > most_ns + _CLOCK_STEP_AHEAD_NS
        is_back = now.clock_ns < before.clock_ns - _CLOCK_STEP_BACK_NS
        self._clock_lead_ns = lead_ns if is_back else max(lead_ns, most_ns)
        return is_ahead or is_back

    def _without_skipped_time(self, rows: Rows) -> Rows:
        """What was going on while the clock was set ahead counts only from then on."""
        if not (self._skipped and len(rows)):
            return rows
        middle_ns, starts, ends = sum(self._skipped) // 2, rows["start_ns"], rows["end_ns"]
        is_across = (starts < middle_ns) & (ends > middle_ns)
        if not is_across.any():
            return rows
        return rows.replace(start_ns=np.where(is_across, ends.clip(max=self._skipped[1]), starts))

    def _start_over(self, last: Shipment, clock_ns: int) -> Digest:
        """Ends the time on the old clock."""
        self.detectors.step_times.start_over()
        self.detectors.start_over()
        digest = self._digest(last, ends_time=True)
        self.accountant = self._new_accountant(has_startup=False)
        self._digested_ns = self._settled_ns = clock_ns
        self._last_activity_ns, self._paused_ns = NO_TIME, FOREVER
        return digest

    def _digest(self, shipment: Shipment, final: bool = False, ends_time: bool = False) -> Digest:
        parts, accountant, ends_time = self._parts, self.accountant, ends_time or final
        end_ns = max(shipment.clock_ns, self._settled_ns)
        if final:
            end_ns = max([end_ns, *(int(part["end_ns"].max()) for part in parts)])
        settled_ns = end_ns if ends_time else self._settled_ns
        still_open = Rows.concat([self._open, self._open_calls])
        sums = accountant.add(parts, self._losses, still_open, shipment.stacks.until_ns)
        undecided_ns = min(shipment.steps_undecided_ns, self._infer_steps(final))
        self.detectors.workload.add(sums, is_observed=not any(map(is_sampled, parts)))
        self._end_gpus(shipment, settled_ns, ends_time)
        until_ns = settled_ns if ends_time else accountant.settled_until(settled_ns, undecided_ns)
        until_ns = min(until_ns, self._paused_ns)
        tables, extent = accountant.settle(until_ns, ends_time)
        digest = Digest(min(self._digested_ns, end_ns), end_ns, tables, readings_in(parts))
        digest.extent, digest.steps = extent, self._ended_steps(FOREVER if final else end_ns)
        signs = signs_in(parts, sums, extent.main_tid or self._process.pid)
        digest.interruptions = self._interruptions.take(
            signs, digest, shipment.stacks.until_ns, ends_time
        )
        if self._process.origin.has_heartbeat:
            self.meter.measure(digest, parts, accountant.launches_on_idle, self.collects_ops)
        if (self._process.world_size or 0) > 1:
            self._collectives.add(sums.communication, sums.gloo)
            open_spans = with_roles(self._open)[0]
            self._collectives.number(digest, FOREVER if final else settled_ns, open_spans)
            digest.outlines = accountant.outliner.take()
            self._calls.add(sums, parts)
            is_stalled = final or self._calls.is_stalled(end_ns + self._silent_ns, self._stall_ns)
            if is_stalled and shipment.may_be_rank:
                ending = shipment.ending
                digest.calls = self._calls.standing(
                    ending.at_ns if ending and ending.waited else None
                )
        self.detectors.check(
            News(
                *(digest, parts, sums, self._open),
                slow_steps=accountant.steps.slow,
                step_lines=accountant.lines.step_lines,
                settled_ns=settled_ns,
                stacks_until_ns=min(settled_ns, shipment.stacks.until_ns),
                silent_ns=self._silent_ns if self._process.origin.has_heartbeat else 0,
                is_final=final,
            )
        )
        awaited_ns = min(shipment.stacks.until_ns, self.detectors.undecided_ns)
        digest.judged_ns = max(min(until_ns, awaited_ns), 0)
        accountant.steps.slow, accountant.lines.step_lines = [], {}
        self._parts, self._rows, self._losses = [], 0, []
        self._digested_ns, self._due_ns = end_ns, shipment.steady_ns + DIGEST_NS
        return digest

    def _infer_steps(self, final: bool) -> int:
        """Returns the time from which a step may yet turn out to have ended."""
        if not self._inferred_steps:
            return FOREVER
        rows = Rows.concat(part.only(*_FOR_STEPS) for part in self._parts)
        _, steps = self._inferred_steps.feed(rows, False, self._open, final)
        self.accountant.steps.add(*steps_among(with_roles(steps)[0]), (), notes_in([steps]))
        return self._inferred_steps.undecided_ns

    def _end_gpus(self, shipment: Shipment, settled_ns: int, ends_time: bool) -> None:
        # A file tells its losses at its start, and a collector as they happen.
        now_ns = FOREVER - 1 if self._process.origin.has_heartbeat else settled_ns
        if self._gpu_stop_ns <= now_ns or not self.collects_gpu_work:
            self.accountant.end_gpus()
        elif not shipment.has_more_work and self._gpu_stop_ns == FOREVER:
            self.accountant.end_gpus(with_host=True)
        elif ends_time:
            self.accountant.end_gpus(settled_ns - OPEN_GAP_NS, with_host=True)

    def _ended_steps(self, until_ns: int) -> list[Step]:
        """A file that was cut out has its steps as they were told, though it may cut them."""
        ended, self.accountant.steps.ended = self.accountant.steps.ended, []
        if not self._process.cut or self._process.cut.steps is None:
            return ended
        told = []
        while self._told_steps and self._told_steps[0].end_ns <= until_ns:
            told.append(self._told_steps.popleft())
        return told
