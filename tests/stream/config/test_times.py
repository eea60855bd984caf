"""Times and selections as people type them."""

import contextlib
import time
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kinestream.stream.config.selection import Selection, parse_range, selection_of
from kinestream.stream.config.times import dated, nanoseconds_of, parse_moment, zone_text

from tests.traces import Trace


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
        ("1798168320.25", "2026-12-25 03:12:00.25"),
        ("1798168320007", "2026-12-25 03:12:00.007"),
        ("1798168320000007", "2026-12-25 03:12:00.000007"),
        ("1798168320000000000", "2026-12-25 03:12"),
        ("3:12 pm", "2026-12-24 14:12"),
        ("12 a.m.", "2026-12-24 23:00"),
        ("03:12 UTC-05:00", "2026-12-25 08:12"),
        ("25.12.2026 03:12", "2026-12-25 02:12"),
        ("Fri Dec 25 03:12:00 CET 2026", "2026-12-25 02:12"),
        ("2026-10-25 02:30 CEST", "2026-10-25 00:30"),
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


@pytest.mark.usefixtures("_in_berlin")
@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("yesterday 03:12", "2026-12-31 02:12"),
        ("3pm yesterday", "2026-12-31 14:00"),
        ("today", "2026-12-31 23:00"),
        ("Dec 25 03:12", "2026-12-25 02:12"),
        ("2 hours ago", "2026-12-31 21:30"),
    ],
)
def test_days_count_back_from_today_in_the_local_zone(monkeypatch, typed, meant):
    monkeypatch.setattr(time, "time_ns", lambda: utc("2026-12-31 23:30"))
    assert parse_moment(typed) == utc(meant)


@pytest.mark.usefixtures("_in_berlin")
@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("16:56-16:57", "looks like a range"),
        ("03:12-05:00", "looks like a range"),
        ("2026-12-25T16:56:10-16:57", "looks like a range"),
        ("3-4pm", "looks like a range"),
        ("16:56 to 16:57", "looks like a range"),
        ("01/02/2026 03:12", "day first or month first"),
        ("25/12/26", "year first or last"),
        ("03:12 IST", "unknown zone IST"),
        ("2026-03-29 02:30", "put forward"),
        ("Sat 03:12", "such as 03:12"),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_reason(typed, said):
    with pytest.raises(ValueError, match=said):
        parse_moment(typed)


def test_sixteen_digits_are_nanoseconds_where_the_clock_began_at_boot():
    assert dated(parse_moment("1798168320000007"), 10**15, 2 * 10**15) == 1798168320000007


@pytest.mark.usefixtures("_in_berlin")
def test_runs_in_the_repeated_hour_have_their_own_zones(cli, report_on, tmp_path):
    for hour, name in enumerate(("summer", "winter")):
        start_us = utc(f"2026-10-25 0{hour}:30") // 1000
        trace = Trace(pid=100 + hour).launch("aten::mm", name, start_us + 10, 60 * 10**6)
        trace.write(tmp_path / f"{name}.json", kinestream={"pid": 100 + hour, "job": name})
    said = cli("report", tmp_path).succeeds().stdout
    assert "02:30:00 CEST to 02:31:00 CEST" in said and "02:30:00 CET to 02:31:00 CET" in said
    assert "Times are in CEST (UTC+02:00), then CET (UTC+01:00)." in said
    refusal = cli("report", tmp_path, "--from", "02:30:30").stderr
    assert "say '2026-10-25 02:30:30 CEST' or '2026-10-25 02:30:30 CET'" in refusal
    for flags, meant in [
        (("--from", "02:30:30 CET"), "winter"),
        (("--from", "02:30:30 CEST", "--to", "02:40"), "summer"),
    ]:
        assert [kernel["name"] for kernel in report_on(tmp_path, *flags)["kernels"]] == [meant]
    alone = report_on(tmp_path / "winter.json", "--from", "2026-10-25 02:30:30")
    assert alone["start_ns"] == utc("2026-10-25 01:30:30")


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
