"""A simulated job with pipeline, data and tensor parallelism, in which faults can be planted.

It runs the 1F1B schedule event by event, and shares no code with the replay that it checks.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...stream.columns.table import Array
from ...stream.model.kinds import Kind
from ...stream.model.metadata import encode_metadata
from ...stream.model.rows import Rows

MS = 10**6
_KERNELS = {"allreduce": "AllReduce_Sum_bf16_RING_LL", "reducescatter": "ReduceScatter_RING_LL"}
# From the step and the stage, a value for each replica and tensor-parallel rank, or for all.
Fault = Callable[[int, int], Any]


class _Event(NamedTuple):
    kind: Kind
    name: str
    starts: Array  # by replica and tensor-parallel rank
    ends: Array
    fields: Callable[[int], dict[str, Any]] | None = None  # from the rank


@dataclass
class ParallelJob:
    stages: int = 4
    replicas: int = 2
    shards: int = 1
    microbatches: int = 16
    layers: int = 1  # each pass of one ends in an all-reduce among the shards
    forward_ns: int = 10 * MS
    seed: int = 0
    has_sequence: bool = True
    slowness: Fault = lambda *_: 1  # a factor on each pass, which is asked for each microbatch
    delay_ns: Fault = lambda *_: 0  # on the host, before a step
    gc_ns: Fault = lambda *_: 0
    link_ns: Fault = lambda *_: MS // 5  # of a send to the next stage, or from it
    # The replicas wait for each other's loss, and nothing records that.
    hides_a_wait: bool = False
    _events: list[list[_Event]] = field(default_factory=list)

    @property
    def ranks(self) -> int:
        return self.stages * self.replicas * self.shards

    def run(self, steps: int) -> float:
        """Returns the mean step, in nanoseconds."""
        stages = [_Stage(self, stage) for stage in range(self.stages)]
        running = [stage.train(steps) for stage in stages]
        waiting = {at: peer for at, own in enumerate(running) if (peer := next(own, -1)) >= 0}
        while pairs := [
            at for at, peer in waiting.items() if peer == at + 1 and waiting.get(peer) == at
        ]:
            for first in pairs:
                met = np.maximum(stages[first].now, stages[first + 1].now)
                for at in (first, first + 1):
                    stages[at].met = met + self.link_ns(stages[first].step, first)
                    waiting[at] = next(running[at], -1)
        self._events = [stage.events for stage in stages]
        return float(max(stage.now.max() for stage in stages) / steps)

    def activities(self, rank: int, clock_ns: int) -> Rows:
        """On a clock that read `clock_ns` when the job began."""
        stage, *place = np.unravel_index(rank, (self.stages, self.replicas, self.shards))
        events, at = self._events[stage], tuple(place)
        starts = np.array([event.starts[at] for event in events], np.int64) + clock_ns
        on_gpu = np.array([event.kind == Kind.KERNEL for event in events])
        return Rows.of(
            kind=[event.kind for event in events],
            name=[event.name for event in events],
            metadata=[encode_metadata(own.fields(rank)) if own.fields else b"" for own in events],
            start_ns=starts,
            end_ns=np.array([event.ends[at] for event in events], np.int64) + clock_ns,
            launch_ns=starts - 1,
            device=np.where(on_gpu, 0, -1),
            tid=np.where(on_gpu, 7, 1),
            launch_tid=1,
            pid=1,
        )


class _Stage:
    def __init__(self, job: ParallelJob, stage: int) -> None:
        self.events: list[_Event] = []
        self.now = self.met = np.zeros((job.replicas, job.shards))
        self.step, self._job, self._stage = 0, job, stage
        self._noise, self._calls = np.random.default_rng([job.seed, stage]), [0, 0]

    def _until(self, ends: Any, name: str, kind: Kind = Kind.KERNEL, fields: Any = None) -> None:
        starts, self.now = self.now, ends + np.zeros_like(self.now)
        self.events.append(_Event(kind, name, starts, self.now, fields))

    def _compute(self, name: str, time_ns: Any) -> None:
        self._until(self.now + time_ns * self._noise.uniform(0.99, 1.01, self.now.shape), name)

    def _collective(self, name: str, axis: int, time_ns: int) -> None:
        """Among the replicas, or on axis 1 among the shards."""
        if (size := self.now.shape[axis]) == 1:
            return
        self._calls[axis] += 1
        job, number = self._job, {"Seq": self._calls[axis]} if self._job.has_sequence else {}

        def fields(rank: int) -> dict[str, Any]:
            group = f"tp{rank // size}" if axis else f"dp{self._stage}.{rank % job.shards}"
            known = {"Collective name": name, "Process Group Name": group, "Group size": size}
            return known | {"In msg nelems": 10 * time_ns, "dtype": "BFloat16"} | number

        ends = self.now.max(axis, keepdims=True) + time_ns
        self._until(ends, f"ncclDevKernel_{_KERNELS[name]}", fields=fields)

    def _pass(self, name: str, time_ns: int) -> None:
        slowness = self._job.slowness(self.step, self._stage)
        for _ in range(self._job.layers):
            self._compute(name, slowness * time_ns / self._job.layers)
            self._collective("allreduce", 1, time_ns // 20 // self._job.layers)

    def _exchange(self, side: int, sends: bool, receives: bool) -> Generator[int]:
        """With the next stage, or with `side` -1 the one before."""
        if not 0 <= self._stage + side < self._job.stages:
            return
        yield self._stage + side
        name = "send" * sends + "recv" * receives

        def fields(rank: int) -> dict[str, Any]:
            peers = dict.fromkeys(
                ["Dst Rank"] * sends + ["Src Rank"] * receives, rank + side * self.now.size
            )
            group = {
                "Process Group Name": f"pp{rank % self.now.size}",
                "Group size": self._job.stages,
            }
            return {"Collective name": name, "In msg nelems": 1 << 20} | group | peers

        self._until(self.met, "ncclDevKernel_SendRecv", fields=fields)

    def _one_forward_one_backward(self) -> Generator[int]:
        job = self._job
        warm_up = min(job.stages - 1 - self._stage, job.microbatches)
        steady = job.microbatches - warm_up
        for _ in range(warm_up):
            yield from self._exchange(-1, sends=False, receives=True)
            self._pass("forward_kernel", job.forward_ns)
            yield from self._exchange(1, sends=True, receives=False)
        if steady:
            yield from self._exchange(-1, sends=False, receives=True)
        for left in reversed(range(steady)):
            self._pass("forward_kernel", job.forward_ns)
            yield from self._exchange(1, sends=True, receives=True)
            self._pass("backward_kernel", 2 * job.forward_ns)
            if not left and job.hides_a_wait and self._stage == job.stages - 1:
                self.now = np.full_like(self.now, self.now.max())
            yield from self._exchange(-1, sends=True, receives=left > 0)
        for _ in range(warm_up):
            yield from self._exchange(1, sends=False, receives=True)
            self._pass("backward_kernel", 2 * job.forward_ns)
            yield from self._exchange(-1, sends=True, receives=False)

    def train(self, steps: int) -> Generator[int]:
        """Yields the stage that it waits for, and goes on once `met` says when the two met."""
        job = self._job
        for self.step in range(steps):
            began, self.now = self.now, self.now + job.delay_ns(self.step, self._stage) + 1000
            if np.any(collection_ns := job.gc_ns(self.step, self._stage)):
                self._until(self.now + collection_ns, "Python GC", Kind.PYTHON_GC)
            yield from self._one_forward_one_backward()
            self._collective("reducescatter", 0, job.forward_ns)
            self._compute("optimizer_kernel", job.forward_ns)
            self.events.append(
                _Event(Kind.USER_ANNOTATION, f"ProfilerStep#{self.step}", began, self.now)
            )
