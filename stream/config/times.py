"""Times as people type and read them. One with no zone is in this machine's."""

import re
import time
from datetime import UTC, datetime, timedelta
from datetime import time as TimeOfDay

Moment = int | TimeOfDay  # nanoseconds since 1970, or a time of day that the data will date

_SECOND = 10**9
_UNITS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "min": 60, "s": 1}
_AMOUNT = r"([0-9]{1,9}(?:\.[0-9]+)?) ?(w|d|h|min|m|s) ?"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LATEST_NS = 1 << 62


def nanoseconds_of(moment: datetime) -> int:
    return (moment.astimezone(UTC) - _EPOCH) // timedelta(microseconds=1) * 1000


def parse_moment(text: str) -> Moment:
    """Raises ValueError with the end of a sentence."""
    text = text.strip()
    ago = re.fullmatch(rf"-(?:{_AMOUNT})+|(?:{_AMOUNT})+ago|now", text.lower())
    if ago:
        amounts = re.findall(_AMOUNT, ago[0])
        seconds = sum(float(amount) * _UNITS[unit] for amount, unit in amounts)
        found = time.time_ns() - round(seconds * _SECOND)
    elif re.fullmatch(r"[0-9]{15,19}", text):  # as our JSON has them
        found = int(text)
    elif re.fullmatch(r"[0-9]{10}", text):  # as `date +%s` has them
        found = int(text) * _SECOND
    else:
        text = re.sub(r"(?:^|(?<=[ T]))([0-9]:)", r"0\1", text.upper())
        text = re.sub(r" ?(UTC|Z)$", "Z", text)
        try:
            if re.match(r"[0-9]{2}:", text):
                return TimeOfDay.fromisoformat(text)
            found = nanoseconds_of(datetime.fromisoformat(text))
        except (ValueError, OverflowError, OSError):
            found = _LATEST_NS
    if abs(found) >= _LATEST_NS:
        raise ValueError("is not a time such as 03:12, 2026-12-25 03:12, ISO 8601 or -2h")
    return found


def dated(moment: Moment, first_ns: int, last_ns: int, after_ns: int | None = None) -> int:
    """A time of day is the first after `after_ns`, or else the last one in this period.

    If the period has none, it is the nearest.
    """
    if isinstance(moment, int):
        return moment
    near_ns = last_ns if after_ns is None else after_ns
    day = datetime.fromtimestamp(near_ns // _SECOND, moment.tzinfo).date()
    times = [nanoseconds_of(datetime.combine(day + timedelta(at), moment)) for at in (1, 0, -1)]
    if after_ns is not None:
        return min(at_ns for at_ns in times if at_ns > after_ns)
    return min(times, key=lambda at_ns: max(first_ns - at_ns, at_ns - last_ns, 0))


def local_time(time_ns: int) -> datetime:
    return datetime.fromtimestamp(time_ns // _SECOND).astimezone()


def time_text(time_ns: int, since_ns: int | None = None) -> str:
    """Without the date, if that is the same as at `since_ns`."""
    moment = local_time(time_ns)
    is_same_day = since_ns is not None and local_time(since_ns).date() == moment.date()
    return f"{moment:%H:%M:%S}" if is_same_day else f"{moment:%Y-%m-%d %H:%M:%S}"


def instant_text(time_ns: int, since_ns: int) -> str:
    """To the microsecond, in a form that --from takes."""
    return f"{time_text(time_ns, since_ns)}.{time_ns % _SECOND // 1000:06}"


def period_text(from_ns: int, to_ns: int) -> str:
    return f"{time_text(from_ns)} to {time_text(to_ns, from_ns)}"


def zone_text(time_ns: int) -> str:
    moment = local_time(time_ns)
    offset = f"{moment:%z}"
    return f"{moment:%Z}" if offset == "+0000" else f"{moment:%Z} (UTC{offset[:3]}:{offset[3:5]})"
