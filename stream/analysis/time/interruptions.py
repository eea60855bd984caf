"""Says of each step how much of it was a compilation, a checkpoint, an evaluation or a stall.

Spans and marks are exact. Stacks and ops only say what was there, so their lengths are from the
clock: they share what the step took beyond the usual.
"""

import itertools
import statistics
from collections import Counter, deque
from collections.abc import Iterable, Iterator

from ...model.digest import Digest, Step
from ...model.interruption import (
    BEGUN,
    CHECKPOINTS,
    COMPILATION,
    EVALUATION,
    SAVED,
    SERVING,
    STALLS,
    Interruption,
    joined,
)
from ...model.periods import shared, without
from ...model.process import Process
from ...model.rows import FOREVER, NO_TIME, Period
from ..stacks.line_accounting import LONGEST_WAIT_NS
from ..stacks.recent_stacks import EARLY_NS
from .purposes import TRAINING
from .signs import NO_GRAD, Sign

_PURPOSES = COMPILATION, CHECKPOINTS, TRAINING, EVALUATION  # an earlier one hides the later
_NEIGHBOURS, _FEWEST_NEIGHBOURS = 32, 5
_LEAST_EXCESS_NS, _LEAST_EXCESS = 20_000_000, 0.25  # of a usual step; less than either is noise
_UNSEEN_NS = 250_000_000  # of an interruption, that two samples can miss
_LONGEST_LAUNCH_NS = 60 * 10**9  # a notebook or a worker can wait for hours before it imports torch
_ORDINARY_SHARE, _REMEMBERED_NS = 0.15, 600 * 10**9  # of the time in ordinary steps
_MOST_SIGNS, _MOST_HINTS, _MOST_TOLD = 1 << 14, 1024, 64
_Places = dict[str, list[Period]]  # by purpose


def _length(periods: Iterable[Period]) -> int:
    return sum(end_ns - start_ns for start_ns, end_ns in periods)


