"""Simulated ranks, through the real pipeline and both sinks of files, on a fake clock."""

import contextlib
import random
from functools import partial

import numpy as np
import trio
import trio.testing
from kinestream.sinks.chrome.file import Destination
from kinestream.sinks.chrome.rolling import RollingFiles
from kinestream.sinks.chrome.short_windows import Thinning
from kinestream.sinks.files.budget import WriteBudget
from kinestream.sinks.files.free_space import FreeSpace
from kinestream.sinks.store.sink import StoreSink
from kinestream.sinks.store.thinning import StoreThinning
from kinestream.stream.config.settings import Config
from kinestream.stream.config.trace_ids import TraceIds
from kinestream.stream.model.batch import Shipment
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.runtime.control import Control
from kinestream.stream.runtime.history import History
from kinestream.stream.runtime.observers import Observers
from kinestream.stream.runtime.pipeline import Pipeline
from kinestream.stream.runtime.status import Status
from kinestream.stream.runtime.supervisor import NamedSink
from kinestream.tools.agent.stored_activities import read_stored

from tests.activities import MS, SECOND
from tests.stores import START

PER_STEP = 10_000  # a launch's correlation id, divided by this, is its step


class Rank:
    """Its GPU is busy for 80% of a usual step, `lead_ms` after the host. An epoch is around all."""

    def __init__(
        self, rank, seconds, launches=40, step_ms=100, lead_ms=0, slow=None, steps=True, **process
    ):
        self.process = Process(100 + rank, "node", rank=rank, started_ns=START, **process)
        pid, parts, externals = self.process.pid, [], []
        noise, now, self.steps = np.random.default_rng(rank), START + rank * 7 * MS, {}
        while now < START + seconds * SECOND:
            number, each = len(self.steps) + 1, step_ms * MS // launches
            began, now = now, now + (slow or {}).get(number, step_ms) * MS
            self.steps[number] = began, now
            ids = number * PER_STEP + np.arange(launches)
            at = now - step_ms * MS + each * np.arange(launches) + noise.integers(9, 999, launches)
            ran = at + 3000 + lead_ms * MS + noise.integers(0, 999, launches)
            parts += [
                Rows.of(kind=Kind.CPU_OP, name="mm", id=ids, start_ns=at, end_ns=at + 2000),
                Rows.of(
                    kind=Kind.CUDA_RUNTIME,
                    name="cudaLaunchKernel",
                    correlation=ids,
                    start_ns=at + 100,
                    end_ns=at + 1000,
                ),
                Rows.of(
                    kind=Kind.KERNEL,
                    name="gemm",
                    correlation=ids,
                    device=0,
                    metadata=b'"stream":7',
                    start_ns=ran,
                    end_ns=ran + each * 8 // 10,
                ),
            ]
            externals.append(Rows.of(correlation=ids, op_id=ids, end_ns=at + 1000))
            if steps:
                parts.append(self._annotation(f"ProfilerStep#{number}", ids[-1] + 1, began, now))
        rows = Rows.concat([*parts, self._annotation("epoch", 1, START, now + 1)])
        self.rows = rows.replace(pid=np.full(len(rows), pid), tid=np.where(rows["device"], pid, 7))
        self.rows, self.launches = self.rows.sorted_by("end_ns"), launches
        self._spans = self.rows.where(self.rows["kind"] == Kind.USER_ANNOTATION)
        self._externals, self._lead_ns = Rows.concat(externals), lead_ms * MS
        self._shipped_ns, self.end_ns = 0, int(rows["end_ns"].max())

    def _annotation(self, name, number, start_ns, end_ns):
        pid = self.process.pid
        times = {"start_ns": start_ns, "end_ns": end_ns}
        return Rows.of(kind=Kind.USER_ANNOTATION, name=name, id=number, pid=pid, tid=pid, **times)

    def shipment(self, now_ns):
        def new(rows):
            return rows.between(*rows["end_ns"].searchsorted([self._shipped_ns, now_ns], "right"))

        rows, externals, self._shipped_ns = new(self.rows), new(self._externals), now_ns
        spans = self._spans
        spans = spans.where((spans["start_ns"] <= now_ns) & (spans["end_ns"] > now_ns))
        return Shipment(
            *(self.process, rows, externals.without("end_ns"), now_ns),
            open_spans=spans.replace(end_ns=np.full(len(spans), now_ns)),
            clock_ns=now_ns,
            steady_ns=now_ns,
            settled_ns=now_ns - self._lead_ns - 10 * MS,
            final=now_ns >= self.end_ns,
        )


class Node:
    """`history_mb` decides how long an incident's activities are at hand."""

    def __init__(self, folder, ranks, mb_per_s, files=("chrome", "store"), history_mb=64):
        self.folder, self.ranks, self.status, self.said = folder, ranks, Status(live=False), []
        self._config = Config(trace_dir=folder, files=files, reserve_mb=0)
        self._budget, self._history = WriteBudget(mb_per_s), History(round(history_mb * 1e6))
        self._clock = trio.testing.MockClock()
        self.after_tick = lambda elapsed_s: None

    def run(self, may_drop=False):
        tell = Observers(lambda event: self.said.append(event.data.get("text") or ""))
        with contextlib.closing(tell) as observers:
            trio.run(self._run, observers, clock=self._clock)
        assert may_drop or not self.status.ledger.listed(), self.said
        return self

    def _sinks(self, observers):
        config, ledger, copy_of = self._config, self.status.ledger, self._history.copy_of
        space, place = FreeSpace(self.folder, 0), self.folder / "store"
        thinning = StoreThinning(self._budget, copy_of, ledger, observers)
        store = StoreSink(place, 1e9, space, self.status, observers, thinning)
        agent = store.agent if config.writes("store") else ""
        stored = partial(read_stored, place, agent, observers) if agent else None
        chrome = RollingFiles(
            *(config, Destination(self.folder, space, self.folder, agent, True), ledger, observers),
            live=False,
            thinning=Thinning(self._budget, copy_of, stored),
            store_ended=store.has_ended.wait,
        )
        sinks = {"chrome": chrome.sink, "store": store.sink}
        return [NamedSink(form, sinks[form], restarts=True) for form in config.files]

    async def _run(self, observers):
        pipeline = Pipeline(
            *(self._config, Control(self._config.collection), self.status, observers),
            self._sinks(observers),
            history=self._history,
            ids=TraceIds(),
        )
        send, receive = trio.open_memory_channel(0)
        living, now_ns, lag = list(self.ranks), START, random.Random(0)
        async with trio.open_nursery() as nursery, send:
            nursery.start_soon(pipeline.run, receive)
            while living:
                now_ns += SECOND
                for rank in list(living):  # each is heard at a time of its own
                    if shipment := rank.shipment(now_ns - lag.randrange(600 * MS)):
                        await send.send(shipment)
                        if shipment.final:
                            living.remove(rank)
                await self._settle()
                self._clock.jump(1)
                self.after_tick((now_ns - START) // SECOND)

    async def _settle(self):
        while True:
            await trio.testing.wait_all_threads_completed()
            await trio.testing.wait_all_tasks_blocked()
            if not trio.testing.active_thread_count():
                return
