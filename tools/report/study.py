"""Runs trace files through the pipeline of a live agent, and keeps its answers."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import trio

from ...sources.files.loader import find_files
from ...sources.files.player import Player
from ...stream.analysis.estimates import Estimator
from ...stream.analysis.sums import sum_activities
from ...stream.config.settings import Config
from ...stream.model.batch import Batch, Relayed, Shipment
from ...stream.model.digest import Step, Tables, merge_tables
from ...stream.model.errors import KinestreamError
from ...stream.model.kinds import GPU_WORK, Kind
from ...stream.model.process import Process
from ...stream.model.rows import NO_TIME, Rows
from ...stream.model.sampling import is_sampled
from ...stream.runtime.control import Control
from ...stream.runtime.fanout import Outlet
from ...stream.runtime.observers import Observers, say
from ...stream.runtime.pipeline import Pipeline
from ...stream.runtime.status import Status
from ...stream.runtime.supervisor import NamedSink
from ..reading import open_recordings

_COMPARED = GPU_WORK | {Kind.CPU_OP}
_COLUMNS = ("kind", "name", "start_ns", "end_ns", "device", "op", "launch_ns")
_MAX_HELD_ROWS = 1 << 22  # a file with no steps would be held whole


@dataclass
class Findings:
    """Of one process."""

    tables: Tables = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    in_steps: Tables = field(default_factory=dict)  # of what those steps launched, but for step 0
    _held: list[Rows] = field(default_factory=list)
    _estimator: Estimator = field(default_factory=Estimator)

    def add(self, batch: Batch, by_step: bool) -> None:
        if by_step and len(batch):
            columns = *_COLUMNS, *["probability"] * is_sampled(batch.rows)
            self._held.append(batch.rows.only(*columns).where(batch.rows.is_kind(_COMPARED)))
            while sum(map(len, self._held)) > _MAX_HELD_ROWS:
                del self._held[0]
        if digest := batch.digest:
            self.tables = merge_tables([self.tables, digest.tables])
            self.steps += digest.steps
            if by_step and (steps := [step for step in digest.steps if step.number]):
                self._count_steps(steps)
            self.in_steps = merge_tables([self.in_steps, self._estimator.take(batch.final)])

    def _count_steps(self, steps: list[Step]) -> None:
        rows = Rows.concat(self._held)
        starts, ends = np.array(sorted((step.start_ns, step.end_ns) for step in steps)).T
        times = np.where(rows["launch_ns"] == NO_TIME, rows["start_ns"], rows["launch_ns"])
        at = starts.searchsorted(times, "right") - 1
        inside = rows.where((at >= 0) & (times < ends.take(at)))
        self._estimator.add([inside])
        self.in_steps = merge_tables([self.in_steps, sum_activities([inside]).tables])
        self._held = [rows.where(times >= ends.max())]


@dataclass
class Study:
    status: Status
    processes: dict[Process, Findings]
    incidents: list[dict[str, Any]]


def study(config: Config, paths: Sequence[Path], by_step: bool = False) -> Study:
    files = find_files(paths)
    with (
        open_recordings(
            files, lambda text: say(f"warning: {text}"), config.reserve_mb
        ) as recordings,
        contextlib.closing(Observers()) as observers,
    ):
        in_order = sorted(
            (one.process for one in recordings), key=lambda one: (one.helper, one.rank)
        )
        status, control = Status(live=False), Control(config.collection)
        found = Study(status, {process: Findings() for process in in_order}, [])

        async def sink(batches: Outlet) -> None:
            async for batch in batches:
                found.processes[batch.process].add(batch, by_step)

        async def play() -> None:
            send, receive = trio.open_memory_channel[Shipment | Relayed](1)
            sinks = [NamedSink("report", sink)]
            pipeline = Pipeline(config, control, status, observers, sinks, found.incidents.append)
            async with trio.open_nursery() as nursery, send:
                nursery.start_soon(pipeline.run, receive)
                await Player(recordings, config).run(send)

        try:
            trio.run(play)
        except* KeyboardInterrupt:
            raise KeyboardInterrupt from None
    if status.outlets[0].dropped or any(one["stage"] == "agent" for one in status.ledger.listed()):
        raise KinestreamError("the analysis did not finish")
    return found
