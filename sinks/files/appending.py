"""Adds to a file without leaving half a write in it."""

import contextlib
import os


def append_whole(fd: int, offset: int, data: bytes) -> int:
    """Write it at `offset`, whole or not at all, and return the file's new size."""
    try:
        written = 0
        while written < len(data):
            written += os.pwrite(fd, data[written:], offset + written)
    except OSError:
        with contextlib.suppress(OSError):
            os.ftruncate(fd, offset)
        raise
    return offset + len(data)
