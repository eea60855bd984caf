"""Replays one process's steps without its loading, its syncs or its garbage collections.

The host launches work at its own pace, and the GPU runs it in order. A sync that drains the GPU
ties the two together, so a step falls into stretches from one such sync to the next. Each step is
replayed as if it were repeated for ever, and therefore needs nothing of its neighbours.
"""

import numpy as np

from ...columns.intervals import covered_before, union
from ...columns.table import Array
from ...model.digest import Tables
from ...model.extent import CPU
from ...model.kinds import Kind
from ...model.rows import Rows
from ...model.tally import Tally, sum_by
from ..tables.classify import Role
from .step_work import StepWork

MEASURED, UNCHANGED = "measured", "unchanged"
_DRAINED_NS = 50_000  # the two clocks agree no better
Periods = tuple[Array, Array]


def replayed(held: StepWork, main_tid: int) -> Tables:
    """The table `replays`, with what each fix would save. A process with several GPUs has none."""
    devices = held.work["device"]
    if not held.steps or (len(devices) and devices.min() != devices.max()):
        return {}
    steps = _Steps(held, main_tid)
    unchanged = steps.replay()
    times = {
        MEASURED: sum(whole.step.time_ns for whole in held.steps),
        UNCHANGED: int(unchanged.sum()),
    }
    fixed = {"sync": steps.replay_without_syncs()}
    for name, periods in (("data_loading", steps.loading), ("gc", steps.gc)):
        fixed[name] = steps.replay(without=periods) if len(periods[0]) else unchanged
    times |= {name: int((unchanged - own).clip(min=0).sum()) for name, own in fixed.items()}
    values = np.array([[len(held.steps), time_ns] for time_ns in times.values()])
    return {("replays", CPU): Tally(list(times), values)}


def _periods(spans: Rows) -> Periods:
    return union(spans["start_ns"], spans["end_ns"])


class _Steps:
    def __init__(self, held: StepWork, main_tid: int) -> None:
        self._starts, self._ends = np.array([whole.step[1:3] for whole in held.steps]).T
        spans, work = held.spans, held.work
        on_main = spans.where(spans["tid"] == main_tid)
        self.loading = _periods(on_main.where(on_main["role"] == Role.LOADING.value))
        self.gc = _periods(spans.where(spans["kind"] == Kind.PYTHON_GC.value))
        syncs = _periods(on_main.where(on_main["role"] == Role.SYNC.value))

        step = self._step_of(launches := work["launch_ns"])
        self._launches, self._step = launches[step >= 0], step[step >= 0]
        # When the GPU was done with all up to each piece, and how much each piece added to that.
        reach = np.maximum.accumulate(np.append(self._starts[0], work["end_ns"]))
        before = reach.take(launches.searchsorted(syncs[0]))
        self._blocked = syncs[0], before.clip(*syncs)
        is_drained = (before <= syncs[1] + _DRAINED_NS) & (self._step_of(syncs[0]) >= 0)
        self._drains = syncs[0][is_drained]
        added = (reach[1:] - np.maximum(reach[:-1], launches)).clip(min=0)
        self._added = added[step >= 0]
        self._gpu_ns = sum_by(self._step, self._added, len(self._starts))

    def _step_of(self, times: Array) -> Array:
        """-1 for a time in none."""
        at = self._starts.searchsorted(times, "right") - 1
        return np.where(times < self._ends.take(at), at, -1)

    def _host_clock(self, times: Array, without: Periods | None) -> Array:
        """It stands still while the host waits for the GPU, and in what is left out."""
        stopped = self._blocked
        if without:
            stopped = union(*(np.append(*edges) for edges in zip(stopped, without, strict=True)))
        return np.asarray(times - covered_before(*stopped, times))

    def _host_ns(self, without: Periods | None) -> Array:
        return np.asarray(
            self._host_clock(self._ends, without) - self._host_clock(self._starts, without)
        )

    def replay_without_syncs(self, without: Periods | None = None) -> Array:
        return np.maximum(self._host_ns(without), self._gpu_ns)

    def replay(self, without: Periods | None = None) -> Array:
        """The time of each step."""
        times, drains = self.replay_without_syncs(without), self._drains
        if not len(drains) or not len(self._launches):
            return times
        host_ns, step = self._host_ns(without), self._step_of(drains)
        firsts, lasts = (
            step.searchsorted(np.arange(len(times)), side) for side in ("left", "right")
        )
        has_drain, begun = lasts > firsts, self._host_clock(drains, without)
        # What comes before a step's first drain belongs to the stretch that its last one begins.
        is_last = np.arange(len(drains)) == lasts.take(step) - 1
        following = np.where(is_last, begun[firsts.take(step)] + host_ns[step], np.roll(begun, -1))
        stretches = following - begun

        at = np.flatnonzero(has_drain.take(self._step))
        own_step, own = self._step.take(at), drains.searchsorted(self._launches[at], "right") - 1
        wraps = own < firsts.take(own_step)
        own = np.where(wraps, lasts.take(own_step) - 1, own)
        launched = self._host_clock(self._launches[at], without) + wraps * host_ns.take(own_step)
        order = (2 * own + wraps).argsort(kind="stable")
        own, added = own.take(order), self._added.take(at).take(order)
        left = sum_by(own, added, len(drains)).cumsum().take(own) - added.cumsum() + added
        np.maximum.at(stretches, own, launched.take(order) - begun.take(own) + left)
        return np.where(has_drain, sum_by(step, stretches, len(times)), times)
