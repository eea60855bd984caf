"""Writes a file out of readers' sight, and gives it its name only when it is whole."""

import contextlib
import fcntl
import itertools
import os
import re
import secrets
import time
from pathlib import Path
from typing import Any, BinaryIO

from ...stream.wire.store.names import StoreFile
from ...stream.wire.store.parquet import Encoder
from ...stream.wire.store.tables import Activities, StoreTable
from ...stream.wire.store.writers import WRITERS_FOLDER, writers_in
from ..files.appending import append_whole
from ..files.budget import Meter
from ..files.free_space import FreeSpace

_DRAFTS = ".drafts"
_DRAFT_NAME = re.compile(r"[0-9a-f]{12}-\d+\.draft")
_JUST_MADE_SECONDS = 10  # a writer locks its draft just after making it
_MOST_DEAD_WRITERS = 256


class Drafts:
    """One agent's unfinished files. `space` is None where the disk's reserve may be used."""

    def __init__(self, folder: Path, space: FreeSpace | None, agent: str = "") -> None:
        self.folder, self.space, self.agent = folder, space, agent or secrets.token_hex(6)
        self.published: list[tuple[StoreFile, int]] = []  # with their sizes, for retention to take
        self.activity_meter, self.other_meter = Meter(), Meter()
        self._numbers = itertools.count(1)
        self._mark: tuple[Path, BinaryIO] | None = None

    def mark_as_writing(self) -> None:
        """Until `mark_as_finished`, readers know that this agent has more than they see."""
        if self._mark is None:
            with contextlib.suppress(OSError):
                (folder := self.folder / WRITERS_FOLDER).mkdir(parents=True, exist_ok=True)
                # It gets its name once it is locked, or a reader would take its agent for dead.
                file = (folder / self.agent).open("ab")
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
                path = (folder / self.agent).rename(folder / f"{self.agent}-{time.time_ns()}")
                self._mark = path, file

    def mark_as_finished(self) -> None:
        if self._mark:
            (path, file), self._mark = self._mark, None
            with contextlib.suppress(OSError), file:
                path.unlink()

    def forget_dead_writers(self, until_ns: int = 0) -> None:
        """Those up to this time, and the oldest if they are too many."""
        dead = [writer for writer in writers_in(self.folder).values() if not writer.is_alive]
        for newer, writer in enumerate(sorted(dead, key=lambda writer: -writer.since_ns)):
            if writer.since_ns <= until_ns or newer >= _MOST_DEAD_WRITERS:
                with contextlib.suppress(OSError):
                    writer.path.unlink()

    def new_id(self) -> str:
        return f"{self.agent}-{next(self._numbers)}"

    def file(self, table: type[StoreTable], start_ns: int, end_ns: int) -> StoreFile:
        return StoreFile(start_ns, end_ns, self.new_id(), False, self.folder / table.FOLDER)

    def remove_abandoned(self) -> None:
        """Those of agents that were killed. Half a Parquet file cannot be read."""
        self.forget_dead_writers()
        for path in (self.folder / _DRAFTS).glob("*.draft"):
            with contextlib.suppress(OSError), path.open("r+b") as draft:
                status = path.lstat()
                is_new = not status.st_size and time.time() < status.st_mtime + _JUST_MADE_SECONDS
                if _DRAFT_NAME.fullmatch(path.name) and not is_new:
                    fcntl.flock(draft, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()


class Draft:
    """Its methods raise OSError. Closing it without `publish` leaves nothing."""

    def __init__(self, drafts: Drafts, table: type[StoreTable], uses_reserve: bool = False) -> None:
        self.size, self._space = 0, None if uses_reserve else drafts.space
        self._drafts, self._encoder = drafts, Encoder(table)
        self._meter = drafts.activity_meter if table is Activities else drafts.other_meter
        self._path = drafts.folder / _DRAFTS / f"{drafts.new_id()}.draft"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("xb")
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(self._file, fcntl.LOCK_EX)

    def add(self, rows: StoreTable) -> None:
        self._write(self._encoder.add(rows))

    def _write(self, data: bytes) -> None:
        if space := self._space:
            space.make_room(self._file.fileno(), len(data))
        self.size = append_whole(self._file.fileno(), self.size, data)
        self._meter.size += len(data)

    def publish(self, file: StoreFile, earlier: StoreFile | None = None, **footer: Any) -> None:
        """Replace `earlier`, so that a crash at any moment leaves exactly one of the two."""
        self._write(self._encoder.finish(file.id, **footer))
        os.fsync(self._file.fileno())
        file.folder.mkdir(exist_ok=True)
        if earlier and earlier.path != file.path:
            with contextlib.suppress(FileNotFoundError):
                earlier.path.rename(file.path)
        self._path.replace(file.path)
        self._drafts.published.append((file, self.size))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self._file.close()
