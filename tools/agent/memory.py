"""Tells the allocators how an agent uses memory."""

import ctypes
import gc
import math
import os
import threading
import time
from collections.abc import Callable
from functools import partial

import trio

from ...stream.runtime.usage import resident_bytes

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_BUSY_CHECK_SECONDS, _IDLE_CHECK_SECONDS, _TRIM_SECONDS = 0.02, 2.0, 15.0
_BUSY_SHARE = 0.1  # of a core
# Well over what a backlog takes and frees again, since faulting that in is slow.
_MOST_GROWTH_BYTES = 96 << 20
_SAME_BYTES = 1 << 20
# Past this size, on top of the history, staying small is worth more than those faults.
_TIGHT_BYTES, _TIGHT_GROWTH_BYTES = 224 << 20, 32 << 20


def keep_freed_memory() -> None:
    """Each batch needs megabytes for a moment. glibc would return them and fault them in again."""
    # Python's collector would go through all that is held many times a second, and find nothing.
    gc.freeze()
    gc.set_threshold(50_000, 5, 10)
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # its own would keep more, out of our reach
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_TRIM_THRESHOLD, _MOST_GROWTH_BYTES)
        mallopt(_MMAP_THRESHOLD, 16 << 20)
        mallopt(_ARENA_MAX, 1)  # or each worker thread would keep as much again


async def return_freed_memory(history_bytes: int) -> None:
    """Passing arrays leave holes among those that stay, which would come to half of our size.

    It watches from a thread, since memory grows fastest while a backlog keeps the loop busy.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        is_over = threading.Event()
        watch = partial(_keep_trimming, trim, history_bytes, is_over.wait)
        try:
            await trio.to_thread.run_sync(
                watch, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
            )
        finally:
            is_over.set()


def _keep_trimming(
    trim: Callable[[int], object], history_bytes: int, ends_within: Callable[[float], bool]
) -> None:
    least_bytes, most_bytes, due = 0, 0, -math.inf
    cpu_s, measured_at, wait_s = time.process_time(), time.monotonic(), _BUSY_CHECK_SECONDS
    while not ends_within(wait_s):
        size_bytes = resident_bytes()
        if is_due := time.monotonic() > due and abs(size_bytes - least_bytes) > _SAME_BYTES:
            gc.collect()  # a viewer or a process that has left can be part of a cycle
            due = time.monotonic() + _TRIM_SECONDS
        if is_due or size_bytes > most_bytes:
            trim(0)
            least_bytes = resident_bytes()
            room_bytes = history_bytes + _TIGHT_BYTES - least_bytes
            most_bytes = least_bytes + min(max(room_bytes, _TIGHT_GROWTH_BYTES), _MOST_GROWTH_BYTES)
        # A busy agent can keep its size for a moment, and then grow by 100 MB in a second.
        if (period_s := time.monotonic() - measured_at) >= _IDLE_CHECK_SECONDS:
            is_busy = time.process_time() - cpu_s > _BUSY_SHARE * period_s
            wait_s = _BUSY_CHECK_SECONDS if is_busy else _IDLE_CHECK_SECONDS
            cpu_s, measured_at = time.process_time(), time.monotonic()
