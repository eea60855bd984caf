"""Device work and launch calls in the traces of other vendors' profilers."""

import re
from collections.abc import Iterator
from typing import Any

from ...stream.model.kinds import Kind
from ...stream.model.text import printable, short_label
from .lanes import ASCEND, XLA_GPU, Lanes

# Kineto's back ends name their categories alike, as in xpu_runtime and mlu_memcpy.
_BY_SUFFIX = {
    "runtime": Kind.CUDA_RUNTIME,
    "driver": Kind.CUDA_DRIVER,
    "kernel": Kind.KERNEL,
    "memcpy": Kind.GPU_MEMCPY,
    "memset": Kind.GPU_MEMSET,
}
_ASCEND_TASKS = (
    (re.compile("WAIT|RECORD|EVENT|NOTIFY"), Kind.OTHER),
    (re.compile("MEMCPY|DMA"), Kind.GPU_MEMCPY),
    (re.compile("MEMSET"), Kind.GPU_MEMSET),
    (re.compile("CORE|AIC|AIV|AI_CPU|KERNEL|FFTS|DSA|DVPP|HCCL|COMMUNICATION|^$"), Kind.KERNEL),
)
_RPD_GPU = re.compile(r"GPU[0-9]+")
_RPD_OPS = (
    (re.compile("Marker|Barrier"), Kind.OTHER),
    (re.compile("^Copy|Memcpy"), Kind.GPU_MEMCPY),
    (re.compile("^Fill|Memset"), Kind.GPU_MEMSET),
    (re.compile(""), Kind.KERNEL),
)
_DEVICE_WORD = re.compile(
    r"(?<![a-z])([ghinstx]pu|mtia|mlu|gcu|musa|neuron(core)?|kernels?|device|hardware|accelerator)"
    r"(?![a-z])",
    re.IGNORECASE,
)
_DEVICE_ARGUMENTS = ("stream", "correlation", "Task Type")
_MOST_NAMED = 8


def vendor_kind(
    lanes: Lanes, lane: tuple[int, int], category: str, name: str, args: dict[str, Any]
) -> Kind:
    """Of a span whose category is none of CUDA's. What only waits or marks is no work."""
    process = lanes.pid_names.get(lane[0], "")
    if category == "mtia_ccp_events":
        if name.startswith("event_"):
            return Kind.CUDA_SYNC
        return Kind.GPU_MEMCPY if name.startswith("dma") else Kind.KERNEL
    if "correlation" in args and (kind := _BY_SUFFIX.get(category.rpartition("_")[2].lower())):
        return kind
    # JAX and TensorFlow. A device's other lanes only repeat its streams.
    if XLA_GPU.match(process) and lanes.thread_names.get(lane, "").startswith("Stream #"):
        return {"Memcpy": Kind.GPU_MEMCPY, "Memset": Kind.GPU_MEMSET}.get(name[:6], Kind.KERNEL)
    if category:
        return Kind.OTHER
    # A process's name can come after its events.
    if process == ASCEND or ("Task Type" in args and not process):
        task = str(args.get("Task Type", "")).upper()
        if not task and re.fullmatch("[A-Z]+(_[A-Z]+)+", name):  # a task that is named for its type
            task = name
        return _first_match(_ASCEND_TASKS, task)
    if "desc" in args and _RPD_GPU.fullmatch(process):  # rocmProfileData's rpd2tracing
        return _first_match(_RPD_OPS, str(args["desc"]))
    return Kind.OTHER


def _first_match(kinds: tuple[tuple[re.Pattern[str], Kind], ...], text: str) -> Kind:
    return next((kind for pattern, kind in kinds if pattern.search(text[:256])), Kind.OTHER)


def seems_on_device(category: str, args: dict[str, Any]) -> bool:
    return any(key in args for key in _DEVICE_ARGUMENTS) or bool(_DEVICE_WORD.search(category))


def not_understood(lanes: Lanes) -> Iterator[str]:
    """A warning of spans that look like a device's work, unless that device has other work."""
    found = set()
    for (pid, category), has_signs in lanes.other_categories.items():
        process, is_host = lanes.pid_names.get(pid, ""), lanes.cpu_pids.get(pid)
        is_device = not is_host and (pid in lanes.device_of_pid or _DEVICE_WORD.search(process))
        is_explained = pid in lanes.working_pids or (is_host and lanes.working_pids)
        if (is_device or has_signs) and not is_explained:
            what = f"category {short_label(category)!r}" if category else "no category"
            found.add(printable(f"{what} on {short_label(process) or f'pid {pid}'}"))
    if found:
        named = ", ".join(sorted(found)[:_MOST_NAMED]) + ", …" * (len(found) > _MOST_NAMED)
        yield (
            "some events look like a device's work, but were not understood and do not count as "
            f"busy time: {named}"
        )
