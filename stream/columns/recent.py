"""A bounded dictionary."""

from collections import OrderedDict
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(OrderedDict[K, V]):
    """Past its limit, it forgets the key that was set longest ago."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._limit,), None, None, iter(self.items())

    def __setitem__(self, key: K, value: V) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self._limit:
            self.popitem(last=False)
