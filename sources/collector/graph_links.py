"""Gives the work of a CUDA graph the op and the annotation that were open at its capture."""

import numpy as np

from ...stream.columns.memo import Memo, factorize
from ...stream.columns.table import Array
from ...stream.model.catalog import CAPTURE_FIELD
from ...stream.model.metadata import encode_metadata, join_metadata
from ...stream.model.rows import CAPTURED

_MARK = encode_metadata({CAPTURE_FIELD: True})


class GraphLinks:
    def __init__(self) -> None:
        self._shared = Memo[str, str](str, limit=1 << 14)
        self._names = Memo(self._split, limit=1 << 15)
        self._marked = Memo[bytes, bytes](lambda own: join_metadata(own, _MARK), limit=1 << 15)

    def _split(self, link: str) -> tuple[str, str]:
        op, _, annotation = link.partition("\x1f")
        return self._shared[op], self._shared[annotation]

    def columns(self, links: Array, texts: Array, metadata: Array) -> dict[str, Array]:
        """`links` are ids of `texts`, and 0 for a row that was not captured."""
        distinct, index = factorize(texts.take(links))
        ops, annotations = np.array([self._names[one] for one in distinct], object).T
        distinct, own = factorize(metadata)
        both = np.array([*distinct, *map(self._marked.__getitem__, distinct)], object)
        return {
            "op": ops.take(index),
            "op_id": np.where(ops == "", 0, CAPTURED).take(index),
            "annotation": annotations.take(index),
            "metadata": both.take(own + len(distinct) * (links != 0)),
        }
