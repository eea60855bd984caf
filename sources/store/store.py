"""Opens the files of one or more stores. A damaged one is skipped, by name and period."""

import contextlib
import copy
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from ...stream.columns.memo import factorize
from ...stream.config.times import period_text
from ...stream.model.errors import describe
from ...stream.model.losses import UNCOUNTED, Loss
from ...stream.model.process import Process
from ...stream.model.rows import FOREVER, NO_TIME
from ...stream.wire.store.names import StoreFile, files_in
from ...stream.wire.store.parquet import DamagedError, Decoder
from ...stream.wire.store.processes import StoredProcess, processes_from
from ...stream.wire.store.tables import Losses, Minutes, Processes, StoreTable
from ...stream.wire.store.writers import Writer, writers_in

_SETTLING_NS = 2 * 10**9  # by which GPU work and the time split are behind the other activities
_Identity = tuple[str, int, int, int]
T = TypeVar("T", bound=StoreTable)


class Store:
    """It sees the files that are there when it first lists each table. Not for two threads."""

    def __init__(self, folders: Sequence[Path], warn: Callable[[str], None]) -> None:
        self.damaged: dict[str, Loss] = {}
        self.between_files: Callable[[], None] | None = None  # may raise, to end a long read
        self._folders, self._warn = folders, warn
        self._files: dict[type[StoreTable], list[StoreFile]] = {}
        self._writers: dict[str, Writer] = {}  # as they were before the processes were listed
        self._recovered: dict[Path, str] = {}
        self._unfinished: dict[_Identity, bool] = {}
        self._only_agent: str | None = None
        self.passed_over: dict[str, list[str]] = {}  # processes, by agent
        self.agents: dict[str, dict[str, int]] = {}  # of each process that `processes` has found

    def add_folder(self, folder: Path, recovered_from: str = "") -> None:
        """`recovered_from` is the dead agent in whose trace files alone this was."""
        self._folders = [*self._folders, folder]
        self.refresh()
        self._recovered |= {folder: recovered_from} if recovered_from else {}

    def mark_unfinished(self, is_being_recorded: Mapping[Process, bool]) -> None:
        """These were played into a folder from trace files that have no ending."""
        self._unfinished = {_identity(one): is_live for one, is_live in is_being_recorded.items()}

    def pass_over(self, agent: str, processes: list[str]) -> None:
        """The agent died during its first commit of these, and its trace files stand for that."""
        self.passed_over[agent] = processes

    def written_by(self, agent: str) -> "Store":
        part = copy.copy(self)
        part._only_agent = agent
        return part

    def refresh(self) -> None:
        self._files, self._writers = {}, {}

    def _listed(self, table: type[StoreTable]) -> dict[str, StoreFile]:
        """By id, so that a store which was copied beside itself counts once."""
        return {one.id: one for folder in self._folders for one in files_in(folder / table.FOLDER)}

    def files(
        self, table: type[StoreTable], from_ns: int = NO_TIME, to_ns: int = FOREVER
    ) -> list[StoreFile]:
        if table not in self._files:
            if table is Processes:
                self._writers |= self.writers()
            self._files[table] = sorted(self._listed(table).values())
        files = [one for one in self._files[table] if one.overlaps(from_ns, to_ns)]
        return (
            [one for one in files if one.agent == self._only_agent] if self._only_agent else files
        )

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
            if passed_over := self.passed_over.get(file.agent):
                rows = rows.where(~np.isin(rows["process"], passed_over))
            if len(rows):
                yield rows.touching((from_ns, to_ns))

    def writers(self) -> dict[str, Writer]:
        return {
            agent: writer
            for folder in self._folders
            for agent, writer in writers_in(folder).items()
        }

    def processes(self) -> list[StoredProcess]:
        listed: list[StoredProcess] = []
        for file in (files := self.files(Processes)):
            with self.skipping(file), self.open(file, Processes) as decoder:
                listed += processes_from(decoder.read(Processes))
        writers = self.writers() | self._writers  # an agent can have begun or ended since
        found: dict[str, StoredProcess] = {}
        recovered = {file.agent for file in files if file.folder.parent in self._recovered}
        for part in sorted(listed, key=lambda part: (part.end_ns, part.agent in recovered)):
            part.has_ended &= part.agent not in recovered
            if (stored := found.setdefault(part.id, part)) is not part:
                stored.include(part)
            _judge_ending(stored, writers.get(part.agent), part.agent in recovered)
            if (is_live := self._unfinished.get(_identity(stored.process))) is not None:
                stored.has_ended, stored.is_being_recorded = False, is_live
        named = {file.agent for file in files if file.id not in self.damaged}
        has_damage = any(file.id in self.damaged for file in files)
        if has_damage or {file.agent for file in self.files(Minutes)} - named - writers.keys():
            self._add_unnamed(found)
        self.agents = {stored.id: stored.agents for stored in found.values()}
        return [*found.values(), *self._unrecorded(writers, found.values())]

    def _unrecorded(
        self, writers: dict[str, Writer], known: Collection[StoredProcess]
    ) -> Iterator[StoredProcess]:
        """A stand-in for each run of which nothing could be written, but that it began."""
        for agent, (_, since_ns, is_alive) in writers.items():
            own = [stored for stored in known if agent in stored.agents]
            if is_alive or any(not one.has_ended or one.end_ns >= since_ns for one in own):
                continue
            if agent in self._recovered.values():
                continue
            if any("died" in losses["reason"] for losses in self.scan(Losses, since_ns, since_ns)):
                continue  # its successor has declared it
            process = Process(0, "unknown", "unknown", trace_ids={"group_trace_id": agent})
            yield StoredProcess(
                process, since_ns, since_ns, id=agent, agent=agent, whole_until_ns=since_ns
            )

    def _add_unnamed(self, found: dict[str, StoredProcess]) -> None:
        """The history of a process outlives the file that says who it was."""
        named = set(found)
        for minutes in self.scan(Minutes):
            for key, own in split_by_process(minutes, set(minutes["process"].tolist()) - named):
                process = Process(0, "unknown", rank=int(own["rank"][0]))
                stored = found.setdefault(key, StoredProcess(process, id=key))
                stored.start_ns = int(own["start_ns"].min(initial=stored.start_ns))
                stored.whole_until_ns = int(own["end_ns"].max(initial=stored.end_ns))
                stored.end_ns = stored.whole_until_ns


def _identity(process: Process) -> _Identity:
    return process.host, process.pid, process.rank, process.started_ns


def _judge_ending(stored: StoredProcess, writer: Writer | None, is_recovered: bool) -> None:
    """After each of its parts, with the writer of that part."""
    stored.is_being_recorded = not stored.has_ended and bool(writer and writer.is_alive)
    if stored.has_ended or stored.is_being_recorded:
        stored.whole_until_ns = FOREVER
    elif not is_recovered or stored.whole_until_ns == FOREVER:
        until_ns = max((period.end_ns for period in stored.extent.periods), default=0)
        stored.whole_until_ns = max(until_ns - _SETTLING_NS, stored.start_ns)


def split_by_process(rows: T, wanted: Container[str]) -> Iterator[tuple[str, T]]:
    if len(rows):
        ids, index = factorize(rows["process"])
        for at, process in enumerate(ids):
            if process in wanted:
                yield process, rows.where(index == at)
