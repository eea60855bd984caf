"""The counters of one family, with a bounded number of names."""

import hashlib
import heapq
import itertools

import numpy as np

from ...stream.columns.table import Array
from ...stream.model.tally import BYTES, NS, OTHER, Tally, add_rows
from .exposition import escape
from .families import Family

MAX_CANDIDATES = 4096
_PROMOTIONS = 16  # in one digest
_UNUSED = np.iinfo(np.int64).max


class SeriesTable:
    """Names past the cap are counted under `other`.

    One that has gathered twice the time of the lightest series evicts it. Prometheus counts only
    what a series gains between two scrapes, so two rules keep its rates true:

    - Of an evicted series, only what no scrape has seen moves to `other`.
    - The series that replaces it shows zero in its first scrape.

    What this leaves out is in `other#<hash>`, which keeps plain sums exact. Its label changes with
    its value, so it never adds to a rate.
    """

    def __init__(self, family: Family) -> None:
        self.family, self._source = family, family.source
        self._slots: dict[str, dict[str, int]] = {}  # by the device's labels, then the name's
        self._owners: dict[int, tuple[str, str]] = {}  # the reverse
        self._texts: dict[int, str] = {}
        self._free: list[int] = []
        width = BYTES + 1 if family.bounds_ns is None else NS + len(family.bounds_ns) + 2
        self._values = np.zeros((16, width), np.int64)
        self._scraped = self._values.copy()
        self._has_been_scraped = False
        self._promoted: set[int] = set()  # since the last scrape
        self._evicted: dict[str, Array] = {}  # for each device, the sum of what was scraped of them
        self._is_named = np.zeros(16, np.bool_)
        self._named = 0
        self._cap = 0
        self._candidates: dict[tuple[str, str], int] = {}

    @property
    def named_series(self) -> int:
        return self._named * self.family.series

    def set_cap(self, names: int) -> None:
        self._cap = names
        while self._source.share and self._named > names:
            self._evict(self._lightest())

    def add(self, device: str, tally: Tally) -> None:
        tally = self._source.rows(tally)
        self._add(device, list(map(self._source.spell, tally.names)), tally.values)

    def _add(self, device: str, labels: list[str], added: Array) -> None:
        if device not in self._slots:
            self._slots[device] = {}
            for name in self._source.at_zero:
                self._open(device, name)
        slots = self._slots[device]
        if new := [row for row, label in enumerate(labels) if label not in slots]:
            times_ns = added[:, NS].tolist()
            self._admit(device, {labels[row]: times_ns[row] for row in new})
        at = map(slots.get, labels, itertools.repeat(slots.get(OTHER)))
        add_rows(self._values, np.fromiter(at, np.intp, len(labels)), added)

    def continue_from(self, other: "SeriesTable", device: str) -> None:
        """Begin with what another table of the same columns has counted for this device."""
        if slots := other._slots.get(device):
            self._add(device, list(slots), other._values[list(slots.values())])
        if device in other._evicted:
            self._evicted[device] = other._evicted[device].copy()

    def labels_for(self, device: str, name: str) -> str:
        """Of the series that this name has just been added to."""
        slots = self._slots[device]
        return self._texts[slots.get(self._source.spell(name), slots.get(OTHER, 0))]

    def all_labels(self) -> list[str]:
        return list(self._texts.values())

    def _admit(self, device: str, new: dict[str, int]) -> None:
        """`new` has the time of each label that has no series."""
        slots, candidates = self._slots[device], self._candidates
        room = max(self._cap - self._named, 0) if self._source.share else 16 - len(slots)
        fitting = list(new) if len(new) <= room else heapq.nlargest(room, new, new.__getitem__)
        for label in fitting:
            self._open(device, label)
            del new[label]
        if not new:
            return
        if OTHER not in slots:
            self._open(device, OTHER)
        new.pop(OTHER, None)
        if not self._source.share or not self._named:
            return
        for label, time_ns in new.items():
            key = device, label
            new[label] = candidates[key] = candidates.get(key, 0) + time_ns
        promoted = []
        for label in sorted(new, key=new.__getitem__, reverse=True)[:_PROMOTIONS]:
            if new[label] <= 2 * self._values[lightest := self._lightest(), NS]:
                break
            self._evict(lightest)
            # Or the next newcomer would replace it before it has been given its time.
            self._is_named[slot := self._open(device, label)] = False
            promoted.append(slot)
            del candidates[device, label]
            if not self._is_named.any():
                break
        self._promoted.update(promoted)
        self._is_named[promoted] = True
        if len(candidates) > MAX_CANDIDATES:
            heaviest = heapq.nlargest(MAX_CANDIDATES // 4, candidates, candidates.__getitem__)
            self._candidates = {key: candidates[key] for key in heaviest}

    def _lightest(self) -> int:
        return int(np.where(self._is_named, self._values[:, NS], _UNUSED).argmin())

    def _open(self, device: str, label: str) -> int:
        slot = self._slots[device][label] = self._free.pop() if self._free else len(self._owners)
        if slot == len(self._values):
            self._values = np.concatenate([self._values, np.zeros_like(self._values)])
            self._scraped = np.concatenate([self._scraped, np.zeros_like(self._scraped)])
            self._is_named = np.append(self._is_named, np.zeros_like(self._is_named))
        self._owners[slot] = device, label
        self._texts[slot] = self._text(device, label)
        self._is_named[slot] = label != OTHER
        self._named += label != OTHER
        return slot

    def _text(self, device: str, label: str) -> str:
        name = self._source.label
        return f'{name}="{escape(label)}",{device}' if name else device

    def _close(self, slot: int) -> None:
        self._promoted.discard(slot)
        self._named -= bool(self._is_named[slot])
        self._values[slot] = self._scraped[slot] = self._is_named[slot] = 0
        del self._owners[slot], self._texts[slot]
        self._free.append(slot)

    def _evict(self, slot: int) -> None:
        device, label = self._owners[slot]
        slots = self._slots[device]
        other = slots[OTHER] if OTHER in slots else self._open(device, OTHER)
        self._values[other] += self._values[slot] - self._scraped[slot]
        self._evicted[device] = self._scraped[slot] + self._evicted.get(device, 0)
        self._close(slots.pop(label))

    def remove(self, device: str) -> None:
        self._evicted.pop(device, None)
        for slot in self._slots.pop(device, {}).values():
            self._close(slot)

    def scrape(self, is_final: bool) -> tuple[list[str], Array]:
        """The label text and the values of each series. `is_final` once nothing more will come."""
        self._scraped, left_out = self._values.copy(), dict(self._evicted)
        for slot in self._promoted if self._has_been_scraped and not is_final else ():
            device, _ = self._owners[slot]
            left_out[device] = self._scraped[slot] + left_out.get(device, 0)
            self._scraped[slot] = 0
        self._promoted, self._has_been_scraped = set(), True
        used = [slot for slots in self._slots.values() for slot in slots.values()]
        texts, values = [self._texts[slot] for slot in used], [self._scraped[used]]
        for device, sums in left_out.items():
            if sums.any():
                label = f"{OTHER}#{hashlib.blake2s(sums.tobytes(), digest_size=4).hexdigest()}"
                texts.append(self._text(device, label))
                values.append(sums[np.newaxis])
        return texts, np.concatenate(values)
