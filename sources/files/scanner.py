"""Reads the JSON of a trace file one event at a time, so that memory does not follow its size."""

import codecs
import json
import re
import zlib
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, BinaryIO

from ...stream.model.errors import KinestreamError

MAX_VALUE_CHARS = 64 << 20
MAX_NESTING = 100
_CHUNK_BYTES = 1 << 20
# An error this near the end of what has been read may be only a token that was cut in two.
_MARGIN = 32
_SPACE = re.compile(r"\s*")
_SPACE_AND_COMMAS = re.compile(r"[\s,]*")


class NotATraceError(KinestreamError):
    """The file is not a trace, or is past a limit. The message does not name the file."""


class TooDeepError(NotATraceError):
    def __init__(self) -> None:
        super().__init__(f"its JSON is nested more than {MAX_NESTING} levels deep")


class _CutShortError(Exception):
    pass


class Scanner:
    """After `events` is exhausted, `header` has the other top-level keys."""

    def __init__(self, file: BinaryIO) -> None:
        self.header: dict[str, Any] = {}
        self.is_truncated = False
        self.bytes_read = 0
        self._file = file
        self._chunks = self._decode(self._decompress())
        self._text, self._at, self._lines_before = "", 0, 0
        self._is_exhausted = False
        # Decimals, since a float cannot hold an epoch time in microseconds with its fraction.
        self._decoder = json.JSONDecoder(parse_float=Decimal, strict=False)

    def events(self) -> Iterator[Any]:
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

    def _object(self) -> Iterator[Any]:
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
                self.header[key] = self._value()
            else:
                raise NotATraceError("it has more than 1,024 top-level keys")
        self._at += 1
        if not has_events:
            raise NotATraceError('it has no "traceEvents" list')

    def _array(self) -> Iterator[Any]:
        self._at += 1
        while self._peek(_SPACE_AND_COMMAS) != "]":
            yield self._value()
        self._at += 1

    def _peek(self, skipped: re.Pattern[str] = _SPACE) -> str:
        while True:
            found = skipped.match(self._text, self._at)
            assert found is not None
            self._at = found.end()
            if self._at < len(self._text):
                return self._text[self._at]
            if not self._read_more():
                raise _CutShortError

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                if end + _MARGIN < len(self._text) or self._is_exhausted:
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                if error.pos + _MARGIN < len(self._text) and "Unterminated" not in error.msg:
                    place = f"line {self._line(error.pos)}"
                    raise NotATraceError(f"its JSON is malformed at {place}: {error.msg}") from None
                if self._is_exhausted:
                    raise _CutShortError from None
            except RecursionError:
                raise TooDeepError from None
            except (ValueError, ArithmeticError):
                place = f"line {self._line(self._at)}"
                raise NotATraceError(f"it has a number that is too long, near {place}") from None
            if len(self._text) - self._at > MAX_VALUE_CHARS:
                raise NotATraceError(f"one value in it is over {MAX_VALUE_CHARS >> 20} MiB")
            self._read_more()

    def _read_more(self) -> bool:
        """At least double what is unread, so that a long value is not parsed over and over."""
        self._lines_before += self._text.count("\n", 0, self._at)
        parts, wanted = [self._text[self._at :]], len(self._text) - self._at
        for chunk in self._chunks:
            parts.append(chunk)
            if (wanted := wanted - len(chunk)) < 0:
                break
        else:
            self._is_exhausted = True
        self._text, self._at = "".join(parts), 0
        return len(self._text) > len(parts[0])

    def _line(self, at: int) -> int:
        return self._lines_before + self._text.count("\n", 0, at) + 1

    def _read(self) -> bytes:
        data = self._file.read(_CHUNK_BYTES)
        self.bytes_read += len(data)
        return data

    def _decompress(self) -> Iterator[bytes]:
        """Unlike the gzip module, this gives all that a cut file holds."""
        data = self._read()
        if not data.startswith(b"\x1f\x8b"):
            while data:
                yield data
                data = self._read()
            return
        while data.strip(b"\0"):
            member = zlib.decompressobj(31)
            while not member.eof:
                data = data or self._read()
                try:
                    text = member.decompress(data, _CHUNK_BYTES)
                except zlib.error as error:
                    raise NotATraceError(f"its gzip data is corrupt ({error})") from None
                if not text and not data:
                    return
                yield text
                data = member.unconsumed_tail
            data = member.unused_data or self._read()

    @staticmethod
    def _decode(chunks: Iterator[bytes]) -> Iterator[str]:
        first = b""
        while len(first) < 4 and (chunk := next(chunks, None)) is not None:
            first += chunk
        encoding = json.detect_encoding(first)  # by its BOM, or the zeros of UTF-16
        decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
        yield decoder.decode(first)
        yield from map(decoder.decode, chunks)
