"""The findings that concern a whole session: its incidents, and how its ranks compare."""

from collections import deque
from typing import Any

from ..model.batch import Batch
from ..model.digest import Incident
from ..model.process import Process
from .stragglers import Job

MAX_INCIDENTS = 256
MAX_ENDED_JOBS = 16
_RANKS_NAMED = 16


class Answers:
    def __init__(self) -> None:
        self.incidents: deque[dict[str, Any]] = deque(maxlen=MAX_INCIDENTS)
        self.incident_count = 0
        self.jobs: dict[str, Job] = {}

    def add(self, batch: Batch) -> list[dict[str, Any]]:
        """Returns the incidents that are new."""
        process, digest = batch.process, batch.digest
        if digest is None:
            return []
        job, news = self._job_of(process), [(process, one) for one in digest.incidents]
        if job:
            job.add(process, digest)
            if batch.final:
                job.living.discard(process)
            for one in job.judge(at_once=batch.final):
                named = next((peer for peer in job.living if peer.rank == one.rank), process)
                at_ns = batch.clock_ns
                news.append((named, Incident("straggler", at_ns, at_ns, one.text, one._asdict())))
        described = [self._describe(*one, job) for one in news]
        self.incidents += described
        return described

    def _job_of(self, process: Process) -> Job | None:
        if (process.world_size or 0) < 2:
            return None
        job = self.jobs.get(process.job)
        if job is not None and process in job.living:
            return job
        if process.helper:
            return None
        # A rank that is there already has been restarted, and counts from the beginning again.
        if job is None or (process.rank in job.ranks and not job.living):
            ended = [key for key, one in self.jobs.items() if not one.living]
            for key in ended[:-MAX_ENDED_JOBS]:
                del self.jobs[key]
            job = self.jobs[process.job] = Job()
        if any(peer.rank == process.rank for peer in job.living):
            return None
        job.living.add(process)
        return job

    def _describe(self, process: Process, incident: Incident, job: Job | None) -> dict[str, Any]:
        self.incident_count += 1
        described: dict[str, Any] = incident._asdict() | {
            "id": self.incident_count,
            "process": process.key,
            "pid": process.pid,
            "host": process.host,
            "rank": incident.details["rank"] if incident.type == "straggler" else process.rank,
        }
        if job and incident.type == "hang" and (found := job.absentees(process.rank)):
            ranks = ", ".join(map(str, found["absent"][:_RANKS_NAMED]))
            more = ", …" * (len(found["absent"]) > _RANKS_NAMED)
            described["details"] = incident.details | found
            described["text"] += (
                f"; rank{'s' * (len(found['absent']) > 1)} {ranks}{more} never entered "
                f"its {found['collective']}{' (inferred)' * found['inferred']}"
            )
        return described
