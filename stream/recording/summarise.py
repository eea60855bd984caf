"""Summarises a selection of a recording. Every place that shows answers asks here."""

from collections import deque
from typing import NamedTuple

from ..analysis.analyser import DIGEST_NS
from ..analysis.incidents.policy import policy_of, subject_of
from ..analysis.incidents.tracker import describe_incident
from ..analysis.tables.declarations import STORED
from ..analysis.tables.view import as_shown
from ..model.digest import Cut, Tables
from ..model.extent import CPU, Extent
from ..model.incident import Incident, ReportedIncident
from ..model.losses import LEFT_OUT, Dropped, Ledger, LeftOut
from ..model.recorded import RecordedProcess
from ..model.rows import Period
from ..model.tally import COUNT
from ..wire.store.summaries import as_minutes, steps_from
from ..wire.store.tables import MINUTE_NS
from .exact import accounted, launched_by_steps, neighbours, read_in_order
from .goodput import goodput_of
from .jobs import Compared, Outlines, RankReader, compare_ranks
from .recording import DIGESTS_MISSING, STORE_STAGES, Periods, Recording, holds_all
from .runs import Run
from .selection import ResolvedSelection, overlaps, steps_within
from .summary import ProcessSummary, Summary

# A longer stretch is so little changed by rounding to whole minutes that digests answer it.
LONGEST_EXACT_NS = 20 * MINUTE_NS
MOST_EXACT_ROWS = 20_000_000
MOST_STEPS = 500_000  # that are read one by one; beyond it, the minutes stand for them
MAX_INCIDENTS = 10_000
_MOST_STEPS_IN_A_CUT = 1 << 12


class _Sums(NamedTuple):
    tables: dict[RecordedProcess, Tables]
    period: Period  # that they are for
    is_exact: bool
    lines_periods: dict[RecordedProcess, Period | None]
    outlines: Outlines | None = None  # only from activities


def summarise(
    recording: Recording,
    selection: ResolvedSelection,
    most_rows: int = MOST_EXACT_ROWS,
    with_stacks: bool = False,
    by_step: bool = False,
    with_goodput: bool = True,
) -> Summary:
    """It reads up to `most_rows` activities. A flame graph needs stacks, and a diff `by_step`."""
    sums = _sums(recording, selection, most_rows, with_stacks)
    processes = _with_steps(recording, selection)
    for recorded, own in processes.items():
        own.tables, own.lines_ns = _shown(sums.tables[recorded]), sums.lines_periods.get(recorded)
    if by_step:
        _count_steps(recording, selection, processes)

    incidents = incidents_of(recording, selection)
    compared = jobs_of(recording, selection, most_rows, sums)
    if not any(policy_of(told.type).is_of_job for told in incidents):
        for process, incident in (untold for own in compared.values() for untold in own.untold):
            incidents.append(describe_incident(process, incident, len(incidents) + 1))
    kinds = (own.tables.get(("activities", CPU)) for own in processes.values())
    return Summary(
        {recorded.process: own for recorded, own in processes.items()},
        selection.runs,
        sums.period,
        sum(int(tally.values[:, COUNT].sum()) for tally in kinds if tally),
        dropped_in(recording, selection),
        incidents,
        [(run, own.job) for run, own in compared.items()],
        sums.is_exact,
        left_out_of(recording, selection),
        goodput_of(recording, selection.periods) if with_goodput and selection.runs else None,
    )


def jobs_of(
    recording: Recording,
    selection: ResolvedSelection,
    most_rows: int,
    known: _Sums | None = None,
) -> dict[Run, Compared]:
    """`known` are the sums of the selection, if they have been read."""
    read = [(selection.periods, known)] if known else []

    def sums_of(ranks: Periods) -> _Sums:
        for periods, sums in read:
            if all(periods.get(rank) == ranks[rank] for rank in ranks):
                return sums
        read.append((dict(ranks), _sums(recording, ResolvedSelection(dict(ranks), []), most_rows)))
        return read[-1][1]

    def exact_outlines(ranks: Periods) -> Outlines | None:
        chosen = ResolvedSelection(dict(ranks), [])
        is_readable = not selection.is_whole and _can_read(recording, chosen, most_rows)
        return sums_of(ranks).outlines if is_readable else None

    reader = RankReader(lambda ranks: sums_of(ranks).tables, exact_outlines)
    found = (
        (run, compare_ranks(recording, selection, run, reader, most_rows)) for run in selection.runs
    )
    return {run: compared for run, compared in found if compared}


