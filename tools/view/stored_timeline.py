"""Answers the page's questions from the store."""

import time
from collections.abc import Callable

from msgspec.structs import asdict, replace

from ...sinks.websocket import messages
from ...sinks.websocket.past import Loaded
from ...sinks.websocket.timeline.overview import describe_summary
from ...sinks.websocket.timeline.selections import summary_of
from ...sinks.websocket.view_requests import Stretch, Summary
from ...sources.store.recording import StoreRecording
from ...sources.store.store import Store
from ...stream.analysis.incidents.policy import least_telling_last
from ...stream.model.incident import ReportedIncident
from ...stream.model.process import Process
from ...stream.model.recorded import RecordedProcess
from ...stream.model.rows import Period
from ...stream.model.text import short_label
from ...stream.recording.excerpts import Excerpt, excerpts_of
from ...stream.recording.goodput import goodput_of
from ...stream.recording.runs import Run, unfinished_text
from ...stream.recording.selection import between, runs_in
from ...stream.recording.summarise import dropped_in, incidents_of, jobs_of, left_out_of
from ...stream.results.describe import describe_process
from ...stream.results.trend import trend
from ...stream.wire.store.processes import process_id
from ...stream.wire.store.summaries import as_minutes
from ...stream.wire.store.tables import Minutes
from .loading import LONGEST_OF_STEPS_NS, MOST_EXACT_ROWS, TrackLoader

_FRESH_SECONDS = 2.0
_MOST_ROWS_SUMMED = 4 * MOST_EXACT_ROWS
_STRIP_CELLS, _RUNS_LISTED, _INCIDENTS_LISTED, _PROCESSES_LISTED = 600, 200, 500, 1024


class _UnwantedError(Exception):
    pass


class StoredTimeline:
    """`agent` is the one that it runs in, whose processes the page knows already."""

    def __init__(self, store: Store, agent: str = "") -> None:
        self._store, self._agent = store, agent
        self._keys: dict[str, int] = {}  # by id, so that a process keeps its place on the page
        self._living: dict[str, int] = {}
        self._latest: StoreRecording | None = None
        self._loader, self._fresh_until = TrackLoader(), 0.0

    def _recording(self) -> StoreRecording:
        if not self._latest or time.monotonic() >= self._fresh_until:
            self._store.refresh()
            self._latest = StoreRecording(self._store)
            for stored in self._latest.stored:
                stored.process.key = self._keys.get(stored.id, stored.process.key)
            self._keys = {own.id: own.process.key for own in self._latest.stored} | self._living
            self._fresh_until = time.monotonic() + _FRESH_SECONDS
        return self._latest

    def meet(self, living: list[Process]) -> None:
        """These have their keys already."""
        self._living = {process_id(process, self._agent): process.key for process in living}
        if not self._living.items() <= self._keys.items():
            self._keys, self._fresh_until = self._keys | self._living, 0

    def history(self, at_ns: int | None) -> messages.HistoryMessage | None:
        """The run at that time, or the latest."""
        recording = self._recording()
        runs = runs_in(recording.processes())
        if not (runs := [run for run in runs if not run.first.helper] or runs):
            return None
        run = runs[-1]
        if at_ns is not None:
            run = min(runs[::-1], key=lambda run: max(run.start_ns - at_ns, at_ns - run.end_ns, 0))
        is_member = set(run.processes).__contains__
        selection = between(recording.processes(), (run.start_ns, run.end_ns), is_member)
        ranks = {own: at for own, at in selection.periods.items() if not own.process.helper}
        ranks = ranks or selection.periods
        minutes, first = recording.minutes(ranks), next(iter(ranks))
        periods = Minutes.concat(minutes.values())
        if run.end_ns - run.start_ns <= LONGEST_OF_STEPS_NS:
            steps = recording.steps({first: ranks[first]})[first]
            periods = as_minutes(steps) if len(steps) > 1 else periods
        jobs = jobs_of(recording, selection, _MOST_ROWS_SUMMED)
        # The page of a running agent says by itself that its run goes on.
        is_news = run.is_unfinished and not (self._agent and run.is_being_recorded)
        listed = sorted({*runs[-_RUNS_LISTED:], run}, key=lambda run: run.number)
        return messages.HistoryMessage(
            first_ns=min(run.start_ns for run in runs),
            last_ns=max(run.end_ns for run in runs),
            runs=[*map(_describe_run, listed)],
            run=run.number,
            notice=unfinished_text(run.number, run.is_being_recorded) if is_news else "",
            from_ns=run.start_ns,
            to_ns=run.end_ns,
            simulated=any(process.simulated for process in run.processes),
            trend=trend(periods, run.start_ns, run.end_ns, _STRIP_CELLS),
            incidents=_most_telling(incidents_of(recording, selection)),
            dropped=dropped_in(recording, selection),
            left_out=left_out_of(recording, selection),
            jobs=[compared.job for compared in jobs.values()],
            goodput=goodput_of(recording, ranks, is_whole=True),
        )

    def load(self, asked: Stretch, instead_of: dict[int, int | None]) -> Loaded:
        """`instead_of` has the start of what memory holds of a process; None if it holds it all."""
        recording, keys = self._recording(), asked.processes or ()
        periods = between(recording.processes(), asked.period(), lambda _: True).periods
        loaded = Loaded([_describe(recorded) for recorded in periods][:_PROCESSES_LISTED])
        self._loader.fill(loaded, recording, periods, keys, instead_of)
        return loaded

    def summary(
        self, asked: Summary, is_wanted: Callable[[], bool]
    ) -> messages.SummaryMessage | None:
        """None if the viewer has moved on, since a week takes seconds."""

        def give_way() -> None:
            if not is_wanted():
                raise _UnwantedError

        recording, period, keys = self._recording(), asked.period(), asked.processes or ()
        self._store.between_files = give_way
        try:
            summary = summary_of(recording, period, keys, _MOST_ROWS_SUMMED, bool(asked.flame))
        except _UnwantedError:
            return None
        finally:
            self._store.between_files = None
        return describe_summary(summary, period, asked.flame)

    def excerpts(self, period: Period, whole: set[int]) -> list[Excerpt]:
        """Not of the processes with the keys `whole`. Raises KinestreamError if it is too much."""
        self._fresh_until = 0
        recording = self._recording()
        selection = between(recording.processes(), period, lambda process: process.key not in whole)
        return excerpts_of(recording, selection) if selection.periods else []


def _describe(recorded: RecordedProcess) -> messages.ShownProcess:
    known = asdict(describe_process(recorded.process))
    devices = recorded.extent.gpus
    return messages.ShownProcess(**known, devices=devices, ended=recorded.has_ended, gpu_status="")


def _describe_run(run: Run) -> messages.ListedRun:
    label = short_label(run.first.command or run.first.name)
    return messages.ListedRun(run.number, run.start_ns, run.end_ns, label)


def _most_telling(incidents: list[ReportedIncident]) -> list[messages.ShownIncident]:
    by_weight = sorted(incidents, key=least_telling_last)
    kept = sorted(by_weight[:_INCIDENTS_LISTED], key=lambda own: own.id)
    return [replace(messages.ShownIncident(**asdict(own)), details=None) for own in kept]
