"""Gives slices that would cross an extra lane, because Perfetto drops the later of two that do."""

from typing import NamedTuple

import numpy as np

from ...stream.columns.intervals import flatten_outermost, outer_first
from ...stream.columns.loops import first_fit, innermost_of_ordered
from ...stream.columns.table import Array
from ...stream.model.rows import FOREVER, NO_TIME

# Past this many lanes for one thread, each slice gets its own, which needs no search.
MAX_LEVELS = 64
# Of older slices only the outermost are remembered. One that comes late into them gets a new lane.
DETAIL_NS = 3 * 10**9


class _Chunk(NamedTuple):
    starts: Array  # after `base_ns`, as are the ends
    ends: Array
    base_ns: int
    latest_ns: int  # the latest end in this chunk or any before it

    def outermost(self) -> "_Chunk":
        at = flatten_outermost(self.starts, self.ends)[2]
        starts, ends = self.starts.take(at) - self.starts[0], self.ends.take(at) - self.starts[0]
        smallest = np.uint32 if ends[-1] < 1 << 32 else np.int64
        base_ns = self.base_ns + int(self.starts[0])
        return _Chunk(starts.astype(smallest), ends.astype(smallest), base_ns, self.latest_ns)


class _Level:
    """The slices that one lane of a file holds. None of them cross."""

    def __init__(self) -> None:
        self._chunks: list[_Chunk] = []
        self._old = 0  # how many of them have only their outermost slices

    def admit(self, starts: Array, ends: Array) -> Array:
        """Take those of these ordered slices that fit, and say which."""
        fits, chunks = first_fit(starts, ends, ~self._cross_earlier(starts, ends)), self._chunks
        if fits.any():
            latest_ns = max(int(ends[fits].max()), chunks[-1].latest_ns if chunks else NO_TIME)
            chunks.append(_Chunk(starts[fits], ends[fits], 0, latest_ns))
            self.forget_detail(latest_ns - DETAIL_NS)
        return fits

    def forget_detail(self, before_ns: int) -> None:
        chunks = self._chunks
        while self._old < len(chunks) and chunks[self._old].latest_ns < before_ns:
            chunks[self._old] = chunks[self._old].outermost()
            self._old += 1

    def _cross_earlier(self, starts: Array, ends: Array) -> Array:
        crosses = np.zeros(len(starts), np.bool_)
        for number in reversed(range(len(self._chunks))):
            old_starts, old_ends, base_ns, latest_ns = self._chunks[number]
            if latest_ns <= starts[0]:
                break
            # Only a slice that has the start or the end of a new one inside it can cross that one.
            early_ends = ends[: starts.searchsorted(latest_ns)]
            at = np.flatnonzero(early_ends > base_ns + int(old_starts[0]))
            own_starts, own_ends = starts.take(at) - base_ns, ends.take(at) - base_ns
            insides = old_starts + np.int64(1)
            at_start = innermost_of_ordered(insides, old_ends, own_starts)
            at_end = innermost_of_ordered(insides, old_ends, own_ends)
            if number < self._old:
                crosses[at[(at_start >= 0) | (at_end >= 0)]] = True
            else:
                crosses[at[(at_start >= 0) & (old_ends.take(at_start) < own_ends)]] = True
                crosses[at[(at_end >= 0) & (old_starts.take(at_end) > own_starts)]] = True
        return crosses


class LaneSet:
    """One thread or stream in one file."""

    def __init__(self) -> None:
        self._levels: list[_Level] = []
        self._overflowed = 0

    def forget_detail(self) -> None:
        for level in self._levels:
            level.forget_detail(FOREVER)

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
