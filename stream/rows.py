"""Activities as columns."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .kinds import Kind

Array = NDArray[Any]
NO_TIME = np.iinfo(np.int64).min
# The year 2116. A later time is garbage, and would overflow in our arithmetic.
LATEST_NS = 1 << 62


class Column(NamedTuple):
    dtype: DTypeLike
    default: object


# Text columns hold references to shared strings: one object per distinct name and none per row,
# freed when the last row that uses it is gone.
COLUMNS = {
    "kind": Column(np.uint8, Kind.OTHER),
    "category": Column(object, ""),
    "name": Column(object, ""),
    "metadata": Column(object, b""),
    "start_ns": Column(np.int64, 0),
    "end_ns": Column(np.int64, 0),
    "pid": Column(np.int64, 0),
    "device": Column(np.int16, -1),  # -1 on the CPU
    "tid": Column(np.int64, 0),  # the stream, on a device
    "id": Column(np.int64, 0),  # a span's own; below 0 if its source gave it none
    "correlation": Column(np.int64, -1),
    # Set by the correlator.
    "op_id": Column(np.int64, 0),
    "op": Column(object, ""),
    "annotation_id": Column(np.int64, 0),
    "annotation": Column(object, ""),
    "launch_ns": Column(np.int64, NO_TIME),
    "launch_tid": Column(np.int64, 0),
    # Arguments that differ on every row, and would defeat the sharing of `metadata`.
    "sequence": Column(np.int64, -1),
    "gb_per_s": Column(np.float64, np.nan),
    # Members of a replayed event beside its arguments, such as the scope of an instant.
    "event_fields": Column(object, b""),
    # What a source tells the correlator.
    "origin_tid": Column(np.int64, 0),  # of a backward op: the thread that it works for
    "detached": Column(np.bool_, False),  # a range that encloses nothing on its thread
    "collective": Column(np.bool_, False),  # an op whose metadata its kernels get too
    "buffer": Column(np.int64, -1),  # the number of the CUPTI buffer that held a call
    "orphan": Column(np.bool_, False),  # GPU work whose launch is known never to come
    "deadline_ns": Column(np.int64, 0),  # the correlator's own
}


@cache
def kind_table(kinds: frozenset[Kind]) -> NDArray[np.bool_]:
    table = np.zeros(256, np.bool_)
    table[list(kinds)] = True
    return table


def default_column(name: str, size: int) -> Array:
    column = np.empty(size, COLUMNS[name].dtype)
    column.fill(COLUMNS[name].default)
    return column


class Rows:
    """Columns of equal length. One that was never set reads as its default and costs nothing."""

    __slots__ = ("_size", "columns")

    def __init__(self, columns: Mapping[str, Array] | None = None) -> None:
        self.columns = dict(columns or {})
        self._size = len(next(iter(self.columns.values()), ()))

    @staticmethod
    def of(**values: Any) -> "Rows":
        """Build rows from lists; a single value is repeated."""
        arrays = [np.array(value, COLUMNS[name].dtype, ndmin=1) for name, value in values.items()]
        return Rows(dict(zip(values, map(np.array, np.broadcast_arrays(*arrays)), strict=True)))

    @staticmethod
    def concat(parts: Iterable["Rows"]) -> "Rows":
        filled = [part for part in parts if len(part)]
        if len(filled) == 1:
            return filled[0]
        names = dict.fromkeys(name for part in filled for name in part.columns)
        return Rows({name: _joined(name, filled) for name in names})

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, name: str) -> Array:
        column = self.columns.get(name)
        return default_column(name, self._size) if column is None else column

    def is_kind(self, kinds: frozenset[Kind]) -> NDArray[np.bool_]:
        # Thrice as fast as `take`, which first widens each index to eight bytes.
        own = bytearray(self["kind"].astype(np.uint8, copy=False).data)
        return np.frombuffer(own.translate(kind_table(kinds).data), np.bool_)

    def take(self, index: Array) -> "Rows":
        return Rows({name: column.take(index) for name, column in self.columns.items()})

    def where(self, mask: Array) -> "Rows":
        index = mask.nonzero()[0]
        if len(index) == self._size:
            return self
        if not len(index):
            return NO_ROWS
        # Sources group their rows by kind, so this is the usual case, and it copies nothing.
        if index[-1] - index[0] + 1 == len(index):
            return self.between(index[0], index[-1] + 1)
        return self.take(index)

    def between(self, first: int, last: int) -> "Rows":
        return Rows({name: column[first:last] for name, column in self.columns.items()})

    def only(self, *names: str) -> "Rows":
        return Rows({name: self[name] for name in names})

    def without(self, *names: str) -> "Rows":
        return Rows({name: column for name, column in self.columns.items() if name not in names})

    def replace(self, **columns: Array) -> "Rows":
        return Rows(self.columns | columns)


def _joined(name: str, parts: list[Rows]) -> Array:
    own = [column for part in parts if (column := part.columns.get(name)) is not None]
    if len(own) == len(parts):
        return np.concatenate(own)
    joined, at = np.empty(sum(map(len, parts)), np.result_type(COLUMNS[name].dtype, *own)), 0
    for part in parts:
        joined[at : (at := at + len(part))] = part.columns.get(name, COLUMNS[name].default)
    return joined


NO_ROWS = Rows()
