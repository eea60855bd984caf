"""Turns one process's batches into digests."""

from dataclasses import replace

from ..link.steps import Steps
from ..model.batch import Batch, Shipment
from ..model.digest import Digest, merge_digests, merge_tables
from ..model.losses import GPU_STOPPED, Loss, hides_activities
from ..model.process import Process
from ..model.rows import FOREVER, NO_ROWS, NO_TIME, Rows
from .budget.cost import CostMeter
from .budget.estimates import Estimator
from .incidents.detectors import News, ProcessDetectors
from .model.memory import MemoryPeaks
from .model.shapes import Shapes
from .ranks.collective_numbers import CollectiveNumbers
from .stacks.line_accounting import LineAccounting
from .tables.few_names import with_few_names
from .tables.readings import readings_in, throttling_in
from .tables.sums import sum_activities, with_roles
from .time.startup import Startup
from .time.time_accounting import TimeAccounting, steps_among

# Live batches are small, and most of the cost is per digest and not per activity.
DIGEST_NS = 500_000_000
DIGEST_ROWS = 1 << 16
_IDLE_AFTER_NS, _IDLE_DELAY_NS = 6 * 10**9, 10**9  # an idle process has fewer
_CLOCK_STEP_BACK_NS, _CLOCK_STEP_AHEAD_NS = 10**9, 30 * 10**9


