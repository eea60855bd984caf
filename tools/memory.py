"""Tells glibc's allocator how an agent uses memory."""

import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def keep_freed_memory() -> None:
    """Each batch needs megabytes for a moment. glibc would return them and fault them in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_TRIM_THRESHOLD, 32 << 20)
        mallopt(_MMAP_THRESHOLD, 16 << 20)
        mallopt(_ARENA_MAX, 1)  # or each worker thread would keep as much again


def return_freed_memory() -> None:
    """The holes that a burst has left in the heap would otherwise stay ours for ever."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
