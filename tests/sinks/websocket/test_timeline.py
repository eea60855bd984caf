"""Level of detail: what the agent sends for a viewport. No I/O."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kinestream.sinks.websocket.timeline import lookup
from kinestream.sinks.websocket.timeline.matches import Match
from kinestream.sinks.websocket.timeline.timeline import Timeline
from kinestream.sinks.websocket.timeline.view_frames import Cursor, frame, level_for
from kinestream.sinks.websocket.view_requests import RequestError, parse_request
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import FOREVER, Rows
from kinestream.stream.runtime.history import History
from msgspec.structs import astuple

from tests.activities import MS, SECOND, span

SPANS = st.tuples(st.integers(0, 60 * MS), st.integers(0, 3 * MS), st.integers(1, 2))
BATCHES = st.lists(st.lists(SPANS, min_size=1, max_size=12), min_size=1, max_size=6)


def batch_of(process, spans):
    starts, lengths, tids = map(np.array, zip(*spans, strict=True))
    return Batch(process, span("op", starts, starts + lengths, tid=tids), 100 * MS)


def listed(fields):
    """Each item's end, start, lane and count."""
    return [
        (fields.origin_ns + start + length, fields.origin_ns + start, lane.lane, count)
        for lane in fields.lanes
        for start, length, count in zip(lane.start, lane.duration, lane.count, strict=True)
    ]


def whole(track, level, from_ns=0, to_ns=FOREVER):
    return listed(frame(track, Cursor(level).advance(track, from_ns, to_ns, Match()))[0])


@given(BATCHES, st.sampled_from([0, 12, 19, 20, 22, 25]))
def test_patches_add_up_to_the_whole_frame_which_counts_everything_once(batches, level):
    timeline, process, cursor, held = Timeline(History()), Process(1), Cursor(level), []
    for spans in batches:
        timeline.add(timeline.history.add(batch_of(process, spans)))
        timeline.flush()
        track = timeline.tracks[process.key]
        fields, _ = frame(track, cursor.advance(track, 0, FOREVER, Match()))
        held = [one for one in held if fields.patch and one[0] < fields.from_ns]
        held += listed(fields)
        assert sorted(held) == sorted(whole(track, level))
    assert sum(count for *_, count in held) == sum(map(len, batches))
    if level == 0:
        every = [(start + length, start) for spans in batches for start, length, _ in spans]
        assert sorted(one[:2] for one in held) == sorted(every)


def flood(timeline, process, seconds, rate=50_000):
    for tenth in seconds:
        starts = tenth * SECOND // 10 + np.arange(rate // 10) * (SECOND // rate)
        timeline.add(
            timeline.history.add(Batch(process, span("op", starts, starts + 500), int(starts[-1])))
        )
    timeline.flush()
    return timeline.tracks[process.key]


def test_a_frames_size_follows_the_pixels_and_not_the_rate():
    level = level_for(SECOND, 1000)
    for rate in (5_000, 500_000):
        items = whole(flood(Timeline(History()), Process(1), range(10), rate), level)
        assert 250 <= len(items) <= 501 and sum(count for *_, count in items) == rate


def test_old_time_keeps_an_outline_in_bounded_memory_and_a_paused_view_its_detail():
    timeline, process = Timeline(History(4 << 20)), Process(1)
    track = flood(timeline, process, range(2))
    timeline.pin("viewer", 0, MS)
    flood(timeline, process, range(2, 1200))
    assert sum(track.tier_bytes) < (4 << 20) / 5
    assert sum(count for *_, count in whole(track, 32)) == 120 * 50_000
    assert [count for *_, count in whole(track, 0, 0, MS)] == [1] * 51
    timeline.unpin("viewer")
    assert min(count for *_, count in whole(track, 0, 0, MS)) > 1


@given(BATCHES, st.booleans())
@settings(max_examples=30)
def test_search_visits_every_match_once_in_order(batches, backwards):
    timeline, process = Timeline(History()), Process(1)
    spans = sorted({one for spans in batches for one in spans})
    timeline.add(
        timeline.history.add(
            Batch(process, Rows.concat([batch_of(process, spans).rows, span("x", 1, 2)]), 0)
        )
    )
    timeline.flush()
    place, seen = lookup.Place(SECOND if backwards else -1, 0, 0, 0), []
    for _ in spans:
        found = lookup.search(timeline.shown(), Match("OP"), place, backwards)
        seen.append((found.index, found.place.start_ns))
        place = lookup.Place(*astuple(found.place))._replace(lane=int(found.place.lane))
    assert seen[:: -1 if backwards else 1] == [(at, one[0]) for at, one in enumerate(spans)]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.integers().map(str),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("start_ns"), inner),
    max_leaves=4,
)
KEYS = (
    "id",
    "start_ns",
    "end_ns",
    "span_ns",
    "pixels",
    "processes",
    "match",
    "text",
    "after",
    "lane",
)


@given(
    st.sampled_from(["view", "summary", "select", "search", "other"]),
    st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3),
    st.binary(max_size=20),
)
@pytest.mark.fuzz
def test_a_request_is_read_or_refused_with_a_reason(sort, fields, noise):
    usual = {"type": sort, "start_ns": 0, "span_ns": 5, "pixels": 5}
    assert parse_request(json.dumps(usual | {"type": "view"})).pixels == 5
    for data in (json.dumps(usual | fields), noise):
        with contextlib.suppress(RequestError):
            assert type(parse_request(data)).__name__.lower() == sort


def test_a_time_in_a_request_may_be_a_string_and_keeps_every_nanosecond():
    time_ns = 1_800_000_000_000_000_001
    for given_ns in (time_ns, str(time_ns)):
        request = {"type": "select", "start_ns": given_ns, "lane": str((1 << 63) - 1)}
        assert parse_request(json.dumps(request)).place == (time_ns, 0, (1 << 63) - 1, time_ns)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"type": "nonsense"}, "view, summary, select, search or history"),
        ({"type": "view"}, "pixels"),
        ({"type": "summary", "processes": list(range(33))}, "processes must be"),
        ({"type": "summary", "flame": "up"}, "wall or idle"),
        ({"type": "search", "table": "idle"}, "kernels, ops"),
        ({"type": "search", "after": {"start_ns": 1 << 63}}, "after.start_ns must be"),
    ],
)
def test_a_refusal_names_what_is_wrong(fields, named):
    with pytest.raises(RequestError, match=named):
        parse_request(json.dumps({"span_ns": 5} | fields))
