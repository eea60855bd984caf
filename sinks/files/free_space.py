"""Keeps part of a disk free, so that our files never make the job's own writes fail."""

import errno
import threading
from collections.abc import Callable

from ...stream.config.reserve import bytes_to_spare


class ReserveError(OSError):
    """A write would take the disk below its reserve."""


class FreeSpace:
    """`reserve_mb` is None for the default. Safe to use from any thread."""

    def __init__(self, reserve_mb: float | None) -> None:
        # Each deletes its oldest files to free this many bytes, and returns how many it deleted.
        self.deleters: list[Callable[[float], int]] = []
        self._reserve_mb = reserve_mb
        self._lock = threading.Lock()

    def make_room(self, fd: int, size: int) -> None:
        """Call before adding `size` bytes to a file. Raises ReserveError if they do not fit."""
        with self._lock:
            for delete in self.deleters:
                if (missing := size - bytes_to_spare(fd, self._reserve_mb)) <= 0:
                    return
                delete(missing)
            if size > bytes_to_spare(fd, self._reserve_mb):
                reason = "the rest of the disk is kept free for the job (see --reserve-mb)"
                raise ReserveError(errno.ENOSPC, reason)