class Analyser:
    def __init__(self, process: Process, hang_seconds: float, slow_step_factor: float) -> None:
        self._process = process
        self.meter, self.collects_ops, self.collects_gpu_work = CostMeter(), True, True
        self._estimator = Estimator()
        self.step_coverage = self._estimator.step_coverage
        self._startup = Startup(process.started_ns, process.origin.has_startup)
        self._lines = LineAccounting(process, self._startup)
        self.detectors = ProcessDetectors(process, hang_seconds, slow_step_factor)
        usual_if_slow = self.detectors.step_times.usual_if_slow
        self._time = TimeAccounting(
            process, usual_if_slow, self._estimator, self._lines, self._startup
        )
        self._open_calls = NO_ROWS
        self._collectives = CollectiveNumbers(process)
        self._shapes, self._peaks = Shapes(), MemoryPeaks()
        self._steps = Steps(process) if process.origin.lacks_steps else None
        self._parts: list[Rows] = []
        self._rows = 0
        self._losses: list[Loss] = []
        self._gpu_stops = False
        self._open = NO_ROWS
        self._latest: Shipment | None = None
        self._settled_ns = self._digested_ns = self._due_ns = self._active_ns = NO_TIME
        self._clock_lead_ns = NO_TIME  # the most that its clock has been ahead of the steady one
        self._silent_ns = 0

    def feed(self, batch: Batch, shipment: Shipment, is_paused: bool = False) -> Digest | None:
        """`is_paused` says that collection is paused, so that silence means nothing."""
        before, self._latest, self._silent_ns = self._latest or shipment, shipment, 0
        if self._digested_ns == NO_TIME:
            self._digested_ns = int(batch["start_ns"].min(initial=batch.clock_ns))
        is_complete = shipment.watermark_ns is not None
        elapsed_ns = min(batch.clock_ns - before.clock_ns, shipment.steady_ns - before.steady_ns)
        if batch.losses:
            self._gpu_stops |= any(loss.reason == GPU_STOPPED for loss in batch.losses)
            batch = replace(batch, losses=tuple(filter(hides_activities, batch.losses)))
        self.detectors.see(batch, shipment, max(elapsed_ns, 0))
        self.meter.add_timing(*shipment.timed_ops)
        self.meter.add_stack_cost(shipment.stacks.cost_ns)
        self.meter.add_span_cost(shipment.spans_ns)
        self._losses += batch.losses
        if batch.losses or shipment.after_blindness:
            self._collectives.note_drop()
        rows, earlier = batch.rows, []
        if self._clock_has_stepped(before, shipment):
            is_old = abs(rows["start_ns"] - before.clock_ns) < abs(
                rows["start_ns"] - batch.clock_ns
            )
            self._parts.append(rows.where(is_old))
            self.detectors.start_over()
            rows, earlier = rows.where(~is_old), [self._digest(before, starts_over=True)]
            self._digested_ns = self._settled_ns = batch.clock_ns
        if len(rows):
            self._parts.append(rows)
            self._rows += len(rows)
        if is_complete:
            self._open, self._open_calls = batch.open_spans, shipment.open_calls
            self._settled_ns = (
                batch.clock_ns if shipment.settled_ns is None else shipment.settled_ns
            )
        if is_paused:
            self.detectors.start_over()
        if len(batch) or len(batch.open_spans) or batch.losses:
            self._active_ns = shipment.steady_ns
        is_idle = shipment.steady_ns > self._active_ns + _IDLE_AFTER_NS
        due_ns = self._due_ns + _IDLE_DELAY_NS * is_idle
        is_due = shipment.steady_ns >= due_ns or self._rows >= DIGEST_ROWS
        # Partway through a backlog, the spans that enclose these have not come.
        if batch.final or (is_due and is_complete) or self._rows >= 2 * DIGEST_ROWS:
            digest = self._digest(shipment, batch.final, starts_over=is_paused)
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

    def _clock_has_stepped(self, before: Shipment, now: Shipment) -> bool:
        if not self._process.origin.has_heartbeat:
            return False
        lead_ns, most_ns = now.clock_ns - now.steady_ns, self._clock_lead_ns
        # A backlog only ever makes the clock seem behind.
        is_ahead = most_ns != NO_TIME and lead_ns > most_ns + _CLOCK_STEP_AHEAD_NS
        is_back = now.clock_ns < before.clock_ns - _CLOCK_STEP_BACK_NS
        self._clock_lead_ns = lead_ns if is_back else max(lead_ns, most_ns)
        return is_ahead or is_back

    def _digest(self, shipment: Shipment, final: bool = False, starts_over: bool = False) -> Digest:
        parts = with_few_names([part for part in self._parts if len(part)])
        end_ns = max(shipment.clock_ns, self._settled_ns)
        if final:
            end_ns = max([end_ns, *(int(part["end_ns"].max()) for part in parts)])
        found = sum_activities(parts)
        digest = Digest(min(self._digested_ns, end_ns), end_ns, found.tables, readings_in(parts))
        open_spans = with_roles(self._open)[0]
        settled_ns = end_ns if final else self._settled_ns

        digest.tables |= throttling_in(parts) | self._peaks.add(parts, found.spans, open_spans)
        if by_shape := self._shapes.add(parts, found, self._open):
            digest.tables = merge_tables([digest.tables, by_shape])
        self._estimator.add(parts)
        self._lines.add(parts, shipment.stacks, self._open_calls)
        self._time.add(found.work, found.spans, self._losses)
        self._time.add_steps(*steps_among(found.spans, found.unfinished))
        for part in [*parts, NO_ROWS] if self._steps else ():
            assert self._steps is not None
            inferred = self._steps.feed(part, False, final=final and part is NO_ROWS)[1]
            self._time.add_steps(*steps_among(with_roles(inferred)[0]))
        self._startup.see(found.spans, open_spans, end_ns)
        if self._process.origin.has_heartbeat:
            self._time.gpu_has_stopped = self._gpu_stops or not self.collects_gpu_work
        else:  # a file tells its losses at its start
            self._time.gpu_has_stopped = self._gpu_stops and not shipment.has_more_work
        has_ended = final or starts_over or not (shipment.has_more_work or self._gpu_stops)
        self._time.account(digest, settled_ns, open_spans, has_ended, final)
        digest.tables |= self._estimator.take(final) | self._startup.take()
        if self._process.origin.has_heartbeat:
            self.meter.measure(digest, parts, self._time.launches_on_idle, self.collects_ops)
        if starts_over:
            self._time.start_over()
        if (self._process.world_size or 0) > 1:
            self._collectives.add(found.communication, found.spans, parts)
            self._collectives.number(digest, FOREVER if final else settled_ns, open_spans)
        self.detectors.check(
            News(
                *(digest, parts, found, self._open, self._time.slow_steps, self._lines.step_lines),
                stacks_until_ns=min(settled_ns, shipment.stacks.until_ns),
                silent_ns=self._silent_ns * self._process.origin.has_heartbeat,
                is_final=final,
            )
        )
        self._time.slow_steps, self._lines.step_lines = [], {}
        self._parts, self._rows, self._losses = [], 0, []
        self._digested_ns, self._due_ns = end_ns, shipment.steady_ns + DIGEST_NS
        return digest
