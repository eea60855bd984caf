"""Reads on from trace files where a killed agent's store ends.

The store is committed every few seconds, and the trace files four times a second.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..sinks.chrome.layout import folder_name
from ..sinks.chrome.windows import GRACE_NS
from ..sinks.files.free_space import FreeSpace
from ..sinks.store.drafts import Drafts
from ..sinks.store.writer import StoreWriter
from ..sources.files.loaded_trace import LoadedTrace
from ..sources.files.loader import NothingToReplayError
from ..sources.store.recording import StoreRecording
from ..sources.store.store import Store
from ..stream.analysis.tables.sums import sum_activities
from ..stream.analysis.time.accountant import LONGEST_WAIT_NS
from ..stream.analysis.time.steps import steps_among
from ..stream.columns.table import Array
from ..stream.config.settings import Config
from ..stream.model.batch import Batch, Shipment
from ..stream.model.digest import Cut, Step
from ..stream.model.incident import Incident
from ..stream.model.kinds import NOTE_CATEGORY
from ..stream.model.losses import LEFT_OUT, UNFINISHED_FILE, Loss
from ..stream.model.process import Process
from ..stream.model.rows import FOREVER, NO_TIME, Rows
from ..stream.recording.exact import read
from ..stream.recording.recording import Periods
from ..stream.runtime.fanout import Outlet
from ..stream.runtime.observers import Observers
from ..stream.runtime.status import Status
from ..stream.runtime.supervisor import Sink
from ..stream.wire.store.processes import StoredProcess
from ..stream.wire.store.tables import Incidents
from .playing import play
from .reading import open_recordings

Identity = tuple[int, int]  # a process's pid and start
_LOOK_BACK_NS = 2 * LONGEST_WAIT_NS  # what ended earlier is taken to be in the store


class _Seam:
    """Where one process's answers end in the store, and which activities are in those."""

    def __init__(self, recording: StoreRecording, stored: StoredProcess) -> None:
        since_ns = stored.end_ns - _LOOK_BACK_NS
        lately: Periods = {stored: (since_ns, FOREVER)}
        # A commit that was cut short has written its digests, but maybe not its minutes.
        digested_ns = max(recording.digests(lately)[stored].digests.end_ns, stored.end_ns)
        self.end_ns = int(recording.minutes(lately)[stored]["end_ns"].max(initial=digested_ns))
        rows = read(recording, stored, lately[stored])
        asked = (max(since_ns, stored.start_ns), self.end_ns)
        has_all = recording.covered(stored, asked) == [asked]
        self._stored_until_ns = since_ns if has_all else self.end_ns
        self._fingerprints = _fingerprints(rows)
        # A step is counted a second after its span, once its GPU work has come.
        counted = recording.steps(lately)[stored]
        found = sum_activities([rows])
        numbers, spans = steps_among(found.spans, found.unfinished)
        self._uncounted = [
            Step(number, start_ns, end_ns, {}, False)
            for number, start_ns, end_ns in zip(
                numbers.tolist(), spans["start_ns"].tolist(), spans["end_ns"].tolist(), strict=True
            )
            if end_ns > counted.ends.max(initial=0)
        ]

    def new(self, rows: Rows) -> Rows:
        rows = rows.where(rows["end_ns"] > self._stored_until_ns)
        return rows.where(~np.isin(_fingerprints(rows), self._fingerprints)) if len(rows) else rows

    def continued(self, batch: Batch) -> Batch:
        """Without what the store has, and with the steps that it lacks."""
        losses = [loss for loss in batch.losses if loss.start_ns >= self.end_ns]
        losses += (
            Loss(gap.stage, LEFT_OUT, 0, self.end_ns, gap.end_ns)  # the store has most of its count
            for gap in batch.losses
            if gap.reason == LEFT_OUT and gap.start_ns < self.end_ns < gap.end_ns
        )
        batch = replace(batch, losses=tuple(losses))
        if not (digest := batch.digest):
            return batch
        steps, self._uncounted = [*self._uncounted, *digest.steps], []
        steps = [step._replace(split={}) if step.start_ns < self.end_ns else step for step in steps]
        digest = replace(digest, start_ns=max(digest.start_ns, self.end_ns), steps=steps)
        # Its collectives would be numbered anew.
        digest.end_ns, digest.collectives = max(digest.end_ns, digest.start_ns), []
        return replace(batch, digest=digest)


def _fingerprints(rows: Rows) -> Array:
    """Of what a trace file keeps exactly."""
    durations = rows["end_ns"] - rows["start_ns"]
    return np.asarray(
        rows["start_ns"] ^ durations * 0x1E3779B97F4A7C15 ^ rows["kind"].astype(np.int64) << 56
    )


