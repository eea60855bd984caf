"""Answers the page's questions from the store."""

import itertools
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import asdict, replace

from ...sinks.websocket import messages
from ...sinks.websocket.past import Loaded
from ...sinks.websocket.timeline.digest_history import Period as Summed
from ...sinks.websocket.timeline.excerpts import Excerpt
from ...sinks.websocket.timeline.overview import describe_summary
from ...sinks.websocket.timeline.selections import summary_of
from ...sinks.websocket.view_requests import Stretch
from ...sources.store import events
from ...sources.store.batches import batches_of
from ...sources.store.exact import Exact
from ...sources.store.selection import ResolvedSelection, runs_in
from ...sources.store.store import Store
from ...sources.store.sums import sums_of
from ...stream.analysis.ranks.stragglers import JobSummary
from ...stream.model.batch import Batch
from ...stream.model.incident import ReportedIncident
from ...stream.model.process import Process
from ...stream.model.text import short_label
from ...stream.recording.runs import Run, unfinished_text
from ...stream.results.describe import describe_process
from ...stream.results.trend import trend
from ...stream.wire.store.processes import StoredProcess, process_id
from ...stream.wire.store.summaries import as_minutes
from ...stream.wire.store.tables import Minutes, Steps
from ..exporting import joined_for_one_file
from .loading import LONGEST_OF_STEPS_NS, MOST_EXACT_ROWS, fill, plan_loads

_LOADS_KEPT = 2  # whose exact activities stay in memory
_FRESH_SECONDS = 2.0
_STRIP_CELLS, _RUNS_LISTED, _INCIDENTS_LISTED, _PROCESSES_LISTED = 600, 200, 500, 1024


class _UnwantedError(Exception):
    pass


