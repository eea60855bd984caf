"""Notes where a span's asyncio task is waiting, which no sample of its thread would show."""

from __future__ import annotations

import contextlib
import itertools
import threading
from typing import Any, Callable, Tuple

from . import billing

PERIOD_SECONDS = 0.1
_MOST_TASKS = 32  # the oldest
_MOST_FRAMES = 64
Tell = Callable[[Tuple[str, ...]], None]


def awaited_frames(task: Any) -> tuple[str, ...]:
    """Outermost first, and spelled as sampled stacks are."""
    frames: list[str] = []
    waiter = task.get_coro()
    while len(frames) < _MOST_FRAMES:
        sort = next((key for key in ("cr", "gi", "ag") if hasattr(waiter, f"{key}_frame")), None)
        if sort is None or (frame := getattr(waiter, f"{sort}_frame")) is None:
            break
        frames.append(f"{frame.f_code.co_filename}({frame.f_lineno}): {frame.f_code.co_name}")
        waiter = getattr(waiter, "gi_yieldfrom" if sort == "gi" else f"{sort}_await")
    return tuple(frames)


class _Wait:
    __slots__ = ("counts", "last", "task", "tell", "told")

    def __init__(self, task: Any, tell: Tell) -> None:
        self.task, self.tell = task, tell
        self.counts: dict[tuple[str, ...], int] = {}
        self.last: tuple[str, ...] = ()
        self.told: tuple[str, ...] = ()

    def look(self) -> None:
        before, self.last = self.last, awaited_frames(self.task)
        if before and before == self.last and (before in self.counts or len(self.counts) < 64):
            self.counts[before] = self.counts.get(before, 0) + 1
            if self.counts[before] > self.counts.get(self.told, 0):
                self.told = before
                self.tell(before)


class Waits(threading.local):
    """The open spans of this thread's event loop. One timer runs for as long as there are any."""

    def __init__(self) -> None:
        self._open: dict[int, _Wait] = {}
        self._timed_on: Any = None

    def begin(self, key: int, loop: Any, task: Any, tell: Tell) -> dict[int, _Wait]:
        """The span ends when `key` is taken out of the result, which any thread may do."""
        self._open[key] = _Wait(task, tell)
        if self._timed_on is not loop:
            self._timed_on = loop
            loop.call_later(PERIOD_SECONDS, self._look)
        return self._open

    def _look(self) -> None:
        started = billing.start()
        loop, self._timed_on = self._timed_on, None
        with contextlib.suppress(Exception):  # the loop would report it as the job's own
            if self._open:
                self._timed_on = loop
                loop.call_later(PERIOD_SECONDS, self._look)
            for wait in list(itertools.islice(self._open.values(), _MOST_TASKS)):
                wait.look()
        billing.stop(started, _MOST_TASKS * billing.LONGEST_NS)
