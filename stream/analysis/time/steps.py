"""Gives each step its time, once the GPU has done the work that the step launched."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...columns.intervals import covered_before, intersect
from ...columns.table import Array
from ...link.steps import STEP_TID
from ...model.digest import STEPS, Cut, Step, Tables, merge_tables
from ...model.extent import CPU
from ...model.losses import LEFT_OUT, PAUSED, Loss, periods_of
from ...model.rows import FOREVER, NO_ROWS, NO_TIME, Rows
from ...model.tally import Tally, tally, tally_of
from ..budget.step_coverage import StepCoverage
from ..stacks.line_accounting import LineAccounting
from ..tables.classify import Role
from ..tables.trimming import DigestSum
from .account import Account, Window
from .split import PARTS
from .step_phases import StepPhases
from .step_queue import LULL, Queued, StepQueue
from .step_work import WholeStep

_MOST_NAMES = 256
# Takes a step and its metadata. Returns it with its load, and the usual time if it is long.
Judge = Callable[[Step, bytes], tuple[Step, int | None]]


class SlowStep(NamedTuple):
    step: Step  # with the split of its busiest GPU, since several add up to more than the step
    usual_ns: int
    idle: Tally  # of that GPU, by cause
    done_ns: int  # when the GPU had finished its work


class _OpenStep:
    """What earlier windows had of the step that is going on, which may be step 0 or never end."""

    def __init__(self) -> None:
        self.splits: dict[int, Array] = {}
        self.idle, self.step_tables = DigestSum(_MOST_NAMES), DigestSum(_MOST_NAMES)


class StepAccounting:
    def __init__(
        self,
        judge: Judge,
        coverage: StepCoverage,
        lines: LineAccounting,
        cut: Cut | None,
    ) -> None:
        self.ended: list[Step] = []  # these two are for the caller to take
        self.slow: list[SlowStep] = []
        self._whole: list[WholeStep] = []
        self._ended_ns: int | None = None
        self.done_ns = 0  # when the last one was finished
        self._judge, self._coverage, self._lines = judge, coverage, lines
        self.waiting, self.phases = StepQueue(cut), StepPhases()
        self._are_given = bool(cut and cut.steps is not None)
        self._open, self._devices, self._from_ns = _OpenStep(), [CPU], NO_TIME
        self._tables: list[Tables] = []
        for step in cut.steps or () if cut else ():
            self.waiting.add(step.number, step.start_ns, step.end_ns)

    def add(
        self, numbers: Array, steps: Rows, losses: Sequence[Loss], notes: Mapping[int, bytes]
    ) -> None:
        columns = numbers.tolist(), steps["start_ns"].tolist(), steps["end_ns"].tolist()
        for number, start_ns, end_ns in () if self._are_given else zip(*columns, strict=True):
            self.waiting.add(number, start_ns, end_ns, notes.get(end_ns, b""), losses)

    def begin_at(self, time_ns: int) -> None:
        """Until then, the GPU was busy with what no step has launched."""
        self._from_ns = self.done_ns = time_ns

    def take(self) -> Tables:
        tables, self._tables = merge_tables(self._tables), []
        return tables

    def take_whole(self) -> tuple[list[WholeStep], int | None]:
        """Since the last call, with the end of the latest step or lull if one is new."""
        taken, self._whole, self._ended_ns = (self._whole, self._ended_ns), [], None
        return taken

    def account(self, window: Window, found: Account) -> None:
        self._devices = list(window.devices) or self._devices
        done = self._done_times(window)
        edges = np.array(
            [min([self._from_ns, *done]), *done, FOREVER]
        )  # the last is of the open step
        steps = [self.waiting.queued.popleft() for _ in done]
        splits = {
            own.device: own.split.between(edges) for own in found.devices if own.device != CPU
        }
        for device, earlier in self._open.splits.items():
            splits.setdefault(device, np.zeros((len(done) + 1, len(PARTS)), np.int64))[0] += earlier
        self._end_steps(window, found, steps, edges.tolist(), splits)
        # Step 0 holds the job's start-up.
        if len(whole := np.flatnonzero([step.number > 0 for step in steps])):
            counted = Tally([STEPS], np.array([[len(whole), 0]]))
            self._tables += [
                {("step_causes", device): counted for device in self._devices},
                _idle_in(found, edges[whole], edges[whole + 1]),
                self._open.step_tables.tables if whole[0] == 0 else {},
            ]
        if done:
            self._open = _OpenStep()
        self._open.splits = {device: by_step[-1] for device, by_step in splits.items()}
        self._open.idle.add(_causes_in(found, int(edges[-2]), FOREVER))
        self._open.step_tables.add(_idle_in(found, edges[-2:-1], edges[-1:]))

    def _done_times(self, window: Window) -> list[int]:
        """For each step that is over by the window's end, when the GPU completed its work."""
        if not self.waiting.queued:
            return []
        ends = np.array([step.end_ns for step in self.waiting.queued])
        if len(work := window.work):
            order = work["launch_ns"].argsort(kind="stable")
            reach = np.append(NO_TIME, np.maximum.accumulate(work["end_ns"].take(order)))
            ends = np.maximum(ends, reach.take(work["launch_ns"].take(order).searchsorted(ends)))
        ends = np.maximum.accumulate(ends)
        done: list[int] = ends[ends <= window.end_ns].tolist()
        return done

    def _end_steps(
        self,
        window: Window,
        found: Account,
        steps: list[Queued],
        edges: list[int],
        splits: dict[int, Array],
    ) -> None:
        lost, has_gpu = periods_of(window.losses), self._devices != [CPU]
        pauses = periods_of([loss for loss in window.losses if loss.reason == PAUSED])
        gaps = periods_of([loss for loss in window.losses if loss.reason == LEFT_OUT])
        totals = sum(splits.values(), np.zeros((len(edges) - 1, len(PARTS)), np.int64)).tolist()
        ended, done = [], []
        for at, (number, start_ns, end_ns, is_whole, notes) in enumerate(steps):
            done_ns, host_ns = edges[at + 1], end_ns - start_ns
            pace_ns, self.done_ns = done_ns - max(self.done_ns, start_ns), done_ns
            self._ended_ns = end_ns
            if number == LULL:
                self._lines.end_step(None, done_ns)
                continue
            lost_ns = _time_in(lost, start_ns, done_ns)
            is_paced = has_gpu and 100 * abs(pace_ns - host_ns) > host_ns
            # Beside what was left out, a step's span is true, but the GPU's pace is not known.
            left_out_ns = _time_in(gaps, start_ns, done_ns)
            is_paced &= not left_out_ns
            is_split = has_gpu and is_whole and not lost_ns
            was_paused = _time_in(pauses, start_ns, end_ns) > 0
            step = Step(
                *(number, start_ns, end_ns),
                split=dict(zip(PARTS, totals[at], strict=True)) if is_split else {},
                is_slow=False,
                gpu_pace_ns=max(pace_ns, 0) if is_paced else 0,
                op_coverage=0.0 if was_paused else self._coverage.of(start_ns, end_ns),
            )
            step, usual_ns = self._judge(step, notes) if number else (step, None)
            is_several = 2 * (lost_ns - left_out_ns) > step.time_ns  # whose ends were lost
            if step.is_slow and is_several:
                self._lines.end_step(None, done_ns)
                continue
            ended.append(step)
            if number and not lost_ns:
                self._whole.append(WholeStep(step, done_ns - max(pace_ns, 0), done_ns))
            done.append(done_ns)
            self._lines.end_step(step._replace(is_slow=usual_ns is not None), done_ns)
            if usual_ns is not None:
                own = {device: by_step[at].tolist() for device, by_step in splits.items()}
                busiest = max(own, key=lambda device: own[device][PARTS.index("busy")], default=CPU)
                earlier = {} if at else self._open.idle.tables
                causes = merge_tables([earlier, _causes_in(found, edges[at], done_ns)])
                step = step._replace(split=dict(zip(PARTS, own.get(busiest, ()), strict=False)))
                idle = causes.get(("idle", busiest), tally_of({}))
                self.slow.append(SlowStep(step, usual_ns, idle, done_ns))
        for step, phases in zip(ended, self.phases.of(ended, done, window.main_tid), strict=True):
            is_known = phases and step.number and not _time_in(lost, step.start_ns, step.end_ns)
            self.ended.append(step._replace(phases=phases) if is_known else step)


