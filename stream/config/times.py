"""Times as people type and read them. One with no zone is in this machine's."""

import contextlib
import itertools
import re
import time
from datetime import UTC, date, datetime, timedelta, timezone
from datetime import time as TimeOfDay
from decimal import Decimal
from typing import NamedTuple

from ..model.errors import KinestreamError


class Alternatives(NamedTuple):
    """Two ways to read a time, between which the data will decide."""

    first_ns: int
    second_ns: int
    is_repeated: bool  # by a clock that was put back. Otherwise they are a number in two units


# Nanoseconds since 1970, or something that the data will date.
Moment = int | TimeOfDay | Alternatives

_SECOND = 10**9
_UNITS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}
_AMOUNT = r"([0-9]{1,9}(?:\.[0-9]+)?) ?(weeks?|days?|hours?|min(?:ute)?s?|sec(?:ond)?s?|[wdhms]) ?"
_NS_BY_DIGITS = {10: _SECOND, 13: 10**6, 16: 1000}  # of a count since 1970, from 2001 to 2286
_DAYS_BACK = {"TODAY": 0, "YESTERDAY": 1}
_CLOCK = re.compile(r"[0-9]{1,2}(?::[0-9]{2}){1,2}(?:[.,][0-9]+)?(?: ?[AP]M)?|[0-9]{1,2} ?[AP]M")
_OFFSET = re.compile(r"(?<=[0-9M ])[+-](?:0?[0-9]|1[0-4])(?::?(?:00|15|30|45))?\Z")
_RANGE = re.compile(r"(?:\A| )[0-9]{1,2}:[0-9]{2} ?- ?[0-9]{1,2}:[0-9]{2}\Z|[0-9]-[0-9]+ ?[AP]M")
_LARGEST_OFFSET_S = 14 * 3600
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LATEST_NS = 1 << 62
_NO_TIME = "is not a time such as 03:12, yesterday 3:12 pm, 2026-12-25 03:12, ISO 8601 or -2h"


def nanoseconds_of(moment: datetime) -> int:
    return (moment.astimezone(UTC) - _EPOCH) // timedelta(microseconds=1) * 1000


def parse_moment(text: str) -> Moment:
    """Raises ValueError with the end of a sentence."""
    text = " ".join(text.split())
    found: Moment
    if ago := re.fullmatch(rf"-(?:{_AMOUNT})+|(?:{_AMOUNT})+ago|now", text.lower()):
        amounts = re.findall(_AMOUNT, ago[0])
        seconds = sum(float(amount) * _UNITS[unit[0]] for amount, unit in amounts)
        found = time.time_ns() - round(seconds * _SECOND)
    elif re.fullmatch(r"([0-9]{10}|[0-9]{13}|[0-9]{15,19})(\.[0-9]{1,9})?", text):
        found = since_1970(Decimal(text))
    else:
        try:
            found = _on_the_clock(text.upper())
        except (ArithmeticError, OSError):
            raise ValueError(_NO_TIME) from None
    if isinstance(found, int | Alternatives):
        if abs(found if isinstance(found, int) else found.second_ns) >= _LATEST_NS:
            raise ValueError(_NO_TIME)
    return found


def since_1970(count: Decimal) -> Moment:
    """Its size tells its unit. But a trace whose clock began at boot has few nanoseconds."""
    unit_ns = _NS_BY_DIGITS.get(count.adjusted() + 1, 1)
    found_ns = round(count * unit_ns)
    if unit_ns == 1000:
        return Alternatives(found_ns, round(count), False) if found_ns < _LATEST_NS else int(count)
    return found_ns


