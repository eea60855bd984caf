"""Activities as columns."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from ..columns.table import Array, Column, Table
from .kinds import Kind

NO_TIME = np.iinfo(np.int64).min
FOREVER = int(np.iinfo(np.int64).max)
Period = tuple[int, int]  # its start and its end
# The year 2116. A later time is garbage, and would overflow in our arithmetic.
LATEST_NS = 1 << 62
# The `op_id` of a graph's work, whose op ran at its capture. A looping replay lowers it.
CAPTURED = -(1 << 61)


# Text columns hold codes for shared strings, or references to them: there is one object for each
# distinct name, and none for a row.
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
    # Only under a budget: the chance with which the ops around it were observed; 0 if they weren't.
    "probability": Column(np.float32, 1.0),
    # Arguments that differ on every row, and would defeat the sharing of `metadata`.
    "sequence": Column(np.int64, -1),
    "gb_per_s": Column(np.float64, np.nan),
    "graph_node": Column(np.int64, 0),  # its top half is the graph's id
    # Members of a replayed event beside its arguments, such as the scope of an instant.
    "event_fields": Column(object, b""),
    # What a source tells the correlator.
    "origin_tid": Column(np.int64, 0),  # of a backward op: the thread that it works for
    "collective": Column(np.bool_, False),  # an op whose metadata its kernels get too
    "buffer": Column(np.int64, -1),  # the number of the CUPTI buffer that held a call
    "orphan": Column(np.bool_, False),  # GPU work whose launch is known never to come
    "deadline_ns": Column(np.int64, 0),  # the correlator's own
    "launch_annotation": Column(object, ""),  # that of `annotation_id`, if work came with another
    # The analysis's own: see `Part` and `Role`.
    "part": Column(np.uint8, 0),
    "role": Column(np.uint8, 0),
}
_CATEGORIES = np.array([kind.label for kind in Kind], object)


@cache
def kind_table(kinds: frozenset[Kind]) -> NDArray[np.bool_]:
    table = np.zeros(256, np.bool_)
    table[list(kinds)] = True
    return table


class Rows(Table):
    """Activities, in the columns above."""

    __slots__ = ()
    SCHEMA = COLUMNS

    def default(self, name: str) -> Array | object:
        """Few sources have categories of their own, and each column of text is costly to copy."""
        if name == "category" and "kind" in self.columns:
            return _CATEGORIES.take(self["kind"])
        return super().default(name)

    def is_kind(self, kinds: frozenset[Kind]) -> NDArray[np.bool_]:
        # Thrice as fast as `take`, which first widens each index to eight bytes.
        own = bytearray(self["kind"].astype(np.uint8, copy=False).data)
        return np.frombuffer(own.translate(kind_table(kinds).data), np.bool_)


NO_ROWS = Rows()


def overlapping(rows: Rows, from_ns: int, to_ns: int) -> Rows:
    return rows.where((rows["end_ns"] >= from_ns) & (rows["start_ns"] <= to_ns))
