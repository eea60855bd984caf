"""Reads exact activities, and tells for which times the store still has all of them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ...stream.columns.intervals import union
from ...stream.columns.memo import Memo
from ...stream.model.rows import NO_TIME, Period, Rows
from ...stream.wire.store.activities import from_stored
from ...stream.wire.store.names import StoreFile
from ...stream.wire.store.parquet import Footer, RowGroup
from ...stream.wire.store.tables import Activities
from .store import Store


class Group(NamedTuple):
    file: StoreFile
    number: int
    about: RowGroup

    def rows_within(self, from_ns: int, to_ns: int) -> int:
        """An estimate, as if they ended at an even pace."""
        about = self.about
        shared_ns = min(to_ns, about.end_ns) - max(from_ns, about.first_end_ns)
        return about.rows * (max(shared_ns, 0) + 1) // (about.end_ns - about.first_end_ns + 1)


class Exact:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._footers = Memo(self._read_footer, 1 << 10)

    def _read_footer(self, file: StoreFile) -> Footer:
        with self._store.skipping(file), self._store.open(file, Activities) as decoder:
            return decoder.footer
        return Footer(0)

    def covered(self, process: str, from_ns: int, to_ns: int) -> list[Period]:
        """The parts of this period in which none of the process's activities is missing."""
        files = self._store.files(Activities, from_ns, to_ns)
        # An agent that takes over has spans from before its time, but not all of that time.
        took_over_ns = self._store.agents.get(process, {})
        covers = [
            (max(start_ns, since_ns), end_ns)
            for file in files
            for start_ns, end_ns in self._footers[file].covers.get(process, ())
            if end_ns > (since_ns := took_over_ns.get(file.agent, NO_TIME))
        ]
        starts, ends = union(*np.array(covers, np.int64).reshape(-1, 2).clip(from_ns, to_ns).T)
        return list(zip(starts.tolist(), ends.tolist(), strict=True))

    def may_cover(self, from_ns: int, to_ns: int) -> bool:
        """By the names alone, which spares opening a week's files."""
        for file in self._store.files(Activities, from_ns, to_ns):
            if file.start_ns <= from_ns:
                from_ns = max(from_ns, file.end_ns)
        return from_ns >= to_ns

    def groups(self, periods: Mapping[str, Period]) -> list[Group]:
        """The row groups with activities that overlap each process's period, oldest first."""
        if not periods:
            return []
        starts, ends = zip(*periods.values(), strict=True)
        found = [
            Group(file, number, about)
            for file in self._store.files(Activities, min(starts), max(ends))
            for number, about in enumerate(self._footers[file].groups)
            if (period := periods.get(about.process))
            and about.end_ns >= period[0]
            and about.start_ns <= period[1]
            and about.process not in self._store.passed_over.get(file.agent, ())
        ]
        return sorted(found, key=lambda one: one.about.end_ns)

    def read(self, periods: Mapping[str, Period]) -> Iterator[tuple[str, Rows]]:
        """The activities that overlap their process's period, a row group at a time."""
        for file, number, about in self.groups(periods):
            rows = Rows()
            with self._store.skipping(file), self._store.open(file, Activities) as decoder:
                now, numbers = decoder.footer.groups, [number]
                if now[number : number + 1] != [about]:  # it has just grown, or been thinned
                    numbers = [at for at, one in enumerate(now) if _is_successor(one, about)]
                stored = decoder.read(Activities, numbers)
                rows = from_stored(stored.touching(periods[about.process]))
            if len(rows):
                yield about.process, rows


def _is_successor(now: RowGroup, before: RowGroup) -> bool:
    return (
        now.process == before.process and before.first_end_ns <= now.first_end_ns <= before.end_ns
    )
