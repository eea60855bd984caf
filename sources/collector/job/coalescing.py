"""Tells the observer when a process group gathers calls, as for `batch_isend_irecv`."""

from __future__ import annotations

import ctypes
from typing import Any

from .wrapping import wrap_without_span


def watch(observer: ctypes.PyDLL, collector: ctypes.PyDLL, process_group: Any) -> None:
    start, end = process_group._start_coalescing, process_group._end_coalescing
    observer.ks_end_coalescing.restype = ctypes.c_void_p

    def starting(*args: Any, **kwargs: Any) -> None:
        start(*args, **kwargs)
        observer.ks_start_coalescing()

    def ending(*args: Any, **kwargs: Any) -> Any:
        key = observer.ks_end_coalescing()
        try:
            return end(*args, **kwargs)
        finally:
            if key:
                collector.ks_end(ctypes.c_void_p(key))

    process_group._start_coalescing = wrap_without_span(start, starting)
    process_group._end_coalescing = wrap_without_span(end, ending)
