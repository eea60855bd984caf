"""Follows a process's memory from step to step, on the host and on each GPU."""

import bisect
from collections import defaultdict, deque
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from ...model.digest import Digest
from ...model.extent import CPU
from ...model.host import LIMITS, MEMORY, Limit, Memory, records_in
from ...model.kinds import Kind
from ...model.metadata import whole
from ...model.process import Process
from ...model.rows import NO_TIME, Rows
from ..tables.readings import ALLOCATOR
from ..tables.sums import gather
from .growth import Growth, Trend

_MOST_WAITING, _MOST_STEPS, _MOST_GPUS = 4096, 4096, 64
_SECOND = 10**9
_RECENT_NS = 10 * _SECOND
# Tensors are counted at any moment of a step. Of this many readings, one is likely between steps.
_READINGS_FOR_A_FLOOR = 30
_SIZE_LIMITS = "RLIMIT_AS", "RLIMIT_DATA"


class Size(Enum):
    USED = "on the host by the process itself, and on a GPU by its tensors"
    MAPPED = "its address space, or what its allocator has reserved on a GPU"
    WORKERS = "used by its DataLoader workers"
    WORKERS_MAPPED = "their address spaces"
    FLOOR = "the lowest of many readings of its tensors"
    TAKEN = "the negative of what is free on the host or in the cgroup, whoever has taken it"


class Growing(NamedTuple):
    """Memory that grows, and the limit that it will reach first."""

    growth: Growth
    holder: str  # "process", "workers" or "address space"
    is_new_memory: bool  # and not the filling of something that was allocated before
    limit_name: str = ""  # empty if no limit is known
    limit_bytes: int | None = None
    seconds_left: float | None = None
    used_share: float = 0  # of the room that there was when it began


class MemoryWatch:
    def __init__(self, process: Process) -> None:
        self.growing: dict[int, Growing] = {}  # by device, as of the latest step
        self.steps = 0  # so far
        self._process = process
        self._trends = defaultdict[tuple[int, Size | str], Trend](Trend)
        self._waiting: deque[tuple[int, int, Size | str, int]] = deque(maxlen=_MOST_WAITING)
        self._step_ends: deque[int] = deque(maxlen=_MOST_STEPS)
        self._limits: dict[str, Limit] = {}
        self._gpus = defaultdict[int, _Gpu](_Gpu)
        self._now_ns = NO_TIME

    def host_growth(self) -> Growth | None:
        """If the host's memory was growing just now: in the last 10 s, or the last two steps."""
        if not (found := self.growing.get(CPU)) or found.holder == "address space":
            return None
        growth = found.growth
        step_ns = (growth.end_ns - growth.start_ns) // growth.steps
        return growth if self._now_ns - growth.end_ns <= max(_RECENT_NS, 2 * step_ns) else None

    def start_over(self) -> None:
        self._trends.clear()
        self._waiting.clear()
        self._step_ends.clear()
        self.growing = {}

    def add(self, digest: Digest, parts: list[Rows]) -> None:
        self._now_ns = digest.end_ns
        if (f"{MEMORY}/bytes", CPU) in digest.readings:
            self._read_host(parts)
        self._read_gpus(digest)
        for step in digest.steps:
            if step.number:
                self._step_ends.append(step.end_ns)
                self.steps += 1
            else:  # it holds the start-up
                later = [waiting for waiting in self._waiting if waiting[0] > step.end_ns]
                self._waiting = deque(later, _MOST_WAITING)
        for device in self._place_in_steps() if digest.steps and self._step_ends else ():
            self.growing.pop(device, None)
            if found := self._on_host() if device == CPU else self._on_gpu(device):
                self.growing[device] = found

    def _read_host(self, parts: list[Rows]) -> None:
        counters = gather(
            parts, frozenset({Kind.COUNTER}), *("name", "category", "metadata", "start_ns")
        )
        for at_ns, memory in records_in(counters, MEMORY, Memory):
            sizes = {Size.USED: memory.used_bytes, Size.MAPPED: memory.mapped_bytes}
            sizes[Size.WORKERS] = memory.worker_bytes
            sizes[Size.WORKERS_MAPPED] = memory.worker_mapped_bytes
            self._waiting += ((at_ns, CPU, *size) for size in sizes.items())
        self._limits = {}
        for name, counter in LIMITS.items():
            for at_ns, limit in records_in(counters, counter, Limit):
                self._limits[name] = limit
                if name in _SIZE_LIMITS:
                    self._waiting.append((at_ns, CPU, name, limit.limit_bytes - limit.free_bytes))
                else:
                    self._waiting.append((at_ns, CPU, Size.TAKEN, -limit.free_bytes))

    def _read_gpus(self, digest: Digest) -> None:
        for (name, device), value in digest.readings.items():
            if name in _Gpu.READINGS and 0 <= device < _MOST_GPUS and 0 <= value < 1 << 50:
                self._gpus[device].latest[name] = int(value)
        for device, gpu in self._gpus.items():
            self._waiting += ((digest.end_ns, device, *size) for size in gpu.sizes(digest.end_ns))

    def _place_in_steps(self) -> set[int]:
        """Gives each reading to the step that it was taken in. Returns the devices with news."""
        ends, devices = list(self._step_ends), set()
        waiting, self._waiting = self._waiting, deque(maxlen=_MOST_WAITING)
        for reading in waiting:
            at_ns, device, key, size = reading
            if (at := bisect.bisect_left(ends, at_ns)) == len(ends):
                self._waiting.append(reading)
            else:
                self._trends[device, key].add(self.steps - len(ends) + at + 1, ends[at], size)
                devices.add(device)
        return devices

    def _growth(self, device: int, key: Size | str) -> Growth | None:
        return self._trends[device, key].growth()

    def _has_mapped_more(self, mapped: Size, used: Growth) -> bool:
        return 3 * self._trends[CPU, mapped].gain_since(used.first_step) >= used.grown_bytes

    def _on_host(self) -> Growing | None:
        resident = [
            Growing(growth, holder, self._has_mapped_more(mapped, growth))
            for holder, used, mapped in (
                ("process", Size.USED, Size.MAPPED),
                ("workers", Size.WORKERS, Size.WORKERS_MAPPED),
            )
            if (growth := self._growth(CPU, used))
        ]
        fastest = max(resident, key=lambda found: found.growth.bytes_per_s, default=None)
        bounded = []
        for name, limit in self._limits.items():
            if name in _SIZE_LIMITS and (growth := self._growth(CPU, name)):
                is_resident = fastest and 2 * fastest.growth.bytes_per_s >= growth.bytes_per_s
                holder = fastest if is_resident else None
                bounded.append(
                    _under(holder or Growing(growth, "address space", False), name, limit, growth)
                )
            elif name not in _SIZE_LIMITS and fastest:
                bounded.append(_under(fastest, name, limit, self._of_all(resident, fastest, limit)))
        return min(bounded, key=lambda found: found.seconds_left or 0, default=fastest)

    def _of_all(self, resident: list[Growing], fastest: Growing, limit: Limit) -> Growth:
        """With that of the other ranks under this limit, but not with a stranger's."""
        growth = fastest.growth
        own = sum(found.growth.bytes_per_s for found in resident) / growth.bytes_per_s
        seen = self._trends[CPU, Size.TAKEN].gain_since(growth.first_step) / growth.grown_bytes
        factor = max(min(seen, own * limit.ranks), own)
        return growth._replace(
            grown_bytes=round(factor * growth.grown_bytes), bytes_per_s=factor * growth.bytes_per_s
        )

    def _on_gpu(self, device: int) -> Growing | None:
        """What the allocator reserves shows growth soonest, unless it has reserved all."""
        growth = self._growth(device, Size.MAPPED)
        if not (growth and self._is_in_tensors(device, growth)):
            if not (growth := self._growth(device, Size.FLOOR)):
                return None
            recent = self._gpus[device].lowest - growth.size_bytes
            if recent < -growth.grown_bytes / 2:  # it was given back after the last floor
                return None
        found = Growing(growth, "process", is_new_memory=True)
        limit = self._gpus[device].limit(self._total_bytes(device))
        return _under(found, "GPU", limit, growth) if limit else found

    def _is_in_tensors(self, device: int, reserved: Growth) -> bool:
        """Or else the allocator only reserves more, as for ever new shapes."""
        tensors = self._trends[device, Size.USED]
        has_floors = reserved.end_ns - reserved.start_ns >= _READINGS_FOR_A_FLOOR * _SECOND
        has_risen = 6 * tensors.floor_rise_since(reserved.first_step) >= reserved.grown_bytes
        return has_risen and (has_floors or tensors.growth() is not None)

    def _total_bytes(self, device: int) -> int:
        devices = self._process.header.get("deviceProperties")
        own = (one for one in devices if isinstance(one, dict)) if isinstance(devices, list) else ()
        return next((whole(one, "totalGlobalMem") for one in own if one.get("id") == device), 0)


