"""Which rank the others wait for in collectives. It needs no steps, and compares only durations."""

import heapq
import statistics
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...columns.table import Array
from .rank_usage import WINDOW_NS, RankUsage
from .replay.step_sample import Replayed

WINDOW_WAITS = 1 << 19  # one per rank and collective
FEWEST_COLLECTIVES = 12
LEAST_SHARE = 0.1  # of the time that the others must have waited for it
# Among equals, a rank waits about as long as it is waited for.
LEAST_RATIO = 3
_OUTLIERS = 2  # one late start or one checkpoint does not make a straggler


class Awaited(NamedTuple):
    rank: int
    share: float  # of the time
    inferred: bool
    is_excused: bool = False  # it is late only by its regular phases


class _Waits(NamedTuple):
    ranks: Array
    waits_ns: Array
    transfer_ns: int
    last_rank: int
    caused_ns: int  # how long the others waited for that one, at the median
    began_ns: int  # on its clock
    at_ns: int  # the job's age
    inferred: bool
    our_share: float  # the most of its time that went to our observing more of it than of them


class WaitWindow:
    """The waits of the last minute."""

    def __init__(self, usages: Mapping[int, RankUsage], most_matches: int) -> None:
        self._usages, self._most_matches = usages, most_matches
        self._window: deque[_Waits] = deque()
        self._count = 0

    def add(
        self,
        ranks: list[int],
        starts: list[int],
        waits: Array,
        transfer_ns: int,
        at_ns: int,
        inferred: bool,
    ) -> None:
        last, caused_ns = int(waits.argmin()), int(np.sort(waits)[(len(waits) + 1) // 2])
        coverages = [self._usages[rank].coverage for rank in ranks if rank != ranks[last]]
        ours = self._usages[ranks[last]].cost_share_beyond(statistics.median(coverages or [1]))
        of_last = ranks[last], caused_ns, starts[last]
        self._window.append(
            _Waits(np.array(ranks), waits, transfer_ns, *of_last, at_ns, inferred, ours)
        )
        self._count += len(ranks)
        while self._count > WINDOW_WAITS or len(self._window) > self._most_matches:
            self._count -= len(self._window.popleft().ranks)

    def forget_inferred(self) -> None:
        if any(waits.inferred for waits in self._window):
            self._window = deque(waits for waits in self._window if not waits.inferred)
            self._count = sum(len(waits.ranks) for waits in self._window)

    def expire(self, age_ns: int) -> bool:
        """Whether any went. Slow steps keep enough for a verdict, but none is kept for ever."""
        window, before = self._window, len(self._window)
        while window and window[0].at_ns < age_ns - WINDOW_NS * (
            1 if len(window) > 4 * FEWEST_COLLECTIVES else 10
        ):
            self._count -= len(window.popleft().ranks)
        return len(window) < before

    def awaited(self, calls_ns: Mapping[int, int], replayed: Replayed) -> list[Awaited]:
        """`calls_ns` has the time that the calls of each rank's latest digest span."""
        window, blame, found = self._window, dict[int, list[_Waits]](), []
        for waits in window if len(window) >= FEWEST_COLLECTIVES else ():
            blame.setdefault(waits.last_rank, []).append(waits)
        for rank, own in blame.items():
            caused = [waits.caused_ns for waits in own]
            caused_ns, own_ns = _without_outliers(caused), abs(own[-1].began_ns - own[0].began_ns)
            period_ns = max(calls_ns[rank], own_ns, window[-1].at_ns - window[0].at_ns, 1)
            # Where the others waited, since that is where a difference in coverage tells.
            ours = sum(waits.our_share * waits.caused_ns for waits in own) / max(sum(caused), 1)
            if caused_ns < (least_ns := (LEAST_SHARE + ours) * period_ns):
                continue
            # In all its groups, which clears a rank that is late only because it waited elsewhere.
            waited = [int(waits.waits_ns[waits.ranks == rank].sum()) for waits in window]
            if caused_ns <= LEAST_RATIO * _without_outliers(waited):
                continue
            if (lost_ns := self._lost_ns(own, replayed, period_ns)) >= least_ns:
                ends = np.array([waits.began_ns for waits in own])
                outside = self._usages[rank].outside_phases(ends, np.array(caused))
                share, inferred = min(lost_ns / period_ns, 1), any(w.inferred for w in own)
                found.append(Awaited(rank, share, inferred, _without_outliers(outside) < least_ns))
        return sorted(found, key=lambda late: -late.share)

    def _lost_ns(self, for_one_rank: list[_Waits], replayed: Replayed, period_ns: int) -> float:
        """One delay is waited for in each group, and in each call that runs beside compute."""
        by_group = dict[frozenset[int], list[_Waits]]()
        for waits in for_one_rank:
            by_group.setdefault(frozenset(waits.ranks.tolist()), []).append(waits)
        own = max(by_group.values(), key=lambda own: sum(waits.caused_ns for waits in own))
        longest = max(own, key=lambda waits: waits.caused_ns)
        ends, times = np.array(sorted((waits.began_ns, waits.caused_ns) for waits in own)).T
        caused = np.minimum(times, np.append(times[0], np.diff(ends))).tolist()  # with no overlap
        # Shorter waits matter only if they come often, and then the sampled steps have them.
        rare = [time_ns for time_ns in caused if 2 * time_ns > replayed.replay.step_ns]
        return min(
            _without_outliers(caused),
            _without_outliers(rare) + replayed.most_savings.get(longest.last_rank, 1) * period_ns,
            self._exposed_ns(int(longest.ranks[longest.waits_ns.argmax()])),
        )

    def _exposed_ns(self, rank: int) -> float:
        """How long it was in collectives with no compute beside them."""
        in_calls_ns = sum(
            int((waits.waits_ns[waits.ranks == rank] + waits.transfer_ns).sum())
            for waits in self._window
        )
        return in_calls_ns * self._usages[rank].exposed_share()


def _without_outliers(values: list[int]) -> int:
    return sum(values) - sum(heapq.nlargest(_OUTLIERS, values))
