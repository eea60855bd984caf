"""What each event of a file keeps in memory: about 40 bytes. The rest is a record in the spool."""

from array import array
from enum import IntFlag
from typing import NamedTuple

import numpy as np

from ...stream.columns.table import Array

# `number` is a launch's correlation id, or an op's sequence number.
_WIDE, _BYTES = ("start_ns", "end_ns"), ("kind", "flags")
_NARROW = ("tid", "id", "number", "offset", "size")
_NARROW_LIMIT = 1 << 30  # with room for ids that are given later
Index = dict[str, Array]


class Flag(IntFlag):
    TRACED = 1  # a traced Python call
    BACKWARD = 2
    STEP = 4  # one that the job itself has marked


class Record(NamedTuple):
    """Events that differ only in their times and ids share one."""

    category: str
    name: str
    metadata: bytes
    event_fields: bytes
    pid: int
    device: int
    op: str
    annotation: str


class IndexBuilder:
    def __init__(self) -> None:
        codes = {"q": _WIDE, "B": _BYTES, "i": _NARROW}
        self._columns = {name: array(code) for code, names in codes.items() for name in names}

    def add(self, rows: Index) -> None:
        for name, values in rows.items():
            column = self._columns[name]
            if column.typecode == "i" and np.abs(values).max(initial=0) >= _NARROW_LIMIT:
                column = self._columns[name] = array("q", column)
            column.frombytes(values.astype(column.typecode).tobytes())

    def finish(self) -> Index:
        columns, self._columns = self._columns, {}
        return {name: np.frombuffer(column, column.typecode) for name, column in columns.items()}


def reorder(index: Index, rows: Array) -> None:
    """In place and a column at a time, since a copy of the whole would double the memory."""
    for name in index:
        index[name] = index[name][rows]


def joined(indexes: list[Index]) -> Index:
    """It empties them."""
    if len(indexes) == 1:
        return indexes[0]
    return {
        name: np.concatenate([index.pop(name) for index in indexes]) for name in list(indexes[0])
    }
