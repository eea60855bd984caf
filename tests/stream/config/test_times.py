"""Times and selections as people type them."""

import contextlib
import time
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kinestream.stream.config.selection import Selection, parse_range, selection_of
from kinestream.stream.config.times import dated, nanoseconds_of, parse_moment, zone_text


def utc(text):
    return nanoseconds_of(datetime.fromisoformat(text).replace(tzinfo=UTC))


@pytest.fixture
def _in_berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("_in_berlin")
@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("03:12", "2026-12-25 02:12"),
        ("3:12:05.5", "2026-12-25 02:12:05.5"),
        ("23:00", "2026-12-24 22:00"),
        ("03:12 utc", "2026-12-25 03:12"),
        ("2026-12-25 03:12", "2026-12-25 02:12"),
        ("2026-07-01 3:12", "2026-07-01 01:12"),
        ("2026-12-25", "2026-12-24 23:00"),
        ("2026-12-25T03:12:00-05:00", "2026-12-25 08:12"),
        ("20261225T031200.000000Z", "2026-12-25 03:12"),
        ("1798168320", "2026-12-25 03:12"),
        ("1798168320000000000", "2026-12-25 03:12"),
    ],
)
def test_time_means_its_last_occurrence_in_the_data_and_in_the_local_zone(typed, meant):
    assert dated(parse_moment(typed), utc("2026-12-20"), utc("2026-12-25 09:00")) == utc(meant)
    assert zone_text(utc("2026-12-25")) == "CET (UTC+01:00)"


def test_time_of_day_outside_the_data_is_the_nearest_and_an_end_follows_its_start():
    held = utc("2026-12-25 03:00"), utc("2026-12-25 03:15")
    assert dated(parse_moment("03:20Z"), *held) == utc("2026-12-25 03:20")
    assert dated(parse_moment("23:50Z"), *held) == utc("2026-12-24 23:50")
    assert dated(parse_moment("00:10Z"), *held, utc("2026-12-20 23:50")) == utc("2026-12-21 00:10")


@pytest.mark.parametrize(
    ("typed", "seconds"), [("-2h", 7200), ("-1h30m", 5400), ("1.5 d ago", 129_600), ("now", 0)]
)
def test_relative_time(monkeypatch, typed, seconds):
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)
    assert parse_moment(typed) == 10**18 - seconds * 10**9


@pytest.mark.parametrize(
    "typed", ["", "25:00", "2h", "312", "yesterday-ish", "9999-01-01", "-999999999w"]
)
def test_other_times_are_refused_with_examples(typed):
    with pytest.raises(ValueError, match="such as 03:12"):
        parse_moment(typed)


def test_python_takes_its_own_types():
    moment = datetime(2026, 12, 25, 3, tzinfo=UTC)
    assert selection_of(
        {"start": moment, "steps": range(5, 8), "rank": [0, 2], "run": 2}
    ) == Selection(utc("2026-12-25 03:00"), steps=(5, 7), rank=((0, 0), (2, 2)), run="2")
    assert selection_of({"start": timedelta(hours=-2)}).start < time.time_ns() - 7199 * 10**9
    assert [parse_range(one)[0] for one in ("5", "5-", "5:9", "5..9", "-9")] == [5, 5, 5, 5, 0]


@pytest.mark.fuzz
@given(st.text("0123456789:-+. TZhmdago", max_size=24) | st.text(max_size=8))
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(ValueError):
        first, last = parse_range(text)
        assert 0 <= first <= last
    try:
        moment = parse_moment(text)
    except ValueError:
        return
    assert abs(dated(moment, 0, 10**18)) < 1 << 62
