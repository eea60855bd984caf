"""The answers for a chosen stretch of time, or for chosen steps, from exact activities."""

from collections.abc import Sequence

import numpy as np

from ...columns.intervals import union
from ...columns.table import Array
from ...model.digest import CPU, Tables, merge_tables
from ...model.kinds import CALLS, GPU_WORK, Kind
from ...model.losses import GPU_STOPPED, Loss, hides_activities
from ...model.process import Process
from ...model.rows import NO_TIME, Rows
from ...model.sampling import is_sampled, is_stretch, stretches_in
from ...model.tally import tally_of
from ..budget.estimates import Estimator
from ..model.memory import MemoryPeaks
from ..model.shapes import Shapes
from ..ranks.collective_names import with_collectives_as_ops
from ..stacks.lines import Lines
from ..tables.readings import throttling_in
from ..tables.sums import sum_activities
from .split import PARTS, Split
from .startup import Startup
from .step_idle import Idle, annotated_on
from .symptoms import Symptoms
from .time_accounting import main_thread, steps_among

_FIRST_MOMENTS_NS = 200_000_000
_COMPARED = GPU_WORK | {Kind.CPU_OP}
_COMPARED_COLUMNS = (
    "kind",
    "name",
    "start_ns",
    "end_ns",
    "device",
    "op",
    "annotation",
    "launch_ns",
)


def tables_between(
    process: Process,
    parts: list[Rows],
    from_ns: int,
    to_ns: int,
    devices: set[int],
    counted_ns: int = NO_TIME,
    losses: Sequence[Loss] = (),
) -> Tables:
    """The answers for any stretch, from all the activities that overlap it, open ones too.

    Those that start before `counted_ns` are in the sums of an earlier stretch already.
    """
    parts, estimator = _weighted_for(parts, from_ns, to_ns), Estimator()
    are_new = [(part["start_ns"] >= counted_ns) | is_stretch(part) for part in parts]
    new = [part.where(is_new) for part, is_new in zip(parts, are_new, strict=True)]
    estimator.add(new)
    found = sum_activities(new)
    old = sum_activities([part.where(~is_new) for part, is_new in zip(parts, are_new, strict=True)])
    work, spans = Rows.concat([old.work, found.work]), Rows.concat([old.spans, found.spans])
    tables, lines = found.tables, Lines(process)
    startup = Startup.among(
        spans,
        has_first_op=bool(process.command) and from_ns < process.started_ns + _FIRST_MOMENTS_NS,
    )
    lines.add(parts)
    main_tid = main_thread(process.pid, work["launch_tid"] if len(work) else spans["tid"])
    annotated, steps = annotated_on(spans, main_tid), _whole_steps(spans)
    ended = int(np.count_nonzero((steps["end_ns"] > from_ns) & (steps["end_ns"] <= to_ns)))
    tables |= throttling_in(new) | MemoryPeaks().add(new, spans)
    tables = merge_tables([tables, Shapes().add(new, found)])
    if any(loss.reason == GPU_STOPPED and loss.start_ns < to_ns for loss in losses):
        to_ns = min(to_ns, int(work["end_ns"].max(initial=from_ns)))
    losses = list(filter(hides_activities, losses))
    for device in devices or {CPU}:
        own = work.where(work["device"] == device)
        split = Split(own, from_ns, to_ns, () if device == CPU else losses)
        if device != CPU:
            (totals,) = split.between(np.array([from_ns, to_ns])).tolist()
            tables["split", device] = tally_of(dict(zip(PARTS, totals, strict=True)))
            tables |= split.no_data(device)
        gaps = split.gaps(main_tid)
        explanation = estimator.explain(device, gaps, spans, main_tid, losses)
        tables["idle", device] = explanation.between(from_ns, to_ns)
        startup.add_idle(device, explanation, from_ns)
        symptoms = Symptoms(split, gaps, explanation, spans, annotated, main_tid, from_ns)
        tables["symptoms", device] = symptoms.between(from_ns, to_ns)
        startup.add_symptoms(device, symptoms, from_ns)
        if len(steps):
            periods = union(steps["start_ns"], steps["end_ns"])
            tables |= Idle(device, gaps, explanation, annotated).in_steps(*periods, ended)
        if lines.has_stacks:
            lines.add_gaps(device, gaps, explanation)
            lines.add_symptoms(symptoms)
    startup.add_lines(attributed := lines.take(from_ns, to_ns, main_tid), from_ns)
    return tables | attributed.tables() | startup.take() | estimator.take(final=True)


def _whole_steps(spans: Rows) -> Rows:
    numbers, steps = steps_among(spans)
    return steps.where(numbers > 0)


def _weighted_for(parts: list[Rows], from_ns: int, to_ns: int) -> list[Rows]:
    """What was observed in a short stretch stands for the rest of it, and for nothing outside."""
    if not any(map(is_sampled, parts)):
        return parts
    parts = [
        part.replace(
            **{
                end: np.where(is_stretch(part), part[end].clip(from_ns, to_ns), part[end])
                for end in ("start_ns", "end_ns")
            }
        )
        for part in parts
    ]
    stretches = Rows.concat(map(stretches_in, parts))
    missed_ns = (stretches["end_ns"] - stretches["start_ns"])[stretches["probability"] == 0].sum()
    # What came before the first stretch was all recorded, and stands only for itself.
    since_ns = int(stretches["start_ns"].min()) if len(stretches) else from_ns
    share = np.float32(1 - missed_ns / max(to_ns - since_ns, 1)).clip(1e-6)
    return [
        part.replace(
            probability=(part["probability"] > 0)
            * np.where(part["end_ns"] < since_ns, np.float32(1), share)
        )
        for part in parts
    ]


def compared(rows: Rows) -> Rows:
    """The activities and columns that `StepSums` needs."""
    columns = *_COMPARED_COLUMNS, *["probability"] * is_sampled(rows)
    return with_collectives_as_ops(rows.where(rows.is_kind(_COMPARED))).only(*columns)


def launch_times(rows: Rows) -> Array:
    return np.where(rows["launch_ns"] == NO_TIME, rows["start_ns"], rows["launch_ns"])


def earlier_launches(rows: Rows, work: Rows, from_ns: int) -> Rows:
    """The calls among `rows` that launched some of `work` and had ended by this time."""
    calls = rows.where(rows.is_kind(CALLS) & (rows["end_ns"] < from_ns))
    launched = work["correlation"][work.is_kind(GPU_WORK) & (work["correlation"] >= 0)]
    return calls.where(np.isin(calls["correlation"], launched))


class StepSums:
    """Sums what whole steps have launched, wherever the GPU has run it."""

    def __init__(self) -> None:
        self._tables: Tables = {}
        self._estimator = Estimator()

    def add(self, rows: Rows, starts: Array, ends: Array) -> None:
        """The steps are in order."""
        times = launch_times(rows)
        at = starts.searchsorted(times, "right") - 1
        inside = rows.where((at >= 0) & (times < ends.take(at)))
        self._estimator.add([inside])
        found = sum_activities([inside]).tables, self._estimator.take(final=False)
        self._tables = merge_tables([self._tables, *found])

    def total(self) -> Tables:
        return merge_tables([self._tables, self._estimator.take(final=True)])
