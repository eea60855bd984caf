"""Loads one stretch for the timeline, in the finest detail that is left and can be shown."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...sinks.websocket.messages import Detail, DetailLevel
from ...sinks.websocket.past import Loaded
from ...sinks.websocket.timeline.track import Track
from ...sinks.websocket.view_requests import MAX_PROCESSES
from ...sources.store.recording import StoreRecording
from ...stream.link.steps import steps_in
from ...stream.model.batch import Batch
from ...stream.model.recorded import RecordedProcess
from ...stream.model.rows import Period, Rows
from ...stream.recording.exact import read
from ...stream.recording.recording import Periods
from ...stream.wire.store.summaries import as_minutes
from ...stream.wire.store.tables import MINUTE_NS, Steps
from . import tracks

MOST_EXACT_ROWS = 300_000  # on the timeline at once
LONGEST_OF_STEPS_NS = 120 * MINUTE_NS  # a longer stretch is read from the minutes
_MOST_STEPS_DRAWN = 4000
_AROUND_NS = 10 * 10**9  # the strip of steps shows this much more on each side
_LOADS_KEPT = 2  # whose exact activities stay in memory


class _Plan(NamedTuple):
    period: Period
    covered: list[Period] | None  # by exact activities; None if the period is too long to look
    reads_exact: bool

    @property
    def is_whole(self) -> bool:
        return self.reads_exact and self.covered == [self.period]


class _Held(NamedTuple):
    """The track refers to the batch only weakly, and falls back on an outline without it."""

    track: Track
    batch: Batch
    period: Period
    detail: DetailLevel

    def has_around(self, recorded: RecordedProcess, period: Period) -> bool:
        """Whether it is exact, and the period is well inside it or at an end of its process."""
        start_ns, end_ns = self.period
        from_ns, to_ns = _widened(recorded, period, (end_ns - start_ns) // 8)
        return self.detail == "exact" and start_ns <= from_ns and to_ns <= end_ns


class TrackLoader:
    def __init__(self) -> None:
        self._loads: deque[dict[int, _Held]] = deque([{}], maxlen=_LOADS_KEPT)

    def fill(
        self,
        loaded: Loaded,
        recording: StoreRecording,
        periods: Periods,
        keys: Sequence[int],
        instead_of: dict[int, int | None],
    ) -> None:
        """Loads the processes with these keys, and the others of that time if there is room."""
        by_key = {recorded.process.key: recorded for recorded in periods}
        wanted = [by_key.pop(key) for key in keys if key in by_key]
        plans = _plan(recording, {own: periods[own] for own in wanted}, instead_of)
        others = {own: periods[own] for key, own in by_key.items() if key not in instead_of}
        if _are_few(recording, [*plans, *others]):
            plans |= _plan(recording, others, instead_of)
        room, held = MOST_EXACT_ROWS // max(len(plans), 1), {}
        for recorded, plan in plans.items():
            key = recorded.process.key
            own = self._loads[-1].get(key)
            if not (plan.is_whole and own and own.has_around(recorded, plan.period)):
                own = _load(recording, recorded, plan, room)
            held[key], loaded.tracks[key] = own, own.track
            loaded.details[key] = Detail(key, own.detail, plan.covered)
        self._loads.append(held)


def _are_few(recording: StoreRecording, processes: list[RecordedProcess]) -> bool:
    is_short = all(own.end_ns - own.start_ns <= LONGEST_OF_STEPS_NS for own in processes)
    counts = (recording.count(recorded, recorded.period) for recorded in processes)
    return len(processes) <= MAX_PROCESSES and is_short and sum(counts) <= MOST_EXACT_ROWS


def _plan(
    recording: StoreRecording, periods: Periods, instead_of: dict[int, int | None]
) -> dict[RecordedProcess, _Plan]:
    """For the processes of which the store has more than memory. The first get the activities."""
    rows_left, plans = MOST_EXACT_ROWS, {}
    for recorded, period in periods.items():
        from_ns, to_ns = period
        if (held_from_ns := instead_of.get(recorded.process.key, to_ns + 1)) is None:
            continue
        covered, count = None, 0
        if to_ns - from_ns <= LONGEST_OF_STEPS_NS:
            covered, count = recording.covered(recorded, period), recording.count(recorded, period)
        plan = _Plan(period, covered, bool(covered) and count <= rows_left)
        # Memory's outline is better than steps, if it has most of the stretch.
        if plan.is_whole or held_from_ns > from_ns + (to_ns - from_ns) // 4:
            plans[recorded], rows_left = plan, rows_left - count * plan.reads_exact
    return plans


def _widened(recorded: RecordedProcess, period: Period, by_ns: int) -> Period:
    return max(period[0] - by_ns, recorded.start_ns), min(period[1] + by_ns, recorded.end_ns)


def _load(recording: StoreRecording, recorded: RecordedProcess, plan: _Plan, room: int) -> _Held:
    period, parts = plan.period, list[Rows]()
    if plan.is_whole:
        # A search and a kernel's links lead out of the view, as they do in an agent's memory.
        margin_ns = LONGEST_OF_STEPS_NS // 8
        while margin_ns and recording.count(recorded, _widened(recorded, period, margin_ns)) > room:
            margin_ns //= 4
        period = _widened(recorded, period, margin_ns)
    asked, steps = {recorded: period}, Steps()
    if plan.reads_exact:
        parts.append(read(recording, recorded, period))
    if plan.covered is not None:
        steps = recording.steps({recorded: _widened(recorded, period, _AROUND_NS)})[recorded]
    inside = steps.touching(period)
    if not plan.is_whole:
        periods = as_minutes(inside) if len(inside) else recording.minutes(asked)[recorded]
        parts.append(tracks.trend_rows(recorded, periods, *period))
        if len(inside) <= _MOST_STEPS_DRAWN:
            undrawn = ~np.isin(inside["number"], steps_in(parts[0])[0])
            parts.append(tracks.step_rows(recorded, inside.where(undrawn)))
    if plan.covered == []:
        parts.append(tracks.reading_rows(recorded, recording.readings(asked)[recorded]))
    losses = [loss for owner, loss in recording.losses(asked) if owner is recorded]
    track, batch = tracks.make_track(recorded, parts, steps, losses, period[1])
    if plan.reads_exact:
        return _Held(track, batch, period, "exact" if plan.is_whole else "partly_exact")
    return _Held(track, batch, period, "steps" if len(inside) else "minutes")
