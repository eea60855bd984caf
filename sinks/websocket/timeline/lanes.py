"""Which line of the timeline an activity is drawn on."""

from enum import IntEnum
from typing import cast

import numpy as np

from ....stream.columns.intervals import groups
from ....stream.columns.table import Array
from ....stream.model.kinds import Kind
from ....stream.model.process import Process
from ....stream.model.rows import Rows
from ....stream.model.stacks import THREAD_LANES, WORKER_LANES
from ....stream.model.text import short_label
from ..messages import LaneInfo, LaneSort


class Sort(IntEnum):
    # Annotations end long after what they enclose. On a lane of their own they move nothing.
    ANNOTATIONS = 0
    WORK = 1
    OTHER = 2
    MARKS = 3
    COUNTER = 4


_SORTS = np.full(256, Sort.WORK, np.int64)
_SORTS[[Kind.USER_ANNOTATION, Kind.GPU_USER_ANNOTATION]] = Sort.ANNOTATIONS
_SORTS[[Kind.OTHER, Kind.OVERHEAD, Kind.CUDA_SYNC]] = Sort.OTHER
_SORTS[Kind.INSTANT], _SORTS[Kind.COUNTER] = Sort.MARKS, Sort.COUNTER
# A lane's id spells it out, so that threads which come and go leave nothing behind:
# its sort, its thread or stream, its device, and a slot for a foreign pid or a counter's name.
_TID_SHIFT, _DEVICE_SHIFT, _SLOT_SHIFT = 3, 36, 52
_TID_SPAN, _MAX_SLOTS = 1 << 33, 1 << 11


def device_of(lane: int) -> int:
    return (lane >> _DEVICE_SHIFT & 0xFFFF) - 1


class Lanes:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._slots: dict[int | str, int] = {}
        self._owners: list[int | str] = [process.pid]

    def _slot(self, owner: int | str) -> int:
        if owner not in self._slots and len(self._owners) < _MAX_SLOTS:
            self._slots[owner] = len(self._owners)
            self._owners.append(owner)
        return self._slots.get(owner, 0)

    def of(self, rows: Rows) -> Array:
        lanes: Array = (rows["tid"] & _TID_SPAN - 1) << _TID_SHIFT | _SORTS.take(rows["kind"])
        if "device" in rows.columns:
            lanes |= (rows["device"].astype(np.int64) + 1) << _DEVICE_SHIFT
        if len(foreign := (rows["pid"] != self._process.pid).nonzero()[0]):
            for pid, at in groups(rows["pid"].take(foreign)):
                lanes[foreign.take(at)] |= self._slot(pid) << _SLOT_SHIFT
        return lanes

    def of_counter(self, name: str, device: int) -> int | None:
        """The lane of a counter's series, or None once there are too many."""
        slot = self._slot(short_label(name))
        return slot << _SLOT_SHIFT | (device + 1) << _DEVICE_SHIFT | Sort.COUNTER if slot else None

    def describe(self, lane: int) -> LaneInfo:
        process, device = self._process, device_of(lane)
        sort = cast(LaneSort, Sort(lane & 7).name.lower())
        owner, tid = self._owners[lane >> _SLOT_SHIFT], lane >> _TID_SHIFT & _TID_SPAN - 1
        tid -= _TID_SPAN * (2 * tid >= _TID_SPAN)
        pid = owner if isinstance(owner, int) else process.pid
        if isinstance(owner, str):
            name = owner
        elif device >= 0:
            name = f"stream {tid}" if tid >= 0 else "all streams"
        else:
            name = process.thread_names.get((pid, tid)) or f"thread {tid}"
            if pid != process.pid:
                name = f"{process.pid_names.get(pid) or pid}: {name}"
        stack_of = tid - THREAD_LANES if THREAD_LANES <= tid < WORKER_LANES else None
        return LaneInfo(str(lane), sort, short_label(name), device, pid, tid, stack_of)
