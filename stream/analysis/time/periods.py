"""Learns when each device's time counts."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from ...columns.intervals import groups
from ...columns.table import Array
from ...link.steps import STEP_TID
from ...model.digest import Cut
from ...model.extent import CPU, DevicePeriod
from ...model.process import Process
from ...model.rows import FOREVER, NO_TIME, Rows
from ...model.stacks import samples_in


class Periods:
    """A GPU counts from its first work, or that work's step, and the host from its first span."""

    def __init__(self, process: Process, cut: Cut | None) -> None:
        self._cut, self._is_known = cut, bool(cut and cut.extent)
        self._closed = list(cut.extent.periods) if cut and cut.extent else []
        self._open = {} if cut else dict(process.gpu_starts_ns)  # since when, by device
        self._earliest_end_ns = process.gpu_end_ns or NO_TIME
        self._is_live = process.origin.has_heartbeat
        self._has_had_gpu = self._has_ended = False
        if process.origin.has_only_stacks:  # no span will say where its time begins
            self._open[CPU] = process.started_ns

    @property
    def open_gpus(self) -> list[int]:
        return [device for device in self._open if device != CPU]

    def see(self, work: Rows, spans: Rows, open_spans: Rows, done_ns: int) -> int:
        """Returns `done_ns`, or an earlier time if the first GPU work of all has come late."""
        if self._is_known:
            return done_ns
        firsts = {device: work["start_ns"].take(at) for device, at in groups(work["device"])}
        if not self._has_ended and len(starts := self._host_starts(spans, open_spans)):
            firsts[CPU] = starts
        starts_ns = {
            device: self._cut.period[0] if self._cut else int(own.min())
            for device, own in firsts.items()
        }
        if len(work) and not self._has_had_gpu:
            self._has_had_gpu = True
            done_ns = min(done_ns, *(ns for device, ns in starts_ns.items() if device != CPU))
        for device, start_ns in starts_ns.items():
            self._open[device] = min(self._open.get(device, FOREVER), max(start_ns, done_ns))
        return done_ns

    def see_stacks(self, parts: list[Rows]) -> None:
        """Plain Python has no span to say where its time begins. Call this after `see`."""
        if self._is_live and not (self._open or self._closed or self._is_known or self._has_ended):
            if len(starts := Rows.concat(map(samples_in, parts))["start_ns"]):
                self._open[CPU] = int(starts.min())

    def _host_starts(self, spans: Rows, open_spans: Rows) -> Array:
        """A step of ours is known only at its end, so it counts only if nothing began in it."""
        starts = np.concatenate(
            [own["start_ns"][own["tid"] != STEP_TID] for own in (spans, open_spans)]
        )
        first_ns = starts.min(initial=self._open.get(CPU, FOREVER))
        return np.append(starts, spans["start_ns"][spans["end_ns"] < first_ns])

    def close(self, at_ns: int, with_host: bool) -> None:
        if with_host:
            at_ns = max(at_ns, self._earliest_end_ns)
        for device in [*self._open] if with_host else self.open_gpus:
            self._closed.append(DevicePeriod(device, self._open.pop(device), at_ns))
        if not with_host:
            self._open.setdefault(CPU, at_ns)
        self._has_ended |= with_host

    def until(self, until_ns: int) -> tuple[DevicePeriod, ...]:
        every = [*self._closed, *(DevicePeriod(*since, FOREVER) for since in self._open.items())]
        from_ns, to_ns = self._cut.period if self._cut else (-FOREVER, FOREVER)
        clipped = (
            DevicePeriod(device, max(start_ns, from_ns), min(end_ns, until_ns, to_ns))
            for device, start_ns, end_ns in every
        )
        return tuple(period for period in clipped if period.start_ns < period.end_ns)

    def forget(self, until_ns: int) -> None:
        self._closed = [period for period in self._closed if period.end_ns > until_ns]

    def windows(
        self, from_ns: int, to_ns: int, more_edges: Iterable[int]
    ) -> Iterator[tuple[int, int, list[int]]]:
        """This time, cut wherever the devices that count change, each part with those."""
        periods = self.until(to_ns)
        edges = {*more_edges, *(edge for period in periods for edge in period[1:])}
        inner = sorted(edge for edge in edges if from_ns < edge < to_ns)
        for start_ns, end_ns in itertools.pairwise([from_ns, *inner, to_ns]):
            devices = {device for device, since, until in periods if since <= start_ns < until}
            yield start_ns, end_ns, sorted(devices - {CPU} or devices)
