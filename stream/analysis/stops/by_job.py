"""Gives each process to the job whose hangs and crashes it shares."""

from ...model.digest import Digest
from ...model.incident import Incident
from ...model.process import Process
from ..ranks.rank_stacks import RankStacks
from .crashes import Evidence, Failure, describe_crash
from .job_stops import JobStops

_MOST_ENDED = 16


class StopsByJob:
    def __init__(self, stacks: RankStacks) -> None:
        self._stacks = stacks
        self._jobs: dict[str, JobStops] = {}
        self._places: dict[Process, tuple[str, int]] = {}

    def of(self, process: Process) -> JobStops | None:
        job = self._jobs.get(process.job)
        return job if job and job.ranks.get(process.rank) is process else None

    def add(
        self, process: Process, digest: Digest, is_final: bool
    ) -> list[tuple[Process, Incident]]:
        """Returns the crashes that can now be told."""
        place = process.job, process.rank
        if (before := self._places.setdefault(process, place)) != place:
            self._places[process] = place
            if before[0] in self._jobs:
                self._jobs[before[0]].leave(process)
        if (process.world_size or 0) > 1 and (job := self._job_named(process.job)).admits(process):
            job.add(process, digest, is_final)
            return [crash] if (crash := job.take_crash()) else []
        if not digest.ending:
            return []
        return [describe_crash([Failure(process, digest.ending)], Evidence({}))]

    def forget(self, process: Process) -> None:
        self._places.pop(process, None)

    def _job_named(self, name: str) -> JobStops:
        if name not in self._jobs:
            for ended in [key for key, job in self._jobs.items() if job.is_over][:-_MOST_ENDED]:
                del self._jobs[ended]
            self._jobs[name] = JobStops(self._stacks)
        return self._jobs[name]
