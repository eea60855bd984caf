"""Which part of a folder a user has asked for."""
# ruff: noqa: RUF009 (`option` returns a field)

import contextlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from decimal import Decimal
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from .declaring import option, options_of
from .key_values import ConfigError
from .times import Moment, nanoseconds_of, parse_moment, since_1970
from .values import parse_id

_LAST = (1 << 62) - 1
Range = tuple[int, int]
_option = partial(option, None)


def parse_range(text: str) -> Range:
    """Both ends belong to it."""
    found = re.fullmatch(r"([0-9]{0,18})(?: ?(-|:|\.\.) ?([0-9]{0,18}))?", text.strip())
    if not found or not (found[1] or found[3]):
        raise ValueError("is not a number or a range, such as 100-120 or 100-")
    first = int(found[1] or 0)
    last = int(found[3] or _LAST) if found[2] else first
    if last < first:
        raise ValueError("ends before it starts")
    return first, last


def _ranges(text: str) -> tuple[Range, ...]:
    return tuple(map(parse_range, text.split(",")))


class Condition(NamedTuple):
    """On one field of a span's metadata."""

    key: str
    value: str

    @property
    def text(self) -> str:
        return f"{self.key}={self.value}"

    def holds_for(self, metadata: Mapping[str, Any]) -> bool:
        found = metadata.get(self.key)
        if isinstance(found, bool):
            return self.value.lower() == str(found).lower()
        if isinstance(found, int | float):
            with contextlib.suppress(ArithmeticError):
                return Decimal(self.value) == Decimal(str(found))
        return found == self.value


def _conditions(text: str) -> tuple[Condition, ...]:
    """Repeated flags come joined by commas, which a value can have too."""
    pairs = [part.partition("=") for part in re.split(r",(?=[^,=]+=)", text)]
    if not all(key and sign for key, sign, _ in pairs):
        raise ValueError("is not KEY=VALUE, such as id=90")
    return tuple(Condition(key, value) for key, _, value in pairs)


@dataclass(frozen=True)
class Selection:
    start: Moment | None = _option(
        "TIME", parse_moment, "As 03:12, 2026-12-25 03:12, ISO 8601 or -2h."
    )
    end: Moment | None = _option("TIME", parse_moment, "Likewise.")
    steps: Range | None = _option("FIRST-LAST", parse_range, "Only these steps.")
    job: str | None = _option("NAME", parse_id, "Only this job.")
    rank: tuple[Range, ...] | None = _option("LIST", _ranges, "Only these ranks, as 0,2-3.")
    run: str | None = _option(
        "N|last|ID", parse_id, "Only this run, by its number or its trace ID."
    )
    span: str | None = _option("NAME", str, "Only the one span of this name, and its own work.")
    where: tuple[Condition, ...] = option(
        (), "KEY=VALUE", _conditions, "Which span that is, by its metadata."
    )

    def __bool__(self) -> bool:
        return self != Selection()

    def has_rank(self, rank: int) -> bool:
        return self.rank is None or any(first <= rank <= last for first, last in self.rank)


FIELDS = {own.name: own for own in options_of(Selection)}


def selection_of(keywords: dict[str, Any]) -> Selection:
    """From the Python API, which takes what the flags do, and Python's own types."""
    if unknown := keywords.keys() - FIELDS.keys():
        raise TypeError(f"{min(unknown)!r} is not one of {', '.join(FIELDS)}")
    fields: dict[str, Any] = {}
    for name, value in keywords.items():
        try:
            fields[name] = FIELDS[name].default if value is None else _field(name, value)
        except ValueError as error:
            raise ConfigError(f"{name}: {value!r} {error}") from None
    return Selection(**fields)


def _field(name: str, value: Any) -> Any:
    if name in ("start", "end") and not isinstance(value, str):
        if isinstance(value, timedelta):
            value = datetime.now().astimezone() - abs(value)
        if isinstance(value, datetime):
            return nanoseconds_of(value)
        if isinstance(value, time):
            return value
        if isinstance(value, Real):
            return since_1970(Decimal(str(value)))
    elif name == "where" and isinstance(value, Mapping):
        return tuple(Condition(str(key), str(wanted)) for key, wanted in value.items())
    elif isinstance(value, range) and value.step == 1:
        value = f"{value.start}-{value.stop - 1}"
    elif isinstance(value, Iterable) and not isinstance(value, str):
        value = ("-" if name == "steps" else ",").join(map(str, value))
    return FIELDS[name].parse(str(value))
