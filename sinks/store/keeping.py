"""Chooses the stretches whose exact activities are kept when the others go. No I/O."""

import statistics
from collections import deque

from ...stream.model.digest import Step
from ...stream.model.incident import Incident
from ...stream.model.rows import Rows
from ...stream.model.sampling import is_sampled, stretches_in

HOUR_NS = 3600 * 10**9
MARGIN_NS = 10**9
LONGEST_NS = 15 * 10**9  # of a slowdown, which can last for hours
_CANDIDATES = 128


def stretch_of(incident: Incident) -> tuple[int, int] | None:
    start_ns, end_ns = incident.start_ns, incident.end_ns
    return {
        "slow_step": (start_ns, end_ns),
        "slow_span": (max(start_ns, end_ns - LONGEST_NS), end_ns),
        "out_of_memory": (start_ns - 2 * MARGIN_NS, end_ns + MARGIN_NS),
        "slowdown": (start_ns - MARGIN_NS, start_ns + LONGEST_NS),
        "hang": (start_ns - 2 * MARGIN_NS, end_ns),
        "hang_ended": (start_ns, end_ns + MARGIN_NS),
        "straggler": (start_ns - 2 * MARGIN_NS, end_ns),
    }.get(incident.type)


class TypicalSteps:
    """One step of a process in each hour, to compare an incident with."""

    def __init__(self) -> None:
        self.is_slowed = False
        self._hour: int | None = None  # the last that has had one
        self._steps: list[Step] = []
        self._observed: deque[tuple[int, int]] = deque(maxlen=256)

    def see(self, rows: Rows) -> None:
        if is_sampled(rows) and len(found := stretches_in(rows)):
            found = found.where(found["probability"] > 0)
            self._observed += zip(found["start_ns"].tolist(), found["end_ns"].tolist(), strict=True)

    def add(self, steps: list[Step], final: bool) -> Step | None:
        """Returns the one that is nearest to the median of the hour's first steps."""
        if steps and not self.is_slowed and steps[-1].end_ns // HOUR_NS != self._hour:
            self._steps += [one for one in steps if one.number and not one.is_slow]
        own = self._steps
        has_waited = own and own[-1].end_ns - own[0].end_ns > LONGEST_NS and len(own) >= 3
        if not own or not (final or has_waited or len(own) >= _CANDIDATES):
            return None
        self._steps, self._hour = [], own[-1].end_ns // HOUR_NS
        median_ns = statistics.median(one.time_ns for one in own)
        return min(
            own,
            key=lambda one: (not self._has_ops(one), abs(one.time_ns - median_ns)),
        )

    def _has_ops(self, step: Step) -> bool:
        """Under a budget, a step whose ops were observed says far more."""
        middle_ns = (step.start_ns + step.end_ns) // 2
        return any(start_ns <= middle_ns < end_ns for start_ns, end_ns in self._observed)
