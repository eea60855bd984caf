"""Where the events of a replay wait: their times in memory, and the rest in a temporary file."""

import os
import tempfile
from collections.abc import Iterator
from typing import Any

import msgpack

from ...stream.columns.table import Array
from ...stream.model.errors import KinestreamError, describe


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        self._pack = msgpack.Packer().pack
        self._size = 0

    def put(self, values: tuple[Any, ...]) -> tuple[int, int]:
        """Returns the offset and the size with which to get the values back."""
        packed = self._pack(values)
        try:
            self._file.write(packed)
        except OSError as error:
            folder = tempfile.gettempdir()
            raise KinestreamError(
                f"cannot spool to {folder}: {describe(error)}; set TMPDIR"
            ) from None
        self._size += len(packed)
        return self._size - len(packed), len(packed)

    def get(self, offsets: Array, sizes: Array) -> Iterator[Any]:
        self._file.flush()
        fd = self._file.fileno()
        for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
            yield msgpack.unpackb(os.pread(fd, size, offset))

    def close(self) -> None:
        self._file.close()
