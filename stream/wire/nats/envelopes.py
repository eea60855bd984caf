"""Batches as broker messages, each of which decodes on its own. No I/O."""

from collections.abc import Iterator
from dataclasses import astuple, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
from isal import isal_zlib

from ...analysis.tables.declarations import STORED, RowKey
from ...analysis.tables.trimming import trimmed
from ...model.batch import Batch
from ...model.digest import Digest
from ...model.losses import Loss
from ...model.metadata import encode_metadata
from ...model.process import HOST_STREAM, HOST_SUMMARY, Process
from ...model.rows import NO_ROWS
from ...model.snapshot import Snapshot, lanes_in
from ...model.tally import COUNT, column_of
from ...model.text import short_label, valid_unicode
from .packed_digests import pack_digest, unpack_digest
from .packed_rows import pack_rows, unpack_rows
from .schema import Entry, Envelope, MalformedError, PackedProcess

MAGIC = b"KSN1"
# Before compression, so that a message is always under the 1 MiB that NATS takes by default.
MAX_BYTES = 960_000
_LONGEST_NAME = 2048  # in a digest that is too large as it is
_ENTRY_ROWS = 5000
_MAX_HEADER_BYTES = 1 << 16
_UNREADABLE: tuple[Any, ...] = ValueError, RecursionError, msgspec.DecodeError, isal_zlib.error


_encode = msgspec.msgpack.Encoder(enc_hook=np.generic.item).encode
_envelopes, _entries = msgspec.msgpack.Decoder(Envelope), msgspec.msgpack.Decoder(list[Entry])


class EncodedEntry(NamedTuple):
    """An encoded entry. One that cannot be made small enough has no data."""

    data: bytes
    activities: int


def encode_entries(batch: Batch, is_summary: bool, most_bytes: int) -> Iterator[EncodedEntry]:
    """Encode a batch. A summary counts as the activities that its digest has summed."""
    summed = column_of(batch.digest.tables, "activities", COUNT) if batch.digest else {}
    activities = sum(summed.values()) if is_summary else len(batch)
    if len(batch) <= _ENTRY_ROWS and len(data := _encode(_entry(batch, is_summary))) <= most_bytes:
        yield EncodedEntry(data, activities)
        return
    if len(batch) > 1:
        cut = min(len(batch) // 2, _ENTRY_ROWS)
        first = replace(batch, rows=batch.rows.between(0, cut), losses=(), final=False, digest=None)
        smaller = [first, replace(batch, rows=batch.rows.between(cut, len(batch)))]
    elif batch.digest and (lighter := _lighter(batch.digest)):
        smaller = [replace(batch, digest=lighter)]
    elif len(batch.open_spans):
        smaller = [replace(batch, open_spans=NO_ROWS)]
    else:
        yield EncodedEntry(b"", activities)
        smaller = [replace(batch, rows=NO_ROWS)] if len(batch) else []
    for part in smaller:
        yield from encode_entries(part, is_summary, most_bytes)


def _lighter(digest: Digest) -> Digest | None:
    """With less detail and the same totals. None if it has no more to give up."""
    if shorter := _with_short_names(digest):
        return shorter
    if (most := _most_names(digest)) > 8:
        return replace(digest, tables=trimmed(digest.tables, most // 2))
    return replace(digest, stacks=digest.stacks[:-1]) if digest.stacks else None


def _with_short_names(digest: Digest) -> Digest | None:
    """None if it has no long one. One huge name must not cost a hub all the other sums."""

    def shorten(name: str) -> str:
        return short_label(name) if len(name) > _LONGEST_NAME else name

    sent = {key: tally for key, tally in digest.tables.items() if key[0] in STORED}
    if all(len(name) <= _LONGEST_NAME for tally in sent.values() for name in tally.names):
        return None
    return replace(digest, tables={key: tally.renamed(shorten) for key, tally in sent.items()})


def _most_names(digest: Digest) -> int:
    """Of the tables that trimming can make as short as is needed."""
    own = (
        len(tally.names)
        for (table, _), tally in digest.tables.items()
        if table in STORED and STORED[table].key not in (RowKey.OURS, RowKey.CAUSE, RowKey.SYMPTOM)
    )
    return max(own, default=0)


def pack_process(process: Snapshot | Process) -> PackedProcess:
    fields = (getattr(process, name) for name in PackedProcess.__struct_fields__)
    known: list[Any] = [
        valid_unicode(value)[:1024] if isinstance(value, str) else value for value in fields
    ]
    return PackedProcess(*known)


def unpack_process(packed: PackedProcess, is_summary: bool) -> Process:
    origin = HOST_SUMMARY if is_summary else HOST_STREAM
    return Process(**msgspec.structs.asdict(packed), origin=origin)


def _entry(batch: Batch, is_summary: bool) -> Entry:
    process = batch.snapshot
    lanes, names = lanes_in(process.pid, batch.rows, batch.open_spans), process.thread_names
    header = b"{%b}" % encode_metadata(process.header)
    return Entry(
        pack_process(process),
        batch.clock_ns,
        is_summary,
        batch.final,
        b"{}" if is_summary or len(header) > _MAX_HEADER_BYTES else header,
        [(*lane, valid_unicode(name)) for lane in lanes if (name := names.get(lane))],
        pack_rows(batch.rows),
        pack_rows(batch.open_spans),
        list(map(astuple, batch.losses[:64])),
        pack_digest(batch.digest) if batch.digest else None,
        "" if process.helper else valid_unicode(process.command)[:256],
    )


def encode_message(
    publisher: str, sequence: int, sent_before: int, pieces: list[EncodedEntry]
) -> bytes:
    entries = isal_zlib.compress(_encode([msgspec.Raw(piece.data) for piece in pieces]), 2)
    activities = sum(piece.activities for piece in pieces)
    return MAGIC + _encode(Envelope(publisher, sequence, sent_before, activities, entries))


def decode_message(message: bytes) -> tuple[Envelope, list[Batch]]:
    """Checks all of a message before it returns any. Each batch has a new Process."""
    if not message.startswith(MAGIC):
        is_ours = message.startswith(MAGIC[:3])
        raise MalformedError("it is of another version" if is_ours else "it is not kinestream's")
    try:
        envelope, inflating = _envelopes.decode(message[len(MAGIC) :]), isal_zlib.decompressobj()
        data = inflating.decompress(envelope.entries, 2 * MAX_BYTES)
        if not inflating.eof:
            raise MalformedError(f"it is cut short, or holds over {2 * MAX_BYTES:,} bytes")
        return envelope, list(map(_batch, _entries.decode(data)))
    except _UNREADABLE:
        raise MalformedError("it does not have the form of a message") from None


def _batch(entry: Entry) -> Batch:
    process = unpack_process(entry.process, entry.is_summary)
    process.header = msgspec.json.decode(entry.header, type=dict[str, Any])
    process.command = entry.command
    if not isinstance(process.header.get("distributedInfo", {}), dict):
        raise MalformedError("its distributedInfo is not a JSON object")
    for lane in entry.threads:
        process.name_thread(*lane)
    rows, open_spans = unpack_rows(entry.rows), unpack_rows(entry.open)
    losses = tuple(Loss(*loss) for loss in entry.losses)
    digest = unpack_digest(entry.digest) if entry.digest else None
    return Batch(process, rows, entry.clock_ns, open_spans, losses, entry.final, digest)
