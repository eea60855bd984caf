"""Learns what returns with the same code and about the same length, as an evaluation does."""

import itertools
import statistics
from collections import Counter, deque
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from ....columns.memo import factorize
from ....model.digest import Digest, merge_tables
from ....model.extent import CPU
from ....model.incident import Incident
from ....model.tally import tally_indexed
from ....model.text import duration_text, short_label
from .phase_code import code_of, differ, keys_of, name_of

_MOST_PHASES, _VISITS_KEPT = 64, 32
_SURE_VISITS = 4
SERVER_TIMES_TOLD = 2  # since each stall of a server is felt, and few are phases
_ALIKE = 1.3  # times as long, or as short
_SLOW, _BEYOND_THE_LONGEST = 2, 1.25  # times a phase's median, and its second longest
_WARM_UP = 3  # the first visit can take this many times as long
# Any step can have these causes, and their stacks are the same whatever was waited for.
WAITS = "data_loading", "sync", "collective", "communication", "gpu_work", "unknown"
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


class Slow(NamedTuple):
    """A visit of a known phase that has taken too long."""

    name: str
    time_ns: int
    usual_ns: int


class _Visit(NamedTuple):
    """One time that the job was in a phase."""

    number: int
    age_ns: int
    start_ns: int
    time_ns: int


_START = _Visit(0, 0, 0, 0)  # of the series


class _Phase:
    def __init__(self, keys: tuple[str, ...], stacks: Counter[str], is_code_known: bool) -> None:
        self.keys, self.stacks, self.name = keys, stacks, ""
        self.is_code_known = is_code_known
        self.has_beat = False
        self.regular: deque[_Visit] = deque(maxlen=_VISITS_KEPT)
        self.others: deque[_Visit] = deque(maxlen=_VISITS_KEPT)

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

    def add(self, visit: _Visit, delay: Delay) -> list[_Visit]:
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

    def take_over(self, vague: "_Phase", visit: _Visit) -> None:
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

    def is_due(self, visit: _Visit) -> bool:
        return self.has_beat and self.may_last(visit.time_ns) and self.keeps_beat(visit, None)

    def keeps_beat(self, visit: _Visit, slack_ns: int | None) -> bool:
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

    def _beat_before(self, visit: _Visit, slack_ns: int) -> list[_Visit]:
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


def _are_alike(first: _Visit, second: _Visit) -> bool:
    return 1 / _ALIKE < first.time_ns / second.time_ns < _ALIKE


def _are_evenly_spaced(first: _Visit, second: _Visit, third: _Visit, slack_ns: int | None) -> bool:
    """By their numbers, or with `slack_ns` also by the clock."""
    gap = second.number - first.number
    if abs(third.number - second.number - gap) <= (gap > _SHORT_GAP or first is _START):
        return True
    gap_ns = second.age_ns - first.age_ns
    late_ns = third.age_ns - second.age_ns - gap_ns
    # A timer can run from the start of the visit before, or from its end.
    errors = (abs(late_ns - paused_ns) for paused_ns in (0, second.time_ns - first.time_ns))
    return slack_ns is not None and min(errors) <= _BEAT_SHARE * gap_ns + slack_ns


