"""Asks the collector for stacks, which holds the GIL for a moment, so only while the job stalls."""

from collections.abc import Callable

from ....stream.model.stacks import StackNeeds
from .. import frames
from .formats import SeenStack, read_dump

_MILLISECOND = 10**6
_STALLED_NS = 1000 * _MILLISECOND  # with no op, where there are no steps to be overdue
_SHORTEST_WAIT_NS, _LONGEST_WAIT_NS = 80 * _MILLISECOND, 5000 * _MILLISECOND
_GIL_WAIT_NS = 300 * _MILLISECOND  # after which one thread is taken to be keeping it
_REACH_NS = 1500 * _MILLISECOND  # how far back the first stack of a stall is taken to hold


class InsideStacks:
    def __init__(self, send: Callable[[bytes], object]) -> None:
        self._send = send
        self._stalled_ns = self._asked_ns = self._taken_ns = self._forced_ns = 0  # since, or 0
        self._progress_ns = 0

    def until_ns(self, clock_ns: int) -> int:
        """No later stack will begin before this time."""
        if self._stalled_ns:
            return max(self._taken_ns, self._stalled_ns - _REACH_NS)
        return clock_ns - _REACH_NS

    def ask(self, needs: StackNeeds, wanted_ns: int, now_ns: int) -> None:
        """`wanted_ns` is a time for which a user waits."""
        is_stalled = needs.is_overdue or 0 < needs.progress_ns < needs.clock_ns - _STALLED_NS
        if is_stalled and not self._stalled_ns:
            self._stalled_ns, self._progress_ns = now_ns, needs.progress_ns
        elif not is_stalled and not self._asked_ns:
            self._stalled_ns = 0
        is_needed = max(wanted_ns, needs.until_ns * bool(needs.suspect_tid)) > self._taken_ns
        if self._asked_ns:
            has_waited = now_ns - max(self._asked_ns, self._forced_ns) > _GIL_WAIT_NS
            if has_waited and is_needed and needs.suspect_tid:
                self._forced_ns = now_ns
                self._send(frames.stack_orders_frame(frames.TAKE_WITHOUT_GIL))
            return
        wait_ns = min(max((now_ns - self._stalled_ns) // 8, _SHORTEST_WAIT_NS), _LONGEST_WAIT_NS)
        if is_needed or (is_stalled and now_ns - self._taken_ns >= wait_ns):
            self._asked_ns = now_ns
            self._send(frames.stack_orders_frame(frames.TAKE_STACKS))

    def read(self, raw: frames.RawStacks) -> list[SeenStack]:
        """Each stack stands for the time since the one before, or since the stall began."""
        start_ns = raw.time_ns - _MILLISECOND
        if self._stalled_ns:
            began_ns = max(self._progress_ns, self._stalled_ns - _REACH_NS)
            start_ns = min(max(self._taken_ns, began_ns), start_ns)
        self._taken_ns = raw.time_ns
        if raw.held_ns:
            self._asked_ns = 0
        dumped = read_dump(raw.text)
        return [SeenStack(thread, start_ns, raw.time_ns, stack) for thread, stack in dumped]