def _shown(tables: Tables) -> Tables:
    return as_shown({key: tables[key].in_fixed_order() for key in sorted(tables)})


def _sums(
    recording: Recording, selection: ResolvedSelection, most_rows: int, with_stacks: bool = False
) -> _Sums:
    """Chooses between activities and digests. Of whole processes, those say what was said live."""
    damage, losses = len(recording.damaged), recording.losses(selection.periods)
    from_ns, to_ns = selection.period
    if not selection.is_whole or any(loss.reason == DIGESTS_MISSING for _, loss in losses):
        is_short = to_ns - from_ns < LONGEST_EXACT_NS
        if is_short and (exact := _from_activities(recording, selection, most_rows)):
            _add_regular_phases(recording, selection, exact)
            return exact
        return _from_digests(recording, selection)
    sums = _from_digests(recording, selection)._replace(period=selection.period)
    if len(recording.damaged) > damage:
        return _from_activities(recording, selection, most_rows) or sums
    if with_stacks and (exact := _from_activities(recording, selection, most_rows)):
        for recorded, tables in exact.tables.items():
            sums.tables[recorded] |= {
                key: own for key, own in tables.items() if key[0] not in STORED
            }
    is_exact = sums.is_exact or (most_rows > 0 and holds_all(recording, selection.periods))
    return sums._replace(is_exact=is_exact)


def _add_regular_phases(recording: Recording, selection: ResolvedSelection, exact: _Sums) -> None:
    """Only the whole stream shows what is regular, so these come from the digests of that time."""
    key = "regular_phases", CPU
    for recorded, own in recording.digests(selection.periods).items():
        if (found := own.digests.tables.get(key)) and found.longest is not None:
            (from_ns, to_ns), (times, starts) = selection.periods[recorded], found.longest.T
            # Of digests that reach far beyond the selection, only a single visit can be placed.
            is_inside = own.digests.end_ns - own.digests.start_ns <= to_ns - from_ns + 2 * DIGEST_NS
            is_single = (
                (found.values[:, COUNT] == 1) & (starts >= from_ns) & (starts + times <= to_ns)
            )
            if rows := (is_inside | is_single).nonzero()[0].tolist():
                exact.tables[recorded][key] = found.take(rows)


def _can_read(recording: Recording, selection: ResolvedSelection, most_rows: int) -> bool:
    counts = (recording.count(*own) for own in selection.periods.items())
    return most_rows > 0 and holds_all(recording, selection.periods) and sum(counts) <= most_rows


def _from_activities(
    recording: Recording, selection: ResolvedSelection, most_rows: int
) -> _Sums | None:
    if not _can_read(recording, selection, most_rows):
        return None
    damage, losses, tables = len(recording.damaged), recording.losses(selection.periods), {}
    outlines = {}
    for recorded, cut in cuts_of(recording, selection).items():
        # What the store has lost of its other tables leaves the activities whole.
        lost = [loss for own, loss in losses if own is recorded and loss.stage not in STORE_STAGES]
        parts = read_in_order(recording, recorded, cut.period)
        tables[recorded], outlines[recorded] = accounted(recorded.process, cut, parts, lost)
    return (
        _Sums(tables, selection.period, True, {}, outlines)
        if len(recording.damaged) == damage
        else None
    )


def _from_digests(recording: Recording, selection: ResolvedSelection) -> _Sums:
    found = recording.digests(selection.periods)
    start_ns = min(own.digests.start_ns for own in found.values())
    end_ns = max(own.digests.end_ns for own in found.values())
    return _Sums(
        {recorded: dict(own.digests.tables) for recorded, own in found.items()},
        (start_ns, end_ns) if start_ns <= end_ns else selection.period,
        recording.keeps_all_names,
        {recorded: own.lines_period for recorded, own in found.items()},
    )


def cuts_of(recording: Recording, selection: ResolvedSelection) -> dict[RecordedProcess, Cut]:
    cuts = {}
    for recorded, steps in steps_within(recording, selection).items():
        extent, first = recorded.extent, steps.where(steps["number"] == 0)
        if extent.startup_ns is None and recorded.process.command and len(first):
            extent = Extent(extent.periods, extent.main_tid, int(first.ends[0]))
        listed = steps_from(steps) if 0 < len(steps) <= _MOST_STEPS_IN_A_CUT else None
        period = selection.periods[recorded]
        cuts[recorded] = Cut(period, extent, listed, neighbours(recording, recorded, period))
    return cuts


