"""Records as JSON, which no name can break."""

import math
import re
from collections.abc import Callable
from dataclasses import asdict, is_dataclass
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, structs

from ..model.text import valid_unicode

_BEYOND_ASCII = re.compile("[^\0-~]+")


def _with_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    match value:
        case str():
            return valid_unicode(value)
        case Struct():
            return structs.replace(value, **_with_leaves(structs.asdict(value), convert))
        case dict():
            return {valid_unicode(key): _with_leaves(item, convert) for key, item in value.items()}
        case list() | tuple():
            return [_with_leaves(item, convert) for item in value]
        case _ if is_dataclass(value):
            return _with_leaves(asdict(value), convert)  # type: ignore[arg-type]
    return convert(value.item() if isinstance(value, np.generic) else value)


def _for_javascript(value: Any) -> Any:
    """A double holds no time since 1970 to the nanosecond."""
    if isinstance(value, int) and abs(value) >= 1 << 53:
        return str(value)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def encode(message: Struct) -> bytes:
    """For a browser."""
    return msgspec.json.encode(_with_leaves(message, _for_javascript), enc_hook=np.ndarray.tolist)


def _escaped(found: re.Match[str]) -> str:
    return "\\u" + found[0].encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")


def json_text(document: object, convert: Callable[[Any], Any] = lambda value: value) -> str:
    """Indented, and in ASCII, so that a terminal acts on nothing in it."""
    encoded = msgspec.json.encode(_with_leaves(document, convert))
    return _BEYOND_ASCII.sub(_escaped, msgspec.json.format(encoded).decode())
