"""Ring buffers of table rows, searchable by id."""

import math
from collections import deque

import numpy as np

from .table import Array, Table


class Ring:
    """The latest `capacity` rows. It takes memory as it fills."""

    def __init__(self, capacity: int, *names: str) -> None:
        self.capacity = capacity
        self.added = self._room = 0
        self._names = names
        self._columns: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        return self._columns[name][: self.added]

    def next_slots(self, count: int) -> Array:
        first = self.added % self.capacity
        slots = np.arange(first, first + min(count, self.capacity))
        slots[self.capacity - first :] -= self.capacity
        return slots

    def add(self, rows: Table) -> None:
        count, at = min(len(rows), self.capacity), self.added % self.capacity
        if not self._columns or min(self.added + count, self.capacity) > self._room:
            self._make_room(rows, min(2 * (self.added + count), self.capacity))
        before_wrap = min(count, self.capacity - at)
        for name, column in self._columns.items():
            values = rows[name][len(rows) - count :]
            column[at : at + before_wrap] = values[:before_wrap]
            column[: count - before_wrap] = values[before_wrap:]
        self.added += count

    def _make_room(self, rows: Table, room: int) -> None:
        columns = {name: np.empty(room, rows.SCHEMA[name].dtype) for name in self._names}
        for name in self._columns:
            columns[name][: self.added] = self[name]
        self._columns, self._room = columns, room

    def take(self, slots: Array) -> dict[str, Array]:
        return {name: column.take(slots) for name, column in self._columns.items()}


class IdTable(Ring):
    """A ring whose rows are found by an id.

    An index of `id & mask` points into the ring, and the full id is checked, so a row that was
    overwritten is a miss and never another row. The index is larger than the ring because ids
    can be sparse. The few rows that lose their place in it to another id are listed apart.
    """

    def __init__(self, capacity: int, key: str, *names: str, spread: int = 8) -> None:
        super().__init__(capacity, key, *names)
        self._key = key
        self._spread = spread
        self._index = np.zeros(0, np.int32)
        self._displaced_ids = self._displaced_slots = np.zeros(0, np.int64)  # in order of id

    def add(self, rows: Table) -> None:
        if not len(rows):
            return
        if not len(self._index):
            slot_type = np.uint16 if self.capacity <= 1 << 16 else np.int32
            self._index = np.zeros(1 << round(math.log2(self._spread * self.capacity)), slot_type)
            self._displaced_ids = self._displaced_slots = np.zeros(0, np.int64)
        ids, slots = rows[self._key][-self.capacity :], self.next_slots(len(rows))
        places = self._places(ids)
        before = self._index.take(places)
        self._index[places] = slots
        super().add(rows)
        # A place that was never used, or whose row is gone, points at the row of another place.
        earlier = before[self._places(self[self._key].take(before)) == places]
        losers = np.append(earlier, slots[self._index.take(places) != slots])
        if len(losers):
            self._list_apart(losers[self._find_in_index(self[self._key].take(losers)) < 0])

    def _list_apart(self, slots: Array) -> None:
        if len(slots):
            keys, listed = self[self._key], self._displaced_slots
            slots = np.append(listed[keys.take(listed) == self._displaced_ids], slots)[::-1]
            self._displaced_ids, latest = np.unique(keys.take(slots), return_index=True)
            self._displaced_slots = slots.take(latest)

    def _places(self, ids: Array) -> Array:
        # Neighbours never collide, and ids that differ only in their high bits land far apart.
        mask = len(self._index) - 1
        return np.asarray((ids + (ids >> 28) * (mask * 38 // 100 | 1)) & mask)

    def find(self, ids: Array) -> Array:
        """The slot of each id, or -1."""
        if not self.added:
            return np.full(len(ids), -1)
        slots = self._find_in_index(ids)
        if len(self._displaced_ids) and len(missed := (slots < 0).nonzero()[0]):
            wanted = ids.take(missed)
            apart = self._displaced_slots.take(self._displaced_ids[:-1].searchsorted(wanted))
            slots[missed] = np.where(self[self._key].take(apart) == wanted, apart, -1)
        return slots

    def _find_in_index(self, ids: Array) -> Array:
        slots = self._index.take(self._places(ids)).astype(np.intp)
        return np.where(self[self._key].take(slots) == ids, slots, -1)

    def get(self, name: str, slots: Array, otherwise: Array) -> Array:
        """A column's values at these slots, and those of `otherwise` where the slot is -1."""
        if not self.added:
            return otherwise
        values, missing = self[name].take(slots), (slots < 0).nonzero()[0]
        values[missing] = otherwise.take(missing)
        return values


class GrowingIdTable(IdTable):
    """Starts at a quarter of `limit`, and grows so as to keep what was added in `period_ns`."""

    def __init__(self, limit: int, period_ns: int, key: str, *names: str, spread: int = 8) -> None:
        super().__init__(limit // 4, key, *names, spread=spread)
        self._limit, self._period_ns = limit, period_ns
        self._recent: deque[tuple[int, int]] = deque()  # a time, and how many were added then
        self._recent_rows = 0

    def add_at(self, rows: Table, now_ns: int) -> None:
        if len(rows) and self.capacity < self._limit:
            while self._recent and self._recent[0][0] < now_ns - self._period_ns:
                self._recent_rows -= self._recent.popleft()[1]
            self._recent.append((now_ns, len(rows)))
            self._recent_rows += len(rows)
            if self._recent_rows > self.capacity:
                slots = np.arange(max(self.added - self.capacity, 0), self.added) % self.capacity
                held = type(rows)(self.take(slots))
                self.capacity = min(self._recent_rows * 9 // 8, self._limit)
                self.added, self._columns, self._index = 0, {}, self._index[:0]
                self.add(held)
        self.add(rows)