def _with_steps(
    recording: Recording, selection: ResolvedSelection
) -> dict[RecordedProcess, ProcessSummary]:
    found = {
        recorded: ProcessSummary(periods=own.where(overlaps(own, selection.periods[recorded])))
        for recorded, own in recording.minutes(selection.periods).items()
    }
    count = sum(int(own.periods["steps"].sum()) for own in found.values())
    is_whole = selection.is_whole
    if recording.keeps_all_names or count <= MOST_STEPS:
        for recorded, steps in steps_within(recording, selection).items():
            own, (from_ns, to_ns) = found[recorded], selection.periods[recorded]
            own.steps_left, counts = steps, own.periods["steps"]
            is_inner = (own.periods["start_ns"] >= from_ns) & (own.periods["end_ns"] <= to_ns)
            # Single steps are given up first. A minute can count steps from just before it.
            least = counts.sum() if is_whole else counts[is_inner][1:].sum()
            if len(steps) >= least:
                own.steps, own.periods = steps, as_minutes(steps)
    return found


def _count_steps(
    recording: Recording, selection: ResolvedSelection, found: dict[RecordedProcess, ProcessSummary]
) -> None:
    """From the activities of whole steps, or else from the minutes that have steps."""
    can_read = _can_read(recording, selection, MOST_EXACT_ROWS)
    for recorded, own in found.items():
        steps = own.steps.where(own.steps["number"] != 0)
        if len(steps) and can_read:
            own.in_steps = as_shown(launched_by_steps(recording, recorded, steps))
            own.counted_steps = len(steps)
        elif len(steps) or (not len(own.steps) and len(own.periods)):
            period = selection.periods[recorded]
            minutes = recording.minutes({recorded: period})[recorded]
            if len(minutes := minutes.where(overlaps(minutes, period) & (minutes["steps"] > 0))):
                # The minute with step 0 holds the job's start-up.
                is_later = minutes["first_step"] > 0
                minutes = minutes.where(is_later) if is_later.any() else minutes
                period = int(minutes["start_ns"].min()), int(minutes["end_ns"].max())
                digests = recording.digests({recorded: period})[recorded].digests
                own.in_steps = as_shown(digests.tables)
                own.counted_steps = int(minutes["steps"].sum())


def incidents_of(recording: Recording, selection: ResolvedSelection) -> list[ReportedIncident]:
    """The latest, in order of time. A hang or a slowdown belongs to all the time that it lasts."""
    found: deque[tuple[RecordedProcess, Incident]] = deque(maxlen=MAX_INCIDENTS)
    going_on: dict[tuple[RecordedProcess, str], Incident] = {}
    is_whole = selection.is_whole
    for recorded, incident in recording.incidents(selection.periods):
        from_ns, to_ns = selection.periods[recorded]
        start_ns, end_ns = incident.start_ns, incident.end_ns
        if (
            is_whole
            or (end_ns > from_ns and start_ns < to_ns)
            or from_ns <= start_ns <= end_ns <= to_ns
        ):
            found.append((recorded, incident))
        elif end_ns <= from_ns and policy_of(incident.type).is_lasting:
            going_on[recorded, incident.type] = incident
        elif end_ns <= from_ns:
            going_on.pop((recorded, subject_of(incident)), None)
    found.extend((recorded, incident) for (recorded, _), incident in going_on.items())
    ordered = sorted(found, key=lambda own: (own[1].start_ns, own[1].end_ns, own[0].process.rank))
    return [
        describe_incident(recorded.process, incident, number)
        for number, (recorded, incident) in enumerate(ordered, 1)
    ]


def dropped_in(recording: Recording, selection: ResolvedSelection) -> list[Dropped]:
    """With the files that have been found damaged so far."""
    ledger, losses = Ledger(), [loss for _, loss in recording.losses(selection.periods)]
    for loss in (*recording.damaged.values(), *losses):
        ledger.record(loss)
    return ledger.listed()


def left_out_of(recording: Recording, selection: ResolvedSelection) -> list[LeftOut]:
    """Of a gap that reaches out of the selection, the share that is in it."""
    ledger, is_whole = Ledger(), selection.is_whole
    for recorded, loss in recording.losses(selection.periods):
        if recorded and loss.reason == LEFT_OUT:
            from_ns, to_ns = selection.periods[recorded]
            inside_ns = min(loss.end_ns, to_ns) - max(loss.start_ns, from_ns)
            if is_whole:
                ledger.record(loss)
            elif inside_ns > 0:
                ledger.leave_out(
                    loss.stage, loss.count * inside_ns // (loss.end_ns - loss.start_ns)
                )
    return ledger.left_out()
