"""Reads the JSON of a trace in batches of events, so that memory does not follow its size."""

import codecs
import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain
from typing import Any

from .decoding import BatchDecoder, TooDeepError
from .repair import EVENT_END, VALUE_END, repairs
from .unpacking import NotATraceError

MAX_VALUE_CHARS = 16 << 20  # in one event, or in a run of white space
MAX_HEADER_CHARS = 32 << 20  # in the other top-level values together
MAX_ITEMS = 1_000_000  # in one event, or in those values together
# An error this near the end of what has been read may be only a token that was cut in two.
_MARGIN = 32
_SPACE = re.compile(r"\s*")
_SPACE_AND_COMMAS = re.compile(r"[\s,]*")
_BETWEEN_EVENTS = re.compile(r"\}\s*,\s*\{")
_BATCH_CHARS, _TAIL_CHARS, _MOST_BROKEN_CHARS = 1 << 18, 1 << 12, 1 << 16


class _CutShortError(Exception):
    pass


class _MalformedError(NotATraceError):
    pass


@dataclass
class Broken:
    count: int = 0
    first_line: int = 0


def _items_in(text: str, start: int = 0, end: int | None = None) -> int:
    """At least as many as the lists, objects and members that parsing this would allocate."""
    return sum(text.count(mark, start, end) for mark in ",[{")


