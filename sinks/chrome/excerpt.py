"""A stretch of the stream as one trace file in memory, for a download."""

from collections.abc import Iterator, Mapping

from ...stream.model.batch import Batch
from ...stream.model.metadata import mark_unfinished
from ...stream.model.process import Process
from ...stream.model.rows import Rows
from .document import LONGEST_SPAN_NS, Document
from .file import member_of
from .windows import SECOND

_ROWS_AT_ONCE = 1 << 13
MAX_PROCESSES = 127  # beyond which their pids would not fit in 31 bits
Periods = Mapping[Process, tuple[int, int]]


def excerpt(batches: list[Batch], ids: Mapping[str, str], periods: Periods) -> bytes:
    """Takes one batch for each process. The first gives the file its header."""
    return member_of(_texts(batches, ids, periods))[0]


def _texts(
    batches: list[Batch], ids: Mapping[str, str], periods: Periods
) -> Iterator[bytes | memoryview]:
    parts = [Rows.concat([one.rows, mark_unfinished(one.open_spans)]) for one in batches]
    first_ns = min(int(rows["start_ns"].min()) for rows in parts)
    last_ns = max(int(rows["end_ns"].max()) for rows in parts)
    base_ns = max(first_ns, last_ns - LONGEST_SPAN_NS) // SECOND * SECOND
    documents = [
        Document(
            one.snapshot,
            base_ns,
            ids,
            among=at if len(batches) > 1 else None,
            period=periods.get(one.process),
        )
        for at, one in enumerate(batches)
    ]
    shared = {"kinestream_parts": [one.identity() for one in documents]}
    yield documents[0].header(**(shared if len(documents) > 1 else {}))
    for document, batch, rows in zip(documents, batches, parts, strict=True):
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            yield from document.event_texts(rows.between(first, first + _ROWS_AT_ONCE))
        yield from map(document.incident, batch.incidents)
        for loss in batch.losses:
            yield documents[0].note_losses((loss,), loss.start_ns)
    documents[0].activities = sum(map(len, parts))
    yield documents[0].footer()
