"""A file's name gives its period, so that none has to be opened to find those of a time."""

import os
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

STORE_FOLDER = "store"  # in the trace folder
_SECOND = 10**9
_NAME = re.compile(r"(\d{8}T\d{6}Z)-(\d{8}T\d{6}Z)-([0-9a-f]{12}-\d+)(\.kept)?\.parquet", re.ASCII)


class StoreFile(NamedTuple):
    """All of its rows lie in its period. `id` stays when the file is renamed."""

    start_ns: int
    end_ns: int
    id: str
    is_kept: bool  # only the kept stretches are left in it
    folder: Path

    @property
    def path(self) -> Path:
        period = _stamp(self.start_ns // _SECOND), _stamp(-(-self.end_ns // _SECOND))
        return self.folder / f"{'-'.join(period)}-{self.id}{'.kept' * self.is_kept}.parquet"

    @property
    def agent(self) -> str:
        return self.id.partition("-")[0]

    def overlaps(self, from_ns: int, to_ns: int) -> bool:
        return self.end_ns >= from_ns and self.start_ns <= to_ns


def _stamp(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y%m%dT%H%M%SZ}"


def files_in(folder: Path) -> list[StoreFile]:
    """The plain files of one table that are named as ours are, oldest first."""
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(filter(None, (file_named(name, folder) for name in names)))


def file_named(name: str, folder: Path) -> StoreFile | None:
    if not (found := _NAME.fullmatch(name)):
        return None
    try:
        start_s, end_s = (int(datetime.fromisoformat(found[at]).timestamp()) for at in (1, 2))
    except ValueError:
        return None
    return StoreFile(start_s * _SECOND, end_s * _SECOND, found[3], bool(found[4]), folder)
