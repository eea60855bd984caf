"""Tells which runs have failed, and which run is the restart of which."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from ..model.incident import Incident
from ..model.interruption import BEGUN
from ..model.process import Process
from ..model.recorded import RecordedProcess
from ..model.rows import Period
from ..wire.store.tables import MINUTE_NS, Interruptions, Minutes
from .runs import Run

_QUICK_NS, _LONGEST_UNNAMED_NS = 2 * MINUTE_NS, 60 * MINUTE_NS
_RUNS_SEARCHED = 256
# A host and its port, a program and its launch, Slurm's number, or an ID. See config/ranks.py.
_MADE_UP = re.compile(r"|.+-([0-9]{4,5}|[0-9a-f]{6})|slurm-[0-9]+|.*[0-9a-f]{12}.*")
_SCRIPT = re.compile(r"\S+\.py\b|(?<= -m )\S+")
_ELASTIC = re.compile(r"torchrun|torch\.distributed\.(run|launch)")


@dataclass(eq=False)
class Attempt:
    """A run, with what goodput needs of it. Its first rank is its clock."""

    run: Run
    ranks: list[RecordedProcess]  # in order
    minutes: Minutes = field(default_factory=Minutes)
    interruptions: Interruptions = field(default_factory=Interruptions)
    of_others: Interruptions = field(default_factory=Interruptions)  # of a few more ranks
    incidents: list[tuple[RecordedProcess, Incident]] = field(default_factory=list)

    @property
    def clock(self) -> RecordedProcess:
        return self.ranks[0]

    @property
    def start_ns(self) -> int:
        """A run's own start is when its collector was loaded, well into its imports."""
        both = self.interruptions, self.of_others
        starts = (rows["start_ns"][rows["cause"] == BEGUN] for rows in both)
        return min(int(own.min(initial=self.run.start_ns)) for own in starts)

    @cached_property
    def crash(self) -> Incident | None:
        crashes = (incident for _, incident in self.incidents if incident.type == "crash")
        return min(crashes, key=lambda crash: crash.start_ns, default=None)

    @cached_property
    def stopped_ns(self) -> int:
        """When it failed, or else when it ended."""
        return min(crash.start_ns, self.run.end_ns) if (crash := self.crash) else self.run.end_ns

    @property
    def has_failed(self) -> bool:
        """One whose host has died has no incident, and no ending."""
        if self.crash or self.run.is_being_recorded:
            return bool(self.crash)
        return self.run.is_unfinished or any(not has_ended for _, has_ended in self.hangs())

    def hangs(self) -> list[tuple[Period, bool]]:
        """Each with whether it ended before its process did. A stuck request stops no steps."""
        found = []
        going_on: dict[RecordedProcess, int] = {}
        for recorded, incident in sorted(self.incidents, key=lambda own: own[1].end_ns):
            if incident.type == "hang" and incident.details.get("cause") != "span":
                going_on.setdefault(recorded, incident.start_ns)
            elif incident.type == "hang_ended" and recorded in going_on:
                found.append(((going_on.pop(recorded), incident.end_ns), True))
        return found + [((since_ns, own.end_ns), False) for own, since_ns in going_on.items()]

    @property
    def gpus(self) -> int:
        """Ranks that each see one GPU all call it 0."""
        by_host: dict[str, list[list[int]]] = {}
        for rank in self.ranks:
            if devices := rank.extent.gpus:
                by_host.setdefault(rank.process.host, []).append(devices)
        return sum(max(len(own), len(set().union(*own))) for own in by_host.values())


def jobs_among(attempts: list[Attempt], helpers: list[RecordedProcess]) -> list[list[Attempt]]:
    """Each job's runs, of which all but the last were restarted. Both are in order of time."""
    jobs: list[list[Attempt]] = []
    launchers = [helper for helper in helpers if _ELASTIC.search(helper.process.command)]
    for attempt in attempts:
        latest = sorted(jobs[-_RUNS_SEARCHED:], key=lambda job: -job[-1].run.start_ns)
        last = next((job for job in latest if _is_same_job(job[-1], attempt)), None)
        if last and (last[-1].has_failed or _is_relaunch(last[-1], attempt, launchers)):
            last.append(attempt)
        else:
            jobs.append([attempt])
    return jobs


def _is_same_job(earlier: Attempt, later: Attempt) -> bool:
    """A name that nobody has chosen says little, so then the command must fit too."""
    before, after = earlier.clock.process, later.clock.process
    if later.run.start_ns < min(earlier.stopped_ns, earlier.clock.end_ns):
        return False
    if not (_MADE_UP.fullmatch(before.job) and _MADE_UP.fullmatch(after.job)):
        return before.job == after.job
    is_soon = later.run.start_ns - earlier.run.end_ns < _LONGEST_UNNAMED_NS
    if before.job == after.job:
        return is_soon and _script_of(before) == _script_of(after)
    return is_soon and bool(before.command) and before.command == after.command


def _script_of(process: Process) -> str:
    return found[0] if (found := _SCRIPT.search(process.command)) else process.command


def _is_relaunch(earlier: Attempt, later: Attempt, launchers: list[RecordedProcess]) -> bool:
    """With no crash on record. Earlier releases recorded none, and no interruptions either."""
    first, end_ns, start_ns = earlier.clock.process, earlier.run.end_ns, later.run.start_ns
    # In an agent's own memory, no process has trace IDs.
    is_same_agent = first.trace_ids == later.clock.process.trace_ids
    if start_ns - end_ns > _QUICK_NS or not is_same_agent or not first.job:
        return False
    return not len(earlier.interruptions) or any(
        own.start_ns <= earlier.run.start_ns
        and start_ns < own.end_ns
        and own.process.trace_ids == first.trace_ids
        for own in launchers
    )
