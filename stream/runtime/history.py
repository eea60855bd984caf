"""The most recent batches, in bounded memory."""

from collections import deque
from dataclasses import replace

import numpy as np

from ..model.batch import Batch
from ..model.process import Process
from ..model.rows import NO_ROWS

_BATCH_OVERHEAD_BYTES = 4096
_SAMPLED_ROWS = 32


def weight_of(batch: Batch) -> int:
    """About how many bytes holding this batch keeps alive."""
    size = _BATCH_OVERHEAD_BYTES + batch.rows.nbytes
    if len(batch):
        # Most text is shared with other batches and free. Text that is not repeats in no sample.
        sample = np.arange(0, len(batch), max(len(batch) // _SAMPLED_ROWS, 1))
        texts = batch.rows.only("name", "metadata").take(sample)
        for column in texts.columns:
            lengths = sorted(map(len, set(texts[column].tolist())))
            if 2 * len(lengths) > len(sample):
                size += len(batch) * lengths[len(lengths) // 2]
    return size


class History:
    def __init__(self, limit_bytes: int = 64 << 20) -> None:
        self.forgotten_ns: int | None = None  # the clock of the latest batch that it let go
        self.limit_bytes = limit_bytes
        self.latest = 0  # the number of the latest batch
        self._bytes = 0
        self._batches: deque[tuple[Batch, int]] = deque()
        self._heartbeats: dict[Process, Batch] = {}

    def add(self, batch: Batch) -> Batch:
        """Returns the batch, with a `number` if the history has kept a copy."""
        self._heartbeats[batch.process] = replace(
            batch, rows=NO_ROWS, losses=(), digest=None, incidents=(), standings={}
        )
        if batch.final:
            del self._heartbeats[batch.process]
        if not (len(batch) or batch.losses or batch.incidents):
            return batch
        self.latest += 1
        batch = replace(batch, rows=batch.rows.compact(), number=self.latest)
        weight = weight_of(batch)
        self._batches.append(
            (replace(batch, open_spans=NO_ROWS, digest=None, standings={}), weight)
        )
        self._bytes += weight
        while self._bytes > self.limit_bytes and len(self._batches) > 1:
            oldest, weight = self._batches.popleft()
            self.forgotten_ns, self._bytes = oldest.clock_ns, self._bytes - weight
        return batch

    def copy_of(self, batch: Batch) -> Batch | None:
        age = self.latest - batch.number
        return self._batches[-1 - age][0] if age < len(self._batches) else None

    def batches(self) -> list[Batch]:
        """Oldest first, and then an empty one with the open spans of each living process."""
        return [*(batch for batch, _ in self._batches), *self._heartbeats.values()]
