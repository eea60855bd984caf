"""Activities as the store holds them, and back."""

import re
from typing import Any

import msgspec
import numpy as np

from ...columns.coded import Coded
from ...columns.memo import Memo, factorize
from ...columns.table import Array, Held
from ...model.kinds import KIND_BY_LABEL, Kind
from ...model.metadata import join_metadata
from ...model.rows import COLUMNS, NO_ROWS, NO_TIME, Rows
from .tables import NULL, Activities

_AS_THEY_ARE = (
    *("start_ns", "name", "op", "annotation", "pid", "device", "tid", "id", "correlation", "op_id"),
    *("annotation_id", "launch_tid", "origin_tid", "probability", "gb_per_s", "graph_node"),
)
_LABELS = np.array([kind.label for kind in Kind], object)
# Kineto numbers each event twice, and with those numbers no two would share their arguments.
_FUNCTION_ID = re.compile(rb'"Record function id":(0|[1-9][0-9]{0,17})(?:,|$)')
_EVENT_INDEX = re.compile(rb'(?:^|,)"Ev Idx":(0|[1-9][0-9]{0,17})$')


def _checked(text: str) -> bytes:
    """They go into trace files unparsed."""
    msgspec.json.decode(text, type=msgspec.Raw)
    if not (text.startswith("{") and text.endswith("}")):
        raise ValueError("its arguments are not a JSON object")
    return text[1:-1].encode()


def _split(members: bytes) -> tuple[str, int, int]:
    """The JSON object without those numbers, if they are first and last, and then the numbers."""
    if first := _FUNCTION_ID.match(members):
        members = members[first.end() :]
    if last := _EVENT_INDEX.search(members, max(len(members) - 32, 0)):
        members = members[: last.start()]
    return _objects[members], int(first[1]) if first else NULL, int(last[1]) if last else NULL


_objects = Memo[bytes, str](lambda members: f"{{{members.decode(errors='replace')}}}", 1 << 12)
_members, _splits = Memo(_checked, 1 << 12), Memo(_split, 1 << 12)


def _repeated(value: Any, size: int) -> Held:
    return Coded.repeating(value, size) if isinstance(value, str) else np.broadcast_to(value, size)


def to_stored(rows: Rows, process: str, rank: int) -> Activities:
    """In order of kind, lane and time, in which most columns barely change from row to row."""
    lanes = rows["tid"] << 20 | (rows["device"].astype(np.int64) + 1 << 4) | rows["kind"]
    rows, size = rows.take(np.lexsort((rows["start_ns"], lanes))), len(rows)
    columns = {
        name: rows.held(name) if name in rows.columns else _repeated(COLUMNS[name].default, size)
        for name in _AS_THEY_ARE
    }
    starts, launches, sequence = rows["start_ns"], rows["launch_ns"], rows["sequence"]
    kinds, fields = Coded(rows["kind"], _LABELS), _repeated("{}", size)
    distinct, index = factorize(rows.held("metadata"))
    arguments, *numbers = zip(*map(_splits.__getitem__, distinct), strict=True)
    function_ids, event_indices = (
        _repeated(NULL, size) if set(own) == {NULL} else np.array(own, np.int64).take(index)
        for own in numbers
    )
    if "event_fields" in rows.columns:
        fields = _objects.column(np.array([text[1:] for text in rows["event_fields"]], object))
    return Activities(columns).replace(
        process=_repeated(process, size),
        rank=_repeated(rank, size),
        kind=kinds,
        category=rows.held("category") if "category" in rows.columns else kinds,
        duration_ns=rows["end_ns"] - starts,
        launch_delay_ns=np.where(launches == NO_TIME, NULL, starts - launches),
        sequence=np.where(sequence < 0, NULL, sequence),
        args=Coded(index, np.array(arguments, object)),
        record_function_id=function_ids,
        event_index=event_indices,
        event_fields=fields,
    )


def from_stored(stored: Activities) -> Rows:
    """Raises ValueError if they cannot be activities."""
    if not len(stored):
        return NO_ROWS
    if stored["duration_ns"].min() < 0 or stored["device"].min() < -1:
        raise ValueError("an activity has no valid time or device")
    labels, index = factorize(stored["kind"])
    delays = stored["launch_delay_ns"]
    rows = Rows({name: stored[name].astype(COLUMNS[name].dtype) for name in _AS_THEY_ARE}).replace(
        kind=np.array([KIND_BY_LABEL.get(label, 0) for label in labels], np.uint8).take(index),
        category=stored["category"],
        end_ns=stored.ends,
        sequence=np.maximum(stored["sequence"], -1),
        launch_ns=np.where(delays == NULL, NO_TIME, stored["start_ns"] - delays),
        metadata=_arguments(stored),
    )
    if (stored["event_fields"] != "{}").any():
        fields = [members and b"," + members for members in _as_members(stored["event_fields"])]
        rows = rows.replace(event_fields=np.array(fields, object))
    if not rows["graph_node"].any():
        rows = rows.without("graph_node")
    # Its presence says that the process had a budget.
    return rows.without("probability") if (rows["probability"] == 1).all() else rows


def _as_members(objects: Array) -> Array:
    distinct, index = factorize(objects)
    return np.array([_members[text] for text in distinct], object).take(index)


def _arguments(stored: Activities) -> Array:
    members = _as_members(stored["args"])
    ids, numbers = stored["record_function_id"], stored["event_index"]
    for at in ((ids != NULL) | (numbers != NULL)).nonzero()[0].tolist():
        first = b"" if ids[at] == NULL else b'"Record function id":%d' % ids[at]
        last = b"" if numbers[at] == NULL else b'"Ev Idx":%d' % numbers[at]
        members[at] = join_metadata(first, members[at], last)
    return members
