"""Links and analyses one process. A stage that raises is replaced, and its loss is counted."""

from dataclasses import replace

from ..analysis.analyser import Analyser
from ..config.settings import Config
from ..link.linker import Linker
from ..model.batch import Batch, Shipment
from ..model.digest import Digest
from ..model.kinds import GPU_WORK, Kind
from ..model.losses import ANALYSIS_FAILED, Loss
from ..model.rows import NO_ROWS
from .control import Control
from .observers import Observers
from .planner import Planner


class Stages:
    def __init__(
        self, first: Shipment, config: Config, control: Control, observers: Observers
    ) -> None:
        self.latest = first
        self.settled_ns = first.process.started_ns  # all that ended earlier has left the linker
        self._process, self._config, self._observers = first.process, config, observers
        self._linker, self._linker_is_new = Linker(first.process), False
        self._control, self._planner = control, None
        if config.budget and first.process.origin.has_heartbeat:
            self._planner = Planner(first.process, config.budget, control, observers)
        self._start_analyser()

    def _start_analyser(self) -> None:
        config = self._config
        self._analyser = Analyser(self._process, config.hang_seconds, config.slow_step_factor)
        self._undigested, self._digested_ns = 0, self.latest.clock_ns

    def feed(self, shipment: Shipment, is_behind: bool) -> Batch:
        """`is_behind` says that the agent is not keeping up with this process."""
        kinds, collected = self._control.shown_kinds, self._control.current.kinds
        is_paused = self._process.origin.has_heartbeat and not collected
        self.latest = replace(shipment, rows=shipment.rows.only(), losses=())
        batch, correlator = self._link(shipment, kinds), self._linker.correlator
        batch = self._with_stack_lag(batch)
        if shipment.settled_ns is not None:
            self.settled_ns = shipment.settled_ns
            if correlator.waiting:
                self.settled_ns = min(shipment.settled_ns, correlator.earliest_waiting_ns)
                shipment = replace(shipment, settled_ns=self.settled_ns)
        self._undigested += len(batch)
        try:
            self._analyser.collects_ops = Kind.CPU_OP in collected
            self._analyser.collects_gpu_work = is_paused or not collected.isdisjoint(GPU_WORK)
            if self._planner:
                self._planner.see(shipment, is_paused)
            digest = self._analyser.feed(batch, shipment, is_paused)
            if self._planner and digest and not is_paused:
                cost, step_end = self._analyser.meter.latest, self._linker.steps.end_name
                self._planner.update(digest, shipment.steady_ns, cost, step_end, is_behind)
            if self._process.origin.has_heartbeat and not is_paused:
                costs_more = self._control.current.shapes and not self._control.standing.shapes
                self._analyser.accountant.estimator.step_coverage.note_settings(
                    shipment.clock_ns, self._analyser.collects_ops, costs_more
                )
            if self._process.origin.has_heartbeat:
                self._control.stack_needs[self._process] = self._analyser.detectors.stack_needs
            if pauses := self._analyser.pauses:
                batch = replace(batch, losses=(*batch.losses, *pauses))
            return self._with_digest(batch, digest)
        except Exception as error:
            return self._without_analysis(batch, error)

    def tick(self, elapsed_ns: int) -> Batch | None:
        """Returns a batch if the passing of time has brought news."""
        batch = Batch(self._process, NO_ROWS, self.latest.clock_ns, self.latest.open_spans)
        batch = self._with_stack_lag(batch)
        try:
            digest = self._analyser.tick(elapsed_ns)
        except Exception as error:
            return self._without_analysis(batch, error)
        return self._with_digest(batch, digest) if digest else None

    def _link(self, shipment: Shipment, kinds: frozenset[Kind]) -> Batch:
        if self._linker_is_new:
            shipment, self._linker_is_new = replace(shipment, after_blindness=True), False
        count = len(shipment.rows) + self._linker.correlator.waiting
        try:
            return self._linker.feed(shipment, kinds)
        except Exception as error:
            self._observers.log_bug(f"linking for pid {self._process.pid}", error)
        self._linker, self._linker_is_new = Linker(self._process), True
        clock_ns = shipment.clock_ns
        loss = Loss("agent", "link_failed", count, min(self.settled_ns, clock_ns), clock_ns)
        losses = (*shipment.losses, loss) if count else shipment.losses
        return Batch(self._process, NO_ROWS, clock_ns, losses=losses, final=shipment.final)

    def _with_stack_lag(self, batch: Batch) -> Batch:
        """The process's own figure may be newer than a batch that has waited in a queue."""
        lag_ns = batch.clock_ns - self.latest.stacks.until_ns
        return replace(batch, stack_lag_ns=lag_ns) if lag_ns > 0 else batch

    def _with_digest(self, batch: Batch, digest: Digest | None) -> Batch:
        if digest is None:
            return batch
        self._undigested, self._digested_ns = 0, batch.clock_ns
        return replace(batch, digest=digest)

    def _without_analysis(self, batch: Batch, error: Exception) -> Batch:
        self._observers.log_bug(f"the analysis of pid {self._process.pid}", error)
        start_ns, count = min(self._digested_ns, batch.clock_ns), self._undigested
        self._start_analyser()
        loss = Loss(*ANALYSIS_FAILED, count, start_ns, batch.clock_ns)
        # An empty digest, from which the comparison of ranks learns that this one has ended.
        digest = Digest(batch.clock_ns, batch.clock_ns) if batch.final else None
        return replace(batch, losses=(*batch.losses, loss), digest=digest)
