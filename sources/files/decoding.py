"""Decodes many events at once, and leaves the arguments of the usual ones as text."""

import contextlib
from decimal import Decimal
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import UNSET, Raw

from ...stream.model.metadata import MAX_NESTING, decode_json
from .unpacking import NotATraceError

# Up to this many microseconds, a float holds the nanoseconds. Kineto's base time keeps them so.
_LATEST_EXACT_US = 1 << 43
_NO_ARGS = Raw(b"{}")


class TooDeepError(NotATraceError):
    def __init__(self) -> None:
        super().__init__(f"its JSON is nested more than {MAX_NESTING} levels deep")


class Event(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """One that has only the members which most have. Any other event is a dict."""

    ph: str
    ts: int | float | None = None
    dur: int | float = 0
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    args: Raw = _NO_ARGS
    id: int | str | msgspec.UnsetType = UNSET
    s: str | msgspec.UnsetType = UNSET
    bp: str | msgspec.UnsetType = UNSET

    def as_dict(self, args: bytes | Raw | None = None) -> dict[str, Any]:
        members = msgspec.structs.asdict(self).items()
        event = {key: value for key, value in members if value is not UNSET}
        event["args"] = _decode_args(args or self.args)
        return event


class _LateEvent(Event, gc=False, forbid_unknown_fields=True):
    ts: Decimal | None = None  # type: ignore[assignment]


_decode_any = msgspec.json.Decoder(float_hook=Decimal).decode
_decode_usual = msgspec.json.Decoder(list[Event]).decode
_decode_late = msgspec.json.Decoder(list[_LateEvent]).decode


def _decode_args(text: bytes | Raw) -> Any:
    try:
        with contextlib.suppress(msgspec.DecodeError, ArithmeticError):
            return _decode_any(text)  # which keeps every digit of an id that is written as 12.0
        return decode_json(bytes(text))
    except RecursionError:
        raise TooDeepError from None
    except ValueError:
        raise NotATraceError("it has a number that is too long") from None


class BatchDecoder:
    """Of one file."""

    def __init__(self) -> None:
        self._is_late = False

    def decode(self, text: str) -> list[Any] | None:
        """None unless it is a list in strict JSON."""
        try:
            try:
                return self._decode_usual(text)
            except msgspec.ValidationError:
                return list(_decode_any(text))
        except (msgspec.DecodeError, RecursionError, ValueError, ArithmeticError):
            return None

    def _decode_usual(self, text: str) -> list[Any]:
        if not self._is_late:
            events = _decode_usual(text)
            floats = [time for time in map(attrgetter("ts"), events) if type(time) is float]
            if not floats or -_LATEST_EXACT_US < min(floats) <= max(floats) < _LATEST_EXACT_US:
                return events
            self._is_late = True
        return _decode_late(text)
