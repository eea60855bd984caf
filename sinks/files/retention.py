"""Deletes our oldest finished files when a folder is over its quota, and never any other file."""

import contextlib
import re
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from .file_format import FileFormat
from .windows import JOB_PREFIX

# Other agents may write to the same folder.
RESCAN_SECONDS = 30.0
_WINDOW = re.compile(r"\d{8}T\d{6}\.\d{6}Z")


def window_files(folder: Path, suffix: str, depth: int = 1) -> Iterator[tuple[str, Path]]:
    """The plain files that are named and placed as ours are, each with its window's name."""
    of_jobs = (one for one in folder.glob(f"{JOB_PREFIX}*/*") if not one.parent.is_symlink())
    for window in [*folder.glob("/".join("*" * depth)), *(of_jobs if depth == 1 else ())]:
        if _WINDOW.fullmatch(window.name) and not window.is_symlink():
            for place in (window, window / "helpers"):
                found = () if place.is_symlink() else place.glob(f"*-rank*{suffix}")
                yield from ((window.name, path) for path in found if not path.is_symlink())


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
        self._files: dict[Path, tuple[float, int]] = {}  # when it was finished, and its size
        self._bytes = 0
        self._rescan_at = 0.0

    def add(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            if path not in self._files:
                status = path.stat()
                self._files[path] = status.st_mtime, status.st_size
                self._bytes += status.st_size

    def enforce(self, open_bytes: int = 0, spare: Collection[Path] = ()) -> int:
        """Returns how many files it deleted."""
        if time.monotonic() >= self._rescan_at:
            self._rescan()
        if self._bytes + open_bytes <= self._quota_bytes:
            return 0
        deleted = 0
        for path in sorted(self._files, key=lambda path: (self._files[path][0], path)):
            if self._bytes + open_bytes <= self._quota_bytes:
                break
            if path not in spare:
                self._bytes -= self._files.pop(path)[1]
                with contextlib.suppress(OSError):
                    if self._format.may_expire(path):  # it may have been replaced since the scan
                        remove(path)
                        deleted += 1
        return deleted

    def _rescan(self) -> None:
        known, self._files, self._bytes = self._files, {}, 0
        with contextlib.suppress(OSError):
            for _, path in window_files(self._folder, self._format.suffix, self._depth):
                if path in known or self._format.may_expire(path):
                    self.add(path)
        self._rescan_at = time.monotonic() + RESCAN_SECONDS
