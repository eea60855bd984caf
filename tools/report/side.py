"""One side of a diff: a run's times per step and rank."""

from collections import Counter, defaultdict

import numpy as np

from ...stream.analysis.stacks.lines import by_line
from ...stream.analysis.tables.view import coverage_of
from ...stream.analysis.time.idle import STARTUP
from ...stream.config.times import period_text
from ...stream.model.digest import STEPS, Tables
from ...stream.model.errors import KinestreamError
from ...stream.model.extent import CPU
from ...stream.model.frames import parsed_frame
from ...stream.model.kinds import CALLS, GPU_WORK
from ...stream.model.latencies import family_of
from ...stream.model.losses import UNFINISHED_FILE, UNFINISHED_RUN
from ...stream.model.process import Process
from ...stream.model.stacks import STAGE as STACKS
from ...stream.model.tally import COUNT, NS, OTHER
from ...stream.recording.summary import ProcessSummary, Summary, ranks_among
from ...stream.results.describe import across, describe_spans
from ...stream.results.trend import step_figures
from ...stream.wire.store.tables import Minutes
from .step_sample import StepSample

_RUNS_NAMED, _MOST_SPANS = 8, 256


def one_run(summary: Summary, side: str) -> dict[Process, ProcessSummary]:
    """A launcher or a preparing script that has no steps is no reason to refuse."""
    runs = [run for run in summary.runs if not run.first.helper] or summary.runs
    stepping = [run for run in runs if any(own.counted_steps for own in summary.of(run).values())]
    if len(runs := stepping or runs) > 1:
        latest = runs[-_RUNS_NAMED:]
        named = (f"{run.number} ({period_text(run.start_ns, run.end_ns)})" for run in latest)
        raise KinestreamError(
            f"{side.upper()} holds {len(runs):,} runs, among them {', '.join(named)}; "
            f"choose one with --{side}-run"
        )
    return summary.of(runs[0])


def has_steps(processes: dict[Process, ProcessSummary]) -> bool:
    return any(own.counted_steps and not process.helper for process, own in processes.items())


def _devices(tables: Tables) -> list[int]:
    return [device for table, device in tables if table == "split"] or [CPU]


def _lines_of(own: ProcessSummary, by_step: bool) -> dict[str, float]:
    """For each step, and by label, since two checkouts of one program have different paths."""
    lines = across([own.tables], "lines")
    shares = max(own.counted_steps, 1) if by_step else 1
    if by_step and (in_steps := own.tables.get(("step_lines", CPU))):
        lines, shares = in_steps, max(in_steps.column(COUNT).get(STEPS, 0), 1)
    shares *= len(_devices(own.tables))
    times = by_line(lines).renamed(lambda line: parsed_frame[line].label).column()
    return {line: time_ns / shares for line, time_ns in times.items() if line not in (OTHER, STEPS)}


def _idle_of(own: ProcessSummary, table: str) -> dict[str, float]:
    """For each step and device."""
    causes, found = across([own.tables], "step_causes"), across([own.tables], table)
    steps = causes.column(COUNT).get(STEPS, 0)
    times = found.without(STEPS).column() if steps else {}
    return {name: time_ns / steps for name, time_ns in times.items()}


def _whole_idle(own: ProcessSummary) -> dict[str, float]:
    """By cause and for each device, without start-up."""
    shown, devices = own.tables, _devices(own.tables)
    idle = across([{key: tally for key, tally in shown.items() if key[1] in devices}], "idle")
    causes = idle.renamed(lambda key: key.partition(":")[0] + ":")
    return {key: ns / len(devices) for key, ns in causes.without(f"{STARTUP}:").column().items()}


def _split_of(own: ProcessSummary, by_step: bool) -> dict[str, float]:
    """For each device, and for each step if there are steps."""
    parts, shares = ("busy", "exposed_communication"), len(_devices(own.tables))
    if not by_step:
        split = across([own.tables], "split").column()
        return {part: split.get(part, 0) / shares for part in parts}
    shares *= max(int(own.periods["steps"].sum()), 1)
    periods = own.periods.where(own.periods["steps"] > 0)
    return {part: int(periods[f"{part}_ns"].sum()) / shares for part in parts}


def _pause_ns(own: ProcessSummary) -> float:
    """The mean time from the end of one step to the start of the next."""
    pauses = (own.steps["start_ns"][1:] - own.steps.ends[:-1])[np.diff(own.steps["number"]) == 1]
    return float(np.maximum(pauses, 0).mean()) if len(pauses) else 0


def _with_coverage(own: ProcessSummary) -> Minutes:
    """An older store has only that of the whole time."""
    if not np.isnan(own.periods["op_coverage"]).all():
        return own.periods
    coverage = coverage_of([own.tables])
    coverages = np.full(len(own.periods), 1.0 if coverage is None else coverage)
    return own.periods.replace(op_coverage=coverages)


def _mean(all_times: list[dict[str, float]], weights: list[int]) -> defaultdict[str, float]:
    mean = defaultdict[str, float](float)
    for times, weight in zip(all_times, weights, strict=True):
        for name, time_ns in times.items():
            mean[name] += time_ns * weight / sum(weights)
    return mean


