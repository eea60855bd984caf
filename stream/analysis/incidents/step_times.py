"""Tells a step that is far slower than the ones before it."""

import statistics
from collections import deque
from collections.abc import Collection, Iterable

from ...model.digest import Step
from ..budget.step_coverage import MOST_COST

NEIGHBOURS = 32
FEWEST_NEIGHBOURS = 5
# On a busy host, a short step can take many times its usual for no reason worth a look.
LEAST_EXCESS_NS = 200_000_000


def usual_and_bar(
    durations: Iterable[int], factor: float, least_excess_ns: int = LEAST_EXCESS_NS
) -> tuple[int, int]:
    """The median, and the time over which one stands out.

    The bar is higher for those that vary a lot, as steps do with batches of any length.
    """
    ordered = sorted(durations)
    usual_ns = statistics.median_low(ordered)
    spread_ns = 2 * ordered[(len(ordered) - 1) * 9 // 10] - usual_ns
    return usual_ns, max(round(factor * usual_ns), usual_ns + least_excess_ns, spread_ns)


class StepTimes:
    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._recent: deque[Step] = deque(maxlen=NEIGHBOURS)
        self._full: deque[Step] = deque(maxlen=NEIGHBOURS)  # the last whose ops were all observed

    def usual_if_slow(self, step: Step) -> int | None:
        """Takes the next step. If it is slow, returns the median of its neighbours."""
        usual_ns = self._judge(step) if self._factor and step.time_ns > LEAST_EXCESS_NS else None
        if step.op_coverage is not None:
            self._recent.append(step)
        if step.is_full:
            self._full.append(step)
        return usual_ns

    def _judge(self, step: Step) -> int | None:
        """Observing its ops makes no step slow, and observing its neighbours' hides none."""
        recent, time_ns = self._recent, step.time_ns
        if step.op_coverage is None:
            return self._usual_if_over(recent, time_ns / MOST_COST)
        if not step.is_full:
            sampled = [other for other in recent if not other.is_full]
            is_enough = len(sampled) >= FEWEST_NEIGHBOURS
            return self._usual_if_over(sampled if is_enough else recent, time_ns)
        if self._usual_if_over(self._full, time_ns) is None:  # those may be few, or hours old
            return self._usual_if_over(recent, time_ns / MOST_COST)
        return self._usual_if_over(recent, time_ns)

    def _usual_if_over(self, neighbours: Collection[Step], time_ns: float) -> int | None:
        if len(neighbours) < FEWEST_NEIGHBOURS:
            return None
        usual_ns, bar_ns = usual_and_bar((step.time_ns for step in neighbours), self._factor)
        return usual_ns if time_ns > bar_ns else None

    def start_over(self) -> None:
        self._recent.clear()
        self._full.clear()
