"""Keeps the store within its quota, by giving up the least useful detail first."""

import contextlib
import fcntl
import functools
import math
import threading
import time
from collections import ChainMap, Counter, deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...stream.columns.intervals import intersect, union
from ...stream.columns.table import Array
from ...stream.model.rows import FOREVER
from ...stream.wire.store.names import StoreFile, files_in
from ...stream.wire.store.parquet import DamagedError, Decoder, NewerFormatError
from ...stream.wire.store.tables import NULL, TABLES, Activities, Kept, Level, Processes
from ..files.free_space import RESCAN_SECONDS, RESCAN_SHARE
from .activity_files import row_group_of
from .drafts import Draft, Drafts

# Of the quota. Without these, a store that is full of summaries could keep no new incident.
LEAST_SHARES = {Level.EXACT: 1 / 10, Level.KEPT: 1 / 20, Level.SUMMARY: 0}
_LAUNCH_REACH_NS = 5 * 10**9
_TABLES = {table.FOLDER: table for table in TABLES}
_NOT_OURS = DamagedError, NewerFormatError
_RECENTLY_KEPT = 4096
_MARKED_WITHIN_NS = 30 * 10**9  # of an agent's first row


def _level(file: StoreFile) -> Level:
    return Level.KEPT if file.is_kept else _TABLES[file.folder.name].LEVEL


