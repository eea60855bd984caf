"""Kernel metrics for Prometheus, added up a column at a time and rendered off the loop."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import trio
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ..stream.batch import Batch
from ..stream.busy import BusyTime
from ..stream.fanout import Outlet
from ..stream.intervals import groups
from ..stream.kinds import GPU_WORK, Kind
from ..stream.memo import Memo
from ..stream.process import Process
from ..stream.rows import Array, Rows
from ..stream.session import Session
from ..stream.text import kernel_label, short_label

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BUCKETS_NS = np.array([4_000, 16_000, 64_000, 250_000, 10**6, 4 * 10**6, 16 * 10**6, 10**8, 10**9])
# A kernel takes 12 series and an op one, which makes about 10,000.
MAX_KERNELS = 700
MAX_OPS = 1200
MAX_PLACES = 256
OTHER = "other"
NO_OP = "none"


class Place(NamedTuple):
    """The labels that say where GPU work ran."""

    device: str
    rank: str
    process: str


_ELSEWHERE = Place(OTHER, OTHER, OTHER)


class _Series:
    """Rows of counters, one per place and name. Names past the cap share one row per place."""

    def __init__(self, label_of: Callable[[str], str], cap: int, width: int) -> None:
        self._label_of = label_of
        self._cap = cap
        self._slots: dict[tuple[Place, str], int] = {}
        self._by_name: dict[Place, Memo[str, int]] = {}
        self.counters = np.zeros((cap + MAX_PLACES + 1, width), np.int64)

    def slots(self, place: Place, names: Array) -> Array:
        if place not in self._by_name:
            self._by_name[place] = Memo(lambda name: self._slot(place, name), limit=4096)
        return self._by_name[place].column(names, np.intp)

    def _slot(self, place: Place, name: str) -> int:
        key = place, self._label_of(name)
        if key not in self._slots and len(self._slots) >= self._cap:
            key = place, OTHER
        return self._slots.setdefault(key, len(self._slots))

    def snapshot(self) -> list[tuple[list[str], list[int]]]:
        values = self.counters[: len(self._slots)].tolist()
        return [([label, *place], values[slot]) for (place, label), slot in self._slots.items()]


class Metrics:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._kinds = np.zeros(len(Kind), np.int64)
        self._kernels = _Series(kernel_label, MAX_KERNELS, len(BUCKETS_NS) + 2)
        self._ops = _Series(lambda op: short_label(op) if op else NO_OP, MAX_OPS, 1)
        self._busy_ns: dict[Place, int] = {}
        self._busy: dict[Process, dict[int, BusyTime]] = {}
        self._rendering = trio.CapacityLimiter(1)

    async def sink(self, batches: Outlet, _session: Session) -> None:
        async for batch in batches:
            self.add(batch)

    def add(self, batch: Batch) -> None:
        if len(batch):
            self._kinds += np.bincount(batch["kind"], minlength=len(Kind))
            work = batch.rows.only("kind", "name", "op", "start_ns", "end_ns", "device")
            work = work.where(work.is_kind(GPU_WORK))
            for device, at in groups(work["device"]):
                self._add_work(
                    batch.process, device, work if len(at) == len(work) else work.take(at)
                )
        if batch.final:
            self._busy.pop(batch.process, None)

    def _add_work(self, process: Process, device: int, work: Rows) -> None:
        place = Place(str(device), str(process.rank), str(process.pid))
        if place not in self._busy_ns and len(self._busy_ns) >= MAX_PLACES:
            place = _ELSEWHERE
        devices = self._busy.setdefault(process, {})
        busy = devices.get(device) or devices.setdefault(device, BusyTime())
        before_ns = busy.total_ns
        busy.add(work["start_ns"], work["end_ns"])
        self._busy_ns[place] = self._busy_ns.get(place, 0) + busy.total_ns - before_ns

        durations = work["end_ns"] - work["start_ns"]
        np.add.at(self._ops.counters.ravel(), self._ops.slots(place, work["op"]), durations)
        is_kernel, counters = work["kind"] == Kind.KERNEL, self._kernels.counters
        rows = self._kernels.slots(place, work["name"][is_kernel]) * counters.shape[1]
        np.add.at(counters.ravel(), rows, durations[is_kernel])
        np.add.at(counters.ravel(), rows + 1 + BUCKETS_NS.searchsorted(durations[is_kernel]), 1)

    async def render(self) -> bytes:
        async with self._rendering:
            return await trio.to_thread.run_sync(generate_latest, self.snapshot())

    def snapshot(self) -> "_Snapshot":
        session = self._session
        return _Snapshot(
            kernels=self._kernels.snapshot(),
            ops=self._ops.snapshot(),
            busy_ns=dict(self._busy_ns),
            kinds=self._kinds.tolist(),
            # At zero from the start, so that `increase` sees the first drop.
            dropped={(outlet.stage, "queue_full"): 0 for outlet in session.outlets}
            | session.ledger.counts(),
            gpu_lag_ns={
                (str(p.rank), str(p.pid)): p.gpu_lag_ns
                for p in session.processes
                if p.gpu_status == "on"
            },
            info=session.ids() | {"simulated": str(session.simulated).lower()},
        )


@dataclass(eq=False)
class _Snapshot(Collector):
    kernels: list[tuple[list[str], list[int]]]
    ops: list[tuple[list[str], list[int]]]
    busy_ns: dict[Place, int]
    kinds: list[int]
    dropped: dict[tuple[str, str], int]
    gpu_lag_ns: dict[tuple[str, str], int]
    info: dict[str, str]

    def collect(self) -> Iterator[Metric]:
        yield self._histogram()
        yield _family(
            CounterMetricFamily(
                "kinestream_op_gpu_seconds",
                "GPU time by the op that launched it.",
                labels=["op", *Place._fields],
            ),
            ((labels, total_ns / 1e9) for labels, (total_ns,) in self.ops),
        )
        yield _family(
            CounterMetricFamily(
                "kinestream_gpu_busy_seconds", "Time with work on any stream.", labels=Place._fields
            ),
            ((place, total_ns / 1e9) for place, total_ns in self.busy_ns.items()),
        )
        yield _family(
            CounterMetricFamily("kinestream_activities", "Activities by kind.", labels=["kind"]),
            (([kind.label], self.kinds[kind]) for kind in Kind),
        )
        yield _family(
            CounterMetricFamily(
                "kinestream_dropped", "Activities not delivered.", labels=["stage", "reason"]
            ),
            self.dropped.items(),
        )
        yield _family(
            GaugeMetricFamily(
                "kinestream_gpu_lag_seconds",
                "Age of the oldest buffer that CUPTI holds.",
                labels=["rank", "process"],
            ),
            ((labels, lag_ns / 1e9) for labels, lag_ns in self.gpu_lag_ns.items()),
        )
        yield _family(
            GaugeMetricFamily(
                "kinestream_session_info", "The session's identity.", labels=list(self.info)
            ),
            [(self.info.values(), 1)],
        )

    def _histogram(self) -> Metric:
        family = HistogramMetricFamily(
            "kinestream_kernel_duration_seconds",
            "Kernel durations.",
            labels=["kernel", *Place._fields],
        )
        bounds = [*(str(bound / 1e9) for bound in BUCKETS_NS.tolist()), "+Inf"]
        for labels, (total_ns, *counts) in self.kernels:
            buckets = list(zip(bounds, np.cumsum(counts).tolist(), strict=True))
            family.add_metric(labels, buckets, total_ns / 1e9)
        return family


def _family(
    family: CounterMetricFamily | GaugeMetricFamily, samples: Iterable[tuple[Iterable[str], float]]
) -> Metric:
    for labels, value in samples:
        family.add_metric(list(labels), value)
    return family
