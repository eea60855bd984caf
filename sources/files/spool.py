"""Where the events of a replay wait: their times in memory, and the rest in a temporary file."""

import errno
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import msgpack

from ...stream.columns.table import Array
from ...stream.config.reserve import bytes_to_spare
from ...stream.model.errors import KinestreamError, describe

_FREE_BYTES = 64 << 20  # so that an ordinary trace can be read on a disk that is nearly full
_CHECK_BYTES = 4 << 20  # between looks at the free space


class Spool:
    def __init__(self, reserve_mb: float | None = None) -> None:
        self._reserve_mb, self._checked_size = reserve_mb, _FREE_BYTES
        self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        self._pack = msgpack.Packer().pack
        self._size = 0

    def put(self, values: tuple[Any, ...]) -> tuple[int, int]:
        """Returns the offset and the size with which to get the values back."""
        packed = self._pack(values)
        try:
            if self._size + len(packed) > self._checked_size:
                self._check_room(len(packed))
            self._file.write(packed)
        except OSError as error:
            folder = tempfile.gettempdir()
            raise KinestreamError(
                f"cannot spool to {folder}: {describe(error)}; set TMPDIR"
            ) from None
        self._size += len(packed)
        return self._size - len(packed), len(packed)

    def _check_room(self, size: int) -> None:
        self._checked_size = self._size + size + _CHECK_BYTES
        if bytes_to_spare(self._file.fileno(), self._reserve_mb) < size + _CHECK_BYTES:
            raise OSError(errno.ENOSPC, "the rest of that disk is kept free (see --reserve-mb)")

    def get(self, offsets: Array, sizes: Array) -> Iterator[Any]:
        self._file.flush()
        fd = self._file.fileno()
        for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
            yield msgpack.unpackb(os.pread(fd, size, offset))

    def close(self) -> None:
        self._file.close()
