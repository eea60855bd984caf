"""Tells iterations from an optimizer's calls, by the rhythm of the backward passes.

ZeRO calls the optimizer several times in one iteration, and a loss scaler skips it in some.
"""

from collections import deque

from ..columns.recent import Recent
from ..model.rows import FOREVER, NO_TIME
from .boundaries import RETURNS_GRADIENTS, Boundary, Source

_FEWEST_PASSES = 3  # that make a loop
_MOST_PASSES = 4096  # an optimizer that has not been called by then is not in use
# A loss scaler halves its scale with each skip. Any more passes are a phase, or one iteration.
_MOST_SKIPPED, _MOST_SKIPPED_FIRST = 4, 20
_MOST_REPEATS = 64  # calls for one pass, or twice the most so far. Beyond, the job needs no passes
_RHYTHM_KEPT = 32
_REPLAYED = b'"Graph replay":true'


class Iterations:
    """Takes passes and calls in order. Each method returns the boundaries that are now known."""

    def __init__(self) -> None:
        self._passes: list[Boundary] = []  # since the last call
        self._repeats: list[Boundary] = []  # calls since the first after the last pass
        self._most_repeats = 0
        self._counts = Recent[Source, deque[int]](8)  # of the passes before each call
        self._usual = 0  # of those, for the last call; 0 if they have no rhythm
        self._first: tuple[Boundary, list[Boundary]] | None = None  # whose rhythm is not known yet
        self._has_passes = self._passes_end_steps = self._accumulates = False
        self._is_called_for = False  # there has been a pass since the last call
        self._called_ns, self._shortest_ns = NO_TIME, 0

    @property
    def undecided_ns(self) -> int:
        """From when on a step may yet turn out to have ended."""
        if self._first:
            return self._first[1][0].end_ns
        may_hold_a_step = len(self._passes) > self._usual and (self._usual or not self._counts)
        return self._passes[0].end_ns if may_hold_a_step else FOREVER

    def start_over(self) -> None:
        """After a time in which passes or calls may have gone unseen."""
        self._passes, self._repeats, self._has_passes = [], [], False

    def after_pass(self, backward: Boundary, has_optimizer: bool) -> list[Boundary]:
        self._is_called_for = True
        # Where some passes leave their gradients for the update, the others only serve those.
        if RETURNS_GRADIENTS not in backward.metadata:
            self._passes = self._passes if self._accumulates else []
            self._accumulates = True
        elif self._accumulates or has_optimizer:
            return []
        self._has_passes = True
        if len(self._passes) < _MOST_PASSES:
            self._passes.append(backward)
        patience = _MOST_PASSES if has_optimizer else _FEWEST_PASSES
        self._passes_end_steps |= len(self._passes) >= patience and not self._counts
        return self._take_passes() if self._passes_end_steps else []

    def after_call(self, call: Boundary) -> list[Boundary]:
        is_called_for, self._is_called_for = self._is_called_for, False
        if self._passes_end_steps:  # and one has just ended this iteration
            self._passes_end_steps, self._counts[call.source] = False, deque(maxlen=_RHYTHM_KEPT)
            self._called_ns = call.end_ns
            return []
        if self._has_passes and not is_called_for and _REPLAYED not in call.metadata:
            self._repeats.append(call)
            is_many = len(self._repeats) > max(_MOST_REPEATS, 2 * self._most_repeats)
            return self._take_repeats() if is_many else []
        self._most_repeats, self._repeats = max(self._most_repeats, len(self._repeats)), []
        passes, is_first = self._take_passes(), not self._counts
        found = self._take_first(call, len(passes))
        counts = self._counts[call.source] = self._counts.get(
            call.source, deque(maxlen=_RHYTHM_KEPT)
        )
        if is_first and len(passes) > 1:  # a loss scaler skips most often at the start
            self._first = call, passes
        else:
            rhythm = _rhythm_of(counts)
            # The same count twice in a row is a new rhythm.
            if len(passes) > rhythm * (1 + _MOST_SKIPPED) or [*counts][-1:] == [len(passes)]:
                rhythm = 0
            found += self._with_skipped(call, passes, rhythm, self._shortest_ns)
        if not is_first:
            lasted_ns = (call.end_ns - self._called_ns) // max(len(found), 1)
            self._shortest_ns = min(lasted_ns, 2 * self._shortest_ns or lasted_ns)
        counts.append(len(passes))
        self._usual, self._called_ns = _rhythm_of(counts), call.end_ns
        return found

    def finish(self) -> list[Boundary]:
        found = self._take_first()
        if not self._counts and len(self._passes) >= _FEWEST_PASSES:
            return self._take_passes()
        if len(self._counts) and len(self._repeats) > 2 * self._most_repeats + _FEWEST_PASSES:
            return found + self._take_repeats() * (self._shortest_ns > 0)
        return found

    def _take_passes(self) -> list[Boundary]:
        passes, self._passes = self._passes, []
        return passes

    def _take_repeats(self) -> list[Boundary]:
        repeats, self._repeats, self._has_passes = self._repeats, [], False
        return self._take_first() + repeats

    def _take_first(self, second: Boundary | None = None, rhythm: int = 0) -> list[Boundary]:
        if not self._first:
            return []
        (call, passes), self._first = self._first, None
        if not second or second.source != call.source or len(passes) > rhythm * _MOST_SKIPPED_FIRST:
            return [call]
        found = self._with_skipped(call, passes, rhythm, second.end_ns - call.end_ns)
        self._counts[call.source][0] //= len(found)
        return found

    def _with_skipped(
        self, call: Boundary, passes: list[Boundary], rhythm: int, usual_ns: int
    ) -> list[Boundary]:
        """The call, after the end of each iteration that has skipped it."""
        if not rhythm or len(passes) % rhythm:
            return [call]
        ends = [backward.end_ns for backward in passes[rhythm - 1 : -1 : rhythm]]
        # A pass in the optimizer's closure, or a short one on the side, is no iteration.
        later = [*ends[1:], call.end_ns]
        if any(
            end_ns > call.start_ns or 2 * (next_ns - end_ns) < usual_ns
            for end_ns, next_ns in zip(ends, later, strict=False)
        ):
            return [call]
        return [*(call._replace(start_ns=end_ns, end_ns=end_ns) for end_ns in ends), call]


def _rhythm_of(counts: deque[int]) -> int:
    """The passes in an iteration, if most have had as many and the others a multiple."""
    least = min(counts, default=0)
    is_steady = least and 3 * counts.count(least) >= 2 * len(counts)
    return least if is_steady and not any(count % least for count in counts) else 0