def _under(found: Growing, name: str, limit: Limit, toward_it: Growth) -> Growing:
    return found._replace(
        limit_name=name,
        limit_bytes=limit.limit_bytes,
        seconds_left=limit.free_bytes / toward_it.bytes_per_s,
        used_share=toward_it.grown_bytes / (toward_it.grown_bytes + limit.free_bytes),
    )


class _Gpu:
    """The allocator's counts come only when they change, so the latest stand for each second."""

    READINGS = ALLOCATED, RESERVED, USED, TOTAL = (
        f"{ALLOCATOR}/allocated bytes",
        f"{ALLOCATOR}/reserved bytes",
        "GPU memory/used bytes",
        "GPU memory/total bytes",
    )

    def __init__(self) -> None:
        self.latest: dict[str, int] = {}
        self._recent: deque[int] = deque(maxlen=_READINGS_FOR_A_FLOOR)  # allocated bytes
        self._count, self._second = 0, 0

    @property
    def lowest(self) -> int:
        return min(self._recent)

    def sizes(self, now_ns: int) -> Iterator[tuple[Size, int]]:
        if self.ALLOCATED not in self.latest or now_ns // _SECOND == self._second:
            return
        self._second, self._count = now_ns // _SECOND, self._count + 1
        self._recent.append(self.latest[self.ALLOCATED])
        yield Size.USED, self._recent[-1]
        yield Size.MAPPED, self.latest.get(self.RESERVED, 0)
        if self._count % _READINGS_FOR_A_FLOOR == 0:
            yield Size.FLOOR, self.lowest

    def limit(self, total_bytes: int) -> Limit | None:
        """What the allocator has cached beyond a step's peak is free too."""
        if not (total_bytes := self.latest.get(self.TOTAL, total_bytes)):
            return None
        reserved = self.latest.get(self.RESERVED, 0)
        used = max(self.latest.get(self.USED, 0), reserved) - max(reserved - max(self._recent), 0)
        return Limit(total_bytes, max(total_bytes - used, 0))
