"""Tells the allocators how an agent uses memory."""

import ctypes
import gc
import os

import trio

from ...stream.columns.region import trim_region, use_region
from ...stream.runtime.usage import resident_bytes

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_TRIM_SECONDS = 15.0  # seldom, since what is still needed has to be faulted in again
_SAME_BYTES = 1 << 20


def keep_freed_memory() -> None:
    """Each batch needs megabytes for a moment. glibc would return them and fault them in again."""
    # Python's collector would go through all that is held many times a second, and find nothing.
    gc.freeze()
    gc.set_threshold(50_000, 5, 10)
    use_region()
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # its own would keep more, out of our reach
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_TRIM_THRESHOLD, 32 << 20)
        mallopt(_MMAP_THRESHOLD, 8 << 20)
        mallopt(_ARENA_MAX, 1)  # or each thread would keep as much again


async def return_freed_memory() -> None:
    """So that an agent becomes small again after a busy time."""
    trim_heap, least_bytes = getattr(ctypes.CDLL(None), "malloc_trim", None), 0
    while True:
        await trio.sleep(_TRIM_SECONDS)
        if abs(resident_bytes() - least_bytes) > _SAME_BYTES:
            gc.collect()  # a viewer or a process that has left can be part of a cycle
            trim_region()
            if trim_heap:
                trim_heap(0)
            least_bytes = resident_bytes()
