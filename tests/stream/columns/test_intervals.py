"""The vectorised interval logic, against plain loops."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from kinestream.sinks.chrome.overlaps import DETAIL_NS, LaneSet
from kinestream.stream.columns.coverage import Coverage
from kinestream.stream.columns.intervals import innermost

INTERVAL = st.tuples(st.integers(0, 40), st.integers(0, 15)).map(lambda pair: (pair[0], sum(pair)))
BATCHES = st.lists(st.lists(INTERVAL, min_size=1, max_size=12), max_size=6)


def columns(intervals):
    return np.array(intervals, np.int64).reshape(-1, 2).T


def cross(one, other):
    return one[0] < other[0] < one[1] < other[1] or other[0] < one[0] < other[1] < one[1]


@given(st.lists(INTERVAL, max_size=30))
def test_innermost_is_the_latest_begun_and_then_the_shortest(intervals):
    for time, found in enumerate(innermost(*columns(intervals), np.arange(60)).tolist()):
        holding = [(start, end) for start, end in intervals if start <= time < end]
        expected = max(holding, key=lambda one: (one[0], -one[1]), default=None)
        assert (intervals[found] if found >= 0 else None) == expected


@given(BATCHES)
def test_busy_time_is_the_union_in_any_order(batches):
    busy = Coverage()
    for batch in batches:
        busy.add(*columns(batch))
    assert busy.total_ns == len({ns for batch in batches for one in batch for ns in range(*one)})


@given(BATCHES)
def test_slices_never_cross_on_a_lane_and_move_only_if_they_would(batches):
    track, placed = LaneSet(), []
    for batch in batches:
        placed += zip(batch, track.place(*columns(batch)).tolist(), strict=True)
    for (one, level), (other, other_level) in itertools.combinations(placed, 2):
        assert level != other_level or not cross(one, other)
    for one, level in placed:
        assert level == 0 or any(cross(one, other) for other, its in placed if its == level - 1)


def test_slice_that_comes_seconds_late_gets_an_extra_lane_only_if_it_could_cross():
    def place(*slices):
        return lanes.place(*np.array(slices).T).tolist()

    lanes, later = LaneSet(), 2 * DETAIL_NS
    assert place((100, 200), (110, 150), (300, 400)) == [0, 0, 0]
    assert place((later, later + 10)) == [0]
    assert place((140, 160), (210, 290), (0, later + 20)) == [1, 0, 0]
