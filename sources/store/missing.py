"""The losses that no agent could record: a run with no ending, and files that are gone."""

from collections.abc import Iterator

import numpy as np

from ...stream.columns.intervals import covered_before, union
from ...stream.columns.table import Array
from ...stream.model.losses import NO_END, UNCOUNTED, UNFINISHED_RUN, Loss
from ...stream.model.rows import Period
from ...stream.recording.selection import STEP_LAG_NS
from ...stream.wire.store.processes import StoredProcess
from ...stream.wire.store.tables import TABLES, Digests, Minutes, Steps, StoreTable
from .store import Store, split_by_process

_TABLES = {table.FOLDER: table for table in TABLES}


def missing_from(
    store: Store, periods: dict[StoredProcess, Period], around: Period, is_whole: bool
) -> Iterator[tuple[str, Loss]]:
    """Each with its process."""
    ids = {
        folder: {file.id for file in store.files(_TABLES[folder])}
        for folder in {held.table for stored in periods for held in stored.files.values()}
        if folder in _TABLES
    }
    for stored, (from_ns, to_ns) in periods.items():
        if to_ns >= stored.whole_until_ns:
            yield (
                stored.id,
                Loss("recorded", UNFINISHED_RUN, UNCOUNTED, stored.whole_until_ns, NO_END),
            )
        for file_id, (folder, start_ns, end_ns) in stored.files.items():
            is_asked = is_whole or (end_ns >= from_ns and start_ns <= to_ns)
            if is_asked and folder in ids and file_id not in ids[folder]:
                yield stored.id, Loss("store", f"{folder}_missing", UNCOUNTED, start_ns, end_ns)
    by_id = {stored.id: stored for stored in periods}
    columns = "process", "start_ns", "end_ns", "activities", "steps"
    for minutes in store.scan(Minutes, *around, *columns):
        for key, own in split_by_process(minutes, by_id):
            own = own.where(own["start_ns"] < by_id[key].end_ns)  # an agent may be adding more
            yield from ((key, loss) for loss in _missing_in(store, by_id[key], own))


def _missing_in(store: Store, stored: StoredProcess, minutes: Minutes) -> Iterator[Loss]:
    """A minute says which other tables have rows of its time."""
    starts, ends = minutes["start_ns"], minutes["end_ns"]
    expected: list[tuple[type[StoreTable], str, Array, Array]] = [
        (Digests, "activities", starts, starts + 1),
        (Steps, "steps", starts - STEP_LAG_NS, ends),
    ]
    for table, count, from_ns, to_ns in expected:
        files = [
            file for file in store.files(table) if file.agent in stored.agents or not stored.agents
        ]
        held = union(*np.array([file[:2] for file in files], np.int64).reshape(-1, 2).T)
        is_gone = (minutes[count] > 0) & (
            covered_before(*held, to_ns) == covered_before(*held, from_ns)
        )
        if is_gone.any():
            period = int(starts[is_gone].min()), int(ends[is_gone].max())
            yield Loss("store", f"{table.FOLDER}_missing", UNCOUNTED, *period)
