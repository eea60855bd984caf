"""Runs trace files through the pipeline of a live agent, and keeps its answers."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import trio

from ...sources.files.loaded_trace import LoadedTrace
from ...sources.files.player import Player
from ...stream.analysis.tables.declarations import STORED
from ...stream.analysis.tables.trimming import trimmed
from ...stream.analysis.tables.view import as_shown
from ...stream.analysis.time.stretch import StepSums, compared, launch_times
from ...stream.config.settings import Config
from ...stream.model.batch import Batch, Relayed, Shipment
from ...stream.model.digest import Step, Tables, merge_tables
from ...stream.model.errors import KinestreamError
from ...stream.model.incident import ReportedIncident
from ...stream.model.rows import Rows
from ...stream.recording.runs import runs_of
from ...stream.recording.summary import ProcessSummary, Summary
from ...stream.runtime.control import Control
from ...stream.runtime.fanout import Outlet
from ...stream.runtime.observers import Observers, say
from ...stream.runtime.pipeline import Pipeline
from ...stream.runtime.status import Status
from ...stream.runtime.supervisor import NamedSink, Sink
from ...stream.wire.store.summaries import as_minutes, stored_steps
from ..reading import open_recordings

_MAX_HELD_ROWS = 1 << 22  # a file with no steps would be held whole
_MOST_STACKS = 1 << 14


def warn(text: str) -> None:
    say(f"warning: {text}")


class _Collected:
    """Of one process."""

    def __init__(self) -> None:
        self._tables: Tables = {}
        self._steps: list[Step] = []
        self._held: list[Rows] = []
        self._in_steps = StepSums()

    def add(self, batch: Batch, by_step: bool) -> None:
        if by_step and len(batch):
            self._held.append(compared(batch.rows))
            while sum(map(len, self._held)) > _MAX_HELD_ROWS:
                del self._held[0]
        if digest := batch.digest:
            self._tables = merge_tables([self._tables, digest.tables])
            stacks = {key: one for key, one in self._tables.items() if key[0] not in STORED}
            self._tables |= trimmed(stacks, _MOST_STACKS)
            self._steps += digest.steps
            if by_step and (steps := [step for step in digest.steps if step.number]):
                rows = Rows.concat(self._held)
                starts, ends = np.array(sorted((step.start_ns, step.end_ns) for step in steps)).T
                self._in_steps.add(rows, starts, ends)
                self._held = [rows.where(launch_times(rows) >= ends.max())]

    def observed(self) -> ProcessSummary:
        steps, counted = stored_steps(self._steps), sum(bool(one.number) for one in self._steps)
        return ProcessSummary(
            as_shown(self._tables),
            steps,
            as_minutes(steps),
            as_shown(self._in_steps.total()),
            counted,
        )


def play(
    config: Config,
    recordings: list[LoadedTrace],
    make_sink: Callable[[Status, Observers], Sink],
    on_incident: Callable[[ReportedIncident], object] = lambda _: None,
    prepare: Callable[[Shipment], Shipment] = lambda shipment: shipment,
) -> Status:
    with contextlib.closing(Observers()) as observers:
        status, control = Status(live=False), Control(config.collection)
        sinks = [NamedSink("report", make_sink(status, observers))]

        async def run() -> None:
            send, receive = trio.open_memory_channel[Shipment | Relayed](1)
            pipeline = Pipeline(config, control, status, observers, sinks, on_incident)
            async with trio.open_nursery() as nursery, send:
                nursery.start_soon(pipeline.run, receive)
                await Player(recordings, config).run(send, prepare)

        try:
            trio.run(run)
        except* KeyboardInterrupt:
            raise KeyboardInterrupt from None
    stages = {one.stage for one in status.ledger.listed()}
    if status.outlets[0].dropped or stages & {"agent", "store"}:
        raise KinestreamError("the analysis did not finish")
    return status


def study_files(config: Config, files: dict[Path, bool], by_step: bool) -> Summary:
    with open_recordings(files, warn, config.reserve_mb, for_answers=True) as recordings:
        periods = {one.process: (one.first_ns, one.last_ns) for one in recordings}
        in_order = sorted(periods, key=lambda one: (one.helper, one.rank))
        collected, incidents = {one: _Collected() for one in in_order}, list[ReportedIncident]()

        async def sink(batches: Outlet) -> None:
            async for batch in batches:
                collected[batch.process].add(batch, by_step)

        status = play(config, recordings, lambda *_: sink, incidents.append)
    runs = runs_of(periods, {one.process for one in recordings if one.is_unfinished})
    latest = {run.first.job: run for run in runs}
    return Summary(
        {process: one.observed() for process, one in collected.items()},
        runs,
        (runs[0].start_ns, max(run.end_ns for run in runs)),
        status.totals.activities,
        status.ledger.listed(),
        incidents,
        [(latest.get(key), job.summary(key)) for key, job in status.answers.jobs.items()],
    )
