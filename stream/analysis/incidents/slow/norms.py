"""How long the requests or a server's steps of one name take for their size."""

from collections import deque
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ....columns.memo import Memo
from ....columns.table import Array
from ....model.catalog import CATALOG, QUEUED_FIELD, SUSPENDED_FIELD
from ....model.metadata import decode_metadata, whole
from .noise import BEYOND_THE_LONGEST, LEAST_EXCESS_NS, Noise
from .size_fit import SizeFit, varying
from .workload import AMOUNTS, OPS, WORK_TIME

T = TypeVar("T")

FEWEST, NEIGHBOURS = 6, 128
AHEAD = "others ahead of it"
_MOST_KEPT, _KEPT_OF_A_SIZE = 512, 6
_MOST_FIELDS, _MOST_SIZES = 16, 32
_SURE_COUNT = 10  # times for each size, at which the bar is still doubled
_NO_SIZES = CATALOG.keys() - {"bytes"}
_COMMON = 5  # as many among the neighbours are a tail, and no stalls
_FURTHEST = 2  # times the largest size so far, beyond which the fit says nothing
_LONGEST_BETWEEN_FITS = 1024


class Stated(NamedTuple):
    """What metadata says of a size."""

    sizes: dict[str, float]  # with 1 for true
    apart_ns: int  # in a queue, or suspended


def _stated_in(members: bytes) -> Stated:
    values = decode_metadata(members)
    own = ((key, value) for key, value in values.items() if key not in _NO_SIZES)
    sizes = [(key, +value) for key, value in own if isinstance(value, int | float)]
    sizes = [(key, round(size, 6)) for key, size in sizes if 0 <= size < 1e15]
    apart_ns = whole(values, QUEUED_FIELD) + whole(values, SUSPENDED_FIELD)
    return Stated(dict(sizes[:_MOST_FIELDS]), apart_ns)


stated_in = Memo(_stated_in, limit=1024)


class Sample(NamedTuple, Generic[T]):
    subject: T
    time_ns: int
    metadata: bytes
    amounts: dict[str, float]  # of its work
    is_typical: bool = True  # False if it was picked for being long


class Verdict(NamedTuple, Generic[T]):
    subject: T
    usual_ns: int  # for its size
    is_slow: bool
    load: float  # that, over the usual time at the size that was typical at first


