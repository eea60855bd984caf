"""Takes one process's shipments through its stages, in the agent or in a worker."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import trio

from ..columns.coded import shared_text
from ..config.settings import Config
from ..model.batch import Batch, Shipment
from ..model.losses import ANALYSIS_FAILED, Loss
from .control import Control
from .observers import Observers
from .planner import Planner
from .stages import Collecting, Outcome, Progress, Stages
from .workers.child import Guests, pack, unpack
from .workers.worker import Worker, WorkerDiedError

WORKER_DIED = "agent", "worker_died"
_MOST_QUEUED = 2


class _Feed(NamedTuple):
    shipment: Shipment
    collecting: Collecting
    is_behind: bool


class _Tick(NamedTuple):
    elapsed_ns: int


class _Move(NamedTuple):
    worker: Worker | None


class ProcessStream:
    """`deliver` gets each batch in order, and whether its source was crowded.

    It does so at once until the process is first moved. From then on, a task in `nursery` does.
    """

    def __init__(
        self,
        first: Shipment,
        config: Config,
        control: Control,
        observers: Observers,
        deliver: Callable[[Batch, bool], object],
        nursery: trio.Nursery,
    ) -> None:
        self.latest = first.emptied()
        self.progress = Progress(first.process.started_ns, first.clock_ns)
        self.worker: Worker | None = None
        self.is_moving = self.was_crowded = False
        self._process, self._control, self._observers = first.process, control, observers
        self._limits = config.hang_seconds, config.slow_step_factor
        self._stages: Stages | None = Stages(first, *self._limits)  # None while a worker has them
        self._deliver, self._nursery, self._planner = deliver, nursery, None
        if config.budget and first.process.origin.has_heartbeat:
            self._planner = Planner(first.process, config.budget, control, observers)
        self._done: _Feed  # the last that had an outcome, without its activities
        self._queue: trio.MemorySendChannel[_Feed | _Tick | _Move] | None = None
        self._queued = self._busy_ns = 0

    def feed(self, shipment: Shipment, is_behind: bool) -> None:
        """`is_behind` says that the agent is not keeping up with this process."""
        control, current = self._control, self._control.current
        is_paused = self._process.origin.has_heartbeat and not current.kinds
        costs_more = current.shapes and not control.standing.shapes
        collecting = Collecting(control.shown_kinds, current.kinds, is_paused, costs_more)
        self.latest = shipment.emptied()
        self.was_crowded |= shipment.is_crowded
        self._take(_Feed(shipment, collecting, is_behind))

    def tick(self, elapsed_ns: int) -> None:
        """A process whose shipments we are holding has not been silent."""
        if not self._queued and self._process not in self._control.gathering:
            self._take(_Tick(elapsed_ns))

    def move_to(self, worker: Worker | None) -> None:
        if self.latest.final:
            return
        if not self._queue:
            self._queue, queued = trio.open_memory_channel[_Feed | _Tick | _Move](math.inf)
            self._nursery.start_soon(self._work_off, queued)
        self.is_moving = True
        self._take(_Move(worker))

    def take_busy_ns(self) -> int:
        busy_ns, self._busy_ns = self._busy_ns, 0
        return busy_ns

    def _take(self, request: _Feed | _Tick | _Move) -> None:
        if self._queue:
            self._queued += 1
            self._queue.send_nowait(request)
            self._control.set_busy(self._process, self._queued >= _MOST_QUEUED)
            if self.latest.final:
                self._queue.close()
        elif not isinstance(request, _Move):
            self._apply(request, self._run_here(request))

    async def _work_off(self, requests: trio.MemoryReceiveChannel[_Feed | _Tick | _Move]) -> None:
        async for request in requests:
            try:
                if isinstance(request, _Move):
                    await self._move(request.worker)
                elif self.worker:
                    self._apply(request, await self._run_on(self.worker, request))
                else:
                    self._apply(request, self._run_here(request))
            except WorkerDiedError:
                self._start_over(request)
            self._queued -= 1
            self._control.set_busy(self._process, self._queued >= _MOST_QUEUED)

    def _run_here(self, request: _Feed | _Tick) -> Outcome:
        assert self._stages
        began_ns = time.perf_counter_ns()
        if isinstance(request, _Tick):
            return self._stages.tick(request.elapsed_ns)
        outcome = self._stages.feed(request.shipment, request.collecting)
        self._busy_ns += time.perf_counter_ns() - began_ns
        return outcome

    async def _run_on(self, worker: Worker, request: _Feed | _Tick) -> Outcome:
        key = self._process.key
        if isinstance(request, _Tick):
            outcome, busy_ns = await worker.call(Guests.tick, key, request.elapsed_ns)
        else:
            shipment = replace(request.shipment, rows=request.shipment.rows.coded())
            outcome, busy_ns = await worker.call(Guests.feed, key, shipment, request.collecting)
        self._busy_ns += busy_ns
        if outcome.batch is None:
            return outcome
        return outcome._replace(batch=self._brought_home(outcome.batch))

    def _brought_home(self, batch: Batch) -> Batch:
        """A worker's batch has a copy of the process, and of each name."""
        for lane in batch.snapshot.thread_names.keys() - self._process.thread_names.keys():
            self._process.name_thread(*lane, batch.snapshot.thread_names[lane])
        for tally in batch.digest.tables.values() if batch.digest else ():
            tally.names[:] = map(shared_text, tally.names)
        return replace(batch, process=self._process)

    async def _move(self, worker: Worker | None) -> None:
        """If the new worker fails, the stages are still here."""
        process = self._process
        try:
            if self.worker:
                packed, _ = await self.worker.call(Guests.give_up, process.key)
                self._stages, self.worker = unpack(packed, process), None
            if worker and self._stages:
                with contextlib.suppress(WorkerDiedError):
                    await worker.call(Guests.adopt, process, pack(self._stages))
                    self._stages, self.worker = None, worker
        except WorkerDiedError:
            raise
        except Exception as error:
            self._observers.log_bug(f"moving pid {process.pid} to a worker", error)
            if not self._stages:
                raise WorkerDiedError from None
        finally:
            self.is_moving = False

    def _start_over(self, request: _Feed | _Tick | _Move) -> None:
        """What the worker held is lost, and so is the shipment that it may have died of."""
        lost, progress = request if isinstance(request, _Feed) else self._done, self.progress
        clock_ns = lost.shipment.clock_ns
        since_ns = min(progress.settled_ns, progress.digested_ns, clock_ns)
        count = progress.unlinked + len(lost.shipment.rows)
        losses = [*lost.shipment.losses, Loss(*WORKER_DIED, count, since_ns, clock_ns)]
        if progress.undigested:
            losses.append(Loss(*ANALYSIS_FAILED, progress.undigested, since_ns, clock_ns))
        gap = lost._replace(shipment=replace(lost.shipment.emptied(), losses=tuple(losses)))
        self._stages, self.worker = Stages(gap.shipment, *self._limits, is_restart=True), None
        self._apply(gap, self._run_here(gap))

    def _apply(self, request: _Feed | _Tick, outcome: Outcome) -> None:
        self.progress = outcome.progress
        for bug in outcome.bugs:
            self._observers.tell_bug(bug)
        if isinstance(request, _Feed):
            self._done = request._replace(shipment=request.shipment.emptied())
            if outcome.stack_needs is not None:
                self._control.stack_needs[self._process] = outcome.stack_needs
            self._plan(request, outcome)
        if outcome.batch is not None:
            self._deliver(outcome.batch, isinstance(request, _Feed) and request.shipment.is_crowded)

    def _plan(self, request: _Feed, outcome: Outcome) -> None:
        if not self._planner or outcome.batch is None:
            return
        shipment, (_, _, is_paused, _), is_behind = request
        try:
            self._planner.see(shipment, is_paused)
            if (digest := outcome.batch.digest) and not is_paused:
                now_ns = shipment.steady_ns
                self._planner.update(digest, now_ns, outcome.cost, outcome.step_end, is_behind)
        except Exception as error:
            self._observers.log_bug(f"the budget of pid {self._process.pid}", error)
