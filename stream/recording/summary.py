"""The answers for a selection, from which the page, `top`, `report` and `diff` are made."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ..analysis.ranks.job_summary import JobSummary
from ..model.digest import Tables
from ..model.incident import ReportedIncident
from ..model.losses import Dropped, LeftOut
from ..model.periods import shared
from ..model.process import Process
from ..wire.store.tables import Minutes, Steps
from .goodput import TotalGoodput
from .runs import Run


@dataclass(eq=False)
class ProcessSummary:
    """Of one process."""

    tables: Tables = field(default_factory=dict)  # as they are shown
    steps: Steps = field(default_factory=Steps)  # all of them, or none
    steps_left: Steps = field(default_factory=Steps)  # to list, also if some are gone
    periods: Minutes = field(default_factory=Minutes)  # its steps, or else its minutes
    in_steps: Tables = field(default_factory=dict)  # what `counted_steps` whole steps launched
    counted_steps: int = 0
    lines_ns: tuple[int, int] | None = None  # the stretch of its lines, if far from the rest's


def ranks_among(processes: dict[Process, ProcessSummary]) -> list[ProcessSummary]:
    return [one for process, one in processes.items() if not process.helper] or [
        *processes.values()
    ]


@dataclass
class Summary:
    processes: dict[Process, ProcessSummary]
    runs: list[Run]
    period: tuple[int, int]
    activities: int
    dropped: list[Dropped]
    incidents: list[ReportedIncident]
    jobs: list[tuple[Run | None, JobSummary]]
    is_exact: bool = True  # False if it rests on summaries alone
    left_out: list[LeftOut] = field(default_factory=list)
    goodput: TotalGoodput | None = None  # None if nothing trains

    @property
    def simulated(self) -> bool:
        return any(process.simulated for process in self.processes)

    def stopped_ns(self, processes: Collection[Process]) -> int:
        """For how long their job hung, or stood still before its crash and while it was ended."""
        keys = {process.key for process in processes}
        own = [incident for incident in self.incidents if incident.process in keys]
        ends = {told.start_ns: told.end_ns for told in own if told.type == "hang_ended"}
        runs = [run for run in self.runs if keys & {process.key for process in run.processes}]
        end_ns = max((run.end_ns for run in runs), default=self.period[1])
        stops = list(ends.items())
        for told in own:
            if told.type == "crash":
                steps = (self.processes[process].steps.ends for process in processes)
                stepped = (int(ns.max()) for ns in steps if len(ns))
                stops.append((min(told.start_ns, max(stepped, default=told.start_ns)), end_ns))
            elif told.type == "hang" and max(ends.values(), default=0) <= told.start_ns:
                stops.append((told.start_ns, end_ns))
        return sum(to_ns - from_ns for from_ns, to_ns in shared([self.period], stops))

    def of(self, run: Run) -> dict[Process, ProcessSummary]:
        members = set(run.processes)
        return {process: found for process, found in self.processes.items() if process in members}
