"""Opens the files of one or more stores. A damaged one is skipped, by name and period."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from ...stream.columns.memo import factorize
from ...stream.config.times import period_text
from ...stream.model.errors import describe
from ...stream.model.losses import UNCOUNTED, Loss
from ...stream.model.process import Process
from ...stream.model.rows import FOREVER, NO_TIME
from ...stream.wire.store.names import StoreFile, files_in
from ...stream.wire.store.parquet import DamagedError, Decoder
from ...stream.wire.store.processes import StoredProcess, processes_from
from ...stream.wire.store.tables import Minutes, Processes, StoreTable

T = TypeVar("T", bound=StoreTable)


class Store:
    """It sees the files that are there when it first lists each table. Not for two threads."""

    def __init__(self, folders: Sequence[Path], warn: Callable[[str], None]) -> None:
        self.damaged: dict[str, Loss] = {}
        self.between_files: Callable[[], None] | None = None  # may raise, to end a long read
        self._folders, self._warn = folders, warn
        self._files: dict[type[StoreTable], list[StoreFile]] = {}

    def refresh(self) -> None:
        self._files = {}

    def _listed(self, table: type[StoreTable]) -> dict[str, StoreFile]:
        """By id, so that a store which was copied beside itself counts once."""
        return {one.id: one for folder in self._folders for one in files_in(folder / table.FOLDER)}

    def files(
        self, table: type[StoreTable], from_ns: int = NO_TIME, to_ns: int = FOREVER
    ) -> list[StoreFile]:
        if table not in self._files:
            self._files[table] = sorted(self._listed(table).values())
        return [one for one in self._files[table] if one.overlaps(from_ns, to_ns)]

    def open(self, file: StoreFile, table: type[StoreTable]) -> Decoder:
        """An agent may have renamed it since it was listed. Use it inside `skipping`."""
        if self.between_files:
            self.between_files()
        try:
            return self._decoder(file, table)
        except FileNotFoundError:
            return self._decoder(self._listed(table).get(file.id, file), table)

    def _decoder(self, file: StoreFile, table: type[StoreTable]) -> Decoder:
        return Decoder(file, table)

    @contextlib.contextmanager
    def skipping(self, file: StoreFile) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass  # it has just been given up
        except (DamagedError, OSError, ValueError) as error:
            if file.id not in self.damaged:
                period = file.start_ns, file.end_ns
                self.damaged[file.id] = Loss("store", "damaged_file", UNCOUNTED, *period)
                reason = str(error) if isinstance(error, ValueError) else describe(error)
                self._warn(
                    f"skipped {file.path}, which held {file.folder.name} from "
                    f"{period_text(*period)}: {reason}"
                )

    def scan(
        self, table: type[T], from_ns: int = NO_TIME, to_ns: int = FOREVER, *columns: str
    ) -> Iterator[T]:
        """The rows that touch this period, a file at a time."""
        for file in self.files(table, from_ns, to_ns):
            rows = table()
            with self.skipping(file), self.open(file, table) as decoder:
                rows = decoder.read(table, columns=columns)
            if len(rows):
                yield rows.where((rows.ends >= from_ns) & (rows["start_ns"] <= to_ns))

    def by_process(
        self, table: type[T], ids: Iterable[str], from_ns: int, to_ns: int
    ) -> dict[str, T]:
        """In order of time, and for each of these processes."""
        parts: dict[str, list[T]] = {one: [] for one in ids}
        for rows in self.scan(table, from_ns, to_ns):
            for process, own in split_by_process(rows, parts):
                parts[process].append(own)
        joined = {process: table.concat(own) for process, own in parts.items()}
        return {
            key: own.take(own["start_ns"].argsort(kind="stable")) for key, own in joined.items()
        }

    def processes(self) -> list[StoredProcess]:
        listed: list[StoredProcess] = []
        for file in (files := self.files(Processes)):
            with self.skipping(file), self.open(file, Processes) as decoder:
                listed += processes_from(decoder.read(Processes))
        found: dict[str, StoredProcess] = {}
        for one in sorted(listed, key=lambda one: one.end_ns):
            if found.setdefault(one.id, one) is not one:
                found[one.id].include(one)
        if not files or any(file.id in self.damaged for file in files):
            self._add_unnamed(found)
        return list(found.values())

    def _add_unnamed(self, found: dict[str, StoredProcess]) -> None:
        """The history of a process outlives the file that says who it was."""
        named = set(found)
        for minutes in self.scan(Minutes):
            for key, own in split_by_process(minutes, set(minutes["process"].tolist()) - named):
                process = Process(0, "unknown", rank=int(own["rank"][0]))
                stored = found.setdefault(key, StoredProcess(key, process))
                stored.start_ns = int(own["start_ns"].min(initial=stored.start_ns))
                stored.end_ns = int(own["end_ns"].max(initial=stored.end_ns))


def split_by_process(rows: T, wanted: Container[str]) -> Iterator[tuple[str, T]]:
    if len(rows):
        ids, index = factorize(rows["process"])
        for at, process in enumerate(ids):
            if process in wanted:
                yield process, rows.where(index == at)
