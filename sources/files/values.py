"""Numbers, texts and arguments in the many ways that traces spell them."""

import contextlib
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from ...stream.columns.table import Array
from ...stream.model.metadata import encode_shallow_metadata
from ...stream.model.rows import LATEST_NS, NO_TIME
from ...stream.model.text import valid_unicode
from .decoding import TooDeepError
from .whole_numbers import whole

_LATEST_US = LATEST_NS // 1000
_FOLDED_IDS = 1 << 61


def nanoseconds(microseconds: Any) -> int:
    """NO_TIME for what is not a time."""
    if isinstance(microseconds, str | float):
        with contextlib.suppress(ArithmeticError):
            microseconds = Decimal(microseconds) + 0  # adding raises on a signalling NaN
    if type(microseconds) is int or (type(microseconds) is Decimal and microseconds.is_finite()):
        if -_LATEST_US < microseconds < _LATEST_US:
            return round(microseconds * 1000)
    return NO_TIME


def column_of_nanoseconds(microseconds: Sequence[Any]) -> Array:
    if set(map(type, microseconds)) <= {int, float}:
        with contextlib.suppress(OverflowError):
            given = np.array(microseconds, np.float64)
            if (np.abs(given) < _LATEST_US).all():
                fraction, integral = np.modf(given)  # their product with 1,000 would be rounded
                fraction_ns = np.rint(fraction * 1000).astype(np.int64)
                return np.asarray(integral.astype(np.int64) * 1000 + fraction_ns)
    return np.fromiter(map(nanoseconds, microseconds), np.int64, len(microseconds))


def take_id(args: dict[str, Any], key: str, least: int) -> int:
    """Move an argument to its column, if it is an id. If not, `least` - 1."""
    value = whole(args.get(key))
    if type(value) is not int or not -(1 << 63) <= value < 1 << 64 or -1 <= value < least:
        return least - 1
    del args[key]
    # One that was hashed, or has overflowed, is folded into the column's range.
    return value if 0 <= value < _FOLDED_IDS * 2 else _FOLDED_IDS + value % (_FOLDED_IDS - 1)


def take_text(args: dict[str, Any], key: str) -> str:
    return valid_unicode(args.pop(key)) if isinstance(args.get(key), str) and args[key] else ""


def text(value: Any) -> str:
    return "" if value is None else valid_unicode(value if isinstance(value, str) else str(value))


def member(values: dict[str, Any], key: str, wanted: type) -> Any:
    value = values.get(key)
    fits = type(value) is wanted and (not isinstance(value, int) or abs(value) < LATEST_NS)
    return value if fits else None


def checked_metadata(values: dict[str, Any]) -> bytes:
    try:
        return encode_shallow_metadata(values) if values else b""
    except RecursionError:
        raise TooDeepError from None
