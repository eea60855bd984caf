"""From shipments to sinks: correlate, count, fan out, and drain at the end."""

import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

import trio

from ..analysis.analyser import Analyser
from ..config.settings import Config
from ..link.linker import Linker
from ..model.batch import Batch, Relayed, Shipment
from ..model.errors import KinestreamError, describe, innermost_error
from ..model.kinds import Kind
from ..model.process import Process
from ..model.rows import NO_ROWS, Rows
from .control import Control
from .fanout import Outlet
from .observers import Observers
from .status import Status

TICK_SECONDS = 1.0
_SHED_SHIPMENTS = 4  # after each sign of crowding

Sender = trio.MemorySendChannel[Shipment | Relayed]
Source = Callable[[Sender], Awaitable[None]]
Sink = Callable[[Outlet], Awaitable[None]]


@dataclass(frozen=True)
class NamedSink:
    name: str
    run: Sink
    # How long it may take no batch before it is no longer waited for.
    patience_s: float = 30.0
    # It gives way when a source is about to drop, so that the answers and metrics stay exact.
    is_costly: bool = False


class _Stages:
    """The linker and the analyser of one process."""

    def __init__(self, process: Process, config: Config) -> None:
        self.linker = Linker(process)
        self.analyser = Analyser(process, config.hang_seconds, config.slow_step_factor)
        self.latest: Shipment | None = None

    def feed(self, shipment: Shipment, kinds: frozenset[Kind], is_paused: bool) -> Batch:
        self.latest = replace(shipment, rows=shipment.rows.only(), losses=())
        batch, correlator = self.linker.feed(shipment, kinds), self.linker.correlator
        if shipment.settled_ns is not None and correlator.waiting:
            settled_ns = min(shipment.settled_ns, correlator.earliest_waiting_ns)
            shipment = replace(shipment, settled_ns=settled_ns)
        digest = self.analyser.feed(batch, shipment, is_paused)
        return replace(batch, digest=digest) if digest else batch


