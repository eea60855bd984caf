"""From shipments to sinks: correlate, count, fan out, and drain at the end."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

import trio
from msgspec import structs

from ..analysis.budget.cost import COVERAGE, OVERHEAD
from ..analysis.incidents.policy import is_users_own, policy_of
from ..config.settings import Config
from ..config.trace_ids import TraceIds
from ..model.batch import Batch, Relayed, Shipment
from ..model.digest import Digest
from ..model.extent import CPU
from ..model.incident import ReportedIncident
from ..model.losses import ANALYSIS_FAILED, UNCOUNTED, Loss
from ..model.process import Process
from ..model.rows import Rows
from ..model.tally import column_of
from .control import Control
from .fanout import Outlet
from .history import History
from .observers import Observers
from .process_stream import ProcessStream
from .status import Bill, Status
from .supervisor import NamedSink, Supervisor, keep_running
from .workers.pool import Pool

TICK_SECONDS = 1.0
_TICK_NS = round(TICK_SECONDS * 1e9)
_SHED_SHIPMENTS = 4  # after each sign of crowding
_BEHIND_NS = 10**9
NOTICEABLE_OVERHEAD, _NOTICED_AFTER_NS = 0.03, 3 * 10**9

_INEXACT_MATCHING = (
    "NCCL's calls have no sequence numbers here, so ranks are matched by their order of issue; "
    "exact matching needs torch 2.13"
)
Sender = trio.MemorySendChannel[Shipment | Relayed]
Source = Callable[[Sender], Awaitable[None]]


class Pipeline:
    def __init__(
        self,
        config: Config,
        control: Control,
        status: Status,
        observers: Observers,
        sinks: list[NamedSink],
        on_incident: Callable[[ReportedIncident, str], object] = lambda _incident, _job: None,
        history: History | None = None,
        ids: TraceIds | None = None,  # without them, a process keeps those of its file
        pool: Pool | None = None,
    ) -> None:
        self._on_incident, self._history, self._ids = on_incident, history, ids
        self._began_ns = time.time_ns()
        self._config, self._control = config, control
        self._status, self._observers = status, observers
        self._sinks = [Supervisor(sink, status.ledger, observers) for sink in sinks]
        self._streams: dict[Process, ProcessStream] = {}
        self._pool = pool
        self._shed_left: dict[Process, int] = {}
        self._headers: dict[Process, object] = {}  # of every process, as the observers know it
        status.outlets += [sink.outlet for sink in self._sinks]

    async def run(self, shipments: trio.MemoryReceiveChannel[Shipment | Relayed]) -> None:
        """Run until the senders close, then deliver what is held and let the sinks finish."""
        async with trio.open_nursery() as nursery:
            for sink in self._sinks:
                nursery.start_soon(sink.run)
            async with trio.open_nursery() as upkeep:
                if self._pool:
                    balance = partial(self._pool.run, self._movable)
                    upkeep.start_soon(keep_running, "the workers", balance, self._observers)
                async with trio.open_nursery() as self._on_workers:
                    await self._take_all(shipments)
                upkeep.cancel_scope.cancel()
            self._status.is_streaming = False
            for sink in self._sinks:
                sink.finish()
        for sink in self._sinks:
            if sink.has_hung and sink.outlet.confirms:  # it may have held more than its queue
                period = max(self._status.all_delivered_ns, self._began_ns), time.time_ns()
                loss = Loss(sink.outlet.stage, "left_behind", UNCOUNTED, *period)
                self._status.ledger.record(loss)

    async def _take_all(self, shipments: trio.MemoryReceiveChannel[Shipment | Relayed]) -> None:
        async with trio.open_nursery() as ticking:
            if self._status.live:
                ticking.start_soon(self._keep_time)
            async for shipment in shipments:
                await self._take(shipment)
            ticking.cancel_scope.cancel()
        for stream in [stream for stream in self._streams.values() if not stream.latest.final]:
            await self._take(replace(stream.latest, open_spans=Rows(), final=True))

    def _movable(self) -> list[ProcessStream]:
        """Only a collector's connection waits for room in a worker."""
        return [own for process, own in self._streams.items() if process.origin.has_heartbeat]

    @property
    def has_hung_on_files(self) -> bool:
        return any(sink.has_hung and sink.sink.is_costly for sink in self._sinks)

    async def _keep_time(self) -> None:
        status = self._status
        outlets = [outlet for outlet in status.outlets if outlet.confirms]
        while True:
            # Once the sinks are past what is queued now, these times have been delivered.
            settled = {process: own.progress.settled_ns for process, own in self._streams.items()}
            of_all_ns = min([time.time_ns() - _TICK_NS, *settled.values()])
            queued = [outlet.queued_batches for outlet in outlets]
            await self._tick()
            while not all(map(Outlet.is_past, outlets, queued)):
                await self._tick()
            status.delivered_ns, status.all_delivered_ns = settled, of_all_ns

    async def _tick(self) -> None:
        """Counts ticks and not the clock, so that an agent that was stopped blames no job."""
        await trio.sleep(TICK_SECONDS)
        for stream in self._streams.values():
            stream.tick(_TICK_NS)

    async def _take(self, shipment: Shipment | Relayed) -> None:
        status = self._status
        process = (shipment.batch if isinstance(shipment, Relayed) else shipment).process
        status.lags_ns.setdefault(process, 0)
        status.simulated |= process.simulated
        if self._headers.get(process) is not process.header:
            self._headers[process] = process.header
            self._introduce(process)
        if not status.live or process.origin.is_remote:  # the broker holds what has to wait
            for supervisor in self._sinks:
                await supervisor.outlet.wait_for_room(supervisor.sink.patience_s)
        if isinstance(shipment, Relayed):
            status.lags_ns[process] = shipment.lag_ns
            self._deliver(shipment.batch, is_crowded=False)
        else:
            self._feed(shipment)

    def _feed(self, shipment: Shipment) -> None:
        status, process = self._status, shipment.process
        if process not in self._streams:
            shared = self._config, self._control, self._observers, self._deliver, self._on_workers
            self._streams[process] = ProcessStream(shipment, *shared)
        if process.origin.has_heartbeat:
            status.lags_ns[process] = max(time.time_ns() - shipment.clock_ns, 0)
        is_behind = self._config.budget is not None and (
            shipment.is_crowded
            or status.lags_ns[process] > _BEHIND_NS
            or any(outlet.is_filling for outlet in status.outlets if outlet.confirms)
        )
        self._streams[process].feed(shipment, is_behind)

    def _deliver(self, batch: Batch, is_crowded: bool) -> None:
        process = batch.process
        if batch.final:
            orders = self._control.plans, self._control.stack_needs
            for held in (self._status.lags_ns, self._streams, self._headers, *orders):
                held.pop(process, None)
        if is_crowded:
            self._shed_left[process] = _SHED_SHIPMENTS
        if (left := self._shed_left.pop(process, 0)) > 1 and not batch.final:
            self._shed_left[process] = left - 1
        self._publish(batch, sheds=bool(left) and not batch.final)

    def _publish(self, batch: Batch, sheds: bool) -> None:
        ledger, history = self._status.ledger, self._history
        if self._ids:
            snapshot = structs.replace(batch.snapshot, trace_ids=self._ids.ids())
            batch = replace(batch, snapshot=snapshot)
        for loss in batch.losses:
            ledger.record(loss)
        try:
            batch = self._add_to_answers(batch)
        except Exception as error:
            self._observers.log_bug("the totals and incidents", error)
            ledger.record(Loss(*ANALYSIS_FAILED, UNCOUNTED, batch.clock_ns, batch.clock_ns))
        try:
            batch = history.add(batch) if history else batch
            self._status.recording.add(batch, history.copy_of(batch) if history else None)
        except Exception as error:
            self._observers.log_bug("the history", error)
            ledger.add("history", "failed", len(batch))
        for supervisor in self._sinks:
            supervisor.outlet.offer(batch, sheds and supervisor.sink.is_costly)

    def _add_to_answers(self, batch: Batch) -> Batch:
        """Returns it with its `incidents` and `standings`."""
        status = self._status
        if not batch.process.origin.is_summarised:
            status.totals.add(batch.rows)
        elif batch.digest:
            status.totals.add_tables(batch.digest.tables)
        if batch.digest:
            self._note_cost(batch.process, batch.digest)
        news = status.answers.add(batch)
        if job := status.answers.jobs.get(batch.process.job):
            if job.lacks_sequence:
                self._observers.log_once(_INEXACT_MATCHING)
            if standings := job.take_standings():
                batch = replace(batch, standings=standings)
        if not news:
            return batch
        counted = (told.type for told in news if not is_users_own(told.incident))
        status.totals.incidents.update(sort for sort in counted if not policy_of(sort).ends)
        for incident in () if batch.is_repeat else news:
            self._observers.tell("incident", **structs.asdict(incident))
            self._on_incident(incident, batch.process.job)
        return replace(batch, incidents=tuple(told.incident for told in news))

    def _note_cost(self, process: Process, digest: Digest) -> None:
        if not (cost := Counter(column_of(digest.tables, "cost"))):
            return
        bills, readings = self._status.bills, digest.readings
        billed_ns = bills.get(process, Bill()).billed_ns + cost["overhead"] + cost["own"]
        overhead, coverage = readings.get((OVERHEAD, CPU), 0), readings.get((COVERAGE, CPU), 1)
        bill = bills[process] = Bill(overhead, coverage, billed_ns)
        if self._config.budget is not None or process.helper or process.origin.is_remote:
            return
        if bill.overhead > NOTICEABLE_OVERHEAD and bill.billed_ns > _NOTICED_AFTER_NS:
            text = (
                f"recording every op makes pid {process.pid} about {bill.overhead:.0%} slower; "
                "`--budget 1` holds that to 1% by sampling ops"
            )
            self._observers.log_once(text, key=("cost", process.job))

    def _introduce(self, process: Process) -> None:
        observers, header = self._observers, dict(process.header)
        if devices := header.pop("deviceProperties", None):
            observers.tell("devices", pid=process.pid, devices=devices)
        known = {name: getattr(process, name) for name in ("host", "name", "rank", "world_size")}
        observers.tell("metadata", pid=process.pid, values=header | known)
