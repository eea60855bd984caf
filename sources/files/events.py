"""Understands the events of one Chrome trace, from any producer."""

import contextlib
import re
from array import array
from collections import Counter, defaultdict
from decimal import Decimal
from typing import Annotated, Any

import msgspec
import numpy as np

from ...stream.columns.table import Array
from ...stream.model.catalog import CAPTURE_FIELD
from ...stream.model.digest import INCIDENT_EVENT, Incident
from ...stream.model.kinds import CALLS, GPU_WORK, KIND_BY_LABEL, LINKED, POINTS, Kind
from ...stream.model.metadata import encode_metadata
from ...stream.model.rows import CAPTURED, LATEST_NS
from ...stream.model.stacks import TRACED_CATEGORY
from ...stream.model.text import valid_unicode
from ...stream.wire.nats.schema import Time
from .scanner import MAX_NESTING, TooDeepError
from .spool import Spool

# What each event keeps in memory, and what in the spool.
INDEXED = ("kind", "start_ns", "end_ns", "tid", "id", "correlation", "offset", "size")
SPOOLED = (
    *("category", "name", "metadata", "event_fields", "pid", "device", "sequence"),
    *("op", "annotation", "is_backward"),
)

_KINDS = {label: kind for label, kind in KIND_BY_LABEL.items() if kind not in POINTS} | {
    # Kineto before 2022
    "Operator": Kind.CPU_OP,
    "Runtime": Kind.CUDA_RUNTIME,
    "Kernel": Kind.KERNEL,
    "Memcpy": Kind.GPU_MEMCPY,
    "Memset": Kind.GPU_MEMSET,
}
_ON_DEVICE = GPU_WORK | {Kind.CUDA_SYNC, Kind.GPU_USER_ANNOTATION}
# The trace writer draws these again, from the links.
_REDRAWN_FLOWS = ("ac2g", "async", "async_gpu", "async_cpu_to_gpu", "fwdbwd", "forward_backward")
_USUAL_KEYS = frozenset({"ph", "cat", "name", "pid", "tid", "ts", "dur", "args"})
_BACKWARD_WRAPPER = "autograd::engine::evaluate_function"
_FIRST_NAMED_ID = 900_000_000
_LATEST_US = LATEST_NS // 1000
_MAX_OPEN, _MAX_INCIDENTS = 1 << 16, 1 << 12
_LANE_NAME_CHARS = 4096


class _MalformedError(Exception):
    pass


class _RecordedIncident(msgspec.Struct):
    type: Annotated[str, msgspec.Meta(max_length=64)]
    start_ns: Time
    end_ns: Time
    text: str
    details: dict[str, Any]


def _nanoseconds(microseconds: Any) -> int:
    if isinstance(microseconds, str):
        with contextlib.suppress(ArithmeticError):
            microseconds = Decimal(microseconds) + 0  # adding raises on a signalling NaN
    if type(microseconds) is int or (type(microseconds) is Decimal and microseconds.is_finite()):
        if -_LATEST_US < microseconds < _LATEST_US:
            return round(microseconds * 1000)
    raise _MalformedError


def _whole(value: Any) -> Any:
    """An id that has been through a spreadsheet or pandas comes back as 7.0."""
    is_whole = type(value) is Decimal and -LATEST_NS < value < LATEST_NS and value == int(value)
    return int(value) if is_whole else value


def _take_id(args: dict[str, Any], key: str, least: int) -> int | None:
    """Move an argument to its column, if it is a number that fits there."""
    value = _whole(args.get(key))
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 19:
        value = int(value)
    if type(value) is not int or not least <= value < 1 << 62:
        return None
    del args[key]
    return value


def _take_text(args: dict[str, Any], key: str) -> str:
    return valid_unicode(args.pop(key)) if isinstance(args.get(key), str) and args[key] else ""


def _text(value: Any) -> str:
    return "" if value is None else valid_unicode(value if isinstance(value, str) else str(value))


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while level := [one for one in level if isinstance(one, list | dict)]:
        level = [item for one in level for item in (one.values() if isinstance(one, dict) else one)]
        depth += 1
    return depth