class StoredTimeline:
    """`agent` is the one that it runs in, whose processes the page knows already."""

    def __init__(self, store: Store, agent: str = "") -> None:
        self._store, self._agent = store, agent
        self._keys: dict[str, int] = {}  # by id, so that a process keeps its place on the page
        self._living: dict[str, int] = {}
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
        self._keys = {one.id: one.process.key for one in self._processes} | self._living
        self._runs, self._fresh_until = runs_in(self._processes), time.monotonic() + _FRESH_SECONDS

    def _choice(
        self, from_ns: int, to_ns: int, is_wanted: Callable[[Process], bool]
    ) -> ResolvedSelection:
        numbers = {process: run.number for run in self._runs for process in run.processes}
        own = [
            one
            for one in self._processes
            if one.end_ns >= from_ns and one.start_ns <= to_ns and is_wanted(one.process)
        ]
        own.sort(key=lambda one: (one.process.helper, -numbers[one.process], one.process.rank))
        periods = {one: (max(one.start_ns, from_ns), min(one.end_ns, to_ns)) for one in own}
        return ResolvedSelection(periods, self._runs)

    def _meet(self, living: list[Process]) -> None:
        self._living = {process_id(one, self._agent): one.key for one in living}
        if not self._living.items() <= self._keys.items():
            self._keys, self._fresh_until = self._keys | self._living, 0

    def history(self, at_ns: int | None, living: list[Process]) -> messages.HistoryMessage | None:
        """The run at that time, or the latest."""
        self._meet(living)
        self._refresh()
        if not (runs := [run for run in self._runs if not run.first.helper] or self._runs):
            return None
        run = runs[-1]
        if at_ns is not None:
            run = min(runs[::-1], key=lambda one: max(one.start_ns - at_ns, at_ns - one.end_ns, 0))
        choice = self._choice(run.start_ns, run.end_ns, set(run.processes).__contains__)
        ranks = [one for one in choice.periods if one.process.helper == run.first.helper]
        minutes = self._store.by_process(Minutes, [one.id for one in ranks], *choice.period)
        periods = Minutes.concat(minutes.values())
        if run.end_ns - run.start_ns <= LONGEST_OF_STEPS_NS:
            steps = self._store.by_process(Steps, [ranks[0].id], *choice.period)[ranks[0].id]
            periods = as_minutes(steps) if len(steps) > 1 else periods
        members = {one: minutes[one.id] for one in ranks if (one.process.world_size or 0) > 1}
        # The page of a running agent says by itself that its run goes on.
        is_news = run.is_unfinished and not (self._agent and run.is_being_recorded)
        return messages.HistoryMessage(
            first_ns=min(one.start_ns for one in runs),
            last_ns=max(one.end_ns for one in runs),
            runs=[
                _describe_run(one)
                for one in sorted({*runs[-_RUNS_LISTED:], run}, key=lambda one: one.number)
            ],
            run=run.number,
            notice=unfinished_text(run.number, run.is_being_recorded) if is_news else "",
            from_ns=run.start_ns,
            to_ns=run.end_ns,
            simulated=any(one.simulated for one in run.processes),
            trend=trend(periods, run.start_ns, run.end_ns, _STRIP_CELLS),
            incidents=_most_telling(events.incidents_of(self._store, choice)),
            dropped=events.dropped_in(self._store, choice),
            jobs=[events.job_of(members)] if members else [],
        )

    def load(self, asked: Stretch, instead_of: dict[int, int | None]) -> Loaded:
        """`instead_of` has the start of what memory holds of a process; None if it holds it all."""
        assert asked.start_ns is not None
        self._refresh()
        from_ns, to_ns = asked.start_ns, asked.start_ns + asked.span_ns
        periods = self._choice(from_ns, to_ns, lambda _: True).periods
        loaded = Loaded([_describe(one) for one in periods][:_PROCESSES_LISTED])
        by_key = {one.process.key: one for one in periods}
        wanted = [by_key[key] for key in asked.processes or () if key in by_key]
        if plans := plan_loads(self._exact, {one: periods[one] for one in wanted}, instead_of):
            self._held.append(fill(loaded, self._store, self._exact, plans))
        return loaded

    def summary(
        self, asked: Stretch, is_wanted: Callable[[], bool]
    ) -> messages.SummaryMessage | None:
        """As `report` gives it. None if the viewer has moved on, since a week takes seconds."""
        assert asked.start_ns is not None
        from_ns, to_ns = asked.start_ns, asked.start_ns + asked.span_ns
        choice = self._choice(from_ns, to_ns, lambda one: one.key in (asked.processes or ()))
        if not choice.periods:
            return describe_summary(summary_of({}, from_ns, to_ns, True, [], {}), (from_ns, to_ns))

        def give_way() -> None:
            if not is_wanted():
                raise _UnwantedError

        self._store.between_files = give_way
        try:
            sums = sums_of(self._store, choice, 4 * MOST_EXACT_ROWS)
        except _UnwantedError:
            return None
        finally:
            self._store.between_files = None
        periods = {one.process: Summed(*sums.period, sums.tables[one.id]) for one in choice.periods}
        jobs = self._jobs(from_ns, to_ns, {one.job for one in periods if (one.world_size or 0) > 1})
        return describe_summary(
            summary_of(periods, from_ns, to_ns, sums.is_exact, jobs, {}),
            (from_ns, to_ns),
            asked.flame,
        )

    def _jobs(self, from_ns: int, to_ns: int, names: set[str]) -> list[JobSummary]:
        ranks = self._choice(
            from_ns, to_ns, lambda one: one.job in names and not one.helper
        ).periods
        minutes = self._store.by_process(Minutes, [one.id for one in ranks], from_ns, to_ns)
        return [
            events.job_of({one: minutes[one.id] for one in ranks if one.process.job == name})
            for name in {one.process.job for one in ranks}
        ]

    def excerpts(
        self, from_ns: int, to_ns: int, until: dict[int, int | None], living: list[Process]
    ) -> list[Excerpt]:
        """`until` has the time from which memory holds a process; None if it holds it all.

        Raises KinestreamError if the activities are too many.
        """
        self._meet(living)
        self._fresh_until = 0
        self._refresh()
        choice = self._choice(from_ns, to_ns, lambda one: until.get(one.key, to_ns) is not None)
        periods = {
            one: (start_ns, max(min(end_ns, until.get(one.process.key) or end_ns), start_ns))
            for one, (start_ns, end_ns) in choice.periods.items()
        }
        found = batches_of(self._store, ResolvedSelection(periods, choice.runs)) if periods else ()
        batches = {batch.process: batch for batch in joined_for_one_file(found)}
        return [
            Excerpt(batches[one.process], one.accounted(*period), self._missing(one, period))
            for one, period in periods.items()
        ]

    def _missing(self, stored: StoredProcess, period: tuple[int, int]) -> list[tuple[int, int]]:
        edges = [period[0], *itertools.chain(*self._exact.covered(stored.id, *period)), period[1]]
        return [one for one in zip(edges[::2], edges[1::2], strict=True) if one[0] < one[1]]


def _describe(stored: StoredProcess) -> messages.ShownProcess:
    known = asdict(describe_process(stored.process))
    devices = sorted(stored.devices)
    return messages.ShownProcess(**known, devices=devices, ended=stored.has_ended, gpu_status="")


def _describe_run(run: Run) -> messages.ListedRun:
    label = short_label(run.first.command or run.first.name)
    return messages.ListedRun(run.number, run.start_ns, run.end_ns, label)


def _most_telling(incidents: list[ReportedIncident]) -> list[messages.ShownIncident]:
    """If they are too many, the shortest slow steps give way."""
    by_weight = sorted(
        incidents, key=lambda own: (own.type == "slow_step", own.start_ns - own.end_ns)
    )
    kept = sorted(by_weight[:_INCIDENTS_LISTED], key=lambda own: own.id)
    return [replace(messages.ShownIncident(**asdict(own)), details=None) for own in kept]
