"""The findings that concern a whole session: its incidents, and how its ranks compare."""

import bisect
import itertools
from collections import deque

from ...model.batch import Batch
from ...model.digest import Digest
from ...model.incident import Incident, ReportedIncident
from ...model.process import Process
from ...model.rows import FOREVER
from ..ranks.rank_stacks import MAX_GROUPS, RankStacks
from ..ranks.stragglers import Job
from .slowdowns import SlowdownDetector

MAX_INCIDENTS = 256
MAX_ENDED_JOBS = 16
_RANKS_NAMED = 16


class IncidentTracker:
    def __init__(self) -> None:
        self.incidents: deque[ReportedIncident] = deque(maxlen=MAX_INCIDENTS)
        self.incident_count = 0
        self.jobs: dict[str, Job] = {}
        self.slowdowns: dict[Process, SlowdownDetector] = {}  # of living processes with steps
        self.ranks = RankStacks()
        self._joined: dict[Process, Job] = {}
        self._retold: dict[Process, int] = {}  # how many of its recorded incidents

    def add(self, batch: Batch) -> list[ReportedIncident]:
        """Returns the incidents that are new."""
        process, digest = batch.process, batch.digest
        if batch.final:
            self.ranks.forget(process)
        elif digest:
            self.ranks.add(process, digest)
        if digest is None:
            if batch.final:
                self.slowdowns.pop(process, None)
                self._retold.pop(process, None)
                if process in self._joined:
                    self._joined.pop(process).living.discard(process)
            return []
        found = digest.incidents + self._slowdowns(process, digest, batch.final)
        if process.recorded:
            found = self._with_recorded(process, found, FOREVER if batch.final else digest.end_ns)
        job, news = self._job_of(process), [(process, one) for one in found]
        if batch.final and not job and process in self._joined:
            self._joined.pop(process).living.discard(process)
        if job:
            job.add(process, digest)
            if (
                before := self._joined.pop(process, job)
            ) is not job:  # it has learned its job's name
                before.living.discard(process)
            if batch.final:
                job.living.discard(process)
            else:
                self._joined[process] = job
            for one in job.judge(at_once=batch.final):
                named = next((peer for peer in job.living if peer.rank == one.rank), process)
                at_ns = batch.clock_ns
                news.append((named, Incident("straggler", at_ns, at_ns, one.text, one.details)))
        described = [self._describe(*one, job) for one in news]
        self.incidents += described
        return described

    def _slowdowns(self, process: Process, digest: Digest, final: bool) -> list[Incident]:
        if digest.steps and process not in self.slowdowns:
            self.slowdowns[process] = SlowdownDetector()
        detector = self.slowdowns.pop(process, None) if final else self.slowdowns.get(process)
        return detector.add(digest, final) if detector else []

    def _with_recorded(
        self, process: Process, found: list[Incident], now_ns: int
    ) -> list[Incident]:
        """What was said live is said again, in place of what its files show of the same thing."""
        first, recorded = self._retold.pop(process, 0), process.recorded
        last = bisect.bisect_right(recorded, now_ns, first, key=lambda one: one.end_ns)
        if now_ns != FOREVER:
            self._retold[process] = last
        return recorded[first:last] + [
            one for one in found if not any(_is_same(one, said) for said in recorded)
        ]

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
        job.forget_calls(process.rank)
        job.living.add(process)
        return job

    def _describe(self, process: Process, incident: Incident, job: Job | None) -> ReportedIncident:
        self.incident_count += 1
        described = describe_incident(process, incident, self.incident_count)
        is_open = incident.type == "hang" and "absent" not in incident.details
        if job and is_open and (found := job.absentees(process.rank)):
            ranks = ", ".join(map(str, found["absent"][:_RANKS_NAMED]))
            more = ", …" * (len(found["absent"]) > _RANKS_NAMED)
            described.details = incident.details | found
            described.text += (
                f"; rank{'s' * (len(found['absent']) > 1)} {ranks}{more} never entered "
                f"its {found['collective']}{' (inferred)' * found['inferred']}"
            )
        if job and is_open and "ranks" not in incident.details:
            self._add_other_ranks(described, process, job)
        return described

    def _add_other_ranks(self, hang: ReportedIncident, process: Process, job: Job) -> None:
        stuck = self.stuck_in(job)
        if not (groups := self.ranks.groups(job.living, stuck, MAX_GROUPS, threads=1)):
            return
        hang.details = hang.details | {"ranks": groups}
        if stuck and process not in stuck and (line := self.ranks.line(stuck[0])):
            hang.text += f"; rank {stuck[0].rank} is at {line.in_words}"

    def stuck_in(self, job: Job) -> list[Process]:
        """While the job hangs, the ranks that the others wait for."""
        hung = (one.rank for one in job.living if one in self.ranks.hangs)
        found = next(filter(None, map(job.absentees, itertools.islice(hung, _RANKS_NAMED))), None)
        return self.ranks.stuck(job.living, set(found["absent"]) if found else ())

    def stuck(self) -> list[Process]:
        """Of all jobs. A process that hangs alone is one of them."""
        jobs = [job for job in self.jobs.values() if not job.living.isdisjoint(self.ranks.hangs)]
        alone = [one for one in self.ranks.hangs if not any(one in job.living for job in jobs)]
        return [one for one in alone if not one.helper] + [
            one for job in jobs for one in self.stuck_in(job)
        ]


def describe_incident(process: Process, incident: Incident, number: int) -> ReportedIncident:
    rank = incident.details.get("rank", -1) if incident.type == "straggler" else process.rank
    return ReportedIncident(*incident, number, process.key, process.pid, process.host, rank)


def _is_same(one: Incident, other: Incident) -> bool:
    is_alike = one.type.removesuffix("_ended") == other.type.removesuffix("_ended")
    return is_alike and (
        one.start_ns == other.start_ns
        or (one.start_ns < other.end_ns and other.start_ns < one.end_ns)
    )
