"""A process as a recording knows it."""

from dataclasses import dataclass, field

from .batch import Batch
from .extent import Extent
from .process import Process
from .rows import FOREVER, NO_TIME, Period


@dataclass(eq=False)
class RecordedProcess:
    process: Process
    start_ns: int = FOREVER
    end_ns: int = NO_TIME
    has_ended: bool = False
    extent: Extent = field(default_factory=Extent)
    is_being_recorded: bool = False
    step_count: int = 0  # of those that it has followed

    @property
    def period(self) -> Period:
        return self.start_ns, self.end_ns

    def within(self, period: Period) -> Period:
        start_ns = max(self.start_ns, period[0])
        return start_ns, max(min(self.end_ns, period[1]), start_ns)

    def follow(self, batch: Batch) -> None:
        # A replay's clock is that of all its files, and starts with the earliest.
        clock_ns = batch.digest.start_ns if batch.digest else batch.clock_ns
        start_ns = min(self.start_ns, max(clock_ns, batch.snapshot.started_ns))
        self.start_ns = int(batch["start_ns"].min(initial=start_ns))
        self.end_ns = int(batch["end_ns"].max(initial=max(self.end_ns, batch.clock_ns, start_ns)))
        self.has_ended = batch.final
        if batch.digest:
            self.step_count += len(batch.digest.steps)
            self.extent = batch.digest.extent.after(self.extent)
