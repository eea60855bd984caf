"""A stretch of one process's stream: its outline, and the way to its exact activities."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ....stream.columns.memo import factorize
from ....stream.model.batch import Batch
from ....stream.model.rows import Rows
from .items import merged

_SEGMENT_BYTES, _REFERENCE_BYTES, _TEXT_BYTES = 2048, 200, 64


class Reference(NamedTuple):
    """A weak reference to a batch, which the history or a paused viewer keeps alive."""

    first_ns: int
    last_ns: int
    batch: Callable[[], Batch | None]

    @staticmethod
    def to(batch: Batch) -> "Reference":
        return Reference(
            int(batch["start_ns"].min()), int(batch["end_ns"].max()), weakref.ref(batch)
        )


def names_in(items: Rows) -> set[str]:
    return {name for column in ("name", "op") for name in factorize(items[column])[0]}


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
        self.first_ns = min(one.first_ns for one in self.references)
        self.last_ns = max(one.last_ns for one in self.references)
        self.bytes = _SEGMENT_BYTES + _REFERENCE_BYTES * len(self.references) + self.text_bytes
        self.bytes += sum(column.nbytes for column in self.outline.columns.values())

    def batches(self, from_ns: int, to_ns: int) -> list[Batch | None]:
        """The segment's batches, with None for each that is no longer in memory."""
        return [
            one.batch()
            for one in self.references
            if one.last_ns >= from_ns and one.first_ns <= to_ns
        ]


def joined(segments: list[Segment], level: int) -> Segment:
    outline = merged(Rows.concat(segment.outline for segment in segments), level)
    references: list[Reference] = []
    every = (one for segment in segments for one in segment.references)
    for is_gone, run in itertools.groupby(every, lambda one: one.batch() is None):
        if is_gone:
            firsts, lasts, gone = zip(*run, strict=True)
            references.append(Reference(min(firsts), max(lasts), gone[0]))
        else:
            references += run
    texts = sum(segment.text_bytes for segment in segments)
    if level > segments[0].level and texts:
        texts = min(texts, text_bytes(names_in(outline)))
    low_end_ns = min(segment.low_end_ns for segment in segments)
    return Segment(
        level, outline, references, low_end_ns, sum(segment.rows for segment in segments), texts
    )
