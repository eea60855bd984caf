"""Finishes the files that a killed agent left behind."""

import fcntl
import os
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from ...stream.model.errors import describe
from ..files.appending import append_whole
from .document import footer, is_footer
from .file import finish_part, member_of
from .layout import PART, remove, window_files
from .ownership import SUFFIX, own_header

# A writer locks its file just after making it, and only then writes.
_JUST_MADE_SECONDS = 10
_CHUNK_BYTES = 1 << 16


def repair_folder(folder: Path, warn: Callable[[str], None]) -> Iterator[Path]:
    for part in sorted(window_files(folder, SUFFIX + PART)):
        try:
            if finished := repair(folder, part):
                yield finished
        except (BlockingIOError, FileNotFoundError):
            pass  # its agent is running, or another has just repaired it
        except OSError as error:
            warn(f"cannot repair {part}: {describe(error)}")


def repair(folder: Path, part: Path) -> Path | None:
    with part.open("r+b") as file:
        status = os.fstat(file.fileno())
        if not status.st_size and time.time() - status.st_mtime < _JUST_MADE_SECONDS:
            return None
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if part.stat().st_ino != status.st_ino:
            return None
        if not status.st_size:
            remove(part)
            return None
        if own_header(folder, part) is None:
            return None
        whole_bytes, last = _whole_members(file)
        if not whole_bytes:
            return None
        file.truncate(whole_bytes)
        if not is_footer(last):
            member, _ = member_of([footer(kinestream_repaired=True)])
            append_whole(file.fileno(), whole_bytes, member)
        return finish_part(file.fileno(), part)


def _whole_members(file: BinaryIO) -> tuple[int, bytes]:
    """Where the last whole gzip member ends, and how it begins."""
    whole_bytes, last, data = 0, b"", b""
    while True:
        member, opening = zlib.decompressobj(31), b""
        while not member.eof:
            data = data or file.read(_CHUNK_BYTES)
            try:
                text = member.decompress(data, 1 << 20)
            except zlib.error:
                return whole_bytes, last
            if not data and not text:
                return whole_bytes, last
            opening, data = (opening + text[:64])[:64], member.unconsumed_tail
        data = member.unused_data
        whole_bytes, last = file.tell() - len(data), opening
