"""The total time that a growing set of intervals covers."""

import numpy as np

from .intervals import union
from .table import Array


class Coverage:
    """Counts each nanosecond once, in whatever order the intervals arrive.

    The latest covered periods are kept for comparison. An interval older than all of them cannot
    be told from what was counted, and adds nothing.
    """

    def __init__(self, capacity: int = 1 << 16) -> None:
        self.total_ns = 0
        self._capacity = capacity
        self._starts = self._ends = np.zeros(0, np.int64)
        self._forgotten_ns = np.iinfo(np.int64).min

    def add(self, starts: Array, ends: Array) -> None:
        starts, ends = np.maximum(starts, self._forgotten_ns), np.maximum(ends, self._forgotten_ns)
        keep = int(self._ends.searchsorted(starts.min()))
        old_starts, old_ends = self._starts[keep:], self._ends[keep:]
        starts, ends = union(np.append(old_starts, starts), np.append(old_ends, ends))
        self.total_ns += int((ends - starts).sum() - (old_ends - old_starts).sum())
        starts, ends = np.append(self._starts[:keep], starts), np.append(self._ends[:keep], ends)
        if len(ends) > self._capacity:
            self._forgotten_ns = int(ends[-self._capacity - 1])
        self._starts, self._ends = starts[-self._capacity :], ends[-self._capacity :]
