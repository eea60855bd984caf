"""Gives slices that would cross an extra lane, because Perfetto drops the later of two that do."""

import numpy as np

from ...stream.intervals import innermost, outer_first
from ...stream.loops import first_fit
from ...stream.rows import NO_TIME, Array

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
        first = len(self._chunks)
        while first and self._chunks[first - 1][2] > starts[0]:
            first -= 1
        if first == len(self._chunks):
            return np.zeros(len(starts), np.bool_)
        old_starts, old_ends = (
            np.concatenate([c[i] for c in self._chunks[first:]]) for i in (0, 1)
        )
        near = ((old_ends > starts[0]) & (old_starts < ends.max())).nonzero()[0]
        old_starts, old_ends = old_starts.take(near), old_ends.take(near)
        if not len(old_starts):
            return np.zeros(len(starts), np.bool_)
        at_start = innermost(old_starts + 1, old_ends, starts)
        at_end = innermost(old_starts + 1, old_ends, ends)
        crosses: Array = (at_start >= 0) & (old_ends.take(at_start) < ends)
        crosses |= (at_end >= 0) & (old_starts.take(at_end) > starts)
        return crosses


class Track:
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
