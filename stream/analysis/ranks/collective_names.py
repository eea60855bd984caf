"""Which collective a communication kernel serves, and how much it moves."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...columns.memo import Memo, factorize, of_distinct
from ...columns.table import Array, Held
from ...model.kinds import SPANS
from ...model.metadata import decode_metadata, whole
from ...model.rows import Rows
from ...model.tally import OTHER
from ..tables.classify import GLOO_WAIT, Role, collective_name, span_role

ELEMENT_BYTES = {
    **dict.fromkeys(("Half", "BFloat16", "Short", "UInt16"), 2),
    **dict.fromkeys(("Float", "Int", "UInt32", "ComplexHalf"), 4),
    **dict.fromkeys(("Double", "Long", "UInt64", "ComplexFloat"), 8),
    "ComplexDouble": 16,
}
# How often the data crosses a link, times (ranks - 1) / ranks, as NCCL's own tests count it.
_CROSSINGS = {
    "allreduce": 2,
    **dict.fromkeys(("allgather", "reducescatter", "alltoall", "gather", "scatter"), 1),
}


class Transfer(NamedTuple):
    collective: str
    size: int  # in bytes; 0 if it is not known
    bus_size: int


def transfer_of(values: Mapping[str, Any]) -> Transfer:
    name, ranks = collective_name[str(values.get("Collective name"))], whole(values, "Group size")
    elements = max(whole(values, "In msg nelems"), whole(values, "Out msg nelems"))
    size = whole(values, "bytes") or elements * ELEMENT_BYTES.get(str(values.get("dtype")), 1)
    on_bus = size * _CROSSINGS[name] * (ranks - 1) // max(ranks, 1) if name in _CROSSINGS else size
    return Transfer(name, size, on_bus if ranks > 1 else 0)


def _transfer(members: bytes) -> Transfer:
    return transfer_of(decode_metadata(members))


_transfers = Memo(_transfer, limit=4096)


def transferred(metadata: Held, field: str) -> Array:
    distinct, index = factorize(metadata)
    values = [getattr(_transfers[one], field) for one in distinct]
    return np.array(values, object if field == "collective" else np.int64).take(index)


def gloo_calls(parts: list[Rows]) -> Rows:
    """Gloo's ranges, each named for its collective."""

    def is_call(name: str) -> bool:
        return span_role[name] in (Role.GLOO, Role.SEND) and name != GLOO_WAIT

    columns = "kind", "name", "start_ns", "end_ns", "tid", "metadata"
    masks = (
        of_distinct(part.held("name"), is_call, np.bool_) & part.is_kind(SPANS) for part in parts
    )
    calls = Rows.concat(part.pick(mask, *columns) for part, mask in zip(parts, masks, strict=True))
    return calls.replace(name=collective_name.column(calls["name"]), launch_ns=calls["start_ns"])


def _in_annotation(name: str) -> str:
    return collective_name[name] if name.startswith("nccl:") else OTHER


_annotated = Memo(_in_annotation, limit=1024)


def collectives_of(work: Rows) -> Array:
    """One NCCL kernel serves several collectives, so PyTorch's word comes before its name."""
    names = transferred(work.held("metadata"), "collective")
    for column, memo in (("annotation", _annotated), ("name", collective_name)):
        at = (names == OTHER).nonzero()[0]
        names[at] = memo.column(work[column].take(at))
    return names


def with_collectives_as_ops(work: Rows) -> Rows:
    """PyTorch launches every NCCL kernel in one op, whose name says nothing."""
    distinct, index = factorize(work.held("op"))
    is_record = [span_role[op] == Role.RECORD.value for op in distinct]
    if not any(is_record):
        return work
    ops, at = work["op"].copy(), np.array(is_record).take(index).nonzero()[0]
    names = collectives_of(work.take(at))
    ops[at] = np.where(names == OTHER, ops.take(at), names)
    return work.replace(op=ops)
