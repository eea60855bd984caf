"""Feeds a simulated job to the real analysis on a fast clock, and scores its incidents."""

import random
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
from kinestream.stream.analysis.analyser import Analyser
from kinestream.stream.link.linker import Linker
from kinestream.stream.model.batch import Batch, Shipment
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.process import COLLECTOR, Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.model.stacks import (
    THREAD_LANES,
    Sample,
    StackProgress,
    ThreadState,
    stack_rows,
)
from kinestream.stream.runtime.status import Status

MS, SECOND, HOUR = 10**6, 10**9, 3600 * 10**9
START_NS = 1_800_000_000 * SECOND
MAIN = 1
_SHIPMENT_NS, _HZ = 5 * SECOND, 20
_HANG_SECONDS, _FACTOR = 60, 3  # the defaults
_COLUMNS = "kind", "name", "start_ns", "end_ns", "tid", "metadata", "id", "launch_ns", "launch_tid"


class Fault(NamedTuple):
    kind: str
    start_ns: int
    end_ns: int


@dataclass
class Score:
    planted: Counter[str] = field(default_factory=Counter)  # by kind
    missed: Counter[str] = field(default_factory=Counter)
    false_alarms: list[str] = field(default_factory=list)  # also each second word of one fault


class Rank:
    """One process. Its stacks are sampled at random moments, and come a shipment late."""

    def __init__(self, rank: int, ranks: int, draw: random.Random) -> None:
        self.process = Process(
            MAIN, rank=rank, world_size=ranks, started_ns=START_NS, simulated=True, origin=COLLECTOR
        )
        self.writes: list[tuple[int, int]] = []  # the periods in which it does I/O
        self._draw, self._ids = draw, 0
        self._linker, self._analyser = (
            Linker(self.process),
            Analyser(self.process, _HANG_SECONDS, _FACTOR),
        )
        self._rows: list[tuple[Any, ...]] = []
        self._samples: list[Sample] = []
        self._next_ns: dict[int, int] = {}  # when each thread is next sampled

    def add(
        self, kind: Kind, name: str, start_ns: int, end_ns: int, tid: int = MAIN, **metadata: object
    ) -> None:
        self._ids += 1
        members = msgspec.json.encode(metadata)[1:-1]
        self._rows.append((kind, name, start_ns, end_ns, tid, members, self._ids, 0, 0))

    def kernel(self, name: str, start_ns: int, end_ns: int, tid: int = MAIN) -> None:
        self._rows.append((Kind.KERNEL, name, start_ns, end_ns, 7, b"", 0, start_ns - 5000, tid))

    def runs(self, stack: str, start_ns: int, end_ns: int, tid: int = MAIN) -> None:
        """A thread is in this stack. A sample stands until the next one."""
        at_ns = self._next_ns.get(tid, 0)
        if at_ns < start_ns:
            at_ns = start_ns + self._gap_ns()
        while at_ns < end_ns:
            until_ns = at_ns + self._gap_ns()
            while until_ns < min(end_ns, at_ns + SECOND):
                until_ns += self._gap_ns()
            self._samples.append(Sample(THREAD_LANES + tid, at_ns, until_ns, stack, _HZ))
            at_ns = until_ns
        self._next_ns[tid] = at_ns

    def _gap_ns(self) -> int:
        return 1 + round(self._draw.expovariate(_HZ) * SECOND)

    def ship(self, now_ns: int, is_final: bool) -> Batch:
        ended = [row for row in self._rows if row[3] <= now_ns]
        self._rows = [row for row in self._rows if row[3] > now_ns]
        begun = [row for row in self._rows if row[2] <= now_ns]
        still_open = [(*row[:3], now_ns, *row[4:]) for row in begun if row[0] != Kind.KERNEL]
        stacks_ns = now_ns - _SHIPMENT_NS * (not is_final)
        samples = [sample for sample in self._samples if sample.start_ns <= stacks_ns]
        self._samples = [sample for sample in self._samples if sample.start_ns > stacks_ns]
        self.writes = [period for period in self.writes if period[1] > now_ns]
        state = ThreadState.IN_IO if self.writes and self.writes[0][0] < now_ns else None
        self.process.stack_lag_ns = now_ns - stacks_ns
        settled_ns = min([now_ns, *(row[7] for row in begun if row[0] == Kind.KERNEL)])
        self.process.gpu_lag_ns = now_ns - settled_ns
        shipment = Shipment(
            self.process,
            Rows.concat([_as_rows(ended), stack_rows(MAIN, samples)]),
            watermark_ns=now_ns,
            open_spans=_as_rows(still_open),
            clock_ns=now_ns,
            steady_ns=now_ns,
            final=is_final,
            settled_ns=settled_ns,
            stacks=StackProgress(stacks_ns, 0, state or ThreadState.UNKNOWN),
        )
        batch = self._linker.feed(shipment)
        digest = self._analyser.feed(batch, shipment)
        return Batch(self.process, Rows(), now_ns, final=is_final, digest=digest)


