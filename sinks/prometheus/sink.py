"""Adds up the digests, and renders them off the loop."""

import time
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
import trio
from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.openmetrics import exposition as openmetrics

from ...stream.analysis.incidents.policy import is_users_own
from ...stream.analysis.incidents.tracker import describe_incident
from ...stream.analysis.tables.readings import COUNTER
from ...stream.analysis.tables.view import only_estimates
from ...stream.analysis.time.idle import UNOBSERVED
from ...stream.columns.table import Array
from ...stream.config.trace_ids import TraceIds
from ...stream.model.batch import Batch
from ...stream.model.digest import Digest
from ...stream.model.extent import CPU
from ...stream.model.incident import Incident
from ...stream.model.kinds import KIND_BY_LABEL, Kind
from ...stream.model.process import Process
from ...stream.model.tally import COUNT, NS, OTHER
from ...stream.runtime.control import Control
from ...stream.runtime.fanout import Outlet
from ...stream.runtime.status import Status
from .exposition import as_openmetrics, histograms, samples
from .families import ESTIMATED, FAMILIES, KERNELS, SPANS, Family
from .health import agent_metrics, job_metrics
from .processes import (
    OTHER_PROCESSES,
    ProcessMetrics,
    incident_counters,
    labels_of,
    render_processes,
)
from .series import SeriesTable
from .spans import SpanHistograms

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
EXPIRY_SECONDS = 300.0  # long enough for the last values to be scraped
# About how many series each takes, whatever names it has. A process also counts its incidents.
_AGENT_SERIES, _PROCESS_SERIES, _DEVICE_SERIES = 96, 52, 79
_ESTIMATE_SERIES = 13  # more for each device under a budget
_COUNTERS_SHARE = 0.02  # of the cap, for the job's own counters
_PROCESSES_SHARE = 0.65  # of the cap, at most
_OWN_COST = ProcessCollector(namespace="kinestream", registry=None)


