"""What one rank has lately spent its time on, and how that differs from other ranks."""

import itertools
import statistics
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from ...columns.intervals import covered_before, union
from ...columns.table import Array
from ...model.digest import STEPS, Digest, Tables
from ...model.extent import CPU
from ...model.rows import Period
from ...model.tally import COUNT, NS, OTHER
from ..budget.step_coverage import MOST_COST
from ..tables.classify import COMMUNICATION, kernel_class
from ..tables.readings import UNTHROTTLED
from ..tables.view import as_shown, coverage_of
from ..time.idle import STARTUP, UNOBSERVED, in_words

WINDOW_NS = 60 * 10**9
_NAMES_KEPT, _PHASES_KEPT = 24, 256
_BILL_ERROR = 2  # what we cost a rank is under this many times its estimate
_LEAST_USE, _LEAST_LINE = 0.025, 0.05  # of the time, by which one must stand out
_NO_REASONS = COMMUNICATION, "collective:", f"{UNOBSERVED}:", f"{STARTUP}:"
_FOR_USES = {"idle", "classes", "unobserved_idle", "coverage", "startup", "startup_idle"}
_FOR_USES |= {"earlier_classes"}
_AS_THEY_ARE = "kernels", "symptom_lines", "step_line_squares", "split"


def _line(key: str) -> str:
    return key.partition("\n")[0]


class _Fading:
    """Sums by name, in which older time counts for less."""

    def __init__(self) -> None:
        self.times: dict[str, float] = {}

    def add(self, kept: float, new: Iterable[tuple[str, int]]) -> None:
        times = self.times
        if len(times) > _NAMES_KEPT:
            times = dict(Counter(times).most_common(_NAMES_KEPT))
        self.times = times = {name: kept * time_ns for name, time_ns in times.items()}
        for name, time_ns in new:
            times[name] = times.get(name, 0) + time_ns

    def __getitem__(self, name: str) -> float:
        return self.times.get(name, 0)


def _rows(tables: Tables, *names: str) -> Iterable[tuple[str, int]]:
    for (table, _), tally in tables.items():
        if table in names:
            own = tally if len(tally.names) <= 4 * _NAMES_KEPT else tally.heaviest(4 * _NAMES_KEPT)
            yield from zip(own.names, own.values[:, NS].tolist(), strict=True)


