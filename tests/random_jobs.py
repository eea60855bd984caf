"""Seeded, simulated jobs, through a whole agent but with no process and no waiting."""

import itertools
import random
from typing import NamedTuple

import numpy as np
import trio
import trio.testing
from kinestream.sinks.nats.packer import Packer
from kinestream.sources.nats.remote_processes import RemoteProcesses
from kinestream.stream.config.settings import Config
from kinestream.stream.config.values import Address
from kinestream.stream.link.boundaries import MODEL_STEP_MARK
from kinestream.stream.model.batch import Relayed, Shipment
from kinestream.stream.model.kinds import GPU_WORK, SPANS, Kind
from kinestream.stream.model.losses import Ledger, Loss
from kinestream.stream.model.metadata import encode_metadata
from kinestream.stream.model.process import COLLECTOR, Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.model.sampling import is_stretch, stretch_rows
from kinestream.stream.model.stacks import THREAD_LANES, Sample, is_stack_lane, stack_rows
from kinestream.stream.runtime.supervisor import NamedSink
from kinestream.tools.agent.endpoints import open_port
from kinestream.tools.agent.wiring import Agent, open_session

from .activities import MS, SECOND

START = 1_735_095_650 * SECOND  # ten seconds before a whole minute
US = 1000


class Plan(NamedTuple):
    ranks: int = 2
    steps: int = 40
    gpus: int = 1  # of each rank
    slow_rank: int | None = None
    stall_step: int | None = None  # in which loading takes four seconds
    drops: tuple = ()  # each from and to, in seconds
    pauses: tuple = ()
    budget_step: int | None = None  # from which one step in three is observed
    serves: bool = False  # each step is a call of `generate`, after a lull

    @staticmethod
    def random(dice):
        def periods(first):
            return tuple(
                (at := first + dice.random() * 2, at + dice.random() * 3)
                for _ in range(dice.randrange(2))
            )

        ranks, steps = dice.choice([1, 2, 3]), dice.randrange(40, 70)
        return Plan(
            *(ranks, steps, dice.choice([0, 1, 1, 2])),
            slow_rank=dice.choice([None, ranks - 1]),
            stall_step=dice.choice([None, 9, 30]),
            drops=periods(3),
            # The agent hears of a pause late, and a shorter one would be a loss that nobody told.
            pauses=tuple((start, end) for start, end in periods(8) if end - start > 0.7),
            budget_step=dice.choice([None, 12]),
            serves=steps % 3 == 0,
        )


