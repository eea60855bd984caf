"""A stretch of one process's stream: its outline, and the way to its exact activities."""

from dataclasses import dataclass

from ....stream.columns.memo import factorize
from ....stream.model.batch import Batch
from ....stream.model.rows import Rows
from ....stream.recording.memory import Reference, without_gone
from .items import merged

_SEGMENT_BYTES, _REFERENCE_BYTES, _TEXT_BYTES = 2048, 200, 64


def names_in(items: Rows) -> set[str]:
    return {name for column in ("name", "op") for name in factorize(items.held(column))[0]}


def text_bytes(names: set[str]) -> int:
    return sum(map(len, names)) + _TEXT_BYTES * len(names)


@dataclass(eq=False)
class Segment:
    level: int
    outline: Rows
    references: list[Reference]
    low_end_ns: int
    rows: int
    text_bytes: int  # of the names that it was the first to hold

    def __post_init__(self) -> None:
        self.first_ns = min(reference.first_ns for reference in self.references)
        self.last_ns = max(reference.last_ns for reference in self.references)
        self.bytes = _SEGMENT_BYTES + _REFERENCE_BYTES * len(self.references) + self.text_bytes
        self.bytes += sum(column.nbytes for column in self.outline.columns.values())

    def batches(self, from_ns: int, to_ns: int) -> list[Batch | None]:
        """The segment's batches, with None for each that is no longer in memory."""
        touching = (own for own in self.references if own.last_ns >= from_ns)
        return [reference.batch() for reference in touching if reference.first_ns <= to_ns]


def joined(segments: list[Segment], level: int) -> Segment:
    outline = merged(Rows.concat(segment.outline for segment in segments), level)
    references = without_gone(own for segment in segments for own in segment.references)
    texts = sum(segment.text_bytes for segment in segments)
    if level > segments[0].level and texts:
        texts = min(texts, text_bytes(names_in(outline)))
    low_end_ns = min(segment.low_end_ns for segment in segments)
    rows = sum(segment.rows for segment in segments)
    return Segment(level, outline, references, low_end_ns, rows, texts)
