"""The store as a Recording."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import msgspec
import numpy as np

from ...stream.analysis.tables.trimming import DigestSum
from ...stream.columns.intervals import complement, intersect, union
from ...stream.model.incident import Incident
from ...stream.model.losses import LEFT_OUT, NO_END, PAUSED, Loss
from ...stream.model.outline import Outline, whole_steps
from ...stream.model.recorded import RecordedProcess
from ...stream.model.rows import FOREVER, Period, Rows
from ...stream.recording.exact import MOST_NAMES
from ...stream.recording.recording import STORE_STAGES, Periods, Summed
from ...stream.recording.selection import overlaps
from ...stream.wire.store.processes import StoredProcess
from ...stream.wire.store.summaries import summed_tables
from ...stream.wire.store.tables import (
    Collectives,
    Digests,
    Incidents,
    Interruptions,
    Losses,
    Minutes,
    Outlines,
    Readings,
    Steps,
    StoreTable,
)
from .exact import Exact
from .missing import missing_from
from .store import Store, split_by_process

T = TypeVar("T", bound=StoreTable)


def _id(recorded: RecordedProcess) -> str:
    return cast(StoredProcess, recorded).id


def _around(periods: Periods) -> Period:
    starts, ends = zip(*periods.values() or [(0, 0)], strict=True)
    return min(starts), max(ends)


class StoreRecording:
    """It has the processes that the store had when this was made."""

    keeps_all_names = False

    def __init__(self, store: Store) -> None:
        self.damaged, self._store, self._exact = store.damaged, store, Exact(store)
        self.stored = store.processes()
        # Several parts of one summary ask for these, and each reads many files.
        self._losses = functools.lru_cache(1)(self._read_losses)
        self._rows: Callable[..., Any] = functools.lru_cache(4)(self._read_rows)

    def processes(self) -> list[RecordedProcess]:
        return list(self.stored)

    def covered(self, recorded: RecordedProcess, period: Period) -> list[Period]:
        covered = self._exact.covered(_id(recorded), *period)
        for losses in self._store.scan(Losses, *period):
            own = losses.where(
                (losses["process"] == _id(recorded)) & np.isin(losses["stage"], STORE_STAGES)
            )
            lost = complement(
                *union(own["start_ns"], np.maximum(own["end_ns"], own["start_ns"] + 1))
            )
            starts, ends, _ = intersect(*lost, *np.array(covered, np.int64).reshape(-1, 2).T)
            covered = list(zip(starts.tolist(), ends.tolist(), strict=True))
        return covered

    def may_cover(self, period: Period) -> bool:
        return self._exact.may_cover(*period)

    def count(self, recorded: RecordedProcess, period: Period) -> int:
        groups = self._exact.groups({_id(recorded): period})
        return sum(group.rows_within(*period) for group in groups)

    def activities(self, periods: Periods) -> Iterator[tuple[RecordedProcess, Rows]]:
        owners = {_id(recorded): recorded for recorded in periods}
        for key, rows in self._exact.read({key: periods[own] for key, own in owners.items()}):
            yield owners[key], rows

    def digests(self, periods: Periods) -> dict[RecordedProcess, Summed]:
        sums = {recorded: DigestSum(MOST_NAMES) for recorded in periods}
        for recorded, rows in self._scan(Digests, periods, *_around(periods)):
            if len(rows := rows.where(overlaps(rows, periods[recorded]))):
                period = int(rows["start_ns"].min()), int(rows["end_ns"].max())
                sums[recorded].add(summed_tables(rows), *period)
        return {recorded: Summed(own) for recorded, own in sums.items()}

    def minutes(self, periods: Periods) -> dict[RecordedProcess, Minutes]:
        return self._by_process(Minutes, periods)

    def steps(self, periods: Periods) -> dict[RecordedProcess, Steps]:
        return self._by_process(Steps, periods)

    def interruptions(self, periods: Periods) -> dict[RecordedProcess, Interruptions]:
        return self._by_process(Interruptions, periods)

    def readings(self, periods: Periods) -> dict[RecordedProcess, Readings]:
        return self._by_process(Readings, periods)

    def collectives(self, periods: Periods, most: int) -> dict[RecordedProcess, Collectives]:
        store, (since_ns, to_ns), count = self._store, _around(periods), 0
        for file in reversed(store.files(Collectives, since_ns, to_ns)):
            with store.skipping(file), store.open(file, Collectives) as decoder:
                starts = decoder.read(Collectives, columns=["start_ns"])["start_ns"]
                count += int(np.count_nonzero((starts >= since_ns) & (starts <= to_ns)))
            if count > most:
                since_ns = max(since_ns, file.start_ns)
                break
        latest = {
            own: (max(start_ns, since_ns), end_ns) for own, (start_ns, end_ns) in periods.items()
        }
        return self._by_process(Collectives, latest)

    def outlines(self, periods: Periods) -> dict[RecordedProcess, list[Outline]]:
        return {own: whole_steps(rows) for own, rows in self._by_process(Outlines, periods).items()}

    def incidents(self, periods: Periods) -> Iterator[tuple[RecordedProcess, Incident]]:
        since_ns = min(recorded.start_ns for recorded in periods)
        for recorded, rows in self._scan(Incidents, periods, since_ns):
            columns = (rows[name].tolist() for name in Incident._fields)
            for sort, start_ns, end_ns, text, details in zip(*columns, strict=True):
                yield recorded, Incident(sort, start_ns, end_ns, text, _decoded(details))

    def losses(self, periods: Periods) -> list[tuple[RecordedProcess | None, Loss]]:
        return self._losses(tuple(periods.items()))

    def _read_losses(
        self, asked: tuple[tuple[StoredProcess, Period], ...]
    ) -> list[tuple[RecordedProcess | None, Loss]]:
        periods, owners = dict(asked), {stored.id: stored for stored, _ in asked}
        from_ns, to_ns = around = _around(dict(asked))
        is_whole = all(period == stored.period for stored, period in asked)
        found = list(missing_from(self._store, periods, around, is_whole))
        names = "process", "stage", "reason", "count", "start_ns", "end_ns"
        for rows in self._store.scan(Losses, *(() if is_whole else around)):
            for key, *values in zip(*(rows[name].tolist() for name in names), strict=True):
                loss = Loss(*values)
                is_general = not loss.count and loss.stage != "job" and loss.end_ns != NO_END
                is_general &= loss.reason not in (PAUSED, LEFT_OUT)
                if key in owners or (
                    is_general and loss.end_ns >= from_ns and loss.start_ns <= to_ns
                ):
                    found.append((key, loss))
        return [(owners.get(key), loss) for key, loss in found]

    def _scan(
        self, table: type[T], periods: Periods, since_ns: int, until_ns: int = FOREVER
    ) -> Iterator[tuple[RecordedProcess, T]]:
        owners = {_id(recorded): recorded for recorded in periods}
        for rows in self._store.scan(table, since_ns, until_ns):
            yield from ((owners[key], own) for key, own in split_by_process(rows, owners))

    def _by_process(self, table: type[T], periods: Periods) -> dict[RecordedProcess, T]:
        return cast(dict[RecordedProcess, T], self._rows(table, tuple(periods.items())))

    def _read_rows(
        self, table: type[T], asked: tuple[tuple[RecordedProcess, Period], ...]
    ) -> dict[RecordedProcess, T]:
        periods = dict(asked)
        parts: dict[RecordedProcess, list[T]] = {recorded: [] for recorded in periods}
        for recorded, rows in self._scan(table, periods, *_around(periods)):
            parts[recorded].append(rows.touching(periods[recorded]))
        return {recorded: table.concat(own).by_start() for recorded, own in parts.items()}


def _decoded(details: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(details, type=dict)
    except msgspec.DecodeError:
        return {}
