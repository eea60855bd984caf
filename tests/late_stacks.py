"""Three made-up ranks whose stacks come seconds after their collectives, as py-spy's do."""

from dataclasses import replace

from kinestream.stream.analysis.incidents.tracker import IncidentTracker
from kinestream.stream.model.process import Process
from kinestream.stream.model.stacks import THREAD_LANES, Sample, StackProgress, stack_rows

from .activities import MS, SECOND, Driver, annotation, kernel

SLOW, ITS_LINE = 1, "`upload` (train.py:7)"


class LateStacks:
    """Most of every rank's time is in `forward`. One loses a little more in `upload`."""

    def __init__(self, now=10**6 * SECOND):
        self.drivers = [
            Driver(Process(1, f"host{rank}", rank=rank, world_size=3, started_ns=now))
            for rank in range(3)
        ]
        self.answers, self.now, self.count, self.said = IncidentTracker(), now, 0, []
        self._held, self._shipped_ns = [[], [], []], [now] * 3

    @property
    def job(self):
        return self.answers.jobs[""]

    def steps(self, count, *, on_gpu=False, marked=True):
        """With `on_gpu`, the GPU is busy during `forward`."""
        for _ in range(count):
            began, self.now, self.count = self.now, self.now + 165 * MS, self.count + 1
            for rank, held in enumerate(self._held):
                computed = began + 100 * MS
                held.append(_sample("forward", began, computed))
                held.append(_sample("upload" if rank == SLOW else "wait", computed, self.now))
                entered = computed + 60 * MS * (rank == SLOW)
                self._ship(
                    rank,
                    *[annotation(f"ProfilerStep#{self.count}", began, self.now)] * marked,
                    *[kernel("gemm", began, computed)] * on_gpu,
                    kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL", entered, self.now),
                )
        return self

    def idle(self, seconds):
        for _ in range(seconds):
            self.now += SECOND
            for rank in range(3):
                self._ship(rank)

    def send_stacks(self, rank, final=False):
        """Returns the batch."""
        held, self._held[rank], self._shipped_ns[rank] = self._held[rank], [], self.now
        return self._ship(rank, stack_rows(1, held), final=final)

    def _ship(self, rank, *rows, final=False):
        driver, shipped_ns = self.drivers[rank], self._shipped_ns[rank]
        driver.process.stack_lag_ns = self.now - shipped_ns
        batch = driver.ship(self.now, *rows, stacks=StackProgress(shipped_ns), final=final)
        self.said += [one for one in self.answers.add(batch) if one.type == "straggler"]
        job = self.answers.jobs.get("")
        driver.batches[-1] = replace(batch, standings=job.take_standings() if job else {})
        return driver.batches[-1]


def _sample(function, start_ns, end_ns):
    return Sample(THREAD_LANES + 1, start_ns, end_ns, f"/app/train.py(7): {function}", 20)
