"""Tells a step that is far slower than those before it, or a server's than others of its size."""

import statistics
from collections import deque
from collections.abc import Collection, Iterable
from functools import partial

from ....link.boundaries import WITHOUT_OPTIMIZER
from ....link.steps import CALL, RESUMED
from ....model.digest import Step
from ....model.rows import Rows
from ...budget.step_coverage import MOST_COST
from .noise import SHORT_NS, Noise
from .norms import Norms, Sample, stated_in
from .workload import ANY_THREAD, Workload

NEIGHBOURS = 32
FEWEST_NEIGHBOURS = 5
_RARE = 3  # steps for each
USUAL_FACTOR = 3.0  # for hangs and slowdowns, if slow steps and spans are not wanted


def usual_and_bar(durations: Iterable[int], factor: float, least_excess_ns: int) -> tuple[int, int]:
    """The median, and the time over which one stands out.

    The bar is higher for those that vary a lot, as steps do with batches of any length.
    """
    ordered = sorted(durations)
    usual_ns = statistics.median_low(ordered)
    spread_ns = 2 * ordered[(len(ordered) - 1) * 9 // 10] - usual_ns
    return usual_ns, max(round(factor * usual_ns), usual_ns + least_excess_ns, spread_ns)


class StepTimes:
    def __init__(self, factor: float, workload: Workload) -> None:
        self.are_calls = False  # as a server's are, whose sizes differ
        # Steps that only backward passes end may be a server's, as for saliency maps.
        self.may_serve = self.has_lulls = False
        self._factor, self._workload, self._count = factor, workload, 0
        self._noise, self._calls = Noise(factor, SHORT_NS), Norms[int](factor or USUAL_FACTOR)
        self._recent: deque[Step] = deque(maxlen=NEIGHBOURS)
        self._full: deque[Step] = deque(maxlen=NEIGHBOURS)  # the last whose ops were all observed

    def is_rare(self, count: int) -> bool:
        """Whether something that has come so often is missing from most steps."""
        return _RARE * count <= self._count + _RARE

    def judge(self, step: Step, notes: bytes) -> tuple[Step, int | None]:
        """Takes the next step and its metadata. If it is long, it comes with the usual time.

        A long step is not slow if many are as long, and may still hold a phase or a stall.
        """
        self._count += 1
        self.may_serve = WITHOUT_OPTIMIZER in notes
        if self.may_serve and self.has_lulls:  # its pace is that of its traffic
            step = step._replace(load=0)
        if RESUMED in notes:  # its cell may first have set things up
            return step, None
        self.are_calls = CALL in notes
        if self.are_calls:
            return self._judge_call(step, notes)
        self._noise.count(1, step.end_ns)
        usual_ns = None
        if self._factor and step.time_ns > SHORT_NS:
            if usual_ns := self._judge(step, minds_spread=False):
                step = step._replace(is_slow=bool(self._judge(step, minds_spread=True)))
        if step.op_coverage is not None:
            self._recent.append(step)
        if step.is_full:
            self._full.append(step)
        return step, usual_ns

    def _judge_call(self, step: Step, notes: bytes) -> tuple[Step, int | None]:
        period = Rows.of(start_ns=step.start_ns, end_ns=step.end_ns, tid=ANY_THREAD)
        amounts = {} if stated_in[notes].sizes else self._workload.in_periods(period, 1)[0]
        self._calls.noise.count(1, step.end_ns)
        verdicts = self._calls.add(Sample(step.end_ns, step.time_ns, notes, amounts), is_lazy=False)
        if not verdicts or verdicts[-1].subject != step.end_ns:
            return step._replace(load=0), None
        _, usual_ns, is_slow, load = verdicts[-1]
        # A capture can make its ops cost more.
        is_slow &= (
            step.op_coverage is not None or step.time_ns > MOST_COST * self._factor * usual_ns
        )
        is_slow &= bool(self._factor)
        return step._replace(load=load, is_slow=is_slow), usual_ns if is_slow else None

    def _judge(self, step: Step, minds_spread: bool) -> int | None:
        """Observing its ops makes no step slow, and observing its neighbours' hides none."""
        recent, time_ns = self._recent, step.time_ns
        usual_if_over = partial(self._usual_if_over, minds_spread=minds_spread)
        if step.op_coverage is None:
            return usual_if_over(recent, time_ns / MOST_COST)
        if not step.is_full:
            sampled = [other for other in recent if not other.is_full]
            is_enough = len(sampled) >= FEWEST_NEIGHBOURS
            return usual_if_over(sampled if is_enough else recent, time_ns)
        if usual_if_over(self._full, time_ns) is None:  # those may be few, or hours old
            return usual_if_over(recent, time_ns / MOST_COST)
        return usual_if_over(recent, time_ns)

    def _usual_if_over(
        self, neighbours: Collection[Step], time_ns: float, minds_spread: bool
    ) -> int | None:
        if len(neighbours) < FEWEST_NEIGHBOURS:
            return None
        times = (step.time_ns for step in neighbours)
        usual_ns, bar_ns = usual_and_bar(times, self._factor, round(self._noise.excess_ns))
        if not minds_spread:
            bar_ns = round(max(self._factor * usual_ns, usual_ns + self._noise.excess_ns))
        if time_ns - usual_ns <= self._noise.excess_ns:
            self._noise.learn(time_ns, usual_ns, is_slow=False)
        return usual_ns if time_ns > bar_ns else None

    def start_over(self) -> None:
        self._recent.clear()
        self._full.clear()
