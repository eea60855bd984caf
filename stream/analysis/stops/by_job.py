"""Gives each process to the job whose hangs and crashes it shares."""

from ...model.digest import Digest
from ...model.incident import Incident
from ...model.process import Process
from ..ranks.rank_stacks import RankStacks
from .crashes import Evidence, describe_crash
from .job_stops import JobStops
from .origins import Failure

_MOST_ENDED = 16


class StopsByJob:
    def __init__(self, stacks: RankStacks) -> None:
        self._stacks = stacks
        self._jobs: dict[str, JobStops] = {}
        self._places: dict[Process, tuple[str, int] | None] = {}

    def of(self, process: Process) -> JobStops | None:
        job = self._jobs.get(process.job)
        return job if job and job.ranks.get(process.rank) is process else None

    def add(
        self, process: Process, digest: Digest, is_final: bool
    ) -> list[tuple[Process, Incident]]:
        """Returns the crashes that can now be told."""
        # A rank counts as a helper until its first op. Unlike a launcher, it tells of its calls.
        is_rank = (process.world_size or 0) > 1 and not (process.helper and not digest.calls)
        place = (process.job, process.rank) if is_rank else None
        before, self._places[process] = self._places.get(process), place
        crashes = []
        if before and before != place and (left := self._jobs.get(before[0])):
            left.leave(process, before[1])
            crashes += left.take_crash()
        if is_rank and (job := self._job_named(process.job)).admits(process):
            if job.is_restart(process):
                crashes += job.take_crash(at_once=True)
                job.start_over()
            job.add(process, digest, is_final)
            crashes += job.take_crash()
        elif digest.ending:
            crashes.append(describe_crash([Failure(process, digest.ending)], Evidence({})))
        return crashes

    def forget(self, process: Process) -> None:
        self._places.pop(process, None)

    def _job_named(self, name: str) -> JobStops:
        if name not in self._jobs:
            for ended in [key for key, job in self._jobs.items() if job.is_over][:-_MOST_ENDED]:
                del self._jobs[ended]
            self._jobs[name] = JobStops(self._stacks)
        return self._jobs[name]
