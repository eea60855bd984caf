"""Activities as the events of a Chrome trace. Each event is one line that begins with a comma."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from msgspec.json import Encoder

from ...stream.columns.loops import Closing, Numbers, Piece, Texts, join_pieces
from ...stream.columns.memo import Memo, factorize
from ...stream.columns.table import Array, Held
from ...stream.model.activity import external_ids
from ...stream.model.kinds import GPU_WORK, POINTS, Kind
from ...stream.model.metadata import encode_metadata
from ...stream.model.rows import Rows

_GENERIC = POINTS | {Kind.OTHER}
_PHASES = {Kind.INSTANT: b',"ph":"i","s":"t"', Kind.COUNTER: b',"ph":"C"'}

_quoted = Encoder(enc_hook=str).encode  # a plug-in's name can be of a subclass, such as NumPy's
_names = Memo[str, bytes](lambda name: b',\n{"name":' + _quoted(name), 1 << 13)
_categories = Memo[str, bytes](lambda category: b',"cat":' + _quoted(category), 256)
_ops = Memo[str, bytes](lambda op: b'"Op name":%b,' % _quoted(op) if op else b"", 1 << 13)
_annotations = Memo[str, bytes](
    lambda name: b'"Annotation":%b,' % _quoted(name) if name else b"", 1 << 13
)
_OPENINGS = [
    (b"" if kind in POINTS else b',"ph":"X"')
    + (b"" if kind in _GENERIC else _categories[kind.label])
    for kind in Kind
]


def lane_piece(pid: int, tid: int) -> bytes:
    return b',"pid":%d,"tid":%d' % (pid, tid)


def one_event(**members: Any) -> bytes:
    return b",\n{%b}" % encode_metadata(members)


def _texts(column: Held, spell: Mapping[str, bytes] | None, at: Array | None = None) -> Texts:
    """With `at`, only those rows have any."""
    choices, index = factorize(column if at is None else column.take(at))
    choices = choices if spell is None else list(map(spell.__getitem__, choices))
    if at is None:
        return Texts(choices, index)
    spread = np.full(len(column), len(choices), np.uint32)
    spread[at] = index
    return Texts([*choices, b""], spread)


def render(rows: Rows, lanes: Texts, base_ns: int) -> Iterator[memoryview]:
    """`lanes` has each row's `lane_piece`."""
    kinds, starts, is_point = rows["kind"], rows["start_ns"], rows.is_kind(POINTS)
    pieces: list[Piece] = [_texts(rows.held("name"), _names), lanes, Texts(_OPENINGS, kinds)]
    if len(generic := rows.is_kind(_GENERIC).nonzero()[0]):
        pieces.append(_texts(rows.held("category"), _categories, generic))
    if "event_fields" in rows.columns or is_point.any():
        fields = rows["event_fields"].copy()
        for kind, phase in _PHASES.items():
            at = (kinds == kind).nonzero()[0]
            fields[at[fields.take(at) == b""]] = phase
        pieces.append(_texts(fields, None))
    ids = external_ids(rows)
    numbers = [Numbers(b'"External id":', np.where(ids > 0, ids, -1), b",")]
    for name, key in (("correlation", b'"correlation":'), ("sequence", b'"Sequence number":')):
        if name in rows.columns:
            numbers.append(Numbers(key, rows[name], b","))
    if "graph_node" in rows.columns:
        nodes = np.where(rows["graph_node"] > 0, rows["graph_node"], -1)
        numbers += [
            Numbers(b'"graph id":', nodes >> 32, b","),
            Numbers(b'"graph node id":', nodes, b","),
        ]
    if "gb_per_s" in rows.columns:
        bandwidth = (np.nan_to_num(rows["gb_per_s"], nan=-1.0).clip(-1, 1e12) * 1000).round()
        numbers.append(Numbers(b'"memory bandwidth (GB/s)":', bandwidth, b",", True))
    pieces += [
        Numbers(b',"ts":', starts - base_ns, in_thousandths=True),
        Numbers(b',"dur":', np.where(is_point, -1, rows["end_ns"] - starts), in_thousandths=True),
        b',"args":{',
        *numbers,
    ]
    if len(work := rows.is_kind(GPU_WORK).nonzero()[0]):
        # By name too, since the op itself may be in the previous file.
        work = work[np.any([piece.values.take(work) >= 0 for piece in numbers], axis=0)]
        pieces += [
            _texts(rows.held("op"), _ops, work),
            _texts(rows.held("annotation"), _annotations, work),
        ]
    return join_pieces(len(rows), [*pieces, _texts(rows.held("metadata"), None), Closing(b"}}")])


def render_flows(
    category: bytes, first_id: int, starts: tuple[Texts, Array], ends: tuple[Texts, Array]
) -> Iterator[memoryview]:
    """Arrows between (lanes, times from the base)."""
    ids, pieces = np.arange(first_id, first_id + len(starts[1])), list[Piece]()
    for phase, (lanes, times) in ((b'"s"', starts), (b'"f","bp":"e"', ends)):
        opening = b',\n{"name":"%b","cat":"%b","ph":%b,"id":' % (category, category, phase)
        pieces += [
            Numbers(opening, ids),
            Numbers(b',"ts":', times, in_thousandths=True),
            lanes,
            b"}",
        ]
    return join_pieces(len(ids), pieces)
