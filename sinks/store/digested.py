"""Holds a process's activities until the digest that sums them. No I/O.

So whenever an agent is killed, the store's activities and its answers end at the same batch, and a
reader can go on from there with the trace files.
"""

from ...stream.model.batch import Batch
from ...stream.model.process import Process

_MOST_BATCHES, _MOST_ROWS = 256, 1 << 18  # of one process, whose digests a queue can drop


class Digested:
    def __init__(self) -> None:
        self._held: dict[Process, tuple[int, list[Batch]]] = {}  # with the number of the first
        self._taken = 0

    @property
    def passed_on(self) -> int:
        """It holds none of the first so many batches."""
        return min((first for first, _ in self._held.values()), default=self._taken)

    def add(self, batches: list[Batch], first: int) -> list[Batch]:
        """Takes batches that are numbered from `first`, and returns those that are ready."""
        ready: list[Batch] = []
        for number, batch in enumerate(batches, first):
            if batch.is_repeat:
                continue
            held = self._held.setdefault(batch.process, (number, []))[1]
            held.append(batch)
            rows = sum(map(len, held))
            is_full = rows >= _MOST_ROWS or len(held) > _MOST_BATCHES
            if batch.digest or batch.final or is_full or not rows:
                ready += self._held.pop(batch.process)[1]
        self._taken = first + len(batches)
        return ready

    def rest(self) -> list[Batch]:
        held, self._held = self._held, {}
        return [batch for _, batches in held.values() for batch in batches]
