"""Gathers a study from the store."""

import msgspec

from ...sources.store import events
from ...sources.store.selection import ResolvedSelection
from ...sources.store.store import Store
from ...sources.store.sums import Sums, from_digests, overlaps, step_sums, sums_of, whole_stacks
from ...stream.analysis.ranks.stragglers import JobSummary
from ...stream.analysis.tables.view import as_shown
from ...stream.model.digest import CPU, Tables
from ...stream.model.incident import ReportedIncident
from ...stream.model.tally import COUNT
from ...stream.recording.runs import Run
from ...stream.recording.summary import ProcessSummary, Summary
from ...stream.wire.store.summaries import as_minutes
from ...stream.wire.store.tables import Minutes, Steps

MOST_STEPS = 500_000  # that are read one by one; beyond it, the minutes stand for them


def study_store(
    store: Store, choice: ResolvedSelection, by_step: bool, with_stacks: bool
) -> Summary:
    periods, sums = choice.by_id, sums_of(store, choice)
    if with_stacks and (choice.is_whole or not sums.is_exact):
        for key, tables in whole_stacks(store, choice).items():
            sums.tables[key] |= tables
    minutes = {
        key: own.where(overlaps(own["start_ns"], own["end_ns"], *periods[key]))
        for key, own in store.by_process(Minutes, periods, *choice.period).items()
    }
    steps = {}
    if sum(int(own["steps"].sum()) for own in minutes.values()) <= MOST_STEPS:
        steps = _steps(store, choice)
    found = {
        key: _observed(as_shown(sums.tables[key]), steps.get(key), minutes[key]) for key in periods
    }
    if by_step:
        _count_steps(store, choice, found, minutes)
    incidents = events.incidents_of(store, choice)
    jobs = [
        (run, job)
        for run in choice.runs
        if (job := _job(store, choice, run, sums, minutes, incidents))
    ]
    kinds = (one.tables.get(("activities", CPU)) for one in found.values())
    return Summary(
        {one.process: found[one.id] for one in choice.periods},
        choice.runs,
        sums.period,
        sum(int(one.values[:, COUNT].sum()) for one in kinds if one),
        events.dropped_in(store, choice),
        incidents,
        [*jobs],
        sums.is_exact,
    )


def _observed(tables: Tables, steps: Steps | None, minutes: Minutes) -> ProcessSummary:
    if steps is None or not (len(steps) or minutes["steps"].any()):
        return ProcessSummary(tables, periods=minutes)
    return ProcessSummary(tables, steps, as_minutes(steps))


def _steps(store: Store, choice: ResolvedSelection) -> dict[str, Steps]:
    """Those that have their middle in the choice."""
    periods, found = choice.by_id, {}
    for key, own in store.by_process(Steps, periods, *choice.period).items():
        middles = own["start_ns"] + own["duration_ns"] // 2
        own = own.where((middles >= periods[key][0]) & (middles <= periods[key][1]))
        first, last = choice.steps or (0, own["number"].max(initial=0))
        own = own.where((own["number"] >= first) & (own["number"] <= last))
        found[key] = own.without("process", "rank")
    return found


def _count_steps(
    store: Store,
    choice: ResolvedSelection,
    found: dict[str, ProcessSummary],
    minutes: dict[str, Minutes],
) -> None:
    """From the activities of whole steps, or else from the minutes that have steps."""
    steps = {key: one.steps.where(one.steps["number"] != 0) for key, one in found.items()}
    if any(map(len, steps.values())) and (tables := step_sums(store, choice, steps)):
        for key, one in found.items():
            one.in_steps, one.counted_steps = as_shown(tables[key]), len(steps[key])
        return
    periods = {}
    for key, own in minutes.items():
        has_steps = len(steps[key]) or (not len(found[key].steps) and len(found[key].periods))
        if has_steps and len(own := own.where(own["steps"] > 0)):
            # The minute with step 0 holds the job's start-up.
            own = own.where(own["first_step"] > 0) if (own["first_step"] > 0).any() else own
            periods[key] = int(own["start_ns"].min()), int(own["end_ns"].max())
            found[key].counted_steps = int(own["steps"].sum())
    for key, summed in from_digests(store, periods)[0].items() if periods else ():
        found[key].in_steps = as_shown(summed)


def _job(
    store: Store,
    choice: ResolvedSelection,
    run: Run,
    sums: Sums,
    minutes: dict[str, Minutes],
    incidents: list[ReportedIncident],
) -> JobSummary | None:
    """Ranks that each had an agent were never compared live. Their stragglers join `incidents`."""
    members = {one for one in run.processes if not one.helper and (one.world_size or 0) > 1}
    if not (ranks := [one for one in choice.periods if one.process in members]):
        return None
    are_apart = len({one.agent for one in ranks}) > 1
    if are_apart or (sums.is_exact and not choice.is_whole and len(ranks) == len(members)):
        anew = events.job_matched_anew(store, choice, {one: sums.tables[one.id] for one in ranks})
        if anew:
            if are_apart and not any(one.type == "straggler" for one in incidents):
                incidents += [
                    msgspec.structs.replace(one, id=len(incidents) + at)
                    for at, one in enumerate(anew[1], 1)
                ]
            return anew[0]
    return events.job_of({one: minutes[one.id] for one in ranks})
