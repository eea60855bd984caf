"""Made-up activities, fed to the analysis with no process and no clock."""

from kinestream.sinks.prometheus.sink import Metrics
from kinestream.stream.analysis.analyser import Analyser
from kinestream.stream.config.settings import Config
from kinestream.stream.config.trace_ids import TraceIds
from kinestream.stream.model.batch import Batch, Shipment
from kinestream.stream.model.digest import Cut, merge_digests
from kinestream.stream.model.extent import DevicePeriod, Extent
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.process import COLLECTOR, Process
from kinestream.stream.model.rows import NO_ROWS, Rows
from kinestream.stream.recording.exact import accounted
from kinestream.stream.runtime.control import Control
from kinestream.stream.runtime.status import Status

MS, SECOND = 10**6, 10**9


def span(name, start, end, kind=Kind.CPU_OP, tid=1, **more):
    return Rows.of(kind=kind, name=name, start_ns=start, end_ns=end, tid=tid, pid=1, **more)


def annotation(name, start, end, **more):
    return span(name, start, end, Kind.USER_ANNOTATION, **more)


def kernel(name, start, end, launch=None, kind=Kind.KERNEL, **more):
    more = {"device": 0, "launch_tid": 1, "tid": 7} | more
    return span(name, start, end, kind, launch_ns=start if launch is None else launch, **more)


class Driver:
    def __init__(self, process=None, **options):
        self.process = process or Process(1, origin=COLLECTOR)
        config = Config(**options)
        self.analyser = Analyser(self.process, config.hang_seconds, config.slow_step_factor)
        self.batches = []

    def ship(self, at, *rows, open_spans=(), final=False, losses=(), blind=False, **more):
        """Returns the batch, with its digest if one was due."""
        rows, spans = Rows.concat(rows), Rows.concat(open_spans)
        shipment = Shipment(self.process, rows, **{"clock_ns": at, "steady_ns": at} | more)
        digest = self.analyser.feed(
            Batch(self.process, rows, at, spans, losses, final), shipment, blind
        )
        self.batches.append(Batch(self.process, NO_ROWS, at, final=final, digest=digest))
        return self.batches[-1]

    @property
    def digests(self):
        return [batch.digest for batch in self.batches if batch.digest]

    @property
    def total(self):
        return merge_digests(self.digests)

    def table(self, name, device=0):
        return {key: ns for key, ns in self.total.tables[name, device].column().items() if ns}


def metrics_sink(status=None, max_series=Config.max_series, **more):
    return Metrics(status or Status(), Control(Config().collection), TraceIds(), max_series, **more)


def tables_between(process, parts, from_ns, to_ns, devices):
    """As a selection has them, of a process whose devices count all that time."""
    extent = Extent(tuple(DevicePeriod(device, from_ns, to_ns) for device in devices))
    return accounted(process, Cut((from_ns, to_ns), extent), parts).tables
