"""Takes a process's activities, and decides when a window of its time has settled.

Records come late, and counters must not fall. So time is accounted for only up to a moment by
which all that can change its account has arrived.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ...columns.coverage import Coverage
from ...columns.intervals import groups
from ...columns.table import Array
from ...model.digest import Cut, Tables, merge_tables
from ...model.extent import CPU, Extent, Neighbour
from ...model.losses import PAUSED, Loss, compact_losses, hides_activities
from ...model.process import Process
from ...model.rows import FOREVER, NO_ROWS, NO_TIME, Rows, overlapping
from ...model.sampling import is_stretch
from ...model.tally import tally_of
from ..budget.estimates import Estimator
from ..model.memory import MemoryPeaks
from ..model.shapes import Shapes
from ..ranks.replay.outlines import Outliner
from ..stacks.line_accounting import LineAccounting
from ..tables.classify import Role
from ..tables.few_names import FewNames
from ..tables.readings import throttling_in
from ..tables.sums import Sums, sum_activities, with_roles
from .account import Account, Window, account
from .main_thread import MainThread
from .periods import Periods
from .split import OPEN_GAP_NS, PARTS, last_begun, last_busy
from .startup import Startup
from .step_replay import replayed
from .step_work import HeldWork
from .steps import Judge, StepAccounting, notes_in, steps_among

MAX_ROWS = 1 << 18
# A kernel that runs for the job's whole life holds one buffer back for ever.
LONGEST_WAIT_NS = 10 * 10**9
_SYNC_KEPT_NS = 100_000_000
_MOST_LOSSES = 4096


class Accountant:
    """For a live stream, or with a `cut`, for that part of one."""

    def __init__(
        self,
        process: Process,
        cut: Cut | None = None,
        judge: Judge = lambda step, _: (step, None),
        has_startup: bool = False,
    ) -> None:
        known = cut.extent if cut and cut.extent else Extent()
        self._cut, self._periods = cut, Periods(process, cut)
        self._main_thread = MainThread(process.pid, known.main_tid)
        self._startup = Startup.within(cut) if cut else Startup(process.started_ns, has_startup)
        self.done_ns = cut.period[0] if cut else NO_TIME
        self.estimator = Estimator()
        self.lines = LineAccounting(process, self._startup, self.done_ns)
        self.steps = StepAccounting(judge, self.estimator.step_coverage, self.lines, cut)
        self._shapes, self._peaks, self._few_names = Shapes(), MemoryPeaks(), FewNames()
        self._earlier = known.earlier_work or process.earlier_work
        if self._earlier:
            self.steps.begin_at(self._earlier.until_ns)
        self._held, self.outliner = HeldWork(), Outliner(process)
        self.launches_on_idle = 0  # so far: work that was launched when its device had none
        self._spans = self._open_spans = NO_ROWS
        self._work = _as_work(cut.neighbours) if cut and cut.neighbours else NO_ROWS
        self._losses: list[Loss] = []
        self._busy = defaultdict[int, Coverage](Coverage)
        self._last_work_ns = NO_TIME
        self._tables: list[Tables] = []

    def add(
        self,
        parts: list[Rows],
        losses: Iterable[Loss] = (),
        open_spans: Rows = NO_ROWS,
        stacks_until_ns: int = FOREVER,
    ) -> Sums:
        """Takes each activity once, the spans that are open now, and how far stacks have come."""
        self._losses += filter(hides_activities, losses)
        if len(self._losses) > _MOST_LOSSES:
            self._losses = [*compact_losses(self._losses, _MOST_LOSSES // 2)]
        parts = self._few_names.apply([part for part in parts if len(part)])
        if self._cut and self._cut.extent:
            parts = [_touching(part, *self._cut.period) for part in parts]
        sums, self._open_spans = sum_activities(parts, self._earlier), with_roles(open_spans)[0]
        self._tables += [
            sums.tables,
            throttling_in(parts),
            self._peaks.add(parts, sums.spans, self._open_spans),
            self._shapes.add(parts, sums, open_spans),
        ]
        self.estimator.add(parts)
        self.lines.add(parts, open_spans, stacks_until_ns)
        self.steps.add(*steps_among(sums.spans, sums.unfinished), self._losses, notes_in(parts))
        self.steps.phases.add(parts, sums.spans, sums.work, open_spans)
        self._main_thread.see(parts, sums.work, sums.spans)
        self._add_work(sums.work, sums.spans)
        self._held.add_spans(sums.spans)
        self.outliner.add(sums.communication, sums.gloo, parts)
        self._periods.see_stacks(parts)
        return sums

    def _add_work(self, work: Rows, spans: Rows) -> None:
        self._work, self._spans = Rows.concat([self._work, work]), Rows.concat([self._spans, spans])
        self._last_work_ns = int(work["end_ns"].max(initial=self._last_work_ns))
        self._startup.see(spans, self._open_spans)
        self.done_ns = self._periods.see(work, spans, self._open_spans, self.done_ns)
        if not self._cut:
            self._count_late(work.where(work["start_ns"] < self.done_ns))

    def _count_late(self, work: Rows) -> None:
        """Work that comes later than its source promised still counts as busy time, once."""
        for device, at in groups(work["device"]):
            busy, before_ns = self._busy[device], self._busy[device].total_ns
            busy.add(work["start_ns"].take(at), np.minimum(work["end_ns"].take(at), self.done_ns))
            split = dict.fromkeys(PARTS, 0) | {"busy": busy.total_ns - before_ns}
            self._tables.append({("split", device): tally_of(split)})

    def end_gpus(self, idle_until_ns: int = NO_TIME, with_host: bool = False) -> None:
        """No more of their work will come. Without `with_host`, the host's time counts instead."""
        if self._periods.open_gpus and not self._cut:
            self._periods.close(max(self._last_work_ns, idle_until_ns, self.done_ns), with_host)

    def settled_until(self, settled_ns: int, undecided_ns: int = FOREVER) -> int:
        """How far time can be accounted for, if all work launched by `settled_ns` has come.

        From `undecided_ns` on, a step may yet turn out to have ended.
        """
        work = self._work
        settled_ns = max(settled_ns, self._last_work_ns - LONGEST_WAIT_NS)
        if len(work) > MAX_ROWS:
            settled_ns = max(settled_ns, int(np.median(work["end_ns"])))
        until_ns, has_begun = settled_ns, work["start_ns"] <= settled_ns
        gpus = self._cut.extent.gpus if self._cut and self._cut.extent else self._periods.open_gpus
        for device in gpus:
            # The end of a gap waits for the launch that ends it, which says whose fault it was.
            ends = work["end_ns"][has_begun & (work["device"] == device)]
            until_ns = min(until_ns, int(ends.max(initial=settled_ns - OPEN_GAP_NS)))
        earliest_ns = until_ns if len(work) > MAX_ROWS else until_ns - LONGEST_WAIT_NS
        if undecided_ns >= earliest_ns:
            until_ns = min(until_ns, undecided_ns)
        return min(
            until_ns, self.steps.waiting.hold_back(self._open_spans, self._losses, earliest_ns)
        )

    def settle(self, until_ns: int, is_final: bool) -> tuple[Tables, Extent]:
        """Accounts for the time up to then. Returns the tables that are new."""
        if self._cut and self._cut.whole_steps_only:
            until_ns = self._cut.period[1] if is_final else min(until_ns, self._cut.period[1])
        if is_final:
            self.steps.phases.finish()
        periods = self._periods.until(until_ns := max(until_ns, self.done_ns))
        first_ns = min((period.start_ns for period in periods), default=until_ns)
        pauses = [(loss.start_ns, loss.end_ns) for loss in self._losses if loss.reason == PAUSED]
        edges = [self._startup.until_ns, *(edge for pause in pauses for edge in pause)]
        spans, main_tid = Rows.concat([self._spans, self._open_spans]), self._main_thread.tid
        from_ns = first_ns if self.done_ns == NO_TIME else self.done_ns
        for start_ns, end_ns, devices in self._periods.windows(from_ns, until_ns, edges):
            if not any(since_ns <= start_ns < to_ns for since_ns, to_ns in pauses):
                rows = self._work, spans, self.estimator.stretches
                self._account(Window(start_ns, end_ns, devices, main_tid, *rows, self._losses))
        if periods or self.done_ns != NO_TIME:
            self._forget(until_ns)
        self.outliner.end_steps(ended := self._held.take(*self.steps.take_whole()))
        self._tables += [
            replayed(ended, main_tid),
            self.lines.settle(until_ns, main_tid, is_final),
            self.steps.take(),
            self.estimator.take(is_final),
            self._startup.take(),
        ]
        tables, self._tables = merge_tables(self._tables), []
        return tables, Extent(periods, main_tid, self._startup.until_ns, self._earlier)

    def _account(self, window: Window) -> None:
        # The split leaves out the time after a GPU's last work, but steps do not.
        found = account(window if window.devices else window._replace(devices=[CPU]))
        self.steps.account(window, found)
        if window.devices:
            self._add_account(window, found)

    def _add_account(self, window: Window, found: Account) -> None:
        self._tables.append(found.tables)
        self._startup.add(found.tables, window.end_ns)
        for own in found.devices:
            self.estimator.add_idle(window, own)
            self.lines.add_gaps(own)
            if len(own.split.busy[0]):
                self._busy[own.device].add(*own.split.busy)
            launches = own.gaps["launch_ns"]
            is_on_idle = (launches > own.gaps["start_ns"]) & (launches <= own.gaps["end_ns"])
            self.launches_on_idle += int(is_on_idle.sum())

    def _forget(self, until_ns: int) -> None:
        is_over = self._work["end_ns"] <= until_ns
        self._held.add_work(self._work.where(is_over & (self._work["end_ns"] > self.done_ns)))
        self.done_ns = self.steps.waiting.accounted_ns = until_ns
        self._periods.forget(until_ns)
        self.estimator.forget(until_ns)
        busy = last_busy(self._work, until_ns)
        self._work = Rows.concat(
            [busy, last_begun(self._work.where(is_over)), self._work.where(~is_over)]
        )
        if len(spans := self._spans):
            spans = spans.where(
                (spans["end_ns"] > until_ns) | _may_cause_gap(spans, busy["end_ns"])
            )
        if len(spans) > MAX_ROWS:
            # The short ones go. Their time falls to what was around them.
            durations = spans["end_ns"] - spans["start_ns"]
            spans = spans.take(np.sort(durations.argpartition(-MAX_ROWS // 2)[-MAX_ROWS // 2 :]))
        self._spans = spans
        since_ns = min(self.steps.done_ns or until_ns, until_ns)
        self._losses = [loss for loss in self._losses if loss.end_ns > since_ns]


def _may_cause_gap(spans: Rows, idle_since: Array) -> Array:
    """The syncs near the start of a gap, and the ops around them, are judged at its end."""
    is_sync, is_near = spans["role"] == Role.SYNC.value, np.zeros(len(spans), np.bool_)
    starts = spans["start_ns"] - OPEN_GAP_NS * is_sync
    ends = spans["end_ns"] + _SYNC_KEPT_NS * is_sync
    for since_ns in idle_since.tolist():
        is_near |= (starts < since_ns) & (since_ns <= ends)
    return is_near


def _as_work(neighbours: tuple[Neighbour, ...]) -> Rows:
    work = Rows.of(**dict(zip(Neighbour._fields, zip(*neighbours, strict=True), strict=True)))
    return work.replace(part=np.zeros(len(work), np.uint8))


def _touching(rows: Rows, from_ns: int, to_ns: int) -> Rows:
    """The stretches are cut, since they say how much of the period was observed."""
    rows = overlapping(rows, from_ns, to_ns)
    if not (are_stretches := is_stretch(rows)).any():
        return rows
    starts, ends = (
        np.where(are_stretches, rows[edge].clip(from_ns, to_ns), rows[edge])
        for edge in ("start_ns", "end_ns")
    )
    return rows.replace(start_ns=starts, end_ns=ends)