class Retention:
    """It deletes only a file that says itself that we wrote it under that name, in that table."""

    def __init__(self, folder: Path, quota_bytes: float, agent: str) -> None:
        self._folder, self._quota_bytes, self._agent = folder, quota_bytes, agent
        self._drafts = Drafts(folder, None)  # what it writes replaces something larger
        self._lock = threading.Lock()
        self._files: dict[Level, dict[str, tuple[StoreFile, int]]] = {level: {} for level in Level}
        self._bytes = Counter[Level]()
        self._foreign: set[str] = set()
        self._added_bytes, self._rescan_at = 0, 0.0
        self._recently_kept: deque[Kept] = deque(maxlen=_RECENTLY_KEPT)
        self._spared: list[tuple[StoreFile, int]] = []  # until the end of this turn

    def take_written_bytes(self) -> int:
        return self._drafts.activity_meter.take()

    def keep(self, stretch: Kept) -> None:
        """On a full disk, this agent's latest stretches are in no file."""
        self._recently_kept.append(stretch)

    def enforce(self, published: list[tuple[StoreFile, int]], open_bytes: int) -> Level | None:
        """Takes the files that this agent has written. Returns the highest level that gave way."""
        with self._lock:
            while published:
                self._added_bytes += self._note(*published.pop(0))
            is_stale = self._added_bytes > RESCAN_SHARE * self._quota_bytes
            if is_stale or time.monotonic() >= self._rescan_at:
                self._rescan()
            most_bytes, highest = self._quota_bytes - open_bytes, None
            if self._bytes.total() > most_bytes:
                with self._turn():
                    while self._bytes.total() > most_bytes and (level := self._least_useful()):
                        self._give_up_oldest(level)
                        highest = max(level, highest or level)
            return highest

    def free(self, size: float) -> int:
        """For the disk's reserve. Weeks of history are not worth the next few seconds."""
        with self._lock, self._turn():
            if time.monotonic() >= self._rescan_at:
                self._rescan()
            goal_bytes, count = self._bytes.total() - size, 0
            while self._files[Level.EXACT] and (
                self._bytes.total() + sum(size for _, size in self._spared) > goal_bytes
            ):
                self._give_up_oldest(Level.EXACT)
                count += 1
            return count

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """One agent at a time, but one that is stopped holds the others up only briefly."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                lock = stack.enter_context((self._folder / ".lock").open("ab"))
                for _ in range(100):
                    with contextlib.suppress(BlockingIOError):
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    time.sleep(0.01)
            yield
        while self._spared:
            self._note(*self._spared.pop())

    def _least_useful(self) -> Level | None:
        held = [level for level in Level if self._files[level]]
        over = (
            level for level in held if self._bytes[level] > LEAST_SHARES[level] * self._quota_bytes
        )
        return next(over, held[0] if held else None)

    def _note(self, file: StoreFile, size: int) -> int:
        level = _level(file)
        growth = size - self._files[level].get(file.id, (file, 0))[1]
        self._files[level][file.id] = file, size
        self._bytes[level] += growth
        return growth

    def _rescan(self) -> None:
        """Other agents may write here too. A file that is long past has the size that it had."""
        known = dict(ChainMap(*self._files.values()))
        self._files, self._bytes = {level: {} for level in Level}, Counter[Level]()
        for table in TABLES:
            with contextlib.suppress(OSError):
                files = files_in(self._folder / table.FOLDER)
                recent_ns = max((file.start_ns for file in files), default=math.inf) - table.FILE_NS
                for file in files:
                    with contextlib.suppress(OSError):
                        earlier, size = known.get(file.id, (None, 0))
                        if earlier == file and file.end_ns < recent_ns:
                            self._note(file, size)
                        elif file.id not in self._foreign:
                            self._note(file, file.path.stat().st_size)
        self._drafts.remove_abandoned()
        self._added_bytes, self._rescan_at = 0, time.monotonic() + RESCAN_SECONDS

    def _give_up_oldest(self, level: Level) -> None:
        files = [file for file, _ in self._files[level].values()]
        if level != Level.SUMMARY:
            self._give_up(min(files, key=lambda file: file.end_ns))
            return
        # A name reaches to the end of its ten minutes or its day, however soon its agent ended.
        latest_ns = {file.agent: file.start_ns for file in sorted(files)} | {self._agent: FOREVER}
        ages = {file: (min(file.end_ns, latest_ns[file.agent]), file.agent) for file in files}
        oldest = min(ages.values())
        # All of a short run goes at once, and last the file that says that there was one.
        same_age = [file for file, age in ages.items() if age == oldest]
        for file in sorted(same_age, key=lambda file: file.folder.name == Processes.FOLDER):
            self._give_up(file)
        self._drafts.forget_dead_writers(oldest[0] + _MARKED_WITHIN_NS)

    def _give_up(self, file: StoreFile) -> None:
        level, table = _level(file), _TABLES[file.folder.name]
        self._bytes[level] -= (size := self._files[level].pop(file.id)[1])
        try:
            with Decoder(file, table) as decoder:
                is_thinned = table is Activities and level == Level.EXACT
                with contextlib.suppress(DamagedError):  # then all of it goes
                    if is_thinned and self._thin(file, decoder):
                        return
            file.path.unlink()
        except FileNotFoundError:
            self._rescan_at = 0  # another agent has been here first
        except OSError:  # as on a full disk. It may hold an incident, so other files go first
            self._spared.append((file, size))
        except _NOT_OURS:
            self._foreign.add(file.id)

    def _thin(self, file: StoreFile, decoder: Decoder) -> bool:
        """Leave only the kept stretches in the file. Returns False if it has none."""
        wanted = self._kept_stretches(file)
        covers = {
            process: list(zip(starts.tolist(), ends.tolist(), strict=True))
            for process, own in decoder.footer.covers.items()
            if process in wanted
            for starts, ends, _ in [intersect(*wanted[process], *np.array(own).reshape(-1, 2).T)]
            if len(starts)
        }
        with contextlib.ExitStack() as stack:
            # Only when it is needed, since a full disk may refuse even an empty file.
            draft = functools.cache(
                lambda: stack.enter_context(contextlib.closing(Draft(self._drafts, Activities)))
            )
            groups = []
            for number, group in enumerate(decoder.footer.groups):
                if group.process not in wanted:
                    continue
                # The GPU can run a stretch's work long after it.
                reach = np.array([group.start_ns - _LAUNCH_REACH_NS]), np.array([group.end_ns])
                if _overlap(wanted[group.process], *reach).any():
                    rows = decoder.read(Activities, [number])
                    delays = np.where(rows["launch_delay_ns"] == NULL, 0, rows["launch_delay_ns"])
                    starts = rows["start_ns"] - np.maximum(delays, 0)
                    if len(rows := rows.where(_overlap(wanted[group.process], starts, rows.ends))):
                        draft().add(rows)
                        groups.append(row_group_of(rows))
            if not groups and not covers:
                return False
            draft().publish(file._replace(is_kept=True), file, groups=groups, covers=covers)
        self._note(*self._drafts.published.pop())
        return True

    def _kept_stretches(self, file: StoreFile) -> dict[str, tuple[Array, Array]]:
        parts = [*self._recently_kept.copy()]
        for kept_file in files_in(self._folder / Kept.FOLDER):
            if kept_file.overlaps(file.start_ns - _LAUNCH_REACH_NS, file.end_ns):
                with (
                    contextlib.suppress(FileNotFoundError, *_NOT_OURS),
                    Decoder(kept_file, Kept) as decoder,
                ):
                    parts.append(decoder.read(Kept))
        kept = Kept.concat(parts)
        own = {
            process: kept.where(kept["process"] == process)
            for process in set(kept["process"].tolist())
        }
        return {process: union(rows["start_ns"], rows["end_ns"]) for process, rows in own.items()}


def _overlap(stretches: tuple[Array, Array], starts: Array, ends: Array) -> Array:
    """Which intervals touch one of these ordered, disjoint stretches."""
    return np.asarray(stretches[1].searchsorted(starts) < stretches[0].searchsorted(ends, "right"))
