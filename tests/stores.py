"""Writes a store with no agent, and reads one as its users do."""

import duckdb
from kinestream.sinks.store.drafts import Drafts
from kinestream.sinks.store.writer import StoreWriter
from kinestream.stream.config.trace_ids import TraceIds
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.losses import Ledger, Loss
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.runtime.observers import Observers

from .activities import MS, SECOND, Driver, annotation, kernel, span

START = 1_735_095_600 * SECOND  # 2024-12-25 03:00:00 UTC


class Job:
    """Steps of a load and some kernels, through the real analysis, into a store."""

    def __init__(self, folder, quota_mb=1000, space=None, start=START, pid=1, **process):
        self.ledger, self.now, self.number, self.made = Ledger(), start, 1, 0
        self.process = Process(pid, started_ns=start, trace_ids=TraceIds().ids(), **process)
        self._driver = Driver(self.process)
        drafts = Drafts(folder / "store", space)
        self.writer = StoreWriter(drafts, quota_mb * 1e6, self.ledger, Observers())

    def steps(self, count, load_ms=10, kernels=9, commit=True, final=False):
        parts, each = [], 90 * MS // kernels
        for _ in range(count):
            loaded = self.now + load_ms * MS
            starts = [loaded + at * each + hash((loaded, at)) % 999 for at in range(kernels)]
            ends = [start + each // 2 + hash((start, 1)) % 999 for start in starts]
            parts += [
                annotation("load_batch", self.now, loaded),
                span("aten::mm", [at - 99 for at in starts], starts),
                kernel("gemm", starts, ends, op="aten::mm"),
                annotation(f"ProfilerStep#{self.number}", self.now, loaded + 90 * MS),
            ]
            self.now, self.number = loaded + 90 * MS, self.number + 1
        rows = Rows.concat(parts)
        digest = self._driver.ship(self.now, rows, final=final).digest
        self._driver.batches.clear()
        said = tuple(digest.incidents) if digest else ()
        self.writer.add(
            Batch(self.process, rows, self.now, final=final, digest=digest, incidents=said)
        )
        self.made += len(rows)
        if commit:
            self.writer.commit()
        return self

    def lose(self, stage, reason, count):
        loss = Loss(stage, reason, count, self.now - MS, self.now)
        self.writer.add(Batch(self.process, Rows(), self.now, losses=(loss,)))


def sql(folder, query):
    """Tables are named as in the manual's views."""
    with duckdb.connect(config={"threads": 1}) as connection:
        for table in (folder / "store").glob("[a-z]*"):
            if any(table.glob("*.parquet")):
                connection.read_parquet(f"{table}/*.parquet").create_view(table.name)
        return connection.sql(query).fetchall()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
