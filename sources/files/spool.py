"""The temporary file in which the names and arguments of a replay's events wait."""

import contextlib
import errno
import fcntl
import os
import tempfile
from collections.abc import Iterator

import msgspec

from ...stream.config.reserve import bytes_to_spare
from ...stream.model.errors import KinestreamError, describe
from .index import Record

_FREE_BYTES = 64 << 20  # so that an ordinary trace can be read on a disk that is nearly full
_EXTENT_BYTES = 1 << 20
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Record).decode


class Spool:
    """Several processes can fill one, each in extents of its own. `fd` is an inherited one."""

    def __init__(self, reserve_mb: float | None = None, fd: int | None = None) -> None:
        self.reserve_mb = reserve_mb
        self._file = tempfile.TemporaryFile() if fd is None else open(fd, "rb")  # noqa: SIM115
        self.fd = self._file.fileno()
        self._held = bytearray()
        self._held_at = self._extent_end = 0

    def put(self, record: Record) -> tuple[int, int]:
        """Returns the offset and the size with which to get it back, after a `flush`."""
        packed = _encode(record)
        if self._held_at + len(self._held) + len(packed) > self._extent_end:
            self.flush()
            self._claim(max(len(packed), _EXTENT_BYTES))
        self._held += packed
        return self._held_at + len(self._held) - len(packed), len(packed)

    def _claim(self, size: int) -> None:
        with _writing():
            fcntl.lockf(self.fd, fcntl.LOCK_EX)
            try:
                start = os.fstat(self.fd).st_size
                if start + size > _FREE_BYTES and bytes_to_spare(self.fd, self.reserve_mb) < size:
                    reason = "the rest of that disk is kept free (see --reserve-mb)"
                    raise OSError(errno.ENOSPC, reason)
                os.ftruncate(self.fd, start + size)
            finally:
                fcntl.lockf(self.fd, fcntl.LOCK_UN)
        self._held_at, self._extent_end = start, start + size

    def flush(self) -> None:
        with _writing():
            while self._held:
                written = os.pwrite(self.fd, self._held, self._held_at)
                self._held_at += written
                del self._held[:written]

    def get(self, place: tuple[int, int]) -> Record:
        offset, size = place
        return _decode(os.pread(self.fd, size, offset))

    def close(self) -> None:
        self._file.close()


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        folder = tempfile.gettempdir()
        raise KinestreamError(f"cannot spool to {folder}: {describe(error)}; set TMPDIR") from None