def checked_metadata(values: dict[str, Any]) -> bytes:
    if not values:
        return b""
    try:
        members = encode_metadata(values)
    except (TypeError, RecursionError):
        raise TooDeepError from None
    if len(members) > 2 * MAX_NESTING and members.count(b"[") + members.count(b"{") >= MAX_NESTING:
        if _depth(values) > MAX_NESTING:
            raise TooDeepError
    return members


class EventReader:
    """Collects one file's events. Times are as the file has them, without its base."""

    def __init__(self, spool: Spool) -> None:
        self.seen = 0
        self.has_steps = False
        self.incidents: list[Incident] = []
        self.skipped: Counter[str] = Counter()
        self.pid_names: dict[int, str] = {}
        self.thread_names: dict[tuple[int, int], str] = {}
        self.device_of_pid: dict[int, int] = {}
        self.cpu_pids: dict[int, bool] = {}  # whether it ran ops or CUDA calls
        self.forward_ops: Counter[int] = Counter()  # by thread
        self.backward_threads: set[int] = set()
        self.traced_calls = array("q")  # their places in the index
        self._spool = spool
        self._index = array("q")
        self._begun: defaultdict[tuple[int, int], list[dict[str, Any]]] = defaultdict(list)
        self._named_ids: dict[str, int] = {}

    def index(self) -> Array:
        """One row per activity, in the columns of INDEXED."""
        for begun in self._begun.values():
            for event in begun:
                args = event.get("args")
                marked = (args if isinstance(args, dict) else {}) | {"unfinished": True}
                self._add(event | {"ph": "i", "s": "t", "args": marked}, None)
        self._begun.clear()
        return np.frombuffer(self._index, np.int64).reshape(-1, len(INDEXED))

    def read(self, event: Any) -> None:
        self.seen += 1
        try:
            if not isinstance(event, dict) or not isinstance(phase := event.get("ph"), str):
                raise _MalformedError
            if phase == "X":
                self._add(event, max(_nanoseconds(event.get("dur") or 0), 0))
            elif phase in ("s", "t", "f"):
                if event.get("cat") not in _REDRAWN_FLOWS:
                    self.skipped["flow_event"] += 1
            elif phase == "M" and event.get("name") == INCIDENT_EVENT:
                self._incident(event)
            elif phase == "M":
                self._name(event)
            elif phase in ("B", "E"):
                self._pair(event)
            else:
                self._add(event, None)
        except _MalformedError:
            self.skipped["malformed_event"] += 1

    def _incident(self, event: dict[str, Any]) -> None:
        try:
            members = checked_metadata(dict(event["args"]))
            said = msgspec.json.decode(b"{%b}" % members, type=_RecordedIncident)
        except (KeyError, TypeError, ValueError, msgspec.DecodeError):
            raise _MalformedError from None
        # A straggler belongs to a whole job, and is found again from its collectives.
        if said.type != "straggler" and len(self.incidents) < _MAX_INCIDENTS:
            self.incidents.append(Incident(*msgspec.structs.astuple(said)))

    def _pair(self, event: dict[str, Any]) -> None:
        time_ns, begun = _nanoseconds(event.get("ts")), self._begun[self._lane(event)]
        if event["ph"] == "B":
            if len(begun) >= _MAX_OPEN:
                raise _MalformedError
            begun.append(event)
        elif begun:
            begin = begun.pop()
            if isinstance(event.get("args"), dict) and isinstance(
                begin.setdefault("args", {}), dict
            ):
                begin["args"] = event["args"] | begin["args"]
            self._add(begin, max(time_ns - _nanoseconds(begin["ts"]), 0))
        else:
            self.skipped["end_without_begin"] += 1

    def _name(self, event: dict[str, Any]) -> None:
        args, (pid, tid) = event.get("args"), self._lane(event)
        if isinstance(args, dict) and event.get("name") == "process_name":
            self.pid_names[pid] = _text(args.get("name"))[:_LANE_NAME_CHARS]
        elif isinstance(args, dict) and event.get("name") == "thread_name":
            self.thread_names[pid, tid] = _text(args.get("name")).strip()[:_LANE_NAME_CHARS]

    def _number(self, given: Any) -> tuple[int, str | None]:
        """A pid or tid that every viewer can hold, and the name to show if it had to change."""
        text = _text(_whole(given) or 0)[:_LANE_NAME_CHARS]
        if (found := re.fullmatch(r"(?:stream )?(-?[0-9]{1,10})", text)) and abs(
            int(found[1])
        ) < 1 << 32:
            return int(found[1]), None
        return self._named_ids.setdefault(text, _FIRST_NAMED_ID + len(self._named_ids)), text

    def _lane(self, event: dict[str, Any]) -> tuple[int, int]:
        pid, tid = event.get("pid"), event.get("tid")
        if type(pid) is int and type(tid) is int and abs(pid) < 1 << 32 and abs(tid) < 1 << 32:
            return pid, tid
        (pid, pid_name), (tid, tid_name) = self._number(pid), self._number(tid)
        if pid_name:
            self.pid_names.setdefault(pid, pid_name)
        if tid_name:
            self.thread_names.setdefault((pid, tid), tid_name)
        return pid, tid

    def _add(self, event: dict[str, Any], duration_ns: int | None) -> None:
        start_ns, (pid, tid) = _nanoseconds(event.get("ts")), self._lane(event)
        name, category, args = _text(event.get("name")), _text(event.get("cat")), event.get("args")
        if not isinstance(args, dict):
            args = {} if args is None else {"value": args}
        fields = (
            {key: event[key] for key in event if key not in _USUAL_KEYS}
            if not event.keys() <= _USUAL_KEYS
            else {}
        )
        if duration_ns is None:
            kind = Kind.COUNTER if event["ph"] == "C" else Kind.INSTANT
            fields = {"ph": event["ph"]} | fields
        elif kind := _KINDS.get(category, Kind.OTHER):
            category = kind.label

        self.has_steps = self.has_steps or name.startswith("ProfilerStep#")
        span_id = correlation = sequence = None
        device, op, annotation, is_backward = -1, "", "", False
        if kind not in POINTS:
            span_id = _take_id(args, "External id", 1) or _take_id(args, "external id", 1)
        if kind in LINKED:
            correlation = _take_id(args, "correlation", 0)
            for key in ("External id", "external id", "external ts"):
                args.pop(key, None)
            if kind in GPU_WORK and correlation is not None:
                op, annotation = _take_text(args, "Op name"), _take_text(args, "Annotation")
                span_id = CAPTURED if op and args.get(CAPTURE_FIELD) is True else span_id
        elif kind == Kind.CPU_OP:
            sequence, is_backward = self._autograd(name, tid, args)
        if kind in _ON_DEVICE:
            device, tid = self._place(pid, tid, args)
        elif not self.cpu_pids.get(pid) and (duration_ns is not None or not self.cpu_pids):
            self.cpu_pids[pid] = kind in CALLS or kind == Kind.CPU_OP

        if category == TRACED_CATEGORY and kind == Kind.OTHER:
            self.traced_calls.append(len(self._index) // len(INDEXED))
        extra = b"," + checked_metadata(fields) if fields else b""
        sequence = -1 if sequence is None else sequence
        correlation = -1 if correlation is None else correlation
        texts = category, name, checked_metadata(args), extra
        spooled = self._spool.put((*texts, pid, device, sequence, op, annotation, is_backward))
        end_ns = start_ns + (duration_ns or 0)
        self._index.extend((kind, start_ns, end_ns, tid, span_id or 0, correlation, *spooled))

    def _autograd(self, name: str, tid: int, args: dict[str, Any]) -> tuple[int | None, bool]:
        if name.startswith(_BACKWARD_WRAPPER):
            self.backward_threads.add(tid)
            return None, True  # it repeats the number of the node inside it, which gets the arrow
        sequence = _take_id(args, "Sequence number", 0)
        is_backward = bool(args.get("Fwd thread id"))
        if sequence is not None and not is_backward:
            self.forward_ops[tid] += 1
        return sequence, is_backward

    def _place(self, pid: int, tid: int, args: dict[str, Any]) -> tuple[int, int]:
        device, stream = _whole(args.get("device")), _whole(args.get("stream"))
        if type(device) is not int or not 0 <= device < 1 << 15:
            device = self.device_of_pid.get(pid, pid & 0x7FFF if pid >= 0 else 0)
        self.device_of_pid[pid] = device
        # Back from an extra lane, or from a name, to its stream.
        if tid >= _FIRST_NAMED_ID and type(stream) is int and abs(stream) < _FIRST_NAMED_ID:
            tid = stream
        return device, tid
