"""How long the requests or a server's steps of one name take for their size."""

from collections import deque
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ...columns.memo import Memo
from ...columns.recent import Recent
from ...model.catalog import CATALOG, QUEUED_FIELD, SUSPENDED_FIELD
from ...model.metadata import decode_metadata, whole
from .noise import LEAST_EXCESS_NS, Noise
from .size_fit import SizeFit, varying
from .workload import AMOUNTS, GPU_TIME

T = TypeVar("T")

FEWEST, NEIGHBOURS = 6, 128
AHEAD = "others ahead of it"
_MOST_KEPT, _KEPT_OF_A_SIZE = 512, 6
_MOST_FIELDS, _MOST_VARIANTS = 8, 16
_FURTHEST = 2  # times the largest size so far, beyond which the fit says nothing
_LONGEST_BETWEEN_FITS = 1024


class Stated(NamedTuple):
    """What metadata says of a size."""

    sizes: dict[str, float]
    flags: tuple[str, ...]  # that are true, as `graph` is for a step that was replayed
    apart_ns: int  # in a queue, or suspended


def _stated_in(members: bytes) -> Stated:
    values = decode_metadata(members)
    own = [(key, value) for key, value in values.items() if key not in CATALOG]
    sizes = [(key, value) for key, value in own if type(value) in (int, float) and 0 <= value < 1e9]
    flags = tuple(key for key, value in own if value is True)
    apart_ns = whole(values, QUEUED_FIELD) + whole(values, SUSPENDED_FIELD)
    return Stated(dict(sizes[:_MOST_FIELDS]), flags[:_MOST_FIELDS], apart_ns)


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


class _Variant(Generic[T]):
    """Those that have the same fields and flags."""

    def __init__(self, names: tuple[str, ...], noise: Noise) -> None:
        self._names, self._noise = names, noise
        self._rows: list[list[float]] = []  # each one's sizes, and then its time
        self._early: list[T] = []  # until there are enough to be judged by each other
        self._fit: SizeFit | None = None
        self._count = self._next_fit = 0
        self._largest = [0.0] * len(names)
        self._typical: list[float] = []
        self._level = self._spread = self._typical_ns = 1.0

    def add(self, sample: Sample[T], sizes: list[float], time_ns: int) -> list[Verdict[T]]:
        if not self._fit:
            self._early.append(sample.subject)
            self._keep(sizes, time_ns)
            return self._judge_early() if len(self._rows) >= FEWEST else []
        growth = self._growth(sizes)
        found = [self._judge(sample.subject, sizes, time_ns, growth)]
        if sample.is_typical or growth > 1:
            self._keep(sizes, time_ns)
            if self._count >= self._next_fit or growth > _FURTHEST:
                self._refit()
        return found

    def _growth(self, sizes: list[float]) -> float:
        """A GPU that has taken longer is no proof of more work, until that is seen to vary."""
        pairs = zip(self._names, sizes, self._largest, strict=True)
        ratios = ((size + 1) / (most + 1) for name, size, most in pairs if name != GPU_TIME)
        return max(ratios, default=1)

    def _judge(self, subject: T, sizes: list[float], time_ns: float, growth: float) -> Verdict[T]:
        assert self._fit
        expected_ns = self._fit(sizes)
        usual_ns = self._level * expected_ns
        most_ns = usual_ns
        if growth > 1:  # nothing is known of this size, but that attention grows with its square
            known_ns = self._level * self._fit([*map(min, sizes, self._largest)])
            most_ns = max(usual_ns, known_ns * growth**2)
        is_slow = time_ns > max(self._noise.bar_ns(most_ns), self._spread * most_ns)
        self._noise.learn(time_ns, most_ns, is_slow)
        return Verdict(subject, round(usual_ns), is_slow, expected_ns / self._typical_ns)

    def _judge_early(self) -> list[Verdict[T]]:
        self._refit()
        early, self._early = zip(self._early, self._rows, strict=True), []
        found = [self._judge(subject, row[:-1], row[-1], 1) for subject, row in early]
        return found if sum(verdict.is_slow for verdict in found) < 2 else []

    def _keep(self, sizes: list[float], time_ns: int) -> None:
        self._count += 1
        self._rows.append([*sizes, max(time_ns, 1)])
        self._largest = [*map(max, self._largest, sizes)]
        if len(self._rows) > _MOST_KEPT:
            self._trim()

    def _trim(self) -> None:
        """The latest stay, and a few of each order of size, since the large ones are rare."""
        sizes = np.array(self._rows)[:, :-1]
        kept = {*range(len(sizes) - NEIGHBOURS, len(sizes))}
        for column in varying(sizes):
            orders = np.frexp(sizes[:, column])[1]
            for order in np.unique(orders):
                kept.update(np.flatnonzero(orders == order)[-_KEPT_OF_A_SIZE:].tolist())
        self._rows = [self._rows[at] for at in sorted(kept)[-_MOST_KEPT * 3 // 4 :]]

    def _refit(self) -> None:
        rows = np.array(self._rows, np.float64)
        sizes, times, columns = rows[:, :-1], rows[:, -1], varying(rows[:, :-1])
        # Where a size is stated, a GPU that is slow for it is a fault.
        if any(self._names[at] not in (*AMOUNTS[:3], AHEAD) for at in columns):
            columns = [at for at in columns if self._names[at] != GPU_TIME]
        self._fit = SizeFit(sizes, times, columns)
        ratios = np.sort((times / self._fit.expected)[-NEIGHBOURS:])
        self._level = float(ratios[(len(ratios) - 1) // 2])
        self._spread = 2 * float(ratios[(len(ratios) - 1) * 9 // 10]) / self._level - 1
        self._typical = self._typical or np.median(sizes, axis=0).tolist()
        self._typical_ns = self._fit(self._typical)
        self._next_fit = self._count + min(max(self._count // 4, 1), _LONGEST_BETWEEN_FITS)

    def is_beyond(self, stated: dict[str, float]) -> bool:
        largest = dict(zip(self._names, self._largest, strict=True))
        return any(size > _FURTHEST * largest.get(name, size) for name, size in stated.items())


class Norms(Generic[T]):
    def __init__(self, factor: float) -> None:
        self.noise = Noise(factor)
        self._variants = Recent[tuple[tuple[str, ...], ...], _Variant[T]](_MOST_VARIANTS)
        self._unread: deque[Sample[T]] = deque(maxlen=NEIGHBOURS)

    def add(self, sample: Sample[T], is_lazy: bool = True) -> list[Verdict[T]]:
        """With `is_lazy`, one that is too short to be slow is read only when a longer one comes."""
        self._unread.append(sample)
        found = []
        while self._unread and (sample.time_ns > LEAST_EXCESS_NS or not is_lazy):
            found += self._read(self._unread.popleft())
        return found

    def _read(self, sample: Sample[T]) -> list[Verdict[T]]:
        stated, flags, apart_ns = stated_in[sample.metadata]
        sizes = stated | sample.amounts
        key = tuple(sizes), flags
        if not (variant := self._variants.get(key)):
            # The first of a new sort is warming up.
            self._variants[key] = variant = _Variant(key[0], self.noise)
            if len(self._variants) > 1:
                return []
        self._variants.move_to_end(key)
        return variant.add(sample, [*sizes.values()], sample.time_ns - apart_ns)

    def is_larger_than_any(self, metadata: bytes) -> bool:
        stated, variants = stated_in[metadata].sizes, self._variants.values()
        return bool(variants) and all(variant.is_beyond(stated) for variant in variants)
