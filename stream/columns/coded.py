"""A column of texts that is held as an integer code for each row."""

import functools
from collections.abc import Sequence
from typing import AnyStr, Self

import numpy as np

from .loops import Array, group_objects, group_rows


class Coded:
    """`texts[codes]` is the column. Rows that are taken from it share `texts`.

    Codes are copied without the GIL, go to another process as they are, and take a quarter of the
    room of references.
    """

    __slots__ = ("codes", "texts")

    def __init__(self, codes: Array, texts: Array) -> None:
        smallest = np.uint16 if len(texts) <= 1 << 16 else np.uint32
        self.codes: Array = codes.astype(smallest, copy=False)
        self.texts = texts

    @classmethod
    def of(cls, column: "Array | Self") -> Self:
        if not isinstance(column, np.ndarray):
            return column
        firsts, codes = group_objects(column)
        return cls(codes, column.take(firsts))

    @classmethod
    def of_ids(cls, ids: Array, texts: Array) -> Self:
        """Keeps only the texts that the ids refer to."""
        firsts, codes = group_rows(ids)
        return cls(codes, texts.take(ids.take(firsts)))

    @classmethod
    def repeating(cls, text: object, size: int) -> Self:
        return cls(np.zeros(size, np.uint16), np.array([text], object))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if all(part.texts is parts[0].texts for part in parts):
            return cls(np.concatenate([part.codes for part in parts]), parts[0].texts)
        every, codes, first = cls.of(np.concatenate([part.texts for part in parts])), [], 0
        for part in parts:
            codes.append(every.codes[first : (first := first + len(part.texts))].take(part.codes))
        return cls(np.concatenate(codes), every.texts)

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (self.codes, self.texts.tolist())

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "Array | Coded":
        return self._with_codes(self.codes[rows])

    def take(self, index: Array) -> "Array | Coded":
        return self._with_codes(self.codes.take(index))

    def _with_codes(self, codes: Array) -> "Array | Coded":
        """A few rows should not keep many texts alive."""
        return Coded(codes, self.texts) if len(codes) > len(self.texts) else self.texts.take(codes)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.texts.nbytes

    def expanded(self) -> Array:
        """Read-only, since a change to it would not reach the codes."""
        column = self.texts.take(self.codes)
        column.flags.writeable = False
        return column


def _unpickled(codes: Array, texts: list[AnyStr]) -> Coded:
    """Or each batch from another process would have its own copy of every name."""
    return Coded(codes, np.fromiter(map(shared_text, texts), object, len(texts)))


@functools.lru_cache(1 << 13)
def shared_text(text: AnyStr) -> AnyStr:
    return text
