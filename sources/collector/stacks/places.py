"""Bounds the py-spy processes. Each takes a descriptor, and those belong to the whole agent."""

import functools
import os
import resource
from typing import NamedTuple

_FEWEST_SAMPLED, _DESCRIPTORS_FOR_EACH = 32, 32


class Places:
    def __init__(self, count: int) -> None:
        self.count, self._holders = count, set[object]()

    def take(self, holder: object) -> bool:
        """Returns whether it now has one."""
        if len(self._holders) < self.count:
            self._holders.add(holder)
        return holder in self._holders

    def give_back(self, holder: object) -> None:
        self._holders.discard(holder)


class AllPlaces(NamedTuple):
    """Apart, so that no use of py-spy can starve another."""

    processes: Places
    successors: Places  # a recording that starts before the one before it has ended
    workers: Places


@functools.cache
def places() -> AllPlaces:
    affordable = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_FOR_EACH
    count = max(min(max(_FEWEST_SAMPLED, len(os.sched_getaffinity(0))), affordable), 4)
    return AllPlaces(Places(count), Places(count // 4), Places(count // 2))
