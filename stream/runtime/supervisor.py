"""Keeps a sink or a task that raises or hangs from harming the rest of the agent."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import trio

from ..model.errors import KinestreamError, describe, innermost_error, place_of
from ..model.losses import Ledger
from .fanout import Outlet
from .observers import Observers

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.1, 10.0

Sink = Callable[[Outlet], Awaitable[None]]
Task = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class NamedSink:
    name: str
    run: Sink
    # How long it may take no batch before it is no longer waited for.
    patience_s: float = 30.0
    # It gives way when a source is about to drop, so that the answers and metrics stay exact.
    is_costly: bool = False
    # After a failure `run` is called again, and goes on with the next batch.
    restarts: bool = False


def _longer(delay_s: float) -> float:
    return min(max(2 * delay_s, FIRST_RETRY_SECONDS), LAST_RETRY_SECONDS)


async def keep_running(name: str, task: Task, observers: Observers) -> None:
    """Run a task until it returns. After each failure, wait longer and start it again."""
    delay_s = 0.0
    while True:
        began = trio.current_time()
        try:
            return await task()
        except Exception as error:
            observers.log_bug(name, error)
        delay_s = _longer(delay_s if trio.current_time() - began < LAST_RETRY_SECONDS else 0)
        await trio.sleep(delay_s)


class Supervisor:
    """Runs one sink until its outlet has been finished and emptied."""

    def __init__(self, sink: NamedSink, ledger: Ledger, observers: Observers) -> None:
        self.sink, self._observers, stage = sink, observers, f"sink:{sink.name}"
        self.outlet = Outlet(stage, ledger, confirms=sink.restarts, keeps_answers=sink.is_costly)
        self._ending, self.has_hung = trio.Event(), False

    def finish(self) -> None:
        self.outlet.finish()
        self._ending.set()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._give_up_if_hung, nursery.cancel_scope)
            self.outlet.abandon(await self._run_sink())
            nursery.cancel_scope.cancel()

    async def _run_sink(self) -> str:
        """Returns the reason for which any later batch is dropped."""
        name, outlet, delay_s = f"sink {self.sink.name}", self.outlet, 0.0
        while True:
            finished, is_last_try = outlet.finished_batches, self._ending.is_set()
            try:
                await self.sink.run(outlet)
                return "sink_ended"
            except Exception as error:
                if isinstance(innermost_error(error), KinestreamError):  # it would happen again
                    self._observers.log(f"{name}: {describe(error)}", "error")
                    return "sink_failed"
                if not self.sink.restarts:
                    cause = f"{describe(error)} ({place_of(error)})"
                    self._observers.log(f"{name} failed, and the others go on: {cause}", "error")
                    return "sink_failed"
                self._observers.log_bug(f"{name}, which is restarted", error)
            # If it fails on one process only, a delay would make it lose the others' batches too.
            delay_s = 0 if outlet.finished_batches > finished else _longer(delay_s)
            if not outlet.drop_in_hand() and delay_s and is_last_try:
                return "sink_failed"
            with trio.move_on_after(delay_s):
                await self._ending.wait()

    async def _give_up_if_hung(self, scope: trio.CancelScope) -> None:
        await self._ending.wait()
        finished, deadline = None, 0.0
        while finished != self.outlet.finished_batches or trio.current_time() < deadline:
            if finished != self.outlet.finished_batches:
                finished = self.outlet.finished_batches
                deadline = trio.current_time() + self.sink.patience_s
            await trio.sleep(self.sink.patience_s / 10)
        self.has_hung = True
        self.outlet.abandon("sink_stalled")
        self._observers.log(f"sink {self.sink.name} hangs and was left behind", "warning")
        scope.cancel()