def recover(
    config: Config,
    store: Store,
    headers: dict[Path, dict[str, Any]],
    make_folder: Callable[[], Path],
) -> None:
    """`headers` are those of the trace files whose agents also wrote this store."""
    known = _by_identity(store.processes())
    marked_dead = {agent for agent, writer in store.writers().items() if not writer.is_alive}
    unfinished = {key for key, stored in known.items() if stored.whole_until_ns != FOREVER}
    by_agent: dict[str, dict[Identity, list[Path]]] = {}
    for path, header in headers.items():
        pid, started_ns, agent = (header.get(key) for key in ("pid", "started_ns", "agent"))
        if type(pid) is int and type(started_ns) is int:
            if type(agent) is not str:  # an earlier release did not say
                agent = [*known[pid, started_ns].agents][-1] if (pid, started_ns) in known else ""
            if agent in marked_dead or (pid, started_ns) in unfinished:
                by_agent.setdefault(agent, {}).setdefault((pid, started_ns), []).append(path)
    for agent, files in by_agent.items():
        written = StoreRecording(store.written_by(agent))
        parts = _by_identity(written.stored)
        paths = [
            path
            for key, own in files.items()
            if key in parts or agent in marked_dead
            for path in _with_more_than(parts.get(key), own)
        ]
        # Their warnings would say only that they are cut short, which the run's loss says too.
        with (
            contextlib.suppress(NothingToReplayError),
            open_recordings(
                dict.fromkeys(paths, False), lambda _: None, config.reserve_mb
            ) as found,
        ):
            keys = {one.process: (one.process.pid, one.started_ns) for one in found}
            seams = {one: _Seam(written, parts[key]) for one, key in keys.items() if key in parts}
            ids = {process: known[key].id for process, key in keys.items() if key in known}
            unlisted = [known[key] for key in keys.values() if key in known and key not in parts]
            store.pass_over(agent, _in_first_commit(written, unlisted))
            _play(config, store, found, seams, ids, into := make_folder())
            store.add_folder(into, recovered_from=agent)


def _by_identity(processes: list[StoredProcess]) -> dict[Identity, StoredProcess]:
    return {(one.process.pid, one.process.started_ns): one for one in processes if one.agents}


def _in_first_commit(written: StoreRecording, unlisted: list[StoredProcess]) -> list[str]:
    """A longer history has lost its list of processes, and the trace files may lack its start."""
    found = written.digests(dict.fromkeys(unlisted, (NO_TIME, FOREVER)))
    return [
        stored.id
        for stored in unlisted
        if found[stored].digests.end_ns <= found[stored].digests.start_ns + _LOOK_BACK_NS
    ]


def _with_more_than(stored: StoredProcess | None, paths: list[Path]) -> list[Path]:
    """Of one process's files, those of the windows in which the store's part ends, and later."""
    if stored is None:
        return paths
    if stored.whole_until_ns == FOREVER:
        return []
    windows = {
        path: (path.parent.parent if path.parent.name == "helpers" else path.parent).name
        for path in paths
    }
    since = folder_name(stored.whole_until_ns - GRACE_NS)
    first = max((window for window in windows.values() if window <= since), default="")
    return [path for path, window in windows.items() if window >= first]


def _play(
    config: Config,
    store: Store,
    recordings: list[LoadedTrace],
    seams: dict[Process, _Seam],
    ids: dict[Process, str],
    into: Path,
) -> None:
    since_ns = min(recording.first_ns for recording in recordings)
    told = {
        incident
        for rows in store.scan(Incidents, since_ns)
        for incident in zip(*(rows[name].tolist() for name in Incident._fields[:3]), strict=True)
    }
    untold = {}
    for recording in recordings:
        process = recording.process
        untold[process] = tuple(one for one in process.recorded if one[:3] not in told)
        recording.losses = tuple(one for one in recording.losses if one.reason != UNFINISHED_FILE)
        process.started_ns = recording.started_ns
        if seam := seams.get(process):
            until_ns = max(recording.last_work_ns or recording.last_ns, seam.end_ns)
            process.cut = Cut((seam.end_ns, until_ns), whole_steps_only=False)
            process.origin = process.origin._replace(has_startup=False, lacks_steps=False)

    def only_new(shipment: Shipment) -> Shipment:
        rows = shipment.rows.where(shipment.rows["category"] != NOTE_CATEGORY)
        seam = seams.get(shipment.process)
        return replace(shipment, rows=seam.new(rows) if seam else rows)

    def make_sink(status: Status, observers: Observers) -> Sink:
        drafts = Drafts(into, FreeSpace(into, config.reserve_mb))
        writer = StoreWriter(drafts, math.inf, status.ledger, observers, ids)

        async def sink(batches: Outlet) -> None:
            async for batch in batches:
                if seam := seams.get(batch.process):
                    batch = seam.continued(batch)
                writer.add(replace(batch, incidents=untold[batch.process] if batch.final else ()))
            writer.commit(is_last=True)

        return sink

    play(config, recordings, make_sink, prepare=only_new)
