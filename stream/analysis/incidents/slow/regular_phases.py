"""Learns what returns with the same code and about the same length, as an evaluation does."""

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
from .phase import Delay, Phase, Visit
from .phase_code import code_of, differ, is_apart, keys_of, name_of

_MOST_PHASES = 64
SERVER_TIMES_TOLD = 2  # since each stall of a server is felt, and few are phases
# Any step can have these causes, and their stacks are the same whatever was waited for.
WAITS = "data_loading", "sync", "collective", "communication", "gpu_work", "unknown"
_LONGEST_GAP_NS = 2 * 10**9  # in which a starved sampler seems to see the stack that it saw last


class Slow(NamedTuple):
    """A visit of a known phase that has taken too long."""

    name: str
    time_ns: int
    usual_ns: int


def _have_met_in_a_gap(expected: list[Phase], claims: Counter[Phase], delay: Delay) -> bool:
    """The clock says that all are there as usual, and a gap explains why the samples do not."""
    lengths = [phase.usual_ns for phase in expected]
    if len(lengths) < 2 or 2 * abs(delay.excess_ns - sum(lengths)) > min(lengths):
        return False
    if not delay.is_code_known:
        return True
    are_seen = all(own.usual_ns / 2 < claims[own] <= own.bar_ns for own in expected)
    error_ns = max(abs(claims[own] - own.usual_ns) for own in expected)
    return bool(delay.sample_ns) and not are_seen and error_ns < _LONGEST_GAP_NS


def _has_more_than(
    phases: Collection[Phase], rest: Counter[str], delay: Delay, ordinary: Collection[str]
) -> bool:
    """Whether the stacks that these phases do not claim show another delay beside them."""
    usual_ns = sum(phase.usual_ns for phase in phases)
    surplus_ns, others_ns = delay.excess_ns - usual_ns, rest.total() - delay.usual_ns
    if surplus_ns <= max(usual_ns / 4, 2 * delay.usual_ns) or 2 * others_ns <= surplus_ns:
        return False
    is_too_long = delay.excess_ns > sum(phase.bar_ns for phase in phases)
    if is_too_long and ordinary and not is_apart(rest, ordinary):
        return True
    # Samples that its first visit happened to lack are still the same phase.
    return all(differ(rest, phase.stacks, ordinary) for phase in phases)


class RegularPhases:
    """Of one series: a process's steps, or its spans of one name."""

    def __init__(self) -> None:
        self._phases: deque[Phase] = deque(maxlen=_MOST_PHASES)
        self._found: list[tuple[str, Visit]] = []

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
            visit = Visit(delay.number, delay.age_ns, delay.start_ns, max(round(time_ns), 1))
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

    def _parts(self, delay: Delay, ordinary: Collection[str]) -> Iterator[tuple[Phase, float]]:
        """Shares its excess out. Samples say only who was there; the lengths are from the clock."""
        claims, rest = Counter[Phase](), Counter[str]()
        for stack, time_ns in delay.stacks.items():
            if phase := self._phase_of(stack):
                claims[phase] += time_ns
            else:
                rest[stack] += time_ns
        excess_ns = delay.excess_ns
        visit = Visit(delay.number, delay.age_ns, delay.start_ns, excess_ns)
        expected = [own for own in self._phases if own.is_code_known and own.is_next(visit)]
        if _have_met_in_a_gap(expected, claims, delay):
            usual_ns = sum(phase.usual_ns for phase in expected)
            yield from [(phase, excess_ns * phase.usual_ns / usual_ns) for phase in expected]
            return
        if not delay.is_code_known and (due := self._due_phase(delay, ordinary)):
            yield due, excess_ns
            return
        claims = Counter(
            {phase: ns for phase, ns in claims.items() if 8 * ns >= excess_ns or phase in expected}
        )
        most_ns = max(claims.values(), default=0)
        claims = Counter(
            {phase: ns for phase, ns in claims.items() if ns == most_ns or 2 * ns > phase.usual_ns}
        )
        usual_ns = sum(phase.usual_ns for phase in claims)
        surplus_ns = excess_ns - usual_ns
        if 3 * claims.total() < excess_ns and (due := self._due_phase(delay, ordinary)):
            yield due, excess_ns
        elif claims and _has_more_than(claims, rest, delay, ordinary):
            yield from [(phase, phase.usual_ns) for phase in claims]
            yield self._new_phase(rest, surplus_ns, delay, ordinary), surplus_ns
        elif 3 * claims.total() < excess_ns:
            yield self._new_phase(rest or delay.stacks, excess_ns, delay, ordinary), excess_ns
        else:
            yield from ((phase, excess_ns * ns / claims.total()) for phase, ns in claims.items())

    def _phase_of(self, stack: str) -> Phase | None:
        """The one that knows most of it, and of those the latest."""
        code, found, longest = code_of[stack], None, 0
        for phase in self._phases:
            for key in phase.keys if code.startswith(phase.keys) else ():
                if len(key) >= longest and code.startswith(key):
                    found, longest = phase, len(key)
        return found

    def _due_phase(self, delay: Delay, ordinary: Collection[str]) -> Phase | None:
        """For a delay whose few samples match no phase: one whose beat and length it has."""
        visit = Visit(delay.number, delay.age_ns, delay.start_ns, delay.excess_ns)
        for phase in reversed(self._phases):
            if not phase.is_code_known or not phase.may_last(visit.time_ns):
                continue
            if phase.is_due(visit):
                return phase
            may_be_same = not delay.is_code_known or not differ(
                delay.stacks, phase.stacks, ordinary
            )
            if may_be_same and phase.is_next(visit):
                return phase
        return None

    def _new_phase(
        self, stacks: Counter[str], time_ns: float, delay: Delay, ordinary: Collection[str]
    ) -> Phase:
        keys = keys_of(stacks, time_ns, delay.sample_ns, ordinary)
        own = Counter(
            {stack: ns for stack, ns in stacks.items() if code_of[stack].startswith(keys)}
        )
        if len(self._phases) == _MOST_PHASES:  # a phase that has returned outlasts single stalls
            self._phases.remove(min(self._phases, key=lambda phase: bool(phase.regular)))
        phase = Phase(keys, Counter(dict(own.most_common(8))), delay.is_code_known)
        # Its first visits may have had too few samples to be known by.
        visit = Visit(delay.number, delay.age_ns, delay.start_ns, round(time_ns))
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
