"""Learns what returns with the same code and about the same length, as an evaluation does."""

import itertools
import statistics
from collections import Counter, deque
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from ...model.digest import Digest, merge_tables
from ...model.extent import CPU
from ...model.incident import Incident
from ...model.tally import Tally, merge, tally_indexed
from ...model.text import duration_text, short_label
from .phase_code import code_of, keys_of, name_of

_MOST_PHASES, _TURNS_KEPT = 64, 32
_ALIKE = 1.4  # times as long, or as short
_SLOW, _BEYOND_THE_LONGEST = 2, 1.25  # times a phase's median, and its longest
_WARM_UP = 3  # the first turn can take this many times as long
# Any step can have these causes, and their stacks are the same whatever was waited for.
WAITS = "data_loading", "gc", "sync", "collective", "communication", "gpu_work", "unknown"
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


class Slow(NamedTuple):
    """A turn of a known phase that has taken too long."""

    name: str
    time_ns: int
    usual_ns: int


class _Turn(NamedTuple):
    number: int
    age_ns: int
    start_ns: int
    time_ns: int


class _Phase:
    def __init__(self, keys: tuple[str, ...], stacks: Counter[str]) -> None:
        self.keys, self.stacks, self.name = keys, stacks, ""
        self.regular: deque[_Turn] = deque(maxlen=_TURNS_KEPT)
        self.others: deque[_Turn] = deque(maxlen=_TURNS_KEPT)

    @property
    def usual_ns(self) -> int:
        return statistics.median_low(turn.time_ns for turn in self.regular or self.others)

    @property
    def bar_ns(self) -> float:
        longest_ns = max((turn.time_ns for turn in self.regular), default=0)
        return max(_SLOW * self.usual_ns, _BEYOND_THE_LONGEST * longest_ns)

    def add(self, turn: _Turn, delay: Delay) -> list[_Turn]:
        """Returns the turns that it has shown to be regular."""
        if self.regular and turn.time_ns <= self.bar_ns:
            if not delay.is_wait or self._keeps_beat(turn, delay.usual_ns):
                self.regular.append(turn)
                return [turn]
        earlier = self._beat_before(turn, delay.usual_ns)
        if not (earlier or delay.is_wait or self.regular):
            alike = [own for own in self.others if 1 / _ALIKE < own.time_ns / turn.time_ns < _ALIKE]
            earlier = alike if 2 * len(alike) > len(self.others) else []
        if not earlier:
            self.others.append(turn)
            return []
        for own in earlier:
            self.others.remove(own)
        self.regular += [*earlier, turn]
        return [*earlier, turn]

    def _keeps_beat(self, turn: _Turn, slack_ns: int) -> bool:
        """It may have left some turns out."""
        before, last = self.regular[-2], self.regular[-1]
        gaps = (later.number - own.number for own, later in itertools.pairwise(self.regular))
        gap = max(min(gaps), 1)
        late = (turn.number - last.number) % gap
        return min(late, gap - late) <= 1 or _are_evenly_spaced(before, last, turn, slack_ns)

    def _beat_before(self, turn: _Turn, slack_ns: int) -> list[_Turn]:
        """The one or two earlier turns that it follows evenly, counting also from the start."""
        peers = [own for own in self.others if 1 / _ALIKE < own.time_ns / turn.time_ns < _WARM_UP]
        if not self.regular and len(self.others) == 1:
            peers = [own for own in self.others if turn.time_ns <= _SLOW * own.time_ns]
        for first, second in itertools.combinations([_Turn(0, 0, 0, 0), *peers], 2):
            is_latest = second is peers[-1] and first in (peers[-2:-1] or [first])
            if _are_evenly_spaced(first, second, turn, slack_ns if is_latest else None):
                return [own for own in (first, second) if own in peers]
        return []


def _are_evenly_spaced(first: _Turn, second: _Turn, third: _Turn, slack_ns: int | None) -> bool:
    """By their numbers, or with `slack_ns` also by the clock."""
    if abs(third.number - 2 * second.number + first.number) <= 1:
        return True
    gap_ns = second.age_ns - first.age_ns
    late_ns = third.age_ns - second.age_ns - gap_ns
    # A timer can run from the start of the turn before, or from its end.
    errors = (abs(late_ns - paused_ns) for paused_ns in (0, second.time_ns - first.time_ns))
    return slack_ns is not None and min(errors) <= _BEAT_SHARE * gap_ns + slack_ns


