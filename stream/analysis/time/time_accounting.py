"""Splits a process's time into busy and idle, once late kernels can no longer arrive.

Records come late, and counters must not fall. So idle time and exposed communication, which later
work could shrink, are counted only up to a time by which all work that was launched has arrived.
"""

import itertools
from collections import deque
from collections.abc import Callable

import numpy as np

from ...columns.coverage import Coverage
from ...columns.intervals import covered_before, groups
from ...columns.table import Array
from ...link.steps import STEP_TID
from ...model.digest import CPU, Digest, Step, merge_tables
from ...model.losses import Loss, merge_losses, periods_of
from ...model.process import Process
from ...model.rows import FOREVER, NO_ROWS, NO_TIME, Rows
from ...model.tally import Tally, merge, tally_of
from ..budget.estimates import Estimator
from ..stacks.line_accounting import LineAccounting
from ..tables.classify import Role
from .idle import Explanation
from .split import PARTS, Split
from .startup import Startup
from .step_idle import Idle, StepIdle, annotated_on
from .steps import SlowStep
from .symptoms import Symptoms

MAX_ROWS = 1 << 18
MAX_STEPS = 1 << 18  # more than one digest can bring
_MOST_LOSSES = 4096
# A gap is left open this long for the launch that ends it, which says whose fault it was.
OPEN_GAP_NS = 10**9
# A kernel that runs for the job's whole life holds one buffer back for ever.
LONGEST_WAIT_NS = 10 * 10**9
_SYNC_KEPT_NS = 100_000_000
_NO_CAUSES = tally_of({})
# The time between two steps that are this far apart, as a server's are, belongs to neither.
_APART_NS, _NO_STEP = 5_000_000, -1