class Side:
    """With no steps, each rank's whole time is one."""

    def __init__(
        self, summary: Summary, processes: dict[Process, ProcessSummary], by_step: bool
    ) -> None:
        everyone = ranks_among(processes)
        ranks = [own for own in everyone if own.counted_steps or not by_step]
        self.has_steps = has_steps(processes)
        rank_of = {own: process.rank for process, own in processes.items()}
        devices = {(rank_of[own], device) for own in everyone for device in _devices(own.tables)}
        self.gpus = sum(device != CPU for _, device in devices)
        self.has_gpu, self._by_step = self.gpus > 0, by_step
        reasons = {dropped.reason for dropped in summary.dropped}
        self.is_cut_short = UNFINISHED_FILE in reasons or UNFINISHED_RUN in reasons
        self.is_being_recorded = any(run.is_being_recorded for run in summary.runs)
        self.dropped_share = _dropped_share(summary, by_step)
        self._periods = Minutes.concat(_with_coverage(own) for own in ranks if own.counted_steps)
        are_listed = all(len(own.steps) for own in ranks if own.counted_steps)
        self.all_steps = StepSample(self._periods, are_listed)
        self.compared = self.all_steps  # until the other side is known
        # The cycles of one profiler are processes of their own, and still one rank.
        self.ranks = len({rank_of[own] for own in ranks})
        weights = [own.counted_steps if by_step else 1 for own in ranks]
        self._shares = sum(weights)
        self._tables = [own.in_steps if by_step else own.tables for own in ranks]
        self.devices = max(len(_devices(own.tables)) for own in ranks)
        self.lines = _mean([_lines_of(own, by_step) for own in ranks], weights)
        causes = [_idle_of(own, "step_causes") if by_step else _whole_idle(own) for own in ranks]
        annotated = [_idle_of(own, "step_annotations") if by_step else {} for own in ranks]
        self.causes, self.idle_annotations = _mean(causes, weights), _mean(annotated, weights)
        self.split = _mean([_split_of(own, by_step) for own in ranks], weights)
        self.pause_ns = float(np.mean([*map(_pause_ns, ranks)]))
        self._kinds = Counter(across([own.tables for own in ranks], "activities").column(COUNT))
        spans = describe_spans([own.tables for own in processes.values()], _MOST_SPANS)
        self.spans = {family_of[span.name]: span for span in spans}
        self.coverage = coverage_of(own.tables for own in ranks)
        bill = Counter(across([own.tables for own in ranks], "cost").column())
        self.overhead = bill["overhead"] / bill["own"] if bill["own"] else None

    def per_step(self, table: str, column: int = NS) -> Counter[str]:
        values = across(self._tables, table).column(column)
        return Counter({name: value / self._shares for name, value in values.items()})

    @property
    def phases(self) -> dict[str, float]:
        """Of the mean step, by their shares in the steps that have them."""
        times = (self._by_step and step_figures(self._periods).phases_ns) or {}
        return {phase: self.mean_ns * ns / sum(times.values()) for phase, ns in times.items()}

    @property
    def steps(self) -> int:
        return self.compared.count

    @property
    def compared_coverage(self) -> float:
        if self._by_step:
            return self.compared.coverage
        return 1 if self.coverage is None else self.coverage

    @property
    def work_per_call(self) -> float:
        """Records of GPU work for each CUDA call; 0 if no calls were recorded."""
        work, calls = (sum(self._kinds[kind.label] for kind in own) for own in (GPU_WORK, CALLS))
        return work / calls if calls else 0

    @property
    def calls(self) -> float:
        return sum(self._kinds[kind.label] for kind in CALLS) / self._shares

    @property
    def outermost_ops_ns(self) -> float | None:
        """Of the main thread. None if other threads ran more."""
        own_ns = sum(self.causes[f"{cause}:"] for cause in ("op", "sync"))
        hidden_ns = sum(self.causes[f"{cause}:"] for cause in ("data_loading", "compilation", "gc"))
        heaviest_ns = max(self.per_step("cpu_ops").values(), default=0)
        return own_ns if heaviest_ns <= 1.05 * (own_ns + hidden_ns) else None

    @property
    def mean_ns(self) -> float:
        """Of a step. With no steps, all the time after start-up."""
        if not self._by_step:
            return self.split["busy"] + sum(self.causes.values())
        return self.compared.mean_ns

    @property
    def share_without_gpu(self) -> float:
        """Of its steps."""
        steps = self._periods["steps"]
        return int(steps[self._periods["busy_ns"] == 0].sum()) / max(int(steps.sum()), 1)


def _dropped_share(summary: Summary, by_step: bool) -> float:
    """Of the activities that the answers should rest on."""
    dropped = sum(
        loss.count
        for loss in summary.dropped
        if not loss.stage.startswith(("sink:", "store", STACKS)) and loss.reason != "flow_event"
    )
    if not by_step:  # a window of whole steps lacks nothing for each step
        dropped += sum(own.count for own in summary.left_out if own.stage != "store")
    return float(dropped / max(dropped + summary.activities, 1))
