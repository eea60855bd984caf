"""Finds the thread that does a process's work."""

from collections import Counter

import numpy as np

from ...columns.intervals import groups
from ...columns.memo import of_distinct
from ...columns.table import Array
from ...link.backward import marked_passes
from ...link.boundaries import OPTIMIZER_STEP
from ...link.steps import STEP_TID
from ...model.kinds import SPANS, Kind
from ...model.rows import Rows

_THREADS_COUNTED = 16
_LEAD = 8  # times the work of the thread that it replaces
_STEPPING = OPTIMIZER_STEP, "ProfilerStep#"


class _Leader:
    """The thread with most of something. The first thread leads until another has far more."""

    def __init__(self, pid: int) -> None:
        self.tid, self._pid = 0, pid
        self._counts = Counter[int]()

    def see(self, tids: Array) -> None:
        counts = self._counts
        counts.update({tid: len(at) for tid, at in groups(tids) if tid not in (0, STEP_TID)})
        if not len(tids) or not counts:
            return
        ((busiest, most),) = counts.most_common(1)
        if _LEAD * counts[self._pid] >= most:
            self.tid = self._pid
        elif _LEAD * counts[self.tid] < most:
            self.tid = busiest
        kept = {tid: counts[tid] for tid in (self._pid, self.tid)}
        self._counts = Counter(dict(counts.most_common(_THREADS_COUNTED)) | kept)


class MainThread:
    """The one that runs the steps, or else that launches the GPU's work, or else that has spans."""

    def __init__(self, pid: int, known: int | None) -> None:
        self._pid, self._known = pid, known
        self._passes, self._steps, self._launches, self._spans = (_Leader(pid) for _ in range(4))

    def see(self, parts: list[Rows], work: Rows, spans: Rows) -> None:
        if self._known:
            return
        # Before the optimizer, which can be called on one of autograd's threads.
        for part in parts:
            self._passes.see(marked_passes(part)["tid"])
        if self._passes.tid:
            return
        if len(own := spans.pick(spans["kind"] == Kind.USER_ANNOTATION.value, "name", "tid")):
            steps = of_distinct(own.held("name"), lambda name: name.startswith(_STEPPING), np.bool_)
            # Some tools draw the steps on a lane of their own.
            tids = own["tid"][steps]
            self._steps.see(tids[np.isin(tids, spans["tid"][spans["kind"] == Kind.CPU_OP.value])])
        if not self._steps.tid:
            self._launches.see(work["launch_tid"])
        if not (self._steps.tid or self._launches.tid):
            self._spans.see(spans["tid"][spans.is_kind(SPANS)])

    @property
    def tid(self) -> int:
        leaders = self._passes, self._steps, self._launches, self._spans
        return self._known or next((leader.tid for leader in leaders if leader.tid), self._pid)
