"""One trace file on disk.

Each write adds a whole gzip member, so everything written is readable at once, and a failed write
is undone by truncating. The finished name is given only to a whole file.
"""

import contextlib
import fcntl
import itertools
import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from isal import isal_zlib

from ...stream.config.trace_ids import TraceIds
from ...stream.model.incident import Incident
from ...stream.model.losses import Loss
from ...stream.model.process import Process
from ...stream.model.rows import Rows
from ..files.appending import append_whole
from ..files.file_format import PART, FileFormat
from ..files.free_space import FreeSpace
from ..files.windows import plain_name
from .document import LONGEST_SPAN_NS, Document
from .ownership import SUFFIX, may_expire, place_in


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


def _identity_of(process: Process) -> object:
    return process.rank, process.world_size, process.job


class TraceFile:
    """Every method raises OSError if the disk refuses, and can then be tried again."""

    def __init__(
        self,
        ids: TraceIds,
        root: Path | None,
        space: FreeSpace | None,
        store_agent: str,
        window_folder: Path,
        process: Process,
        base_ns: int,
    ) -> None:
        self.process, self._space, self._window_folder = process, space, window_folder
        self.activities = self.data_bytes = self.disk_bytes = 0
        self._is_helper, self._identity = process.helper, _identity_of(process)
        self._has_footer = False
        self._path, self._fd = self._create()
        place = place_in(root, self._path) if root else None
        self.document = Document(process, base_ns, ids.ids(), place, store_agent=store_agent)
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
        return self._window_folder / "helpers" if is_helper else self._window_folder

    def _create(self) -> tuple[Path, int]:
        process, folder = self.process, self._folder(self._is_helper)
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
        if self._is_helper != (self.process.helper or self.is_outdated()):
            (folder := self._folder(not self._is_helper)).mkdir(exist_ok=True)
            left, self._path = self._path.parent, self._path.rename(folder / self._path.name)
            self._is_helper = not self._is_helper
            with contextlib.suppress(OSError):
                left.rmdir()

    def is_outdated(self) -> bool:
        return self._identity != _identity_of(self.process)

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

    def write(self, rows: Rows) -> None:
        self._follow_role()
        try:
            self._append(self.document.event_texts(rows), self._space)
        except Exception:
            self.document.activities = self.activities
            self.document.forget_unwritten()
            raise
        self.activities += len(rows)

    def write_note(self, text: str, at_ns: int, args: Mapping[str, Any]) -> None:
        self.append(self.document.note(text, at_ns, args))

    def write_incident(self, incident: Incident) -> None:
        self.append(self.document.incident(incident))

    def write_losses(self, losses: tuple[Loss, ...], at_ns: int) -> None:
        text = self.document.note_losses(losses, at_ns)
        with contextlib.suppress(OSError):  # they are in the footer too
            self.append(text)

    def finish(self) -> Path:
        self._follow_role()
        if not self._has_footer:
            self.append(self.document.footer())
            self._has_footer = True
        finished = finish_part(self._fd, self._path)
        os.close(self._fd)
        return finished

    def abandon(self) -> None:
        """Leave it unfinished, for the next agent in this folder to repair."""
        os.close(self._fd)


def chrome_format(
    ids: TraceIds, root: Path | None = None, space: FreeSpace | None = None, store_agent: str = ""
) -> FileFormat:
    """Retention may delete the files if they have a `root`, which is the trace folder.

    If the store in that folder gets the same activities, `store_agent` is the agent's name there.
    """
    expires = partial(may_expire, root) if root else lambda _: False
    return FileFormat(
        SUFFIX, LONGEST_SPAN_NS, partial(TraceFile, ids, root, space, store_agent), expires
    )
