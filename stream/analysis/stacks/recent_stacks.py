"""What each thread of a process has been doing lately."""

import re
from collections import Counter, deque
from typing import NamedTuple

from ...model.frames import Frame, frames_of, line_of
from ...model.process import Process
from ...model.rows import NO_TIME, Rows
from ...model.stacks import THREAD_LANES, WORKER_LANES, ThreadStack, samples_in
from .lines import thread_name
from .stack_times import SURE_PERIODS

MAX_THREADS = 8
EARLY_NS = 20_000_000  # a stack's time can be this early, if py-spy waits for a core as it starts
_MAX_LANES, _SAMPLES_KEPT = 64, 256
_SURE = 2 * SURE_PERIODS
_STALE_NS = 2 * 10**9  # behind the newest: that thread has ended, or is no longer sampled
_EVENT_LOOP = re.compile(r"(^|/)(selectors\.py|asyncio/\w+\.py)$")


class _Seen(NamedTuple):
    stack: str
    since_ns: int
    seen_ns: int
    period_ns: int  # the mean time between samples


class RecentStacks:
    def __init__(self, process: Process) -> None:
        self.has_news = False
        self._process = process
        self._lanes: dict[int, deque[_Seen]] = {}  # the most recently seen comes last
        self._older: dict[int, list[_Seen]] = {}  # ever more coarsely, for what lasts minutes

    def see(self, rows: Rows) -> None:
        if not len(samples := samples_in(rows)):
            return
        self.has_news = True
        samples = samples.take(samples["start_ns"].argsort(kind="stable"))
        names = "tid", "name", "start_ns", "end_ns", "period_ns"
        columns = (samples[name].tolist() for name in names)
        for lane, stack, start_ns, end_ns, period_ns in zip(*columns, strict=True):
            own = self._lanes[lane] = self._lanes.pop(lane, deque(maxlen=_SAMPLES_KEPT))
            if own and own[-1].stack == stack and abs(start_ns - own[-1].seen_ns) < _STALE_NS:
                start_ns = own.pop().since_ns
            if len(own) == _SAMPLES_KEPT and lane < WORKER_LANES:
                self._keep_longer(lane, own[0])
            own.append(_Seen(stack, start_ns, end_ns, period_ns))
        for lane in list(self._lanes)[:-_MAX_LANES]:
            del self._lanes[lane]
            self._older.pop(lane, None)

    def _keep_longer(self, lane: int, seen: _Seen) -> None:
        older = self._older.setdefault(lane, [])
        older.append(seen)
        if len(older) > 2 * _SAMPLES_KEPT:
            pairs = zip(older[:_SAMPLES_KEPT:2], older[1:_SAMPLES_KEPT:2], strict=True)
            older[:_SAMPLES_KEPT] = (
                max(pair, key=lambda own: own.seen_ns - own.since_ns)._replace(
                    since_ns=pair[0].since_ns, seen_ns=pair[1].seen_ns
                )
                for pair in pairs
            )

    def _all_seen(self, tid: int) -> tuple[_Seen, ...]:
        lane = THREAD_LANES + tid
        return *self._older.get(lane, ()), *self._lanes.get(lane, ())

    def period_ns(self, tid: int, from_ns: int, to_ns: int) -> int:
        """The mean time between a thread's samples in this period."""
        weights = [
            (seen.period_ns, min(seen.seen_ns, to_ns) - max(seen.since_ns, from_ns))
            for seen in self._all_seen(tid)
            if seen.seen_ns > from_ns and seen.since_ns < to_ns
        ]
        return sum(period * ns for period, ns in weights) // max(sum(ns for _, ns in weights), 1)

    def long_times_ns(
        self, tid: int, from_ns: int, to_ns: int, only_begun: bool = False
    ) -> Counter[str]:
        """As `times_ns`, for a long period, and without what may have been seen only before it.

        With `only_begun`, that is any stack which began before it, since samples can have gaps.
        """
        times = Counter[str]()
        for seen in self._all_seen(tid):
            has_lasted = from_ns < seen.seen_ns - _SURE * seen.period_ns and not only_begun
            if from_ns - EARLY_NS <= seen.since_ns or has_lasted:
                times[seen.stack] += max(min(seen.seen_ns, to_ns) - max(seen.since_ns, from_ns), 0)
        return +times

    def latest(self, first_tid: int, since_ns: int = NO_TIME) -> list[ThreadStack]:
        """Of the threads that were seen since then. `first_tid` leads, or else the main thread."""
        last = {lane: own[-1] for lane, own in self._lanes.items()}
        # Not by the workers, whose samples can come seconds before the process's own.
        own = (seen.seen_ns for lane, seen in last.items() if lane < WORKER_LANES)
        if (newest_ns := max(own, default=None)) is None:
            return []
        since_ns = max(since_ns, newest_ns - _STALE_NS)
        leading = THREAD_LANES + first_tid, THREAD_LANES + self._process.pid
        lanes = sorted(
            (lane for lane, seen in last.items() if seen.seen_ns > since_ns),
            key=lambda lane: (lane != leading[0], lane != leading[1], lane < WORKER_LANES, lane),
        )
        named = (ThreadStack(thread_name(self._process, lane), *last[lane][:3]) for lane in lanes)
        return list(named)[:MAX_THREADS]

    def sampled_from_ns(self, tid: int, from_ns: int, to_ns: int) -> int:
        """Where this period's stacks begin, without one that may have been seen only before it."""
        for seen in self._lanes.get(THREAD_LANES + tid, ()):
            until_ns = min(seen.seen_ns, to_ns)
            if seen.since_ns < from_ns < until_ns < from_ns + SURE_PERIODS * seen.period_ns:
                return until_ns
        return from_ns

    def times_ns(self, tid: int, from_ns: int, to_ns: int) -> Counter[str]:
        """For how long a thread was in each stack."""
        times = Counter[str]()
        for seen in self._lanes.get(THREAD_LANES + tid, ()):
            times[seen.stack] += max(min(seen.seen_ns, to_ns) - max(seen.since_ns, from_ns), 0)
        return +times

    def busiest(self, tid: int, from_ns: int, to_ns: int) -> tuple[str, int]:
        """A stack of the line on which a thread spent longest, if any, and that line's time."""
        times = self.times_ns(tid, from_ns, to_ns)
        busy = [stack for stack in times if not is_in_event_loop(stack)]
        by_line = Counter[Frame]()
        for stack in busy:
            by_line[line_of(stack)] += times[stack]
        stack = max(busy, key=lambda stack: (by_line[line_of(stack)], times[stack]), default="")
        return stack, by_line[line_of(stack)] if stack else 0


def is_in_event_loop(stack: str) -> bool:
    return bool(_EVENT_LOOP.search(frames_of(stack)[-1].file))
