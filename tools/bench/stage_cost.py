"""Single stages of the agent, on what a real collector has sent."""

import sys
import time
from collections.abc import Callable, Iterator
from subprocess import check_output

import numpy as np
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from ...sinks.prometheus.sink import Metrics
from ...sources.collector.decoder import Decoder
from ...sources.collector.frames import RawShipment
from ...stream.analysis.analyser import DIGEST_NS, DIGEST_ROWS
from ...stream.analysis.tables.sums import sum_activities
from ...stream.config.settings import Config
from ...stream.config.trace_ids import TraceIds
from ...stream.link.correlator import Correlator
from ...stream.model.batch import Batch, Shipment
from ...stream.model.digest import Digest
from ...stream.model.kinds import Kind
from ...stream.model.process import COLLECTOR, Process
from ...stream.model.rows import NO_ROWS, Rows
from ...stream.model.tally import BUCKETS_NS
from ...stream.runtime.control import Control
from ...stream.runtime.status import Status
from ..agent.memory import keep_freed_memory
from .feed import record
from .figures import medians, show
from .load import REAL_RATE, Made

_CUPTI_RECORDS_PER_ACTIVITY = 5 / 6  # a launch has two calls, their two ids and a kernel


def decoded(shipments: list[RawShipment]) -> Iterator[Shipment]:
    decoder = Decoder(Process(1, started_ns=0, origin=COLLECTOR), print)
    return (decoder.decode(raw, raw.watermark_ns) for raw in shipments)


def _cpu_ns(work: Callable[[], object]) -> int:
    began_ns = time.thread_time_ns()
    work()
    return time.thread_time_ns() - began_ns


def _linked(shipments: list[RawShipment]) -> Iterator[Rows]:
    return map(Correlator().feed, decoded(shipments))


def _decoding(size: str, shipments: list[RawShipment], made: Made) -> None:
    monitor = [sys.executable, "-m", f"{__package__}.monitor_peer"]
    agent_ns, peer_rate = medians(
        (_cpu_ns(lambda: sum(map(len, _linked(shipments)))), float(check_output(monitor)))
        for _ in range(3)
    )
    records = made.activities * _CUPTI_RECORDS_PER_ACTIVITY
    rate = records * 1e9 / (agent_ns + made.collector_ns)
    peer = "torch's monitor", peer_rate
    show(f"CUPTI records to linked batches, {size}", rate, "/s", peer, at_least=20 * peer_rate)
    show("  the agent's time for each", agent_ns / records, "ns")


def _observe_ns() -> float:
    histogram = Histogram("peer", "", ["kernel"], registry=None)

    def observe() -> None:
        for number in range(20_000):
            histogram.labels(str(number % 400)).observe(1e-5)

    return _cpu_ns(observe) / 20_000


def _sink() -> Metrics:
    return Metrics(Status(), Control(Config().collection), TraceIds(), Config.max_series)


def _metrics(size: str, shipments: list[RawShipment], made: Made, rate: int) -> None:
    """The sums by name, which all answers share, and then the sink."""
    stretches: list[list[Rows]] = [[]]
    for rows in _linked(shipments):
        if sum(map(len, stretches[-1])) >= min(DIGEST_ROWS, rate * DIGEST_NS / 1e9):
            stretches.append([])
        stretches[-1].append(rows)
    metrics, process = _sink(), Process(1)

    def count() -> None:
        for parts in stretches:
            for rows in parts:
                metrics.add(Batch(process, rows, 0))
            metrics.add(
                Batch(process, NO_ROWS, 0, digest=Digest(0, 0, sum_activities(parts).tables))
            )

    ours_ns, peer_ns = medians((_cpu_ns(count) / made.activities, _observe_ns()) for _ in range(7))
    show(f"metrics work per activity, {size}", ours_ns, "ns", ("observe()", peer_ns), at_most=100)


def _scrape() -> None:
    metrics, names = _sink(), [f"kernel_{n}<{'Tile, ' * 50}>" for n in range(10_000)]
    times = {"start_ns": np.arange(len(names)), "end_ns": 10**6}
    rows = Rows.of(kind=Kind.KERNEL, name=names, op=names, annotation=names, device=0, **times)
    for rank in range(8):
        digest = Digest(0, 0, sum_activities([rows]).tables)
        metrics.add(Batch(Process(rank, rank=rank), NO_ROWS, 0, digest=digest))
    series = sum(not line.startswith(b"#") for line in metrics.snapshot()().splitlines())
    registry = CollectorRegistry()
    peer = Histogram("peer", "", ["kernel"], registry=registry, buckets=BUCKETS_NS.tolist())
    for name in names[: series // (len(BUCKETS_NS) + 4)]:
        peer.labels(name[:96])
    works = (lambda: metrics.snapshot()(), lambda: generate_latest(registry))
    ours_ms, peer_ms = medians([_cpu_ns(work) / 1e6 for work in works] for _ in range(7))
    measure = f"a scrape at the cap, of {series:,} series"
    show(measure, ours_ms, "ms", ("prometheus-client", peer_ms), at_most=100)


def stage_cost() -> None:
    keep_freed_memory()
    for size, rate, seconds in (("large batches", 600_000, 4), ("small batches", REAL_RATE, 10)):
        _, shipments, made = record(rate=rate, seconds=seconds)
        _decoding(size, shipments, made)
        _metrics(size, shipments, made, rate)
    _scrape()
