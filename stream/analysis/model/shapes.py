"""Time by op and shape, where the ops' shapes were recorded."""

import math
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ...columns.intervals import groups
from ...columns.memo import Memo, factorize
from ...columns.rings import IdTable
from ...model.digest import Tables
from ...model.extent import CPU
from ...model.kinds import GPU_WORK, SPANS, Kind
from ...model.metadata import decode_metadata
from ...model.rows import NO_ROWS, Rows
from ...model.tally import COUNT, tally
from ..ranks.collective_names import transferred
from ..tables.sums import Sums, gather
from .flops import causal_in, tensors

_DIMS = b'"Input Dims"'
_LONGEST_KEY = 400
_SPANS_KEPT = 1 << 16  # until their kernels have come
_NO_TYPES = ("", "Scalar", "ScalarList", "TensorList", "GenericList")
_MOVE_THEIR_INPUT = ["allreduce", "reducescatter", "alltoall", "broadcast"]
_ELEMENT_BYTES = {
    **dict.fromkeys(("Float8_e4m3fn", "Float8_e5m2", "unsigned char", "signed char"), 1),
    **dict.fromkeys(("Half", "BFloat16"), 2),
    **dict.fromkeys(("float", "int"), 4),
    **dict.fromkeys(("double", "long", "long int"), 8),
}


class Shape(NamedTuple):
    """As JSON, it is a name in the table."""

    op: str
    dims: list[Any] | None = None  # None if they are too many to show
    dtype: str = ""  # of the first tensor
    causal: bool | None = None  # of attention, if that is known

    @staticmethod
    def of(name: str) -> "Shape":
        try:
            return msgspec.json.decode(name, type=Shape)
        except (msgspec.DecodeError, RecursionError):
            return Shape(name)


def _key(op: tuple[str, bytes]) -> str:
    name, values = op[0], decode_metadata(op[1])
    dims, types = values.get("Input Dims"), values.get("Input type")
    if not isinstance(dims, list) or not any(dims):
        return ""
    while not dims[-1]:
        dims.pop()
    types = types if isinstance(types, list) else []
    dtype = next((str(sort).removeprefix("c10::") for sort in types if sort not in _NO_TYPES), "")
    shape = Shape(name[:200], dims, dtype[:40], causal_in(name, values.get("Concrete Inputs")))
    if len(msgspec.json.encode(shape)) >= _LONGEST_KEY:
        shape = shape._replace(dims=None)
    return msgspec.json.encode(shape).decode()


_shared = Memo[str, str](lambda key: key, limit=1 << 12)
_keys = Memo[tuple[str, bytes], str](lambda op: _shared[_key(op)], limit=1 << 12)


def _has_shapes(rows: Rows) -> bool:
    distinct = factorize(rows.held("metadata"))[0] if "metadata" in rows.columns else []
    return _DIMS in b"".join(distinct)


def _shaped(parts: list[Rows]) -> Rows:
    """The ops, and NCCL's annotations, that have shapes. Each is named for its shape."""
    columns = "id", "name", "metadata", "start_ns", "end_ns"
    spans = gather([*filter(_has_shapes, parts)], SPANS, *columns)
    keys = np.array([_keys[op] for op in spans.tuples("name", "metadata")], object)
    return spans.replace(name=keys).where(keys != "")


def _input_bytes(key: str) -> int:
    _, dims, dtype, _ = Shape.of(key)
    first = tensors(dims or [], 0, 1, range(1, 9))
    return min(math.prod(first[0]) * _ELEMENT_BYTES.get(dtype, 0), 1 << 44) if first else 0


_sizes = Memo(_input_bytes, limit=1024)


class Shapes:
    """Of one process. An op's time is that of its own GPU work, or with no GPU, that on the CPU."""

    def __init__(self) -> None:
        # A span is an `orphan` until work of its own has come.
        self._spans = IdTable(_SPANS_KEPT, "id", "name", "orphan", spread=2)
        self._has_gpu = False

    def add(self, parts: list[Rows], found: Sums, open_spans: Rows = NO_ROWS) -> Tables:
        """What is returned adds to `found.tables`."""
        self._has_gpu |= bool(len(found.work))
        ended, tables = _shaped(parts), {}
        if not self._has_gpu and len(ops := ended.where(ended["kind"] == Kind.CPU_OP.value)):
            tables["shapes", CPU] = tally(ops.held("name"), ops["end_ns"] - ops["start_ns"])
        new = Rows.concat([ended, _shaped([open_spans])])
        if not len(new) and not self._spans.added:
            return tables
        work = gather(parts, GPU_WORK, "op_id", "device", "start_ns", "end_ns")
        if len(new) > _SPANS_KEPT // 2:  # then those whose work is here must not be pushed out
            new = new.take(np.isin(new["id"], work["op_id"]).argsort(kind="stable"))
        new = new.where((new["id"] > 0) & (self._spans.find(new["id"]) < 0))
        self._spans.add(new.replace(orphan=np.ones(len(new), np.bool_)))
        return tables | self._gpu_times(work) | self._collective_sizes(found.communication)

    def _gpu_times(self, work: Rows) -> Tables:
        slots, tables = self._spans.find(work["op_id"]), {}
        work, slots = work.where(slots >= 0), slots[slots >= 0]
        for device, at in groups(np.maximum(work["device"], 0)):
            own, is_first = slots.take(at), np.zeros(len(at), np.int64)
            distinct, firsts = np.unique(own, return_index=True)
            is_first[firsts] = self._spans["orphan"][distinct]
            self._spans["orphan"][distinct] = False
            times = (work["end_ns"] - work["start_ns"]).take(at)
            found = tally(self._spans["name"].take(own), times, is_first)
            found.values[:, COUNT] = found.values[:, -1]  # calls of the op, and not its kernels
            tables["shapes", device] = found.narrowed()
        return tables

    def _collective_sizes(self, kernels: Rows) -> Tables:
        """For those that do not say their size, and whose input is all that they move."""
        is_open = transferred(kernels.held("metadata"), "size") == 0
        kernels = kernels.where(is_open & np.isin(kernels["name"], _MOVE_THEIR_INPUT))
        slots = self._spans.find(kernels["annotation_id"])
        is_nccl = np.array([name.startswith("nccl:") for name in kernels["annotation"]], np.bool_)
        slots = np.where(is_nccl, slots, self._spans.find(kernels["op_id"]))
        distinct, at = np.unique(slots, return_index=True)  # one call can have several kernels
        if not len(kernels := kernels.take(at[distinct >= 0])):
            return {}
        sizes = _sizes.column(self._spans["name"].take(distinct[distinct >= 0]), np.int64)
        tables = {}
        for device, at in groups(kernels["device"]):
            found = tally(
                kernels.held("name").take(at), np.zeros(len(at), np.int64), sizes.take(at)
            )
            found.values[:, COUNT] = 0
            tables["collectives", device] = found
        return tables
