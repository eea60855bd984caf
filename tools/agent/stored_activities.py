"""Reads a live agent's own store, for the Chrome window of an incident."""

from collections.abc import Iterable
from pathlib import Path

from ...stream.model.rows import Period, Rows
from ...stream.model.snapshot import Snapshot
from ...stream.runtime.observers import Observers


def read_stored(
    folder: Path, agent: str, observers: Observers, process: Snapshot, period: Period
) -> tuple[Iterable[Rows], list[Period]]:
    """The activities that overlap the period, and the parts of it in which none is missing."""
    # Not at the top, since they import pyarrow.
    from ...sources.store.recording import StoreRecording
    from ...sources.store.store import Store
    from ...stream.wire.store.processes import process_id

    recording = StoreRecording(Store([folder], observers.warn_once).written_by(agent))
    key = process_id(process, agent)
    stored = [own for own in recording.stored if own.id == key]
    if not stored:
        return [], []
    parts = (rows for _, rows in recording.activities({stored[0]: period}))
    return parts, recording.covered(stored[0], period)