def _as_rows(listed: list[tuple[Any, ...]]) -> Rows:
    if not listed:
        return Rows()
    rows = Rows.of(**dict(zip(_COLUMNS, zip(*listed, strict=True), strict=True)), pid=MAIN)
    is_work = rows["kind"] == Kind.KERNEL.value
    return rows.replace(device=np.where(is_work, 0, -1).astype(np.int16), orphan=is_work)


class Day:
    def __init__(self, seed: int, ranks: int, hours: float, faults: int) -> None:
        self.draw = random.Random(seed)
        self.ranks = [Rank(rank, ranks, self.draw) for rank in range(ranks)]
        self.end_ns = START_NS + round(hours * HOUR)
        self.faults: list[Fault] = []
        # One at a random time in each equal share of the day.
        shares = ((at + self.draw.uniform(0.1, 0.9)) / faults for at in reversed(range(faults)))
        self._due = [START_NS + round(share * hours * HOUR) for share in shares]
        self._answers, self._shipped_ns = Status().answers, START_NS
        self._told: list[dict[str, Any]] = []

    def is_fault_due(self, now_ns: int) -> bool:
        """Not during another, with which it could rightly be one incident."""
        is_calm = not self.faults or self.faults[-1].end_ns + 10 * SECOND < now_ns
        if is_due := is_calm and bool(self._due) and self._due[-1] <= now_ns:
            self._due.pop()
        return is_due

    def between(self, least: float, most: float) -> float:
        """Evenly on a logarithmic scale."""
        return float(least * (most / least) ** self.draw.random())

    def noisy(self, time_ns: float, spread: float) -> int:
        return round(time_ns * self.draw.lognormvariate(0, spread))

    def hiccup_ns(self, mean_ns: int) -> int:
        """What a busy host adds to one in a hundred."""
        return round(self.draw.expovariate(1 / mean_ns)) * (self.draw.random() < 0.01)

    def play_until(self, now_ns: int, is_final: bool = False) -> None:
        """All that begins before this time has been added."""
        while self._shipped_ns + _SHIPMENT_NS <= now_ns:
            self._shipped_ns += _SHIPMENT_NS
            is_last = is_final and self._shipped_ns + _SHIPMENT_NS > now_ns
            for rank in self.ranks:
                told = self._answers.add(rank.ship(self._shipped_ns, is_last))
                self._told += map(msgspec.to_builtins, told)

    def score(self, now_ns: int) -> Score:
        """A fault is found by an incident that overlaps it. Every other incident is false."""
        self.play_until(now_ns + 2 * _SHIPMENT_NS, is_final=True)
        score, unfound = Score(Counter(fault.kind for fault in self.faults)), set(self.faults)
        for told in self._told:
            if told["type"].endswith("_ended"):
                continue
            start_ns, end_ns = told["start_ns"], told["end_ns"]
            found = [own for own in unfound if own.start_ns < end_ns and start_ns < own.end_ns]
            if found:
                unfound.remove(min(found, key=lambda fault: abs(fault.start_ns - start_ns)))
            else:
                hours = (start_ns - START_NS) / HOUR
                score.false_alarms.append(f"{hours:.2f} h, rank {told['rank']}: {told['text']}")
        score.missed.update(fault.kind for fault in unfound)
        return score


def stack(*frames: str) -> str:
    """Each is given as `file:line:function`. A file in a folder is a library's."""
    places = (frame.split(":") for frame in frames)
    return "\n".join(
        f"{'/venv/site-packages' if '/' in file else '/app'}/{file}({line}): {function}"
        for file, line, function in places
    )
