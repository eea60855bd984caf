"""How the ranks of a run compare in a selection."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from ..analysis.ranks.stragglers import FEWEST_COLLECTIVES, LEAST_SHARE, Job, JobSummary, Straggler
from ..model.digest import Digest, Standing, Tables
from ..model.incident import Incident
from ..model.process import Process
from ..model.recorded import RecordedProcess
from ..model.rows import Period
from ..wire.store.summaries import calls_from, steps_from
from ..wire.store.tables import Collectives, Minutes, Steps
from .recording import Periods, Recording, holds_all
from .runs import Run
from .selection import ResolvedSelection, overlaps, steps_within

MOST_CALLS = 100_000  # that are matched anew
_FEW_CALLS = 2000  # for a caller that has no time for activities
_ROWS_FOR_A_CALL = 64  # matching one costs about as much as summing so many
_STEPS_SAMPLED = 256


class Compared(NamedTuple):
    job: JobSummary
    untold: list[tuple[Process, Incident]]  # stragglers among ranks that no agent has compared


def compare_ranks(
    recording: Recording,
    selection: ResolvedSelection,
    run: Run,
    tables_of: Callable[[Periods], dict[RecordedProcess, Tables]],
    most_rows: int,
) -> Compared | None:
    """All the run's ranks take part, and for the same time, though each has its own for a step."""
    members = {rank for rank in run.processes if not rank.helper and (rank.world_size or 0) > 1}
    chosen = [period for own, period in selection.periods.items() if own.process in members]
    if not chosen:
        return None
    around = min(start for start, _ in chosen), max(end for _, end in chosen)
    is_whole = selection.is_whole
    ranks = {
        recorded: recorded.period if is_whole else recorded.within(around)
        for recorded in sorted(recording.processes(), key=lambda own: own.process.rank)
        if recorded.process in members
    }
    minutes = {
        recorded: own.where(overlaps(own, ranks[recorded]))
        for recorded, own in recording.minutes(ranks).items()
    }
    told, most = _as_told(minutes), min(max(most_rows // _ROWS_FOR_A_CALL, _FEW_CALLS), MOST_CALLS)
    inner = {recorded: _inside(own, *around) for recorded, own in minutes.items()}
    least = _as_told(inner).matched
    if told.matched and max(least, FEWEST_COLLECTIVES) * len(ranks) > most:
        return Compared(told, [])
    calls = recording.collectives(ranks, most)
    counts = [len(own) for own in calls.values()]
    # Calls are given up when activities are. A stretch that has those may simply have had no calls.
    are_kept = min(counts) >= least // 2 and (any(counts) or holds_all(recording, ranks))
    if told.matched and (not are_kept or sum(counts) > most):
        return Compared(told, [])
    latest = {own: _latest(minutes[own], ranks[own], MOST_CALLS // len(ranks)) for own in ranks}
    steps = steps_within(recording, ResolvedSelection(latest, []))
    job = _matched_anew(ranks, steps, calls, {})
    if job.stragglers:  # only now are the tables worth reading, for what it does instead
        job = _matched_anew(ranks, steps, calls, tables_of(ranks))
    by_rank, at_ns = {own.process.rank: own.process for own in ranks}, around[1]
    untold = [
        (by_rank[late.rank], Incident("straggler", at_ns, at_ns, late.text, late.details))
        for late in job.stragglers
    ]
    return Compared(job, [] if told.matched else untold)


def _inside(minutes: Minutes, from_ns: int, to_ns: int) -> Minutes:
    return minutes.where((minutes["start_ns"] >= from_ns) & (minutes["end_ns"] <= to_ns))


def _latest(minutes: Minutes, period: Period, most_steps: int) -> Period:
    """The end of the period, in whole minutes. A week has too many steps to read."""
    steps_after = minutes["steps"].sum() - minutes["steps"].cumsum()
    return int(minutes["end_ns"][steps_after >= most_steps].max(initial=period[0])), period[1]


def _matched_anew(
    ranks: Periods,
    steps: dict[RecordedProcess, Steps],
    calls: dict[RecordedProcess, Collectives],
    tables: dict[RecordedProcess, Tables],
) -> JobSummary:
    job = Job(MOST_CALLS)
    for recorded, period in ranks.items():
        own = steps[recorded]
        sample = own.take(np.arange(0, len(own), len(own) // _STEPS_SAMPLED + 1))
        # What observing has cost is not known from activities, so no source may use it.
        known = {key: tally for key, tally in tables.get(recorded, {}).items() if key[0] != "cost"}
        digest = Digest(*period, known, steps=steps_from(sample))
        job.add(recorded.process, replace(digest, collectives=calls_from(calls[recorded])))
    job.judge(at_once=True)
    return job.summary(next(iter(ranks)).process.job)


def _as_told(ranks: dict[RecordedProcess, Minutes]) -> JobSummary:
    """From what the agent made of each minute."""
    standings = {
        recorded.process.rank: [_standing(text) for text in minutes["job"] if text != "{}"]
        for recorded, minutes in ranks.items()
    }
    latest = [own[-1] for own in standings.values() if own]
    named = (_straggler(rank, own) for rank, own in standings.items())
    return JobSummary(
        job=next(iter(ranks)).process.job,
        ranks=len(standings),
        matched=max(sum(minute.matched for minute in own) for own in standings.values()),
        inferred=max(sum(minute.inferred for minute in own) for own in standings.values()),
        lacks_sequence=any(minute.lacks_sequence for minute in latest),
        in_step=all(minute.in_step for minute in latest),
        waited_ns=[(own.process.rank, int(rows["waited_ns"].sum())) for own, rows in ranks.items()],
        stragglers=sorted(filter(None, named), key=lambda late: -late.share),
    )


def _standing(text: str) -> Standing:
    try:
        return msgspec.json.decode(text, type=Standing)
    except msgspec.DecodeError:
        return Standing()


def _straggler(rank: int, minutes: list[Standing]) -> Straggler | None:
    """Its share is the mean over the collectives of these minutes."""
    named = [(minute, minute.straggler) for minute in minutes if minute.straggler]
    matched = sum(minute.matched for minute in minutes)
    share = sum(minute.matched * verdict[0] for minute, verdict in named) / max(matched, 1)
    if share < LEAST_SHARE:
        return None
    minute, (_, instead, inferred) = named[-1]
    return Straggler(rank, share, instead, inferred, minute.line)
