"""A choice's exact activities as batches, as the sinks had them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...stream.analysis.stretch import launch_times
from ...stream.model.batch import Batch
from ...stream.model.digest import Incident
from ...stream.model.rows import NO_ROWS
from .choice import Choice
from .events import incidents_of, losses_of
from .exact import LAUNCH_REACH_NS, Exact
from .store import Store


def batches_of(store: Store, choice: Choice) -> Iterator[Batch]:
    """Oldest first, with the GPU work that was launched in the choice and ran after it.

    Each process ends with an empty batch, which has its losses and incidents.
    """
    exact, stored = Exact(store), {one.id: one for one in choice.periods}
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
            incidents=tuple(_incident(told) for told in said if told["process"] == one.process.key),
        )


def _incident(described: dict[str, Any]) -> Incident:
    return Incident._make(described[name] for name in Incident._fields)
