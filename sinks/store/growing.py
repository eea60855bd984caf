"""A table that gets a few rows at a time.

Parquet cannot be appended to, so its newest file is written anew until it is full. Merging small
files later would show each row twice to whoever read at that moment.
"""

import contextlib
from collections.abc import Hashable

import numpy as np

from ...stream.wire.store.names import StoreFile
from ...stream.wire.store.tables import StoreTable
from .drafts import Draft, Drafts

FILE_ROWS = 1 << 16
_SPARE_NS = 5 * 10**9  # in the period that a name gives, for a row that reaches past it
_MOST_UNWRITTEN_ROWS = 1 << 19  # held while the disk refuses


class _File:
    def __init__(self, file: StoreFile) -> None:
        self.file = file
        self.published: StoreFile | None = None
        self.parts: dict[str, list[StoreTable]] = {}  # by process, whose rows are alike
        self.provisional: dict[Hashable, StoreTable] = {}
        self.rows, self.has_news, self.last_ns = 0, False, file.start_ns


class GrowingTable:
    def __init__(self, drafts: Drafts, table: type[StoreTable], most_rows: int = FILE_ROWS) -> None:
        self._drafts, self._table, self._most_rows = drafts, table, most_rows
        self._files: list[_File] = []
        self._filling: dict[int, _File] = {}  # by period; hosts' clocks can be in different ones
        self._homes: dict[Hashable, _File] = {}  # of the provisional rows

    @property
    def is_due(self) -> bool:
        """It has more to write than is worth holding."""
        return sum(file.rows for file in self._files if file.has_news) > 2 * FILE_ROWS

    def put(self, rows: StoreTable, key: Hashable = None, is_provisional: bool = False) -> str:
        """Add rows of one process, and return the id of their file, if there are any.

        They replace any provisional ones with the same `key`.
        """
        home = self._homes.pop(key, None)
        if home:
            home.rows -= len(home.provisional.pop(key))
            home.has_news = True
        if not len(rows):
            return ""
        start_ns, end_ns = int(rows["start_ns"].min()), int(rows.ends.max())
        home = home or self._file_for(start_ns)
        # A name should change seldom, since a reader that has just listed it then misses it.
        if start_ns < home.file.start_ns:
            home.file = home.file._replace(start_ns=start_ns)
        if end_ns > home.file.end_ns:
            home.file = home.file._replace(end_ns=end_ns + self._table.FILE_NS // 10)
        home.rows, home.has_news = home.rows + len(rows), True
        home.last_ns = max(home.last_ns, end_ns)
        if is_provisional:
            home.provisional[key], self._homes[key] = rows, home
        else:
            home.parts.setdefault(rows["process"][0], []).append(rows)
        return home.file.id

    def _file_for(self, time_ns: int) -> _File:
        length_ns = self._table.FILE_NS
        home = self._filling.pop(period := time_ns // length_ns, None)
        if home and home.rows >= self._most_rows:
            # Its name must not claim the time of the next, which could then go missing unseen.
            home.file, home.has_news = home.file._replace(end_ns=home.last_ns), True
            home = None
        if home is None:
            start_ns = time_ns - _SPARE_NS
            end_ns = (period + 1) * length_ns + _SPARE_NS
            home = _File(self._drafts.file(self._table, start_ns, end_ns))
            self._files.append(home)
        self._filling = dict(list(self._filling.items())[-1:]) | {period: home}
        return home

    def commit(self, uses_reserve: bool = False) -> None:
        """Raises OSError. The rows are then kept for the next try."""
        try:
            for file in self._files:
                if file.has_news:
                    self._write(file, uses_reserve)
        finally:
            newest = list(self._filling.values())[-1:]
            self._files = [
                file for file in self._files if file.has_news or file.provisional or file in newest
            ]
            self._filling = {at: file for at, file in self._filling.items() if file in self._files}

    def _write(self, own: _File, uses_reserve: bool) -> None:
        own.parts = {key: [self._table.concat(parts)] for key, parts in own.parts.items()}
        parts = [*(part for (part,) in own.parts.values()), *own.provisional.values()]
        with contextlib.closing(Draft(self._drafts, self._table, uses_reserve)) as draft:
            if parts:
                draft.add(self._table.concat(parts))
            draft.publish(own.file, own.published)
        own.published, own.has_news = own.file, False

    def give_up(self, everything: bool) -> list[StoreFile]:
        """Forget what could not be written, if it is too much. Returns the files that lack it."""
        unwritten = [file for file in self._files if file.has_news]
        sizes = np.cumsum([file.rows + FILE_ROWS // 64 for file in reversed(unwritten)])
        lost = unwritten[: None if everything else int((sizes > _MOST_UNWRITTEN_ROWS).sum())]
        self._files = [file for file in self._files if file not in lost]
        self._filling = {at: file for at, file in self._filling.items() if file not in lost}
        self._homes = {key: file for key, file in self._homes.items() if file not in lost}
        return [own.file._replace(end_ns=own.last_ns) for own in lost]