class Pipeline:
    def __init__(
        self,
        config: Config,
        control: Control,
        status: Status,
        observers: Observers,
        sinks: list[NamedSink],
        on_incident: Callable[[dict[str, Any]], object] = lambda _: None,
    ) -> None:
        self._on_incident = on_incident
        self._config, self._control = config, control
        self._status, self._observers = status, observers
        self._sinks = [(sink, Outlet(f"sink:{sink.name}", status.ledger)) for sink in sinks]
        self._stages: dict[Process, _Stages] = {}
        self._shed_left: dict[Process, int] = {}
        self._headers: dict[Process, object] = {}  # of every process, as the observers know it
        status.outlets += [outlet for _, outlet in self._sinks]

    async def run(self, shipments: trio.MemoryReceiveChannel[Shipment | Relayed]) -> None:
        """Run until the senders close, then deliver what is held and let the sinks finish."""
        async with trio.open_nursery() as nursery:
            ending = trio.Event()
            for sink, outlet in self._sinks:
                nursery.start_soon(self._supervise, sink, outlet, ending)
            async with trio.open_nursery() as ticking:
                if self._status.live:
                    ticking.start_soon(self._keep_time)
                async for shipment in shipments:
                    await self._take(shipment)
                ticking.cancel_scope.cancel()
            for stages in list(self._stages.values()):
                assert stages.latest is not None
                await self._take(replace(stages.latest, open_spans=Rows(), final=True))
            self._status.is_streaming = False
            for _, outlet in self._sinks:
                outlet.finish()
            ending.set()

    async def _keep_time(self) -> None:
        """Counts ticks and not the clock, so that an agent that was stopped blames no job."""
        while True:
            await trio.sleep(TICK_SECONDS)
            for process, stages in self._stages.items():
                digest, latest = stages.analyser.tick(round(TICK_SECONDS * 1e9)), stages.latest
                if digest and latest:
                    batch = Batch(process, NO_ROWS, latest.clock_ns, latest.open_spans)
                    self._publish(replace(batch, digest=digest))

    async def _take(self, shipment: Shipment | Relayed) -> None:
        status = self._status
        process = (shipment.batch if isinstance(shipment, Relayed) else shipment).process
        status.lags_ns.setdefault(process, 0)
        status.simulated |= process.simulated
        if self._headers.get(process) is not process.header:
            self._headers[process] = process.header
            self._introduce(process)
        if isinstance(shipment, Relayed):
            batch, status.lags_ns[process] = shipment.batch, shipment.lag_ns
        else:
            batch = self._link(shipment)
        if batch.final:
            for held in (status.lags_ns, self._stages, self._headers):
                held.pop(process, None)
        if not status.live or process.origin.is_remote:  # the broker holds what has to wait
            for sink, outlet in self._sinks:
                await outlet.wait_for_room(sink.patience_s)
        if isinstance(shipment, Shipment) and shipment.is_crowded:
            self._shed_left[process] = _SHED_SHIPMENTS
        if (left := self._shed_left.pop(process, 0)) > 1 and not batch.final:
            self._shed_left[process] = left - 1
        self._publish(batch, sheds=bool(left) and not batch.final)

    def _link(self, shipment: Shipment) -> Batch:
        status, process = self._status, shipment.process
        if process not in self._stages:
            self._stages[process] = _Stages(process, self._config)
        is_paused = process.origin.has_heartbeat and not self._control.current.kinds
        if process.origin.has_heartbeat:
            status.lags_ns[process] = max(time.time_ns() - shipment.clock_ns, 0)
        return self._stages[process].feed(shipment, self._control.shown_kinds, is_paused)

    def _publish(self, batch: Batch, sheds: bool = False) -> None:
        status = self._status
        for loss in batch.losses:
            status.ledger.add(loss.stage, loss.reason, loss.count)
        if not batch.process.origin.is_summarised:
            status.totals.add(batch.rows)
        elif batch.digest:
            status.totals.add_tables(batch.digest.tables)
        for sink, outlet in self._sinks:
            outlet.offer(batch, sheds and sink.is_costly)
        for incident in status.answers.add(batch):
            if not batch.is_repeat:
                self._observers.tell("incident", **incident)
                self._on_incident(incident)

    def _introduce(self, process: Process) -> None:
        observers, header = self._observers, dict(process.header)
        if devices := header.pop("deviceProperties", None):
            observers.tell("devices", pid=process.pid, devices=devices)
        known = {name: getattr(process, name) for name in ("host", "name", "rank", "world_size")}
        observers.tell("metadata", pid=process.pid, values=header | known)

    async def _supervise(self, sink: NamedSink, outlet: Outlet, ending: trio.Event) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._give_up_if_hung, sink, outlet, ending, nursery.cancel_scope)
            try:
                await sink.run(outlet)
                outlet.abandon("sink_ended")
            except KinestreamError as error:
                outlet.abandon("sink_failed")
                self._observers.log(f"sink {sink.name}: {error}", "error")
            except Exception as error:
                outlet.abandon("sink_failed")
                frame = traceback.extract_tb(innermost_error(error).__traceback__)[-1]
                place = f"{frame.filename}:{frame.lineno}"
                text = f"sink {sink.name} failed, and the others go on: {describe(error)} ({place})"
                self._observers.log(text, "error")
            nursery.cancel_scope.cancel()

    async def _give_up_if_hung(
        self, sink: NamedSink, outlet: Outlet, ending: trio.Event, scope: trio.CancelScope
    ) -> None:
        await ending.wait()
        delivered = None
        while delivered != outlet.delivered:
            delivered = outlet.delivered
            await trio.sleep(sink.patience_s)
        outlet.abandon("sink_stalled")
        self._observers.log(f"sink {sink.name} hangs and was left behind", "warning")
        scope.cancel()
