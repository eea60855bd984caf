"""What is drawn: an activity, or a block that stands for several which are too small to see.

Items are rows with a `lane`, a `count` and a `value`: the time that they cover, or a counter's
reading. At level N, those shorter than 2**N ns that end in one cell of that length make one block.
Cells nest and an item's end never leaves its cell, so blocks can be merged again, and all that
ends after a cell's edge can be replaced without touching the rest.
"""

import math

import numpy as np

from ....stream.columns.loops import group_rows
from ....stream.columns.memo import Memo
from ....stream.columns.table import Array
from ....stream.model.host import SHOWN
from ....stream.model.kinds import Kind
from ....stream.model.metadata import decode_metadata
from ....stream.model.rows import NO_ROWS, Rows
from .lanes import Lanes

SOURCE_COLUMNS = ("kind", "name", "op", "start_ns", "end_ns", "pid", "tid", "device")
_KEPT = ("kind", "name", "op", "start_ns", "end_ns")
_MIX = np.int64(-0x61C8864680B583EB)  # odd, so that a lane and a cell make one key
_MAX_SERIES = 16  # of one counter


def _readings_in(members: bytes) -> list[tuple[str, float]]:
    return [
        (series, float(value) if abs(value) < 1e300 else math.nan)
        for series, value in decode_metadata(members).items()
        if type(value) in (int, float, bool) and (type(value) is float or abs(value) < 1e300)
    ][:_MAX_SERIES]


_readings = Memo(_readings_in, limit=1024)


def items_of(parts: list[Rows], lanes: Lanes, level: int) -> Rows:
    """What to draw for these activities. At level 0, nothing is merged."""
    rows = Rows.concat(part.only(*SOURCE_COLUMNS) for part in parts)
    if not len(rows):
        return NO_ROWS
    counters = NO_ROWS
    if (is_counter := rows["kind"] == Kind.COUNTER.value).any():
        own = (part.only(*SOURCE_COLUMNS, "metadata") for part in parts)
        found = Rows.concat(part.where(part["kind"] == Kind.COUNTER.value) for part in own)
        counters = merged(_counters(found, lanes, level), level)
        if not len(rows := rows.where(~is_counter)):
            return counters
    items = rows.only(*_KEPT).replace(
        lane=lanes.of(rows),
        count=np.ones(len(rows), np.int64),
        value=(rows["end_ns"] - rows["start_ns"]).astype(np.float64),
    )
    return Rows.concat([merged(items, level), counters])


def _counters(rows: Rows, lanes: Lanes, level: int) -> Rows:
    # Each reading is parsed, so only one of a cell is.
    names = np.frombuffer(rows["name"].tobytes(), np.int64) + rows["device"]
    rows = rows.take(group_rows(names * _MIX + (rows["end_ns"] >> level))[0])
    found = []
    columns = (rows[name].tolist() for name in ("name", "device", "metadata"))
    for at, (name, device, members) in enumerate(zip(*columns, strict=True)):
        for series, value in (readings := _readings[members]):
            if name in SHOWN and series not in (*SHOWN[name], "value"):
                continue
            is_plain = len(readings) == 1 and series in ("value", name)
            if lane := lanes.of_counter(name if is_plain else f"{name}: {series}", device):
                found.append((at, lane, value))
    if not found:
        return NO_ROWS
    index, own, values = map(np.array, zip(*found, strict=True))
    counts = np.ones(len(found), np.int64)
    return rows.only(*_KEPT).take(index).replace(lane=own, count=counts, value=values)


def merged(items: Rows, level: int) -> Rows:
    if not level or len(items) < 2:
        return items
    starts, ends, values = items["start_ns"], items["end_ns"], items["value"]
    keys = items["lane"] * _MIX + (ends >> level)
    wide = ((ends - starts >= 1 << level) & (items["count"] == 1)).nonzero()[0]
    keys[wide] = ~wide
    heaviest, index = group_rows(keys)
    if len(heaviest) == len(items):
        return items
    index = index.astype(np.intp)

    def reduced(how: np.ufunc, column: Array) -> Array:
        result = column.take(heaviest) if how is not np.add else np.zeros_like(column, shape=size)
        how.at(result, index, column)
        return result

    size = len(heaviest)
    # A block takes its name from its longest activity, and a counter shows its peak.
    with np.errstate(invalid="ignore"):  # a reading that is no number shows in its block
        peaks = reduced(np.maximum, values)
    at = (values == peaks.take(index)).nonzero()[0]
    heaviest[index.take(at)] = at
    blocks = items.only("kind", "name", "op", "lane").take(heaviest)
    return blocks.replace(
        start_ns=reduced(np.minimum, starts),
        end_ns=reduced(np.maximum, ends),
        count=reduced(np.add, items["count"]),
        value=np.where(blocks["kind"] == Kind.COUNTER.value, peaks, reduced(np.add, values)),
    )
