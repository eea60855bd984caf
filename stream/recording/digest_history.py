"""One process's digests, in less detail as they age."""

import copy

from ..analysis.stacks.line_accounting import LONGEST_WAIT_NS
from ..analysis.tables.declarations import TABLES
from ..analysis.tables.trimming import DigestSum, narrowed
from ..columns.memo import Memo
from ..model.digest import Digest, Tables
from ..model.rows import Period
from ..model.tally import Tally
from .recording import Summed

_NAMES_OF_NEW, _NAMES_OF_OLD, _NAMES_OF_A_SUM = 384, 48, 1 << 11
_JOINED_AT_ONCE = 4
_LINES_STAND_NS = 10 * 10**9  # the latest lines are shown while the next are on their way
_shared = Memo[str, str](str, 1 << 14)


class _Series(list[DigestSum]):
    def add(self, tables: Tables, start_ns: int, end_ns: int, most: int) -> None:
        if tables:
            self.append(newest := DigestSum(_NAMES_OF_NEW))
            newest.add(tables, start_ns, end_ns)
            newest.compact()
        self.shrink(most)

    def shrink(self, most: int) -> None:
        while len(self) > most:
            at = min(range(len(self) - _JOINED_AT_ONCE + 1), key=self._length_for_age)
            self[at : at + _JOINED_AT_ONCE] = [_sum(self[at : at + _JOINED_AT_ONCE], _NAMES_OF_OLD)]

    def _length_for_age(self, at: int) -> float:
        start_ns, end_ns = self[at].start_ns, self[at + _JOINED_AT_ONCE - 1].end_ns
        return abs(end_ns - start_ns) / (abs(self[-1].end_ns - start_ns) + 1)

    def between(self, from_ns: int, to_ns: int) -> DigestSum:
        touching = [own for own in self if own.end_ns >= from_ns and own.start_ns <= to_ns]
        return _sum(touching, _NAMES_OF_A_SUM)


def _sum(parts: list[DigestSum], most_names: int) -> DigestSum:
    total = DigestSum(most_names)
    for part in parts:
        total.add(part.tables, part.start_ns, part.end_ns)
    total.compact()
    return total


def _with_shared_names(tables: Tables) -> Tables:
    """A digest can have its own copy of each name, which is most of its size and slow to match."""
    return {
        key: Tally(list(map(_shared.__getitem__, names)), values, longest)
        for key, (names, values, longest) in tables.items()
    }


class DigestHistory:
    def __init__(self, most_names: int) -> None:
        self._total, self._times, self._lines = DigestSum(most_names), _Series(), _Series()

    def add(self, digest: Digest, most_periods: int) -> None:
        """Stacks come late, so a digest's lines are for all the time since the last with any."""
        since_ns = self._lines[-1].end_ns if self._lines else self._total.start_ns
        since_ns = min(max(since_ns, digest.end_ns - LONGEST_WAIT_NS), digest.start_ns)
        tables = _with_shared_names(narrowed(digest.tables))
        lines = {key: own for key, own in tables.items() if TABLES[key[0]].needs_stacks}
        times = {key: own for key, own in tables.items() if key not in lines}
        self._total.add(tables, digest.start_ns, digest.end_ns)
        self._times.add(times, digest.start_ns, digest.end_ns, most_periods)
        self._lines.add(lines, since_ns, digest.end_ns, most_periods)

    def shrink(self, most_periods: int) -> None:
        self._total.compact()
        self._times.shrink(most_periods)
        self._lines.shrink(most_periods)

    def snapshot(self) -> "DigestHistory":
        """The sums in a series are compact, and never change."""
        taken = copy.copy(self)
        taken._total = self._total.snapshot()
        taken._times, taken._lines = _Series(self._times), _Series(self._lines)
        return taken

    def between(self, period: Period | None) -> Summed:
        """With no period, all."""
        if period is None:
            return Summed(self._total)
        (from_ns, to_ns), total = period, self._times.between(*period)
        if self._lines and 0 < from_ns - self._lines[-1].end_ns < _LINES_STAND_NS:
            from_ns = self._lines[-1].end_ns
        if not total.tables or not (lines := self._lines.between(from_ns, to_ns)).tables:
            return Summed(total)
        total.add(lines.tables)
        off_ns = abs(lines.start_ns - total.start_ns) + abs(lines.end_ns - total.end_ns)
        is_apart = 4 * off_ns > total.end_ns - total.start_ns
        return Summed(total, (lines.start_ns, lines.end_ns) if is_apart else None)
