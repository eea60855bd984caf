"""Keeps our threads from causing the warning that os.fork() gives in a process with threads."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from typing import Any

_OUR_THREADS = (b"kinestream\n", b"kinestream-gpu\n")  # the collector handles a fork itself
_MESSAGE = re.compile(r"This process \(pid=\d+\) is multi-threaded, use of fork")
_FILTER = ("ignore", _MESSAGE, DeprecationWarning, None, 0)


def _count_threads_of_the_job() -> int:
    count = 0
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm", "rb") as name:
            count += int(task) == os.getpid() or name.read() not in _OUR_THREADS
    return count


def _update_filter() -> None:
    # Not through filterwarnings(), after which warnings that were shown once would show again.
    filters: Any = warnings.filters
    if _FILTER in filters:
        filters.remove(_FILTER)
    with contextlib.suppress(OSError):
        if _count_threads_of_the_job() == 1:
            filters.insert(0, _FILTER)


def install() -> None:
    # Python warns before or after `after_in_parent`, depending on its version. The later count is
    # the better one, since OpenBLAS ends its threads during the fork.
    os.register_at_fork(before=_update_filter, after_in_parent=_update_filter)
