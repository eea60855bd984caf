"""A model of a parallel job that gets stuck, which gives Flight Recorder dumps."""

import itertools
from collections import Counter
from typing import NamedTuple

STEPS, FAULTY_STEP = 12, 10


class Call(NamedTuple):
    group: tuple[int, ...]
    name: str
    elements: int
    peer: int = -1


class StuckJob:
    """Each rank does its calls in order, and its host runs `lead` calls ahead of that."""

    def __init__(self, stages, replicas, shards, lead=0):
        self.size, self._lead = stages * replicas * shards, lead
        self._world, self._stride, self._shards = tuple(range(self.size)), replicas * shards, shards
        self.programs = {rank: self._step(rank) * STEPS for rank in self._world}
        self.groups = sorted({call.group for own in self.programs.values() for call in own})
        self.groups.sort(key=lambda group: group != self._world)

    def _step(self, rank):
        stride, shards, world = self._stride, self._shards, self._world
        first = rank - rank % stride
        tensor = tuple(range(rank - rank % shards, rank - rank % shards + shards))
        data = tuple(range(first + rank % shards, first + stride, shards))
        layer = [Call(tensor, "_all_gather_base", 16), Call(tensor, "all_reduce", 32)] * (
            shards > 1
        )
        calls = []
        for source, target in ((rank - stride, rank + stride), (rank + stride, rank - stride)):
            calls += [Call(world, "recv", 8, source)] * (source in world)
            calls += layer + [Call(world, "send", 8, target)] * (target in world)
        calls += [Call(data, "_reduce_scatter_base", 64)] * (len(data) > 1)
        return [*calls, Call(world, "all_reduce", 4)]

    def place(self, rank, share):
        """Of a call in the faulty step."""
        length = len(self.programs[rank]) // STEPS
        return FAULTY_STEP * length + int(share * length)

    def _keys(self, rank):
        counts = Counter()
        for call in self.programs[rank]:
            ends = (rank, call.peer) if call.name == "send" else (call.peer, rank)
            channel = (call.group, ends if call.peer >= 0 else ())
            counts[channel] += 1
            yield channel, counts[channel], "" if call.peer >= 0 else call.name, call.elements

    def run(self):
        """How many calls each rank finishes."""
        keys = {rank: [*self._keys(rank), None] for rank in self._world}
        done, before = dict.fromkeys(self._world, 0), None
        while done != before:
            before = dict(done)
            for rank in self._world:
                if key := keys[rank][done[rank]]:
                    members = key[0][1] or key[0][0]
                    if all(keys[other][done[other]] == key for other in members):
                        done |= {other: done[other] + 1 for other in members}
        return done

    def dumps(self, only_active=False):
        return {rank: self._dump(rank, count, only_active) for rank, count in self.run().items()}

    def _dump(self, rank, done, only_active):
        entries, collectives, sends = [], Counter(), Counter()
        names = [str(at) for at, group in enumerate(self.groups) if rank in group]
        for at, call in enumerate(itertools.islice(self.programs[rank], done + 1 + self._lead)):
            name = str(self.groups.index(call.group))
            (sends if call.peer >= 0 else collectives)[name] += 1
            peers = f" {rank}{'->' if call.name == 'send' else '<-'}{call.peer}" * (call.peer >= 0)
            entry = {
                "process_group": (name, ""),
                "pg_id": names.index(name),
                "profiling_name": f"nccl:{call.name}{peers}",
                "collective_seq_id": collectives[name],
                "p2p_seq_id": sends[name],
                "input_sizes": [[call.elements]],
                "input_dtypes": ["Float"],
                "state": "completed" if at < done else "scheduled",
                "time_created_ns": 1_700_000_000 * 10**9 + at,
            }
            entries += [entry] * (at >= done or not only_active)
        return {
            "version": "2.10",
            "pg_config": {name: {"ranks": str(list(self.groups[int(name)]))} for name in names},
            "pg_status": {
                str(at): {"last_enqueued_collective": collectives[name]}
                for at, name in enumerate(names)
            },
            "entries": entries,
        }
