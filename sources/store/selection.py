"""Works out which processes and times a selection means."""

from dataclasses import dataclass
from datetime import time

import numpy as np

from ...stream.columns.intervals import union
from ...stream.config.selection import Selection
from ...stream.config.times import dated, period_text, time_text, zone_text
from ...stream.model.errors import KinestreamError
from ...stream.model.rows import FOREVER, NO_TIME
from ...stream.model.text import short_label
from ...stream.recording.runs import Run, runs_of
from ...stream.wire.store.processes import StoredProcess
from ...stream.wire.store.tables import DAY_NS, Minutes, Steps
from .exact import Period
from .store import Store, split_by_process

_RUNS_NAMED = 8
_SWAPPED_NS = DAY_NS * 23 // 24  # 03:20 to 03:10 is a slip, and not nearly a day
STEP_LAG_NS = 15 * 10**9  # a step is counted once its GPU work has come
_LONGEST_RUN_NUMBER = 5  # digits; anything longer is a trace ID


@dataclass
class ResolvedSelection:
    periods: dict[StoredProcess, Period]  # ranks first
    runs: list[Run]  # with all their processes
    steps: tuple[int, int] | None = None

    @property
    def by_id(self) -> dict[str, Period]:
        return {stored.id: period for stored, period in self.periods.items()}

    @property
    def period(self) -> Period:
        starts, ends = zip(*self.periods.values(), strict=True)
        return min(starts), max(ends)

    @property
    def is_whole(self) -> bool:
        return all(period == (one.start_ns, one.end_ns) for one, period in self.periods.items())


def runs_in(processes: list[StoredProcess]) -> list[Run]:
    return runs_of(
        {stored.process: (stored.start_ns, stored.end_ns) for stored in processes},
        unfinished={stored.process for stored in processes if not stored.has_ended},
        being_recorded={stored.process for stored in processes if stored.is_being_recorded},
    )


def choose(store: Store, selection: Selection) -> ResolvedSelection:
    """Raises KinestreamError, which says what there is, if that is nothing."""
    everyone = store.processes()
    all_runs = runs_in(everyone)
    runs = [run for run in all_runs if selection.job in (None, run.first.job)]
    if selection.run is not None:
        runs = _named(runs, selection.run)
    members = {one for run in runs for one in run.processes if selection.has_rank(one.rank)}
    chosen = [one for one in everyone if one.process in members]
    chosen.sort(key=lambda one: (one.process.helper, one.process.rank, one.start_ns))
    from_ns, to_ns = _bounds(selection, chosen) if chosen else (NO_TIME, FOREVER)
    periods = {
        one: (max(one.start_ns, from_ns), min(one.end_ns, to_ns))
        for one in chosen
        if one.end_ns >= from_ns and one.start_ns < to_ns
    }
    if selection.steps and periods:
        periods = _of_steps(store, ResolvedSelection(periods, runs), *selection.steps)
    if not periods:
        raise KinestreamError(_nothing(store, everyone, all_runs, from_ns, to_ns))
    members = {one.process for one in periods}
    return ResolvedSelection(
        periods, [run for run in runs if members & {*run.processes}], selection.steps
    )


def _named(runs: list[Run], name: str) -> list[Run]:
    if name == "last":
        return [run for run in runs if not run.first.helper][-1:] or runs[-1:]
    if by_id := [run for run in runs if name in run.ids()]:
        return by_id
    if name.isascii() and name.isdigit() and len(name) <= _LONGEST_RUN_NUMBER:
        return [run for run in runs if run.number == int(name)]
    return [run for run in runs if any(one.startswith(name) for one in run.ids())]


def _bounds(selection: Selection, chosen: list[StoredProcess]) -> Period:
    held = min(one.start_ns for one in chosen), max(one.end_ns for one in chosen)
    from_ns = None if selection.start is None else dated(selection.start, *held)
    to_ns = FOREVER if selection.end is None else dated(selection.end, *held, from_ns)
    if from_ns is not None and isinstance(selection.end, time) and to_ns - from_ns > _SWAPPED_NS:
        to_ns -= DAY_NS
    if from_ns is not None and to_ns <= from_ns:
        raise KinestreamError(f"the selection ends before it starts: {period_text(from_ns, to_ns)}")
    return NO_TIME if from_ns is None else from_ns, to_ns


def _of_steps(
    store: Store, choice: ResolvedSelection, first: int, last: int
) -> dict[StoredProcess, Period]:
    """Each process has its own times for these steps. The minutes say where to look."""
    periods, found = choice.by_id, dict[str, Period]()
    near = set()
    for minutes in store.scan(Minutes, *choice.period):
        minutes = minutes.where((minutes["last_step"] >= first) & (minutes["first_step"] <= last))
        for _, some in split_by_process(minutes, periods):
            for at in (some["start_ns"].argmin(), some["start_ns"].argmax()):
                near.add((int(some["start_ns"][at]) - STEP_LAG_NS, int(some["end_ns"][at])))
    for from_ns, to_ns in zip(*union(*np.array([*near]).reshape(-1, 2).T), strict=True):
        for steps in store.scan(Steps, from_ns, to_ns):
            steps = steps.where((steps["number"] >= first) & (steps["number"] <= last))
            for key, own in split_by_process(steps, periods):
                start_ns, end_ns = found.get(key, (FOREVER, NO_TIME))
                found[key] = (
                    int(own["start_ns"].min(initial=start_ns)),
                    int(own.ends.max(initial=end_ns)),
                )
    both = {
        one: (max(found[one.id][0], from_ns), min(found[one.id][1], to_ns))
        for one, (from_ns, to_ns) in choice.periods.items()
        if one.id in found
    }
    return {one: period for one, period in both.items() if period[0] < period[1]}


def _nothing(
    store: Store, everyone: list[StoredProcess], runs: list[Run], from_ns: int, to_ns: int
) -> str:
    if not runs:
        return "the store holds nothing yet"
    asked = "".join(
        f" {word} {time_text(time_ns)}"
        for word, time_ns in (("from", from_ns), ("to", to_ns))
        if time_ns not in (NO_TIME, FOREVER)
    )
    ids, held = {one.process: one.id for one in everyone}, []
    for run in runs[-_RUNS_NAMED:]:
        own = {ids[one] for one in run.processes}
        minutes = Minutes.concat(store.by_process(Minutes, own, run.start_ns, run.end_ns).values())
        minutes, ranks = (
            minutes.where(minutes["last_step"] >= 0),
            [one.rank for one in run.processes],
        )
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
