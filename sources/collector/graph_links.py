"""Gives the work of a CUDA graph the op and the annotation that were open at its capture."""

import re
from collections.abc import Callable

import numpy as np

from ...stream.columns.coded import Coded
from ...stream.columns.memo import Memo
from ...stream.columns.table import Array, Held
from ...stream.link.collectives import collective_fields
from ...stream.model.catalog import CAPTURE_FIELD
from ...stream.model.kinds import Kind
from ...stream.model.metadata import encode_metadata, join_metadata
from ...stream.model.rows import CAPTURED, Rows
from .texts import TextType, describe_text

_MARK = encode_metadata({CAPTURE_FIELD: True})
_LINK = re.compile("(?:\x1e([^\x1e]*)\x1e)?([^\x1f]*)\x1f?(.*)", re.DOTALL)


class GraphLinks:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._shared = Memo[str, str](str, limit=1 << 14)
        self._parts = Memo(self._split, limit=1 << 15)
        self._marked = Memo[bytes, bytes](lambda own: join_metadata(own, _MARK), limit=1 << 15)
        self._joined = Memo[tuple[bytes, bytes], bytes](lambda two: join_metadata(*two), 1 << 13)

    def _split(self, link: str) -> tuple[str, str, bytes]:
        """Its op, its annotation, and the fields of a collective."""
        json, op, annotation = _LINK.findall(link)[0]
        members = describe_text(TextType.JSON, json.encode(), self._warn)[1] if json else b""
        return self._shared[op], self._shared[annotation], members and collective_fields(members)

    def columns(self, links: Array, texts: Array, rows: Rows) -> dict[str, Held]:
        """`links` are ids of `texts`, and 0 for a row that was not captured."""
        distinct, own = Coded.of_ids(links, texts), Coded.of(rows.held("metadata"))
        parts, index = (
            np.array([self._parts[link] for link in distinct.texts], object),
            distinct.codes,
        )
        ops, annotations, fields = parts.T
        both = np.array([*own.texts, *map(self._marked.__getitem__, own.texts)], object)
        metadata: Held = Coded(own.codes + len(own.texts) * (links != 0), both)
        is_collective = (fields != b"").take(index) & (rows["kind"] == Kind.KERNEL.value)
        if is_collective.any():
            metadata = rows.replace(metadata=metadata)["metadata"].copy()
            for at in is_collective.nonzero()[0].tolist():
                metadata[at] = self._joined[metadata[at], fields[index[at]]]
        return {
            "op": Coded.of(ops).take(index),
            "op_id": np.where(ops == "", 0, CAPTURED).take(index),
            "annotation": Coded.of(annotations).take(index),
            "metadata": metadata,
        }
