"""Deletes our oldest finished files when a folder is over its quota, and never any other file."""

import contextlib
import threading
import time
from collections.abc import Collection
from pathlib import Path

from ..files.free_space import RESCAN_SECONDS, RESCAN_SHARE
from .layout import PART, remove, window_files
from .ownership import SUFFIX, may_expire


class Retention:
    """Of the rolling files in the trace folder `root`, or else of its automatic captures."""

    def __init__(self, root: Path, quota_bytes: float, of_captures: bool = False) -> None:
        self._root, self._quota_bytes, self._of_captures = root, quota_bytes, of_captures
        self._lock = threading.Lock()
        self._files: dict[Path, tuple[float, int]] = {}  # when it was finished, and its size
        self._bytes = 0  # of those
        self._parts: dict[Path, int] = {}  # the unfinished files of all agents, at the last scan
        self._others_open_bytes = self._own_bytes = self._own_bytes_at_scan = 0
        self._rescan_at = 0.0

    @property
    def open_files(self) -> int:
        return len(self._parts)

    def add(self, path: Path) -> None:
        """Note a file that this agent has finished."""
        with self._lock:
            self._own_bytes += self._add(path)

    def enforce(self, open_bytes: int = 0, spare: Collection[Path] = ()) -> int:
        """`open_bytes` are in this agent's unfinished files. Returns how many it deleted."""
        with self._lock:
            written = self._own_bytes + open_bytes - self._own_bytes_at_scan
            if time.monotonic() >= self._rescan_at or written > RESCAN_SHARE * self._quota_bytes:
                self._rescan()
                self._own_bytes_at_scan = self._own_bytes + open_bytes
                self._others_open_bytes = max(sum(self._parts.values()) - open_bytes, 0)
            excess = self._bytes + open_bytes + self._others_open_bytes - self._quota_bytes
            return self._delete(excess, spare) if excess > 0 else 0

    def free(self, size: float) -> int:
        """Delete the oldest files, even the latest window's, to free this many bytes."""
        with self._lock:
            if time.monotonic() >= self._rescan_at:
                self._rescan()
            return self._delete(size, ())

    def _delete(self, size: float, spare: Collection[Path]) -> int:
        deleted, goal = 0, self._bytes - size
        oldest_first = sorted(self._files, key=lambda path: (self._files[path][0], path))
        for path in oldest_first:
            if self._bytes <= goal:
                break
            if path not in spare:
                self._bytes -= self._files.pop(path)[1]
                with contextlib.suppress(OSError):
                    if may_expire(self._root, path):  # it may have been replaced since the scan
                        remove(path)
                        deleted += 1
        return deleted

    def _add(self, path: Path) -> int:
        with contextlib.suppress(OSError):
            if path not in self._files:
                status = path.stat()
                self._files[path] = status.st_mtime, status.st_size
                self._bytes += status.st_size
                return status.st_size
        return 0

    def _rescan(self) -> None:
        known = {*self._files, *self._parts}
        self._files, self._parts, self._bytes = {}, {}, 0
        for path in window_files(self._root, f"{SUFFIX}*", self._of_captures):
            if path in known or may_expire(self._root, path):
                if path.name.endswith(PART):
                    with contextlib.suppress(OSError):
                        self._parts[path] = path.stat().st_size
                else:
                    self._add(path)
        self._rescan_at = time.monotonic() + RESCAN_SECONDS
