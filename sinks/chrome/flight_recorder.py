"""The flight recorder: saves the agent's recent history when something has gone wrong."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import trio

from ...stream.analysis.incidents.policy import policy_of, subject_of
from ...stream.config.capture_request import Request
from ...stream.config.settings import Config
from ...stream.config.trace_ids import TraceIds
from ...stream.model.batch import Batch
from ...stream.model.errors import describe
from ...stream.model.losses import Ledger
from ...stream.model.metadata import mark_unfinished
from ...stream.model.rows import Rows
from ...stream.runtime.history import History
from ...stream.runtime.observers import Observers
from ..files.free_space import FreeSpace
from ..files.retention import Retention
from .capture import Capture
from .file import chrome_format

SAVED_SECONDS = 30.0
QUIET_SECONDS = 60.0
QUOTA_SHARE = 0.25  # of --keep-mb, and on top of it


def last_seconds(
    batches: list[Batch], seconds: float, reaches_hangs: bool = False
) -> Iterator[Batch]:
    """What ended in the last `seconds` of this history, and what has not ended.

    With `reaches_hangs`, also as much of what led up to a hang that is going on.
    It empties the list as it goes, since the history fills anew while a save is written.
    """
    since_ns = max((batch.clock_ns for batch in batches), default=0) - round(seconds * 1e9)
    latest = {(batch.process, subject_of(one)): one for batch in batches for one in batch.incidents}
    going_on = [one for one in latest.values() if policy_of(one.type).is_lasting]
    if reaches_hangs:
        hung_ns = [one.start_ns for one in going_on if one.type == "hang"]
        since_ns = min([since_ns, *(at_ns - round(seconds * 1e9) for at_ns in hung_ns)])
    batches.reverse()
    while batches:
        batch = batches.pop()
        rows = [batch.rows.where(batch["end_ns"] >= since_ns), mark_unfinished(batch.open_spans)]
        losses = tuple(loss for loss in batch.losses if loss.end_ns >= since_ns)
        said = tuple(one for one in batch.incidents if one.end_ns >= since_ns or one in going_on)
        yield replace(batch, rows=Rows.concat(rows), losses=losses, incidents=said)


class FlightRecorder:
    def __init__(
        self,
        config: Config,
        history: History,
        ids: TraceIds,
        ledger: Ledger,
        observers: Observers,
        space: FreeSpace | None = None,
    ) -> None:
        self._history, self._ids, self._ledger, self._observers = history, ids, ledger, observers
        self._root, self._space = config.trace_dir, space
        self._folder, quota_bytes = self._root / "captures", config.keep_mb * 1e6 * QUOTA_SHARE
        self.retention = Retention(self._folder, chrome_format(ids, self._root), quota_bytes, 2)
        self._quiet_until: dict[str, float] = {}  # by reason, so a slow step cannot hide a hang

    async def save(self, reason: str) -> bool:
        """Returns False if it saved too recently. `reason` is a word that names the folder."""
        if trio.current_time() < self._quiet_until.get(reason, -1):
            return False
        self._quiet_until[reason] = trio.current_time() + QUIET_SECONDS
        batches, observers = self._history.batches(), self._observers
        try:
            paths = await trio.to_thread.run_sync(
                self._write, batches, reason, abandon_on_cancel=True
            )
        except OSError as error:
            observers.log(f"cannot save the flight recorder: {describe(error)}", "error")
            return False
        for path in paths:
            observers.tell("destination", kind="capture_file", target=str(path))
        if paths:
            observers.log(
                f"{reason}: saved the flight recorder in {min(path.parent for path in paths)}"
            )
        return True

    def _write(self, batches: list[Batch], reason: str) -> list[Path]:
        folder, group = self._folder / reason, self._ids.group_trace_id
        capture = Capture(
            folder, Request(), group, self._ledger, self._observers, self._root, self._space
        )
        for batch in last_seconds(batches, SAVED_SECONDS, reaches_hangs=True):
            capture.write(batch)
        paths = capture.finish()
        for path in paths:
            self.retention.add(path)
        self.retention.enforce(spare=paths)
        return paths
