"""Keeps part of a disk free, so that our files never make the job's own writes fail."""

import errno
import os
import threading
from collections.abc import Callable
from pathlib import Path

from ...stream.config.reserve import bytes_to_spare

# Other agents may write to the same folder. Each looks again after this long, and after writing
# this share of its quota, which is as far as it can take the folder past the quota.
RESCAN_SECONDS, RESCAN_SHARE = 30.0, 1 / 64


class ReserveError(OSError):
    """A write would take the disk below its reserve."""


class FreeSpace:
    """`reserve_mb` is None for the default. Safe to use from any thread."""

    def __init__(self, folder: Path, reserve_mb: float | None) -> None:
        # Each deletes its oldest files in `folder`, to free this many bytes.
        self.deleters: list[Callable[[float], int]] = []
        self._folder, self._reserve_mb = folder, reserve_mb
        self._lock = threading.Lock()

    def make_room(self, fd: int, size: int) -> None:
        """Call before adding `size` bytes to a file. Raises ReserveError if they do not fit."""
        with self._lock:
            for delete in self.deleters:
                if (missing := size - bytes_to_spare(fd, self._reserve_mb)) <= 0:
                    return
                if self._is_on_our_disk(fd):  # a capture can go to another
                    delete(missing)
            if size > bytes_to_spare(fd, self._reserve_mb):
                reason = "the rest of the disk is kept free for the job (see --reserve-mb)"
                raise ReserveError(errno.ENOSPC, reason)

    def _is_on_our_disk(self, fd: int) -> bool:
        return self._folder.exists() and self._folder.stat().st_dev == os.fstat(fd).st_dev


def reason_of(error: OSError) -> str:
    """Why activities were dropped, when a write has raised this."""
    if isinstance(error, ReserveError):
        return "disk_reserve"
    return "disk_full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "write_failed"
