"""Batches as msgpack messages, each of which decodes on its own. See docs/protocol.md."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import msgpack
import numpy as np

from ..columns.memo import Memo, factorize
from ..model.activity import graph_fields
from ..model.batch import Batch
from ..model.incident import Incident
from ..model.losses import Loss
from ..model.metadata import decode_metadata, encode_metadata
from ..model.process import Process
from ..model.rows import COLUMNS, FOREVER, Rows

VERSION = 1
# Under 1 MiB, which is the default limit of common clients.
MESSAGE_ROWS = 6000
MESSAGE_BYTES = 1_000_000

NUMBERS = (
    *("kind", "start_ns", "end_ns", "pid", "device", "tid", "id", "correlation", "op_id"),
    *("annotation_id", "launch_ns", "launch_tid", "sequence", "gb_per_s", "origin_tid"),
)
TABLES = ("category", "name", "op", "annotation", "metadata", "event_fields")
_PROCESS_FIELDS = (
    *("pid", "host", "name", "rank", "world_size", "started_ns", "helper", "simulated"),
    *("gpu_status", "gpu_lag_ns"),
)

_decoded = Memo(decode_metadata, limit=4096)


def pack(message: dict[str, Any]) -> bytes:
    packed: bytes = msgpack.packb(message, default=str)  # for integers beyond 64 bits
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
    lanes = [(process.pid, process.pid)]
    for part in (rows, batch.open_spans):
        tids, at = np.unique(part["tid"], return_index=True)
        lanes += zip(part["pid"].take(at).tolist(), tids.tolist(), strict=True)
    names = process.thread_names
    message = {
        "type": "activities",
        "process": {
            "key": process.key,
            "stack_lag_ns": batch.stack_lag_ns,
            **{name: getattr(process, name) for name in _PROCESS_FIELDS},
        },
        "threads": [[*lane, names[lane]] for lane in set(lanes) if lane in names],
        "clock_ns": batch.clock_ns,
        "final": batch.final and is_last,
        **_pack_rows(rows),
    }
    if is_last:
        message["open"] = _pack_rows(batch.open_spans)
    if is_last and batch.incidents:
        message["incidents"] = [one._asdict() for one in batch.incidents]
    packed = pack(message)
    if len(packed) <= MESSAGE_BYTES or last - first < 2:
        yield packed
    else:
        yield from _messages(batch, first, (first + last) // 2)
        yield from _messages(batch, (first + last) // 2, last)


def _pack_rows(rows: Rows) -> dict[str, Any]:
    columns, tables = {name: rows[name].tobytes() for name in NUMBERS}, {}
    for name in TABLES:
        if name in rows.columns or name == "category":
            tables[name], index = factorize(rows[name])
        else:
            tables[name], index = [COLUMNS[name].default], np.zeros(len(rows), np.uint32)
        columns[name] = index.tobytes()
    tables["metadata"] = [_decoded[members] for members in tables["metadata"]]
    if len(at := rows.columns.get("graph_node", np.zeros(0)).nonzero()[0]):
        listed, index = tables["metadata"], np.frombuffer(columns["metadata"], np.uint32).copy()
        nodes = zip(index[at].tolist(), rows["graph_node"][at].tolist(), strict=True)
        index[at] = len(listed) + np.arange(len(at))
        listed += [listed[own] | graph_fields(node) for own, node in nodes]
        columns["metadata"] = index.tobytes()
    return {"count": len(rows), "columns": columns, "tables": tables}


def unpack_rows(packed: dict[str, Any]) -> Rows:
    columns, tables = packed["columns"], dict(packed["tables"])
    tables["metadata"] = [encode_metadata(values) for values in tables["metadata"]]
    return Rows(
        {name: np.frombuffer(columns[name], COLUMNS[name].dtype) for name in NUMBERS}
        | {
            name: np.array(tables[name], object).take(np.frombuffer(columns[name], np.uint32))
            for name in TABLES
        }
    )


def unpack_batch(message: dict[str, Any], processes: dict[int, Process]) -> Batch:
    """Read an "activities" message, keeping `processes` up to date."""
    described = message["process"]
    process = processes.setdefault(described["key"], Process(described["pid"], described["host"]))
    for name in _PROCESS_FIELDS:
        setattr(process, name, described[name])
    process.stack_lag_ns = described.get("stack_lag_ns", 0)
    process.pid_names[process.pid] = process.name
    for pid, tid, name in message["threads"]:
        process.name_thread(pid, tid, name)
    if message["final"]:
        del processes[described["key"]]
    open_spans = unpack_rows(message["open"]) if "open" in message else Rows()
    said = tuple(
        Incident._make(one[name] for name in Incident._fields)
        for one in message.get("incidents", ())
    )
    rows, clock_ns = unpack_rows(message), message["clock_ns"]
    # Only a batch's last message has the open spans. Until then any stack may be still to come.
    lag_ns = process.stack_lag_ns if "open" in message else FOREVER
    final = message["final"]
    return Batch(
        process, rows, clock_ns, open_spans, final=final, incidents=said, stack_lag_ns=lag_ns
    )
