"""Runs the detectors of one process, and tells its source which stacks they need."""

from collections import deque

from ...model.batch import Batch, Shipment
from ...model.ending import Ending
from ...model.process import Process
from ...model.rows import NO_ROWS
from ...model.stacks import StackNeeds
from ...model.tally import most_on_a_device
from ..stacks.recent_stacks import RecentStacks
from ..stops.endings import completed
from ..tables.classify import Role, span_role
from .base import Context, Detector
from .base import News as News
from .hangs import HangDetector
from .memory_watch import MemoryWatch
from .policy import POLICIES
from .slow.regular_phases import RegularPhases
from .slow.span_times import SpanTimes
from .slow.step_times import StepTimes
from .slow.workload import Workload
from .stack_wait import StackWait

_LOADING_SHARE, _LOADING_NS = 0.02, 100_000_000  # of the time, or at once, to look at the workers


class ProcessDetectors:
    def __init__(self, process: Process, hang_seconds: float, slow_step_factor: float) -> None:
        self.workload, self._stacks = Workload(), RecentStacks(process)
        self.step_times = StepTimes(slow_step_factor, self.workload)
        self._memory = MemoryWatch(process)
        context = Context(
            process,
            round(hang_seconds * 1e9),
            self._stacks,
            SpanTimes(slow_step_factor),
            self.step_times,
            self.workload,
            RegularPhases(),
            hangs=deque(maxlen=8),
            memory=self._memory,
        )
        self._detectors = [
            policy.detector(context)
            for policy in POLICIES.values()
            if policy.detector and issubclass(policy.detector, Detector)
        ]
        (self._hangs,) = (found for found in self._detectors if isinstance(found, HangDetector))
        self._wait = StackWait()
        self._open, self._loading_share = NO_ROWS, 0.0
        self._ending: Ending | None = None
        self._last_step: int | None = None

    @property
    def stack_needs(self) -> StackNeeds:
        needs, spans = self._hangs.stack_needs, self._open
        old = spans["name"][spans["end_ns"] - spans["start_ns"] > _LOADING_NS].tolist()
        is_loading = any(span_role[name] == Role.LOADING.value for name in old)
        return needs._replace(
            until_ns=max(needs.until_ns, self._wait.needed_ns),
            awaits_data=is_loading or self._loading_share > _LOADING_SHARE,
        )

    @property
    def undecided_ns(self) -> int:
        """When the first began of what may yet become an incident."""
        return self._wait.earliest_ns

    def see(self, batch: Batch, shipment: Shipment, elapsed_ns: int) -> None:
        """Call with every batch."""
        self._stacks.see(batch.rows)
        self._hangs.see(batch, shipment, elapsed_ns)
        self._ending = shipment.ending
        if shipment.watermark_ns is not None:
            self._open = batch.open_spans

    def start_over(self) -> None:
        """During a pause, or after a change of the clock."""
        self._memory.start_over()
        for detector in self._detectors:
            detector.start_over()

    def check(self, news: News) -> None:
        """Adds the incidents, the hang and the latest stacks to the digest."""
        digest = news.digest
        self._memory.add(digest, news.parts)
        found = [item for detector in self._detectors for item in detector.check(news)]
        digest.incidents += self._wait.release(found, news)
        self._last_step = digest.steps[-1].number if digest.steps else self._last_step
        if news.is_final and self._ending:
            stacks = self._stacks.latest(self._hangs.tid)
            hang, growth = self._hangs.unsurvived, self._memory.host_growth()
            digest.ending = completed(self._ending, self._last_step, hang, stacks, growth)
        if not news.is_final:
            digest.hang, digest.is_moving = self._hangs.current, self._hangs.is_moving
        if self._stacks.has_news:
            digest.stacks, self._stacks.has_news = self._stacks.latest(self._hangs.tid), False
        if period_ns := digest.end_ns - digest.start_ns:
            loading_ns = most_on_a_device(digest.tables, "idle", "data_loading:")
            self._loading_share += (min(loading_ns / period_ns, 1) - self._loading_share) / 2