class RegularPhases:
    """Of one series: a process's steps, or its spans of one name."""

    def __init__(self) -> None:
        self._phases: deque[_Phase] = deque(maxlen=_MOST_PHASES)
        self._found: list[tuple[str, _Visit]] = []

    def count(self, digest: Digest) -> None:
        """Adds the visits that have been found regular since the last call."""
        found, self._found = self._found, []
        if found:
            names = np.array([name for name, _ in found], object)
            times, starts = np.array([(visit.time_ns, visit.start_ns) for _, visit in found]).T
            table = tally_indexed(*factorize(names), times, starts=starts)
            digest.tables = merge_tables([digest.tables, {("regular_phases", CPU): table}])
            digest.regular += [
                (visit.start_ns, visit.start_ns + visit.time_ns) for _, visit in found
            ]

    def judge(self, delay: Delay, ordinary: Collection[str] = ()) -> tuple[bool, Slow | None]:
        """Whether it is regular, and if not, the phase that was slow in it.

        `ordinary` has stacks from outside any delay, by which a phase is named.
        """
        is_regular, slow = True, None
        for phase, time_ns in self._parts(delay, ordinary):
            visit = _Visit(delay.number, delay.age_ns, delay.start_ns, max(round(time_ns), 1))
            known = Slow(phase.name, visit.time_ns, phase.usual_ns) if phase.is_sure else None
            is_too_long = phase.is_sure and visit.time_ns > phase.bar_ns
            if visits := phase.add(visit, delay):
                phase.name = phase.name or name_of(phase.stacks, ordinary)
                self._found += [(phase.name, own) for own in visits]
            else:
                is_regular, slow = False, known if is_too_long else slow
            self._phases.remove(phase)
            self._phases.append(phase)
        return is_regular, slow

    def _parts(self, delay: Delay, ordinary: Collection[str]) -> Iterator[tuple[_Phase, float]]:
        """Shares its excess out. Samples say only who was there; the lengths are from the clock."""
        if not delay.is_code_known and (due := self._due_phase(delay, ordinary)):
            yield due, delay.excess_ns
            return
        claims, rest = Counter[_Phase](), Counter[str]()
        for stack, time_ns in delay.stacks.items():
            if phase := self._phase_of(stack):
                claims[phase] += time_ns
            else:
                rest[stack] += time_ns
        excess_ns = delay.excess_ns
        claims = Counter({phase: ns for phase, ns in claims.items() if 8 * ns >= excess_ns})
        most_ns = max(claims.values(), default=0)
        claims = Counter(
            {phase: ns for phase, ns in claims.items() if ns == most_ns or 2 * ns > phase.usual_ns}
        )
        usual_ns = sum(phase.usual_ns for phase in claims)
        surplus_ns, others_ns = excess_ns - usual_ns, rest.total() - delay.usual_ns
        is_more = surplus_ns > max(usual_ns / 4, 2 * delay.usual_ns) and 2 * others_ns > surplus_ns
        # Samples that its first visit happened to lack are still the same phase.
        is_more = is_more and all(differ(rest, phase.stacks, ordinary) for phase in claims)
        if 3 * claims.total() < excess_ns and (due := self._due_phase(delay, ordinary)):
            yield due, excess_ns
        elif is_more and claims:
            yield from [(phase, phase.usual_ns) for phase in claims]
            yield self._new_phase(rest, surplus_ns, delay, ordinary), surplus_ns
        elif 3 * claims.total() < excess_ns:
            yield self._new_phase(rest or delay.stacks, excess_ns, delay, ordinary), excess_ns
        else:
            yield from ((phase, excess_ns * ns / claims.total()) for phase, ns in claims.items())

    def _phase_of(self, stack: str) -> _Phase | None:
        """The one that knows most of it, and of those the latest."""
        code, found, longest = code_of[stack], None, 0
        for phase in self._phases:
            for key in phase.keys if code.startswith(phase.keys) else ():
                if len(key) >= longest and code.startswith(key):
                    found, longest = phase, len(key)
        return found

    def _due_phase(self, delay: Delay, ordinary: Collection[str]) -> _Phase | None:
        """For a delay whose few samples match no phase: one whose beat and length it has."""
        visit = _Visit(delay.number, delay.age_ns, delay.start_ns, delay.excess_ns)
        for phase in reversed(self._phases):
            if not phase.is_code_known or not phase.may_last(visit.time_ns):
                continue
            if phase.is_due(visit):
                return phase
            *_, before, last = _START, *sorted((*phase.regular, *phase.others))
            may_be_same = not delay.is_code_known or not differ(
                delay.stacks, phase.stacks, ordinary
            )
            if may_be_same and _are_evenly_spaced(before, last, visit, None):
                return phase
        return None

    def _new_phase(
        self, stacks: Counter[str], time_ns: float, delay: Delay, ordinary: Collection[str]
    ) -> _Phase:
        keys = keys_of(stacks, time_ns, delay.sample_ns, ordinary)
        own = Counter(
            {stack: ns for stack, ns in stacks.items() if code_of[stack].startswith(keys)}
        )
        if len(self._phases) == _MOST_PHASES:  # a phase that has returned outlasts single stalls
            self._phases.remove(min(self._phases, key=lambda phase: bool(phase.regular)))
        phase = _Phase(keys, Counter(dict(own.most_common(8))), delay.is_code_known)
        # Its first visits may have had too few samples to be known by.
        visit = _Visit(delay.number, delay.age_ns, delay.start_ns, round(time_ns))
        for vague in [own for own in self._phases if phase.is_code_known and not own.is_code_known]:
            if not (phase.others or phase.regular):
                phase.take_over(vague, visit)
            if not (vague.others or vague.regular):
                self._phases.remove(vague)
        self._phases.append(phase)
        return phase

    def patience_ns(self, stack: str, number: int) -> float:
        """For how long a step of this number may stay in this stack, as in a known phase."""
        if not (phase := self._phase_of(stack)):
            return 0
        is_due = len(phase.others) == 1 and abs(number - 2 * phase.others[0].number) <= 2
        return phase.bar_ns if phase.is_sure or is_due else 0


def with_slow_phase(incident: Incident, slow: Slow | None) -> Incident:
    if not slow:
        return incident
    times = f"{duration_text(slow.time_ns)}, not its usual {duration_text(slow.usual_ns)}"
    text = f"; {short_label(slow.name)} took {times}"
    return incident.extended(text, phase=slow.name[:1024], phase_usual_ns=slow.usual_ns)
