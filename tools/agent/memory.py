"""Tells the allocators how an agent uses memory."""

import ctypes
import gc
import math
import os
import time

import trio

from ...stream.runtime.usage import resident_bytes

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_BUSY_CHECK_SECONDS, _IDLE_CHECK_SECONDS, _TRIM_SECONDS = 0.05, 2.0, 15.0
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
    """Passing arrays leave holes among those that stay, which would come to half of our size."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    least_bytes, most_bytes, due = 0, 0, -math.inf
    cpu_s, measured_at, wait_s = time.process_time(), trio.current_time(), _BUSY_CHECK_SECONDS
    while trim:
        size_bytes = resident_bytes()
        if is_due := trio.current_time() > due and abs(size_bytes - least_bytes) > _SAME_BYTES:
            gc.collect()  # a viewer or a process that has left can be part of a cycle
            due = trio.current_time() + _TRIM_SECONDS
        if is_due or size_bytes > most_bytes:
            trim(0)
            least_bytes = resident_bytes()
            room_bytes = history_bytes + _TIGHT_BYTES - least_bytes
            most_bytes = least_bytes + min(max(room_bytes, _TIGHT_GROWTH_BYTES), _MOST_GROWTH_BYTES)
        # A busy agent can keep its size for a moment, and then grow by 100 MB in a second.
        if (period_s := trio.current_time() - measured_at) >= _IDLE_CHECK_SECONDS:
            is_busy = time.process_time() - cpu_s > _BUSY_SHARE * period_s
            wait_s = _BUSY_CHECK_SECONDS if is_busy else _IDLE_CHECK_SECONDS
            cpu_s, measured_at = time.process_time(), trio.current_time()
        await trio.sleep(wait_s)
