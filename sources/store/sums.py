"""The tables of answers for a choice: from exact activities if that is better, or from digests."""

import itertools
from typing import NamedTuple

import numpy as np

from ...stream.analysis.tables.declarations import STORED
from ...stream.analysis.tables.trimming import trimmed
from ...stream.analysis.time.stretch import StepSums, compared, tables_between
from ...stream.columns.table import Array
from ...stream.model.digest import Tables, merge_tables
from ...stream.model.losses import Loss
from ...stream.model.rows import FOREVER, NO_TIME
from ...stream.model.tally import Tally
from ...stream.wire.store.processes import StoredProcess
from ...stream.wire.store.summaries import summed_tables
from ...stream.wire.store.tables import MINUTE_NS, Digests, Losses, Steps
from .events import losses_of
from .exact import LAUNCH_REACH_NS, Exact, Group, Period
from .missing import DIGESTS_MISSING
from .selection import ResolvedSelection
from .store import Store, split_by_process

# A longer stretch is so little changed by rounding to whole minutes that digests answer it.
LONGEST_EXACT_NS = 20 * MINUTE_NS
MOST_EXACT_ROWS = 20_000_000
_SLICE_ROWS = 1 << 18
_MOST_NAMES = 1 << 13
_STAGES = "store", "sink:store"


class Sums(NamedTuple):
    tables: dict[str, Tables]  # by process
    period: Period  # that they are for
    is_exact: bool  # False if digests stand in for activities that are gone, or are too many


def holds_all(store: Store, exact: Exact, choice: ResolvedSelection) -> bool:
    """Whether every activity of the choice is still there."""
    periods = choice.by_id
    if not all(exact.may_cover(*period) for period in set(periods.values())):
        return False
    for losses in store.scan(Losses, *choice.period):
        is_ours = np.isin(losses["stage"], _STAGES)
        if periods.keys() & set(losses["process"][is_ours].tolist()):
            return False
    return all(
        not one.process.origin.is_summarised
        and (period[0] == period[1] or exact.covered(one.id, *period) == [period])
        for one, period in choice.periods.items()
    )


def sums_of(store: Store, choice: ResolvedSelection, most_rows: int = MOST_EXACT_ROWS) -> Sums:
    """For whole processes, digests give just what was said live."""
    exact, periods, known_damage = Exact(store), choice.by_id, len(store.damaged)
    losses = losses_of(store, choice)
    if choice.is_whole and not any(loss.reason == DIGESTS_MISSING for _, loss in losses):
        tables = from_digests(store, periods)[0]
        if len(store.damaged) == known_damage:
            return Sums(tables, choice.period, holds_all(store, exact, choice))
    if choice.period[1] - choice.period[0] < LONGEST_EXACT_NS and holds_all(store, exact, choice):
        groups = exact.groups(periods)
        if sum(one.rows_within(*periods[one.about.process]) for one in groups) <= most_rows:
            known_damage = len(store.damaged)
            tables = _all_from_exact(exact, choice, losses)
            if len(store.damaged) == known_damage:
                return Sums(tables, choice.period, is_exact=True)
    tables, period = from_digests(store, periods)
    return Sums(tables, period or choice.period, is_exact=False)


def whole_stacks(store: Store, choice: ResolvedSelection) -> dict[str, Tables]:
    """For flame graphs, which digests cannot give. Empty if some activities are gone."""
    exact, periods = Exact(store), choice.by_id
    rows = sum(one.rows_within(*periods[one.about.process]) for one in exact.groups(periods))
    if rows > MOST_EXACT_ROWS or not holds_all(store, exact, choice):
        return {}
    found = _all_from_exact(exact, choice, losses_of(store, choice))
    return {
        key: {table: one for table, one in tables.items() if table[0] not in STORED}
        for key, tables in found.items()
    }


