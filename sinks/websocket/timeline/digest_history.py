"""One process's digests and steps, in less detail as they age."""

from typing import NamedTuple

from ....stream.model.digest import WIDTHS, Digest, Incident, Step, Tables, merge_tables, trimmed

MAX_STEPS = 512
_NAMES_KEPT = 48


class Period(NamedTuple):
    start_ns: int
    end_ns: int
    tables: Tables


class DigestHistory:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.hang: Incident | None = None
        self._periods: list[Period] = []
        self._sum: tuple[object, Period] | None = None

    def add(self, digest: Digest) -> None:
        self.hang = digest.hang
        if digest.tables:
            tables = {
                key: one.narrowed(3 if WIDTHS.get(key[0]) == 3 else 2)
                for key, one in digest.tables.items()
            }
            self._periods.append(
                Period(digest.start_ns, digest.end_ns, trimmed(tables, 8 * _NAMES_KEPT))
            )
        self.steps += digest.steps
        while len(steps := self.steps) > MAX_STEPS:
            # The slower of each older pair stays, since that is the one that people look for.
            half = len(steps) // 4 * 2
            pairs = zip(steps[:half:2], steps[1:half:2], strict=True)
            steps[:half] = [max(pair, key=lambda one: one.time_ns) for pair in pairs]

    def latest_steps(self, from_ns: int, to_ns: int) -> list[Step]:
        """Of those that have not been thinned out. If none is in the stretch, the last before."""
        own = [one for one in self.steps[-MAX_STEPS // 2 :] if one.number and one.end_ns <= to_ns]
        return [one for one in own if one.end_ns >= from_ns] or own[-1:]

    def shrink(self, most: int) -> None:
        """Save memory by merging a few neighbouring digests, those shortest for their age."""
        own = self._periods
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
        """The sum of the digests that overlap this stretch. It can cover a little more."""
        own = [one for one in self._periods if one.end_ns >= from_ns and one.start_ns <= to_ns]
        if not own:
            return None
        key = own[0].start_ns, own[-1].end_ns, len(own)
        if self._sum is None or self._sum[0] != key:
            self._sum = key, _sum(own)
        return self._sum[1]


def _sum(periods: list[Period]) -> Period:
    tables = merge_tables(one.tables for one in periods)
    return Period(periods[0].start_ns, periods[-1].end_ns, tables)
