"""Counts what an agent has written."""

import contextlib
import glob
import gzip
import importlib
import os
from pathlib import Path

import msgspec

FINISHED = "job-*/**/*.json.gz"


class FileCount:
    """Reads each finished file's count before retention deletes it."""

    def __init__(self, folder: Path) -> None:
        self.activities = 0
        self._folder, self._seen = folder, set[tuple[Path, int]]()

    def update(self) -> None:
        # Path.glob raises if retention removes a folder that it is about to list.
        for name in glob.glob(FINISHED, root_dir=self._folder, recursive=True):
            path = self._folder / name
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                status = os.fstat(file.fileno())
                if (path, status.st_mtime_ns) not in self._seen:
                    self._seen.add((path, status.st_mtime_ns))
                    file.seek(max(status.st_size - 8192, 0))
                    tail = file.read()
                    footer = gzip.decompress(tail[tail.rindex(b"\x1f\x8b\x08\0\0\0\0\0") :])
                    counts = msgspec.json.decode(b"{" + footer[3:]).get("kinestream_counts", {})
                    self.activities += counts.get("activities", 0)  # a repaired file has none

    def stored(self) -> int:
        """The exact activities in the store, by a reader that is not ours."""
        with importlib.import_module("duckdb").connect() as database:
            table = database.read_parquet(f"{self._folder}/store/activities/*.parquet")
            return int(table.count("*").fetchall()[0][0])
