"""Sums by name: the one shape of every table of answers."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ..columns.memo import factorize
from ..columns.table import Array, Held
from .extent import CPU

COUNT, NS, BYTES = 0, 1, 2  # columns; in a histogram, the buckets follow NS
OTHER = "other"
BUCKETS_NS = np.array([4_000, 16_000, 64_000, 250_000, 10**6, 4 * 10**6, 16 * 10**6, 10**8, 10**9])
HISTOGRAM_WIDTH = 2 + len(BUCKETS_NS) + 1


class Tally(NamedTuple):
    """One row of integers for each distinct name."""

    names: list[str]
    values: Array
    # Where it is known: the duration and the start of each name's longest, which do not add up.
    longest: Array | None = None

    def column(self, at: int = NS) -> dict[str, int]:
        return dict(zip(self.names, self.values[:, at].tolist(), strict=True))

    def renamed(self, rename: Callable[[str], str]) -> "Tally":
        return _distinct(list(map(rename, self.names)), self.values, self.longest)

    def narrowed(self, width: int = 2) -> "Tally":
        return Tally(self.names, self.values[:, :width].copy(), self.longest)

    def without(self, name: str) -> "Tally":
        return self.take([at for at, other in enumerate(self.names) if other != name])

    def take(self, rows: list[int]) -> "Tally":
        longest = None if self.longest is None else self.longest[rows]
        return Tally([self.names[at] for at in rows], self.values[rows], longest)

    def in_fixed_order(self) -> "Tally":
        """So that equal times are listed alike, in whatever order they were added."""
        starts = [0] * len(self.names) if self.longest is None else self.longest[:, 1].tolist()
        keys = list(zip(starts, self.names, strict=True))
        return self.take(sorted(range(len(keys)), key=keys.__getitem__))

    def heaviest(self, most: int) -> "Tally":
        """In falling order of time, with all but `most` names added up under `other`."""
        order = (-self.values[:, NS]).argsort(kind="stable")
        names = [self.names[at] for at in order[:most].tolist()]
        longest = None if self.longest is None else self.longest.take(order, axis=0)
        values = self.values.take(order, axis=0)
        return _distinct(names + [OTHER] * (len(order) - len(names)), values, longest)


def column_of(tables: Mapping[tuple[str, int], Tally], table: str, at: int = NS) -> dict[str, int]:
    """Of a table that belongs to no device. Empty if there is no such table."""
    return tables[table, CPU].column(at) if (table, CPU) in tables else {}


def most_on_a_device(tables: Mapping[tuple[str, int], Tally], table: str, name: str) -> int:
    own = (tally for key, tally in tables.items() if key[0] == table)
    return max((tally.column().get(name, 0) for tally in own), default=0)


def _distinct(names: list[str], values: Array, longest: Array | None = None) -> Tally:
    # The first row with each one's name, for one look-up of each.
    first_rows: dict[str, int] = {}
    firsts = np.fromiter(map(first_rows.setdefault, names, itertools.count()), np.intp, len(names))
    if len(first_rows) == len(names):
        return Tally(names, values, longest)
    index = ((firsts == np.arange(len(names))).cumsum() - 1).take(firsts)
    sums = np.zeros((len(first_rows), values.shape[1]), np.int64)
    add_rows(sums, index, values)
    longest = None if longest is None else _longest(len(sums), index, *longest.T)
    return Tally(list(first_rows), sums, longest)


def add_rows(sums: Array, index: Array, rows: Array) -> None:
    """Adds each to the first columns of that row of `sums`, which must be contiguous."""
    cells = index[:, np.newaxis] * sums.shape[1] + np.arange(rows.shape[1])
    np.add.at(sums.reshape(-1), cells.ravel(), rows.ravel())  # it is quick in one dimension only


def with_longest(sums: Tally, index: Array, durations: Array, starts: Array) -> Tally:
    """`index` has the row that each duration has gone into."""
    return sums._replace(longest=_longest(len(sums.names), index, durations, starts))


def _longest(size: int, index: Array, durations: Array, starts: Array) -> Array:
    """Of equally long ones the latest, so that the order of adding does not matter."""
    longest = np.zeros((size, 2), np.int64)
    most, start = longest[:, 0], longest[:, 1]
    np.maximum.at(most, index, durations)
    at = (durations == most.take(index)).nonzero()[0]
    np.maximum.at(start, index.take(at), starts.take(at))
    return longest


def sum_by(index: Array, values: Array, size: int) -> Array:
    """As `bincount` with weights, whose floats would lose nanoseconds."""
    sums = np.zeros(size, np.int64)
    np.add.at(sums, index, values)
    return sums


def tally(names: Held, durations: Array, *more: Array, histogram: bool = False) -> Tally:
    return tally_indexed(*factorize(names), durations, *more, histogram=histogram)


def tally_indexed(
    names: list[str],
    index: Array,
    durations: Array,
    *more: Array,
    histogram: bool = False,
    starts: Array | None = None,
) -> Tally:
    """For a column that is factorized already. With `starts`, it has each name's longest."""
    size, index = len(names), index.astype(np.intp, copy=False)
    columns = [np.bincount(index, minlength=size)]
    columns += [sum_by(index, values, size) for values in (durations, *more)]
    if histogram:
        buckets = len(BUCKETS_NS) + 1
        cells = index * buckets + BUCKETS_NS.searchsorted(durations)
        columns.append(np.bincount(cells, minlength=size * buckets).reshape(size, buckets))
    used = columns[COUNT].nonzero()[0]
    if len(used) < size:
        names = [names[at] for at in used.tolist()]
    longest = None if starts is None else _longest(size, index, durations, starts)[used]
    return _distinct(names, np.column_stack(columns)[used], longest)


def tally_of(times_ns: Mapping[str, int]) -> Tally:
    """For times that are not made of things to count."""
    values = np.zeros((len(times_ns), 2), np.int64)
    values[:, NS] = list(times_ns.values())
    return Tally(list(times_ns), values)


def merge(tallies: Iterable[Tally]) -> Tally:
    """There must be at least one. The result is as wide as the narrowest."""
    parts = list(tallies)
    if len(parts) == 1:
        return parts[0]
    width = min(part.values.shape[1] for part in parts)
    values = np.concatenate([part.values[:, :width] for part in parts])
    names = list(itertools.chain.from_iterable(part.names for part in parts))
    if all(part.longest is None for part in parts):
        return _distinct(names, values)
    longest = [
        np.zeros((len(part.names), 2), np.int64) if part.longest is None else part.longest
        for part in parts
    ]
    return _distinct(names, values, np.concatenate(longest))