class RegularPhases:
    """Of one series: a process's steps, or its spans of one name."""

    def __init__(self) -> None:
        self._phases: deque[_Phase] = deque(maxlen=_MOST_PHASES)
        self._counted: list[Tally] = []

    def take_table(self) -> Tally | None:
        counted, self._counted = self._counted, []
        return merge(counted) if counted else None

    def judge(self, delay: Delay, ordinary: Collection[str] = ()) -> tuple[bool, Slow | None]:
        """Whether it is regular, and if not, the phase that was slow in it.

        `ordinary` has stacks from outside any delay, by which a phase is named.
        """
        is_regular, slow = True, None
        for phase, time_ns in self._parts(delay):
            turn = _Turn(delay.number, delay.age_ns, delay.start_ns, max(round(time_ns), 1))
            known = Slow(phase.name, turn.time_ns, phase.usual_ns) if phase.regular else None
            is_too_long = bool(phase.regular) and turn.time_ns > phase.bar_ns
            if turns := phase.add(turn, delay):
                phase.name = phase.name or name_of(phase.stacks, ordinary)
                times, starts = np.array([(own.time_ns, own.start_ns) for own in turns]).T
                index = np.zeros(len(turns), np.intp)
                self._counted.append(tally_indexed([phase.name], index, times, starts=starts))
            else:
                is_regular, slow = False, known if is_too_long else slow
            self._phases.remove(phase)
            self._phases.append(phase)
        return is_regular, slow

    def _parts(self, delay: Delay) -> Iterator[tuple[_Phase, float]]:
        """Shares its excess out. Samples say only who was there; the lengths are from the clock."""
        claims, rest = Counter[_Phase](), Counter[str]()
        for stack, time_ns in delay.stacks.items():
            if phase := self._phase_of(stack):
                claims[phase] += time_ns
            else:
                rest[stack] += time_ns
        excess_ns = delay.excess_ns
        claims = Counter({phase: ns for phase, ns in claims.items() if 8 * ns >= excess_ns})
        if 3 * claims.total() < excess_ns:
            yield self._new_phase(rest or delay.stacks, excess_ns, delay.sample_ns), excess_ns
            return
        usual_ns = sum(phase.usual_ns for phase in claims)
        surplus_ns = excess_ns - usual_ns
        is_more = surplus_ns > max(usual_ns / 2, 2 * delay.usual_ns)
        if is_more and 2 * (rest.total() - delay.usual_ns) > surplus_ns:
            yield from [(phase, phase.usual_ns) for phase in claims]
            yield self._new_phase(rest, surplus_ns, delay.sample_ns), surplus_ns
        else:
            yield from ((phase, excess_ns * ns / claims.total()) for phase, ns in claims.items())

    def _phase_of(self, stack: str) -> _Phase | None:
        code = code_of[stack]
        return next(
            (phase for phase in reversed(self._phases) if code.startswith(phase.keys)), None
        )

    def _new_phase(self, stacks: Counter[str], time_ns: float, sample_ns: int) -> _Phase:
        keys = keys_of(stacks, time_ns, sample_ns)
        own = Counter(
            {stack: ns for stack, ns in stacks.items() if code_of[stack].startswith(keys)}
        )
        if len(self._phases) == _MOST_PHASES:  # a phase that has returned outlasts single stalls
            self._phases.remove(min(self._phases, key=lambda phase: bool(phase.regular)))
        self._phases.append(phase := _Phase(keys, Counter(dict(own.most_common(8)))))
        return phase

    def patience_ns(self, stack: str, number: int) -> float:
        """For how long a step of this number may stay in this stack, as a turn of a known phase."""
        if not (phase := self._phase_of(stack)):
            return 0
        is_due = len(phase.others) == 1 and abs(number - 2 * phase.others[0].number) <= 2
        return phase.bar_ns if phase.regular or is_due else 0


def count_phases(phases: RegularPhases, digest: Digest) -> None:
    if table := phases.take_table():
        digest.tables = merge_tables([digest.tables, {("regular_phases", CPU): table}])


def with_slow_phase(incident: Incident, slow: Slow | None) -> Incident:
    if not slow:
        return incident
    times = f"{duration_text(slow.time_ns)}, not its usual {duration_text(slow.usual_ns)}"
    text = f"; {short_label(slow.name)} took {times}"
    return incident.extended(text, phase=slow.name[:1024], phase_usual_ns=slow.usual_ns)
