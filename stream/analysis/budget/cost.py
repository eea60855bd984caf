"""What being profiled costs a process. CUPTI's own cost is not known, and not in it."""

import statistics
from collections import deque
from typing import NamedTuple

import numpy as np

from ...model.digest import Digest
from ...model.extent import CPU
from ...model.kinds import Kind
from ...model.rows import Rows
from ...model.sampling import is_sampled, stretches_in
from ...model.tally import COUNT, column_of, tally_of
from ..tables.sums import gather
from ..time.idle import UNOBSERVED

OVERHEAD, COVERAGE = "profiler/overhead", "profiler/coverage"  # readings, over the window
WINDOW_NS = 10 * 10**9
# The collector times the beginning of an op. Its end, PyTorch's callbacks and the caches that both
# disturb make the whole this many times as long, as `make bench ARGS=budget` checks.
_OP_FACTOR = 6.2
_USUAL_BEGIN_NS = 40.0
_WORK = frozenset({Kind.CPU_OP, Kind.KERNEL})
_MARKS = frozenset({Kind.USER_ANNOTATION, Kind.INSTANT, Kind.COUNTER})
_LEAST_SPANS_NS = 2_000_000  # in one digest, for a process with no other work to get a bill
_MOST_SHARE = 0.75  # ops on several threads at once could add up to more than the time
_FEWEST_PAIRS, _MOST_PAIRS, _PAIR_LIFE_NS = 8, 256, 120 * 10**9
_CHANGED_EXPOSURE = 0.25
_MODEL_ERROR = 0.5  # as a share of the time that we add on the host


class Cost(NamedTuple):
    """The time by which a process was made slower, in one digest's period."""

    period_ns: int
    ops_ns: float
    fixed_ns: float  # for what is never sampled
    all_ops_ns: float  # on the host, had every op been observed
    exposure: float  # how much of that the job would feel
    coverage: float


class StepExperiment:
    """Compares each step that was chosen by chance with the unobserved step before it."""

    def __init__(self) -> None:
        self._stretches: deque[tuple[int, int, float]] = deque(maxlen=1 << 14)
        self._unobserved_ns, self._exposure = 0, 1.0
        self._pairs: deque[tuple[int, float]] = deque(maxlen=_MOST_PAIRS)

    def add(self, stretches: Rows, digest: Digest) -> None:
        self._stretches += stretches.tuples("start_ns", "end_ns", "probability")
        known = self._stretches
        for step in digest.steps:
            duration_ns = max(step.end_ns - step.start_ns, 1)
            # The switch comes just after the end of a step, so both ends of it are left out.
            from_ns, to_ns = step.start_ns + duration_ns // 8, step.end_ns - duration_ns // 8
            while known and known[0][1] <= from_ns:
                known.popleft()
            chances = set()
            for start_ns, _, chance in known:
                if start_ns >= to_ns:
                    break
                chances.add(chance)
            if chances == {0}:
                self._unobserved_ns = duration_ns
            elif len(chances) == 1 and max(chances) < 1 and self._unobserved_ns:
                self._pairs.append((digest.end_ns, 1 - self._unobserved_ns / duration_ns))
        while self._pairs and abs(digest.end_ns - self._pairs[0][0]) > _PAIR_LIFE_NS:
            self._pairs.popleft()

    def corrected(self, exposure: float, host_share: float) -> float:
        """The model and the measurement, each weighed by how sure it is.

        `host_share` is the part of an observed step that the model says we add on the host.
        """
        if abs(exposure - self._exposure) > _CHANGED_EXPOSURE:  # the job is not what was measured
            self._exposure = exposure
            self._pairs.clear()
        if len(self._pairs) < _FEWEST_PAIRS or not host_share:
            return exposure
        measured = np.array([share for _, share in self._pairs]) / host_share
        middle = statistics.median(measured.tolist())
        # The standard error of a median, from the median deviation.
        error = 1.86 * statistics.median(abs(measured - middle).tolist()) / len(measured) ** 0.5
        trust = _MODEL_ERROR**2 / (_MODEL_ERROR**2 + error**2)
        return float(max(trust * middle + (1 - trust) * exposure, 0))


