"""The metrics that are exported for each process and device, and the tables they come from."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...stream.analysis.budget.cost import COVERAGE, OVERHEAD
from ...stream.analysis.tables.classify import CLASSES
from ...stream.analysis.tables.readings import ALLOCATOR
from ...stream.analysis.time.idle import CAUSES, STARTUP, UNOBSERVED
from ...stream.columns.memo import Memo
from ...stream.columns.table import Array
from ...stream.model.frames import parsed_frame
from ...stream.model.latencies import COARSE_NS
from ...stream.model.tally import BUCKETS_NS, BYTES, COUNT, NS
from ...stream.model.text import kernel_label, short_label
from .exposition import label_value

NONE = "none"


class Column(NamedTuple):
    """One metric, from one column of a table, or from all of them if it is a histogram."""

    name: str
    help: str
    at: int | None = NS


class Family(NamedTuple):
    table: str
    label: str | None  # for the table's names
    columns: tuple[Column, ...]
    # Of the series that are left after the fixed ones, if there can be any number of names.
    share: float = 0.0
    spell: Callable[[str], str] = label_value
    at_zero: tuple[str, ...] = ()  # from the start, so that `increase` sees the first
    bounds_ns: Array = BUCKETS_NS  # of a histogram

    @property
    def series(self) -> int:
        return sum(len(self.bounds_ns) + 3 if one.at is None else 1 for one in self.columns)


def _span_label(name: str) -> str:
    return short_label(label_value(name)) if name else NONE


def _line_label(key: str) -> str:
    return _span_label(parsed_frame[key.partition("\n")[0]].label)


def _one(name: str, help_text: str, at: int | None = NS) -> tuple[Column]:
    return (Column(name, help_text, at),)


_kernel_labels = Memo[str, str](lambda name: kernel_label(label_value(name)), limit=1 << 14)
FAMILIES = (
    Family(
        "kernels",
        "kernel",
        _one("kernel_duration_seconds", "Kernel durations.", None),
        0.78,
        _kernel_labels.__getitem__,
    ),
    Family(
        "ops",
        "op",
        _one("op_gpu_seconds_total", "GPU time by the op that launched it."),
        0.10,
        _span_label,
    ),
    Family(
        "annotations",
        "annotation",
        _one("annotation_gpu_seconds_total", "GPU time by the annotation around its launch."),
        0.04,
        _span_label,
    ),
    Family(
        "idle_spans",
        "span",
        _one("span_gpu_idle_seconds_total", "Idle time by the op or annotation that was running."),
        0.04,
        _span_label,
    ),
    Family(
        "lines",
        "line",
        _one("line_gpu_idle_seconds_total", "Idle time by line of code, from sampled stacks."),
        0.03,
        _line_label,
    ),
    Family(
        "main_thread_lines",
        "line",
        _one("line_main_thread_seconds_total", "With no GPU: the main thread's time by line."),
        0.01,
        _line_label,
    ),
    Family(
        "spans",
        "span",
        _one("span_duration_seconds", "Durations of annotations, on the CPU.", None),
        0.10,
        _span_label,
        bounds_ns=COARSE_NS,
    ),
    Family(
        "idle_causes",
        "cause",
        _one("gpu_idle_seconds_total", "Time with no work, by what the launching thread did."),
        at_zero=tuple(cause for cause in CAUSES if cause not in (UNOBSERVED, STARTUP)),
    ),
    Family(
        "classes",
        "class",
        _one("kernel_class_seconds_total", "Kernel time by class."),
        at_zero=CLASSES,
    ),
    Family("delays", None, _one("launch_delay_seconds", "From launch to start.", None)),
    Family(
        "copies",
        "direction",
        (
            Column("copy_bytes_total", "Bytes copied.", BYTES),
            Column("copy_seconds_total", "Time in copies."),
        ),
    ),
    Family(
        "collectives",
        "collective",
        (
            Column("collectives_total", "Communication kernels.", COUNT),
            Column("collective_seconds_total", "Time in communication kernels."),
            Column("collective_bytes_total", "The larger of their input and output.", BYTES),
        ),
    ),
)
# Only for processes under a budget. Each is the family of the same name, scaled to the whole run.
ESTIMATED = tuple(
    family._replace(
        table=f"estimated_{family.table}",
        columns=tuple(
            one._replace(name=f"estimated_{one.name}", help=f"An estimate. {one.help}")
            for one in family.columns
        ),
    )
    for family in FAMILIES
    if family.table in ("ops", "idle_spans", "idle_causes")
)

# By part of the time split. Idle time is above, by cause.
SPLIT = {
    "busy": Column("gpu_busy_seconds_total", "Time with work on any stream."),
    "compute": Column("gpu_compute_seconds_total", "Time with a kernel that computes."),
    "communication": Column("gpu_communication_seconds_total", "Time with one that communicates."),
    "exposed_communication": Column(
        "gpu_exposed_communication_seconds_total", "Communication that no compute hid."
    ),
    "copy": Column("gpu_copy_seconds_total", "Time with a copy or a fill."),
}
# By counter: the gauge, its help and its scale.
READINGS = {
    "GPU utilisation/compute %": ("gpu_utilization_ratio", "Time with a kernel, by NVML.", 0.01),
    "GPU utilisation/memory %": ("gpu_memory_utilization_ratio", "Time in memory access.", 0.01),
    "GPU memory/used bytes": ("gpu_memory_used_bytes", "Device memory in use.", 1),
    "GPU memory/total bytes": ("gpu_memory_size_bytes", "Device memory in all.", 1),
    "GPU power/watts": ("gpu_power_watts", "Power draw.", 1),
    "GPU temperature/celsius": ("gpu_temperature_celsius", "Temperature.", 1),
    f"{ALLOCATOR}/allocated bytes": ("allocator_allocated_bytes", "In PyTorch's tensors.", 1),
    f"{ALLOCATOR}/reserved bytes": ("allocator_reserved_bytes", "Held by its allocator.", 1),
    f"{ALLOCATOR}/retries": ("allocator_retries_total", "Times it had to free its cache.", 1),
}
# The gauges of a process's own, by reading.
COSTS = {
    OVERHEAD: ("overhead_ratio", "How much slower profiling made it in the last 10 s; 0.01 is 1%."),
    COVERAGE: ("op_coverage_ratio", "The share of the last 10 s in which its ops were observed."),
}
THROTTLING = "GPU throttling/"
STEP_BUCKETS_NS = np.array([0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100]) * 1e9
