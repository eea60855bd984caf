"""Usage: python -m kinestream.tools.bench.long_run FOLDER

Writes the store of a simulated job on a fast clock, through the real pipeline and sink: a week in
FOLDER/week, and its first day in FOLDER/day. It prints its own megabytes after each hour.

A week's 200 billion activities would take two days to make. So the first seconds of each hour, and
those around the planted slowdown, have activities and go through the real analysis. The digests of
all other minutes are twenty analysed steps, scaled up with noise.
"""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import trio

from ...sinks.files.free_space import FreeSpace
from ...sinks.store.sink import StoreSink
from ...stream.analysis.analyser import Analyser
from ...stream.analysis.time.split import PARTS
from ...stream.columns.table import Array
from ...stream.config.settings import Config
from ...stream.config.times import nanoseconds_of
from ...stream.config.trace_ids import TraceIds
from ...stream.link.steps import STEP_TID
from ...stream.model.batch import Batch, Relayed, Shipment
from ...stream.model.digest import Digest, Step
from ...stream.model.kinds import Kind
from ...stream.model.process import Process
from ...stream.model.rows import NO_ROWS, Rows
from ...stream.runtime.control import Control
from ...stream.runtime.observers import Observers
from ...stream.runtime.pipeline import Pipeline
from ...stream.runtime.status import Status
from ...stream.runtime.supervisor import NamedSink
from ...stream.runtime.usage import resident_bytes
from ...stream.wire.store.names import STORE_FOLDER
from ..agent.memory import keep_freed_memory

MS, SECOND, HOUR = 10**6, 10**9, 3600 * 10**9
START_NS = nanoseconds_of(datetime(2026, 12, 21, tzinfo=UTC))
_ARGUMENTS = "cutlass::Shape<128, 64>, " * 11
_KERNELS = np.array([f"void sim_gemm_{at}<{_ARGUMENTS}{at}>(Params)" for at in range(400)], object)
_OPS = np.array([f"aten::op_{at}" for at in range(150)], object)


@dataclass(frozen=True)
class Plan:
    hours: float
    ranks: int = 8
    slow_from_ns: int = START_NS + 27 * HOUR + 12 * 60 * SECOND  # 03:12 on the second day
    slow_ns: int = 8 * SECOND
    launches: int = 400  # in a step, each with an op and a call
    store_mb: float = Config.store_mb

    def has_activities(self, time_ns: int) -> bool:
        is_near = -10 * SECOND <= time_ns - self.slow_from_ns < self.slow_ns + 10 * SECOND
        return is_near or time_ns % HOUR < 14 * SECOND


WEEK = Plan(7 * 24)


