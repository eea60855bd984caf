"""A choice's exact activities as batches, as the sinks had them."""

from collections.abc import Iterator

import numpy as np

from ...stream.analysis.time.stretch import earlier_launches, launch_times
from ...stream.model.batch import Batch
from ...stream.model.kinds import GPU_WORK
from ...stream.model.rows import NO_ROWS, Rows
from .events import incidents_of, losses_of
from .exact import LAUNCH_REACH_NS, Exact
from .selection import ResolvedSelection
from .store import Store


def batches_of(store: Store, choice: ResolvedSelection) -> Iterator[Batch]:
    """Oldest first, with the GPU work that was launched in the choice and ran after it, and
    the earlier launches of the work that ran in it.

    Each process ends with an empty batch, which has its losses and incidents.
    """
    exact, stored = Exact(store), {one.id: one for one in choice.periods}
    for one, period in choice.periods.items():
        if period[0] > one.start_ns and len(calls := _launches_before(exact, one.id, *period)):
            yield Batch(one.process, calls, int(calls["end_ns"].max()))
    reach = {
        key: (start_ns, end_ns + LAUNCH_REACH_NS)
        for key, (start_ns, end_ns) in choice.by_id.items()
    }
    for key, rows in exact.read(exact.groups(reach), reach):
        to_ns = choice.periods[stored[key]][1]
        if len(rows := rows.where(np.minimum(launch_times(rows), rows["start_ns"]) <= to_ns)):
            yield Batch(stored[key].process, rows, int(rows["end_ns"].max()))
    losses, said = losses_of(store, choice), incidents_of(store, choice)
    for one, (_, to_ns) in choice.periods.items():
        own = [loss for key, loss in losses if key == one.id or key not in stored]
        yield Batch(
            one.process,
            NO_ROWS,
            to_ns,
            losses=(*own, *store.damaged.values()),
            final=True,
            incidents=tuple(told.incident for told in said if told.process == one.process.key),
        )


def _launches_before(exact: Exact, key: str, from_ns: int, to_ns: int) -> Rows:
    def read(*period: int) -> Iterator[Rows]:
        own = {key: (period[0], period[1])}
        return (rows for _, rows in exact.read(exact.groups(own), own))

    waited: list[Rows] = []
    for rows in read(from_ns, min(to_ns, from_ns + LAUNCH_REACH_NS)):
        work = rows.pick(rows.is_kind(GPU_WORK), "kind", "correlation", "start_ns", "launch_ns")
        if not len(late := work.where((work["launch_ns"] > 0) & (work["launch_ns"] < from_ns))):
            if waited and len(work):  # the queue of that time has run out
                break
        waited.append(late)
    if not len(work := Rows.concat(waited)):
        return NO_ROWS
    earlier = read(int(work["launch_ns"].min()), from_ns)
    return Rows.concat(earlier_launches(rows, work, from_ns) for rows in earlier)