class Metrics:
    def __init__(
        self,
        status: Status,
        control: Control,
        ids: TraceIds,
        max_series: int,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._status, self._control, self._ids = status, control, ids
        self._max_series, self._now = max_series, now
        self._counts: Counter[str] = Counter()
        self._tables = {family.name: SeriesTable(family) for family in FAMILIES}
        self._by_labels: dict[str, ProcessMetrics] = {}
        self._by_process: dict[Process, ProcessMetrics] = {}
        self._fixed_series, self._has_counters = 0, False
        self._spans = SpanHistograms(self._tables[SPANS.name])
        self._rendering = trio.CapacityLimiter(1)
        self._most_counters, self._taken_series = int(_COUNTERS_SHARE * max_series), 0
        self._reserve(_AGENT_SERIES)

    async def sink(self, batches: Outlet) -> None:
        async for batch in batches:
            self.add(batch)

    def add(self, batch: Batch) -> None:
        process = batch.process
        if len(batch) and not process.origin.is_summarised:
            counts = np.bincount(batch["kind"], minlength=len(Kind)).tolist()
            self._counts.update(dict(zip(KIND_BY_LABEL, counts, strict=True)))
        known = self._by_process.get(process)
        if known and known.ranks.get(process, process.rank) != process.rank:  # it has learned it
            self._end(process)
        if digest := batch.digest:
            for table in ("links", "activities") if process.origin.is_summarised else ("links",):
                if (table, CPU) in digest.tables:
                    self._counts.update(digest.tables[table, CPU].column(COUNT))
            if coverage := digest.tables.get(("coverage", CPU)):
                self._counts[UNOBSERVED] += coverage.column(COUNT).get(UNOBSERVED, 0)
            # Launchers and DataLoader workers come and go, and have little to show.
            if process in self._by_process or not process.helper or _has_news(digest):
                self._add(self._metrics_of(process), process, digest)
        for incident in batch.incidents:
            if not is_users_own(incident) and (metrics := self._counter_of(incident, process)):
                metrics.incidents[incident.type] += 1
        if batch.final:
            self._end(process)

    def _counter_of(self, incident: Incident, teller: Process) -> ProcessMetrics | None:
        """A crash is told once the other ranks have ended, which is after its own has."""
        named = describe_incident(teller, incident, 0)
        owner = Process(named.pid, named.host, rank=named.rank, key=0, origin=teller.origin)
        is_another = (named.pid, named.host) != (teller.pid, teller.host)
        own = self._by_labels.get(labels_of(owner)) if is_another else None
        return own or self._by_process.get(teller)

    def _end(self, process: Process) -> None:
        if metrics := self._by_process.pop(process, None):
            del metrics.living[process]
            metrics.ranks.pop(process, None)
            metrics.ended_at = self._now()

    def _add(self, metrics: ProcessMetrics, process: Process, digest: Digest) -> None:
        if ("coverage", CPU) in digest.tables and not metrics.is_sampled:
            self._start_estimates(metrics)
        estimates = only_estimates(digest.tables) if metrics.is_sampled else {}
        seen = dict.fromkeys(device for _, device in (*digest.tables, *digest.readings))
        host = {CPU: metrics.labels}
        devices = {device: self._device(metrics, device) for device in seen if device != CPU}
        for table in self._tables.values():
            family, source = table.family, table.family.source
            tallies = estimates if family.estimate_of else digest.tables
            for device, labels in (host if source.is_of_host else devices).items():
                tally = tallies.get((source.table, device))
                if tally and family is SPANS:
                    self._spans.add(labels, process, tally)
                elif tally:
                    table.add(labels, tally)
        metrics.add(process, digest, devices)
        self._has_counters |= bool(metrics.counters)
        taken = sum(table.named_series for table in self._small_tables)
        taken += self._most_counters * self._has_counters
        if taken != self._taken_series:
            self._taken_series = taken
            self._reserve(0)

    def _start_estimates(self, metrics: ProcessMetrics) -> None:
        for family in ESTIMATED:
            self._tables.setdefault(family.name, SeriesTable(family))
        metrics.is_sampled = True
        self._reserve(_ESTIMATE_SERIES * len(metrics.devices), metrics)
        # They are for the whole run, of which every op has been recorded until now.
        for family in ESTIMATED:
            for labels in metrics.devices.values():
                self._tables[family.name].continue_from(self._tables[family.estimate_of], labels)

    def _metrics_of(self, process: Process) -> ProcessMetrics:
        if process not in self._by_process:
            labels = labels_of(process)
            taken = self._by_labels[labels].living if labels in self._by_labels else ()
            own = process.job, process.started_ns
            if any((peer.job, peer.started_ns) != own for peer in taken):  # containers repeat pids
                labels = labels_of(process, f"/{process.key}")
            series = _PROCESS_SERIES + len(incident_counters())
            if labels not in self._by_labels and not self._has_room(series + _DEVICE_SERIES):
                labels = OTHER_PROCESSES
            if labels not in self._by_labels:
                self._by_labels[labels] = ProcessMetrics(labels)
                self._reserve(series, self._by_labels[labels])
            self._by_process[process] = self._by_labels[labels]
            self._by_labels[labels].living[process] = 0.0
        return self._by_process[process]

    def _device(self, metrics: ProcessMetrics, device: int) -> str:
        if device in metrics.devices:
            return metrics.devices[device]
        has_own = metrics.labels != OTHER_PROCESSES and (
            not metrics.devices or self._has_room(_DEVICE_SERIES)
        )
        key = device if has_own else CPU
        if key not in metrics.devices:
            metrics.devices[key] = f'device="{device if has_own else OTHER}",{metrics.labels}'
            self._reserve(_DEVICE_SERIES + _ESTIMATE_SERIES * metrics.is_sampled, metrics)
        return metrics.devices[key]

    def _has_room(self, series: int) -> bool:
        """Makes room, if ended processes hold some."""
        ended = [metrics for metrics in self._by_labels.values() if not metrics.living]
        ended.sort(key=lambda metrics: -metrics.ended_at)
        while self._fixed_series + series > _PROCESSES_SHARE * self._max_series:
            if not ended or not self._status.live:
                return False
            self._remove(ended.pop())
        return True

    def _reserve(self, series: int, owner: ProcessMetrics | None = None) -> None:
        self._fixed_series += series
        if owner:
            owner.series += series
        shares = round(sum(table.family.source.share for table in self._tables.values()), 6)
        left = max(self._max_series - self._fixed_series, 0)
        for table in self._small_tables:
            table.set_cap(int(left / shares * table.family.source.share) // table.family.series)
        kernels = self._tables[KERNELS.name]  # which get what the others leave
        kernels.set_cap(max(left - self._taken_series, 0) // kernels.family.series)

    @property
    def _small_tables(self) -> list[SeriesTable]:
        capped = (table for table in self._tables.values() if table.family.source.share)
        return [table for table in capped if table.family is not KERNELS]

    def _remove(self, metrics: ProcessMetrics) -> None:
        del self._by_labels[metrics.labels]
        for labels in (metrics.labels, *metrics.devices.values()):
            for table in self._tables.values():
                table.remove(labels)
        self._reserve(-metrics.series)

    def snapshot(self, is_openmetrics: bool = False) -> Callable[[], bytes]:
        """Returns a function that renders today's values, on any thread."""
        status = self._status
        if status.live and status.is_streaming:
            for metrics in list(self._by_labels.values()):
                if not metrics.living and self._now() > metrics.ended_at + EXPIRY_SECONDS:
                    self._remove(metrics)
        tables = [
            (table.family, *table.scrape(not status.is_streaming))
            for table in self._tables.values()
        ]
        rest = [
            *render_processes([*self._by_labels.values()], self._ids, self._most_counters),
            *agent_metrics(status, self._control.paused, self._ids, self._counts),
            *job_metrics(status, self._ids, self._max_series // 20),
        ]
        exemplars = self._spans.exemplars() if is_openmetrics else {}

        def render() -> bytes:
            lines = [line for table in tables for line in _render(*table, exemplars)]
            text = "".join([*lines, *rest])
            if is_openmetrics:
                end: bytes = openmetrics.generate_latest(_OWN_COST)  # type: ignore[no-untyped-call]
                return as_openmetrics(text).encode(errors="replace") + end
            return text.encode(errors="replace") + generate_latest(_OWN_COST)

        return render

    async def render(self, is_openmetrics: bool = False) -> bytes:
        async with self._rendering:
            return await trio.to_thread.run_sync(self.snapshot(is_openmetrics))


def _has_news(digest: Digest) -> bool:
    has_counters = any(name.startswith(COUNTER) for name, _ in digest.readings)
    has_work = any(device != CPU or table == "spans" for table, device in digest.tables)
    return bool(digest.incidents or digest.ending) or has_counters or has_work


def _render(
    family: Family, labels: list[str], values: Array, exemplars: dict[tuple[str, int], str]
) -> Iterator[str]:
    if family.bounds_ns is not None:
        own = exemplars if family is SPANS else None
        return histograms(family.name, family.help, family.bounds_ns, labels, values, own)
    column = values[:, NS] / 1e9 if family.column == NS else values[:, family.column]
    return samples(family.name, family.help, zip(labels, column.tolist(), strict=True))
