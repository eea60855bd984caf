"""Tells of memory that grows step after step.

A cache that is still filling looks just like a leak. So growth is told only once it has taken most
of its room, has gone on for an hour, or has never levelled off when the process ends.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...model.extent import CPU
from ...model.incident import Incident
from ...model.text import duration_text
from ..tables.readings import LEAK_SECONDS_LEFT
from .base import Context, Detector, News
from .memory_watch import Growing

_SECOND = 10**9
_MOST_OF_THE_ROOM = 0.75
_MUCH_OF_THE_ROOM, _LAST_SECONDS = 0.6, 4.0  # for growth so fast that the above would come too late
_LONG_NS, _LONG_SHARE = 3600 * _SECOND, 0.02
_NOTABLE_BYTES, _NOTABLE_SHARE = 64 * 10**6, 0.1  # of the size
_LEAST_CALM_NS, _LEAST_CALM_STEPS = 5 * _SECOND, 4
_SUBJECTS = {
    "process": "host memory",
    "workers": "the memory of the DataLoader workers",
    "address space": "the address space",
}
_LIMITS = {"cgroup": "the cgroup's limit", "host": "the host's memory", "GPU": "the GPU's memory"}


class _Told(NamedTuple):
    start_ns: int
    latest: Growing  # when it was last seen to grow


class LeakDetector(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._told: dict[int, _Told] = {}  # by device

    def check(self, news: News) -> Iterator[Incident]:
        growing = self.context.memory.growing
        for device, found in growing.items():
            if told := self._told.get(device):
                self._told[device] = told._replace(latest=found)
            elif _is_near_limit(found) or _is_lasting(found, news.is_final):
                self._told[device] = _Told(found.growth.start_ns, found)
                yield _describe(device, found, news.is_final)
        for device, told in list(self._told.items()):
            if device not in growing and self._has_stopped(told.latest, news):
                del self._told[device]
                yield _describe_end(device, told, news.digest.end_ns)
        known = (told.latest.seconds_left for told in self._told.values())
        if (left := [seconds for seconds in known if seconds is not None]) and not news.is_final:
            news.digest.readings[LEAK_SECONDS_LEFT, CPU] = min(left)

    def _has_stopped(self, latest: Growing, news: News) -> bool:
        """Growth can come in stairs, so a pause counts only once it is long beside the growth."""
        growth = latest.growth
        calm_steps = self.context.memory.steps - growth.first_step - growth.steps
        is_long = calm_steps >= max(growth.steps / 4, _LEAST_CALM_STEPS)
        return is_long and news.digest.end_ns - growth.end_ns >= _LEAST_CALM_NS


def _is_near_limit(found: Growing) -> bool:
    if found.seconds_left is None:
        return False
    is_soon = found.seconds_left <= _LAST_SECONDS
    return found.used_share >= (_MUCH_OF_THE_ROOM if is_soon else _MOST_OF_THE_ROOM)


def _is_lasting(found: Growing, is_final: bool) -> bool:
    growth = found.growth
    least_bytes = max(_NOTABLE_BYTES, _NOTABLE_SHARE * growth.size_bytes, growth.grown_bytes / 2)
    if not found.is_new_memory or growth.is_slowing or growth.new_bytes < least_bytes:
        return False
    is_long = growth.end_ns - growth.start_ns >= _LONG_NS
    return is_final or (is_long and found.used_share >= _LONG_SHARE)


def size_text(size_bytes: float) -> str:
    scale, unit = next((u for u in ((1e9, "GB"), (1e6, "MB")) if size_bytes >= u[0]), (1e3, "kB"))
    return f"{size_bytes / scale:,.{1 if size_bytes < 100 * scale else 0}f} {unit}"


def _time_text(seconds: float) -> str:
    units = (86400, "days"), (3600, "hours"), (60, "minutes")
    scale, unit = next((unit for unit in units if seconds >= 2 * unit[0]), (1, "s"))
    return f"{seconds / scale:,.0f} {unit}"


def _subject(device: int, found: Growing) -> str:
    return _SUBJECTS[found.holder] if device == CPU else f"the memory on GPU {device}"


def _describe(device: int, found: Growing, has_ended: bool) -> Incident:
    growth = found.growth
    text = (
        f"{_subject(device, found)} {'grew until the last step' if has_ended else 'grows'} by "
        f"{size_text(growth.bytes_per_step)} a step ({size_text(growth.bytes_per_s)}/s), "
        f"to {size_text(growth.size_bytes)} after {growth.steps:,} steps"
    )
    if found.limit_bytes is not None and found.seconds_left is not None:
        limit = (
            f"{_LIMITS.get(found.limit_name, found.limit_name)} of {size_text(found.limit_bytes)}"
        )
        verb = "would have reached" if has_ended else "reaches"
        text += f"; at this rate it {verb} {limit} in about {_time_text(found.seconds_left)}"
    details = {
        "device": None if device == CPU else device,
        "holder": found.holder,
        "bytes": growth.size_bytes,
        "steps": growth.steps,
        "bytes_per_step": round(growth.bytes_per_step),
        "bytes_per_s": round(growth.bytes_per_s),
        "limit": found.limit_name or None,
        "limit_bytes": found.limit_bytes,
        "seconds_left": None if found.seconds_left is None else round(found.seconds_left, 1),
    }
    return Incident("leak", growth.start_ns, growth.end_ns, text, details)


def _describe_end(device: int, told: _Told, now_ns: int) -> Incident:
    growth = told.latest.growth
    text = (
        f"{_subject(device, told.latest)} has stopped growing, at about "
        f"{size_text(growth.size_bytes)} after {duration_text(growth.end_ns - told.start_ns)}"
    )
    details = {"device": None if device == CPU else device, "bytes": growth.size_bytes}
    return Incident("leak_ended", told.start_ns, max(now_ns, told.start_ns), text, details)