class Scanner:
    """After `batches` is exhausted, `header` has the other top-level keys.

    msgspec decodes what is sound. It cannot find the end of a value, so `json` reads the rest.
    """

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.header: dict[str, Any] = {}
        self.is_truncated = False
        self.repaired, self.unreadable = Broken(), Broken()
        first = next(chunks, b"")
        self._chunks = codecs.iterdecode(
            chain([first], chunks), json.detect_encoding(first), "replace"
        )
        self._batches = BatchDecoder()
        self._text, self._at, self._value_at, self._lines_before = "", 0, 0, 0
        self._is_exhausted = False
        self._header_chars = self._header_items = 0
        # Decimals, since a float cannot hold an epoch time in microseconds with its fraction.
        self._decoder = json.JSONDecoder(parse_float=Decimal, strict=False)

    def batches(self) -> Iterator[list[Any]]:
        """Each is all of `Event`, or all of plain values."""
        try:
            first = self._peek()
        except _CutShortError:
            raise NotATraceError("it is empty") from None
        if first not in "[{":
            raise NotATraceError("it is not JSON; a Chrome trace begins with '{' or '['")
        try:
            yield from self._array() if first == "[" else self._object()
        except _CutShortError:
            self.is_truncated = True
            return
        self._expect_end()

    def _expect_end(self) -> None:
        try:
            self._peek()
        except _CutShortError:
            return
        raise NotATraceError(f"more text follows the trace, at line {self._line(self._at)}")

    def _object(self) -> Iterator[list[Any]]:
        self._at += 1
        has_events = False
        while self._peek(_SPACE_AND_COMMAS) != "}":
            key = self._value()
            if not isinstance(key, str) or self._peek() != ":":
                raise NotATraceError(f"its JSON is malformed at line {self._line(self._at)}")
            self._at += 1
            if self._peek() == "[" and key == "traceEvents":
                has_events = True
                yield from self._array()
            elif len(self.header) < 1024:
                self.header[key] = self._header_value(key)
            else:
                raise NotATraceError("it has more than 1,024 top-level keys")
        self._at += 1
        if not has_events:
            raise NotATraceError('it has no "traceEvents" list')

    def _array(self) -> Iterator[list[Any]]:
        self._at += 1
        while self._peek(_SPACE_AND_COMMAS) != "]":
            if len(self._text) - self._at < _BATCH_CHARS // 2 and not self._is_exhausted:
                self._read_more()
            if events := self._in_bulk():
                yield events
            else:
                yield from self._one_by_one()
        self._at += 1

    def _in_bulk(self) -> list[Any] | None:
        """None unless a batch is strict JSON. A cut in the wrong place leaves it unbalanced."""
        text, last = self._text, min(self._at + _BATCH_CHARS, len(self._text))
        cuts = [*_BETWEEN_EVENTS.finditer(text, max(last - _TAIL_CHARS, self._at), last)]
        if not (cuts := cuts or [*_BETWEEN_EVENTS.finditer(text, self._at, last)]):
            return None
        end = cuts[-1].start() + 1
        if events := self._batches.decode(f"[{text[self._at : end]}]"):
            self._at = end
        return events

    def _one_by_one(self) -> Iterator[list[Any]]:
        """Python's decoder takes more spellings, and tells where a fault is."""
        events, size = [], 0
        try:
            while size < _BATCH_CHARS and self._peek(_SPACE_AND_COMMAS) != "]":
                try:
                    events.append(self._value())
                except (_MalformedError, _CutShortError) as error:
                    events += self._mend(EVENT_END, error)
                size += self._at - self._value_at
        except _CutShortError:
            yield events
            raise
        yield events

    def _mend(self, end: re.Pattern[str], error: Exception) -> list[Any]:
        """Pass over a broken value. Returns it, if it can be repaired."""
        while len(self._text) - self._at < 2 * _MOST_BROKEN_CHARS and self._read_more():
            pass
        found = end.search(self._text, self._at + 1, self._at + 2 * _MOST_BROKEN_CHARS)
        if not found or found.end() > self._at + _MOST_BROKEN_CHARS:
            raise error
        values = []
        for text in repairs(self._text[self._at : found.end()]):
            with contextlib.suppress(ValueError, ArithmeticError, RecursionError):
                values.append(self._decoder.decode(text))
                break
        if not values and (end is not EVENT_END or isinstance(error, _CutShortError)):
            raise error
        broken = self.repaired if values else self.unreadable
        broken.count += 1
        broken.first_line = broken.first_line or self._line(self._at)
        self._value_at, self._at = self._at, found.end()
        return values

    def _peek(self, skipped: re.Pattern[str] = _SPACE) -> str:
        blank = 0
        while True:
            found = skipped.match(self._text, self._at)
            assert found is not None
            self._at = found.end()
            if self._at < len(self._text):
                return self._text[self._at]
            if (blank := blank + self._at - found.start()) > MAX_VALUE_CHARS:
                raise NotATraceError(
                    f"it has over {MAX_VALUE_CHARS >> 20} MiB of white space in a row"
                )
            if not self._read_more():
                raise _CutShortError

    def _header_value(self, key: str) -> Any:
        try:
            value = self._value(MAX_HEADER_CHARS)
        except (_MalformedError, _CutShortError) as error:
            (value,) = self._mend(VALUE_END, error)  # such as a `traceName` on Windows
        self._header_chars += len(key) + self._at - self._value_at
        self._header_items += _items_in(self._text, self._value_at, self._at)
        if self._header_chars > MAX_HEADER_CHARS or self._header_items > MAX_ITEMS:
            limits = f"{MAX_HEADER_CHARS >> 20} MiB or {MAX_ITEMS:,} items"
            raise NotATraceError(f"its top-level values other than the events are over {limits}")
        return value

    def _value(self, most_chars: int = 0) -> Any:
        most_chars = most_chars or MAX_VALUE_CHARS
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                if end + _MARGIN < len(self._text) or self._is_exhausted:
                    self._value_at, self._at = self._at, end
                    return value
            except json.JSONDecodeError as error:
                if error.pos + _MARGIN < len(self._text) and "Unterminated" not in error.msg:
                    place = f"line {self._line(error.pos)}"
                    raise _MalformedError(
                        f"its JSON is malformed at {place}: {error.msg}"
                    ) from None
                if self._is_exhausted:
                    raise _CutShortError from None
            except RecursionError:
                raise TooDeepError from None
            except (ValueError, ArithmeticError):
                place = f"line {self._line(self._at)}"
                raise NotATraceError(f"it has a number that is too long, near {place}") from None
            if len(self._text) - self._at > most_chars:
                raise NotATraceError(f"one value in it is over {most_chars >> 20} MiB")
            if (items := _items_in(self._text, self._at)) > MAX_ITEMS:
                raise NotATraceError(f"one value in it holds over {MAX_ITEMS:,} items")
            self._read_more(most_chars, MAX_ITEMS - items)

    def _read_more(self, most_chars: int = 0, most_items: int = 0) -> bool:
        """Up to double what is unread, so that a long value is not parsed over and over."""
        self._lines_before += self._text.count("\n", 0, self._at)
        parts, unread = [self._text[self._at :]], len(self._text) - self._at
        self._text, self._at = "", 0
        wanted = min(unread, most_chars - unread)
        for chunk in self._chunks:
            parts.append(chunk)
            wanted -= len(chunk)
            if wanted < 0 or (most_items := most_items - _items_in(chunk)) < 0:
                break
        else:
            self._is_exhausted = True
        self._text = "".join(parts)
        return len(self._text) > unread

    def _line(self, at: int) -> int:
        return self._lines_before + self._text.count("\n", 0, at) + 1
