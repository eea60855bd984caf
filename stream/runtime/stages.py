"""Links and analyses one process. A stage that raises is replaced, and its loss is counted.

Nothing here refers to the rest of the agent, so that it can move to a worker and go on there.
"""

from dataclasses import replace
from typing import NamedTuple

from ..analysis.analyser import Analyser
from ..analysis.budget.cost import Cost
from ..link.linker import Linker
from ..model.batch import Batch, Shipment
from ..model.digest import Digest
from ..model.errors import Bug
from ..model.kinds import GPU_WORK, Kind
from ..model.losses import ANALYSIS_FAILED, Loss
from ..model.rows import NO_ROWS
from ..model.stacks import StackNeeds


class Collecting(NamedTuple):
    """The settings that are in force when a shipment comes."""

    shown: frozenset[Kind]
    collected: frozenset[Kind]
    is_paused: bool
    costs_more: bool  # than usual, since a capture records shapes


class Progress(NamedTuple):
    """How far the stages have got, and so what would be lost with them."""

    settled_ns: int  # all that ended earlier has left the linker
    digested_ns: int
    unlinked: int = 0  # activities that are in no batch yet
    undigested: int = 0  # and those that are in a batch, but in no digest


class Outcome(NamedTuple):
    batch: Batch | None
    progress: Progress
    bugs: list[Bug]
    stack_needs: StackNeeds | None
    cost: Cost | None
    step_end: str


class Stages:
    """With `is_restart`, earlier stages have had the beginning of the process."""

    def __init__(
        self,
        first: Shipment,
        hang_seconds: float,
        slow_step_factor: float,
        is_restart: bool = False,
    ) -> None:
        self.process, self._limits = first.process, (hang_seconds, slow_step_factor)
        self._latest = first.emptied()
        self._settled_ns = first.clock_ns if is_restart else first.process.started_ns
        self._linker, self._linker_is_new = Linker(first.process), is_restart
        self._bugs: list[Bug] = []
        self._stack_needs: StackNeeds | None = None
        self._start_analyser(is_restart)

    def _start_analyser(self, is_restart: bool) -> None:
        self._analyser = Analyser(self.process, *self._limits, is_restart)
        self._undigested, self._digested_ns = 0, self._latest.clock_ns

    def feed(self, shipment: Shipment, collecting: Collecting) -> Outcome:
        self._latest = shipment.emptied()
        batch = self._with_stack_lag(self._link(shipment, collecting.shown))
        if shipment.settled_ns is not None:
            waiting_ns = self._linker.correlator.earliest_waiting_ns
            self._settled_ns = min(shipment.settled_ns, waiting_ns)
            shipment = replace(shipment, settled_ns=self._settled_ns)
        shipment = replace(shipment, steps_undecided_ns=self._linker.steps.undecided_ns)
        self._undigested += len(batch)
        try:
            return self._outcome(self._analyse(batch, shipment, collecting))
        except Exception as error:
            return self._outcome(self._without_analysis(batch, error))

    def tick(self, elapsed_ns: int) -> Outcome:
        """It has a batch if the passing of time has brought news."""
        batch = Batch(self.process, NO_ROWS, self._latest.clock_ns, self._latest.open_spans)
        batch = self._with_stack_lag(batch)
        try:
            digest = self._analyser.tick(elapsed_ns)
        except Exception as error:
            return self._outcome(self._without_analysis(batch, error))
        return self._outcome(self._with_digest(batch, digest) if digest else None)

    def _outcome(self, batch: Batch | None) -> Outcome:
        bugs, self._bugs, linker = self._bugs, [], self._linker
        counts = linker.correlator.waiting, self._undigested
        progress = Progress(self._settled_ns, self._digested_ns, *counts)
        cost = self._analyser.meter.latest
        return Outcome(batch, progress, bugs, self._stack_needs, cost, linker.steps.end_name)

    def _link(self, shipment: Shipment, kinds: frozenset[Kind]) -> Batch:
        if self._linker_is_new:
            shipment, self._linker_is_new = replace(shipment, after_blindness=True), False
        count = len(shipment.rows) + self._linker.correlator.waiting
        try:
            return self._linker.feed(shipment, kinds)
        except Exception as error:
            self._bugs.append(Bug.of(f"linking for pid {self.process.pid}", error))
        self._linker, self._linker_is_new = Linker(self.process), True
        clock_ns = shipment.clock_ns
        loss = Loss("agent", "link_failed", count, min(self._settled_ns, clock_ns), clock_ns)
        losses = (*shipment.losses, loss) if count else shipment.losses
        return Batch(self.process, NO_ROWS, clock_ns, losses=losses, final=shipment.final)

    def _analyse(self, batch: Batch, shipment: Shipment, collecting: Collecting) -> Batch:
        analyser, (_, collected, is_paused, costs_more) = self._analyser, collecting
        analyser.collects_ops = Kind.CPU_OP in collected
        analyser.collects_gpu_work = is_paused or not collected.isdisjoint(GPU_WORK)
        digest = analyser.feed(batch, shipment, is_paused)
        if self.process.origin.has_heartbeat:
            self._stack_needs = analyser.detectors.stack_needs
            if not is_paused:
                coverage = analyser.accountant.estimator.step_coverage
                coverage.note_settings(shipment.clock_ns, analyser.collects_ops, costs_more)
        if analyser.pauses:
            batch = replace(batch, losses=(*batch.losses, *analyser.pauses))
        return self._with_digest(batch, digest) if digest else batch

    def _with_stack_lag(self, batch: Batch) -> Batch:
        """The process's own figure may be newer than a batch that has waited in a queue."""
        lag_ns = batch.clock_ns - self._latest.stacks.until_ns
        return replace(batch, stack_lag_ns=lag_ns) if lag_ns > 0 else batch

    def _with_digest(self, batch: Batch, digest: Digest) -> Batch:
        self._undigested, self._digested_ns = 0, batch.clock_ns
        return replace(batch, digest=digest)

    def _without_analysis(self, batch: Batch, error: Exception) -> Batch:
        self._bugs.append(Bug.of(f"the analysis of pid {self.process.pid}", error))
        start_ns, count = min(self._digested_ns, batch.clock_ns), self._undigested
        self._start_analyser(is_restart=True)
        loss = Loss(*ANALYSIS_FAILED, count, start_ns, batch.clock_ns)
        # An empty digest, from which the comparison of ranks learns that this one has ended.
        digest = Digest(batch.clock_ns, batch.clock_ns) if batch.final else None
        return replace(batch, losses=(*batch.losses, loss), digest=digest)
