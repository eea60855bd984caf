"""One trace file on disk.

Each write adds a whole gzip member, so everything written is readable at once, and a failed write
is undone by truncating. The finished name is given only to a whole file.
"""

import contextlib
import fcntl
import itertools
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from isal import isal_zlib

from ...stream.config.trace_ids import TraceIds
from ...stream.model.losses import Loss
from ...stream.model.process import Process
from ...stream.model.rows import Rows
from ..files.file_format import FileFormat
from ..files.windows import plain_name
from .document import EXPIRING_SIGNATURE, LONGEST_SPAN_NS, Document

SUFFIX = ".pt.trace.json.gz"
PART = ".part"


def member_of(texts: Iterable[bytes | memoryview]) -> tuple[bytes, int]:
    """One gzip member, and the size of its text."""
    compressor, parts, size = isal_zlib.compressobj(1, wbits=31), [], 0
    for text in texts:
        parts.append(compressor.compress(text))
        size += len(text)
    return b"".join([*parts, compressor.flush()]), size


def append_member(fd: int, offset: int, member: bytes) -> int:
    """Write it at `offset`, whole or not at all, and return the file's new size."""
    try:
        written = 0
        while written < len(member):
            written += os.pwrite(fd, member[written:], offset + written)
    except OSError:
        with contextlib.suppress(OSError):
            os.ftruncate(fd, offset)
        raise
    return offset + len(member)


def finish_part(fd: int, part: Path) -> Path:
    os.fsync(fd)
    return part.rename(part.with_name(part.name.removesuffix(PART)))


class TraceFile:
    """Every method raises OSError if the disk refuses, and can then be tried again."""

    def __init__(self, window_folder: Path, document: Document) -> None:
        self.document, self.process = document, document.process
        self.activities = self.data_bytes = self.disk_bytes = 0
        self._window_folder = window_folder
        self._is_helper = document.process.helper
        self._has_footer = False
        self._path, self._fd = self._create()
        try:
            # Tells an agent that starts in the same folder that this file's writer is alive.
            with contextlib.suppress(OSError):
                fcntl.flock(self._fd, fcntl.LOCK_EX)
            self.append(document.header())
        except OSError:
            self.abandon()
            self._path.unlink()
            raise

    def _create(self) -> tuple[Path, int]:
        process = self.process
        folder = self._window_folder / "helpers" if process.helper else self._window_folder
        folder.mkdir(parents=True, exist_ok=True)
        host = plain_name(process.host, "host")
        for attempt in itertools.count(1):
            # An earlier run, or a process before its exec, can have had the same name.
            again = f"-{attempt}" if attempt > 1 else ""
            finished = folder / f"{host}-rank{process.rank}-{process.pid}{again}{SUFFIX}"
            part = finished.with_name(finished.name + PART)
            with contextlib.suppress(FileExistsError):
                if not finished.exists():
                    return part, os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        raise AssertionError

    def _follow_role(self) -> None:
        """Whether a process is a helper shows only in what it does, so it can change."""
        if self._is_helper != self.process.helper:
            target, placeholder = self._create()
            os.close(placeholder)
            left, self._path = self._path.parent, self._path.replace(target)
            self._is_helper = not self._is_helper
            with contextlib.suppress(OSError):
                left.rmdir()

    def append(self, text: bytes) -> None:
        self._append([text])

    def _append(self, texts: Iterable[bytes | memoryview]) -> None:
        member, size = member_of(texts)
        self.disk_bytes = append_member(self._fd, self.disk_bytes, member)
        self.data_bytes += size

    def write(self, rows: Rows) -> None:
        self._follow_role()
        try:
            self._append(self.document.event_texts(rows))
        except OSError:
            self.document.activities -= len(rows)
            self.document.forget_unwritten()
            raise
        self.activities += len(rows)

    def write_note(self, text: str, at_ns: int, args: Mapping[str, Any]) -> None:
        self.append(self.document.note(text, at_ns, args))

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


def may_expire(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return (
                zlib.decompressobj(31).decompress(file.read(4096), len(EXPIRING_SIGNATURE))
                == EXPIRING_SIGNATURE
            )
    except (OSError, zlib.error):
        return False


def chrome_format(ids: TraceIds, expires: bool = True) -> FileFormat:
    def create(folder: Path, process: Process, base_ns: int) -> TraceFile:
        return TraceFile(folder, Document(process, base_ns, ids.ids(), expires))

    return FileFormat(SUFFIX, LONGEST_SPAN_NS, create, may_expire)
