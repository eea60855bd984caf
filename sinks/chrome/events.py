"""Activities as the events of a Chrome trace. Each event is one line that begins with a comma."""

from typing import Any

import numpy as np
import orjson

from ...stream.activity import external_ids
from ...stream.intervals import groups
from ...stream.kinds import GPU_WORK, POINTS, Kind
from ...stream.memo import Memo
from ...stream.metadata import encode_metadata
from ...stream.rows import Array, Rows
from .digits import Thousandths, print_rows

_GENERIC = POINTS | {Kind.OTHER}
_PHASES = {Kind.INSTANT: b',"ph":"i","s":"t"', Kind.COUNTER: b',"ph":"C"'}

_names = Memo[str, bytes](lambda name: b',\n{"name":' + orjson.dumps(name))
_categories = Memo[str, bytes](lambda category: b',"cat":' + orjson.dumps(category))
_ops = Memo[str, bytes](lambda op: b',"Op name":' + orjson.dumps(op) if op else b"")
_annotations = Memo[str, bytes](
    lambda name: b',"Annotation":' + orjson.dumps(name) if name else b""
)
_after_numbers = Memo[bytes, bytes](
    lambda members: (b"," + members if members else b"") + b"}}", 4096
)


def lane_piece(pid: int, tid: int) -> bytes:
    return b',"pid":%d,"tid":%d' % (pid, tid)


def one_event(**members: Any) -> bytes:
    return b",\n{%b}" % encode_metadata(members)


def _join(size: int, pieces: list[Array | bytes]) -> bytes:
    woven = [b""] * (size * len(pieces))
    for at, piece in enumerate(pieces):
        woven[at :: len(pieces)] = [piece] * size if isinstance(piece, bytes) else piece.tolist()
    return b"".join(woven)


def render(rows: Rows, lanes: Array, base_ns: int) -> bytes:
    """`lanes` holds each row's `lane_piece`."""
    numbers = {
        b'"External id":': np.where((ids := external_ids(rows)) > 0, ids, -1),
        b'"correlation":': rows["correlation"],
        b'"Sequence number":': rows["sequence"],
    }
    if "gb_per_s" in rows.columns:
        bandwidth = np.nan_to_num(rows["gb_per_s"], nan=-1.0).clip(-1, 1e12)
        numbers[b'"memory bandwidth (GB/s)":'] = (bandwidth * 1000).round().astype(np.int64)
    # Rows of one kind that have the same numeric arguments fit one template.
    shapes = rows["kind"].astype(np.uint16)
    for bit, values in enumerate(numbers.values(), 8):
        shapes |= (values >= 0).astype(np.uint16) << bit
    parts = []
    for shape, at in groups(shapes):
        present = {
            key: v.take(at) for bit, (key, v) in enumerate(numbers.items(), 8) if shape >> bit & 1
        }
        parts.append(_render_alike(Kind(shape & 255), rows, at, present, lanes.take(at), base_ns))
    return b"".join(parts)


def _render_alike(
    kind: Kind, rows: Rows, at: Array, numbers: dict[bytes, Array], lanes: Array, base_ns: int
) -> bytes:
    pieces: list[Array | bytes] = [_names.column(rows["name"].take(at)), lanes]
    opening = b"" if kind in POINTS else b',"ph":"X"'
    if kind in _GENERIC:
        pieces.append(_categories.column(rows["category"].take(at)))
    else:
        opening += _categories[kind.label]
    if "event_fields" in rows.columns or kind in POINTS:
        fields = rows["event_fields"].take(at)
        fields[fields == b""] = _PHASES.get(kind, b"")
        pieces.append(fields)

    starts = rows["start_ns"].take(at)
    template: list[bytes | Array | Thousandths] = [
        opening + b',"ts":',
        Thousandths(starts - base_ns),
    ]
    if kind not in POINTS:
        template += [b',"dur":', Thousandths(rows["end_ns"].take(at) - starts)]
    separator = b',"args":{'
    for key, values in numbers.items():
        template += [separator + key, Thousandths(values) if b"GB/s" in key else values]
        separator = b","
    pieces.append(print_rows(len(at), *template, b"" if numbers else separator))

    metadata = rows["metadata"].take(at)
    if not numbers:
        return _join(len(at), [*pieces, metadata, b"}}"])
    if kind in GPU_WORK:  # by name too, since the op itself may be in the previous file
        pieces += [
            _ops.column(rows["op"].take(at)),
            _annotations.column(rows["annotation"].take(at)),
        ]
    return _join(len(at), [*pieces, _after_numbers.column(metadata)])


def render_flows(
    category: bytes, first_id: int, starts: tuple[Array, Array], ends: tuple[Array, Array]
) -> bytes:
    """Arrows between (lane pieces, times from the base)."""
    size = len(starts[0])
    ids, pieces = np.arange(first_id, first_id + size), []
    for phase, (lanes, times) in ((b'"s"', starts), (b'"f","bp":"e"', ends)):
        opening = b'},\n{"name":"%b","cat":"%b","ph":%b,"id":' % (category, category, phase)
        pieces += [print_rows(size, opening, ids, b',"ts":', Thousandths(times)), lanes]
    # Each event's closing brace was printed with the next one, which saves a piece.
    return _join(size, list(pieces))[1:] + b"}"
