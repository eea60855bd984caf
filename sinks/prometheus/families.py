"""The metrics that are exported for each process and device, and the tables they come from."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...stream.analysis.budget.cost import COVERAGE, OVERHEAD
from ...stream.analysis.tables.classify import CLASSES
from ...stream.analysis.tables.host import THROTTLED
from ...stream.analysis.tables.readings import ALLOCATOR, LEAK_SECONDS_LEFT
from ...stream.analysis.time.idle import CAUSES, STARTUP, UNOBSERVED
from ...stream.columns.memo import Memo
from ...stream.columns.table import Array
from ...stream.model.frames import parsed_frame
from ...stream.model.host import LIMITS, MEMORY, WORKERS, State
from ...stream.model.latencies import COARSE_NS
from ...stream.model.tally import BUCKETS_NS, BYTES, COUNT, NS, OTHER, Tally
from ...stream.model.text import kernel_label, short_label
from .exposition import label_value


class Source(NamedTuple):
    """A table, with the label that its names go under."""

    table: str
    label: str | None = None
    # Of the series that are left after the fixed ones, if there can be any number of names.
    share: float = 0.0
    spell: Callable[[str], str] = label_value
    rows: Callable[[Tally], Tally] = lambda tally: tally  # from those of the table
    at_zero: tuple[str, ...] = ()  # from the start, so that `increase` sees the first
    is_of_host: bool = False  # and not of each device


class Family(NamedTuple):
    """One metric, with a series for each row of its source."""

    name: str
    help: str
    source: Source
    column: int = NS
    bounds_ns: Array | None = None  # with these it is a histogram, of all columns
    estimate_of: str = ""  # the name of another

    @property
    def series(self) -> int:
        return 1 if self.bounds_ns is None else len(self.bounds_ns) + 3


_span_label = Memo[str, str](
    lambda name: short_label(label_value(name)) if name else "none", limit=1 << 12
).__getitem__


def _line_label(key: str) -> str:
    return _span_label(parsed_frame[key.partition("\n")[0]].label)


def _by_span(idle: Tally) -> Tally:
    keys = [key.partition(":") for key in idle.names]
    rows = [row for row, (cause, _, _) in enumerate(keys) if cause in ("op", "annotation")]
    return Tally([keys[row][2] or OTHER for row in rows], idle.values[rows])


_kernel_labels = Memo[str, str](lambda name: kernel_label(label_value(name)), limit=1 << 14)
_USUAL_CAUSES = tuple(cause for cause in CAUSES if cause not in (UNOBSERVED, STARTUP))
_COPIES, _COLLECTIVES = Source("copies", "direction"), Source("collectives", "collective")
KERNELS = Family(
    "kernel_duration_seconds",
    "Kernel durations.",
    Source("kernels", "kernel", 0.78, _kernel_labels.__getitem__),
    bounds_ns=BUCKETS_NS,
)
SPANS = Family(
    "span_duration_seconds",
    "Durations of annotations, on the CPU.",
    Source("spans", "span", 0.10, _span_label, is_of_host=True),
    bounds_ns=COARSE_NS,
)
_OF_OBSERVED_OPS = (
    Family(
        "op_gpu_seconds_total",
        "GPU time by the op that launched it.",
        Source("ops", "op", 0.10, _span_label),
    ),
    Family(
        "span_gpu_idle_seconds_total",
        "Idle time by the op or annotation that was running.",
        Source("idle", "span", 0.04, _span_label, rows=_by_span),
    ),
    Family(
        "gpu_idle_seconds_total",
        "Time with no work, by what the launching thread did.",
        Source("idle", "cause", spell=lambda key: key.partition(":")[0], at_zero=_USUAL_CAUSES),
    ),
)
FAMILIES = (
    KERNELS,
    SPANS,
    *_OF_OBSERVED_OPS,
    Family(
        "annotation_gpu_seconds_total",
        "GPU time by the annotation around its launch.",
        Source("annotations", "annotation", 0.04, _span_label),
    ),
    Family(
        "line_gpu_idle_seconds_total",
        "Idle time by line of code, from sampled stacks.",
        Source("lines", "line", 0.03, _line_label),
    ),
    Family(
        "line_main_thread_seconds_total",
        "With no GPU: the main thread's time by line.",
        Source("lines", "line", 0.01, _line_label, is_of_host=True),
    ),
    Family(
        "kernel_class_seconds_total",
        "Kernel time by class.",
        Source("classes", "class", at_zero=CLASSES),
    ),
    Family("launch_delay_seconds", "From launch to start.", Source("delays"), bounds_ns=BUCKETS_NS),
    Family("copy_bytes_total", "Bytes copied.", _COPIES, BYTES),
    Family("copy_seconds_total", "Time in copies.", _COPIES),
    Family("collectives_total", "Communication kernels.", _COLLECTIVES, COUNT),
    Family("collective_seconds_total", "Time in communication kernels.", _COLLECTIVES),
    Family("collective_bytes_total", "The larger of their input and output.", _COLLECTIVES, BYTES),
)
# Only for processes under a budget, and scaled to the whole run.
ESTIMATED = tuple(
    Family(f"estimated_{name}", f"An estimate. {help_text}", source, estimate_of=name)
    for name, help_text, source, *_ in _OF_OBSERVED_OPS
)

# By part of the time split: the counter and its help. Idle time is above, by cause.
SPLIT = {
    "busy": ("gpu_busy_seconds_total", "Time with work on any stream."),
    "compute": ("gpu_compute_seconds_total", "Time with a kernel that computes."),
    "communication": ("gpu_communication_seconds_total", "Time with one that communicates."),
    "exposed_communication": (
        "gpu_exposed_communication_seconds_total",
        "Communication that no compute hid.",
    ),
    "copy": ("gpu_copy_seconds_total", "Time with a copy or a fill."),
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
# By row of the table "host_time": the counter and its help.
HOST_TIMES = {
    State.RUNNING.value: ("host_cpu_seconds_total", "CPU time of all its threads."),
    State.CORE.value: ("host_core_wait_seconds_total", "Its main thread's wait for a core."),
    State.DISK.value: ("host_disk_wait_seconds_total", "Its main thread's wait for a disk."),
    THROTTLED: ("host_throttled_seconds_total", "Periods in which its CPU quota ran out."),
}
# The gauges of a living process, each with its help. Of several readings, it is the lowest.
HOST_GAUGES = {
    "host_memory_bytes": ("Its memory, without mapped files.", (f"{MEMORY}/bytes",)),
    "host_memory_free_bytes": (
        "What is left under its nearest limit.",
        tuple(f"{name}/free bytes" for name in LIMITS.values()),
    ),
    "loader_workers": ("Its DataLoader workers.", (f"{WORKERS}/count",)),
    "loader_memory_bytes": ("What those have added to their memory.", (f"{MEMORY}/worker bytes",)),
    "leak_seconds_left": (
        "Until its growing memory reaches the limit; only during a leak.",
        (LEAK_SECONDS_LEFT,),
    ),
}
THROTTLING = "GPU throttling/"
STEP_BUCKETS_NS = np.array([0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100]) * 1e9
