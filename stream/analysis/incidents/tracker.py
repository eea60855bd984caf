"""The incidents of a whole session, with those that are found from digests and across ranks."""

import bisect
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from ...model.batch import Batch
from ...model.digest import Digest
from ...model.incident import Incident, ReportedIncident
from ...model.metadata import whole
from ...model.process import Process
from ...model.rows import FOREVER
from ..ranks.job import Job
from ..ranks.rank_stacks import MAX_GROUPS, RankStacks
from ..stops.by_job import StopsByJob
from ..stops.hang_verdict import ABSENT
from ..stops.job_stops import JobStops
from .base import DigestDetector
from .policy import POLICIES, policy_of, subject_of
from .shared_causes import SharedCauses, waits_for_ranks
from .slowdowns import SlowdownDetector

MAX_INCIDENTS = 256
MAX_ENDED_JOBS = 16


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
        self._stops = StopsByJob(self.ranks)
        self._numbers = itertools.count(1)
        self._followed: defaultdict[Process, _Followed] = defaultdict(_Followed)

    def add(self, batch: Batch) -> list[ReportedIncident]:
        """Returns the incidents that are new."""
        process, digest, job = batch.process, batch.digest, None
        retold: list[Incident] = []
        found: list[Incident] = []
        crashes: list[tuple[Process, Incident]] = []
        if digest:
            followed = self._followed[process]
            self.ranks.add(process, digest)
            crashes = self._stops.add(process, digest, batch.final)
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
        described = [self._describe(owner, incident, job) for owner, incident in news + crashes]
        if batch.final:
            self._stops.forget(process)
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
        if (stops := self._stops.of(process)) and stops.is_waiting(process.rank):
            found = [new.extended("", waits=True) if new.type == "hang" else new for new in found]
        passed = shared.add(process, found, digest)
        # Every sink reads the digest after this, so none shows a hang that is excused.
        if is_excused := self._waits_for_progress(job, process):
            digest.hang = None
            del self.ranks.hangs[process]
        return passed + shared.release(process, digest.end_ns, job.living, "hang" * is_excused)

    def _waits_for_progress(self, job: Job, process: Process) -> bool:
        """Whether this rank, if it hangs, waits for one that is at work."""
        hang, stops = self.ranks.hangs.get(process), self._stops.of(process)
        if not (hang and stops) or hang.details.get("cause") == "silent":
            return False
        if not (stops.is_waiting(process.rank) or waits_for_ranks(hang)):
            return False
        verdict, is_moving = stops.verdict, self.ranks.is_moving
        if verdict.culprits:
            awaited = (stops.ranks[rank] for rank in verdict.culprits)
            return verdict.fault == ABSENT and all(map(is_moving, awaited))
        return not verdict.text and any(map(is_moving, job.living))

    def _forget(self, process: Process) -> None:
        self.ranks.forget(process)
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
        if incident.type == "hang" and incident not in process.recorded:
            incident = self._with_verdict(incident, process, job)
        return describe_incident(process, incident, next(self._numbers))

    def _with_verdict(self, hang: Incident, process: Process, job: Job | None) -> Incident:
        if not (job and (stops := self._stops.of(process))):
            return hang.extended("", culprits=[process.rank])
        verdict, stuck = stops.verdict, self._stuck_in(job, stops)
        said = verdict.sentence(stops.whereabouts)
        if not said and stuck and process not in stuck and (line := self.ranks.line(stuck[0])):
            said = f"rank {stuck[0].rank} is at {line.in_words}"
        if groups := self.ranks.groups(job.living, stuck, MAX_GROUPS, threads=1):
            hang = hang.extended("", ranks=groups)
        hang = hang.extended(
            "", **verdict.details(said) | {"culprits": [own.rank for own in stuck]}
        )
        return _led_by(said, hang)

    def as_shown(self, process: Process, hang: Incident) -> Incident:
        """A rank's own hang that is going on, with its job's verdict as that now is."""
        stops = self._stops.of(process)
        return _led_by(stops.verdict.sentence(stops.whereabouts), hang) if stops else hang

    def _stuck_in(self, job: Job, stops: JobStops | None) -> list[Process]:
        """While the job hangs, the ranks that it goes back to. With no calls, by their stacks."""
        if stops and (stops.verdict.culprits or stops.verdict.text):
            return [stops.ranks[rank] for rank in stops.verdict.culprits]
        return self.ranks.stuck(job.living)

    def stuck(self) -> list[Process]:
        """Of all jobs. A process that hangs alone is one of them."""
        jobs = [job for job in self.jobs.values() if not job.living.isdisjoint(self.ranks.hangs)]
        in_jobs = {process for job in jobs for process in job.living}
        alone = [hung for hung in self.ranks.hangs if hung not in in_jobs and not hung.helper]
        stuck = (self._stuck_in(job, self._stops.of(next(iter(job.living)))) for job in jobs)
        return [*alone, *itertools.chain.from_iterable(stuck)]

    def slowdown_ratios(self) -> Iterator[tuple[Process, float]]:
        """Of the slowdowns that are going on."""
        for process, followed in self._followed.items():
            for detector in followed.detectors:
                if isinstance(detector, SlowdownDetector) and detector.ratio is not None:
                    yield process, detector.ratio


def _led_by(verdict: str, hang: Incident) -> Incident:
    length, _, own = hang.text.partition(": ")
    return hang._replace(text=f"{length}: {verdict}. In this rank, {own}") if verdict else hang


def _stragglers(job: Job, at_ns: int, at_once: bool) -> Iterator[tuple[Process, Incident]]:
    """Those that are new, but for any whose files have what was said of it live."""
    for late in job.judge(at_once):
        named = job.ranks[late.rank].process
        if "straggler" not in named.retold_types | {said.type for said in named.recorded}:
            yield named, Incident("straggler", at_ns, at_ns, late.text, late.details)


def describe_incident(process: Process, incident: Incident, number: int) -> ReportedIncident:
    pid, host, rank = process.pid, process.host, process.rank
    if policy_of(incident.type).is_of_job:
        named = incident.details  # of which a file can say anything
        pid, host = whole(named, "pid", pid), str(named.get("host", host))
        rank = whole(named, "rank", -1)
    return ReportedIncident(*incident, number, process.key, pid, host, rank)


def _is_same(found: Incident, said: Incident) -> bool:
    overlaps = found.start_ns < said.end_ns and said.start_ns < found.end_ns
    return subject_of(found) == subject_of(said) and (overlaps or found.start_ns == said.start_ns)
