"""Batches as msgpack messages, each of which decodes on its own. See docs/protocol.md."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any

import msgpack
import msgspec
import numpy as np
from msgspec import Meta, Struct

from ..columns.memo import Memo, factorize
from ..model.activity import graph_fields
from ..model.batch import Batch
from ..model.incident import Incident
from ..model.losses import Dropped, Loss
from ..model.metadata import decode_metadata, encode_metadata
from ..model.process import Process
from ..model.rows import COLUMNS, FOREVER, NO_ROWS, Rows
from ..model.snapshot import lanes_in

VERSION = 1
# Under 1 MiB, which is the default limit of common clients.
MESSAGE_ROWS = 6000
MESSAGE_BYTES = 1_000_000

NUMBERS = (
    *("kind", "start_ns", "end_ns", "pid", "device", "tid", "id", "correlation", "op_id"),
    *("annotation_id", "launch_ns", "launch_tid", "sequence", "gb_per_s", "origin_tid"),
)
TABLES = ("category", "name", "op", "annotation", "metadata", "event_fields")

_Id = Annotated[str, Meta(min_length=1, max_length=256)]

_decoded = Memo(decode_metadata, limit=4096)


class Hello(Struct, tag="hello"):
    version: int
    trace_id: str
    group_trace_id: str
    live: bool
    paused: bool
    sampled: bool
    time_ns: int
    control_socket: str | None
    kinds: list[str]


class Counts(Struct):
    type: str  # "status", or "end" for the last message
    activities: int
    gpu_work: int
    linked: int
    unobserved: int
    simulated: bool
    paused: bool
    dropped: list[Dropped]


class _Process(Struct):
    """Its fields are those of a Process."""

    key: int
    pid: int
    host: str
    name: str
    rank: int
    world_size: int | None
    started_ns: int
    helper: bool
    simulated: bool
    gpu_status: str
    gpu_lag_ns: int
    stack_lag_ns: int = 0


class _Rows(Struct):
    count: int
    columns: dict[str, bytes]
    tables: dict[str, list[Any]]


class _Activities(_Rows, tag="activities", omit_defaults=True):
    process: _Process
    threads: list[tuple[int, int, str]]
    clock_ns: int
    final: bool
    open: _Rows | None = None
    incidents: list[dict[str, Any]] = []


class Command(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """To /control. The fields from `kinds` on are those of a Collection."""

    type: str
    trace_id: _Id | None = None
    group_trace_id: _Id | None = None
    kinds: str | None = None
    external_correlation: bool | None = None
    shapes: bool | None = None
    backlog_mb: Annotated[int, Meta(ge=1, le=65536)] | None = None


class Applied(Struct, tag="applied"):
    at_ns: int
    unanswered: int
    trace_id: str
    group_trace_id: str


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else str(value)


def pack(message: Struct | dict[str, Any]) -> bytes:
    """Not by msgspec, which refuses the integers beyond 64 bits that metadata can hold."""
    plain = msgspec.to_builtins(message, builtin_types=[bytes], enc_hook=_plain)
    packed: bytes = msgpack.packb(plain, default=str)
    return packed


def gap_message(loss: Loss) -> bytes:
    return pack({"type": "gap", **asdict(loss)})


def activity_messages(batch: Batch) -> Iterator[bytes]:
    """The batch in as many messages as keep each small. The last has its open spans."""
    for first in range(0, len(batch) or 1, MESSAGE_ROWS):
        last = min(first + MESSAGE_ROWS, len(batch))
        yield from _messages(batch, first, last)


def _messages(batch: Batch, first: int, last: int) -> Iterator[bytes]:
    rows = batch.rows.between(first, last)
    process, is_last = batch.process, last == len(batch)
    lanes, names = lanes_in(process.pid, rows, batch.open_spans), process.thread_names
    described = _Process(*(getattr(process, name) for name in _Process.__struct_fields__))
    described.stack_lag_ns = batch.stack_lag_ns
    message = _Activities(
        **msgspec.structs.asdict(_pack_rows(rows)),
        process=described,
        threads=[(*lane, names[lane]) for lane in lanes if lane in names],
        clock_ns=batch.clock_ns,
        final=batch.final and is_last,
    )
    if is_last:
        message.open = _pack_rows(batch.open_spans)
        message.incidents = [incident._asdict() for incident in batch.incidents]
    packed = pack(message)
    if len(packed) <= MESSAGE_BYTES or last - first < 2:
        yield packed
    else:
        yield from _messages(batch, first, (first + last) // 2)
        yield from _messages(batch, (first + last) // 2, last)


def _pack_rows(rows: Rows) -> _Rows:
    columns, tables = {name: rows[name].tobytes() for name in NUMBERS}, {}
    for name in TABLES:
        if name in rows.columns or name == "category":
            tables[name], index = factorize(rows.held(name))
        else:
            tables[name], index = [COLUMNS[name].default], np.zeros(len(rows), np.uint32)
        columns[name] = index.tobytes()
    tables["metadata"] = [_decoded[members] for members in tables["metadata"]]
    if "graph_node" in rows.columns and len(at := rows["graph_node"].nonzero()[0]):
        listed, index = tables["metadata"], np.frombuffer(columns["metadata"], np.uint32).copy()
        nodes = zip(index[at].tolist(), rows["graph_node"][at].tolist(), strict=True)
        index[at] = len(listed) + np.arange(len(at))
        listed += [listed[own] | graph_fields(node) for own, node in nodes]
        columns["metadata"] = index.tobytes()
    return _Rows(len(rows), columns, tables)


def _unpack_rows(packed: _Rows) -> Rows:
    columns, tables = packed.columns, dict(packed.tables)
    tables["metadata"] = [encode_metadata(values) for values in tables["metadata"]]
    return Rows(
        {name: np.frombuffer(columns[name], COLUMNS[name].dtype) for name in NUMBERS}
        | {
            name: np.array(tables[name], object).take(np.frombuffer(columns[name], np.uint32))
            for name in TABLES
        }
    )


def unpack_batch(unpacked: dict[str, Any], processes: dict[int, Process]) -> Batch:
    """Read an "activities" message, keeping `processes` up to date."""
    message = msgspec.convert(unpacked, _Activities, strict=False)
    described = msgspec.structs.asdict(message.process)
    process = processes.setdefault(key := described.pop("key"), Process(0, ""))
    for name, value in described.items():
        setattr(process, name, value)
    process.pid_names[process.pid] = process.name
    for pid, tid, name in message.threads:
        process.name_thread(pid, tid, name)
    if message.final:
        del processes[key]
    incidents = (
        Incident._make(told[name] for name in Incident._fields) for told in message.incidents
    )
    return Batch(
        process,
        _unpack_rows(message),
        message.clock_ns,
        _unpack_rows(message.open) if message.open else NO_ROWS,
        final=message.final,
        incidents=tuple(incidents),
        # Only a batch's last message has the open spans. Until then any stack may be still to come.
        stack_lag_ns=process.stack_lag_ns if message.open else FOREVER,
    )
