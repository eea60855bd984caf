"""How much of each step had its ops observed. Only steps of like coverage can be compared."""

from collections import deque

from ...model.rows import FOREVER, NO_TIME, Rows

# The most times as long that observing all its ops is taken to make a step.
MOST_COST = 2.0
_MAX_STRETCHES = 1 << 16
# The collector switches just after a step has ended. A slice is twice as long as this.
_SWITCH_NS, _SWITCH_SHARE = 10_000_000, 1 / 8


class StepCoverage:
    def __init__(self) -> None:
        self._stretches: deque[tuple[int, int, float]] = deque(maxlen=_MAX_STRETCHES)
        self._settings: deque[tuple[int, float | None]] = deque([(NO_TIME, 1.0)], maxlen=64)

    def add(self, stretches: Rows) -> None:
        known = self._stretches
        # Any that lie ahead are from before the clock was set back.
        while len(stretches) and known and known[-1][0] > stretches["start_ns"][0]:
            known.pop()
        known += stretches.tuples("start_ns", "end_ns", "probability")

    def note_settings(self, at_ns: int, has_ops: bool, costs_more: bool) -> None:
        """`costs_more` while a capture records more of each op than the job's settings do."""
        most = 0.0 if not has_ops else None if costs_more else 1.0
        if most != self._settings[-1][1]:
            self._settings.append((at_ns, most))

    def of(self, start_ns: int, end_ns: int) -> float | None:
        """As `Step.op_coverage`. Steps are asked for in order."""
        ends = [*(at_ns for at_ns, _ in self._settings), FOREVER][1:]
        for (from_ns, most), until_ns in zip(self._settings, ends, strict=True):
            if most != 1 and from_ns < end_ns and start_ns < until_ns:
                return most
        known, by_chance_ns, missed_ns = self._stretches, 0, 0
        while known and known[0][1] <= start_ns:
            known.popleft()
        for from_ns, to_ns, chance in known:
            if from_ns >= end_ns:
                break
            overlap_ns = min(to_ns, end_ns) - max(from_ns, start_ns)
            missed_ns += overlap_ns * (chance == 0)
            by_chance_ns += overlap_ns * (0 < chance < 1)
        if missed_ns <= min(_SWITCH_NS, _SWITCH_SHARE * (end_ns - start_ns)):
            return 1.0
        # The rest of a slow step is observed for certain. To count that would set slow steps apart.
        return min(round(by_chance_ns / (by_chance_ns + missed_ns), 2), 0.99)
