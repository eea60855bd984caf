"""Turns an event into its row of the index, but for its times, and its record in the spool.

A trace says the same few thousand things over and over, with other ids. Each is worked out once.
"""

import struct
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from ...stream.columns.loops import mask_numbers
from ...stream.link.steps import STEP_TID
from ...stream.model.catalog import CAPTURE_FIELD
from ...stream.model.kinds import CALLS, GPU_WORK, KIND_BY_LABEL, LINKED, POINTS, SPANS, Kind
from ...stream.model.rows import CAPTURED
from ...stream.model.stacks import TRACED_CATEGORY
from .decoding import Event
from .index import Flag, Index, Record
from .lanes import Lanes
from .spool import Spool
from .values import checked_metadata, take_id, take_text, text
from .vendors import seems_on_device, vendor_kind
from .whole_numbers import mend_arguments

_KINDS = {label: kind for label, kind in KIND_BY_LABEL.items() if kind not in POINTS} | {
    # Kineto before 2022
    "Operator": Kind.CPU_OP,
    "Runtime": Kind.CUDA_RUNTIME,
    "Kernel": Kind.KERNEL,
    "Memcpy": Kind.GPU_MEMCPY,
    "Memset": Kind.GPU_MEMSET,
}
ON_DEVICE = GPU_WORK | {Kind.CUDA_SYNC, Kind.GPU_USER_ANNOTATION}
_USUAL_KEYS = frozenset({"ph", "cat", "name", "pid", "tid", "ts", "dur", "args"})
_BACKWARD_WRAPPER = "autograd::engine::evaluate_function"
_IDS = "External id", "external id", "correlation", "Sequence number", "external ts"
# They differ in every event, and no answer rests on them.
_SERIALS = "Ev Idx", "Record function id", "Python id", "Python parent id"
_MOST_KNOWN, _MOST_KNOWN_BYTES = 1 << 15, 16 << 20
_COLUMNS = "kind", "flags", "tid", "offset", "size", "id", "number"
_pack = struct.Struct(f"{len(_COLUMNS)}q").pack
_head_of = attrgetter("cat", "name", "pid", "tid")


def as_columns(packed_rows: Sequence[bytes]) -> Index:
    table = np.frombuffer(b"".join(packed_rows), np.int64).reshape(-1, len(_COLUMNS))
    return dict(zip(_COLUMNS, table.T, strict=True))


class EventInterpreter:
    def __init__(self, lanes: Lanes, spool: Spool, for_answers: bool) -> None:
        self.has_steps = self.has_optimizer = False
        self._lanes, self._spool = lanes, spool
        self._unused = _SERIALS if for_answers else ()
        self._masked = _IDS + self._unused
        # Empty for an event that keeps one of those numbers among its arguments.
        self._known: dict[object, bytes] = {}
        self._known_bytes = 0

    def columns_of(self, spans: list[Event]) -> Index:
        if len(self._known) > _MOST_KNOWN or self._known_bytes > _MOST_KNOWN_BYTES:
            self._known, self._known_bytes = {}, 0
        masked, numbers = mask_numbers([*map(attrgetter("args"), spans)], self._masked)
        keys = [*zip(map(_head_of, spans), masked, strict=True)]
        packed: list[Any] = [*map(self._known.get, keys)]
        is_masked = np.ones(len(spans), np.bool_)
        for at in [at for at, row in enumerate(packed) if not row]:
            if keys[at] not in self._known:
                self._known[keys[at]] = self.packed_row_of(spans[at].as_dict(masked[at]), True)
            is_masked[at] = bool(known := self._known[keys[at]])
            packed[at] = known or self.packed_row_of(spans[at].as_dict())
        rows, (span_id, old_id, correlation, sequence) = as_columns(packed), numbers[:4]
        span_id = np.where(span_id > 0, span_id, old_id)
        number = np.where(rows["kind"] == Kind.CPU_OP.value, sequence, correlation)
        for name, values in (("id", span_id), ("number", number)):
            rows[name] = np.where(is_masked & (rows[name] == 1) & (values > 0), values, rows[name])
        return rows

    def packed_row_of(self, event: dict[str, Any], is_masked: bool = False) -> bytes:
        """Its values for the index. It takes the event's arguments apart."""
        pid, tid = self._lanes.of(event)
        name, category, args = text(event.get("name")), text(event.get("cat")), event.get("args")
        if not isinstance(args, dict):
            args = {} if args is None else {"value": args}
        fields = {key: event[key] for key in event if key not in _USUAL_KEYS}
        if not (is_span := event["ph"] in ("X", "B")):
            kind = Kind.COUNTER if event["ph"] == "C" else Kind.INSTANT
            fields = {"ph": event["ph"]} | fields
        elif kind := _KINDS.get(category) or vendor_kind(
            self._lanes, (pid, tid), category, name, args
        ):
            category = kind.label
        else:
            self._lanes.note_other(pid, category, seems_on_device(category, args))
        if kind not in CALLS:  # of which only the ids are read, and ROCm writes the rest as text
            mend_arguments(args, kind == Kind.COUNTER)
        self.has_steps = self.has_steps or name.startswith("ProfilerStep#")
        self.has_optimizer = self.has_optimizer or name.startswith("Optimizer.step#")
        for key in self._unused:
            args.pop(key, None)

        flags, span_id, number, device, op, annotation = 0, 0, -1, -1, "", ""
        if is_span:
            span_id = take_id(args, "External id", 1) or take_id(args, "external id", 1)
        if kind in LINKED:
            number = take_id(args, "correlation", 0)
            for key in ("External id", "external id", "external ts"):
                args.pop(key, None)
            if kind in GPU_WORK and number >= 0:
                op, annotation = take_text(args, "Op name"), take_text(args, "Annotation")
                span_id = CAPTURED if op and args.get(CAPTURE_FIELD) is True else span_id
        elif kind == Kind.CPU_OP:
            flags, number = self._autograd(name, args)
        elif kind == Kind.OTHER and category == TRACED_CATEGORY:
            flags = Flag.TRACED
        if kind in SPANS and name.startswith("ProfilerStep#") and tid != STEP_TID:
            flags = Flag.STEP
        if is_masked and any(args.get(key) == 1 for key in _IDS):
            return b""
        if kind in ON_DEVICE:
            device, tid = self._lanes.device_and_stream(pid, tid, args)
            if kind in GPU_WORK:
                self._lanes.working_pids.add(pid)
        elif is_span or not self._lanes.cpu_pids:
            self._lanes.note_cpu(pid, kind == Kind.CPU_OP, kind in CALLS)

        extra = b"," + checked_metadata(fields) if fields else b""
        record = Record(category, name, checked_metadata(args), extra, pid, device, op, annotation)
        offset, size = self._spool.put(record)
        self._known_bytes += size * is_masked
        return _pack(kind, flags, tid, offset, size, span_id, number)

    def _autograd(self, name: str, args: dict[str, Any]) -> tuple[int, int]:
        """An op's flags and its sequence number."""
        if not name.startswith(_BACKWARD_WRAPPER):
            flags = Flag.BACKWARD if args.get("Fwd thread id") else 0
            return flags, take_id(args, "Sequence number", 0)
        # It repeats the number of the node inside it, which gets the arrow.
        if self._unused:
            args.pop("Sequence number", None)
        return Flag.BACKWARD, -1
