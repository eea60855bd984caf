"""An activity's typed arguments.

They travel as the members of a JSON object, without its braces, so that a trace writer can splice
them in unparsed and equal arguments share one `bytes`.
"""

import json
import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import orjson

from .rows import Rows
from .text import valid_unicode

# JSON has no such floats. Any reader takes these as the strings "NaN", "Infinity" and "-Infinity";
# the needless escape lets `decode_metadata` tell them from real strings.
_NOT_FINITE = {
    "NaN": rb'"\u004eaN"',
    "Infinity": rb'"\u0049nfinity"',
    "-Infinity": rb'"\u002dInfinity"',
}
UNFINISHED = b'"unfinished":true'
_MOST_BYTES = 1 << 44


def encode_metadata(values: Mapping[str, Any]) -> bytes:
    try:
        encoded = orjson.dumps(values, default=_plain_number)
        # orjson writes NaN and infinity as null.
        if b"null" not in encoded:
            return encoded[1:-1]
    except orjson.JSONEncodeError:
        pass
    return orjson.dumps(_encodable(values))[1:-1]


def decode_metadata(members: bytes) -> dict[str, Any]:
    for constant, spelling in _NOT_FINITE.items():
        members = members.replace(spelling, constant.encode())
    values: dict[str, Any] = json.loads(b"{%b}" % members)
    return values


def whole(values: Mapping[str, Any], key: str, otherwise: int = 0) -> int:
    """A whole number from metadata, where a replayed file can hold anything."""
    value = values.get(key)
    return value if type(value) is int and 0 <= value < _MOST_BYTES else otherwise


def join_metadata(*parts: bytes) -> bytes:
    return b",".join(filter(None, parts))


def mark_unfinished(spans: Rows) -> Rows:
    """For spans that are reported without having ended."""
    marked = [join_metadata(own, UNFINISHED) for own in spans["metadata"]]
    return spans.replace(metadata=np.array(marked, object))


def _plain_number(value: object) -> float:
    if isinstance(value, Decimal):
        return float(value)
    raise TypeError


def _encodable(value: Any) -> Any:
    match value:
        case str():
            return valid_unicode(value)
        case float() | Decimal():
            number = float(value)
            finite = math.isfinite(number)
            return number if finite else orjson.Fragment(_NOT_FINITE[json.dumps(number)])
        case int() if not -(1 << 63) <= value < 1 << 64:
            return orjson.Fragment(str(value))
        case Mapping():
            return {valid_unicode(key): _encodable(item) for key, item in value.items()}
        case list() | tuple():
            return [_encodable(item) for item in value]
        case _:
            return value