class _Rank:
    def __init__(self, plan, rank, dice):
        self.pid = 100 + rank
        self.process = Process(
            self.pid, "node", "train", rank, plan.ranks, START, simulated=True, origin=COLLECTOR
        )
        self.process.job, self.process.command = "job", "python train.py"
        self.now, self.free, self.is_observed = START + MS, [START, START], True
        self.rows, self.samples = [], []
        self._plan, self._dice, self._ids = plan, dice, itertools.count(1)

    def about(self, ns):
        return round(ns * (0.5 + self._dice.random()))

    def add(self, kind, name, start, tid=None, end=None, **more):
        columns = {"start_ns": start, "end_ns": end or self.now, "tid": tid or self.pid}
        self.rows.append(Rows.of(kind=kind, name=name, pid=self.pid, **columns, **more))

    def python(self, line, ns):
        start, self.now = self.now, self.now + self.about(ns)
        stack = f"/app/train.py(1): main\n/app/{line}"
        self.samples.append(Sample(THREAD_LANES + self.pid, start, self.now, stack, 100.0))
        return start

    def annotation(self, name, start):
        self.add(Kind.USER_ANNOTATION, name, start, id=next(self._ids))

    def op(self, name, kernel, ns, tid=None, gpu=0, until=None, **more):
        start, op_id = self.python("model.py(5): forward", 2 * MS), next(self._ids)
        if self._plan.gpus:
            launch, self.now = self.now, self.now + self.about(30 * US)
            ids = {"correlation": next(self._ids), "op_id": op_id * self.is_observed}
            self.add(Kind.CUDA_RUNTIME, "cudaLaunchKernel", launch, tid, **ids)
            gpu %= self._plan.gpus
            begin = max(launch + self.about(40 * US), self.free[gpu] + US)
            self.free[gpu] = until or begin + self.about(ns)
            place = {"device": gpu, "correlation": ids["correlation"]}
            self.add(Kind.KERNEL, kernel, begin, 7, self.free[gpu], **place, **more)
        if self.is_observed:
            self.add(Kind.CPU_OP, name, start, tid, id=op_id)
        self.now += US

    def compute(self, number):
        plan, dice = self._plan, self._dice
        if plan.serves:
            self.python("server.py(9): wait_for_request", dice.choice([MS, 300 * MS]))
        self._called, self.now = self.now, self.now + 3 * US * plan.serves
        loading = 4 * SECOND if number == plan.stall_step else 20 * MS
        start = self.python("data.py(21): read_shard", loading)
        if self.process.rank == plan.slow_rank:
            self.python("data.py(47): augment", 120 * MS)
        self.annotation("load_batch", start)
        start = self.now = self.now + US
        for layer in range(6):
            self.op(
                f"aten::op{layer % 3}",
                f"gemm{layer % 2}",
                dice.choice([50 * US, 9 * MS]),
                gpu=layer,
            )
        self.annotation("forward", start)
        # It crosses the end of "forward", and so gets a lane of its own in a trace file.
        self.annotation("prefetch", self.python("train.py(28): log", MS) - MS)
        if dice.random() < 0.2:
            self.add(Kind.PYTHON_GC, "Python GC", self.python("train.py(30): tidy", 15 * MS))
        for layer in range(4):
            self.op("MmBackward0", "gemm_backward", 5 * MS, tid=self.pid + 1000, gpu=layer)

    def finish_step(self, number, done):
        plan = self._plan
        if plan.ranks > 1 and plan.gpus:
            said = {"Collective name": "allreduce", "Group size": plan.ranks, "Seq": number}
            said |= {"Process Group Name": "0", "In msg nelems": 1000, "dtype": "Float"}
            self.op(
                "c10d::allreduce_", "ncclDevKernel", 0, until=done, metadata=encode_metadata(said)
            )
        start, self.now = self.now, max(self.now + US, *self.free) + US
        if plan.gpus:
            self.add(Kind.CUDA_RUNTIME, "cudaDeviceSynchronize", start, correlation=next(self._ids))
        self.now = max(self.now, done)
        start = self.python("train.py(40): update", 60 * MS)
        if plan.serves:
            self.annotation("generate", self._called + 2 * US)
            self.now += US
            said = encode_metadata({"step": number, "call_ns": self.now - self._called})
            self.add(Kind.INSTANT, MODEL_STEP_MARK, self.now, metadata=said)
        else:
            self.annotation("Optimizer.step#SGD.step", start)

    def stream(self):
        return Rows.concat([*self.rows, stack_rows(self.pid, self.samples)])


def shipments_of(plan, seed):
    """Each with whether collection is paused."""
    dice = random.Random(seed)
    ranks = [_Rank(plan, rank, dice) for rank in range(plan.ranks)]
    for rank in ranks:
        rank.add(Kind.PYTHON_GC, "Python GC", rank.python("train.py(2): imports", 3 * MS))
        rank.python("train.py(3): imports", SECOND)
    for number in range(plan.steps):
        is_sampled = plan.budget_step is not None and number >= plan.budget_step
        is_observed, starts = not is_sampled or dice.random() < 1 / 3, [rank.now for rank in ranks]
        for rank in ranks:
            rank.is_observed = is_observed
            rank.compute(number)
        done = max(max(rank.now, *rank.free) for rank in ranks) + 6 * MS
        for rank, start in zip(ranks, starts, strict=True):
            rank.finish_step(number, done)
            if is_sampled:
                stretch = start, rank.now, is_observed / 3, False
                rank.rows.append(stretch_rows(rank.pid, *(np.array([own]) for own in stretch)))
    shipped = [own for rank in ranks for own in _shipped(plan, rank, dice)]
    return sorted(shipped, key=lambda own: own[0].clock_ns)


