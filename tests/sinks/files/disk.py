"""The trace writer alone, for the tests of rolling and retention."""

import itertools

import numpy as np
from kinestream.sinks.chrome.file import Destination
from kinestream.sinks.chrome.rolling import RollingFiles
from kinestream.sinks.files.free_space import FreeSpace
from kinestream.stream.config.settings import Config
from kinestream.stream.config.trace_ids import TraceIds
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.losses import Ledger
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.runtime.observers import Observers

from tests.support import Traces

SECOND = 10**9
EPOCH_NS = 1_800_000_000 * SECOND


class Disk:
    """The trace writer alone, on the stream's own clock."""

    def __init__(self, folder, host="host", **options):
        self.said = []
        self.observers = Observers(lambda event: self.said.append(event.data.get("text")))
        self.config, self.ledger = Config(trace_dir=folder, **options), Ledger()
        space = FreeSpace(folder, self.config.reserve_mb)
        self.destination = Destination(folder, space, folder, ids=TraceIds().ids())
        self.writer = RollingFiles(
            self.config, self.destination, self.ledger, self.observers, live=False
        )
        space.deleters.append(self.writer.free)
        self._ids = itertools.count(1)
        self.processes = [
            Process(100 + rank, host, rank=rank, started_ns=EPOCH_NS) for rank in (0, 1)
        ]

    def write(self, at_s, count=1, rank=0, clock_s=None, length_s=0):
        end_ns = EPOCH_NS + round(at_s * SECOND) + np.arange(count)
        ids = list(itertools.islice(self._ids, count))
        start_ns = end_ns - round(length_s * SECOND)
        rows = Rows.of(
            kind=Kind.CPU_OP, name="op", id=ids, start_ns=start_ns, end_ns=end_ns, pid=100 + rank
        )
        clock_ns = EPOCH_NS + round((at_s if clock_s is None else clock_s) * SECOND)
        self.writer.write([Batch(self.processes[rank], rows, clock_ns)])

    def close(self):
        self.writer.close()
        self.observers.close()
        return Traces(self.config.trace_dir)


def ids_in(trace):
    return [event["args"]["External id"] for event in trace["traceEvents"] if event["ph"] == "X"]
