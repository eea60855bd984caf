"""Where a job's wall time went, across its restarts. See docs/goodput.md."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from ..link.boundaries import OPTIMIZER_STEP
from ..model.extent import CPU
from ..model.interruption import CHECKPOINTS, COMPILATION, EVALUATION, SERVING, STALLS
from ..model.recorded import RecordedProcess
from ..model.rows import Period
from ..wire.store.summaries import stored_interruptions
from ..wire.store.tables import Interruptions
from .earlier_stores import guess_interruptions
from .job_time import (
    DOWNTIME,
    HANGS,
    PRODUCTIVE,
    REPEATED,
    SHUTDOWN,
    STARTUP,
    UNKNOWN,
    RunTime,
    time_of,
)
from .recording import Periods, Recording
from .restarts import Attempt, jobs_among
from .selection import runs_in

LOSSES = {
    REPEATED: "steps done twice",
    STARTUP: "start-up",
    COMPILATION: "compilation",
    CHECKPOINTS: "checkpoints",
    EVALUATION: "evaluation",
    STALLS: "stalls",
    HANGS: "hangs",
    SHUTDOWN: "shutdown",
    DOWNTIME: "downtime",
    UNKNOWN: "unknown",
}
_INCIDENTS = "crash", "hang", "hang_ended", "slow_step"
_FIRST_RANKS_ASKED = 7  # and the last, for a checkpoint that the first rank only waits for
_RUNS_EXPLAINED = 4
_HOUR_NS = 3600 * 10**9


class Goodput(Struct):
    """`productive_ns` and `lost_ns` add up to `wall_ns`."""

    wall_ns: int
    productive_ns: int
    lost_ns: dict[str, int]
    productive_steps: int
    repeated_steps: int
    gpu_hours: float
    productive_gpu_hours: float
    lost_gpu_hours: dict[str, float]
    restarts: int
    checkpoints: int
    assumption: str  # empty if none was needed
    # Of time in steps between two checkpoints. None with no failure or no checkpoint.
    best_checkpoint_interval_ns: int | None
    best_checkpoint_interval_steps: int | None


class JobGoodput(Goodput):
    job: str
    runs: list[int]
    start_ns: int
    end_ns: int


class TotalGoodput(Goodput):
    """The sum over jobs, which may have run side by side."""

    jobs: list[JobGoodput]


def goodput_of(
    recording: Recording,
    periods: Periods | None = None,
    most_jobs: int | None = None,
    is_whole: bool = False,
) -> TotalGoodput | None:
    """Of the latest jobs that train: for these periods, or `is_whole` for all of their jobs' time.

    All of a job's ranks and runs are asked, since a later run says what was done twice.
    """
    everyone, found = recording.processes(), list[JobGoodput]()
    periods = periods or {recorded: recorded.period for recorded in everyone}
    jobs = jobs_among(
        _attempts(recording, everyone), [own for own in everyone if own.process.helper]
    )
    for job in sorted(jobs, key=lambda job: -job[-1].run.start_ns):
        ranks = [rank for attempt in job for rank in attempt.ranks]
        if len(found) == most_jobs or not (
            chosen := [periods[own] for own in ranks if own in periods]
        ):
            continue
        starts, ends = zip(*([rank.period for rank in ranks] if is_whole else chosen), strict=True)
        # A selection that begins with a run has its launch too.
        from_ns = next(
            (own.start_ns for own in job if own.run.start_ns == min(starts)), min(starts)
        )
        minutes = recording.minutes({attempt.clock: attempt.clock.period for attempt in job})
        for attempt in job:
            attempt.minutes = minutes[attempt.clock]
        if from_ns < max(ends) and any(_trains(recording, attempt) for attempt in job):
            found.append(_of_job(recording, job, (from_ns, max(ends))))
    return _total(found[::-1]) if found else None


def _attempts(recording: Recording, everyone: list[RecordedProcess]) -> list[Attempt]:
    """Without their minutes, which only those of the chosen jobs need."""
    ranks, attempts = {own.process: own for own in everyone if not own.process.helper}, []
    for run in runs_in(everyone):
        if own := [ranks[process] for process in run.processes if process in ranks]:
            attempts.append(Attempt(run, sorted(own, key=lambda rank: rank.process.rank)))
    owners = {rank: attempt for attempt in attempts for rank in attempt.ranks}
    if not owners:
        return []
    for recorded, incident in recording.incidents({rank: rank.period for rank in owners}):
        if incident.type in _INCIDENTS:
            owners[recorded].incidents.append((recorded, incident))
    asked = {own: [*own.ranks[:-1][:_FIRST_RANKS_ASKED], own.ranks[-1]] for own in attempts}
    found = recording.interruptions({rank: rank.period for own in asked.values() for rank in own})
    for attempt, own in asked.items():
        # Only a process with steps has any, and a script that starts the trainer is rank 0 too.
        clock = next((rank for rank in own if len(found[rank])), own[0])
        attempt.ranks.sort(key=lambda rank: rank is not clock)
        attempt.interruptions = found[clock]
        attempt.of_others = Interruptions.concat(
            found[rank].replace(rank=np.full(len(found[rank]), rank.process.rank))
            for rank in own
            if rank.process.rank != clock.process.rank
        )
    return attempts


def _trains(recording: Recording, attempt: Attempt) -> bool:
    """A server has steps too. A step that is replayed from a graph has no backward pass."""
    minutes, causes = attempt.minutes, attempt.interruptions["cause"]
    if not minutes["steps"].any() or (causes == SERVING).any():
        return False
    if (minutes["backward_ns"] > 0).any() or (causes == CHECKPOINTS).any():
        return True
    first = minutes.where(minutes["steps"] > 0).between(0, 1)
    period = int(first["start_ns"][0]), int(first["end_ns"][0])
    tables = recording.digests({attempt.clock: period})[attempt.clock].digests.tables
    spans = tables.get(("spans", CPU))
    return any(name.startswith(OPTIMIZER_STEP) for name in spans.names) if spans else False


def _of_job(recording: Recording, job: list[Attempt], period: Period) -> JobGoodput:
    found: dict[Attempt, RunTime] = {}
    starts = list(itertools.accumulate((attempt.start_ns for attempt in job), max))
    losses, notes = recording.losses({own.clock: own.clock.within(period) for own in job}), []
    for attempt, start_ns, end_ns in zip(job, starts, [*starts[1:], period[1]], strict=True):
        own = max(start_ns, period[0]), min(end_ns, period[1])
        if own[0] < own[1]:
            notes += _fill_in(recording, attempt)
            lost = [loss for owner, loss in losses if owner in (attempt.clock, None)]
            found[attempt] = time_of(recording, attempt, own, attempt is not job[-1], lost)
    times, steps = (
        _sum(own.times for own in found.values()),
        _sum(own.steps for own in found.values()),
    )
    gpu_ns, most_gpus = Counter[str](), max(attempt.gpus for attempt in job)
    for attempt, run_time in found.items():
        gpus = attempt.gpus or most_gpus  # a run can fail before it has used any
        gpu_ns.update({part: gpus * time_ns for part, time_ns in run_time.times.items()})
    failed = [own for own in found if own is not job[-1] or _has_crashed(own)]
    failures = sum(period[0] <= own.stopped_ns <= period[1] for own in failed)
    checkpoints = sum(own.checkpoints for own in found.values())
    notes = [*dict.fromkeys(notes)]
    notes += [_assumed(own, found[own], own is not job[-1]) for own in failed[-_RUNS_EXPLAINED:]]
    if len(failed) > _RUNS_EXPLAINED:
        notes.append(f"The same was assumed of {len(failed) - _RUNS_EXPLAINED:,} earlier runs.")
    return JobGoodput(
        sum(times.values()),
        times[PRODUCTIVE],
        {part: times[part] for part in LOSSES},
        steps[PRODUCTIVE],
        steps[REPEATED],
        sum(gpu_ns.values()) / _HOUR_NS,
        gpu_ns[PRODUCTIVE] / _HOUR_NS,
        {part: gpu_ns[part] / _HOUR_NS for part in LOSSES},
        len(found) - 1,
        checkpoints,
        " ".join(filter(None, notes)),
        *_best_interval(times, steps.total(), checkpoints, failures),
        job[-1].clock.process.job,
        [attempt.run.number for attempt in found],
        *period,
    )


def _sum(counters: Iterable[Counter[str]]) -> Counter[str]:
    return sum(counters, Counter())


def _has_crashed(attempt: Attempt) -> bool:
    return bool(attempt.crash and attempt.crash.details.get("cause") != "interrupted")


def _fill_in(recording: Recording, attempt: Attempt) -> list[str]:
    """If it has steps and no interruptions, an earlier release has recorded it."""
    clock = attempt.clock
    if len(attempt.interruptions) or not attempt.minutes["steps"].any() or clock.is_being_recorded:
        return []
    tables = recording.digests({clock: clock.period})[clock].digests.tables
    attempt.interruptions = stored_interruptions(guess_interruptions(attempt, tables))
    note = "Checkpoints, evaluation and stalls are estimated from slow steps and regular phases."
    return [note] if len(attempt.interruptions) else []


def _assumed(attempt: Attempt, found: RunTime, is_restarted: bool) -> str:
    run, saved = attempt.run.number, found.saved_steps
    if not (unsaved := found.all_steps - (saved or 0)):
        return ""
    steps = f"{unsaved:,} step{'s' * (unsaved > 1)}"
    if not is_restarted:
        return f"Run {run} was not restarted, so its last {steps}, unsaved, count as productive."
    if saved is None:
        return f"No checkpoint was seen in run {run}, so its {steps} are assumed to be done twice."
    return (
        f"The job is assumed to have resumed from the last checkpoint of run {run}, after "
        f"{saved:,} of its steps, and so to have done {steps} twice."
    )


def _best_interval(
    times: Counter[str], steps: int, checkpoints: int, failures: int
) -> tuple[int | None, int | None]:
    """Young's: each checkpoint takes its time, and each failure loses half an interval."""
    stepped_ns = times[PRODUCTIVE] + times[REPEATED]
    if not (failures and checkpoints and steps and stepped_ns):
        return None, None
    best_ns = math.sqrt(2 * times[CHECKPOINTS] / checkpoints * stepped_ns / failures)
    best_steps = max(round(best_ns * steps / stepped_ns), 1)
    return best_steps * stepped_ns // steps, best_steps


def _total(jobs: list[JobGoodput]) -> TotalGoodput:
    """Only a single job has a best interval."""
    only = jobs[0] if len(jobs) == 1 else None
    return TotalGoodput(
        sum(job.wall_ns for job in jobs),
        sum(job.productive_ns for job in jobs),
        {part: sum(job.lost_ns[part] for job in jobs) for part in LOSSES},
        sum(job.productive_steps for job in jobs),
        sum(job.repeated_steps for job in jobs),
        sum(job.gpu_hours for job in jobs),
        sum(job.productive_gpu_hours for job in jobs),
        {part: sum(job.lost_gpu_hours[part] for job in jobs) for part in LOSSES},
        sum(job.restarts for job in jobs),
        sum(job.checkpoints for job in jobs),
        " ".join(
            [*dict.fromkeys(job.assumption for job in jobs if job.assumption)][-_RUNS_EXPLAINED:]
        ),
        only.best_checkpoint_interval_ns if only else None,
        only.best_checkpoint_interval_steps if only else None,
        jobs,
    )
