"""What profiling has cost each process, lately and over its whole run."""

from dataclasses import dataclass

from ...model.batch import Batch
from ...model.extent import CPU
from ...model.process import Process
from .cost import COVERAGE, OVERHEAD

MAX_ENDED = 64


@dataclass
class Bill:
    overhead: float = 0.0  # lately; 0.01 is 1%
    coverage: float = 1.0  # lately
    cost_ns: int = 0
    own_ns: int = 0
    observed_ns: int = 0
    has_ended: bool = False

    @property
    def period_ns(self) -> int:
        return self.cost_ns + self.own_ns


class Bills(dict[Process, Bill]):
    def add(self, batch: Batch) -> None:
        digest = batch.digest
        if digest and ("cost", CPU) in digest.tables:
            bill = self.setdefault(batch.process, Bill())
            cost = digest.tables["cost", CPU].column()
            bill.cost_ns += cost.get("overhead", 0)
            bill.own_ns += cost.get("own", 0)
            bill.observed_ns += cost.get("observed", 0)
            bill.overhead = digest.readings.get((OVERHEAD, CPU), 0.0)
            bill.coverage = digest.readings.get((COVERAGE, CPU), 1.0)
        if batch.final and batch.process in self:
            self[batch.process].has_ended = True
            # Helpers come and go, and are forgotten first.
            ended = [process for process, bill in self.items() if bill.has_ended]
            for process in sorted(ended, key=lambda one: not one.helper)[:-MAX_ENDED]:
                del self[process]
