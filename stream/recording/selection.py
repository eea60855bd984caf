"""Works out which processes and times a selection means."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import time

import numpy as np

from ..columns.table import Array
from ..config.key_values import ConfigError
from ..config.selection import Selection
from ..config.times import dated, period_text, time_text, zone_text
from ..model.errors import KinestreamError
from ..model.process import Process
from ..model.recorded import RecordedProcess
from ..model.rows import FOREVER, NO_TIME, Period
from ..model.text import short_label
from ..wire.store.tables import DAY_NS, Minutes, Steps, StoreTable
from .one_span import SelectedSpan, select_span
from .recording import Periods, Recording
from .runs import Run, runs_of

_RUNS_NAMED = 8
_SWAPPED_NS = DAY_NS * 23 // 24  # 03:20 to 03:10 is a slip, and not nearly a day
STEP_LAG_NS = 15 * 10**9  # a step is counted once its GPU work has come
_LONGEST_RUN_NUMBER = 5  # digits; anything longer is a trace ID


@dataclass
class ResolvedSelection:
    periods: dict[RecordedProcess, Period]  # ranks first
    runs: list[Run]  # with all their processes
    steps: tuple[int, int] | None = None
    span: SelectedSpan | None = None  # whose own activities `narrowed` gives

    @property
    def period(self) -> Period:
        starts, ends = zip(*self.periods.values(), strict=True)
        return min(starts), max(ends)

    @property
    def is_whole(self) -> bool:
        """A file that was cut out is a part of its stream, with activities around that part."""
        return all(
            period == recorded.period and not (recorded.process.cut and recorded.process.cut.extent)
            for recorded, period in self.periods.items()
        )


def runs_in(processes: list[RecordedProcess]) -> list[Run]:
    return runs_of(
        {recorded.process: (recorded.start_ns, recorded.end_ns) for recorded in processes},
        unfinished={recorded.process for recorded in processes if not recorded.has_ended},
        being_recorded={recorded.process for recorded in processes if recorded.is_being_recorded},
    )


def overlaps(rows: StoreTable, period: Period) -> Array:
    """A minute ends up to a second after a whole one, and is still that of the time before."""
    (from_ns, to_ns), starts, ends = period, rows["start_ns"], rows["end_ns"]
    slack_ns = min(10**9, (to_ns - from_ns) // 4)
    is_inside = (starts >= from_ns) & (ends <= to_ns)
    return np.asarray(is_inside | (ends > from_ns + slack_ns) & (starts < to_ns))


def steps_within(
    recording: Recording, selection: ResolvedSelection
) -> dict[RecordedProcess, Steps]:
    """Those that have their middle in the selection."""
    found, (first, last) = {}, selection.steps or (0, FOREVER)
    for recorded, steps in recording.steps(selection.periods).items():
        from_ns, to_ns = selection.periods[recorded]
        middles, numbers = steps["start_ns"] + steps["duration_ns"] // 2, steps["number"]
        is_inside = (
            (middles >= from_ns) & (middles <= to_ns) & (numbers >= first) & (numbers <= last)
        )
        found[recorded] = steps.where(is_inside).without("process", "rank")
    return found


def between(
    processes: list[RecordedProcess], period: Period, is_wanted: Callable[[Process], bool]
) -> ResolvedSelection:
    """The wanted processes of that time. Those of later runs come first."""
    runs = runs_in(processes)
    numbers = {process: run.number for run in runs for process in run.processes}
    chosen = [own for own in processes if is_wanted(own.process)]
    chosen.sort(key=lambda own: (own.process.helper, -numbers[own.process], own.process.rank))
    return _with_runs(_clipped(chosen, *period), runs)


def _clipped(
    chosen: list[RecordedProcess], from_ns: int, to_ns: int
) -> dict[RecordedProcess, Period]:
    return {
        own: own.within((from_ns, to_ns))
        for own in chosen
        if own.end_ns >= from_ns and (own.start_ns < to_ns or own.end_ns == to_ns)
    }


def _with_runs(
    periods: dict[RecordedProcess, Period], runs: list[Run], steps: tuple[int, int] | None = None
) -> ResolvedSelection:
    members = {recorded.process for recorded in periods}
    return ResolvedSelection(periods, [run for run in runs if members & {*run.processes}], steps)


def choose(recording: Recording, selection: Selection) -> ResolvedSelection:
    """Raises KinestreamError, which says what there is, if that is nothing."""
    if selection.where and selection.span is None:
        raise ConfigError("--where needs --span, with the name of the span")
    everyone = recording.processes()
    all_runs = runs_in(everyone)
    runs = [run for run in all_runs if selection.job in (None, run.first.job)]
    if selection.run is not None:
        runs = _named(runs, selection.run)
    members = {one for run in runs for one in run.processes if selection.has_rank(one.rank)}
    chosen = [one for one in everyone if one.process in members]
    chosen.sort(key=lambda one: (one.process.helper, one.process.rank, one.start_ns))
    from_ns, to_ns = _bounds(selection, chosen) if chosen else (NO_TIME, FOREVER)
    periods = _clipped(chosen, from_ns, to_ns)
    if selection.steps and periods:
        periods = _of_steps(recording, periods, *selection.steps)
    if not periods:
        raise KinestreamError(_nothing(recording, everyone, all_runs, from_ns, to_ns))
    if selection.span is None:
        return _with_runs(periods, runs, selection.steps)
    span, period = select_span(recording, periods, selection.span, selection.where)
    return replace(_with_runs({span.recorded: period}, runs), span=span)


def _named(runs: list[Run], name: str) -> list[Run]:
    if name == "last":
        return [run for run in runs if not run.first.helper][-1:] or runs[-1:]
    if by_id := [run for run in runs if name in run.ids()]:
        return by_id
    if name.isascii() and name.isdigit() and len(name) <= _LONGEST_RUN_NUMBER:
        return [run for run in runs if run.number == int(name)]
    return [run for run in runs if any(one.startswith(name) for one in run.ids())]


def _bounds(selection: Selection, chosen: list[RecordedProcess]) -> Period:
    held = min(one.start_ns for one in chosen), max(one.end_ns for one in chosen)
    from_ns = None if selection.start is None else dated(selection.start, *held)
    to_ns = FOREVER if selection.end is None else dated(selection.end, *held, from_ns)
    if from_ns is not None and isinstance(selection.end, time) and to_ns - from_ns > _SWAPPED_NS:
        to_ns -= DAY_NS
    if from_ns is not None and to_ns <= from_ns:
        raise KinestreamError(f"the selection ends before it starts: {period_text(from_ns, to_ns)}")
    return NO_TIME if from_ns is None else from_ns, to_ns


def _of_steps(
    recording: Recording, periods: Periods, first: int, last: int
) -> dict[RecordedProcess, Period]:
    """Each process has its own times for these steps. The minutes say where the ends are."""
    starts, ends = {}, {}
    for recorded, minutes in recording.minutes(periods).items():
        minutes = minutes.where((minutes["last_step"] >= first) & (minutes["first_step"] <= last))
        if len(minutes):
            near = list(
                zip(
                    (minutes["start_ns"] - STEP_LAG_NS).tolist(),
                    minutes["end_ns"].tolist(),
                    strict=True,
                )
            )
            starts[recorded], ends[recorded] = near[0], near[-1]
    early, late, found = recording.steps(starts), recording.steps(ends), {}
    for recorded in starts:
        steps = Steps.concat([early[recorded], late[recorded]])
        steps = steps.where((steps["number"] >= first) & (steps["number"] <= last))
        from_ns = max(int(steps["start_ns"].min(initial=FOREVER)), periods[recorded][0])
        to_ns = min(int(steps.ends.max(initial=NO_TIME)), periods[recorded][1])
        if from_ns < to_ns:
            found[recorded] = from_ns, to_ns
    return found


def _nothing(
    recording: Recording, everyone: list[RecordedProcess], runs: list[Run], from_ns: int, to_ns: int
) -> str:
    if not runs:
        return "the store holds nothing yet"
    asked = "".join(
        f" {word} {time_text(time_ns)}"
        for word, time_ns in (("from", from_ns), ("to", to_ns))
        if time_ns not in (NO_TIME, FOREVER)
    )
    held = []
    for run in runs[-_RUNS_NAMED:]:
        own = {
            recorded: recorded.period for recorded in everyone if recorded.process in run.processes
        }
        minutes = Minutes.concat(recording.minutes(own).values())
        minutes = minutes.where(minutes["last_step"] >= 0)
        ranks = [process.rank for process in run.processes]
        facts = [period_text(run.start_ns, run.end_ns), _range_text("rank", min(ranks), max(ranks))]
        if len(minutes):
            facts.append(
                _range_text("step", minutes["first_step"].min(), minutes["last_step"].max())
            )
        facts += [f"job {short_label(run.first.job)}"] * bool(run.first.job)
        held.append(f"run {run.number} ({', '.join(facts)})")
    earlier = f"{len(runs) - len(held):,} earlier runs, and " * (len(runs) > len(held))
    return (
        f"the selection{asked} is empty. There {'are' if len(runs) > 1 else 'is'} {earlier}"
        f"{'; '.join(held)}. Times are in {zone_text(runs[-1].end_ns)}"
    )


def _range_text(what: str, first: int, last: int) -> str:
    return f"{what} {first}" if first == last else f"{what}s {first}-{last}"
