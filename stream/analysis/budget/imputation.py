"""Shares out time that was not observed, as time with the same context was when it was observed.

Scaling up the observed steps alone would be simpler, but an op that runs in every tenth step is in
too few of them. Its kernels are known exactly in all steps, and only whose they are is estimated.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ...columns.loops import group_rows
from ...columns.memo import factorize
from ...columns.recent import Recent
from ...columns.table import Array
from ...model.rows import Rows
from ...model.tally import Tally

# Time is shared out by what was observed two epochs earlier or before. All of that has arrived,
# however the stream was cut into batches, so a file gives the same result as the live run.
EPOCH_BITS, _EPOCHS_BEHIND = 29, 2
_HALF_LIFE_EPOCHS = 512  # about 5 minutes
MAX_CONTEXTS, MAX_NAMES = 1 << 14, 512
# What was observed for certain, such as a slow step, is not typical. It is the last resort.
_LEAST_WEIGHT = 1e-6
_ANY_SIZE = -1

Context = tuple[str, int]  # a name, and a class of duration
Weights = defaultdict[str, float]


class Amounts:
    """Counts and times by name. Fractions are carried over, so that no rounding adds up."""

    def __init__(self) -> None:
        self._remainders: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._changed: set[str] = set()

    def add(self, name: str, count: float, time_ns: float) -> None:
        remainder = self._remainders[name]
        remainder[0] += count
        remainder[1] += time_ns
        self._changed.add(name)

    def take(self) -> Tally:
        names, self._changed = sorted(self._changed), set()
        remainder = np.array([self._remainders[name] for name in names]).reshape(-1, 2)
        whole = np.maximum(remainder.round(), 0)
        self._remainders.update(zip(names, (remainder - whole).tolist(), strict=True))
        if len(self._remainders) > MAX_CONTEXTS:
            self._remainders.clear()
        return Tally(names, whole.astype(np.int64))


class Imputer:
    def __init__(self) -> None:
        self._lessons: defaultdict[int, list[tuple[Context, str, float]]] = defaultdict(list)
        self._weights = Recent[Context, tuple[int, Weights]](MAX_CONTEXTS)  # as of that epoch
        self._waiting = Recent[Context, tuple[int, float]](MAX_CONTEXTS)  # until it is observed
        self._amounts = Amounts()

    def add(self, rows: Rows) -> None:
        """`rows` have a `context`, a `size`, an `epoch`, a `duration` and a `probability`.

        Those that were observed also have the `name` that their time belongs to.
        """
        is_observed = rows["probability"] > 0
        if len(observed := rows.where(is_observed)):
            # Each stands for this many that were not observed.
            weights = 1 / observed["probability"].astype(float) - 1 + _LEAST_WEIGHT
            sums = _sums(observed, weights * np.maximum(observed["duration"], 1))
            for epoch, context, name, _, weight in sums:
                self._lessons[epoch].append((context, name, weight))
        unobserved, latest = rows.where(~is_observed), None
        for epoch, context, _, count, time_ns in sorted(_sums(unobserved, None)):
            if epoch != latest:
                self._learn(epoch - _EPOCHS_BEHIND)
            latest = epoch
            self._share_out(context, count, time_ns)
        if len(self._lessons) > 16 * _EPOCHS_BEHIND:
            self._learn(sorted(self._lessons)[-8 * _EPOCHS_BEHIND])

    def take(self, final: bool) -> Tally:
        """What has been shared out since the last call. A context never observed never is."""
        if final and self._lessons:
            self._learn(max(self._lessons))
        return self._amounts.take()

    def _learn(self, until_epoch: int) -> None:
        for epoch in sorted(epoch for epoch in self._lessons if epoch <= until_epoch):
            lessons = self._lessons.pop(epoch)
            for context, name, weight in lessons:
                self._weights_at(context, epoch)[name] += weight
                self._weights_at((context[0], _ANY_SIZE), epoch)[name] += weight
            learned = {context[0] for context, _, _ in lessons}
            for context in [context for context in self._waiting if context[0] in learned]:
                self._share_out(context, *self._waiting.pop(context))

    def _weights_at(self, context: Context, epoch: int) -> Weights:
        since, weights = self._weights.get(context, (epoch, defaultdict(float)))
        if since != epoch:
            kept = 0.5 ** min(abs(epoch - since) / _HALF_LIFE_EPOCHS, 30)
            heaviest = heapq.nlargest(MAX_NAMES, weights, weights.__getitem__)
            weights = defaultdict(float, {name: weights[name] * kept for name in heaviest})
        self._weights[context] = epoch, weights
        return weights

    def _share_out(self, context: Context, count: int, time_ns: float) -> None:
        if known := self._weights.get(context) or self._weights.get((context[0], _ANY_SIZE)):
            total = sum(known[1].values())
            for name, weight in known[1].items():
                self._amounts.add(name, count * weight / total, time_ns * weight / total)
        else:
            waiting = self._waiting.get(context, (0, 0.0))
            self._waiting[context] = waiting[0] + count, waiting[1] + time_ns


def _sums(rows: Rows, amounts: Array | None) -> Iterator[tuple[int, Context, str, int, float]]:
    """For each epoch, context and name: the count, and the sum of the amounts or durations."""
    if not len(rows):
        return
    keys = rows["epoch"] * 64 + rows["size"]
    for column in ("context", "name"):
        texts, index = factorize(rows[column])
        keys = keys * len(texts) + index
    firsts, index = group_rows(keys)
    counts = np.bincount(index).tolist()
    sums = np.bincount(index, rows["duration"] if amounts is None else amounts).tolist()
    distinct = rows.take(firsts).tuples("epoch", "context", "size", "name")
    for (epoch, context, size, name), count, total in zip(distinct, counts, sums, strict=True):
        yield epoch, (context, size), name, count, total
