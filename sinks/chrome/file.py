"""One trace file on disk.

Each write adds a whole gzip member, so everything written is readable at once, and a failed write
is undone by truncating. The finished name is given only to a whole file.
"""

import contextlib
import fcntl
import itertools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from isal import isal_zlib

from ...stream.model.digest import Cut
from ...stream.model.rows import Rows
from ...stream.model.snapshot import Snapshot
from ..files.appending import append_whole
from ..files.budget import Meter
from ..files.free_space import FreeSpace
from .document import Document, Thinned
from .layout import HELPERS, PART, folder_name, job_folder_name, plain_name
from .ownership import SUFFIX, place_in


class Destination(NamedTuple):
    """Where trace files go, and what their headers say of that."""

    folder: Path
    space: FreeSpace | None = None  # None to use even the disk's reserve
    root: Path | None = None  # the trace folder, if retention may delete the files
    store_agent: str = ""  # our name in the store there, if that gets the same activities
    by_job: bool = False  # each job gets a folder of its own
    ids: Mapping[str, str] | None = None  # in place of the trace IDs that batches carry
    cuts: Mapping[int, Cut] | None = None  # by the key of each process that is only a part
    thinned: Mapping[int, Thinned] | None = None  # the same, in a window that a budget has left
    meter: Meter | None = None  # for files that have a budget


def member_of(texts: Iterable[bytes | memoryview]) -> tuple[bytes, int]:
    """One gzip member, and the size of its text."""
    compressor, parts, size = isal_zlib.compressobj(1, wbits=31), [], 0
    for text in texts:
        parts.append(compressor.compress(text))
        size += len(text)
    return b"".join([*parts, compressor.flush()]), size


def finish_part(fd: int, part: Path) -> Path:
    os.fsync(fd)
    return part.rename(part.with_name(part.name.removesuffix(PART)))


def _identity_of(process: Snapshot) -> object:
    return process.rank, process.world_size, process.job


class TraceFile:
    """Every method raises OSError if the disk refuses, and can then be tried again."""

    def __init__(
        self, destination: Destination, window_ns: int, process: Snapshot, base_ns: int
    ) -> None:
        folder, self._space, root, store_agent, by_job, ids, cuts, thinned, self._meter = (
            destination
        )
        if by_job:
            folder /= job_folder_name(process.job)
        self._window_folder = folder / folder_name(window_ns)
        self.activities = self.data_bytes = self.disk_bytes = 0
        self._thinned = thinned.get(process.key) if thinned else None
        self._is_aside = bool(self._thinned and self._thinned.is_aside)
        self._is_helper, self._identity = process.helper or self._is_aside, _identity_of(process)
        self._has_footer = False
        self._path, self._fd = self._create(process)
        place, ids = place_in(root, self._path) if root else None, ids or process.trace_ids
        cut = cuts.get(process.key) if cuts else None
        self.document = Document(
            process, base_ns, ids, place, store_agent=store_agent, cut=cut, thinned=self._thinned
        )
        try:
            # Tells an agent that starts in the same folder that this file's writer is alive.
            with contextlib.suppress(OSError):
                fcntl.flock(self._fd, fcntl.LOCK_EX)
            self.append(self.document.header())
        except Exception:
            self.abandon()
            self._path.unlink()
            raise

    def _folder(self, is_helper: bool) -> Path:
        return self._window_folder / HELPERS if is_helper else self._window_folder

    def _create(self, process: Snapshot) -> tuple[Path, int]:
        folder = self._folder(self._is_helper)
        folder.mkdir(parents=True, exist_ok=True)
        host = plain_name(process.host, "host")
        for attempt in itertools.count(1):
            # An earlier run, or a process before its exec, can have had the same name.
            again = f"-{attempt}" if attempt > 1 else ""
            name = f"{host}-rank{process.rank}-{process.pid}{again}{SUFFIX}"
            other, part = self._folder(not self._is_helper), folder / (name + PART)
            with contextlib.suppress(FileExistsError):
                if not any(map(Path.exists, (folder / name, other / name, other / part.name))):
                    return part, os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        raise AssertionError

    def _follow_role(self) -> None:
        """Whether a process is a helper shows only in what it does, so it can change."""
        # One with an outdated rank goes there too, since HTA takes one file for each rank.
        if self._is_helper != (
            self.document.process.helper or self._is_aside or self.is_outdated()
        ):
            (folder := self._folder(not self._is_helper)).mkdir(exist_ok=True)
            left, self._path = self._path.parent, self._path.rename(folder / self._path.name)
            self._is_helper = not self._is_helper
            with contextlib.suppress(OSError):
                left.rmdir()

    def is_outdated(self) -> bool:
        """Its process has since got another rank or job."""
        return self._identity != _identity_of(self.document.process)

    def is_in_place(self) -> bool:
        """False once someone has deleted it, or moved it or its folder."""
        try:
            return os.path.samestat(self._path.stat(), os.fstat(self._fd))
        except OSError as error:
            return not isinstance(error, FileNotFoundError | NotADirectoryError)

    def append(self, text: bytes) -> None:
        """For a header, a note or a footer, which are small and may use the disk's reserve."""
        self._append([text], None)

    def _append(self, texts: Iterable[bytes | memoryview], space: FreeSpace | None) -> None:
        member, size = member_of(texts)
        if space:
            space.make_room(self._fd, len(member))
        self.disk_bytes = append_whole(self._fd, self.disk_bytes, member)
        self.data_bytes += size
        if self._meter:
            self._meter.size += len(member)

    def write(self, rows: Rows) -> None:
        self._follow_role()
        try:
            self._append(self.document.event_texts(rows), self._space)
        except Exception:
            self.document.activities = self.activities
            self.document.forget_unwritten()
            raise
        self.activities += len(rows)

    def finish(self) -> Path:
        self._follow_role()
        if not self._has_footer:
            self.append(self.document.footer())
            self._has_footer = True
            if self._thinned:  # a large window goes on in another file
                self._thinned.recalled = 0
        finished = finish_part(self._fd, self._path)
        os.close(self._fd)
        return finished

    def abandon(self) -> None:
        """Leave it unfinished, for the next agent in this folder to repair."""
        os.close(self._fd)