def _on_the_clock(text: str) -> Moment:
    # dateutil takes UTC+1 for an hour behind UTC, as POSIX does and nobody else.
    plain = re.sub(r" ?(UTC|GMT)(?=[+-])", " ", re.sub(r"([AP])\.M\.?", r"\1M", text))
    if _RANGE.search(text) or len(_CLOCK.findall(_OFFSET.sub("", plain))) > 1:
        raise ValueError(
            "looks like a range; give its ends apart, as in --from 16:56 --to 16:57. "
            "A zone is written as in 16:56 UTC-05:00"
        )
    day = None
    if named := re.search(r"\b(TODAY|YESTERDAY)\b", plain):
        day = date.fromtimestamp(time.time_ns() // _SECOND) - timedelta(_DAYS_BACK[named[0]])
        plain = plain.replace(named[0], "", 1).strip(" ,") or "00:00"
    typed = _read(plain)
    if isinstance(typed, TimeOfDay):
        return _placed(datetime.combine(day, typed)) if day else typed
    if day:
        raise ValueError(_NO_TIME)
    return _placed(typed)


def _read(text: str) -> datetime | TimeOfDay:
    """dateutil fills in whatever is missing, so other defaults show what was typed."""
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text)
    from dateutil import parser  # type: ignore[import-untyped]

    def read(default: datetime, dayfirst: bool = False) -> datetime:
        try:
            found: datetime = parser.parse(text, default=default, dayfirst=dayfirst, tzinfos=_zone)
        except (parser.ParserError, TypeError):
            raise ValueError(_NO_TIME) from None
        return found

    # Leap years, which have every date, and different days of the week.
    defaults = datetime(2000, 1, 1), datetime(2004, 3, 22)
    one, other = map(read, defaults)
    has_clock = bool(_CLOCK.search(text))
    if has_clock and (one.date(), other.date()) == tuple(map(datetime.date, defaults)):
        return one.timetz()
    if (one.month, one.day) != (other.month, other.day) or text.isdigit():
        raise ValueError(_NO_TIME)
    if not re.match("[0-9]{4}", text) and read(defaults[0], dayfirst=True) != one:
        raise ValueError(f"could be day first or month first; write it as in {one:%Y-%m-%d %H:%M}")
    if one.year == other.year:
        if not re.search("[0-9]{4}", text):
            raise ValueError(f"could have its year first or last; write it as in {one:%Y-%m-%d}")
        return one
    today = date.fromtimestamp(time.time_ns() // _SECOND)
    year = today.year - ((one.month, one.day) > (today.month, today.day))
    return read(datetime(year, 1, 1))


def _zone(name: str | None, offset_s: int | None) -> timezone | None:
    """Of the names, only this machine's own are clear. IST is India's, Israel's and Ireland's."""
    if name and offset_s is None:
        offsets = dict(zip(time.tzname[::-1], (-time.altzone, -time.timezone), strict=True))
        if (offset_s := offsets.get(name)) is None:
            raise ValueError(f"has the unknown zone {name}; give its offset, as in 03:12 UTC+01:00")
    if abs(offset_s or 0) > _LARGEST_OFFSET_S:
        raise ValueError(_NO_TIME)
    return None if offset_s is None else timezone(timedelta(seconds=offset_s))


def _occurrences(moment: datetime) -> list[int]:
    """None in the hour that a clock skips in spring, and two in the one that it repeats."""
    whole_second = moment.replace(microsecond=0)
    first, second = (int(whole_second.replace(fold=fold).timestamp()) for fold in (0, 1))
    seconds = sorted({first, second}) if first <= second else []
    return [at * _SECOND + moment.microsecond * 1000 for at in seconds]


def _placed(moment: datetime) -> Moment:
    if not 1800 < moment.year < 2200:
        raise ValueError(_NO_TIME)
    if not (times := _occurrences(moment)):
        raise ValueError("never was, since the clocks were put forward then")
    return times[0] if len(times) == 1 else Alternatives(times[0], times[1], True)


def dated(moment: Moment, first_ns: int, last_ns: int, after_ns: int | None = None) -> int:
    """A time of day is the first after `after_ns`, or else the last one in this period.

    If the period has none, it is the nearest.
    """

    def distance_ns(at_ns: int) -> int:
        return max(first_ns - at_ns, at_ns - last_ns, 0)

    if isinstance(moment, int):
        return moment
    if isinstance(moment, Alternatives):
        times = [moment.first_ns, moment.second_ns]
        if not moment.is_repeated:
            return min(times, key=distance_ns)
        times = [at_ns for at_ns in times if after_ns is None or at_ns > after_ns] or times
    else:
        near_ns = last_ns if after_ns is None else after_ns
        day = datetime.fromtimestamp(near_ns // _SECOND, moment.tzinfo).date()
        days = (datetime.combine(day + timedelta(at), moment) for at in (2, 1, 0, -1))
        by_day = list(filter(None, map(_occurrences, days)))
        if after_ns is not None:
            return min(at_ns for times in by_day for at_ns in times if at_ns > after_ns)
        times = min(by_day, key=lambda times: min(map(distance_ns, times)))
    if len(times) > 1 and not any(map(distance_ns, times)):
        both = " or ".join(f"'{time_text(at_ns)}'" for at_ns in times)
        raise KinestreamError(f"the clocks were put back, so that time came twice; say {both}")
    return min(times, key=distance_ns)


def local_time(time_ns: int) -> datetime:
    return datetime.fromtimestamp(time_ns // _SECOND, UTC).astimezone()


def time_text(time_ns: int, since_ns: int | None = None, fraction: str = "") -> str:
    """Without the date if that is the same at `since_ns`, and with the zone in a repeated hour."""
    moment = local_time(time_ns)
    is_same_day = since_ns is not None and local_time(since_ns).date() == moment.date()
    text = f"{moment:%H:%M:%S}" if is_same_day else f"{moment:%Y-%m-%d %H:%M:%S}"
    is_repeated = len(_occurrences(moment.replace(tzinfo=None))) > 1
    return f"{text}{fraction} {moment:%Z}" if is_repeated else f"{text}{fraction}"


def instant_text(time_ns: int, since_ns: int) -> str:
    """To the microsecond, in a form that --from takes."""
    return time_text(time_ns, since_ns, f".{time_ns % _SECOND // 1000:06}")


def period_text(from_ns: int, to_ns: int) -> str:
    return f"{time_text(from_ns)} to {time_text(to_ns, from_ns)}"


def zone_text(*times_ns: int) -> str:
    """The zone at these times, with each change."""
    zones = itertools.groupby(map(_zone_at, sorted(times_ns)))
    return ", then ".join(zone for zone, _ in zones)


def _zone_at(time_ns: int) -> str:
    moment = local_time(time_ns)
    offset = f"{moment:%z}"
    return f"{moment:%Z}" if offset == "+0000" else f"{moment:%Z} (UTC{offset[:3]}:{offset[3:5]})"
