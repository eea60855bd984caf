"""The bytes of a trace file, or of each file in an archive. What unpacks to too much is refused."""

import bz2
import contextlib
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import IO, Any

from ...stream.model.errors import KinestreamError

# What a packed file may unpack to: a fixed amount, and more for each of its bytes.
FREE_BYTES, BYTES_PER_BYTE = 256 << 20, 250
FREE_ITEMS, ITEMS_PER_BYTE = 4_000_000, 25
_CHECKED_FIRST_BYTES = 2 * FREE_BYTES
_CHUNK_BYTES = 1 << 18
_GZIP_BYTES = 1 << 16  # zlib copies what follows a member, and a file can have millions of them
_MOST_LAYERS = 3  # as for gzipped traces in a .tar.gz
_GZIP, _ZIP, _TAR, _TAR_AT = b"\x1f\x8b", b"PK\x03\x04", b"ustar", 257
_ZIP_FAULTS = zipfile.BadZipFile, RuntimeError, zlib.error, lzma.LZMAError, EOFError, ValueError
Chunks = Iterator[bytes]


class NotATraceError(KinestreamError):
    """The file is not a trace, or is past a limit. The message does not name the file."""


class ArchiveError(NotATraceError):
    """So that nothing more can be read from the file, whichever of its members met this."""


class _Stream(io.RawIOBase):
    """Chunks as a file, for the libraries that want one."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks, self._left = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(filter(None, self._chunks), b""))
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size


def _open_zstd(stream: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(stream, "zstd")


_COMPRESSIONS: dict[bytes, tuple[str, Callable[[Any], Any]]] = {
    b"\x28\xb5\x2f\xfd": ("zstd", _open_zstd),
    b"\xfd7zXZ\0": ("xz", lzma.open),
    b"BZh": ("bzip2", bz2.open),
}


def _chunks_of(file: Any, what: str, faults: tuple[type[Exception], ...]) -> Chunks:
    with _refusing(what, faults):
        while data := file.read(_CHUNK_BYTES):
            yield data


@contextlib.contextmanager
def _refusing(what: str, faults: tuple[type[Exception], ...]) -> Iterator[None]:
    try:
        yield
    except faults as error:
        raise ArchiveError(f"its {what} data is corrupt or cut short ({error})") from None


def _gunzip(packed: Chunks) -> Chunks:
    """Unlike the gzip module, this gives all that a cut file holds."""
    pieces = iter(partial(_Stream(packed).read, _GZIP_BYTES), b"")
    data = next(pieces, b"")
    while data.strip(b"\0"):
        member = zlib.decompressobj(31)
        while not member.eof:
            data = data or next(pieces, b"")
            try:
                text = member.decompress(data, _CHUNK_BYTES)
            except zlib.error as error:
                raise ArchiveError(f"its gzip data is corrupt ({error})") from None
            if not text and not data:
                return
            yield text
            data = member.unconsumed_tail
        data = member.unused_data or next(pieces, b"")


class Unpacker:
    def __init__(self, file: IO[bytes], progress: Callable[[int], object] = lambda _: None) -> None:
        self._file, self._progress = file, progress
        self._bytes_read = self._size = self._items = 0

    def files(self, checks_size_first: bool = True) -> Iterator[tuple[str, Chunks]]:
        """Each with its name in the archive, or with none. Each must be read before the next."""
        if self._file.seekable():
            first, _ = self._file.read(len(_ZIP)), self._file.seek(0)
            if first == _ZIP:
                yield from self._unzip()
                return
            if first.startswith(_GZIP) and checks_size_first:
                Unpacker(self._file)._check_gzip()
        yield from self._unpack("", self._read(), 0)

    def _check_gzip(self) -> None:
        """Unpacking is far quicker than parsing, so a first pass makes the refusal quick."""
        for _text in self._within_limits(_gunzip(self._read())):
            if self._size > _CHECKED_FIRST_BYTES:
                break
        self._file.seek(0)

    def _read(self) -> Chunks:
        while data := self._file.read(_CHUNK_BYTES):
            self._advance(len(data))
            yield data

    def _advance(self, size: int) -> None:
        self._bytes_read += size
        self._progress(size)

    def _unpack(self, name: str, chunks: Chunks, layers: int) -> Iterator[tuple[str, Chunks]]:
        first = b""
        while len(first) < _TAR_AT + len(_TAR) and (chunk := next(chunks, None)) is not None:
            first += chunk
        chunks = chain([first], chunks)
        magic = next(filter(first.startswith, _COMPRESSIONS), None)
        if layers >= _MOST_LAYERS:
            yield name, chunks
        elif first.startswith(_GZIP):
            yield from self._unpack(name, self._within_limits(_gunzip(chunks)), layers + 1)
        elif magic:
            compression, open_file = _COMPRESSIONS[magic]
            file = open_file(io.BufferedReader(_Stream(chunks)))
            chunks = _chunks_of(file, compression, (OSError, EOFError, lzma.LZMAError))
            yield from self._unpack(name, self._within_limits(chunks), layers + 1)
        elif first.startswith(_TAR, _TAR_AT) and b"\0" in first[:_TAR_AT]:
            yield from self._untar(chunks, layers + 1)
        else:
            yield name, chunks

    def _untar(self, chunks: Chunks, layers: int) -> Iterator[tuple[str, Chunks]]:
        faults = (tarfile.TarError,)
        with _refusing("tar", faults), tarfile.open(fileobj=_Stream(chunks), mode="r|") as archive:
            for member in archive:
                if member.isfile() and not member.issparse():
                    inner = _chunks_of(archive.extractfile(member), "tar", faults)
                    yield from self._unpack(member.name, inner, layers)

    def _unzip(self) -> Iterator[tuple[str, Chunks]]:
        size = self._file.seek(0, io.SEEK_END)
        with _refusing("zip", _ZIP_FAULTS), zipfile.ZipFile(self._file) as archive:
            for member in archive.infolist():
                self._advance(min(member.compress_size, size - self._bytes_read))
                with archive.open(member) as file:
                    inner = self._within_limits(_chunks_of(file, "zip", _ZIP_FAULTS))
                    yield from self._unpack(member.filename, inner, 1)

    def _within_limits(self, texts: Chunks) -> Chunks:
        for text in texts:
            self._size += len(text)
            self._items += sum(map(text.count, b",[{"))
            if self._size > FREE_BYTES + BYTES_PER_BYTE * self._bytes_read:
                limit = f"{BYTES_PER_BYTE} times its size"
            elif self._items > FREE_ITEMS + ITEMS_PER_BYTE * self._bytes_read:
                limit = f"{ITEMS_PER_BYTE} JSON items for each of its bytes"
            else:
                yield text
                continue
            raise ArchiveError(f"it unpacks to over {limit}; if it is a real trace, unpack it")
