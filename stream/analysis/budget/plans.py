"""Holds a process's cost to its budget, by planning how much of its ops to observe."""

from collections import deque

from ...model.digest import Step
from ...model.sampling import Plan
from ..incidents.slow.step_times import FEWEST_NEIGHBOURS, NEIGHBOURS, usual_and_bar
from .cost import WINDOW_NS, Cost

FIRST_STEPS = 5
FIRST_COST_NS = 200_000_000  # for start-up, and as much again for the first steps
LEAST_PROBABILITY = 0.002  # one slice in 10 s
LONGEST_WAIT_NS = 4 * 10**9  # between observed steps, on average. Beyond it, slices are observed
# What was spent beyond the budget is paid back. Slow steps are observed while it is under this.
SLOW_DEBT_NS, MOST_DEBT_NS = 600_000_000, 2 * 10**9
_USED_SHARE = 0.9  # of the budget, since the cost is an estimate
_LEAST_OPS_SHARE = 0.1  # of the budget, even if annotations take it all
_OVERDUE_FACTOR, _LEAST_EXCESS_NS = 1.5, 20_000_000
_RECOVERY = 1.2  # of the coverage, in each digest after the agent has caught up


class Budget:
    def __init__(self, share: float) -> None:
        """`share` is 0.01 for a job that may be 1% slower."""
        self.plan = Plan()
        self._share = share * _USED_SHARE
        self._step_ns: deque[int] = deque(maxlen=NEIGHBOURS)
        self._spent_ns = self._debt_ns = 0.0
        self._is_starting, self._was_behind, self._ceiling = True, False, 1.0
        self._own_ns = self._fixed_ns = self._all_ops_ns = 0.0  # lately

    def update(self, cost: Cost, steps: list[Step], step_end: str, is_behind: bool) -> None:
        """`is_behind` says that the agent is not keeping up."""
        self._step_ns += (step.end_ns - step.start_ns for step in steps if step.number)
        probability = self._affordable(cost)
        self._spent_ns += cost.ops_ns
        allowed_ns = 2 * FIRST_COST_NS if step_end else FIRST_COST_NS
        if len(self._step_ns) >= FIRST_STEPS or self._spent_ns > allowed_ns:
            self._is_starting = False
        # Once is no sign: an agent that has just started has a backlog.
        if is_behind and self._was_behind:
            self._ceiling = max(min(self._ceiling, self.plan.probability) / 2, LEAST_PROBABILITY)
        elif not is_behind:
            self._ceiling = min(self._ceiling * _RECOVERY, 1)
        self._was_behind = is_behind
        probability = min(1 if self._is_starting else probability, self._ceiling)
        self.plan = self._plan(max(probability, LEAST_PROBABILITY), step_end)

    def _affordable(self, cost: Cost) -> float:
        own_ns = max(cost.period_ns - cost.ops_ns - cost.fixed_ns, cost.period_ns / 4)
        kept = 0.5 ** (cost.period_ns / WINDOW_NS)
        self._own_ns = kept * self._own_ns + own_ns
        self._fixed_ns = kept * self._fixed_ns + cost.fixed_ns
        self._all_ops_ns = kept * self._all_ops_ns + cost.all_ops_ns
        for_ops = max(self._share - self._fixed_ns / self._own_ns, self._share * _LEAST_OPS_SHARE)
        self._debt_ns = min(max(self._debt_ns + cost.ops_ns - for_ops * own_ns, 0), MOST_DEBT_NS)
        for_ops = max(for_ops - self._debt_ns / WINDOW_NS, for_ops / 2)
        # With enough observed to tell, a job that has become far denser is followed at once.
        if cost.coverage > 0.25 and cost.all_ops_ns / own_ns > 2 * self._all_ops_ns / self._own_ns:
            self._all_ops_ns = self._own_ns * cost.all_ops_ns / own_ns
        needed = cost.exposure * self._all_ops_ns / self._own_ns
        return min(for_ops / needed, 1) if needed else 1

    def _plan(self, probability: float, step_end: str) -> Plan:
        probability = float(f"{probability:.2g}")  # few values, so that stretches share their text
        if len(self._step_ns) < FEWEST_NEIGHBOURS or not step_end:
            return Plan(probability)
        usual_ns, overdue_ns = usual_and_bar(self._step_ns, _OVERDUE_FACTOR, _LEAST_EXCESS_NS)
        by_step = usual_ns / probability <= LONGEST_WAIT_NS
        observes_slow = self._debt_ns < SLOW_DEBT_NS and self._ceiling == 1
        return Plan(probability, by_step, step_end, overdue_ns, observes_slow)
