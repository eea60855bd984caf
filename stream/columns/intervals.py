"""Questions about half-open time intervals, answered a column at a time."""

import itertools
from collections.abc import Iterator

import numpy as np

from .loops import group_rows, innermost_of_ordered
from .table import Array

_NEVER = np.iinfo(np.int64).max
_MANY_ROWS, _FEW_GROUPS = 1024, 8  # then a pass for each group is faster than sorting


def outer_first(starts: Array, ends: Array) -> Array:
    """The order by start, in which an interval comes before those that it contains."""
    order = starts.argsort(kind="stable")
    ordered = starts.take(order)
    if len(tied := (ordered[1:] == ordered[:-1]).nonzero()[0]):
        is_tied = np.zeros(len(order), np.bool_)
        is_tied[tied] = is_tied[tied + 1] = True
        own = order[is_tied]
        order[is_tied] = own.take(np.lexsort((-ends.take(own), starts.take(own))))
    return order


def innermost(starts: Array, ends: Array, times: Array) -> Array:
    """For each time, the index of the latest-begun interval that holds it, or -1."""
    if not len(starts):
        return np.full(len(times), -1)
    order = outer_first(starts, ends)
    found = innermost_of_ordered(starts.take(order), ends.take(order), times)
    return np.append(order, -1).take(found)


def innermost_on_lane(spans: tuple[Array, Array, Array], lanes: Array, times: Array) -> Array:
    """`innermost` among the (lane, start, end) spans that are on each time's own lane."""
    span_lanes, starts, ends = spans
    result = np.full(len(times), -1)
    by_lane = dict(groups(span_lanes))
    for lane, asked in groups(lanes):
        if (own := by_lane.get(lane)) is not None:
            found = innermost(starts.take(own), ends.take(own), times.take(asked))
            result[asked] = np.where(found < 0, -1, own.take(found))
    return result


def union(starts: Array, ends: Array) -> tuple[Array, Array]:
    """The ordered, disjoint intervals that cover the same time."""
    order = starts.argsort(kind="stable")
    return union_of_ordered(starts.take(order), ends.take(order))


def union_of_ordered(starts: Array, ends: Array) -> tuple[Array, Array]:
    if not len(starts):
        return starts, ends
    reach = np.maximum.accumulate(ends)
    gaps = (starts[1:] > reach[:-1]).nonzero()[0]
    return starts.take(np.append(0, gaps + 1)), reach.take(np.append(gaps, len(reach) - 1))


def covered_before(starts: Array, ends: Array, times: Array) -> Array:
    """How much of these ordered, disjoint intervals lies before each time."""
    if not len(starts):
        return np.zeros(len(times), np.int64)
    begun = starts.searchsorted(times)
    unspent = np.where(begun > 0, np.maximum(ends.take(begun - 1) - times, 0), 0)
    return np.asarray(np.append(0, (ends - starts).cumsum()).take(begun) - unspent)


def complement(starts: Array, ends: Array) -> tuple[Array, Array]:
    """All the time outside these ordered, disjoint intervals."""
    return np.append(-_NEVER, ends), np.append(starts, _NEVER)


def intersect(
    starts: Array, ends: Array, other_starts: Array, other_ends: Array
) -> tuple[Array, Array, Array]:
    """What two ordered, disjoint sets share: starts, ends, and the index of each in the other."""
    first = other_ends.searchsorted(starts, "right")
    counts = np.maximum(other_starts.searchsorted(ends) - first, 0)
    own = np.arange(len(starts)).repeat(counts)
    other = np.arange(len(own)) + (first - (counts.cumsum() - counts)).take(own)
    starts = np.maximum(starts.take(own), other_starts.take(other))
    ends = np.minimum(ends.take(own), other_ends.take(other))
    at = (ends > starts).nonzero()[0]
    return starts.take(at), ends.take(at), other.take(at)


def flatten_outermost(starts: Array, ends: Array) -> tuple[Array, Array, Array]:
    """Ordered, disjoint stretches, each with the index of the earliest interval that holds it."""
    order = outer_first(starts, ends)
    ends = ends.take(order)
    before = np.append(-_NEVER, np.maximum.accumulate(ends)[:-1])
    at = (ends > before).nonzero()[0]
    own = order.take(at)
    return np.maximum(starts.take(own), before.take(at)), ends.take(at), own


def flatten_innermost(starts: Array, ends: Array) -> tuple[Array, Array, Array]:
    """The same, with the latest-begun interval."""
    edges = np.sort(np.append(starts, ends))
    own = innermost(starts, ends, edges[:-1])
    at = ((own >= 0) & (edges[1:] > edges[:-1])).nonzero()[0]
    return edges.take(at), edges.take(at + 1), own.take(at)


def groups(keys: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct integer, in rising order, with the rows that hold it."""
    if not len(keys):
        return
    if (keys == keys[0]).all():
        yield int(keys[0]), np.arange(len(keys))
        return
    if len(keys) > _MANY_ROWS and len((found := group_rows(keys))[0]) <= _FEW_GROUPS:
        for key, number in sorted(zip(keys.take(found[0]).tolist(), itertools.count())):
            yield key, (found[1] == number).nonzero()[0]
        return
    order = keys.argsort(kind="stable")
    ordered = keys.take(order)
    edges = [0, *((ordered[1:] != ordered[:-1]).nonzero()[0] + 1).tolist(), len(keys)]
    for first, last in itertools.pairwise(edges):
        yield int(ordered[first]), order[first:last]