class _OrdinaryHints:
    """Learns the hints that ordinary steps have too, as of a frozen teacher's forward pass."""

    def __init__(self) -> None:
        self._seen_ns, self._whole_ns = Counter[str](), 0
        self._since_ns = NO_TIME

    def skip(self, step: Step) -> None:
        """A sample stands until the next, so one from a long step reaches into ordinary ones."""
        self._since_ns = step.end_ns + _UNSEEN_NS // 2

    def learn(self, step: Step, signs: list[Sign]) -> None:
        if (start_ns := max(step.start_ns, self._since_ns)) >= step.end_ns:
            return
        self._whole_ns += step.end_ns - start_ns
        for sign in signs:
            inside_ns = min(sign.end_ns, step.end_ns) - max(sign.start_ns, start_ns)
            self._seen_ns[sign.hint] += max(inside_ns, 0)
        if self._whole_ns > _REMEMBERED_NS:
            heaviest = self._seen_ns.most_common(_MOST_HINTS)
            self._seen_ns = Counter({hint: time_ns // 2 for hint, time_ns in heaviest})
            self._whole_ns //= 2

    def others(self, signs: list[Sign]) -> list[Sign]:
        most_ns = _ORDINARY_SHARE * self._whole_ns
        return [sign for sign in signs if sign.hint and self._seen_ns[sign.hint] <= most_ns]


class InterruptionFinder:
    """Of one process. It holds each step until its stacks have come."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._steps: deque[Step] = deque()
        self._signs: list[Sign] = []
        self._times: deque[int] = deque(maxlen=_NEIGHBOURS)
        self._done_ns = NO_TIME  # the end of the last step
        self._ordinary, self._has_just_saved = _OrdinaryHints(), False

    def take(
        self, signs: Iterable[Sign], digest: Digest, stacks_until_ns: int, is_final: bool
    ) -> list[Interruption]:
        """Those that are known with this digest's steps, and the signs among its activities."""
        self._steps += digest.steps
        signs, found = deque(sorted([*self._signs, *signs])), list[Interruption]()
        seen_ns = FOREVER if is_final else max(stacks_until_ns, digest.end_ns - LONGEST_WAIT_NS)
        inside: list[Sign] = []
        while self._steps and self._steps[0].end_ns <= seen_ns:
            step = self._steps.popleft()
            while signs and signs[0].start_ns < step.end_ns:
                inside.append(signs.popleft())
            found += self._in_step(step, inside)
            # A span that holds the end of a step is around the training, whatever it is called.
            inside = [sign for sign in inside if sign.end_ns > step.end_ns and _may_go_on(sign)]
            self._done_ns = step.end_ns
        self._signs = [*inside, *signs]
        if len(self._signs) > _MOST_SIGNS:
            self._signs = _united(self._signs)[-_MOST_SIGNS // 2 :]
        if is_final and self._done_ns != NO_TIME:
            found += self._after_last_step((self._done_ns, digest.end_ns))
        return joined(found, _MOST_TOLD)

    def _in_step(self, step: Step, signs: list[Sign]) -> Iterator[Interruption]:
        if self._done_ns == NO_TIME and not step.number:
            lead_ns = step.start_ns - self._process.launched_ns
            is_launch = 0 < lead_ns < _LONGEST_LAUNCH_NS
            self._ordinary.skip(step)
            yield Interruption(BEGUN, step.start_ns - lead_ns * is_launch, step.end_ns, 0)
        if not step.load:
            yield Interruption(SERVING, step.end_ns, step.end_ns, 0)
        has_saved = any(sign.purpose == CHECKPOINTS and not sign.hint for sign in signs)
        if signs or step.is_slow:
            period = step.start_ns, step.end_ns
            yield from _saves(signs, period, self._usual_ns(step))
            sure = _by_purpose((sign for sign in signs if _is_sure_in(sign, period)), period)
            times = Counter({purpose: _length(own) for purpose, own in sure.items()})
            hinted = self._add_excess(step, signs, sure, times, has_saved) if step.number else {}
            places = {purpose: [*sure[purpose], *hinted.get(purpose, ())] for purpose in sure}
            yield from _placed(+times, places, step.start_ns, max(step.time_ns, _length([period])))
        elif step.number:
            self._ordinary.learn(step, [])
        self._has_just_saved = has_saved
        if step.number:
            self._times.append(step.time_ns)

    def _add_excess(
        self, step: Step, signs: list[Sign], sure: _Places, times: Counter[str], has_saved: bool
    ) -> _Places:
        """Shares out what it took beyond the usual and the sure. Returns where the hints were."""
        usual_ns = self._usual_ns(step)
        excess_ns = step.time_ns - usual_ns - times.total()
        is_long = excess_ns > max(_LEAST_EXCESS * usual_ns, _LEAST_EXCESS_NS)
        if not is_long:
            self._ordinary.learn(step, signs)
            return {}
        self._ordinary.skip(step)
        hints = self._ordinary.others([sign for sign in signs if sign.end_ns > step.start_ns])
        taken = itertools.chain.from_iterable(sure.values())
        hinted = _by_purpose(hints, (step.start_ns, step.end_ns), taken)
        seen = {purpose: _length(own) for purpose, own in hinted.items()}
        seen_ns = sum(seen.values())
        is_all = excess_ns - seen_ns <= min(max(excess_ns // 4, _UNSEEN_NS), 2 * seen_ns)
        if is_all or step.is_slow or 2 * seen_ns > excess_ns:
            scale = excess_ns / seen_ns if is_all else 1
            times.update({purpose: int(time_ns * scale) for purpose, time_ns in seen.items()})
            excess_ns = 0 if is_all else excess_ns - seen_ns
        if has_saved and not self._has_just_saved:  # it was gathered, copied and waited for too
            times[CHECKPOINTS] += excess_ns
        elif step.is_slow and 4 * excess_ns > times.total():
            times[STALLS] = excess_ns
        return hinted

    def _usual_ns(self, step: Step) -> int:
        """The first few steps are compared with those after them too."""
        missing = max(_FEWEST_NEIGHBOURS - len(self._times), 0)
        later = (own.time_ns for own in itertools.islice(self._steps, missing))
        return statistics.median_low([*self._times, *later] or [step.time_ns])

    def _after_last_step(self, period: Period) -> Iterator[Interruption]:
        """No usual length says how long this should have been, so the samples stand as they are."""
        signs = [sign for sign in self._signs if _is_sure_in(sign, period)]
        hints = self._ordinary.others(self._signs)
        signs += [sign for sign in hints if sign.start_ns >= period[0] - EARLY_NS]
        yield from _saves(self._signs, period, 0)
        places = _by_purpose(signs, period)
        times = Counter({purpose: _length(own) for purpose, own in places.items()})
        yield from _placed(+times, places, period[0], _length([period]))


def _may_go_on(sign: Sign) -> bool:
    return bool(sign.hint) or sign.purpose == COMPILATION


def _is_sure_in(sign: Sign, period: Period) -> bool:
    is_inside = period[0] <= sign.start_ns and sign.end_ns <= period[1]
    return not sign.hint and (is_inside or sign.purpose == COMPILATION)


def _saves(signs: list[Sign], period: Period, usual_ns: int) -> Iterator[Interruption]:
    """A checkpoint just before a step's end holds that step too."""
    ends = [sign.end_ns for sign in signs if sign.purpose == SAVED and sign.end_ns <= period[1]]
    if ends:
        at_ns = period[1] if period[1] - max(ends) < _LEAST_EXCESS * usual_ns else max(ends)
        yield Interruption(SAVED, at_ns, at_ns, 0)


def _united(signs: list[Sign]) -> list[Sign]:
    """With those that touch made one."""
    alike = itertools.groupby(sorted(signs, key=lambda sign: sign[2:]), lambda sign: sign[2:])
    return sorted(
        Sign(*period, *what)
        for what, own in alike
        for period in without((sign[:2] for sign in own), ())
    )


def _by_purpose(signs: Iterable[Sign], period: Period, taken: Iterable[Period] = ()) -> _Places:
    """Each moment has one purpose. A name says more than ops without gradients do."""
    signs, free = list(signs), without([period], taken)
    bare = [sign for sign in signs if sign.hint == NO_GRAD]
    signs = [sign for sign in signs if sign.hint != NO_GRAD]
    if bare and not any(sign.purpose in (EVALUATION, TRAINING) for sign in signs):
        signs.append(min(bare)._replace(end_ns=max(sign.end_ns for sign in bare)))
    places = {}
    for purpose in _PURPOSES:
        places[purpose] = shared(free, (sign[:2] for sign in signs if sign.purpose == purpose))
        free = without(free, places[purpose])
    return places


def _placed(
    times: Counter[str], places: _Places, start_ns: int, length_ns: int
) -> Iterator[Interruption]:
    """One after another, each as near as it can be to where it was seen. A stall fills the rest."""
    stalled_ns, used = times.pop(STALLS, 0), list[Period]()
    free_ns, end_ns, left_ns = start_ns, start_ns + length_ns, times.total()
    for purpose in sorted(times, key=lambda purpose: min(places[purpose], default=(start_ns,))):
        seen_ns = min(places[purpose], default=(start_ns,))[0]
        from_ns = max(free_ns, min(seen_ns, end_ns - left_ns))
        free_ns, left_ns = from_ns + times[purpose], left_ns - times[purpose]
        used.append((from_ns, free_ns))
        if purpose != TRAINING:
            yield Interruption(purpose, from_ns, free_ns, times[purpose])
    for from_ns, to_ns in sorted(
        without([(start_ns, end_ns)], used), key=lambda gap: gap[0] - gap[1]
    ):
        if time_ns := min(stalled_ns, to_ns - from_ns):
            yield Interruption(STALLS, from_ns, from_ns + time_ns, time_ns)
            stalled_ns -= time_ns
