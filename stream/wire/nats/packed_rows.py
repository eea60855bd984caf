"""Rows in the form that compresses best, and back, trusting nothing."""

import functools

import msgspec
import numpy as np

from ...columns.memo import Memo, factorize
from ...columns.table import Array
from ...model.kinds import Kind
from ...model.outline import NUMBERS as OUTLINE_NUMBERS
from ...model.outline import TEXTS as OUTLINE_TEXTS
from ...model.outline import Outline, whole_steps
from ...model.rows import COLUMNS, LATEST_NS, NO_ROWS, NO_TIME, Rows
from ...model.sampling import is_sampled
from ...model.text import valid_unicode
from ..websocket import NUMBERS
from .schema import MalformedError, PackedRows

_NUMBERS = (*NUMBERS, "probability", "graph_node")
_TEXTS, _MEMBERS = ("category", "name", "op", "annotation"), ("metadata", "event_fields")
_MOST_OUTLINE_ROWS = 1 << 12  # which fit in a message, and hold the largest step


def _planes(values: Array) -> bytes:
    """Differences, with their first bytes together, and so on. Most planes are then constant."""
    whole = np.ascontiguousarray(values).view(f"<u{values.itemsize}")
    steps = whole.copy()
    steps[1:] -= whole[:-1]
    return steps.view(np.uint8).reshape(-1, values.itemsize).T.tobytes()


def _values(planes: bytes, dtype: np.dtype[np.generic], count: int) -> Array:
    if len(planes) != count * dtype.itemsize:
        raise MalformedError("a column has the wrong length")
    steps = np.frombuffer(planes, np.uint8).reshape(dtype.itemsize, count).T.copy()
    whole = steps.view(f"<u{dtype.itemsize}").ravel()
    return whole.cumsum(dtype=whole.dtype).view(dtype)


def pack_rows(rows: Rows) -> PackedRows | None:
    if not len(rows):
        return None
    packed = PackedRows(len(rows), {}, {}, {})
    for name, column in rows.replace(category=rows["category"]).columns.items():
        if name in _NUMBERS:
            packed.columns[name] = _planes(rows[name].astype(COLUMNS[name].dtype, copy=False))
        elif name in _TEXTS or name in _MEMBERS:
            table, index = factorize(column)
            packed.columns[name] = _planes(index)
            if name in _TEXTS:
                packed.texts[name] = list(map(valid_unicode, table))
            else:
                packed.members[name] = table
    return packed


def _checked(form: bytes, members: bytes) -> bytes:
    """Check that these are JSON members, since they go into trace files unparsed."""
    try:
        msgspec.json.decode(form % members)
    except msgspec.DecodeError:
        raise MalformedError("its metadata is not JSON") from None
    return members


# Equal texts of different messages become one object, as they are in a local stream.
shared_texts = Memo[str, str](str, limit=1 << 13)
_members = {
    name: Memo[bytes, bytes](functools.partial(_checked, form), limit=1 << 13)
    for name, form in (("metadata", b"{%b}"), ("event_fields", b'{"":0%b}'))
}


def unpack_rows(packed: PackedRows | None) -> Rows:
    if packed is None or not packed.count:
        return NO_ROWS
    columns = {}
    for name, planes in packed.columns.items():
        if name in _NUMBERS:
            columns[name] = _values(planes, np.dtype(COLUMNS[name].dtype), packed.count)
        elif name in _TEXTS or name in _MEMBERS:
            table: list[object] = (
                [shared_texts[text] for text in packed.texts.get(name, ())]
                if name in _TEXTS
                else [_members[name][text] for text in packed.members.get(name, ())]
            )
            index = _values(planes, np.dtype(np.uint32), packed.count)
            if index.max() >= len(table):
                raise MalformedError("it uses a name that it does not hold")
            columns[name] = np.array(table, object).take(index)
    rows = Rows(columns)
    starts, ends, launches = rows["start_ns"], rows["end_ns"], rows["launch_ns"]
    are_times = (starts > -LATEST_NS) & (ends >= starts) & (ends < LATEST_NS)
    are_times &= (launches == NO_TIME) | ((launches > -LATEST_NS) & (launches < LATEST_NS))
    if not len(rows) or not are_times.all():
        raise MalformedError("its activities have no valid times")
    if rows["kind"].max() >= len(Kind) or rows["device"].min() < -1:
        raise MalformedError("it holds an unknown kind or device")
    if is_sampled(rows) and not ((rows["probability"] >= 0) & (rows["probability"] <= 1)).all():
        raise MalformedError("it holds a probability that is not from 0 to 1")
    return rows


def pack_outlines(outlines: list[Outline]) -> PackedRows | None:
    """All numbers are one column, since a summary holds few rows."""
    while sum(map(len, outlines)) > _MOST_OUTLINE_ROWS:
        outlines = outlines[1:]
    if not len(rows := Outline.concat(outlines)):
        return None
    texts, columns = {}, [rows[name] for name in OUTLINE_NUMBERS]
    for name in OUTLINE_TEXTS:
        codes: dict[str, int] = {}
        columns.append(np.array([codes.setdefault(text, len(codes)) for text in rows[name]]))
        texts[name] = list(map(valid_unicode, codes))
    return PackedRows(len(rows), {"": _planes(np.concatenate(columns))}, texts, {})


def unpack_outlines(packed: PackedRows | None) -> list[Outline]:
    if packed is None or not packed.count:
        return []
    names = *OUTLINE_NUMBERS, *OUTLINE_TEXTS
    values = _values(packed.columns.get("", b""), np.dtype(np.int64), packed.count * len(names))
    columns = dict(zip(names, values.reshape(len(names), -1), strict=True))
    for name in OUTLINE_TEXTS:
        texts = [shared_texts[text] for text in packed.texts.get(name, ())]
        if not 0 <= columns[name].min() <= columns[name].max() < len(texts):
            raise MalformedError("it uses a name that it does not hold")
        columns[name] = np.array(texts, object).take(columns[name])
    return whole_steps(Outline(columns))