class _Model(Generic[T]):
    def __init__(self, noise: Noise) -> None:
        self._noise = noise
        self._largest: dict[str, float] = {}  # of each size, in the order of the columns
        self._rows: list[tuple[list[float], int]] = []  # sizes and time; older ones have fewer
        self._early: list[T] = []  # until there are enough to be judged by each other
        self._fit: SizeFit | None = None
        self._count = self._next_fit = 0
        self._typical: list[float] = []
        self._level = self._spread = self._doubt = self._typical_ns = 1.0

    def add(self, sample: Sample[T], given: dict[str, float], time_ns: int) -> list[Verdict[T]]:
        """A size that it does not state is 0."""
        for name in given:
            if name not in self._largest and len(self._largest) < _MOST_SIZES:
                self._largest[name] = 0
        sizes = [given.get(name, 0) for name in self._largest]
        if not self._fit:
            self._early.append(sample.subject)
            self._keep(sizes, time_ns)
            return self._judge_early() if len(self._rows) >= FEWEST else []
        allowance = self._allowance(sizes)
        verdict = self._judge(sample.subject, sizes, time_ns, allowance)
        if verdict.is_slow:  # the fit may be what is wrong
            self._next_fit = min(self._next_fit, self._count + FEWEST)
        if sample.is_typical or allowance > 1:
            self._keep(sizes, time_ns)
            if self._count >= self._next_fit or allowance > _FURTHEST:
                self._refit()
        return [verdict]

    def _allowance(self, sizes: list[float]) -> float:
        """How many times as long it may take, for being larger than any so far.

        Attention grows with the square. More time on the GPU is no proof of more work.
        """
        assert self._fit
        most = 1.0
        for at, (name, largest) in enumerate(self._largest.items()):
            if sizes[at] > largest and name != WORK_TIME:
                growth = (sizes[at] + 1) / (largest + 1)
                most = max(most, growth ** (1 + (at in self._fit.columns)))
        return most

    def _judge(self, subject: T, sizes: list[float], time_ns: int, allowance: float) -> Verdict[T]:
        assert self._fit
        expected_ns = self._fit(sizes)
        usual_ns = most_ns = self._level * expected_ns
        if allowance > 1:
            known_ns = self._level * self._fit([*map(min, sizes, self._largest.values())])
            most_ns = max(usual_ns, known_ns * allowance)
        most_ns *= self._doubt
        is_slow = time_ns > max(self._noise.bar_ns(most_ns), self._spread * most_ns)
        self._noise.learn(time_ns, most_ns, is_slow)
        return Verdict(subject, round(usual_ns), is_slow, expected_ns / self._typical_ns)

    def _judge_early(self) -> list[Verdict[T]]:
        self._refit()
        sizes, times = self._as_arrays()
        early, self._early = zip(self._early, sizes.tolist(), times.tolist(), strict=True), []
        found = [self._judge(*own, allowance=1) for own in early]
        return found if sum(verdict.is_slow for verdict in found) < 2 else []

    def _keep(self, sizes: list[float], time_ns: int) -> None:
        self._count += 1
        self._rows.append((sizes, max(time_ns, 1)))
        self._largest = dict(
            zip(self._largest, map(max, self._largest.values(), sizes), strict=True)
        )
        if len(self._rows) > _MOST_KEPT:
            self._trim()

    def _as_arrays(self) -> tuple[Array, Array]:
        sizes = np.array([self._padded(sizes) for sizes, _ in self._rows], np.float64)
        return sizes, np.array([time_ns for _, time_ns in self._rows], np.float64)

    def _padded(self, sizes: list[float]) -> list[float]:
        return sizes + [0] * (len(self._largest) - len(sizes))

    def _trim(self) -> None:
        """The latest stay, and a few of each order of size, since the large ones are rare."""
        sizes, times = self._as_arrays()
        kept = {*range(len(sizes) - NEIGHBOURS, len(sizes))}
        for column in varying(sizes, times):
            orders = np.frexp(sizes[:, column])[1]
            for order in np.unique(orders):
                kept.update(np.flatnonzero(orders == order)[-_KEPT_OF_A_SIZE:].tolist())
        self._rows = [self._rows[at] for at in sorted(kept)[-_MOST_KEPT * 3 // 4 :]]

    def _refit(self) -> None:
        (sizes, times), names = self._as_arrays(), [*self._largest]
        columns = varying(sizes, times)
        stated = [at for at in columns if names[at] not in (*AMOUNTS[:3], AHEAD)]
        self._fit = SizeFit(sizes, times, [at for at in columns if names[at] != WORK_TIME])
        # Where a size is stated, a GPU that is slow for it is a fault.
        if self._fit.columns.isdisjoint(stated) and WORK_TIME in map(names.__getitem__, columns):
            self._fit = SizeFit(sizes, times, columns)
        ratios = np.sort((times / self._fit.expected)[-NEIGHBOURS:])
        self._level = float(ratios[(len(ratios) - 1) // 2])
        self._spread = 2 * float(ratios[(len(ratios) - 1) * 9 // 10]) / self._level - 1
        if len(ratios) > 2 * _COMMON:
            self._spread = max(self._spread, BEYOND_THE_LONGEST * ratios[-_COMMON] / self._level)
        # A fit of several sizes to a few times can be far off for the next.
        telling = self._fit.columns.intersection(stated)
        self._doubt = 1 + (_SURE_COUNT * len(telling) / len(times)) ** 2
        self._typical = self._padded(self._typical or np.median(sizes, axis=0).tolist())
        self._typical_ns = self._fit(self._typical)
        self._next_fit = self._count + min(max(self._count // 4, 1), _LONGEST_BETWEEN_FITS)

    def is_beyond(self, stated: dict[str, float]) -> bool:
        return any(
            size > _FURTHEST * self._largest.get(name, size) > 0 for name, size in stated.items()
        )


class Norms(Generic[T]):
    def __init__(self, factor: float) -> None:
        self.noise = Noise(factor)
        self._model, self._counts_ops = _Model[T](self.noise), False
        self._unread: deque[Sample[T]] = deque(maxlen=NEIGHBOURS)

    def add(self, sample: Sample[T], is_lazy: bool = True) -> list[Verdict[T]]:
        """With `is_lazy`, one that is too short to be slow is read only when a longer one comes."""
        self._unread.append(sample)
        found = []
        while self._unread and (sample.time_ns > LEAST_EXCESS_NS or not is_lazy):
            found += self._read(self._unread.popleft())
        return found

    def _read(self, sample: Sample[T]) -> list[Verdict[T]]:
        if self._counts_ops and OPS not in sample.amounts:  # they are sampled from now on
            self._model = _Model(self.noise)
        self._counts_ops = sample.amounts.get(OPS, 0) > 0 or (
            self._counts_ops and OPS in sample.amounts
        )
        stated, apart_ns = stated_in[sample.metadata]
        return self._model.add(sample, sample.amounts | stated, sample.time_ns - apart_ns)

    def is_larger_than_any(self, metadata: bytes) -> bool:
        return self._model.is_beyond(stated_in[metadata].sizes)