def _times(periods):
    return [(START + round(start * SECOND), START + round(end * SECOND)) for start, end in periods]


def _shipped(plan, rank, dice):
    rows, losses = rank.stream(), []
    for start, end in (*_times(plan.drops), *_times(plan.pauses)):
        is_lost = (rows["end_ns"] > start) & (rows["start_ns"] < end) & ~is_stretch(rows)
        is_lost |= np.isin(rows["correlation"], rows["correlation"][is_lost]) & (
            rows["correlation"] > 0
        )
        if (start, end) in _times(plan.drops) and is_lost.any():
            period = int(rows["start_ns"][is_lost].min()), int(rows["end_ns"][is_lost].max())
            losses.append(Loss("collector", "backlog_full", int(is_lost.sum()), *period))
        rows = rows.where(~is_lost)
    # Stretches and stacks come before what happened in them, and GPU work some time after.
    is_early = is_stretch(rows) | is_stack_lane(rows["tid"])
    due = np.where(is_early, rows["start_ns"], rows["end_ns"] + 150 * MS * rows.is_kind(GPU_WORK))
    last, before, was_paused = int(rows["end_ns"].max()) + rank.about(SECOND), START, False
    launches = dict(
        zip(rows["correlation"][::-1].tolist(), rows["start_ns"][::-1].tolist(), strict=True)
    )
    launched = np.array([launches[own] for own in rows["correlation"].tolist()])
    while before < last:
        now = min(before + rank.about(150 * MS), last)
        is_due = (due > before) & ((due <= now) | (now == last))
        is_open = rows.is_kind(SPANS | {Kind.PYTHON_GC}) & (rows["start_ns"] <= now) & (due > now)
        is_paused = any(start + 400 * MS < now < end for start, end in _times(plan.pauses))
        still = rows.where(is_open)
        unsent = launched[rows.is_kind(GPU_WORK | {Kind.CUDA_RUNTIME}) & (due > now)]
        shipment = Shipment(
            *(rank.process, rows.where(is_due)),
            watermark_ns=now + 1,
            open_spans=still.replace(end_ns=np.full(len(still), now)) if len(still) else still,
            clock_ns=now,
            steady_ns=now,
            after_blindness=was_paused and not is_paused,
            losses=tuple(loss for loss in losses if before < loss.start_ns <= now),
            final=now == last,
            settled_ns=int(unsent.min(initial=now)),
        )
        yield shipment, is_paused and not shipment.final
        before, was_paused = now, is_paused


class Recorded(NamedTuple):
    folder: object
    memory: object
    batches: list
    agent: object  # whose history keeps the activities in memory


class _KeepingAgent(Agent):
    def _optional_sinks(self):
        self.batches = []

        async def keep(batches):
            self.batches += [batch async for batch in batches]

        return [*super()._optional_sinks(), NamedSink("kept", keep)]


def record(folder, shipments):
    """Takes shipments, each with whether collection is paused."""
    config = Config(trace_dir=folder, listen=Address("127.0.0.1", 0), budget=None, roll_seconds=5)
    with open_port(config.listen) as port, open_session(config) as session:
        agent = _KeepingAgent(session, port, live=False)

        async def source(send):
            for shipment, is_paused in shipments:
                if is_paused != agent.control.paused:
                    await trio.testing.wait_all_tasks_blocked()
                    agent.control.set_paused(is_paused)
                await send.send(shipment)

        agent.run(source)
    return Recorded(folder, agent.status.recording, agent.batches, agent)


def relayed(batches, is_summary=False):
    """As a hub's source has them."""
    packer, processes = Packer(is_summary), RemoteProcesses(Ledger(), print)
    for batch in batches:
        for message in packer.pack([batch]):
            for taken in processes.take(
                message.data, batch.clock_ns / SECOND, sent_ns=batch.clock_ns
            ):
                yield Relayed(taken), False
