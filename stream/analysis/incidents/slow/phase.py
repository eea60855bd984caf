"""One phase's visits, and which of them are regular by their beat or their length."""

import itertools
import statistics
from collections import Counter, deque
from typing import NamedTuple

_VISITS_KEPT, _SURE_VISITS = 32, 4
_ALIKE = 1.3  # times as long, or as short
_SLOW, _BEYOND_THE_LONGEST = 2, 1.25  # times a phase's median, and its second longest
_WARM_UP = 3  # the first visit can take this many times as long
_RARE_NS = 1800 * 10**9  # what comes more seldom is no nuisance if it is told twice
_SHORT_GAP = 16  # of steps. A longer beat can be off by one
_BEAT_SHARE = 0.03  # by which a phase that goes by the clock can be late


class Delay(NamedTuple):
    """A step or a span that has taken far longer than usual."""

    number: int  # in its series
    age_ns: int  # since the first of that series
    start_ns: int
    usual_ns: int
    excess_ns: int
    stacks: Counter[str]  # its time in each
    sample_ns: int  # between two stacks; 0 if they are exact
    is_wait: bool  # for what any step can wait for, so only a steady beat makes it regular
    is_code_known: bool  # if not, `stacks` has only its cause
    times_told: int = 1  # before it is taken for a phase, if it keeps no beat


class Visit(NamedTuple):
    """One time that the job was in a phase."""

    number: int
    age_ns: int
    start_ns: int
    time_ns: int


_START = Visit(0, 0, 0, 0)  # of the series


class Phase:
    def __init__(self, keys: tuple[str, ...], stacks: Counter[str], is_code_known: bool) -> None:
        self.keys, self.stacks, self.name = keys, stacks, ""
        self.is_code_known = is_code_known
        self.has_beat = False
        self.regular: deque[Visit] = deque(maxlen=_VISITS_KEPT)
        self.others: deque[Visit] = deque(maxlen=_VISITS_KEPT)

    @property
    def usual_ns(self) -> int:
        return statistics.median_low(visit.time_ns for visit in self.regular or self.others)

    @property
    def bar_ns(self) -> float:
        # Not by the very longest, which is often the first.
        *_, longest_ns, _ = sorted([0, 0, *(visit.time_ns for visit in self.regular)])
        return max(_SLOW * self.usual_ns, _BEYOND_THE_LONGEST * longest_ns)

    @property
    def is_sure(self) -> bool:
        """Two stalls can be alike by chance."""
        return self.has_beat or len(self.regular) >= max(_SURE_VISITS, 3 * len(self.others))

    def add(self, visit: Visit, delay: Delay) -> list[Visit]:
        """Returns the visits that it has shown to be regular."""
        needs_beat = delay.is_wait or not self.is_code_known
        if self.is_sure and visit.time_ns <= self.bar_ns:
            if not needs_beat or self.keeps_beat(visit, delay.usual_ns):
                self.regular.append(visit)
                return [visit]
        earlier = self._beat_before(visit, delay.usual_ns)
        self.has_beat |= bool(earlier)
        if not (earlier or needs_beat):
            alike = [own for own in (*self.regular, *self.others) if _are_alike(own, visit)]
            is_most = 2 * len(alike) > len(self.regular) + len(self.others)
            is_rare = all(visit.age_ns - own.age_ns > _RARE_NS for own in alike)
            earlier = alike if is_most and len(alike) >= max(delay.times_told, 1 + is_rare) else []
        if not earlier:
            self.others.append(visit)
            return []
        found = [*(own for own in earlier if own in self.others), visit]
        for own in found[:-1]:
            self.others.remove(own)
        self.regular += found
        return found

    def take_over(self, vague: "Phase", visit: Visit) -> None:
        """Takes the visits of unknown code that lead up to this phase's first."""
        if vague.is_due(visit):
            self.has_beat, vague.has_beat = True, False
            self.regular, vague.regular = vague.regular, self.regular
            return
        for first in vague.others:
            is_due = _are_evenly_spaced(_START, first, visit, None)
            if is_due and visit.time_ns <= _SLOW * first.time_ns:
                vague.others.remove(first)
                self.others.append(first)
                return

    def may_last(self, time_ns: int) -> bool:
        return self.usual_ns / _WARM_UP < time_ns <= self.bar_ns

    def is_next(self, visit: Visit) -> bool:
        """It comes as many steps after the last as that one did."""
        *_, before, last = _START, *sorted((*self.regular, *self.others))
        return _are_evenly_spaced(before, last, visit, None)

    def is_due(self, visit: Visit) -> bool:
        return self.has_beat and self.may_last(visit.time_ns) and self.keeps_beat(visit, None)

    def keeps_beat(self, visit: Visit, slack_ns: int | None) -> bool:
        """It may have left some visits out."""
        if len(self.regular) < 2:
            return False
        *_, before, last = visits = sorted(self.regular)
        gaps = [later.number - own.number for own, later in itertools.pairwise(visits)]
        gap = max(statistics.median_low(gaps), 1)

        def fits(steps: int) -> bool:
            return min(steps % gap, -steps % gap) <= (gap > _SHORT_GAP)

        if 2 * sum(map(fits, gaps)) <= len(gaps):  # it goes by the clock
            return _are_evenly_spaced(before, last, visit, slack_ns)
        return fits(visit.number - last.number)

    def _beat_before(self, visit: Visit, slack_ns: int) -> list[Visit]:
        """The one or two earlier visits that it follows evenly, counting also from the start."""
        visits = sorted(self.others if self.is_sure else (*self.regular, *self.others))
        # The slow visits of a known phase lie on its beat too.
        most = _ALIKE if self.is_sure else _SLOW
        peers = [own for own in visits if 1 / most < own.time_ns / visit.time_ns < _WARM_UP]
        # All its visits so far, of which one may have been slow.
        if not self.is_sure and (every := [_START, *visits])[1:]:
            if _are_evenly_spaced(every[-2], every[-1], visit, slack_ns):
                shortest_ns = min(own.time_ns for own in visits)
                if visit.time_ns <= _SLOW * shortest_ns and (len(visits) == 1 or peers):
                    longest_ns = _WARM_UP * max(visit.time_ns, shortest_ns)
                    return [own for own in visits[-2:] if own.time_ns <= longest_ns]
        for first, second in itertools.combinations([_START, *peers], 2):
            if _are_evenly_spaced(first, second, visit, None):
                return [own for own in (first, second) if own in peers]
        return []


def _are_alike(first: Visit, second: Visit) -> bool:
    return 1 / _ALIKE < first.time_ns / second.time_ns < _ALIKE


def _are_evenly_spaced(first: Visit, second: Visit, third: Visit, slack_ns: int | None) -> bool:
    """By their numbers, or with `slack_ns` also by the clock."""
    gap = second.number - first.number
    if abs(third.number - second.number - gap) <= (gap > _SHORT_GAP or first is _START):
        return True
    gap_ns = second.age_ns - first.age_ns
    late_ns = third.age_ns - second.age_ns - gap_ns
    # A timer can run from the start of the visit before, or from its end.
    errors = (abs(late_ns - paused_ns) for paused_ns in (0, second.time_ns - first.time_ns))
    return slack_ns is not None and min(errors) <= _BEAT_SHARE * gap_ns + slack_ns
