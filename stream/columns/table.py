"""A table that is held as one NumPy array for each column."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from .coded import Coded
from .loops import Array as Array

Held = Array | Coded
_FEW_ROWS = 1024


class Column(NamedTuple):
    dtype: DTypeLike
    default: object

    def filled(self, size: int) -> Array:
        values = np.empty(size, self.dtype)
        values.fill(self.default)
        return values


class Table:
    """Columns of equal length. One that was never set reads as its default and costs nothing.

    A column of texts may be held as codes. Indexing gives its objects, and `held` the codes.
    """

    __slots__ = ("_size", "columns")
    SCHEMA: ClassVar[Mapping[str, Column]]  # set by each subclass

    def __init__(self, columns: Mapping[str, Held] | None = None) -> None:
        self.columns = dict(columns or {})
        self._size = len(next(iter(self.columns.values()), ()))

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Build a table from lists; a single value is repeated."""
        arrays = [np.array(values[name], cls.SCHEMA[name].dtype, ndmin=1) for name in values]
        return cls(dict(zip(values, map(np.array, np.broadcast_arrays(*arrays)), strict=True)))

    @classmethod
    def concat(cls, parts: Iterable[Self]) -> Self:
        filled = [part for part in parts if len(part)]
        if len(filled) == 1:
            return filled[0]
        names = dict.fromkeys(name for part in filled for name in part.columns)
        return cls({name: _joined(name, cls.SCHEMA, filled) for name in names})

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, name: str) -> Array:
        column = self.held(name)
        return column.expanded() if isinstance(column, Coded) else column

    def held(self, name: str) -> Held:
        """For copying or for `factorize`, which need no object for each row."""
        if (column := self.columns.get(name)) is None:
            column = np.empty(self._size, self.SCHEMA[name].dtype)
            column[:] = self.default(name)
        return column

    def default(self, name: str) -> Array | object:
        """What a column that was never set holds: one value, or one for each row."""
        return self.SCHEMA[name].default

    def take(self, index: Array) -> Self:
        return type(self)({name: column.take(index) for name, column in self.columns.items()})

    def where(self, mask: Array) -> Self:
        index = mask.nonzero()[0]
        if len(index) == self._size:
            return self
        if not len(index):
            return type(self)()
        # Rows that belong together mostly lie together, and a slice copies nothing.
        if index[-1] - index[0] + 1 == len(index):
            return self.between(index[0], index[-1] + 1)
        return self.take(index)

    def sorted_by(self, name: str) -> Self:
        return self.take(self[name].argsort(kind="stable"))

    def tuples(self, *names: str) -> Iterator[tuple[Any, ...]]:
        """Each row's values in these columns, as Python's own types."""
        return zip(*(self[name].tolist() for name in names), strict=True) if len(self) else iter(())

    def between(self, first: int, last: int) -> Self:
        return type(self)({name: column[first:last] for name, column in self.columns.items()})

    def only(self, *names: str) -> Self:
        return type(self)({name: self.held(name) for name in names})

    def pick(self, mask: Array, *names: str) -> Self:
        """As `only` and `where`, but fills in a missing column for the chosen rows alone."""
        if not mask.any():
            return type(self)()
        held = {name: self.columns[name] for name in names if name in self.columns}
        return (type(self)(held) if held else self).where(mask).only(*names)

    def without(self, *names: str) -> Self:
        return type(self)({name: data for name, data in self.columns.items() if name not in names})

    def replace(self, **columns: Held) -> Self:
        return type(self)(self.columns | columns)

    def coded(self) -> Self:
        texts = (name for name, column in self.columns.items() if _is_text(column))
        return self.replace(**{name: Coded.of(self.columns[name]) for name in texts})

    def compact(self) -> Self:
        """A long column of one number then takes no memory."""
        columns = self.columns.items() if len(self) > _FEW_ROWS else ()
        same = (name for name, column in columns if _is_constant(column))
        return self.replace(**{name: np.broadcast_to(self[name][0], len(self)) for name in same})

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values() if not _is_repeated(column))

    def expanded(self) -> Self:
        return type(self)({name: self[name] for name in self.columns})


def _is_text(column: Held) -> bool:
    return isinstance(column, Coded) or column.dtype == object


def _is_constant(column: Held) -> bool:
    if isinstance(column, Coded) or column.dtype != np.int64 or column[0] != column[-1]:
        return False
    return bool(column.min() == column.max())


def _is_repeated(column: Held) -> bool:
    return isinstance(column, np.ndarray) and column.strides == (0,)


def _coded(part: Table, name: str) -> Coded:
    if name in part.columns or isinstance(part.default(name), np.ndarray):
        return Coded.of(part.held(name))
    return Coded.repeating(part.default(name), len(part))


def _joined(name: str, schema: Mapping[str, Column], parts: Sequence[Table]) -> Held:
    held = [column for part in parts if (column := part.columns.get(name)) is not None]
    if len(own := [column for column in held if isinstance(column, np.ndarray)]) < len(held):
        return Coded.concat([_coded(part, name) for part in parts])
    if len(own) == len(parts):
        return np.concatenate(own)
    joined, at = np.empty(sum(map(len, parts)), np.result_type(schema[name].dtype, *own)), 0
    for part in parts:
        values = part.columns[name] if name in part.columns else part.default(name)
        joined[at : (at := at + len(part))] = values
    return joined