class RankUsage:
    def __init__(self) -> None:
        self.age_ns, self.has_stacks = 0, False
        self.coverage, self._most_cost_share, self._has_steps = 1.0, 1.0, False
        self._uses, self._lines, self._throttling, self._readings = (_Fading() for _ in range(4))
        self._tables = {table: _Fading() for table in _AS_THEY_ARE}
        self._visits: deque[Period] = deque(maxlen=_PHASES_KEPT)  # of regular phases
        self._step_starts: deque[int] = deque(maxlen=_PHASES_KEPT)
        self._lately_ns, self._line_table = 1.0, "lines"
        # The steps that the lines cover, or the time if there are none. It lags by a recording.
        self._sampled, self._unsampled_ns = 0.0, 0

    def add(self, digest: Digest) -> None:
        self._follow_cost(digest)
        tables, period_ns = digest.tables, digest.end_ns - digest.start_ns
        kept = 0.5 ** (4 * period_ns / WINDOW_NS)
        self.age_ns += period_ns
        self.has_stacks |= bool(digest.stacks)
        self._visits += digest.regular
        self._step_starts += [step.start_ns for step in digest.steps[-_PHASES_KEPT:]]
        self._lately_ns = self._lately_ns * kept + period_ns
        shown = as_shown({key: tally for key, tally in tables.items() if key[0] in _FOR_USES})
        self._uses.add(kept, _rows(shown, "idle", "classes"))
        for table, own in self._tables.items():
            own.add(kept, _rows(tables, table))
        counts = (tally.column(COUNT) for key, tally in tables.items() if key[0] == "throttling")
        self._readings.add(kept, itertools.chain.from_iterable(own.items() for own in counts))
        self._throttling.add(kept, _rows(tables, "throttling"))
        if digest.steps and self._line_table == "lines":  # start-up takes each rank its own time
            self._lines, self._sampled, self._line_table = _Fading(), 0, "step_lines"
        self._lines.add(kept, ((_line(key), ns) for key, ns in _rows(tables, self._line_table)))
        self._sampled = self._sampled * kept + self._newly_sampled(digest)

    def _newly_sampled(self, digest: Digest) -> int:
        """Not the sum of the lines: with a GPU they hold idle time, and a rank may have none."""
        if self._line_table == "step_lines":
            in_steps = digest.tables.get(("step_lines", CPU))
            return in_steps.column(COUNT).get(STEPS, 0) if in_steps else 0
        time_ns = self._unsampled_ns + digest.end_ns - digest.start_ns
        have_come = any(table in ("lines", "stacks") for table, _ in digest.tables)
        self._unsampled_ns = 0 if have_come else time_ns
        return time_ns - self._unsampled_ns

    def _follow_cost(self, digest: Digest) -> None:
        if digest.steps:
            # A capture that makes ops cost more than usual counts as one more whole of them.
            shares = (2 if step.op_coverage is None else step.op_coverage for step in digest.steps)
            self.coverage, self._has_steps = statistics.fmean(shares), True
        elif not self._has_steps:
            coverage = coverage_of([digest.tables])
            self.coverage = 1 if coverage is None else coverage
        if bill := digest.tables.get(("cost", CPU)):
            times = Counter(bill.column())
            share = times["overhead"] / max(times["overhead"] + times["own"], 1)
            self._most_cost_share = _BILL_ERROR * share if self.coverage <= 1 else 1

    def cost_share_beyond(self, coverage: float) -> float:
        """The most of its time that it would save at that coverage."""
        return min(max(self.coverage - coverage, 0) * (1 - 1 / MOST_COST), self._most_cost_share)

    def exposed_share(self) -> float:
        """Of its time in collectives, with no compute beside them. With no GPU, all of it."""
        split = self._tables["split"]
        whole_ns = split["communication"]
        return split["exposed_communication"] / whole_ns if whole_ns else 1

    def outside_phases(self, ends: Array, times: Array) -> list[int]:
        """Of these waits for it, those that it did not spend in a regular phase."""
        # A visit begins with its step. What comes in every step is no phase, but a slow rank.
        starts = {start_ns for start_ns, _ in self._visits}
        pairs = filter(starts.issuperset, itertools.pairwise(self._step_starts))
        in_a_row = set(itertools.chain.from_iterable(pairs))
        if visits := [visit for visit in self._visits if visit[0] not in in_a_row]:
            phases = union(*np.array(visits).T)
            covered = covered_before(*phases, ends) - covered_before(*phases, ends - times)
            times = times[2 * covered < times]
        return [*map(int, times)]

    def _excess(
        self, others: Sequence["RankUsage"], sums: Callable[["RankUsage"], _Fading]
    ) -> dict[str, float]:
        """By name, as shares of the time."""
        return {
            name: time_ns / self._lately_ns
            - statistics.median(sums(other)[name] / other._lately_ns for other in others)
            for name, time_ns in sums(self).times.items()
            if others and name != OTHER
        }

    def instead(self, others: Sequence["RankUsage"]) -> str:
        """What it spends more time on than they do, in words. This and the next may be empty."""
        excess = self._excess(others, lambda usage: usage._uses)
        key = largest({key: excess[key] for key in excess if key not in _NO_REASONS}, _LEAST_USE)
        return key and (in_words(key) if ":" in key else f"{key} kernels")

    def longer_kernel(self, others: Sequence["RankUsage"]) -> str:
        excess = self._excess(others, lambda usage: usage._tables["kernels"])
        own = {name: excess[name] for name in excess if kernel_class[name] != COMMUNICATION}
        return largest(own, _LEAST_USE / 2)

    def longer_line(self, others: Sequence["RankUsage"]) -> str:
        # Beside a rank whose stacks have not come yet, every line would seem to take longer.
        others = [other for other in others if other._sampled > self._sampled / 2]
        excess_ns = {
            line: time_ns
            - self._sampled * statistics.median(own._lines[line] / own._sampled for own in others)
            for line, time_ns in self._lines.times.items()
            if others and line != OTHER
        }
        return largest(excess_ns, self._lately_ns * _LEAST_LINE)

    def gc_lines(self) -> dict[str, float]:
        lines = self._tables["symptom_lines"].times.items()
        return {key.removeprefix("gc\n"): ns for key, ns in lines if key.startswith("gc\n")}

    def line_variances(self) -> dict[str, float]:
        """From step to step, in square milliseconds. Waits vary too, and are left out."""
        steps, symptoms = max(self._sampled, 1e-9), self._tables["symptom_lines"]
        return {
            line: squares / steps - (self._lines[line] / steps / 1e6) ** 2
            for line, squares in self._tables["step_line_squares"].times.items()
            if 4 * symptoms[f"exposed_communication\n{line}"] < self._lines[line] and line != OTHER
        }

    def clock_text(self, others: Sequence["RankUsage"]) -> str:
        """What NVML says of its GPU, beside theirs."""
        if not self._readings.times:
            return ""
        usual = statistics.median([other._clock_loss() for other in others] or [0])
        reasons = {key: ns for key, ns in self._throttling.times.items() if key != UNTHROTTLED}
        if (lost := self._clock_loss()) < usual + _LEAST_USE:
            return "NVML shows it no more throttled than its peers"
        return (
            f"NVML shows its clock {lost:.0%} below the highest ({largest(reasons, 0)}), "
            f"and its peers' {usual:.0%}"
        )

    def _clock_loss(self) -> float:
        return sum(self._throttling.times.values()) / max(
            sum(self._readings.times.values()) * 1e9, 1
        )


def largest(values: Mapping[str, float], least: float) -> str:
    name = max(values, key=values.__getitem__, default="")
    return name if name and values[name] >= least else ""
