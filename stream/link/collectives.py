"""Carries a collective's metadata from its `record_param_comms` op to its kernels."""

from ..columns.memo import Memo
from ..columns.rings import IdTable
from ..model.catalog import COLLECTIVE_FIELDS
from ..model.kinds import Kind
from ..model.metadata import decode_metadata, encode_metadata, join_metadata
from ..model.rows import Rows


def collective_fields(members: bytes) -> bytes:
    """The part of an op's metadata that its kernels get too."""
    values = decode_metadata(members)
    return encode_metadata({key: values[key] for key in COLLECTIVE_FIELDS if key in values})


def _merge(pair: tuple[bytes, bytes]) -> bytes:
    own, op = pair
    return join_metadata(own, collective_fields(op))


class Collectives:
    def __init__(self, capacity: int = 1 << 13) -> None:
        self._ops = IdTable(capacity, "id", "metadata")
        self._merged = Memo(_merge, limit=1024)

    def remember(self, spans: Rows) -> None:
        if "collective" in spans.columns:
            self._ops.add(spans.only("id", "metadata").where(spans["collective"]))

    def carry(self, work: Rows) -> Rows:
        if not self._ops.added or not len(work):
            return work
        slots = self._ops.find(work["op_id"])
        at = ((slots >= 0) & (work["kind"] == Kind.KERNEL.value)).nonzero()[0]
        metadata = work["metadata"].copy()
        for row, op in zip(at.tolist(), self._ops["metadata"].take(slots.take(at)), strict=True):
            metadata[row] = self._merged[metadata[row], op]
        return work.replace(metadata=metadata)
