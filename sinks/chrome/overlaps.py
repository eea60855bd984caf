"""Gives slices that would cross an extra lane, because Perfetto drops the later of two that do."""

import numpy as np

from ...stream.columns.intervals import outer_first
from ...stream.columns.loops import first_fit, innermost_of_ordered
from ...stream.columns.table import Array
from ...stream.model.rows import NO_TIME

# Past this many lanes for one thread, each slice gets its own, which needs no search.
MAX_LEVELS = 64


class _Level:
    """The slices that one lane of a file holds. None of them cross."""

    def __init__(self) -> None:
        self._chunks: list[tuple[Array, Array, int]] = []  # starts, ends, the latest end so far

    def admit(self, starts: Array, ends: Array) -> Array:
        """Take those of these ordered slices that fit, and say which."""
        fits = first_fit(starts, ends, ~self._cross_earlier(starts, ends))
        if fits.any():
            latest = max(int(ends[fits].max()), self._chunks[-1][2] if self._chunks else NO_TIME)
            self._chunks.append((starts[fits], ends[fits], latest))
        return fits

    def _cross_earlier(self, starts: Array, ends: Array) -> Array:
        crosses = np.zeros(len(starts), np.bool_)
        for old_starts, old_ends, latest in reversed(self._chunks):
            if latest <= starts[0]:
                break
            # Only a slice that has the start or the end of a new one inside it can cross that one.
            at = (ends[: starts.searchsorted(latest)] > old_starts[0]).nonzero()[0]
            own_starts, own_ends, insides = starts.take(at), ends.take(at), old_starts + 1
            at_start = innermost_of_ordered(insides, old_ends, own_starts)
            at_end = innermost_of_ordered(insides, old_ends, own_ends)
            crosses[at[(at_start >= 0) & (old_ends.take(at_start) < own_ends)]] = True
            crosses[at[(at_end >= 0) & (old_starts.take(at_end) > own_starts)]] = True
        return crosses


class LaneSet:
    """One thread or stream in one file."""

    def __init__(self) -> None:
        self._levels: list[_Level] = []
        self._overflowed = 0

    def place(self, starts: Array, ends: Array) -> Array:
        """The level of each slice: 0 for the track's own lane, and more for an extra one."""
        levels = np.zeros(len(starts), np.int64)
        left = outer_first(starts, ends)
        left = left[ends.take(left) > starts.take(left)]  # a point crosses nothing
        for level in range(MAX_LEVELS):
            if not len(left):
                return levels
            if level == len(self._levels):
                self._levels.append(_Level())
            levels[left] = level
            left = left[~self._levels[level].admit(starts.take(left), ends.take(left))]
        levels[left] = MAX_LEVELS + self._overflowed + np.arange(len(left))
        self._overflowed += len(left)
        return levels
