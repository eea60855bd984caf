"""One process's digests and steps, in less detail as they age."""

from typing import NamedTuple

from ....stream.analysis.stacks.line_accounting import LONGEST_WAIT_NS
from ....stream.analysis.tables.declarations import TABLES
from ....stream.analysis.tables.trimming import trimmed
from ....stream.model.digest import Digest, Step, Tables, merge_tables
from ....stream.model.incident import Incident

MAX_STEPS = 512
_NAMES_KEPT = 48
_LINES_STAND_NS = 10 * 10**9  # the latest lines are shown while the next are on their way


class Period(NamedTuple):
    start_ns: int
    end_ns: int
    tables: Tables
    lines_ns: tuple[int, int] | None = None  # the stretch of its lines, if they have their own


class _Periods:
    def __init__(self) -> None:
        self.all: list[Period] = []
        self._sum: tuple[object, Period] | None = None

    def add(self, start_ns: int, end_ns: int, tables: Tables) -> None:
        if tables:
            self.all.append(Period(start_ns, end_ns, trimmed(tables, 8 * _NAMES_KEPT)))

    def shrink(self, most: int) -> None:
        """Save memory by merging a few neighbours, those shortest for their age."""
        own = self.all
        while len(own) > most:
            now_ns, joined = own[-1].end_ns, min(4, len(own))
            at = min(
                range(len(own) - joined + 1),
                key=lambda at: (
                    abs(own[at + joined - 1].end_ns - own[at].start_ns)
                    / (abs(now_ns - own[at].start_ns) + 1)
                ),
            )
            one = _sum(own[at : at + joined])
            own[at : at + joined] = [one._replace(tables=trimmed(one.tables, _NAMES_KEPT))]

    def between(self, from_ns: int, to_ns: int) -> Period | None:
        own = [one for one in self.all if one.end_ns >= from_ns and one.start_ns <= to_ns]
        if not own:
            return None
        key = own[0].start_ns, own[-1].end_ns, len(own)
        if self._sum is None or self._sum[0] != key:
            self._sum = key, _sum(own)
        return self._sum[1]


class DigestHistory:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.hang: Incident | None = None
        self._times, self._lines = _Periods(), _Periods()

    def add(self, digest: Digest) -> None:
        self.hang = digest.hang
        tables = {
            key: one.narrowed(TABLES[key[0]].kept_width) for key, one in digest.tables.items()
        }
        lines = {key: tables.pop(key) for key in digest.tables if TABLES[key[0]].needs_stacks}
        self._times.add(digest.start_ns, digest.end_ns, tables)
        self._lines.add(self._start_of_lines(digest), digest.end_ns, lines)
        self.steps += digest.steps
        while len(steps := self.steps) > MAX_STEPS:
            # The slower of each older pair stays, since that is the one that people look for.
            half = len(steps) // 4 * 2
            pairs = zip(steps[:half:2], steps[1:half:2], strict=True)
            steps[:half] = [max(pair, key=lambda one: one.time_ns) for pair in pairs]

    def _start_of_lines(self, digest: Digest) -> int:
        first_ns = self._times.all[0].start_ns if self._times.all else digest.start_ns
        since_ns = self._lines.all[-1].end_ns if self._lines.all else first_ns
        return min(max(since_ns, digest.end_ns - LONGEST_WAIT_NS), digest.start_ns)

    def latest_steps(self, from_ns: int, to_ns: int) -> list[Step]:
        """Of those that have not been thinned out. If none is in the stretch, the last before."""
        own = [one for one in self.steps[-MAX_STEPS // 2 :] if one.number and one.end_ns <= to_ns]
        return [one for one in own if one.end_ns >= from_ns] or own[-1:]

    def shrink(self, most: int) -> None:
        self._times.shrink(most)
        self._lines.shrink(most)

    def between(self, from_ns: int, to_ns: int) -> Period | None:
        """The sum of the digests that overlap this stretch. It can cover a little more."""
        times = self._times.between(from_ns, to_ns)
        if self._lines.all and 0 < from_ns - self._lines.all[-1].end_ns < _LINES_STAND_NS:
            from_ns = self._lines.all[-1].end_ns
        if not times or not (lines := self._lines.between(from_ns, to_ns)):
            return times
        return times._replace(tables=times.tables | lines.tables, lines_ns=lines[:2])


def _sum(periods: list[Period]) -> Period:
    tables = merge_tables(one.tables for one in periods)
    return Period(periods[0].start_ns, periods[-1].end_ns, tables)
