"""One side of a diff: a run's times per step and rank."""

import math
from collections import Counter, defaultdict

import numpy as np

from ...stream.analysis.estimates import coverage_of, with_estimates
from ...stream.analysis.lines import by_line
from ...stream.analysis.plain_data import across, describe_spans
from ...stream.analysis.split import PARTS
from ...stream.analysis.startup import with_startup_apart
from ...stream.analysis.trend import step_figures
from ...stream.config.times import period_text
from ...stream.model.digest import CPU, STEPS, Tables
from ...stream.model.errors import KinestreamError
from ...stream.model.frames import parsed_frame
from ...stream.model.latencies import family_of
from ...stream.model.process import Process
from ...stream.model.stacks import STAGE as STACKS
from ...stream.model.tally import COUNT, NS, OTHER
from ...stream.wire.store.tables import Minutes, Steps
from .study import Observed, Study, ranks_among

_RUNS_NAMED, _MOST_SPANS = 8, 256


def one_run(study: Study, side: str) -> dict[Process, Observed]:
    """A launcher or a preparing script that has no steps is no reason to refuse."""
    runs = [run for run in study.runs if not run.first.helper] or study.runs
    runs = [run for run in runs if any(one.counted_steps for one in study.of(run).values())] or runs
    if len(runs) > 1:
        named = (
            f"{one.number} ({period_text(one.start_ns, one.end_ns)})" for one in runs[-_RUNS_NAMED:]
        )
        raise KinestreamError(
            f"{side.upper()} holds {len(runs):,} runs, among them {', '.join(named)}; "
            f"choose one with --{side}-run"
        )
    return study.of(runs[0])


def has_steps(processes: dict[Process, Observed]) -> bool:
    return any(one.counted_steps and not process.helper for process, one in processes.items())


def _devices(tables: Tables) -> list[int]:
    return [device for table, device in tables if table == "split"] or [CPU]


def _lines_of(own: Observed, by_step: bool) -> dict[str, float]:
    """For each step, and by label, since two checkouts of one program have different paths."""
    lines = across([with_startup_apart(own.tables)], "lines")
    shares = max(own.counted_steps, 1) if by_step else 1
    if by_step and (in_steps := own.tables.get(("step_lines", CPU))):
        lines, shares = in_steps, max(in_steps.column(COUNT).get(STEPS, 0), 1)
    shares *= len(_devices(own.tables))
    times = by_line(lines).renamed(lambda line: parsed_frame[line].label).column() if lines else {}
    return {line: time_ns / shares for line, time_ns in times.items() if line not in (OTHER, STEPS)}


def _idle_of(own: Observed, table: str) -> dict[str, float]:
    """For each step and device."""
    shown, devices = with_estimates(own.tables), _devices(own.tables)
    tables = {key: one for key, one in shown.items() if key[1] in devices}
    causes, found = across([tables], "step_causes"), across([tables], table)
    steps = causes.column(COUNT).get(STEPS, 0) if causes else 0
    times = found.without(STEPS).column() if found and steps else {}
    return {name: time_ns / steps for name, time_ns in times.items()}


def _split_of(own: Observed) -> dict[str, float]:
    """For each step and device."""
    steps = own.steps.where((own.steps["number"] != 0) & (own.steps["busy_ns"] >= 0))
    shares = len(_devices(own.tables))
    if len(steps):
        return {part: float(steps[f"{part}_ns"].mean()) / shares for part in PARTS}
    minutes = own.periods.where(own.periods["steps"] > 0)
    shares *= max(int(minutes["steps"].sum()), 1)
    parts = "busy", "idle", "exposed_communication"
    return {part: int(minutes[f"{part}_ns"].sum()) / shares for part in parts}


def _mean(all_times: list[dict[str, float]], weights: list[int]) -> defaultdict[str, float]:
    mean = defaultdict[str, float](float)
    for times, weight in zip(all_times, weights, strict=True):
        for name, time_ns in times.items():
            mean[name] += time_ns * weight / sum(weights)
    return mean


class Side:
    """With no steps, each rank's whole time is one."""

    def __init__(self, study: Study, processes: dict[Process, Observed], by_step: bool) -> None:
        everyone = ranks_among(processes)
        ranks = [own for own in everyone if own.counted_steps or not by_step]
        self.has_steps = has_steps(processes)
        self.has_gpu = any(_devices(own.tables) != [CPU] for own in everyone)
        self.dropped_share = _dropped_share(study)
        self._periods = Minutes.concat(own.periods for own in ranks if own.counted_steps)
        self.figures = step_figures(self._periods)
        steps = Steps.concat(own.steps for own in ranks)
        self._times = steps.where(steps["number"] != 0).times
        # The cycles of one profiler are processes of their own, and still one rank.
        self.ranks = len({one.rank for one, own in processes.items() if own in ranks})
        weights = [own.counted_steps if by_step else 1 for own in ranks]
        self._shares = sum(weights)
        self._tables = [with_estimates(own.in_steps if by_step else own.tables) for own in ranks]
        self.devices = max(len(_devices(own.tables)) for own in ranks)
        self.lines = _mean([_lines_of(own, by_step) for own in ranks], weights)
        self.causes, self.idle_annotations = (
            _mean([_idle_of(own, table) for own in ranks], weights)
            for table in ("step_causes", "step_annotations")
        )
        self.split = _mean([*map(_split_of, ranks)], weights)
        spans = describe_spans([own.tables for own in processes.values()], _MOST_SPANS)
        self.spans = {family_of[one["name"]]: one for one in spans}
        self.coverage = coverage_of(own.tables for own in ranks)

    def per_step(self, table: str, column: int = NS) -> Counter[str]:
        found = across(self._tables, table)
        values = found.column(column) if found else {}
        return Counter({name: value / self._shares for name, value in values.items()})

    @property
    def steps(self) -> int:
        return self.figures.get("count", 0)

    @property
    def mean_ns(self) -> float:
        return int(self._periods["step_total_ns"].sum()) / max(self.steps, 1)

    @property
    def p99_ns(self) -> int | None:
        """None where only the minutes are known."""
        return int(np.quantile(self._times, 0.99, method="higher")) if len(self._times) else None

    @property
    def error_ns(self) -> float | None:
        """The standard error of the mean. Ranks wait for each other, so they count as one."""
        if len(self._times) < 2 * self.ranks:
            return None
        return float(self._times.std(ddof=1)) / math.sqrt(len(self._times) / self.ranks)

    @property
    def share_without_gpu(self) -> float:
        """Of its steps."""
        return int(self._periods["steps"][self._periods["busy_ns"] == 0].sum()) / max(self.steps, 1)


def _dropped_share(study: Study) -> float:
    """Of the activities that the answers should rest on."""
    dropped = sum(
        one["count"]
        for one in study.dropped
        if not one["stage"].startswith(("sink:", "store", STACKS)) and one["reason"] != "flow_event"
    )
    return float(dropped / max(dropped + study.activities, 1))