def from_digests(
    store: Store, periods: dict[str, Period]
) -> tuple[dict[str, Tables], Period | None]:
    """The sums of the digests that overlap each period, and the time that those cover."""
    tables: dict[str, Tables] = {key: {} for key in periods}
    starts, ends = zip(*periods.values(), strict=True)
    first_ns, last_ns = FOREVER, NO_TIME
    for digests in store.scan(Digests, min(starts), max(ends)):
        for key, own in split_by_process(digests, periods):
            if len(own := own.where(overlaps(own["start_ns"], own["end_ns"], *periods[key]))):
                merged = merge_tables([tables[key], summed_tables(own)])
                tables[key] = trimmed(merged, _MOST_NAMES)
                first_ns = int(own["start_ns"].min(initial=first_ns))
                last_ns = int(own["end_ns"].max(initial=last_ns))
    return tables, (first_ns, last_ns) if first_ns <= last_ns else None


def overlaps(starts: Array, ends: Array, from_ns: int, to_ns: int) -> Array:
    """A digest ends up to a second after a whole minute, and is still that of the minute before."""
    slack_ns = min(10**9, (to_ns - from_ns) // 4)
    is_inside = (starts >= from_ns) & (ends <= to_ns)
    return np.asarray(is_inside | (ends > from_ns + slack_ns) & (starts < to_ns))


def _all_from_exact(
    exact: Exact, choice: ResolvedSelection, losses: list[tuple[str, Loss]]
) -> dict[str, Tables]:
    # What the store has lost of its other tables leaves the activities whole.
    losses = [(key, loss) for key, loss in losses if loss.stage not in _STAGES]
    return {
        stored.id: _from_exact(
            exact, stored, *period, [loss for key, loss in losses if key == stored.id]
        )
        for stored, period in choice.periods.items()
    }


def _from_exact(
    exact: Exact, stored: StoredProcess, from_ns: int, to_ns: int, losses: list[Loss]
) -> Tables:
    """In slices, so that a long stretch takes no more memory than a short one."""
    groups, tables = exact.groups({stored.id: (from_ns, to_ns)}), dict[tuple[str, int], Tally]()
    edges = [from_ns, *_cuts(groups, from_ns, to_ns), to_ns]
    for start_ns, end_ns in itertools.pairwise(edges):
        period = {stored.id: (start_ns, end_ns - (end_ns != to_ns))}
        parts = [rows for _, rows in exact.read(exact.groups(period), period)]
        counted_ns = NO_TIME if start_ns == from_ns else start_ns
        start_ns, end_ns = stored.accounted(start_ns, end_ns)
        found = tables_between(
            stored.process, parts, start_ns, end_ns, stored.devices, counted_ns, losses
        )
        tables = merge_tables([tables, found])
        stacks = {key: one for key, one in tables.items() if key[0] not in STORED}
        tables |= trimmed(stacks, _MOST_NAMES)
    return tables


def _cuts(groups: list[Group], from_ns: int, to_ns: int) -> list[int]:
    reach = np.cumsum([one.rows_within(from_ns, to_ns) for one in groups]) // _SLICE_ROWS
    times = {groups[at].about.end_ns for at in np.diff(reach, prepend=0).nonzero()[0].tolist()}
    return sorted(one for one in times if from_ns < one < to_ns)


def step_sums(
    store: Store, choice: ResolvedSelection, steps: dict[str, Steps]
) -> dict[str, Tables] | None:
    """What these steps have launched. None if that is gone, or would take too long to add up."""
    exact = Exact(store)
    periods = {
        key: (int(own["start_ns"][0]), int(own.ends.max()) + LAUNCH_REACH_NS)
        for key, own in steps.items()
        if len(own)
    }
    if not holds_all(store, exact, choice):
        return None
    groups, sums = exact.groups(periods), {key: StepSums() for key in steps}
    if sum(one.about.rows for one in groups) > MOST_EXACT_ROWS:
        return None
    for key, rows in exact.read(groups, periods):
        sums[key].add(compared(rows), steps[key]["start_ns"], steps[key].ends)
    return {key: one.total() for key, one in sums.items()}
