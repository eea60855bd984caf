"""What a session comes to in a few lines: its kernels, its steps, its idle time and its cost."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...stream.analysis.tables.summing import PAIR_SEPARATOR
from ...stream.analysis.time.idle import STARTUP, UNOBSERVED, by_cause, in_words
from ...stream.model.digest import NO_STEPS, PHASES
from ...stream.model.extent import CPU
from ...stream.model.recorded import RecordedProcess
from ...stream.model.sampling import NOT_OBSERVED
from ...stream.model.tally import OTHER, Tally, column_of, merge, sum_by, tally_of
from ...stream.model.text import duration_text, kernel_label, short_label
from ...stream.recording.recording import Recording
from ...stream.recording.selection import ResolvedSelection
from ...stream.recording.summarise import summarise
from ...stream.results.trend import step_figures
from ...stream.wire.store.tables import Minutes

_KERNELS_KEPT, _COSTS_KEPT, _COSTS_SHOWN = 256, 1024, 8
_PHASES_SHOWN = 4


class _Cost(NamedTuple):
    overhead: float
    coverage: float
    is_helper: bool


@dataclass
class Headlines:
    """They add up, over the agents of a run and the processes that memory has forgotten."""

    kernel_ops: Tally = field(default_factory=lambda: tally_of({}))
    steps: Counter[tuple[str, int]] = field(default_factory=Counter)  # by job and rank
    step_times: Counter[int] = field(default_factory=Counter)  # to four digits
    gpu_idle: Counter[str] = field(default_factory=Counter)
    main_thread: Counter[str] = field(default_factory=Counter)
    costs: dict[tuple[str, int, int], _Cost] = field(default_factory=dict)  # by host, rank and pid
    phases: Counter[str] = field(default_factory=Counter)
    regular_phases: Tally = field(default_factory=lambda: tally_of({}))  # of rank 0

    @staticmethod
    def of(recording: Recording, processes: list[RecordedProcess]) -> "Headlines":
        found, pairs = Headlines(), [tally_of({})]
        # With no runs, no ranks are compared.
        selection = ResolvedSelection({recorded: recorded.period for recorded in processes}, [])
        summary = summarise(recording, selection, 0).processes if processes else {}
        for recorded in processes:
            process, own = recorded.process, summary[recorded.process]
            for (table, device), tally in own.tables.items():
                if table == "kernel_ops":
                    pairs.append(tally)
                elif table == "idle" and (device != CPU or not process.helper):
                    causes = found.main_thread if device == CPU else found.gpu_idle
                    causes.update(by_cause(tally).column())
            if bill := Counter(column_of(own.tables, "cost")):
                overhead = bill["overhead"] / max(bill["own"], 1)
                coverage = bill["observed"] / max(bill["overhead"] + bill["own"], 1)
                cost = _Cost(overhead, coverage, process.helper)
                found.costs[process.host, process.rank, process.pid] = cost
            if recorded.step_count and not process.helper:
                found.steps[process.job, process.rank] += recorded.step_count
                found.step_times += _step_times(own.periods)
                found.phases.update(step_figures(own.periods).phases_ns)
            if not process.rank and (regular := own.tables.get(("regular_phases", CPU))):
                found.regular_phases = merge([found.regular_phases, regular])
        found.kernel_ops = _shared_out(merge(pairs)).heaviest(_KERNELS_KEPT)
        return found

    def __add__(self, later: "Headlines") -> "Headlines":
        return Headlines(
            merge([self.kernel_ops, later.kernel_ops]).heaviest(_KERNELS_KEPT),
            self.steps + later.steps,
            self.step_times + later.step_times,
            self.gpu_idle + later.gpu_idle,
            self.main_thread + later.main_thread,
            dict(sorted((self.costs | later.costs).items(), key=_dearest_first)[:_COSTS_KEPT]),
            self.phases + later.phases,
            merge([self.regular_phases, later.regular_phases]).heaviest(_PHASES_SHOWN),
        )

    def kernel_lines(self, most: int, is_estimate: bool) -> Iterator[str]:
        whole_ns, top = sum(self.kernel_ops.column().values()), self.kernel_ops.without(OTHER)
        if top.names:
            yield f"top kernels, with the ops that launched them{' (an estimate)' * is_estimate}:"
        for pair, (count, time_ns) in zip(top.names[:most], top.values.tolist(), strict=False):
            kernel, _, op = pair.rpartition(PAIR_SEPARATOR)
            spent = f"{duration_text(time_ns):>10} {time_ns / (whole_ns or 1):>4.0%}"
            yield f"{spent} {count:>8,}x  {kernel_label(kernel)} <- {short_label(op) or 'no op'}"

    def step_lines(self) -> Iterator[str]:
        if self.steps:
            count, ranks = max(self.steps.values()), len(self.steps)
            each = f" on each of {ranks:,} ranks" * (ranks > 1 and len({*self.steps.values()}) == 1)
            times = Minutes.of(steps=[*self.step_times.values()], step_median_ns=[*self.step_times])
            median_ns = step_figures(times).median_ns
            median = f", median {duration_text(median_ns)}" if median_ns else ""
            yield f"{count:,} step{'s' * (count > 1)}{each}{median}"
        else:
            yield NO_STEPS
        if whole_ns := self.phases.total():
            shares = (f"{phase} {self.phases[phase] / whole_ns:.0%}" for phase in PHASES)
            yield f"step time by phase: {', '.join(shares)}"
        regular = zip(self.regular_phases.names, self.regular_phases.values.tolist(), strict=True)
        for name, (count, time_ns) in regular:
            mean = duration_text(time_ns / max(count, 1))
            yield f"regular phase {short_label(name)}: {count:,} times, {mean} each"

    def idle_lines(self) -> Iterator[str]:
        causes = +(self.gpu_idle or self.main_thread)
        del causes[f"{UNOBSERVED}:"], causes[f"{STARTUP}:"]
        for key, time_ns in causes.most_common(1):
            what = "GPU idle time" if self.gpu_idle else "the main thread's time"
            words = in_words(key).removeprefix("other ")
            yield f"largest cause of {what}: {words}, {time_ns / causes.total():.0%} of it"

    def cost_lines(self, has_gpu: bool) -> Iterator[str]:
        """For each of the processes that paid most. Helpers are left out, unless all are."""
        costs = {who: cost for who, cost in self.costs.items() if not cost.is_helper} or self.costs
        highest = sorted(costs.items(), key=lambda item: -item[1].overhead)[:_COSTS_SHOWN]
        for (_, rank, pid), cost in highest:
            share = f"about {cost.overhead:.1%}{', not counting CUPTI' * has_gpu}"
            observed = f"ops observed {cost.coverage:.1%} of the time"
            yield f"cost to rank {rank}, pid {pid}: {share}; {observed}"
        if len(costs) > _COSTS_SHOWN:
            yield f"and less to {len(costs) - _COSTS_SHOWN:,} more processes"


def _step_times(periods: Minutes) -> Counter[int]:
    medians = periods["step_median_ns"]
    unit_ns = 10 ** (np.log10(np.maximum(medians, 1000)).astype(np.int64) - 3)
    times, at = np.unique(medians // unit_ns * unit_ns, return_inverse=True)
    counts = sum_by(at, periods["steps"], len(times))
    return Counter(dict(zip(times.tolist(), counts.tolist(), strict=True)))


def _dearest_first(cost: tuple[object, _Cost]) -> tuple[bool, float]:
    return cost[1].is_helper, -cost[1].overhead


def _shared_out(pairs: Tally) -> Tally:
    """A kernel's unobserved launches go to the ops of its observed ones."""
    values, observed = pairs.values.copy(), dict[str, list[int]]()
    split = [pair.rpartition(PAIR_SEPARATOR) for pair in pairs.names]
    for at, (kernel, _, op) in enumerate(split):
        if op != NOT_OBSERVED:
            observed.setdefault(kernel, []).append(at)
    for at, (kernel, _, op) in enumerate(split):
        if op == NOT_OBSERVED and (own := observed.get(kernel)):
            shares = values[own] / np.maximum(values[own].sum(axis=0), 1)
            values[own] += (shares * values[at]).round().astype(np.int64)
            values[at] = 0
    return Tally(pairs.names, values).take(np.flatnonzero(values[:, 0]).tolist())
