"""Finds the thread that does a process's work."""

from collections import Counter

from ...columns.intervals import groups
from ...columns.table import Array
from ...link.steps import STEP_TID
from ...model.rows import Rows

_THREADS_COUNTED = 16


class MainThread:
    """The first thread if it works, or else the busiest. Launches count before spans do."""

    def __init__(self, pid: int, known: int | None) -> None:
        self._pid, self._known = pid, known
        self._launches, self._spans = Counter[int](), Counter[int]()

    def see(self, work: Rows, spans: Rows) -> None:
        self._launches = self._counted(self._launches, work["launch_tid"])
        if not self._launches:
            self._spans = self._counted(self._spans, spans["tid"])

    def _counted(self, counts: Counter[int], tids: Array) -> Counter[int]:
        if self._known or self._pid in counts:
            return counts
        counts.update({tid: len(at) for tid, at in groups(tids) if tid not in (0, STEP_TID)})
        kept = {self._pid: 1} if self._pid in counts else counts.most_common(_THREADS_COUNTED)
        return Counter(dict(kept))

    @property
    def tid(self) -> int:
        counts = self._launches or self._spans
        return self._known or max(counts, key=counts.__getitem__, default=self._pid)
