"""A stretch of the stream as one trace file in memory, for a download."""

from collections.abc import Iterator, Mapping

from ...stream.recording.excerpts import Excerpt
from .document import LONGEST_SPAN_NS, Document
from .file import member_of
from .windows import SECOND

_ROWS_AT_ONCE = 1 << 13
MAX_PROCESSES = 127  # beyond which their pids would not fit in 31 bits


def excerpt(parts: list[Excerpt], ids: Mapping[str, str]) -> bytes:
    """The first process gives the file its header."""
    return member_of(_texts(parts, ids))[0]


def _texts(parts: list[Excerpt], ids: Mapping[str, str]) -> Iterator[bytes | memoryview]:
    first_ns = min(int(part.batch["start_ns"].min()) for part in parts)
    last_ns = max(int(part.batch["end_ns"].max()) for part in parts)
    base_ns = max(first_ns, last_ns - LONGEST_SPAN_NS) // SECOND * SECOND
    documents = [
        Document(
            part.batch.snapshot, base_ns, ids, among=at if len(parts) > 1 else None, cut=part.cut
        )
        for at, part in enumerate(parts)
    ]
    first = documents[0]
    described = []
    for document, part in zip(documents, parts, strict=True):
        document.ended_ns, document.activities = part.batch.clock_ns, len(part.batch)
        described.append(document.identity() | {"kinestream_counts": document.counts(part.losses)})
    yield first.header(**({"kinestream_parts": described} if len(parts) > 1 else {}))
    for document, part in zip(documents, parts, strict=True):
        for at in range(0, len(part.batch), _ROWS_AT_ONCE):
            yield from document.event_texts(part.batch.rows.between(at, at + _ROWS_AT_ONCE))
        yield from map(document.incident, part.batch.incidents)
    for loss in parts[0].losses:
        yield first.note_losses((loss,), loss.start_ns)
    first.activities = sum(len(part.batch) for part in parts)
    yield first.footer()
