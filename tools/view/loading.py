"""Loads one stretch for the timeline, in the finest detail that is left and can be shown."""

from typing import NamedTuple

import numpy as np

from ...sinks.websocket.messages import Detail, DetailLevel
from ...sinks.websocket.past import Loaded
from ...sources.store.events import losses_of
from ...sources.store.exact import Exact, Period
from ...sources.store.selection import ResolvedSelection
from ...sources.store.store import Store
from ...stream.link.steps import steps_in
from ...stream.model.batch import Batch
from ...stream.model.rows import Rows
from ...stream.wire.store.processes import StoredProcess
from ...stream.wire.store.summaries import as_minutes
from ...stream.wire.store.tables import MINUTE_NS, Minutes, Readings, Steps
from . import tracks

MOST_EXACT_ROWS = 300_000  # on the timeline at once
LONGEST_OF_STEPS_NS = 120 * MINUTE_NS  # a longer stretch is read from the minutes
_MOST_STEPS_DRAWN = 4000
_AROUND_NS = 10 * 10**9  # the strip of steps shows this much more on each side


class Plan(NamedTuple):
    period: Period
    covered: list[Period] | None  # by exact activities; None if the period is too long to look
    reads_exact: bool

    @property
    def is_whole(self) -> bool:
        return self.reads_exact and self.covered == [self.period]

    def detail(self, has_steps: bool) -> DetailLevel:
        if self.reads_exact:
            return "exact" if self.is_whole else "partly_exact"
        return "steps" if has_steps else "minutes"


def plan_loads(
    exact: Exact, periods: dict[StoredProcess, Period], instead_of: dict[int, int | None]
) -> dict[StoredProcess, Plan]:
    """For the processes of which the store has more than memory. The first get the activities."""
    rows_left, plans = MOST_EXACT_ROWS, {}
    for one, (from_ns, to_ns) in periods.items():
        if (held_from_ns := instead_of.get(one.process.key, to_ns + 1)) is None:
            continue
        covered, count = None, 0
        if to_ns - from_ns <= LONGEST_OF_STEPS_NS:
            covered = exact.covered(one.id, from_ns, to_ns)
            groups = exact.groups({one.id: (from_ns, to_ns)})
            count = sum(group.rows_within(from_ns, to_ns) for group in groups)
        plan = Plan((from_ns, to_ns), covered, bool(covered) and count <= rows_left)
        # Memory's outline is better than steps, if it has most of the stretch.
        if plan.is_whole or held_from_ns > from_ns + (to_ns - from_ns) // 4:
            plans[one], rows_left = plan, rows_left - count * plan.reads_exact
    return plans


def fill(
    loaded: Loaded, store: Store, exact: Exact, plans: dict[StoredProcess, Plan]
) -> list[Batch]:
    """Returns the batches, which the tracks show in full only while they are kept alive."""
    choice = ResolvedSelection({one: plan.period for one, plan in plans.items()}, [])
    (from_ns, to_ns), ids = choice.period, choice.by_id
    minutes, losses = store.by_process(Minutes, ids, from_ns, to_ns), losses_of(store, choice)
    steps, readings, batches = {}, {}, []
    if to_ns - from_ns <= LONGEST_OF_STEPS_NS:
        steps = store.by_process(Steps, ids, from_ns - _AROUND_NS, to_ns + _AROUND_NS)
        readings = store.by_process(Readings, ids, from_ns, to_ns)
    for one, plan in plans.items():
        near, own, parts = steps.get(one.id, Steps()), {one.id: plan.period}, list[Rows]()
        inside = near.where((near.ends >= plan.period[0]) & (near["start_ns"] <= plan.period[1]))
        if plan.reads_exact:
            parts = [rows for _, rows in exact.read(exact.groups(own), own)]
        if not plan.is_whole:
            parts += _stand_ins(one, plan, parts, inside, minutes[one.id])
        if not plan.covered and one.id in readings:
            parts.append(tracks.reading_rows(one, readings[one.id]))
        key, lost = one.process.key, [loss for owner, loss in losses if owner == one.id]
        loaded.tracks[key], batch = tracks.make_track(one, parts, near, lost, plan.period[1])
        detail = plan.detail(has_steps=bool(len(inside)))
        loaded.details[key] = Detail(key, detail, plan.covered)
        batches.append(batch)
    return batches


def _stand_ins(
    stored: StoredProcess, plan: Plan, exact: list[Rows], steps: Steps, minutes: Minutes
) -> list[Rows]:
    """What is drawn where there are no exact activities."""
    found = [tracks.trend_rows(stored, as_minutes(steps) if len(steps) else minutes, *plan.period)]
    if len(steps) <= _MOST_STEPS_DRAWN:
        drawn = np.concatenate([[-1], *(steps_in(rows)[0] for rows in exact)])
        found.append(tracks.step_rows(stored, steps.where(~np.isin(steps["number"], drawn))))
    return found
