"""How much a client may ask of an agent, which has a job to keep up with."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import trio

T = TypeVar("T")
MAX_CONNECTIONS = 512
MAX_VIEWERS = 128
MAX_REQUEST_BYTES = 1 << 16
MAX_UNREAD_BYTES = 8 << 20  # of downloads, and as much again of other responses
MAX_OLD_HISTORIES = 2  # clients that are still being sent what the history has let go
REQUESTS_PER_SECOND, REQUEST_BURST = 100, 1000  # over HTTP, from one address
MESSAGES_PER_SECOND, MESSAGE_BURST = 60, 120  # on one WebSocket
VIEW_BYTES_PER_SECOND, VIEW_BYTES_BURST = 800_000, 2_000_000
VIEW_CPU_SHARE, VIEW_CPU_BURST_S = 0.25, 0.5  # for all views together
SEND_SECONDS = 30.0
GOODBYE_SECONDS = 1.0


class Allowance:
    """A token bucket that may be overdrawn."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._per_second, self._burst = per_second, burst
        self._left, self._at = burst, trio.current_time()

    def spend(self, amount: float) -> float:
        """Returns the seconds until the debt is paid."""
        now = trio.current_time()
        self._left = min(self._left + (now - self._at) * self._per_second, self._burst) - amount
        self._at = now
        return max(-self._left / self._per_second, 0)

    def allows_one(self) -> bool:
        if is_over := self.spend(1) > 0:
            self.spend(-1)
        return not is_over


class CpuShare:
    """Lets work run in turn, and for no more than its share of the time."""

    def __init__(self) -> None:
        self._allowance = Allowance(VIEW_CPU_SHARE, VIEW_CPU_BURST_S)
        self._turns, self._long_turns = trio.StrictFIFOLock(), trio.StrictFIFOLock()

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """For short work, on the loop."""
        async with self._turns:
            if debt_s := self._allowance.spend(0):
                await trio.sleep(debt_s)
            began_s = time.thread_time()
            yield
            self._allowance.spend(time.thread_time() - began_s)

    async def on_thread(self, prepare: Callable[[], Callable[[], T]]) -> T:
        """For long work. `prepare` runs on the loop, and returns what the thread is to call.

        A cancellation waits for the thread, so that leaving gets a client no more than its share.
        """
        spent_s = 0.0

        def timed() -> T:
            nonlocal spent_s
            began_s = time.thread_time()
            try:
                return work()
            finally:
                spent_s = time.thread_time() - began_s

        async with self._long_turns:
            async with self.turn():
                work = prepare()
            try:
                return await trio.to_thread.run_sync(timed)
            finally:
                self._allowance.spend(spent_s)
