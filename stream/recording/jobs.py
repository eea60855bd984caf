"""How the ranks of a run compare in a selection."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..analysis.ranks.job import Job
from ..analysis.ranks.job_summary import JobSummary
from ..analysis.ranks.replay.step_sample import FEW_STEPS, MOST_STEPS
from ..analysis.ranks.waits import FEWEST_COLLECTIVES
from ..model.digest import Digest, Tables
from ..model.incident import Incident
from ..model.outline import Outline, lot_of
from ..model.process import Process
from ..model.recorded import RecordedProcess
from ..model.rows import FOREVER, Period
from ..wire.store.summaries import calls_from, steps_from
from ..wire.store.tables import MINUTE_NS, Collectives, Minutes, Steps
from .recording import Periods, Recording, holds_all
from .runs import Run
from .selection import ResolvedSelection, overlaps, steps_within
from .told_jobs import as_told

MOST_CALLS = 100_000  # that are matched anew
_FEW_CALLS = 2000  # for a caller that has no time for activities
_ROWS_FOR_A_CALL = 64  # matching one costs about as much as summing so many
_STEPS_SAMPLED = 256
_LONGEST_REPLAYED_NS = 10 * MINUTE_NS
_OUTLINE_ROWS_FOR_A_CALL = 8


Outlines = dict[RecordedProcess, list[Outline]]


class RankReader(NamedTuple):
    """Reads what costs much, once it is needed."""

    tables: Callable[[Periods], dict[RecordedProcess, Tables]]
    exact_outlines: Callable[[Periods], Outlines | None]  # None unless activities answer


class Compared(NamedTuple):
    job: JobSummary
    untold: list[tuple[Process, Incident]]  # stragglers among ranks that no agent has compared


def compare_ranks(
    recording: Recording,
    selection: ResolvedSelection,
    run: Run,
    reader: RankReader,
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
    told, most = as_told(minutes), min(max(most_rows // _ROWS_FOR_A_CALL, _FEW_CALLS), MOST_CALLS)
    inner = {recorded: _inside(own, *around) for recorded, own in minutes.items()}
    least = as_told(inner).matched
    was_told = bool(told.matched or told.replay.steps)
    if was_told and max(least, FEWEST_COLLECTIVES) * len(ranks) > most:
        return Compared(told, [])
    calls = recording.collectives(ranks, most)
    counts = [len(own) for own in calls.values()]
    # Calls are given up when activities are. A stretch that has those may simply have had no calls.
    are_kept = min(counts) >= least // 2 and (any(counts) or holds_all(recording, ranks))
    if told.matched and (not are_kept or sum(counts) > most):
        return Compared(told, [])
    outlines = reader.exact_outlines(ranks) or _recorded_outlines(recording, ranks, minutes, told)
    outlines = outlines and _sample_of(outlines)
    rows = sum(len(step) for own in (outlines or {}).values() for step in own)
    if not outlines or (told.replay.steps and rows > _OUTLINE_ROWS_FOR_A_CALL * most):
        return Compared(told, [])
    latest = {own: _latest(minutes[own], ranks[own], MOST_CALLS // len(ranks)) for own in ranks}
    steps = steps_within(recording, ResolvedSelection(latest, []))
    job = _matched_anew(ranks, steps, calls, outlines, {})
    if job.stragglers or job.replay.causes:  # only now are the tables worth reading, for its line
        job = _matched_anew(ranks, steps, calls, outlines, reader.tables(ranks))
    by_rank, at_ns = {own.process.rank: own.process for own in ranks}, around[1]
    untold = [
        (by_rank[late.rank], Incident("straggler", at_ns, at_ns, late.text, late.details))
        for late in job.stragglers
    ]
    return Compared(job, [] if was_told else untold)


def _recorded_outlines(
    recording: Recording,
    ranks: Periods,
    minutes: dict[RecordedProcess, Minutes],
    told: JobSummary,
) -> Outlines | None:
    """None if they are few or some are gone. What the agent told then serves better."""
    latest = {
        own: (max(start, end - _LONGEST_REPLAYED_NS), end) for own, (start, end) in ranks.items()
    }
    if told.replay.steps and latest != ranks:
        return None
    found = recording.outlines(latest)
    for own, outlines in found.items() if told.replay.steps else ():
        stepping = minutes[own].where(minutes[own]["steps"] > 0)
        if len(outlines) < min(told.replay.steps, FEW_STEPS):
            return None
        if outlines[0]["start_ns"][0] > stepping["end_ns"][1:].min(initial=FOREVER):
            return None
    return found


def _sample_of(found: Outlines) -> Outlines:
    """The steps that an agent would replay."""
    numbers = [{int(outline["step"][0]) for outline in outlines} for outlines in found.values()]
    chosen = set(sorted(set.intersection(*numbers), key=lot_of)[:MOST_STEPS])
    # One of each says that there are steps, though none is on all ranks.
    return {
        own: [step for step in outlines if int(step["step"][0]) in chosen] or outlines[:1]
        for own, outlines in found.items()
    }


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
    outlines: Outlines,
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
    # Step by step, as they come live, since a job holds few that lack a rank.
    by_step = ((int(step["step"][0]), own.process, step) for own in ranks for step in outlines[own])
    for _, process, outline in sorted(by_step, key=lambda found: found[0]):
        job.add_outline(process, outline)
    job.judge(at_once=True)
    return job.summary(next(iter(ranks)).process.job)
