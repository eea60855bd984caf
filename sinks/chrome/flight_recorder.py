"""The flight recorder: saves the agent's recent history when something has gone wrong."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import trio

from ...stream.analysis.incidents.policy import policy_of, subject_of
from ...stream.config.capture_request import Request
from ...stream.config.trace_ids import TraceIds
from ...stream.model.batch import Batch
from ...stream.model.errors import describe
from ...stream.model.losses import Ledger
from ...stream.model.metadata import mark_unfinished
from ...stream.model.rows import Rows
from ...stream.runtime.history import History
from ...stream.runtime.observers import Observers
from .capture import Capture
from .file import Destination
from .retention import Retention

SAVED_SECONDS = 30.0
QUOTA_SHARE = 0.25  # of --keep-mb, and on top of it


def last_seconds(
    batches: list[Batch], seconds: float, reaches_hangs: bool = False
) -> Iterator[Batch]:
    """What ended in the last `seconds` of this history, and what has not ended.

    With `reaches_hangs`, also as much of what led up to a hang that is going on.
    It empties the list as it goes, since the history fills anew while a save is written.
    """
    since_ns = max((batch.clock_ns for batch in batches), default=0) - round(seconds * 1e9)
    latest = {
        (batch.process, subject_of(incident)): incident
        for batch in batches
        for incident in batch.incidents
    }
    going_on = [incident for incident in latest.values() if policy_of(incident.type).is_lasting]
    if reaches_hangs:
        hung_ns = [incident.start_ns for incident in going_on if incident.type == "hang"]
        since_ns = min([since_ns, *(at_ns - round(seconds * 1e9) for at_ns in hung_ns)])
    # A process can have learned its rank in that time, and is still to have one file.
    present = {batch.process: batch.snapshot for batch in batches}
    batches.reverse()
    while batches:
        batch = batches.pop()
        rows = [batch.rows.where(batch["end_ns"] >= since_ns), mark_unfinished(batch.open_spans)]
        losses = tuple(loss for loss in batch.losses if loss.end_ns >= since_ns)
        said = tuple(
            incident
            for incident in batch.incidents
            if incident.end_ns >= since_ns or incident in going_on
        )
        snapshot = present[batch.process].with_names_of(batch.snapshot)
        yield replace(
            batch, rows=Rows.concat(rows), losses=losses, incidents=said, snapshot=snapshot
        )


class FlightRecorder:
    def __init__(
        self,
        traces: Destination,
        keep_mb: float,
        history: History,
        ids: TraceIds,
        ledger: Ledger,
        observers: Observers,
    ) -> None:
        self._history, self._ids, self._ledger, self._observers = history, ids, ledger, observers
        self._root, self._space = traces.folder, traces.space
        self.retention = Retention(self._root, keep_mb * 1e6 * QUOTA_SHARE, of_captures=True)

    async def save(self, reason: str) -> None:
        """`reason` is a word that names the folder."""
        destination = Destination(self._root / "captures" / reason, self._space, self._root)
        group, observers = self._ids.group_trace_id, self._observers
        capture = Capture(destination, Request(), group, self._ledger, observers)
        try:
            paths = await trio.to_thread.run_sync(
                self._write, capture, self._history.batches(), abandon_on_cancel=True
            )
        except OSError as error:
            observers.log(f"cannot save the flight recorder: {describe(error)}", "error")
            return
        if paths:
            folder = min(path.parent for path in paths)
            observers.log(f"{reason}: saved the flight recorder in {folder}")

    def _write(self, capture: Capture, batches: list[Batch]) -> list[Path]:
        for batch in last_seconds(batches, SAVED_SECONDS, reaches_hangs=True):
            capture.write(batch)
        paths = capture.finish()
        for path in paths:
            self.retention.add(path)
        self.retention.enforce(spare=paths)
        return paths
