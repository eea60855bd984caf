"""Tells steps that have stopped for good from evaluation, a checkpoint and a lull in traffic."""

import re
from collections import Counter, deque

from ...link.boundaries import BACKWARD, OPTIMIZER_STEP, STEP_MARK
from ...link.steps import STEP_TID, steps_in
from ...model.frames import frames_of, line_of
from ...model.kinds import Kind
from ...model.rows import Rows
from ...model.stacks import ThreadState
from ..stacks.recent_stacks import is_in_event_loop
from .slow.step_times import NEIGHBOURS, usual_and_bar

FEWEST_STEPS = 10
PATIENT_FACTOR = 10  # times the limit, for code that is named as taking long
_LEAST_EXCESS_NS = 100_000_000
_STILL_SHARE = 0.9  # of the time in one stack, or spent waiting
_STATES_KEPT = 256
_POLLING_SHARE = 0.05
_TAKES_LONG = re.compile(
    r"(?<![a-z])(save|checkpoint|ckpt|snapshot|eval(?!uate_function)|valid(?!ate_)|predict)",
    re.IGNORECASE,
)
_AWAITS_WORK = re.compile(
    r"(^|/)(selectors|socket|threading|queue|asyncio/\w+|concurrent/futures/\w+"
    r"|multiprocessing/\w+)\.py$"
)


class StepPace:
    """Follows the steps as they come, which is sooner than the digests have them."""

    def __init__(self) -> None:
        self.tid = self.end_ns = self.number = 0  # of the last step
        self._durations: deque[int] = deque(maxlen=NEIGHBOURS)
        self._overdue_ns = 0

    def see(self, rows: Rows) -> None:
        numbers, steps = steps_in(rows)
        if not len(steps):
            return
        self._durations += (steps["end_ns"] - steps["start_ns"])[numbers > 0].tolist()
        before_ns = steps["end_ns"][-2] if len(steps) > 1 else self.end_ns
        # A server's steps are the calls alone, and may stop for as long as there is no traffic.
        are_apart = steps["start_ns"][-1] > before_ns and _are_calls(rows)
        self.end_ns, self.number = int(steps["end_ns"][-1]), int(numbers[-1])
        ending = rows.pick(
            (rows["end_ns"] == self.end_ns) & (rows["tid"] != STEP_TID), "tid", "name"
        )
        for tid, name in ending.tuples("tid", "name"):
            if name.startswith((OPTIMIZER_STEP, "ProfilerStep#", STEP_MARK, BACKWARD)):
                self.tid = tid
        if are_apart:
            self._overdue_ns = 0
        elif len(self._durations) > 2:
            _, self._overdue_ns = usual_and_bar(self._durations, 2, _LEAST_EXCESS_NS)

    def start_over(self) -> None:
        self._overdue_ns = 0

    def is_overdue(self, clock_ns: int) -> bool:
        return 0 < self._overdue_ns < clock_ns - self.end_ns

    def limit_ns(self, hang_ns: int) -> int | None:
        """For how long nothing may happen. None unless there have been enough steps to tell."""
        if len(self._durations) < FEWEST_STEPS or not self._overdue_ns:
            return None
        return max(hang_ns, 2 * self._overdue_ns)


def _are_calls(rows: Rows) -> bool:
    marks = rows.pick(rows["kind"] == Kind.INSTANT.value, "metadata")
    return any(b'"call_ns"' in metadata for metadata in marks["metadata"][-8:].tolist())


class RecentStates:
    """What the system has said of the stalled thread.

    One reading proves nothing: a thread that waits all day is running whenever it wakes.
    """

    def __init__(self) -> None:
        self._runs: deque[tuple[ThreadState, int, int]] = deque(maxlen=_STATES_KEPT)

    def see(self, state: ThreadState, start_ns: int, end_ns: int) -> None:
        if state == ThreadState.UNKNOWN:
            return
        if self._runs and self._runs[-1][0] == state and self._runs[-1][2] == start_ns:
            start_ns = self._runs.pop()[1]
        self._runs.append((state, start_ns, end_ns))

    def times_ns(self, from_ns: int) -> Counter[ThreadState]:
        times = Counter[ThreadState]()
        for state, start_ns, end_ns in self._runs:
            times[state] += max(end_ns - max(start_ns, from_ns), 0)
        return +times


def is_moving(times_ns: Counter[str]) -> bool:
    """Whether a thread with this time in each stack is at work, in Python that has no ops."""
    return max(times_ns.values(), default=0) < _STILL_SHARE * times_ns.total()


def patience(
    now: Counter[str],
    before: Counter[str],
    spans: list[str],
    states: Counter[ThreadState],
    trains: bool,
) -> int | None:
    """After how many limits a stop is a hang, or None if it is none.

    `now` and `before` have the stepping thread's time in each stack, since the stop and until it.
    `states` has its time in each state since the stop.
    """
    if not now:
        stuck_ns = states[ThreadState.BLOCKED] + trains * states[ThreadState.AWAITS_INPUT]
        return _patience_for(spans) if stuck_ns > _STILL_SHARE * states.total() else None
    if is_moving(now):
        return None
    ((stack, _),) = now.most_common(1)
    frames, line = frames_of(stack), line_of(stack)
    if is_in_event_loop(stack) and not line.is_users:  # a notebook after its cell
        return None
    if not trains:  # it may be a server, which waits for work as it did between its steps
        state = max(states, key=states.__getitem__, default=ThreadState.UNKNOWN)
        usual_ns = sum(ns for known, ns in before.items() if line_of(known) == line)
        is_polling = usual_ns > _POLLING_SHARE * before.total() and state != ThreadState.RUNNING
        if state == ThreadState.AWAITS_INPUT or is_polling or _AWAITS_WORK.search(frames[-1].file):
            return None
    # A function that held the steps too, as `train_and_save` does, says nothing of this stop.
    usual = {frame.function for known in before if known != stack for frame in frames_of(known)}
    unusual = [frame.function for frame in frames if frame.function not in usual]
    return _patience_for(spans + unusual)


def _patience_for(names: list[str]) -> int:
    return PATIENT_FACTOR if any(map(_TAKES_LONG.search, names)) else 1
