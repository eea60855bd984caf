"""Makes a track of the timeline from whatever the store has left of one stretch."""

from typing import Any

import numpy as np

from ...sinks.websocket.timeline.track import Track
from ...stream.columns.loops import group_rows
from ...stream.link.steps import STEP_TID
from ...stream.model.batch import Batch
from ...stream.model.host import SHOWN
from ...stream.model.kinds import Kind
from ...stream.model.losses import Loss
from ...stream.model.metadata import encode_metadata
from ...stream.model.recorded import RecordedProcess
from ...stream.model.rows import NO_ROWS, Rows
from ...stream.results.trend import trend
from ...stream.wire.store.summaries import steps_from
from ...stream.wire.store.tables import Minutes, Readings, Steps

_CELLS, _MOST_STEPS = 1000, 8192


def make_track(
    recorded: RecordedProcess, parts: list[Rows], steps: Steps, losses: list[Loss], to_ns: int
) -> tuple[Track, Batch]:
    recorded.process.thread_names.setdefault((recorded.process.pid, STEP_TID), "steps")
    track = Track(recorded.process)
    batch = Batch(recorded.process, Rows.concat(parts), to_ns, losses=tuple(losses), final=True)
    track.add(batch, batch)
    track.flush()
    track.devices |= set(recorded.extent.gpus)
    # The slowest of each few, since that is the one that people look for.
    order = (-steps["duration_ns"]).argsort(kind="stable")
    slowest = order.take(group_rows(order * _MOST_STEPS // max(len(steps), 1))[0])
    track.add_steps(steps_from(steps.take(np.sort(slowest))))
    return track, batch


def step_rows(recorded: RecordedProcess, steps: Steps) -> Rows:
    if not len(steps):
        return NO_ROWS
    listed = steps_from(steps)
    splits = ({f"{part}_ns": ns for part, ns in step.split.items()} for step in listed)
    return Rows.of(
        kind=Kind.USER_ANNOTATION,
        name=[f"ProfilerStep#{step.number}" for step in listed],
        metadata=[*map(encode_metadata, splits)],
        start_ns=steps["start_ns"],
        end_ns=steps.ends,
        pid=recorded.process.pid,
        tid=STEP_TID,
    )


def trend_rows(recorded: RecordedProcess, periods: Minutes, from_ns: int, to_ns: int) -> Rows:
    """Step time and the GPU's busy share, as counters."""
    device, points = min(recorded.extent.gpus, default=-1), []
    for cell in trend(periods, from_ns, to_ns, _CELLS):
        if cell.mean_step_ns is not None:
            points.append(("step time (ms)", device, cell.start_ns, cell.mean_step_ns / 1e6))
        if cell.busy is not None:
            points.append(("GPU busy (%)", device, cell.start_ns, round(100 * cell.busy, 1)))
    return _counters(recorded, points)


def reading_rows(recorded: RecordedProcess, readings: Readings) -> Rows:
    is_of_host = np.array([name.partition("/")[0] in SHOWN for name in readings["name"]], np.bool_)
    readings = readings.where((readings["device"] >= 0) | is_of_host)
    columns = (readings[name].tolist() for name in ("name", "device", "start_ns", "mean"))
    points = [(name.replace("/", ": "), *rest) for name, *rest in zip(*columns, strict=True)]
    return _counters(recorded, points)


def _counters(recorded: RecordedProcess, points: list[Any]) -> Rows:
    if not points:
        return NO_ROWS
    names, devices, times, values = zip(*points, strict=True)
    return Rows.of(
        kind=Kind.COUNTER,
        name=names,
        metadata=[encode_metadata({"value": value}) for value in values],
        start_ns=times,
        end_ns=times,
        pid=recorded.process.pid,
        device=devices,
    )
