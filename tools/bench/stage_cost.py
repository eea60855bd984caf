"""Single stages of the agent, on what a real collector has sent."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from ...sinks.prometheus.sink import Metrics
from ...stream.analysis.analyser import DIGEST_NS, DIGEST_ROWS
from ...stream.analysis.tables.sums import sum_activities
from ...stream.config.settings import Config
from ...stream.config.trace_ids import TraceIds
from ...stream.link.correlator import Correlator
from ...stream.model.batch import Batch
from ...stream.model.digest import Digest
from ...stream.model.kinds import Kind
from ...stream.model.process import Process
from ...stream.model.rows import NO_ROWS, Rows
from ...stream.model.tally import BUCKETS_NS
from ...stream.runtime.control import Control
from ...stream.runtime.status import Status
from ..agent.memory import keep_freed_memory
from .agent_cost import REAL_RATE
from .harness import Bench, Result
from .recording import Recording, record

_CUPTI_RECORDS_PER_ACTIVITY = 5 / 6  # a launch has two calls, their two ids and a kernel


def _cpu_ns(work: Callable[[], object]) -> int:
    began_ns = time.thread_time_ns()
    work()
    return time.thread_time_ns() - began_ns


def _linked(recording: Recording) -> Iterator[Rows]:
    return map(Correlator().feed, recording.shipments())


def _monitor_rate() -> float:
    command = [sys.executable, "-m", f"{__package__}.monitor_peer"]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE)
    return float(json.loads(done.stdout))


def _decoding(size: str, recording: Recording) -> Result:
    runs = [(_cpu_ns(lambda: sum(map(len, _linked(recording)))), _monitor_rate()) for _ in range(3)]
    agent_ns, peer_rate = map(statistics.median, zip(*runs, strict=True))
    records = recording.made * _CUPTI_RECORDS_PER_ACTIVITY
    rate = records * 1e9 / (agent_ns + recording.collector_ns)
    return Result(
        *(f"CUPTI records to linked batches, {size}", rate, "/s", "torch's monitor", peer_rate),
        f"collector {recording.collector_ns / records:.0f} ns, agent {agent_ns / records:.0f} ns",
        ("at least 20x", rate >= 20 * peer_rate),
    )


def _observe_ns() -> float:
    histogram = Histogram("peer", "", ["kernel"], registry=None)

    def observe() -> None:
        for number in range(20_000):
            histogram.labels(str(number % 400)).observe(1e-5)

    return _cpu_ns(observe) / 20_000


def _sink() -> Metrics:
    return Metrics(Status(), Control(Config().collection), TraceIds(), Config.max_series)


def _metrics(size: str, recording: Recording, rate: int) -> Result:
    """The sums by name, which all answers share, and then the sink."""
    stretches: list[list[Rows]] = [[]]
    for rows in _linked(recording):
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

    runs = [(_cpu_ns(count) / recording.made, _observe_ns()) for _ in range(7)]
    ours, peers = map(statistics.median, zip(*runs, strict=True))
    measure = f"metrics work per activity, {size}"
    return Result(measure, ours, "ns", "observe()", peers, target=("at most 100", ours <= 100))


def _scrape() -> Result:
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
    runs = [[_cpu_ns(work) / 1e6 for work in works] for _ in range(7)]
    ours, peers = map(statistics.median, zip(*runs, strict=True))
    measure = f"a scrape at the cap, of {series:,} series"
    return Result(measure, ours, "ms", "prometheus-client", peers, target=("under 100", ours < 100))


def stage_cost(bench: Bench) -> Iterator[Result]:
    keep_freed_memory()
    for size, rate, seconds in (("large batches", 600_000, 4), ("small batches", REAL_RATE, 10)):
        recording = record(bench.standin, rate=rate, seconds=seconds)
        yield _decoding(size, recording)
        yield _metrics(size, recording, rate)
    yield _scrape()
