"""The bytes of a trace file, unpacked if it is gzipped. One that unpacks to too much is refused."""

import zlib
from collections.abc import Iterator
from typing import BinaryIO

from ...stream.model.errors import KinestreamError

# What a gzip file may unpack to: a fixed amount, and more for each of its bytes.
FREE_BYTES, BYTES_PER_BYTE = 256 << 20, 250
FREE_ITEMS, ITEMS_PER_BYTE = 4_000_000, 25
_CHECKED_FIRST_BYTES = 2 * FREE_BYTES
_CHUNK_BYTES = 1 << 20
_GZIP_BYTES = 1 << 16  # zlib copies what follows a member, and a file can have millions of them


class NotATraceError(KinestreamError):
    """The file is not a trace, or is past a limit. The message does not name the file."""


class Unpacker:
    def __init__(self, file: BinaryIO) -> None:
        self.bytes_read = 0
        self._file = file

    def chunks(self) -> Iterator[bytes]:
        """Unlike the gzip module, this gives all that a cut file holds."""
        if not (data := self._read(_GZIP_BYTES)).startswith(b"\x1f\x8b"):
            while data:
                yield data
                data = self._read(_CHUNK_BYTES)
            return
        if self._file.seekable():
            # Unpacking is far quicker than parsing, so a first pass makes the refusal quick.
            size = 0
            for text in self._within_limits(self._gunzip(data)):
                if (size := size + len(text)) > _CHECKED_FIRST_BYTES:
                    break
            self.bytes_read = self._file.seek(len(data))
        yield from self._within_limits(self._gunzip(data))

    def _read(self, most: int) -> bytes:
        data = self._file.read(min(most, _CHUNK_BYTES))
        self.bytes_read += len(data)
        return data

    def _gunzip(self, data: bytes) -> Iterator[bytes]:
        while data.strip(b"\0"):
            member = zlib.decompressobj(31)
            while not member.eof:
                data = data or self._read(_GZIP_BYTES)
                try:
                    text = member.decompress(data, _CHUNK_BYTES)
                except zlib.error as error:
                    raise NotATraceError(f"its gzip data is corrupt ({error})") from None
                if not text and not data:
                    return
                yield text
                data = member.unconsumed_tail
            data = member.unused_data or self._read(_GZIP_BYTES)

    def _within_limits(self, texts: Iterator[bytes]) -> Iterator[bytes]:
        size = items = 0
        for text in texts:
            size, items = size + len(text), items + sum(map(text.count, b",[{"))
            if size > FREE_BYTES + BYTES_PER_BYTE * self.bytes_read:
                limit = f"{BYTES_PER_BYTE} times its size"
            elif items > FREE_ITEMS + ITEMS_PER_BYTE * self.bytes_read:
                limit = f"{ITEMS_PER_BYTE} JSON items for each of its bytes"
            else:
                yield text
                continue
            raise NotATraceError(f"it unpacks to over {limit}; if it is a real trace, gunzip it")