class _Rank:
    def __init__(self, plan: Plan, rank: int) -> None:
        self.now_ns, self._number, self._plan = START_NS, 1, plan
        self.process = Process(
            *(4000 + rank, "node1", "python", rank, plan.ranks, START_NS),
            simulated=True,
            job="simulated",
            command="python train.py",
        )
        self._random = np.random.default_rng(rank)
        self._analyser: Analyser | None = None
        self._usual = self._analysed(Rows.concat([self._step() for _ in range(20)]), True).digest
        self.now_ns, self._number = START_NS, 1

    def _noisy(self, mean_ns: float, size: int) -> Array:
        return (mean_ns * self._random.normal(1, 0.03, size)).astype(np.int64)

    def _step(self) -> Rows:
        """It loads for 10 ms, or for 100 ms in the slowdown, and then launches for 90 ms."""
        plan, start_ns, count = self._plan, self.now_ns, self._plan.launches
        is_slow = 0 <= start_ns - plan.slow_from_ns < plan.slow_ns
        loaded_ns = start_ns + int(self._noisy((100 if is_slow else 10) * MS, 1)[0])
        slots = self._noisy(90 * MS / count, count)
        begins, at = loaded_ns + slots.cumsum() - slots, np.arange(count)
        self.now_ns, ids = loaded_ns + int(slots.sum()), self._number * count + at
        ops, pid = _OPS.take(at, mode="wrap"), self.process.pid
        kernels = _KERNELS.take(at, mode="wrap")

        def rows(kind: Kind, name: object, first: float, last: float, **more: object) -> Rows:
            starts, ends = (
                begins + self._noisy(share * slots[0], count) for share in (first, last)
            )
            place = {"pid": pid, "tid": pid} | more
            return Rows.of(kind=kind, name=name, start_ns=starts, end_ns=ends, **place)

        link = {"op": ops, "op_id": ids, "correlation": ids}
        calls = rows(Kind.CUDA_RUNTIME, "cudaLaunchKernel", 0.02, 0.06, **link)
        launch = {"launch_ns": calls["start_ns"], "launch_tid": pid, "device": 0, "tid": 7}
        spans = Rows.of(
            kind=Kind.USER_ANNOTATION,
            name=["load_batch", f"ProfilerStep#{self._number}"],
            start_ns=start_ns,
            end_ns=[loaded_ns, self.now_ns],
            pid=pid,
            tid=[pid, STEP_TID],
        )
        self._number += 1
        work = rows(Kind.KERNEL, kernels, 0.08, 0.85, **link, **launch)
        return Rows.concat([spans, rows(Kind.CPU_OP, ops, 0, 0.3, id=ids), calls, work])

    def _analysed(self, rows: Rows, is_last: bool) -> Batch:
        self._analyser = self._analyser or Analyser(self.process, 0, Config.slow_step_factor)
        shipment = Shipment(self.process, clock_ns=self.now_ns, steady_ns=self.now_ns)
        digest = self._analyser.feed(
            Batch(self.process, rows, self.now_ns, final=is_last), shipment
        )
        self._analyser = None if is_last else self._analyser
        return Batch(self.process, rows, self.now_ns, digest=digest)

    def _scaled(self, until_ns: int) -> Batch:
        assert self._usual
        start_ns, count = self.now_ns, (until_ns - self.now_ns) // (90 * MS) + 1
        times = start_ns + self._noisy(100 * MS, count).cumsum()
        count = int(times.searchsorted(until_ns)) + 1
        ends = times[:count].tolist()
        usual = self._usual.steps[-1].split
        usual = usual | {"copy": MS, "communication": 9 * MS, "exposed_communication": 4 * MS}
        splits = zip(*(self._noisy(usual[part], count).tolist() for part in PARTS), strict=True)
        steps = [
            Step(self._number + at, start, end, dict(zip(PARTS, split, strict=False)), False)
            for at, (start, end, split) in enumerate(
                zip([start_ns, *ends], ends, splits, strict=False)
            )
        ]
        tables = {}
        for key, tally in self._usual.tables.items():
            values = tally.values * count // len(self._usual.steps)
            values[:, 1] = values[:, 1] * self._random.normal(1, 0.01, len(values))
            tables[key] = tally._replace(values=values)
            if tally.longest is not None:
                lengths = tally.longest[:, 0] * self._random.uniform(1, 1.2, len(values))
                starts = self._random.integers(start_ns, ends[-1], len(values))
                longest = np.column_stack([lengths.astype(np.int64), starts])
                tables[key] = tables[key]._replace(longest=longest)
        readings = {
            (f"nvml/{at}", 0): value for at, value in enumerate(self._random.random(8) * 300)
        }
        self.now_ns, self._number = ends[-1], self._number + count
        digest = Digest(start_ns, self.now_ns, tables, readings, steps)
        return Batch(self.process, NO_ROWS, self.now_ns, digest=digest)

    def advance(self, until_ns: int) -> Iterator[Batch]:
        plan = self._plan
        while self.now_ns < until_ns:
            if plan.has_activities(self.now_ns):
                rows = Rows.concat([self._step() for _ in range(5)])
                yield self._analysed(rows, not plan.has_activities(self.now_ns))
            else:
                near_ns = plan.slow_from_ns - 10 * SECOND
                yield self._scaled(near_ns if self.now_ns < near_ns < until_ns else until_ns)


def write_store(folder: Path, plan: Plan, on_hour: Callable[[int], None] = lambda _: None) -> None:
    """`on_hour` is called while nothing is being written."""
    config, status = Config(), Status(live=False)

    async def run(observers: Observers) -> None:
        place = folder / STORE_FOLDER, plan.store_mb * 1e6, FreeSpace(folder, 0)
        sinks = [NamedSink("store", StoreSink(*place, status, observers).sink)]
        pipeline = Pipeline(
            config, Control(config.collection), status, observers, sinks, ids=TraceIds()
        )
        ranks = [_Rank(plan, rank) for rank in range(plan.ranks)]
        send, receive = trio.open_memory_channel[Shipment | Relayed](1)
        async with trio.open_nursery() as nursery, send:
            nursery.start_soon(pipeline.run, receive)
            for minute in range(1, round(60 * plan.hours) + 1):
                for rank in ranks:
                    for batch in rank.advance(START_NS + minute * 60 * SECOND):
                        await send.send(Relayed(batch))
                (outlet,), slack = status.outlets, 16 * bool(minute % 60)
                while outlet.finished_batches < outlet.queued_batches - slack:
                    await trio.sleep(0.001)  # a live job could not run this far ahead
                if minute % 60 == 0:
                    on_hour(minute // 60)

    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(Observers()) as observers:
        trio.run(run, observers)


def main(folder: Path) -> None:
    def on_hour(hour: int) -> None:
        print(resident_bytes() / 1e6, flush=True)
        if hour == 24:
            shutil.copytree(folder / "week", folder / "day", copy_function=os.link)

    keep_freed_memory()
    write_store(folder / "week", WEEK, on_hour)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
