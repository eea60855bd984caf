"""The incidents of a whole session, with those that are found from digests and across ranks."""

import bisect
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from ...model.batch import Batch
from ...model.digest import Digest
from ...model.incident import Incident, ReportedIncident
from ...model.process import Process
from ...model.rows import FOREVER
from ..ranks.job import Job
from ..ranks.rank_stacks import MAX_GROUPS, RankStacks
from .base import DigestDetector
from .policy import POLICIES, policy_of, subject_of
from .shared_causes import SharedCauses, waits_for_ranks
from .slowdowns import SlowdownDetector

MAX_INCIDENTS = 256
MAX_ENDED_JOBS = 16
_RANKS_NAMED = 16


class _Followed:
    """What is kept of a living process."""

    def __init__(self) -> None:
        self.detectors = [
            policy.detector()
            for policy in POLICIES.values()
            if policy.detector and issubclass(policy.detector, DigestDetector)
        ]
        self.job: Job | None = None
        self._retold = 0  # how many of its recorded incidents

    def with_recorded(
        self, recorded: list[Incident], found: list[Incident], now_ns: int
    ) -> tuple[list[Incident], list[Incident]]:
        """What was said live, to be said again, and what its files show of other things."""
        first = self._retold
        self._retold = bisect.bisect_right(recorded, now_ns, first, key=lambda said: said.end_ns)
        unsaid = [new for new in found if not any(_is_same(new, said) for said in recorded)]
        return recorded[first : self._retold], unsaid


