"""Tells `serve` what a killed predecessor has lost, from the times of the socket that it left."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

import trio

_STAMP_SECONDS = 1


async def keep_stamping(path: Path, delivered: Callable[[], int]) -> None:
    """The socket's mtime is how far the sinks have got. Its ctime is then when we last lived."""
    while True:
        if delivered_ns := delivered():
            with contextlib.suppress(OSError):
                os.utime(path, ns=(delivered_ns, delivered_ns))
        await trio.sleep(_STAMP_SECONDS)


def period_left_at(path: Path) -> tuple[int, int] | None:
    """None unless a socket is there, which an agent that ends in order removes."""
    with contextlib.suppress(OSError):
        if path.is_socket():
            left = path.stat()
            return left.st_mtime_ns, left.st_ctime_ns + 2 * _STAMP_SECONDS * 10**9
    return None
