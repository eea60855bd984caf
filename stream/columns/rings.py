"""Ring buffers of table rows, searchable by id."""

import numpy as np

from .table import Array, Table


class Ring:
    """The latest `capacity` rows, a power of two. Takes no memory until the first is added."""

    def __init__(self, capacity: int, *names: str) -> None:
        self.capacity = capacity
        self.added = 0
        self._names = names
        self._columns: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        return self._columns[name][: self.added]

    def next_slots(self, count: int) -> Array:
        return np.arange(self.added, self.added + min(count, self.capacity)) & (self.capacity - 1)

    def add(self, rows: Table) -> None:
        if not self._columns:
            self._columns = {n: np.empty(self.capacity, rows.SCHEMA[n].dtype) for n in self._names}
        count, at = min(len(rows), self.capacity), self.added % self.capacity
        before_wrap = min(count, self.capacity - at)
        for name, column in self._columns.items():
            values = rows[name][len(rows) - count :]
            column[at : at + before_wrap] = values[:before_wrap]
            column[: count - before_wrap] = values[before_wrap:]
        self.added += count

    def take(self, slots: Array) -> dict[str, Array]:
        return {name: column.take(slots) for name, column in self._columns.items()}


class IdTable(Ring):
    """A ring whose rows are found by an id.

    An index of `id & mask` points into the ring, and the full id is checked, so a row that was
    overwritten is a miss and never another row. The index is larger than the ring because ids
    can be sparse.
    """

    def __init__(self, capacity: int, key: str, *names: str, spread: int = 8) -> None:
        super().__init__(capacity, key, *names)
        self._key = key
        self._mask = spread * capacity - 1
        self._index = np.zeros(0, np.int32)

    def add(self, rows: Table) -> None:
        if not len(rows):
            return
        if not len(self._index):
            self._index = np.zeros(self._mask + 1, np.int32)
        self._index[self._places(rows[self._key][-self.capacity :])] = self.next_slots(len(rows))
        super().add(rows)

    def _places(self, ids: Array) -> Array:
        # Neighbours never collide, and ids that differ only in their high bits land far apart.
        return np.asarray((ids + (ids >> 28) * (self._mask * 38 // 100 | 1)) & self._mask)

    def find(self, ids: Array) -> Array:
        """The slot of each id, or -1."""
        if not self.added:
            return np.full(len(ids), -1)
        slots = self._index.take(self._places(ids))
        return np.where(self[self._key].take(slots) == ids, slots, -1)

    def get(self, name: str, slots: Array, otherwise: Array) -> Array:
        """A column's values at these slots, and those of `otherwise` where the slot is -1."""
        if not self.added:
            return otherwise
        values, missing = self[name].take(slots), (slots < 0).nonzero()[0]
        values[missing] = otherwise.take(missing)
        return values
