"""Adds tables up in bounded memory. Trimming loses light names, and never any of a total."""

import copy
from collections.abc import Callable

from ...model.digest import STEPS, Tables, merge_tables
from ...model.frames import up_to_line
from ...model.latencies import folded
from ...model.rows import FOREVER, NO_TIME
from ...model.tally import NS, OTHER, Tally
from .declarations import TABLES, RowKey

_MERGED_AT_ONCE = 16
_WIDTHS = {name: table.kept_width for name, table in TABLES.items()}


class DigestSum:
    """The sum of some digests, with about `most_names` in each table, and their period."""

    def __init__(self, most_names: int) -> None:
        self.start_ns, self.end_ns = FOREVER, NO_TIME
        self._most_names = most_names
        self._parts: list[Tables] = []
        self._is_compact = False

    def add(self, tables: Tables, start_ns: int = FOREVER, end_ns: int = NO_TIME) -> None:
        self.start_ns, self.end_ns = min(self.start_ns, start_ns), max(self.end_ns, end_ns)
        self._parts.append(narrowed(tables))
        self._is_compact = False
        if len(self._parts) >= _MERGED_AT_ONCE:
            self.compact()

    def compact(self) -> None:
        if not self._is_compact:
            self._parts = [trimmed(merge_tables(self._parts), self._most_names)]
            self._is_compact = True

    def snapshot(self) -> "DigestSum":
        taken = copy.copy(self)
        taken._parts = self._parts.copy()
        return taken

    @property
    def tables(self) -> Tables:
        self.compact()
        return self._parts[0]


def narrowed(tables: Tables) -> Tables:
    """Without the buckets, which only the metrics keep."""
    wide = [key for key, tally in tables.items() if tally.values.shape[1] > _WIDTHS[key[0]]]
    return tables | {key: tables[key].narrowed(_WIDTHS[key[0]]) for key in wide}


def trimmed(tables: Tables, most: int) -> Tables:
    return {key: trim(key[0], tally, most) for key, tally in tables.items()}


def trim(table: str, tally: Tally, most: int) -> Tally:
    return tally if len(tally.names) <= most else _TRIMS[TABLES[table].key](tally, most)


def _keeping_causes(tally: Tally, most: int) -> Tally:
    kept = set(tally.heaviest(most).names)
    return tally.renamed(lambda name: name if name in kept else name.partition(":")[0] + ":")


def _keeping_lines(tally: Tally, most: int) -> Tally:
    """Light stacks first lose the frames under the user's line, and only then that line."""
    kept = set(tally.heaviest(most // 2).names)
    tally = tally.renamed(lambda name: name if name in kept else up_to_line(name))
    kept = {tally.names[at] for at in (-tally.values[:, NS]).argsort()[:most].tolist()} | {STEPS}
    return tally.renamed(lambda name: name if name in kept else OTHER)


def _highest_peaks(tally: Tally, most: int) -> Tally:
    """The lower peaks are of no use, also in a sum."""
    if tally.longest is None:
        return tally.heaviest(most)
    return tally.take((-tally.longest[:, 0]).argsort()[:most].tolist())


_TRIMS: dict[RowKey, Callable[[Tally, int], Tally]] = {
    RowKey.NAME: Tally.heaviest,
    RowKey.OURS: lambda tally, _: tally,
    RowKey.CAUSE: _keeping_causes,
    RowKey.SYMPTOM: _keeping_causes,
    RowKey.LATENCY: folded,
    RowKey.STACK: _keeping_lines,
    RowKey.PEAK: _highest_peaks,
}
