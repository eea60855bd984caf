"""Chooses the typical steps whose exact activities are kept, like those of incidents. No I/O."""

import statistics

from ...stream.model.digest import Step

HOUR_NS = 3600 * 10**9
_GATHERING_NS = 15 * 10**9
_CANDIDATES = 128


class TypicalSteps:
    """One step of a process in each hour, to compare an incident with."""

    def __init__(self) -> None:
        self.is_slowed = False
        self._hour: int | None = None  # the last that has had one
        self._steps: list[Step] = []

    def add(self, steps: list[Step], final: bool) -> Step | None:
        """Returns the one that is nearest to the median of the hour's first steps."""
        if steps and not self.is_slowed and steps[-1].end_ns // HOUR_NS != self._hour:
            self._steps += [step for step in steps if step.number and not step.is_slow]
        own = self._steps
        has_waited = own and own[-1].end_ns - own[0].end_ns > _GATHERING_NS and len(own) >= 3
        if not own or not (final or has_waited or len(own) >= _CANDIDATES):
            return None
        self._steps, self._hour = [], own[-1].end_ns // HOUR_NS
        median_ns = statistics.median(step.time_ns for step in own)
        # Under a budget, a step whose ops were observed says far more.
        return min(own, key=lambda step: (not step.is_full, abs(step.time_ns - median_ns)))
