"""Made-up training through the real analysis. It writes down what it spends on each part."""

from collections import Counter

from kinestream.sinks.store.drafts import Drafts
from kinestream.sinks.store.writer import StoreWriter
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.incident import Incident
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.losses import Ledger
from kinestream.stream.model.process import COLLECTOR, Process
from kinestream.stream.model.rows import NO_ROWS
from kinestream.stream.model.stacks import THREAD_LANES, Sample, StackProgress, stack_rows
from kinestream.stream.recording.memory import MemoryRecording
from kinestream.stream.runtime.observers import Observers

from .activities import MS, SECOND, Driver, annotation, kernel, span
from .stores import START

STEP_NS = 100 * MS


class Cluster:
    """Its runs share a clock, a memory and a store."""

    def __init__(self, folder=None):
        self.now, self.memory, self.truth, self.batches = START, MemoryRecording(), Counter(), []
        self.writer = folder and StoreWriter(
            Drafts(folder / "store", None), 1e9, Ledger(), Observers()
        )
        self.pids = iter(range(100, 10**6))

    def run(self, job="llm", **options):
        return Run(self, job, **options)

    def wait(self, seconds, part="downtime"):
        self.now += round(seconds * SECOND)
        self.truth[part] += round(seconds * SECOND)

    def add(self, batch):
        self.batches.append(batch)
        self.memory.add(batch, None)
        if self.writer:
            self.writer.add(batch)


class Run:
    def __init__(self, cluster, job, ranks=1, command="python train.py", agent=None, gpu=False):
        self._cluster, self._gpu, self._number, self._step_ns = cluster, gpu, 0, cluster.now
        self.drivers = []
        for rank in range(ranks):
            pid = next(cluster.pids)
            process = Process(pid, "node", "python", rank, ranks, cluster.now, origin=COLLECTOR)
            process.job, process.command = job, command
            process.trace_ids = {"trace_id": agent or f"agent-of-{pid - rank}"}
            self.drivers.append(Driver(process))
        self._rows, self._shipped_ns = [[] for _ in range(ranks)], cluster.now
        self._ship()
        self.spend("startup", 3, "<module>")

    def spend(self, part, seconds, function="", span_name="", rank=None, saves=False, op=""):
        """In a function or a span, on all ranks or on one, for which the others wait."""
        start_ns, cluster = self._cluster.now, self._cluster
        cluster.wait(seconds, part)
        for at, (driver, rows) in enumerate(zip(self.drivers, self._rows, strict=True)):
            pid, is_own = driver.process.pid, rank in (None, at)
            stack = "/job/train.py(1): <module>"
            stack += f"\n/job/train.py(9): {function}" if function and is_own else ""
            rows.append(
                stack_rows(pid, [Sample(THREAD_LANES + pid, start_ns, cluster.now, stack, 10)])
            )
            if span_name and is_own:
                rows.append(annotation(span_name, start_ns, cluster.now, tid=pid))
            if op and is_own:
                starts = list(range(start_ns, cluster.now - MS, 50 * MS))
                rows.append(span(op, starts, [at_ns + MS for at_ns in starts], tid=pid))
            if saves and is_own:
                told = b'"duration_ns":%d' % (cluster.now - start_ns)
                mark = "kinestream.checkpoint", cluster.now, cluster.now, Kind.INSTANT, pid
                rows.append(span(*mark, metadata=told))
        return self

    def steps(self, count, part="productive", trains=True, **how):
        for _ in range(count):
            self.spend(part, STEP_NS / SECOND, **how)
            now = self._cluster.now
            for driver, rows in zip(self.drivers, self._rows, strict=True):
                pid, name = driver.process.pid, f"ProfilerStep#{self._number}"
                rows.append(annotation(name, self._step_ns, now, tid=pid))
                rows += [annotation("Optimizer.step#SGD.step", now - MS, now, tid=pid)] * trains
                rows += [kernel("gemm", now - 50 * MS, now - MS, launch_tid=pid)] * self._gpu
            self._number, self._step_ns = self._number + 1, now
            if now - self._shipped_ns >= 3 * SECOND:
                self._ship()
        return self

    def tell(self, kind, start_ns=None, **details):
        now, process = self._cluster.now, self.drivers[-1].process
        incident = Incident(kind, start_ns or now, now, kind, {"rank": process.rank} | details)
        self._cluster.add(Batch(process, NO_ROWS, now, incidents=(incident,)))
        return self

    def crash(self, cause="exception"):
        return self.tell("crash", cause=cause).end()

    def end(self):
        self._ship(final=True)
        if self._cluster.writer:
            self._cluster.writer.commit()
        return self

    def _ship(self, final=False, losses=()):
        now = self._shipped_ns = self._cluster.now
        for driver, rows in zip(self.drivers, self._rows, strict=True):
            digest = driver.ship(now, *rows, final=final, stacks=StackProgress(now)).digest
            said = tuple(digest.incidents) if digest else ()
            self._cluster.add(
                Batch(driver.process, NO_ROWS, now, NO_ROWS, losses, final, digest, incidents=said)
            )
            rows.clear()

    def lose(self, loss):
        self._ship(losses=(loss,))
        return self