def _causes_in(found: Account, from_ns: int, to_ns: int) -> Tables:
    return {("idle", own.device): own.explanation.between(from_ns, to_ns) for own in found.devices}


def _idle_in(found: Account, starts: Array, ends: Array) -> Tables:
    """The idle time in these ordered, disjoint steps, with which `diff` explains a change."""
    tables, annotated = {}, found.annotated
    for own in found.devices:
        tables["step_causes", own.device] = tally_of(own.explanation.by_cause(starts, ends))
        if len(annotated) and len(own.gaps):
            idle = intersect(starts, ends, own.gaps["start_ns"], own.gaps["end_ns"])[:2]
            firsts, lasts, at = intersect(*idle, annotated["start_ns"], annotated["end_ns"])
            if len(at):
                tables["step_annotations", own.device] = tally(
                    annotated["name"][at], lasts - firsts
                )
    return tables


def _time_in(periods: tuple[Array, Array], from_ns: int, to_ns: int) -> int:
    if not len(periods[0]):
        return 0
    return int(np.diff(covered_before(*periods, np.array([from_ns, to_ns])))[0])


def notes_in(parts: list[Rows]) -> dict[int, bytes]:
    """The metadata of the steps that we have derived, by their ends."""
    own = Rows.concat(part.pick(part["tid"] == STEP_TID, "end_ns", "metadata") for part in parts)
    return dict(own.tuples("end_ns", "metadata"))


def steps_among(spans: Rows, unfinished: Rows = NO_ROWS) -> tuple[Array, Rows]:
    """The number and the row of each step, in order. Kineto once wrote them as ops."""
    steps = spans.where(spans["role"] == Role.STEP.value) if len(spans) else spans
    if len(unfinished):
        cut = set(zip(unfinished["name"], unfinished["end_ns"].tolist(), strict=True))
        own = zip(steps["name"], steps["end_ns"].tolist(), strict=True)
        steps = steps.where(np.array([step not in cut for step in own], np.bool_))
    steps = steps.take(steps["end_ns"].argsort(kind="stable"))
    return np.array([int(name.partition("#")[2]) for name in steps["name"]], np.int64), steps
