"""An activity's typed arguments.

They travel as the members of a JSON object, without its braces, so that a trace writer can splice
them in unparsed and equal arguments share one `bytes`.
"""

import contextlib
import json
import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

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
ASYNC_RANGE = b'"Async range":true'  # it may pause or end elsewhere, so it encloses nothing
MAX_NESTING = 100  # of what users and files give us
_MOST_BYTES = 1 << 44
_encode = msgspec.json.Encoder(decimal_format=float).encode


def encode_metadata(values: Mapping[str, Any]) -> bytes:
    """Valid JSON, also for lone surrogates, NaN, infinity and integers of any size."""
    with contextlib.suppress(TypeError, UnicodeEncodeError):
        if b"null" not in (encoded := _encode(values)):  # which msgspec writes for NaN too
            return encoded[1:-1]
    return _encode(_encodable(values))[1:-1]


def encode_shallow_metadata(values: Mapping[str, Any]) -> bytes:
    """For values from outside. Raises RecursionError if they lie over MAX_NESTING levels deep."""
    members = encode_metadata(values)
    may_be_deep = members.count(b"[") + members.count(b"{") >= MAX_NESTING
    if may_be_deep and _depth(values) > MAX_NESTING:
        raise RecursionError(f"metadata is nested more than {MAX_NESTING} levels deep")
    return members


def decode_json(text: bytes) -> Any:
    """Raises ValueError or RecursionError."""
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # it has no way to take NaN, infinity or a lone surrogate
        return json.loads(text.decode(errors="replace"))


def decode_metadata(members: bytes) -> dict[str, Any]:
    for constant, spelling in _NOT_FINITE.items():
        members = members.replace(spelling, constant.encode())
    values: dict[str, Any] = decode_json(b"{%b}" % members)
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


def _depth(value: Any) -> int:
    if isinstance(value, Mapping):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list | tuple) else 0


def _encodable(value: Any) -> Any:
    match value:
        case str():
            return valid_unicode(str(value))
        case float() | Decimal() if math.isfinite(value):
            return float(value)
        case float() | Decimal():
            return msgspec.Raw(_NOT_FINITE[json.dumps(float(value))])
        case Mapping():
            return {valid_unicode(str(key)): _encodable(item) for key, item in value.items()}
        case list() | tuple():
            return [_encodable(item) for item in value]
        case _:
            return value
