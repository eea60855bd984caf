"""Answers the page's questions from the store."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from ...sinks.websocket.past import Loaded
from ...sinks.websocket.timeline.digest_history import Period as Summed
from ...sinks.websocket.timeline.overview import describe_summary
from ...sinks.websocket.view_requests import Stretch
from ...sources.store import events
from ...sources.store.batches import batches_of
from ...sources.store.choice import Choice, runs_in
from ...sources.store.exact import Exact, Period
from ...sources.store.store import Store
from ...sources.store.sums import sums_of
from ...stream.analysis.plain_data import describe_process
from ...stream.analysis.runs import Run
from ...stream.analysis.trend import trend
from ...stream.link.steps import steps_in
from ...stream.model.batch import Batch
from ...stream.model.losses import Ledger
from ...stream.model.process import Process
from ...stream.model.rows import Rows
from ...stream.model.text import short_label
from ...stream.wire.store.processes import StoredProcess, process_id
from ...stream.wire.store.summaries import as_minutes
from ...stream.wire.store.tables import MINUTE_NS, Minutes, Readings, Steps
from ..exporting import one_file
from . import tracks

MOST_EXACT_ROWS = 300_000  # on the timeline at once
_LOADS_KEPT = 2  # whose exact activities stay in memory
_LONGEST_OF_STEPS_NS = 120 * MINUTE_NS  # a longer stretch is read from the minutes
_AROUND_NS = 10 * 10**9  # the strip of steps shows this much more on each side
_FRESH_SECONDS = 2.0
_STRIP_CELLS, _RUNS_LISTED, _INCIDENTS_LISTED, _PROCESSES_LISTED = 600, 200, 500, 1024


class _UnwantedError(Exception):
    pass


class StoredTimeline:
    """`agent` is the one that it runs in, whose processes the page knows already."""

    def __init__(self, store: Store, agent: str = "") -> None:
        self._store, self._agent = store, agent
        self._keys: dict[str, int] = {}
        self._processes: list[StoredProcess] = []
        self._runs: list[Run] = []
        self._exact, self._fresh_until = Exact(store), 0.0
        self._held: deque[list[Batch]] = deque(maxlen=_LOADS_KEPT)

    def _refresh(self) -> None:
        if time.monotonic() < self._fresh_until:
            return
        self._store.refresh()
        self._exact, self._processes = Exact(self._store), self._store.processes()
        for one in self._processes:
            one.process.key = self._keys.get(one.id, one.process.key)
        self._keys = {one.id: one.process.key for one in self._processes}
        self._runs, self._fresh_until = runs_in(self._processes), time.monotonic() + _FRESH_SECONDS

    def _choice(self, from_ns: int, to_ns: int, is_wanted: Callable[[Process], bool]) -> Choice:
        numbers = {process: run.number for run in self._runs for process in run.processes}
        own = [
            one
            for one in self._processes
            if one.end_ns >= from_ns and one.start_ns <= to_ns and is_wanted(one.process)
        ]
        own.sort(key=lambda one: (one.process.helper, -numbers[one.process], one.process.rank))
        periods = {one: (max(one.start_ns, from_ns), min(one.end_ns, to_ns)) for one in own}
        return Choice(periods, self._runs)

    def history(self, at_ns: int | None, living: list[Process]) -> dict[str, Any]:
        """The run at that time, or the latest."""
        known = {process_id(one, self._agent): one.key for one in living}
        if not known.items() <= self._keys.items():
            self._keys, self._fresh_until = self._keys | known, 0
        self._refresh()
        if not (runs := [run for run in self._runs if not run.first.helper] or self._runs):
            return {}
        run = runs[-1]
        if at_ns is not None:
            run = min(runs[::-1], key=lambda one: max(one.start_ns - at_ns, at_ns - one.end_ns, 0))
        choice = self._choice(run.start_ns, run.end_ns, set(run.processes).__contains__)
        ranks = [one for one in choice.periods if one.process.helper == run.first.helper]
        minutes = self._store.by_process(Minutes, [one.id for one in ranks], *choice.period)
        periods = Minutes.concat(minutes.values())
        if run.end_ns - run.start_ns <= _LONGEST_OF_STEPS_NS:
            steps = self._store.by_process(Steps, [ranks[0].id], *choice.period)[ranks[0].id]
            periods = as_minutes(steps) if len(steps) > 1 else periods
        ledger = Ledger()
        for loss in (
            *(one for _, one in events.losses_of(self._store, choice)),
            *self._store.damaged.values(),
        ):
            ledger.record(loss)
        members = {one: minutes[one.id] for one in ranks if (one.process.world_size or 0) > 1}
        return {
            "first_ns": min(one.start_ns for one in runs),
            "last_ns": max(one.end_ns for one in runs),
            "runs": [
                _describe_run(one)
                for one in sorted({*runs[-_RUNS_LISTED:], run}, key=lambda one: one.number)
            ],
            "run": run.number,
            "from_ns": run.start_ns,
            "to_ns": run.end_ns,
            "simulated": any(one.simulated for one in run.processes),
            "trend": trend(periods, run.start_ns, run.end_ns, _STRIP_CELLS),
            "incidents": _most_telling(events.incidents_of(self._store, choice)),
            "dropped": ledger.listed(),
            "jobs": [events.job_of(members)] if members else [],
        }

    def load(self, asked: Stretch, instead_of: dict[int, int | None]) -> Loaded:
        """`instead_of` has the start of what memory holds of a process; None if it holds it all."""
        assert asked.start_ns is not None
        self._refresh()
        from_ns, to_ns = asked.start_ns, asked.start_ns + asked.span_ns
        everyone = self._choice(from_ns, to_ns, lambda _: True).periods
        loaded = Loaded(from_ns, to_ns, [_describe(one) for one in everyone][:_PROCESSES_LISTED])
        rows_left, plans = MOST_EXACT_ROWS, {}
        by_key = {one.process.key: one for one in everyone}
        for one in [by_key[key] for key in asked.processes or () if key in by_key]:
            period = everyone[one]
            if (held_ns := instead_of.get(one.process.key, period[1] + 1)) is None:
                continue
            covered, count = self._what_is_left(one, period)
            is_exact = bool(covered) and count <= rows_left
            # Memory's outline is better than steps, but not than exact activities.
            if held_ns > period[0] + (period[1] - period[0]) // 4 or (
                is_exact and covered == [period]
            ):
                plans[one] = period, covered, is_exact
                rows_left -= count * is_exact
        if plans:
            self._fill(loaded, plans)
        return loaded

    def _what_is_left(self, stored: StoredProcess, period: Period) -> tuple[list[Period], int]:
        """The times that have exact activities, and about how many those are."""
        if period[1] - period[0] > _LONGEST_OF_STEPS_NS:
            return [], 0
        groups = self._exact.groups({stored.id: period})
        return self._exact.covered(stored.id, *period), sum(
            one.rows_within(*period) for one in groups
        )

    def _fill(
        self, loaded: Loaded, plans: dict[StoredProcess, tuple[Period, list[Period], bool]]
    ) -> None:
        store, ids = self._store, [one.id for one in plans]
        choice = Choice({one: plan[0] for one, plan in plans.items()}, self._runs)
        from_ns, to_ns = choice.period
        is_short = to_ns - from_ns <= _LONGEST_OF_STEPS_NS
        minutes = store.by_process(Minutes, ids, from_ns, to_ns)
        around = (from_ns - _AROUND_NS, to_ns + _AROUND_NS)
        all_steps = store.by_process(Steps, ids, *around) if is_short else {}
        readings = store.by_process(Readings, ids, from_ns, to_ns) if is_short else {}
        losses, batches = events.losses_of(store, choice), []
        for one, (period, covered, is_exact) in plans.items():
            near, own = all_steps.get(one.id, Steps()), {one.id: period}
            steps = near.where((near.ends >= period[0]) & (near["start_ns"] <= period[1]))
            parts = (
                [rows for _, rows in self._exact.read(self._exact.groups(own), own)]
                if is_exact
                else []
            )
            is_whole = is_exact and covered == [period]
            if not is_whole:
                parts += self._stand_ins(
                    one, period, parts, steps, minutes[one.id], readings.get(one.id)
                )
            lost = [loss for key, loss in losses if key == one.id]
            track, batch = tracks.make_track(one, parts, near, lost, period[1])
            loaded.tracks[one.process.key] = track
            loaded.details[one.process.key] = {
                "process": one.process.key,
                "detail": "exact"
                if is_whole
                else "partly_exact"
                if is_exact
                else "steps"
                if len(steps)
                else "minutes",
                "exact": covered if is_short else None,
            }
            batches.append(batch)
        self._held.append(batches)

    def _stand_ins(
        self,
        stored: StoredProcess,
        period: Period,
        exact: list[Rows],
        steps: Steps,
        minutes: Minutes,
        readings: Readings | None,
    ) -> list[Rows]:
        """What is drawn where there are no exact activities."""
        found = [tracks.trend_rows(stored, steps if len(steps) else minutes, *period)]
        if len(steps) <= tracks.MOST_STEPS_DRAWN:
            drawn = np.concatenate([[-1], *(steps_in(rows)[0] for rows in exact)])
            found.append(tracks.step_rows(stored, steps.where(~np.isin(steps["number"], drawn))))
        if readings and not exact:
            found.append(tracks.reading_rows(stored, readings))
        return found

    def summary(self, asked: Stretch, is_wanted: Callable[[], bool]) -> dict[str, Any]:
        """As `report` gives it. Empty if the viewer has moved on, since a week takes seconds."""
        assert asked.start_ns is not None
        from_ns, to_ns = asked.start_ns, asked.start_ns + asked.span_ns
        choice = self._choice(from_ns, to_ns, lambda one: one.key in (asked.processes or ()))
        if not choice.periods:
            return describe_summary({}, from_ns, to_ns, is_exact=True)

        def give_way() -> None:
            if not is_wanted():
                raise _UnwantedError

        self._store.between_files = give_way
        try:
            sums = sums_of(self._store, choice, 4 * MOST_EXACT_ROWS)
        except _UnwantedError:
            return {}
        finally:
            self._store.between_files = None
        periods = {one.process: Summed(*sums.period, sums.tables[one.id]) for one in choice.periods}
        return describe_summary(periods, from_ns, to_ns, sums.is_exact)

    def excerpt(self, from_ns: int, to_ns: int) -> bytes:
        """Empty if no activities are left. Raises KinestreamError if they are too many."""
        self._refresh()
        choice = self._choice(from_ns, to_ns, lambda _: True)
        ids = next(iter(choice.periods)).process.trace_ids if choice.periods else {}
        return one_file(batches_of(self._store, choice) if choice.periods else (), ids)


def _describe(stored: StoredProcess) -> dict[str, Any]:
    known = {"devices": sorted(stored.devices), "ended": stored.has_ended, "gpu_status": ""}
    return describe_process(stored.process) | known


def _describe_run(run: Run) -> dict[str, Any]:
    label = short_label(run.first.command or run.first.name)
    return {"run": run.number, "start_ns": run.start_ns, "end_ns": run.end_ns, "command": label}


def _most_telling(incidents: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """If they are too many, the shortest slow steps give way."""
    by_weight = sorted(
        incidents, key=lambda one: (one["type"] == "slow_step", one["start_ns"] - one["end_ns"])
    )
    kept = sorted(by_weight[:_INCIDENTS_LISTED], key=lambda one: one["id"])
    return [{name: value for name, value in one.items() if name != "details"} for one in kept]
