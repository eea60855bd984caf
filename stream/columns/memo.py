"""A bounded cache that is read a column at a time."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .coded import Coded
from .loops import group_objects, group_rows

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Memo(dict[K, V]):
    """Computes a value the first time its key is asked for. Starts over when it is full.

    A hit is a plain dict lookup, several times cheaper than one through `functools.lru_cache`.
    """

    def __init__(self, compute: Callable[[K], V], limit: int = 1 << 15) -> None:
        self._compute = compute
        self._limit = limit

    def __missing__(self, key: K) -> V:
        if len(self) >= self._limit:
            self.clear()
        value = self[key] = self._compute(key)
        return value

    def column(self, keys: NDArray[Any], dtype: DTypeLike = object) -> NDArray[Any]:
        return np.fromiter(map(self.__getitem__, keys.tolist()), dtype, len(keys))


def of_distinct(
    values: NDArray[Any] | Coded, compute: Callable[[Any], Any], dtype: DTypeLike
) -> NDArray[Any]:
    """A result for each row, computed once for each object."""
    distinct, index = factorize(values)
    return np.fromiter(map(compute, distinct), dtype, len(distinct)).take(index)


def factorize(values: NDArray[Any] | Coded) -> tuple[list[Any], NDArray[np.uint32]]:
    """The objects of a column, and for each row the index of its own. Two may be equal."""
    if isinstance(values, Coded):  # some of its texts may be in no row
        firsts, index = group_rows(values.codes)
        return values.texts.take(values.codes.take(firsts)).tolist(), index
    firsts, index = group_objects(values)
    return values.take(firsts).tolist(), index
