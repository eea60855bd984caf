"""Decides which steps of each job one form of file gets. No I/O.

A window is planned ahead of all that any rank has sent, so no activity waits for the decision.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from .budget import Account
from .pace import SECOND, SKEW_NS, Edge, Pace

_REACTION_S = 1.0  # for which the other ranks go on, once a gapless stretch is to end
_SHORTEST_S = 0.1  # of a window of time
_STEP_SHARE = 0.8  # of what can be saved up, that one step may cost


@dataclass(eq=False)
class Window:
    start: Edge | None  # None for the gapless stretch with which a job begins
    end: Edge | None = None  # None while it is gapless
    is_for_incident: bool = False


@dataclass(eq=False)
class Job:
    gapless: Window | None  # the one that is going on
    paces: list[Pace] = field(default_factory=list)
    planned: list[Window] = field(default_factory=list)  # for the caller to take
    incidents: deque[tuple[Edge, Edge]] = field(default_factory=lambda: deque(maxlen=64))
    saved: float = 0  # bytes, for its next window
    promised: float = 0  # bytes, for the window that is being written
    promised_until_ns: int = 0

    @property
    def clock_ns(self) -> int:
        return max(pace.clock_ns for pace in self.paces)

    @property
    def rows_per_s(self) -> float:
        return sum(pace.rows_per_s for pace in self.paces)

    @property
    def leader(self) -> Pace | None:
        """Its busiest process that has steps, unless most activities are of none."""
        stepping = [pace for pace in self.paces if pace.step_ns]
        if 2 * sum(pace.rows_per_s for pace in stepping) < self.rows_per_s:
            return None
        return max(stepping, key=lambda pace: pace.rows_per_s, default=None)

    def next_edge(self, by_step: bool) -> Edge:
        """The first that no rank has passed."""
        if not (by_step and (leader := self.leader)):
            return Edge(self.clock_ns)
        most_ahead = SKEW_NS // leader.step_ns + 1
        numbers = (pace.number for pace in self.paces if pace.step_ns)
        return Edge(self.clock_ns, 1 + max(n for n in numbers if n <= leader.number + most_ahead))

    def add_incident(self, start: Edge, end: Edge) -> None:
        """Several ranks tell of the same one, and one rank twice."""
        for known in self.incidents:
            is_within = known[0].time_ns <= start.time_ns and end.time_ns <= known[1].time_ns
            is_near = abs(known[1].time_ns - end.time_ns) <= SKEW_NS
            is_same = (known[0].number, known[1].number) == (start.number, end.number)
            if is_within or (is_near and is_same and end.number is not None):
                return
        self.incidents.append((start, end))
        self.planned.append(Window(start, end, is_for_incident=True))


class Schedule:
    def __init__(self, account: Account) -> None:
        self.jobs: dict[str, Job] = {}
        self._account, self._turn_at_s = account, 0.0
        self._busy_jobs = 1

    def join(self, name: str, pace: Pace) -> Job:
        if name not in self.jobs:
            self.jobs[name] = Job(None if self._account.is_overdrawn else Window(None))
        self.jobs[name].paces.append(pace)
        return self.jobs[name]

    def leave(self, name: str, pace: Pace) -> None:
        self.jobs[name].paces.remove(pace)
        if not self.jobs[name].paces:
            del self.jobs[name]

    def plan(self, now_s: float) -> None:
        """Takes a turn when the gapless jobs run short, and at intervals while any is thinned."""
        jobs, account = self.jobs.values(), self._account
        is_due = now_s >= self._turn_at_s and not all(job.gapless for job in jobs)
        busy = [job for job in jobs if not self._is_quiet(job)]
        self._busy_jobs, busy = max(len(busy), 1), [job for job in busy if job.gapless]
        need = sum(self._cost(job, _REACTION_S) for job in busy)
        if is_due or (busy and self._unclaimed(jobs) < need):
            self._turn_at_s = now_s + account.turn_s
            self._take_turn()
        account.claimed = account.level - self._unclaimed(jobs)

    def _unclaimed(self, jobs: Iterable[Job]) -> float:
        return self._account.level - sum(job.saved + job.promised for job in jobs)

    def _bytes_per_s(self, job: Job) -> float:
        return job.rows_per_s * self._account.row_bytes

    def _cost(self, job: Job, seconds: float) -> float:
        """Of going on for so long, and then to the end of a step."""
        return self._bytes_per_s(job) * (seconds + self._step_s(job))

    def _step_s(self, job: Job) -> float:
        """0 if it has no steps, or if one costs more than can ever be saved up."""
        step_s = leader.step_ns / SECOND if (leader := job.leader) else 0
        return step_s if step_s * self._bytes_per_s(job) <= self._most_saved else 0

    @property
    def _most_saved(self) -> float:
        return _STEP_SHARE * self._account.capacity / self._busy_jobs

    def _is_quiet(self, job: Job) -> bool:
        """Such a job need not pay for what another has overspent."""
        is_modest = 2 * len(self.jobs) * self._bytes_per_s(job) <= self._account.rate
        return is_modest and not self._account.is_overdrawn

    def _take_turn(self) -> None:
        """Jobs get equal shares, and what one does not need goes to the others."""
        for job in self.jobs.values():
            if not 0 < job.promised_until_ns - job.clock_ns < 3600 * SECOND:  # clocks are set back
                job.promised = 0
        left = max(self._unclaimed(self.jobs.values()), 0)
        needs = {job: self._cost(job, self._account.turn_s) for job in self.jobs.values()}
        for served, job in enumerate(sorted(needs, key=needs.__getitem__)):
            share = min(left / (len(needs) - served), needs[job])
            left -= share
            job.saved += share
            if job.saved >= needs[job] > 0 or self._is_quiet(job):
                self._go_gapless(job)
            elif job.gapless:
                job.gapless.end = job.next_edge(by_step=bool(self._step_s(job)))
                job.gapless, job.saved = None, 0
            elif not job.promised:
                self._plan_window(job)

    def _go_gapless(self, job: Job) -> None:
        job.saved = 0
        if not job.gapless:
            job.gapless = Window(job.next_edge(by_step=bool(self._step_s(job))))
            job.planned.append(job.gapless)

    def _plan_window(self, job: Job) -> None:
        step_s, bytes_per_s = self._step_s(job), self._bytes_per_s(job)
        seconds = job.saved / bytes_per_s if bytes_per_s else 0
        most_s = self._most_saved / max(bytes_per_s, 1)
        if not seconds or seconds < (step_s or min(_SHORTEST_S, most_s)):
            return
        start = job.next_edge(by_step=bool(step_s))
        if start.number is None:
            end = Edge(start.time_ns + round(seconds * SECOND))
        else:
            steps = int(seconds / step_s)
            seconds = steps * step_s
            end = Edge(start.time_ns + round((seconds + step_s) * SECOND), start.number + steps)
        job.promised, job.promised_until_ns = seconds * bytes_per_s, end.time_ns
        job.saved -= job.promised
        job.planned.append(Window(start, end))
