"""Tells the runs in a folder apart."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from ..model.process import Process

_SIDE_BY_SIDE = 8  # runs of one name that can be told apart while they all go on


@dataclass(eq=False)
class Run:
    """One launch of a job: its ranks and their helpers, on any number of hosts."""

    start_ns: int
    end_ns: int
    number: int = 0  # from 1, in order of time
    processes: list[Process] = field(default_factory=list)
    is_unfinished: bool = False  # the ending of one of its ranks is not recorded
    is_being_recorded: bool = False
    _ranks: dict[int, Process] = field(default_factory=dict)

    @property
    def first(self) -> Process:
        """The process that stands for it."""
        return min(self.processes, key=lambda one: (one.helper, one.rank))

    def ids(self) -> set[str]:
        return {one for process in self.processes for one in process.trace_ids.values()}

    def admits(self, process: Process, start_ns: int) -> bool:
        """Whether a rank of the same job is part of this run, and not of the next."""
        known = self._ranks.get(process.rank)
        if known is None:  # files from elsewhere name no job, and their clocks can differ
            return start_ns <= self.end_ns or (
                not process.job and process.world_size == self.first.world_size
            )
        if (known.host, known.pid) == (process.host, process.pid):  # another window, or a repeat
            return known.started_ns != process.started_ns
        return start_ns < self.end_ns and known.trace_ids == process.trace_ids

    def add(self, process: Process, start_ns: int, end_ns: int) -> None:
        self.processes.append(process)
        # A launcher that restarts its ranks outlasts their run.
        if not process.helper or not self._ranks:
            self.start_ns, self.end_ns = min(self.start_ns, start_ns), max(self.end_ns, end_ns)
        if not process.helper:
            self._ranks.setdefault(process.rank, process)


def unfinished_text(number: int, is_being_recorded: bool) -> str:
    if is_being_recorded:
        return f"Run {number} is unfinished: it is still being recorded."
    return f"Run {number} is unfinished: no ending was recorded, so its last part may be missing."


def _job_of(process: Process) -> str:
    return process.job or process.trace_ids.get("group_trace_id", "")


def runs_of(
    periods: Mapping[Process, tuple[int, int]],
    unfinished: Container[Process] = (),
    being_recorded: Container[Process] = (),
) -> list[Run]:
    by_job: dict[str, list[Run]] = {}
    by_id: dict[str, list[Run]] = {}
    # Helpers last, since a launcher starts before the ranks that tell the runs apart.
    for process in sorted(periods, key=lambda one: (one.helper, periods[one], one.key)):
        start_ns, end_ns = periods[process]
        runs = by_job.setdefault(_job_of(process), [])
        same_agent = by_id.setdefault(process.trace_ids.get("trace_id", ""), [])
        if not process.helper:
            fitting = [one for one in runs[-_SIDE_BY_SIDE:] if one.admits(process, start_ns)]
            fitting = [one for one in fitting if one is runs[-1] or start_ns <= one.end_ns]
        elif not (fitting := runs):  # a launcher does not know the name that it gives its job
            fitting = [one for one in same_agent if start_ns <= one.start_ns <= end_ns]
        if not fitting:
            runs.append(Run(start_ns, end_ns))
            same_agent.append(runs[-1])
        nearest = min(
            fitting or runs[-1:],
            key=lambda one: max(one.start_ns - end_ns, start_ns - one.end_ns, 0),
        )
        nearest.add(process, start_ns, end_ns)
    found = sorted((run for runs in by_job.values() for run in runs), key=lambda one: one.start_ns)
    for number, run in enumerate(found, 1):
        ranks = [process for process in run.processes if not process.helper] or run.processes
        run.number = number
        run.is_unfinished = any(process in unfinished for process in ranks)
        run.is_being_recorded = any(process in being_recorded for process in ranks)
    return found
