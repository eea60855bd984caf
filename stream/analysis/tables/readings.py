"""What counters say: their latest values, and why the GPU's clock was held down."""

import math
from collections.abc import Iterator

import numpy as np

from ...columns.intervals import groups
from ...columns.memo import factorize
from ...model.digest import Tables
from ...model.extent import CPU
from ...model.host import CATEGORY, SHOWN
from ...model.kinds import Kind
from ...model.metadata import decode_metadata
from ...model.rows import Rows
from ...model.tally import Tally, merge
from ...model.text import short_label
from .sums import gather

ALLOCATOR = "GPU allocator"
CLOCK, THROTTLING, UNTHROTTLED = "GPU clock", "GPU throttling", ""
COUNTER = "counter/"  # before the name of one of the job's own
LEAK_SECONDS_LEFT = "leak/seconds left"  # only while one goes on
MAX_COUNTERS = 64
_LATEST = 8  # samples of one counter, each of which may have other series


def _numbers(members: bytes) -> Iterator[tuple[str, float]]:
    for series, value in decode_metadata(members).items():
        if type(value) in (int, float) and abs(value) < 1e300 and math.isfinite(value):
            yield short_label(series).replace("/", "_"), float(value)


def readings_in(parts: list[Rows]) -> dict[tuple[str, int], float]:
    """The latest value of each counter, under its name and its series, and its device."""
    columns = "category", "name", "device", "metadata", "start_ns"
    if not len(counters := gather(parts, frozenset({Kind.COUNTER}), *columns)):
        return {}
    counters = counters.take(counters["start_ns"].argsort(kind="stable"))
    readings: dict[tuple[str, int], float] = {}
    of_gpus = counters.where((counters["category"] == "nvml") | (counters["name"] == ALLOCATOR))
    for name, device, members in zip(*(of_gpus[one].tolist() for one in columns[1:4]), strict=True):
        readings |= {
            (f"{name}/{key}", device): one for key, one in _numbers(members) if device >= 0
        }
    is_of_host = counters["category"] == CATEGORY
    for name, members in counters.where(is_of_host).tuples("name", "metadata"):
        shown = SHOWN.get(name, ())
        readings |= {(f"{name}/{key}", CPU): one for key, one in _numbers(members) if key in shown}
    own, most = counters.where((counters["device"] < 0) & ~is_of_host), len(readings) + MAX_COUNTERS
    names, index = factorize(own["name"])
    for number, at in groups(index):
        for members in own["metadata"].take(at[-_LATEST:]).tolist():
            for series, value in _numbers(members):
                key = f"{COUNTER}{short_label(names[number])}/{series}", CPU
                if key in readings or len(readings) < most:
                    readings[key] = value
        if len(readings) >= most:
            break
    return readings


def throttling_in(parts: list[Rows]) -> Tables:
    """Counts the readings by reason, with the time that the low clock took from each second."""
    columns = "name", "device", "metadata", "start_ns"
    if not len(counters := gather(parts, frozenset({Kind.COUNTER}), *columns)):
        return {}
    counters = counters.where((counters["name"] == CLOCK) | (counters["name"] == THROTTLING))
    read = {
        (name, device, at_ns): dict(_numbers(members))
        for name, device, members, at_ns in zip(
            *(counters[one].tolist() for one in columns), strict=True
        )
    }
    rows: dict[int, list[Tally]] = {}
    for (name, device, at_ns), clock in read.items():
        if name == CLOCK and device >= 0 and clock.get("max MHz", 0) > 0:
            reasons = [key for key, on in read.get((THROTTLING, device, at_ns), {}).items() if on]
            lost = min(max(1 - clock.get("MHz", math.inf) / clock["max MHz"], 0), 1) * bool(reasons)
            values = np.array([[1, round(lost * 1e9)]])
            rows.setdefault(device, []).append(Tally(reasons[-1:] or [UNTHROTTLED], values))
    return {("throttling", device): merge(own) for device, own in rows.items()}
