"""The peak of allocated memory, and the ops that had allocated what was held then."""

from collections import Counter
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from ...columns.intervals import flatten_outermost, groups, innermost
from ...columns.table import Array
from ...model.digest import Tables
from ...model.extent import CPU
from ...model.kinds import POINTS, Kind
from ...model.rows import NO_ROWS, Rows
from ...model.tally import Tally, merge
from ...model.text import short_label
from ..tables.classify import Role
from ..tables.readings import ALLOCATOR
from ..tables.sums import gather

_EVENT = "[memory]"  # Kineto's, under `profile_memory`
_MOST_BLOCKS, _MOST_DEVICES, _OPS_NAMED = 1 << 18, 64, 8
_Bytes = Annotated[int, msgspec.Meta(gt=-(1 << 50), lt=1 << 50)]


class _Change(msgspec.Struct):
    total: _Bytes = msgspec.field(name="Total Allocated")
    size: _Bytes = msgspec.field(name="Bytes")
    address: int = msgspec.field(name="Addr")
    device_type: int = msgspec.field(name="Device Type", default=0)  # 0 is the CPU
    device: int = msgspec.field(name="Device Id", default=0)


class _Reading(msgspec.Struct):
    total: _Bytes = msgspec.field(name="allocated bytes")


_change, _reading = msgspec.json.Decoder(_Change).decode, msgspec.json.Decoder(_Reading).decode


class Peak(NamedTuple):
    """As JSON, it is a name in the table. Its bytes and its time are that name's `longest`."""

    device: int
    ops: list[tuple[str, int]] | None  # the bytes of each. None if only totals were sampled

    def row(self, size: int, at_ns: int) -> Tally:
        name = msgspec.json.encode(self).decode()
        return Tally([name], np.array([[1, size]]), np.array([[size, at_ns]]))


class _Device:
    def __init__(self, number: int) -> None:
        self._number = number
        self._blocks: dict[int, tuple[str, int]] = {}  # by address
        self._held = Counter[str]()
        self._peak = 0, 0  # its bytes and its time
        self._ops: list[tuple[str, int]] | None = None  # at the peak

    def add(self, change: _Change, op: str, at_ns: int) -> None:
        if self._ops is None and change.total <= self._peak[0]:
            self._ops = self._heaviest()  # only once it has stopped rising
        if freed := self._blocks.pop(change.address, None):
            self._held[freed[0]] -= freed[1]
        if change.size > 0 and len(self._blocks) < _MOST_BLOCKS:
            self._blocks[change.address] = op, change.size
            self._held[op] += change.size
        if change.total > self._peak[0]:
            self._peak, self._ops = (change.total, at_ns), None

    def _heaviest(self) -> list[tuple[str, int]]:
        self._held = +self._held
        return [(short_label(op), size) for op, size in self._held.most_common(_OPS_NAMED)]

    def take(self) -> list[Tally]:
        (size, at_ns), self._peak = self._peak, (0, 0)
        ops = self._heaviest() if self._ops is None else self._ops
        return [Peak(self._number, ops).row(size, at_ns)] if size else []


class MemoryPeaks:
    """Of one process."""

    def __init__(self) -> None:
        self._devices: dict[int, _Device] = {}

    def add(self, parts: list[Rows], spans: Rows, open_spans: Rows = NO_ROWS) -> Tables:
        """The peaks among these activities. The spans have a `role`."""
        points = gather(parts, POINTS, "name", "start_ns", "tid", "device", "metadata")
        if not len(points):
            return {}
        peaks = _sampled(points.where(points["name"] == ALLOCATOR))
        if len(events := points.where(points["name"] == _EVENT)):
            self._follow(events, Rows.concat([spans, open_spans]))
            peaks += (row for device in self._devices.values() for row in device.take())
        return {("peak_memory", CPU): merge(peaks)} if peaks else {}

    def _follow(self, events: Rows, spans: Rows) -> None:
        events = events.sorted_by("start_ns")
        events = events.replace(op=_outermost_ops(events, spans))
        for members, op, at_ns in events.tuples("metadata", "op", "start_ns"):
            try:
                change = _change(b"{%b}" % members)
            except msgspec.DecodeError:
                continue
            number = change.device if change.device_type else CPU
            if number not in self._devices and len(self._devices) < _MOST_DEVICES:
                self._devices[number] = _Device(number)
            if device := self._devices.get(number):
                device.add(change, op, at_ns)


def _sampled(readings: Rows) -> list[Tally]:
    peaks = []
    for device, members, at_ns in readings.tuples("device", "metadata", "start_ns"):
        try:
            size = _reading(b"{%b}" % members).total
        except msgspec.DecodeError:
            continue
        if size > 0 and device >= 0:
            peaks.append(Peak(device, None).row(size, at_ns))
    return peaks


def _outermost_ops(events: Rows, spans: Rows) -> Array:
    """The op that the user called says more than the `aten::empty` inside it."""
    names = np.full(len(events), "", object)
    if len(spans):
        spans = spans.where(
            (spans["kind"] == Kind.CPU_OP.value) & (spans["role"] != Role.STEP.value)
        )
    for tid, at in groups(events["tid"]):
        if len(ops := spans.where(spans["tid"] == tid)):
            starts, ends, own = flatten_outermost(ops["start_ns"], ops["end_ns"])
            found = innermost(starts, ends, events["start_ns"].take(at))
            names[at[found >= 0]] = ops["name"].take(own.take(found[found >= 0]))
    return names


def peaks_in(table: Tally | None) -> list[tuple[Peak, int, int]]:
    """Each device's highest, with its bytes and its time."""
    if not table or table.longest is None:
        return []
    found: dict[int, tuple[Peak, int, int]] = {}
    rows = zip(table.names, table.longest.tolist(), strict=True)
    for name, (size, at_ns) in sorted(rows, key=lambda row: row[1][0]):
        try:
            peak = msgspec.json.decode(name, type=Peak)
        except msgspec.DecodeError:  # the lower ones, added up
            continue
        found[peak.device] = peak, size, at_ns
    return [found[device] for device in sorted(found)]
