"""Tells the runs in a folder apart."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..model.process import Process


@dataclass(eq=False)
class Run:
    """One launch of a job: its ranks and their helpers, on any number of hosts."""

    start_ns: int
    end_ns: int
    number: int = 0  # from 1, in order of time
    processes: list[Process] = field(default_factory=list)
    _ranks: dict[int, Process] = field(default_factory=dict)

    @property
    def first(self) -> Process:
        """The process that stands for it."""
        return min(self.processes, key=lambda one: (one.helper, one.rank))

    def ids(self) -> set[str]:
        return {one for process in self.processes for one in process.trace_ids.values()}

    def admits(self, process: Process, start_ns: int) -> bool:
        """Not if it has that rank already, and has ended or was traced under another ID."""
        known = self._ranks.get(process.rank)
        if (
            process.helper
            or known is None
            or (known.host, known.pid) == (process.host, process.pid)
        ):
            is_repeat = known and not process.helper and known.started_ns == process.started_ns
            return not is_repeat
        return start_ns < self.end_ns and known.trace_ids == process.trace_ids

    def add(self, process: Process, start_ns: int, end_ns: int) -> None:
        self.start_ns, self.end_ns = min(self.start_ns, start_ns), max(self.end_ns, end_ns)
        self.processes.append(process)
        if not process.helper:
            self._ranks.setdefault(process.rank, process)


def runs_of(periods: Mapping[Process, tuple[int, int]]) -> list[Run]:
    by_job: dict[str, list[Run]] = {}
    # Helpers last, since a launcher starts before the ranks that tell the runs apart.
    for process in sorted(periods, key=lambda one: (one.helper, periods[one], one.key)):
        start_ns, end_ns = periods[process]
        runs = by_job.setdefault(process.job or process.trace_ids.get("group_trace_id", ""), [])
        fitting = [
            one
            for one in runs[::-1][: None if process.helper else 8]
            if one.admits(process, start_ns)
        ]
        # Only a run that is going on, or the latest, can be joined.
        fitting = [one for one in fitting if one is runs[-1] or start_ns <= one.end_ns]
        if not fitting:
            runs.append(Run(start_ns, end_ns))
        run = min(
            fitting or runs[-1:],
            key=lambda one: max(one.start_ns - end_ns, start_ns - one.end_ns, 0),
        )
        run.add(process, start_ns, end_ns)
    found = sorted((run for runs in by_job.values() for run in runs), key=lambda one: one.start_ns)
    for number, run in enumerate(found, 1):
        run.number = number
    return found
