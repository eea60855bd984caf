"""Starts workers as the load needs them, moves processes to them, and ends those with none."""

import os
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Protocol

import trio

from ..observers import Observers
from ..usage import WorkerUsage, resident_bytes, usable_cores
from .balance import HOME, Balance
from .worker import Worker

PERIOD_SECONDS = 1.0
MOST_WORKERS = 16
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2.0, 600.0  # after a worker has died


class Movable(Hashable, Protocol):
    worker: Worker | None
    was_crowded: bool

    @property
    def is_moving(self) -> bool: ...

    def take_busy_ns(self) -> int: ...

    def move_to(self, worker: Worker | None) -> None: ...


class _LoopWaits(trio.abc.Instrument):
    """For how long the loop has had nothing to do. CPU time would miss its waits for the GIL."""

    def __init__(self) -> None:
        self.seconds = self._began_s = 0.0

    def before_io_wait(self, timeout: float) -> None:
        self._began_s = time.perf_counter()

    def after_io_wait(self, timeout: float) -> None:
        if timeout:
            self.seconds += time.perf_counter() - self._began_s


class Pool:
    def __init__(self, command: Sequence[str], usage: WorkerUsage, observers: Observers) -> None:
        self._command, self._usage, self._observers = command, usage, observers
        self._workers: dict[int, Worker] = {}
        self._balance, self._waits = Balance[Movable](), _LoopWaits()
        self._pause_s = self._paused_until = 0.0
        self._installed_ns, self._cores = _installed_ns(), usable_cores()

    async def run(self, processes: Callable[[], Collection[Movable]]) -> None:
        """Cancelling kills the workers."""
        trio.lowlevel.add_instrument(waits := self._waits)
        async with trio.open_nursery() as nursery:
            while True:
                began_s, waits.seconds = time.perf_counter(), 0
                for process in processes():
                    process.take_busy_ns()
                    process.was_crowded = False
                await trio.sleep(PERIOD_SECONDS)
                self._note_usage()
                if not any(process.is_moving for process in processes()):
                    period_s = time.perf_counter() - began_s
                    load = 1 - waits.seconds / period_s
                    await self._rebalance(nursery, processes(), load, period_s)

    def _note_usage(self) -> None:
        usage, workers = self._usage, self._workers.values()
        usage.count = len(workers)
        usage.cpu_s += sum(worker.take_cpu_s() for worker in workers)
        usage.resident_bytes = sum(resident_bytes(worker.pid) for worker in workers)

    async def _rebalance(
        self, nursery: trio.Nursery, processes: Collection[Movable], load: float, period_s: float
    ) -> None:
        used = {process.worker for process in processes}
        for place in [place for place, worker in self._workers.items() if worker not in used]:
            self._workers.pop(place).stop("was no longer needed")
        places: dict[Worker | None, int] = {own: place for place, own in self._workers.items()}
        loads = {
            process: (places.get(process.worker, HOME), process.take_busy_ns() / 1e9 / period_s)
            for process in processes
        }
        is_crowded = any(process.was_crowded for process in processes)
        moves = self._balance.moves(load, loads, self._most_workers(), is_crowded)
        for place in set(moves.values()) - {HOME, *self._workers}:
            try:
                self._workers[place] = Worker()
            except OSError:  # no descriptor is to be had
                return
            nursery.start_soon(self._watch, place)
        for process, place in moves.items():
            if worker := self._workers.get(place):
                await worker.started.wait()  # meanwhile the process goes on where it is
            if worker or place == HOME:
                process.move_to(worker)

    def _most_workers(self) -> int:
        # After an upgrade, a new worker would run other code on the stages that it is given.
        if trio.current_time() < self._paused_until or _installed_ns() != self._installed_ns:
            return 0
        return min(self._cores - 1, MOST_WORKERS)

    async def _watch(self, place: int) -> None:
        worker, began_s = self._workers[place], trio.current_time()
        await worker.run(self._command)
        if self._workers.get(place) is worker:
            del self._workers[place]
            self._observers.log(f"a worker {worker.end}; the agent takes over its work", "error")
            has_lasted = trio.current_time() - began_s > _LONGEST_PAUSE_SECONDS
            pause_s = _FIRST_PAUSE_SECONDS if has_lasted else 2 * self._pause_s
            self._pause_s = min(max(pause_s, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
            self._paused_until = trio.current_time() + self._pause_s


def _installed_ns() -> int:
    try:
        return os.stat(__file__).st_mtime_ns
    except OSError:
        return 0
