"""Outlines some of one rank's steps, for the replay of its job."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....columns.intervals import complement, covered_before, intersect, union
from ....columns.memo import of_distinct
from ....columns.table import Array
from ....model.kinds import CALLS, Kind
from ....model.outline import MANY_RANKS, STEP_ROW, TEXTS, Outline, lot_of
from ....model.process import Process
from ....model.rows import NO_ROWS, Rows
from ...tables.classify import GLOO_WAIT, POINT_TO_POINT, Role
from ...time.split import Part
from ...time.step_work import StepWork, WholeStep
from ..channels import CALL_COLUMNS, Call, calls_in
from .buckets import Buckets

MOST_CALLS = 4095  # of one step, after runs have been folded
_MOST_HELD = 1 << 16
_CALLS_OF_A_GROUP = 64  # in one step, beyond which runs of them are folded
# For a whole job, and the most and the least for one rank. This is what a hub can take.
_ROWS_A_SECOND, _STEPS_A_SECOND = (2048, 256, 32), (128, 4, 0.5)
_FIRST_STEPS, _FIRST_STEPS_OF_MANY = 16, 4
_NUMBERS = [name for name in Call._fields if name not in TEXTS]
_SLACK_NS = 5_000
_AHEAD_NS = 200_000  # a host that launches later than this may have waited for the GPU, unseen
Periods = tuple[Array, Array]


def _rate(limits: tuple[float, float, float], ranks: int) -> float:
    of_job, most, least = limits
    return max(min(of_job / ranks, most), least)


def _periods(*parts: Rows) -> Periods:
    rows = Rows.concat(part.only("start_ns", "end_ns") for part in parts)
    return union(rows["start_ns"], rows["end_ns"])


def _without(periods: Periods, other: Periods) -> Periods:
    return intersect(*periods, *complement(*other))[:2]


class _Clocks(NamedTuple):
    """Disjoint kinds of one rank's time. The rest is the host's."""

    compute: Periods
    blocked: Periods  # by a call to other ranks
    gc: Periods

    def own_before(self, times: Array) -> Array:
        return np.asarray(times - covered_before(*self.blocked, times))


class Outliner:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._calls = self._records = NO_ROWS
        self._buckets: Buckets | None = None  # once it has used gloo
        self._outlines: list[Outline] = []
        self._count, self._usual_ns, self._rows = 0, 0.0, 1

    def add(self, kernels: Rows, ranges: Rows, parts: list[Rows]) -> None:
        """The calls on a GPU and on gloo, and all activities."""
        if (self._process.world_size or 0) < 2:
            return
        self._calls = self._latest(
            self._calls, *(own.only(*CALL_COLUMNS) for own in (kernels, ranges))
        )
        if self._buckets or len(ranges):
            self._buckets = self._buckets or Buckets()
            self._buckets.add(parts)
        for part in () if self._process.origin.has_heartbeat else parts:  # our collector links all
            is_record = of_distinct(part.held("name"), "record_param_comms".__eq__, np.bool_)
            self._records = self._latest(
                self._records, part.pick(is_record, "start_ns", "metadata")
            )

    def _latest(self, *parts: Rows) -> Rows:
        rows, most = Rows.concat(parts), _MOST_HELD if self._count else MOST_CALLS
        return rows.between(max(len(rows) - most, 0), len(rows))

    def take(self) -> list[Outline]:
        """Those that are new."""
        outlines, self._outlines = self._outlines, []
        return outlines

    def end_steps(self, held: StepWork) -> None:
        for whole in held.steps if len(self._calls) else ():
            if self._is_sampled(whole) and (outline := self._outline(whole, held)):
                self._outlines.append(outline)
                self._rows = len(outline)
        if held.steps:
            ended_ns = held.steps[-1].step.end_ns
            self._calls = self._calls.where(self._calls["launch_ns"] >= ended_ns)
            self._records = self._records.where(self._records["start_ns"] >= ended_ns)
            if self._buckets:
                self._buckets.forget(ended_ns)

    def _is_sampled(self, whole: WholeStep) -> bool:
        """By the steps before it, or slow ones would be chosen more often."""
        ranks, usual_s = self._process.world_size or 1, self._usual_ns / 1e9
        self._count += 1
        self._usual_ns += (whole.step.time_ns - self._usual_ns) / min(self._count, 8)
        if self._count <= (_FIRST_STEPS if ranks <= MANY_RANKS else _FIRST_STEPS_OF_MANY):
            return True
        rate = min(_rate(_STEPS_A_SECOND, ranks), _rate(_ROWS_A_SECOND, ranks) / self._rows)
        return lot_of(whole.step.number) < usual_s * rate

    def _outline(self, whole: WholeStep, held: StepWork) -> Outline | None:
        step, _, done_ns = whole
        launches = self._calls["launch_ns"]
        rows = self._calls.where((launches >= step.start_ns) & (launches < step.end_ns))
        if not len(rows):
            return None
        first, last = held.work["launch_ns"].searchsorted([step.start_ns, step.end_ns])
        work, spans = held.work.between(first, last), held.spans
        spans = spans.where((spans["end_ns"] > step.start_ns) & (spans["start_ns"] < done_ns))
        rows = rows.sorted_by("launch_ns").replace(awaited_ns=np.zeros(len(rows), np.int64))
        if self._buckets:
            rows = self._buckets.with_waits(rows, step).sorted_by("launch_ns")
        clocks = _clocks(rows, work, spans)
        calls = list(_folded(calls_in(self._process, rows, self._records), clocks))
        if len(calls) > MOST_CALLS:
            return None
        outline = _with_own_time(whole, calls, _ready_times(calls, work), clocks)
        ahead = np.zeros(len(outline), np.int64)
        ahead[0] = _ahead_ns(work, spans)
        return outline.replace(ahead_ns=ahead)


def _clocks(calls: Rows, work: Rows, spans: Rows) -> _Clocks:
    compute = _periods(work.where(work["part"] != Part.COMMUNICATION.value))
    on_gpu = calls.where(calls["kind"] == Kind.KERNEL.value)
    # Nothing records a wait for gloo's collectives, but a rank that begins a call was at work.
    begun = np.sort(calls["start_ns"])
    latest = begun.take(begun.searchsorted(calls["end_ns"]) - 1)
    held_up = np.max([latest, calls["start_ns"], calls["awaited_ns"]], axis=0)
    ranges = calls.replace(start_ns=held_up.clip(max=calls["end_ns"])).where(
        (calls["kind"] != Kind.KERNEL.value) & ~np.isin(calls["name"], [*POINT_TO_POINT])
    )
    waits = spans.where(spans["name"] == GLOO_WAIT)
    blocked = _without(_periods(on_gpu, ranges, waits), compute)
    collections = _periods(spans.where(spans["kind"] == Kind.PYTHON_GC.value))
    return _Clocks(compute, _without(blocked, collections), _without(collections, compute))


def _folded(calls: list[Call], clocks: _Clocks) -> Iterator[Call]:
    """A run of one group's calls becomes its last, which then lasts as long as they all held it up.

    Tensor parallelism makes thousands in a step. The members of a group fold theirs alike.
    """
    counts, run = Counter(call.channel for call in calls), list[Call]()
    for call, following in zip(calls, [*calls[1:], None], strict=True):
        run.append(call)
        longest = math.ceil(counts[call.channel] / _CALLS_OF_A_GROUP)
        goes_on = following and following.channel == call.channel and call.peer < 0
        if goes_on and (call.number + 1) % longest:
            continue
        if len(run) > 1:
            edges = np.array([run[0].start_ns, call.start_ns])
            held_ns = max(int(np.diff(covered_before(*clocks.blocked, edges))[0]), 0)
            size = sum(folded.bytes for folded in run)
            call = call._replace(calls=len(run), bytes=size, earlier_ns=held_ns)
        yield call
        run = []


def _ready_times(calls: list[Call], work: Rows) -> tuple[Array, Array]:
    """When each call could have begun, and the call that it was queued behind, or -1."""
    launches, starts, ends = np.array([call[:3] for call in calls]).T
    compute = work.where(work["part"] != Part.COMMUNICATION.value)
    reach = np.maximum.accumulate(np.append(launches.min(), compute["end_ns"]))
    ready = np.maximum(launches, reach.take(compute["launch_ns"].searchsorted(launches)))
    by_end = ends.argsort(kind="stable")
    before = by_end.take(ends.take(by_end).searchsorted(starts + _SLACK_NS) - 1)
    is_queued = (ends.take(before) > ready) & (ends.take(before) <= starts + _SLACK_NS)
    is_queued &= (before < np.arange(len(calls))) & (ready < starts)
    return np.where(is_queued, ready, starts), np.where(is_queued, before, -1)


def _with_own_time(
    whole: WholeStep, calls: list[Call], readiness: tuple[Array, Array], clocks: _Clocks
) -> Outline:
    (step, begun_ns, done_ns), (ready, behind) = whole, readiness
    own = {name: np.array([getattr(call, name) for call in calls]) for name in _NUMBERS}
    for at in np.flatnonzero(behind >= 0):  # in order, so that none comes before the one it follows
        ready[at] = max(ready[at], ready[behind[at]])
    order, rows = ready.argsort(kind="stable"), np.arange(1, len(calls) + 1)
    row_of = rows.take(order.argsort())
    starts = np.append(begun_ns, ready.take(order).clip(begun_ns, done_ns))
    edges, ends = (
        np.append(starts, done_ns),
        np.take(own["end_ns"], order).clip(starts[1:], done_ns),
    )
    ended_in = np.maximum(starts.searchsorted(ends) - 1, rows)
    compute, gc = (np.diff(covered_before(*kind, edges)) for kind in (clocks.compute, clocks.gc))

    def after(first: int, values: Array) -> Array:
        return np.append(first, values.take(order))

    return Outline(
        {
            "name": np.array([STEP_ROW, *(calls[at].name for at in order)], object),
            "channel": np.array(["", *(calls[at].channel for at in order)], object),
            "step": np.full(len(starts), step.number),
            "start_ns": starts,
            "duration_ns": after(
                done_ns - begun_ns, own["end_ns"] - own["start_ns"] + own["earlier_ns"]
            ),
            "size": after(0, own["size"]),
            "number": after(0, own["number"]),
            "sequence": after(-1, own["sequence"]),
            "calls": after(len(starts), own["calls"]),
            "bytes": after(0, own["bytes"]),
            "peer": after(-1, own["peer"]),
            "compute_ns": compute,
            "host_ns": np.diff(clocks.own_before(edges)) - compute - gc,
            "gc_ns": gc,
            "follows": after(0, np.where(behind >= 0, row_of - row_of.take(behind), 0)),
            "overlaps": np.append(0, ended_in - rows),
            "rest_ns": np.append(
                0, clocks.own_before(edges[ended_in + 1]) - clocks.own_before(ends)
            ),
        }
    )


def _ahead_ns(work: Rows, spans: Rows) -> int:
    """The host's own time between launches that the GPU's queue hid. No fix elsewhere saves it."""
    launches, reach = work["launch_ns"], np.maximum.accumulate(work["end_ns"])
    is_held_up = spans.is_kind(CALLS) | (spans["role"] == Role.SYNC.value)
    own = np.diff(launches - covered_before(*_periods(spans.where(is_held_up)), launches))
    return int(own[reach[:-1] > launches[1:] + _AHEAD_NS].sum())