class TimeAccounting:
    def __init__(
        self,
        process: Process,
        usual_if_slow: Callable[[Step], int | None],
        estimator: Estimator,
        lines: LineAccounting,
        startup: Startup,
    ) -> None:
        self._startup, self._done_ns = startup, NO_TIME  # when the last step was finished
        self.launches_on_idle = 0  # so far: work that was launched when its device had none
        self._pid, self._estimator, self._lines = process.pid, estimator, lines
        self._period, self._lead_in, self._stepped_until_ns = process.period, (0, 0), NO_TIME
        self._work = self._spans = NO_ROWS
        self._losses: list[Loss] = []
        self.gpu_has_stopped = False  # it may go on working, but we hear no more of it
        self._counted_ns: dict[int, int] = {}  # how far each device has been accounted for
        self._busy: dict[int, Coverage] = {}
        self._busy_since_ns: dict[int, int] = {}  # the end of each device's last gap
        self._last_work_ns = self._stepped_ns = NO_TIME
        self._last_tid = self._main_tid = 0
        self._usual_if_slow, self.slow_steps = usual_if_slow, list[SlowStep]()
        self._steps: deque[tuple[int, int, int]] = deque(maxlen=MAX_STEPS)
        # Of the step that is going on, by device.
        self._step_splits: dict[int, Array] = {}
        self._step_causes: dict[int, Tally] = {}
        self._step_idle = StepIdle()
        if process.origin.has_only_stacks:  # no span will say where its time begins
            self._counted_ns[CPU], self._main_tid = process.started_ns, process.pid

    def add(self, work: Rows, spans: Rows, losses: list[Loss]) -> None:
        self._losses += losses
        if len(self._losses) > _MOST_LOSSES:
            self._losses = [*merge_losses(self._losses)]
        if self._period and len(work):
            work = work.replace(
                **{end: work[end].clip(*self._period) for end in ("start_ns", "end_ns")}
            )
        self._work, self._spans = Rows.concat([self._work, work]), Rows.concat([self._spans, spans])
        if len(work):
            if not self._busy:
                known_ns = int(self._spans["start_ns"].min(initial=FOREVER))
                self._lead_in = self._counted_ns.get(CPU, known_ns), int(work["start_ns"].min())
            self._counted_ns.pop(CPU, None)
            self._last_work_ns = max(self._last_work_ns, int(work["end_ns"].max()))
            self._last_tid = int(work["launch_tid"][work["launch_ns"].argmax()])
            if self._main_tid != self._pid or not self._busy:
                self._main_tid = main_thread(self._pid, work["launch_tid"])
            for device, at in groups(work["device"]):
                self._busy.setdefault(device, Coverage())
                self._counted_ns.setdefault(device, self._first_ns(work["start_ns"].take(at)))
        elif len(spans) and not self._busy:
            self._counted_ns.setdefault(CPU, self._first_ns(spans["start_ns"]))
            if self._main_tid != self._pid:
                self._main_tid = main_thread(self._pid, spans["tid"])

    def _first_ns(self, starts: Array) -> int:
        return self._period[0] if self._period else int(starts.min())

    def add_steps(self, numbers: Array, steps: Rows) -> None:
        columns = numbers, steps["start_ns"], steps["end_ns"]
        for number, start_ns, end_ns in zip(*(one.tolist() for one in columns), strict=True):
            if NO_TIME < self._stepped_ns < start_ns - _APART_NS:
                self._steps.append((_NO_STEP, self._stepped_ns, start_ns))
            self._steps.append((number, start_ns, end_ns))
            self._stepped_ns = end_ns

    def start_over(self) -> None:
        """After a pause or a change of the clock, count no time until the next GPU work."""
        self._counted_ns, self._last_work_ns, self._done_ns = {}, NO_TIME, NO_TIME
        self._busy = {device: Coverage() for device in self._busy}
        self._work = self._spans = NO_ROWS
        self._losses.clear()
        self._steps.clear()
        self._step_splits, self._step_causes = {}, {}
        self._step_idle, self._busy_since_ns, self._stepped_until_ns = StepIdle(), {}, NO_TIME
        self._lines.start_over()

    def account(
        self, digest: Digest, settled_ns: int, open_spans: Rows, has_ended: bool, is_final: bool
    ) -> None:
        """`has_ended` says that no more GPU work will come, so that no idle time follows."""
        work = self._work
        until_ns = max(settled_ns, self._last_work_ns - LONGEST_WAIT_NS)
        if len(work) > MAX_ROWS:
            until_ns = max(until_ns, int(np.median(work["end_ns"])))
        if self._busy and (has_ended or self.gpu_has_stopped):
            until_ns = self._last_work_ns
        elif self._busy and until_ns - OPEN_GAP_NS < self._last_work_ns:
            until_ns = min(until_ns, self._last_work_ns)
        if leaves_gpu := bool(self._busy) and self.gpu_has_stopped:
            has_ended = False
        if self._period:
            until_ns = self._period[1] if is_final else min(until_ns, self._period[1])
        cuts = self._cuts(max(until_ns, settled_ns) if has_ended else until_ns)
        edges = np.array([NO_TIME, *cuts, max([until_ns, *cuts])])
        splits, explanations, idle = {}, {}, []
        spans = Rows.concat([self._spans, open_spans])
        annotated, found = annotated_on(spans, self._main_tid), [digest.tables]
        for device, from_ns in self._counted_ns.items():
            own, to_ns = work.where(work["device"] == device), max(until_ns, from_ns)
            split = Split(own, from_ns, to_ns, () if device == CPU else self._losses)
            gaps = split.gaps(self._main_tid if device == CPU else self._last_tid)
            self.launches_on_idle += int((gaps["launch_ns"] > gaps["start_ns"]).sum())
            explanation = self._estimator.explain(device, gaps, spans, self._main_tid, self._losses)
            since_ns = self._busy_since_ns.get(device, from_ns)
            symptoms = Symptoms(
                split, gaps, explanation, spans, annotated, self._main_tid, since_ns
            )
            self._busy_since_ns[device] = int(gaps["end_ns"].max(initial=since_ns))
            idle.append(Idle(device, gaps, explanation, annotated))
            explanations[device] = explanation
            self._lines.add_gaps(device, gaps, explanation, symptoms)
            self._startup.add_idle(device, explanation, from_ns)
            self._startup.add_symptoms(device, symptoms, from_ns)
            tables = {("idle", device): explanation.between(from_ns, to_ns)}
            tables["symptoms", device] = symptoms.between(from_ns, to_ns)
            if device != CPU:
                splits[device] = by_step = split.between(edges)
                totals = dict(zip(PARTS, by_step.sum(axis=0).tolist(), strict=True))
                totals["busy"] = self._newly_busy(device, split, own, from_ns)
                tables["split", device] = tally_of(totals)
                tables |= split.no_data(device)
            found.append(tables)
            self._counted_ns[device] = to_ns
        # The split leaves out the time before a GPU's first work and after its last. Steps do not.
        outside = [self._lead_in, (max(until_ns, self._stepped_until_ns), max(cuts, default=0))]
        if self._busy and not self._period:
            idle += [self._host_time(*one, spans, annotated) for one in outside if one[0] < one[1]]
        self._lead_in, self._stepped_until_ns = (0, 0), max(cuts, default=self._stepped_until_ns)
        numbers = [number for number, *_ in itertools.islice(self._steps, len(cuts))]
        digest.tables = merge_tables([*found, self._step_idle.account(idle, numbers, edges)])
        self._end_steps(digest, edges.tolist(), splits, explanations)
        known_ns = max(until_ns, settled_ns) if has_ended else until_ns
        self._lines.account(digest, known_ns, self._main_tid, has_ended)
        self._forget(until_ns)
        if leaves_gpu:  # the rest is accounted for as in a process that has none
            self._counted_ns = {CPU: max([until_ns, *self._counted_ns.values()])}
            self._busy, self._work, self._last_work_ns = {}, NO_ROWS, NO_TIME
            self.account(digest, settled_ns, open_spans, is_final, is_final)

    def _host_time(self, from_ns: int, to_ns: int, spans: Rows, annotated: Rows) -> Idle:
        gaps = Split(NO_ROWS, from_ns, to_ns).gaps(self._main_tid)
        return Idle(CPU, gaps, Explanation(gaps, spans, self._main_tid), annotated, False)

    def _newly_busy(self, device: int, split: Split, work: Rows, from_ns: int) -> int:
        """Work that comes later than its source promised still counts as busy time, once."""
        busy, late = self._busy[device], work["start_ns"] < from_ns
        starts = np.append(split.busy[0], work["start_ns"][late])
        ends = np.append(split.busy[1], np.minimum(work["end_ns"][late], from_ns))
        before_ns = busy.total_ns
        if len(starts):
            busy.add(starts, ends)
        return busy.total_ns - before_ns

    def _cuts(self, until_ns: int) -> list[int]:
        """For each finished step, the time at which the GPU completed its work."""
        if not self._steps:
            return []
        ends = np.array([end_ns for *_, end_ns in self._steps])
        if len(work := self._work):
            order = work["launch_ns"].argsort(kind="stable")
            reach = np.append(NO_TIME, np.maximum.accumulate(work["end_ns"].take(order)))
            ends = np.maximum(ends, reach.take(work["launch_ns"].take(order).searchsorted(ends)))
        ends = np.maximum.accumulate(ends)
        cuts: list[int] = ends[ends <= until_ns].tolist()
        return cuts

    def _end_steps(
        self,
        digest: Digest,
        edges: list[int],
        splits: dict[int, Array],
        explanations: dict[int, Explanation],
    ) -> None:
        def causes(device: int, at: int) -> Tally:
            earlier = _NO_CAUSES if at else self._step_causes.get(device, _NO_CAUSES)
            if device not in explanations:
                return earlier
            return merge([earlier, explanations[device].between(edges[at], edges[at + 1])])

        def describe_slow(step: Step, usual_ns: int, at: int) -> SlowStep:
            """By the busiest GPU, since the times of several add up to more than the step."""
            own = {
                device: dict(zip(PARTS, split[at].tolist(), strict=True))
                for device, split in splits.items()
            }
            device = max(own, key=lambda one: own[one]["busy"], default=CPU)
            return SlowStep(
                step._replace(split=own.get(device, {})),
                usual_ns,
                causes(device, at),
                edges[at + 1],
            )

        totals = np.zeros((len(edges) - 1, len(PARTS)), np.int64)
        for device, by_step in splits.items():
            by_step[0] += self._step_splits.get(device, 0)
            totals += by_step
        lost = periods_of(self._losses)
        for at, parts in enumerate(totals[:-1].tolist()):
            number, start_ns, end_ns = self._steps.popleft()
            pace_ns, self._done_ns = edges[at + 1] - max(self._done_ns, start_ns), edges[at + 1]
            if number == _NO_STEP:
                self._lines.end_step(None, edges[at + 1], False)
                continue
            is_paced = self._busy and 100 * abs(pace_ns - (end_ns - start_ns)) > end_ns - start_ns
            lost_ns = _time_in(lost, start_ns, edges[at + 1])
            split = dict(zip(PARTS, parts, strict=True)) if self._busy and not lost_ns else {}
            step = Step(number, start_ns, end_ns, split, False, max(pace_ns, 0) if is_paced else 0)
            step = step._replace(op_coverage=self._estimator.step_coverage.of(start_ns, end_ns))
            # Step 0 holds the job's start-up.
            usual_ns = self._usual_if_slow(step) if number else None
            if usual_ns is not None and 2 * lost_ns > step.time_ns:  # several, whose ends were lost
                self._lines.end_step(None, edges[at + 1], False)
                continue
            digest.steps.append(step := step._replace(is_slow=usual_ns is not None))
            if usual_ns is not None:
                self.slow_steps.append(describe_slow(step, usual_ns, at))
            self._lines.end_step(step, edges[at + 1], step.is_slow)
        self._step_splits = {device: by_step[-1] for device, by_step in splits.items()}
        going_on = {device: causes(device, len(totals) - 1) for device in explanations}
        self._step_causes = {
            device: own.heaviest(64) if len(own.names) > 256 else own
            for device, own in going_on.items()
        }

    def _forget(self, until_ns: int) -> None:
        self._estimator.forget(until_ns)
        self._work = self._work.where(self._work["end_ns"] > until_ns)
        if len(spans := self._spans):
            # A sync can have ended before the gap that it causes.
            lingering_ns = _SYNC_KEPT_NS * (spans["role"] == Role.SYNC.value) * bool(self._busy)
            spans = spans.where(spans["end_ns"] + lingering_ns > until_ns)
        if len(spans) > MAX_ROWS:
            # The short ones go. Their time falls to what was around them.
            durations = spans["end_ns"] - spans["start_ns"]
            spans = spans.take(np.sort(durations.argpartition(-MAX_ROWS // 2)[-MAX_ROWS // 2 :]))
        self._spans = spans
        step_began_ns = until_ns if self._done_ns == NO_TIME else min(self._done_ns, until_ns)
        self._losses = [loss for loss in self._losses if loss.end_ns > step_began_ns]


def _time_in(periods: tuple[Array, Array], from_ns: int, to_ns: int) -> int:
    if not len(periods[0]):
        return 0
    return int(np.diff(covered_before(*periods, np.array([from_ns, to_ns])))[0])


def main_thread(pid: int, tids: Array) -> int:
    """The process's first thread if it is among these, or else the one that is there most."""
    tids = tids[tids != STEP_TID]
    if not len(tids) or (tids == pid).any():
        return pid
    distinct, counts = np.unique(tids, return_counts=True)
    return int(distinct[counts.argmax()])


def steps_among(spans: Rows, unfinished: Rows = NO_ROWS) -> tuple[Array, Rows]:
    """The number and the row of each step, in order. Kineto once wrote them as ops."""
    steps = spans.where(spans["role"] == Role.STEP.value) if len(spans) else spans
    if len(unfinished):
        cut = set(zip(unfinished["name"], unfinished["end_ns"].tolist(), strict=True))
        own = zip(steps["name"], steps["end_ns"].tolist(), strict=True)
        steps = steps.where(np.array([one not in cut for one in own], np.bool_))
    steps = steps.take(steps["end_ns"].argsort(kind="stable"))
    return np.array([int(name.partition("#")[2]) for name in steps["name"]], np.int64), steps
