"""Deletes our oldest finished files when a folder is over its quota, and never any other file."""

import contextlib
import glob
import re
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from .file_format import PART, FileFormat
from .windows import JOB_PREFIX

# Other agents may write to the same folder. Each looks again after this long, and after writing
# this share of the quota, which is as far as it can take the folder past the quota.
RESCAN_SECONDS, RESCAN_SHARE = 30.0, 1 / 64
WINDOW = re.compile(r"\d{8}T\d{6}\.\d{6}Z")


def _matches(folder: Path, pattern: str) -> list[Path]:
    """Unlike Path.glob, this does not raise when another agent removes a folder meanwhile."""
    found = (folder / name for name in glob.glob(pattern, root_dir=folder))
    return [path for path in found if not path.is_symlink()]


def window_files(folder: Path, suffix: str, depth: int = 1) -> Iterator[Path]:
    """The plain files that are named and placed as ours are."""
    parents = _matches(folder, "*") if depth > 1 else [folder, *_matches(folder, f"{JOB_PREFIX}*")]
    for window in (one for parent in parents for one in _matches(parent, "*")):
        if WINDOW.fullmatch(window.name):
            for place in (window, *_matches(window, "helpers")):
                yield from _matches(place, f"*-rank*{suffix}")


def remove(path: Path) -> None:
    """Delete a file, and its window's folders if that empties them."""
    path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        path.parent.rmdir()
        window = path.parent
        if window.name == "helpers":
            (window := window.parent).rmdir()
        if window.parent.name.startswith(JOB_PREFIX):
            window.parent.rmdir()


class Retention:
    """`depth` is how far below `folder` the windows are."""

    def __init__(
        self, folder: Path, file_format: FileFormat, quota_bytes: float, depth: int = 1
    ) -> None:
        self._folder, self._format = folder, file_format
        self._quota_bytes = quota_bytes
        self._depth = depth
        self._lock = threading.Lock()
        self._files: dict[Path, tuple[float, int]] = {}  # when it was finished, and its size
        self._bytes = 0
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
            return self._delete(excess, spare)

    def free(self, size: float) -> int:
        """Delete the oldest files, even the latest window's, to free this many bytes."""
        with self._lock:
            if time.monotonic() >= self._rescan_at:
                self._rescan()
            return self._delete(size, ())

    def _delete(self, size: float, spare: Collection[Path]) -> int:
        deleted, goal = 0, self._bytes - size
        for path in (
            sorted(self._files, key=lambda one: (self._files[one][0], one)) if size > 0 else ()
        ):
            if self._bytes <= goal:
                break
            if path not in spare:
                self._bytes -= self._files.pop(path)[1]
                with contextlib.suppress(OSError):
                    if self._format.may_expire(path):  # it may have been replaced since the scan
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
        known, suffix = {*self._files, *self._parts}, self._format.suffix
        self._files, self._parts, self._bytes = {}, {}, 0
        for path in window_files(self._folder, f"{suffix}*", self._depth):
            if path in known or self._format.may_expire(path):
                if path.name.endswith(PART):
                    with contextlib.suppress(OSError):
                        self._parts[path] = path.stat().st_size
                else:
                    self._add(path)
        self._rescan_at = time.monotonic() + RESCAN_SECONDS