class CostMeter:
    def __init__(self) -> None:
        self.latest: Cost | None = None
        self._timed = np.array([1, _USUAL_BEGIN_NS])  # a count, and nanoseconds
        self._host = np.zeros(2)  # lately, in observed time: what we added, and all of it
        self._device = np.zeros((2, 2))  # lately: the launches and the time on idle, each of all
        self._launches_on_idle = self._stacks_ns = self._spans_ns = 0
        self._experiment = StepExperiment()
        self._window: deque[tuple[int, float, float]] = deque()  # period, cost and observed time

    def add_timing(self, ops: int, time_ns: int) -> None:
        if ops:
            self._timed = self._timed * min(1000 / self._timed[0], 1) + (ops, time_ns)

    def add_stack_cost(self, time_ns: int) -> None:
        self._stacks_ns += time_ns

    def add_span_cost(self, time_ns: int) -> None:
        """Of annotations, marks, counters and collections, as the job has measured it."""
        self._spans_ns += time_ns

    def measure(
        self, digest: Digest, parts: list[Rows], launches_on_idle: int, has_ops: bool
    ) -> None:
        """Add the cost to a digest. `has_ops` is false while no op is collected."""
        tables, self.latest = digest.tables, None
        counts = column_of(tables, "activities", COUNT)
        period_ns = digest.end_ns - digest.start_ns
        stacks_ns, self._stacks_ns = self._stacks_ns * bool(self._window), 0
        spans_ns, self._spans_ns = max(self._spans_ns, 0), 0
        if not self._window:  # importing and loading, before the first work, would water it down
            work = _WORK | _MARKS if spans_ns >= _LEAST_SPANS_NS else _WORK
            first = gather(parts, work, "start_ns")["start_ns"]
            period_ns = digest.end_ns - int(first.min(initial=digest.end_ns))
        if period_ns <= 0:
            return
        op_ns = _OP_FACTOR * self._timed[1] / self._timed[0]
        host_ns = op_ns * counts.get("cpu_op", 0)
        all_ops, missed_ns = counts.get("cpu_op", 0), 0
        if ("coverage", CPU) in tables:
            chances = gather(parts, frozenset({Kind.CPU_OP}), "probability")["probability"]
            all_ops = (1 / chances[chances > 0]).sum()
            missed_ns = min(tables["coverage", CPU].column()[UNOBSERVED], period_ns)
            stretches = Rows.concat(stretches_in(part) for part in parts if is_sampled(part))
            self._experiment.add(stretches, digest)
        kept = 0.5 ** (period_ns / WINDOW_NS)
        self._host = kept * self._host + (host_ns, period_ns - missed_ns)
        exposure = self._exposure(digest, launches_on_idle, kept)
        factor = self._experiment.corrected(exposure, self._host[0] / max(self._host[1], 1))
        fixed_ns = exposure * (spans_ns + stacks_ns)
        coverage = has_ops * (1 - missed_ns / period_ns)
        self.latest = Cost(period_ns, factor * host_ns, fixed_ns, op_ns * all_ops, factor, coverage)
        self._report(digest, self.latest)

    def _exposure(self, digest: Digest, launches_on_idle: int, kept: float) -> float:
        """How much of a delay on the host the job feels: none while its GPU has work queued."""
        on_idle = launches_on_idle - self._launches_on_idle
        self._launches_on_idle = launches_on_idle
        self._device *= kept**8
        for (table, _), tally in digest.tables.items():
            if table == "split":
                split = tally.column()
                self._device[1] += split["idle"], split["idle"] + split["busy"]
            elif table == "delays":
                self._device[0] += on_idle, tally.values[0, COUNT]
                on_idle = 0
        if not self._device[:, 1].any():
            return 1.0
        return float(min((self._device[:, 0] / np.maximum(self._device[:, 1], 1)).max(), 1))

    def _report(self, digest: Digest, cost: Cost) -> None:
        cost_ns = min(cost.ops_ns + cost.fixed_ns, _MOST_SHARE * cost.period_ns)
        own_ns = cost.period_ns - round(cost_ns)
        observed_ns = round(cost.coverage * cost.period_ns)
        bill = {"overhead": round(cost_ns), "own": own_ns, "observed": observed_ns}
        digest.tables["cost", CPU] = tally_of(bill)
        window = self._window
        window.append((cost.period_ns, cost_ns, observed_ns))
        while sum(period_ns for period_ns, *_ in window) - window[0][0] >= WINDOW_NS:
            window.popleft()
        whole_ns, cost_ns, observed_ns = map(sum, zip(*window, strict=True))
        digest.readings[OVERHEAD, CPU] = float(cost_ns / (whole_ns - cost_ns))
        digest.readings[COVERAGE, CPU] = float(observed_ns / whole_ns)
