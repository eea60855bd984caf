"""Puts the stacks that were seen on the lanes of one process, until they are shipped. No I/O."""

from collections.abc import Iterable, Mapping

import numpy as np

from ....stream.model.frames import frames_of, line_of
from ....stream.model.kinds import CALLS, SPANS
from ....stream.model.losses import UNCOUNTED, Loss, merge_losses
from ....stream.model.process import MAX_LANE_NAMES, Process
from ....stream.model.rows import Rows
from ....stream.model.stacks import STAGE, THREAD_LANES, WORKER, WORKER_LANES, Sample, stack_rows
from .formats import SeenStack, Thread

MAX_HELD = 1 << 14
_LONGEST_JOIN_NS = 500_000_000  # between two recordings
_CLOCK_STEP_NS = 30 * 10**9  # a stack that is further ahead or behind tells of one
_UNKNOWN_TIDS = 1 << 22  # above any real one
_WORK = SPANS | CALLS


class StackLanes:
    def __init__(self, process: Process, tids: Mapping[int, int]) -> None:
        """`tids` are by Python's ident, for a Python that does not know them itself."""
        self._process, self._tids = process, tids
        self._working = {process.pid}  # the threads that have run an op or called CUDA
        self._last: dict[int, Sample] = {}  # of each lane
        self._held: list[Sample] = []
        self._losses: list[Loss] = []

    def note_work(self, rows: Rows) -> None:
        if len(rows):
            tids = rows["tid"][rows.is_kind(_WORK)]
            if len(self._working) > MAX_LANE_NAMES:
                self._working, self._last = {self._process.pid}, {}
            self._working.update(tids[np.diff(tids, prepend=-1) != 0].tolist())

    def add(self, seen: Iterable[SeenStack], hz: int) -> None:
        """Of the threads that matter. Most others are a library's, and wait all their lives."""
        for thread, start_ns, end_ns, stack in seen:
            tid, name = self._identify(thread)
            if tid in self._working or line_of(stack).is_users:
                self._hold(Sample(THREAD_LANES + tid, start_ns, end_ns, stack, hz), f"{name} stack")

    def add_worker(self, number: int, seen: Iterable[SeenStack], hz: int) -> bool:
        """Returns whether it is a DataLoader worker at all. One that has no task is left out."""
        is_worker = False
        for _, start_ns, end_ns, stack in seen:
            functions = [frame.function.rpartition(".")[2] for frame in frames_of(stack)]
            if "_worker_loop" in functions:
                is_worker = True
                if functions[functions.index("_worker_loop") + 1 :][:1] != ["get"]:
                    sample = Sample(WORKER_LANES + number, start_ns, end_ns, stack, hz)
                    self._hold(sample, f"{WORKER} {number}", joins=False)
        return is_worker

    def _identify(self, thread: Thread) -> tuple[int, str]:
        process = self._process
        tid = thread.tid or self._tids.get(thread.ident, 0)
        if not 0 < tid < _UNKNOWN_TIDS:
            unknown = _UNKNOWN_TIDS + (thread.ident >> 12) % _UNKNOWN_TIDS
            tid = process.pid if thread.name == "MainThread" else unknown
        known = "MainThread" if tid == process.pid else process.thread_names.get((process.pid, tid))
        return tid, known or thread.name or f"thread {tid}"

    def _hold(self, sample: Sample, lane_name: str, joins: bool = True) -> None:
        """Recordings are joined. They part by a sample or two, or overlap, and long under load."""
        process, last = self._process, self._last.get(sample.lane)
        if last and -_CLOCK_STEP_NS < (gap_ns := sample.start_ns - last.end_ns) < _LONGEST_JOIN_NS:
            fills_gap = gap_ns and joins and sample.hz
            if gap_ns < 0 or (fills_gap and sample.stack == last.stack):
                sample = sample._replace(start_ns=last.end_ns)
            elif fills_gap:  # as within a recording, no stack begins before it was seen
                self._append(last._replace(start_ns=last.end_ns, end_ns=sample.start_ns))
        if process.thread_names.get((process.pid, sample.lane)) != lane_name:
            process.name_thread(process.pid, sample.lane, lane_name)
        if sample.start_ns < sample.end_ns:
            self._append(sample)

    def _append(self, sample: Sample) -> None:
        if len(self._last) > MAX_LANE_NAMES:
            self._last.clear()
        self._last[sample.lane] = sample
        if len(self._held) < MAX_HELD:
            self._held.append(sample)
        else:
            self._lose("backlog_full", 1, sample.start_ns, sample.end_ns)

    def declare_gap(self, start_ns: int, end_ns: int) -> None:
        self._lose("sampler_failed", UNCOUNTED, start_ns, end_ns)

    def _lose(self, reason: str, count: int, start_ns: int, end_ns: int) -> None:
        self._losses = [
            *merge_losses([*self._losses, Loss(STAGE, reason, count, start_ns, end_ns)])
        ]

    def take(self, clock_ns: int) -> tuple[Rows, list[Loss]]:
        """What comes after `clock_ns` stays, so that no stack arrives before the ops in it."""
        held, losses, self._held, self._losses = self._held, self._losses, [], []
        due = []
        for sample in held:
            if clock_ns < sample.end_ns < clock_ns + _CLOCK_STEP_NS:
                self._held.append(sample._replace(start_ns=max(sample.start_ns, clock_ns)))
                sample = sample._replace(end_ns=clock_ns)
            if sample.start_ns < sample.end_ns:
                due.append(sample)
        return stack_rows(self._process.pid, due), losses