class IncidentTracker:
    def __init__(self) -> None:
        self.incidents: deque[ReportedIncident] = deque(maxlen=MAX_INCIDENTS)
        self.jobs: dict[str, Job] = {}
        self.ranks = RankStacks()
        self._shared = WeakKeyDictionary[Job, SharedCauses]()
        self._waiting: set[Process] = set()  # long, for other ranks
        self._numbers = itertools.count(1)
        self._followed: defaultdict[Process, _Followed] = defaultdict(_Followed)

    def add(self, batch: Batch) -> list[ReportedIncident]:
        """Returns the incidents that are new."""
        process, digest, job = batch.process, batch.digest, None
        retold: list[Incident] = []
        found: list[Incident] = []
        if digest:
            followed = self._followed[process]
            self.ranks.add(process, digest)
            found += digest.incidents
            for detector in followed.detectors:
                found += detector.check(digest, batch.final)
            now_ns = FOREVER if batch.final else digest.end_ns
            found = [new for new in found if new.type not in process.retold_types]
            retold, found = followed.with_recorded(process.recorded, found, now_ns)
            if job := self._job_of(process):
                job.add(process, digest)
                if followed.job and followed.job is not job:  # it has learned its job's name
                    followed.job.living.discard(process)
                followed.job = job
        if batch.final:
            self._forget(process)
        if job and digest:
            found = self._once_for_the_job(job, process, digest, retold, found)
        news = [(process, incident) for incident in (*retold, *found)]
        if job and digest:
            news += _stragglers(job, digest.end_ns, batch.final)
        described = [self._describe(owner, incident, job) for owner, incident in news]
        self.incidents += described
        return described

    def _once_for_the_job(
        self,
        job: Job,
        process: Process,
        digest: Digest,
        retold: list[Incident],
        found: list[Incident],
    ) -> list[Incident]:
        shared = self._shared.setdefault(job, SharedCauses())
        for incident in retold:
            shared.note_told(process, incident)
        found = [_with_absentees(new, process, job) if new.type == "hang" else new for new in found]
        passed = shared.add(process, found, digest)
        # Every sink reads the digest after this, so none shows a hang that is excused.
        if is_excused := self._waits_for_progress(job, process):
            digest.hang = None
            del self.ranks.hangs[process]
        return passed + shared.release(process, digest.end_ns, job.living, "hang" * is_excused)

    def _waits_for_progress(self, job: Job, process: Process) -> bool:
        """Whether this rank, if it hangs, waits for one that is at work."""
        self._waiting.discard(process)
        if not (hang := self.ranks.hangs.get(process)) or hang.details.get("cause") == "silent":
            return False
        absent = (job.absentees(process.rank) or {}).get("absent", ())
        if not (absent or waits_for_ranks(hang)):
            return False
        self._waiting.add(process)
        # An absent rank may itself be waiting, in another group.
        awaited = {peer for peer in job.living if peer.rank in absent} - self._waiting
        moving = self.ranks.moving
        if not (awaited <= moving and not moving.isdisjoint(job.living)):
            return False
        ranks = {peer.rank for peer in job.living}
        return ranks.issuperset(absent)

    def _forget(self, process: Process) -> None:
        self.ranks.forget(process)
        self._waiting.discard(process)
        if (followed := self._followed.pop(process, None)) and followed.job:
            followed.job.living.discard(process)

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
            ended = [name for name, other in self.jobs.items() if not other.living]
            for name in ended[:-MAX_ENDED_JOBS]:
                del self.jobs[name]
            job = self.jobs[process.job] = Job()
        if any(peer.rank == process.rank for peer in job.living):
            return None
        job.forget_calls(process.rank)
        job.living.add(process)
        return job

    def _describe(self, process: Process, incident: Incident, job: Job | None) -> ReportedIncident:
        if job and incident.type == "hang" and "ranks" not in incident.details:
            incident = self._with_other_ranks(_with_absentees(incident, process, job), process, job)
        return describe_incident(process, incident, next(self._numbers))

    def _with_other_ranks(self, hang: Incident, process: Process, job: Job) -> Incident:
        stuck, text = self._stuck_in(job), ""
        if not (groups := self.ranks.groups(job.living, stuck, MAX_GROUPS, threads=1)):
            return hang
        if stuck and process not in stuck and (line := self.ranks.line(stuck[0])):
            text = f"; rank {stuck[0].rank} is at {line.in_words}"
        return hang.extended(text, ranks=groups)

    def _stuck_in(self, job: Job) -> list[Process]:
        """While the job hangs, the ranks that the others wait for."""
        hung = (process.rank for process in job.living if process in self.ranks.hangs)
        found = next(filter(None, map(job.absentees, itertools.islice(hung, _RANKS_NAMED))), None)
        return self.ranks.stuck(job.living, set(found["absent"]) if found else ())

    def stuck(self) -> list[Process]:
        """Of all jobs. A process that hangs alone is one of them."""
        jobs = [job for job in self.jobs.values() if not job.living.isdisjoint(self.ranks.hangs)]
        in_jobs = {process for job in jobs for process in job.living}
        alone = [hung for hung in self.ranks.hangs if hung not in in_jobs and not hung.helper]
        return alone + [process for job in jobs for process in self._stuck_in(job)]

    def slowdown_ratios(self) -> Iterator[tuple[Process, float]]:
        """Of the slowdowns that are going on."""
        for process, followed in self._followed.items():
            for detector in followed.detectors:
                if isinstance(detector, SlowdownDetector) and detector.ratio is not None:
                    yield process, detector.ratio


def _stragglers(job: Job, at_ns: int, at_once: bool) -> Iterator[tuple[Process, Incident]]:
    """Those that are new, but for any whose files have what was said of it live."""
    for late in job.judge(at_once):
        named = job.ranks[late.rank].process
        if "straggler" not in named.retold_types | {said.type for said in named.recorded}:
            yield named, Incident("straggler", at_ns, at_ns, late.text, late.details)


def _with_absentees(hang: Incident, process: Process, job: Job) -> Incident:
    if "absent" in hang.details or not (found := job.absentees(process.rank)):
        return hang
    absent = found["absent"]
    ranks = ", ".join(map(str, absent[:_RANKS_NAMED])) + ", …" * (len(absent) > _RANKS_NAMED)
    text = f"; rank{'s' * (len(absent) > 1)} {ranks} never entered its {found['collective']}"
    return hang.extended(text + " (inferred)" * found["inferred"], **found)


def describe_incident(process: Process, incident: Incident, number: int) -> ReportedIncident:
    rank = incident.details.get("rank", -1) if policy_of(incident.type).is_of_job else process.rank
    return ReportedIncident(*incident, number, process.key, process.pid, process.host, rank)


def _is_same(found: Incident, said: Incident) -> bool:
    overlaps = found.start_ns < said.end_ns and said.start_ns < found.end_ns
    return subject_of(found) == subject_of(said) and (overlaps or found.start_ns == said.start_ns)
