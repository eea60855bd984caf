"""Decides where each process is linked and analysed. No I/O.

A load is the share of the time for which something is at work.
A place is a worker's number, or HOME for the agent itself.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

HOME = 0
FULL, BUSY, COMFORTABLE = 0.95, 0.8, 0.5
# A worker takes 100 MB, so a burst gets none. One stall fills two periods, with the catching up.
FULL_PERIODS, BUSY_PERIODS = 3, 15
# With less to give away, a place is busy with something that passes, such as a capture.
LEAST_SHARED = 0.25
_LEAST_MOVED = 0.01
# All together, with the fifth or more that workers add. Near BUSY, they would come and go.
_CALM = 0.7
CALM_PERIODS = 30


class Balance(Generic[K]):
    def __init__(self) -> None:
        self._calm_periods = 0
        self._busy_periods = Counter[int]()  # by place, in a row
        self._full_periods = Counter[int]()

    def moves(
        self,
        agents_load: float,
        processes: Mapping[K, tuple[int, float]],
        most_workers: int,
        is_crowded: bool = False,
    ) -> dict[K, int]:
        """Takes each process's place and load. A place that none of them has is a new worker.

        `is_crowded` says that a collector will soon have to drop, so there is no time to wait.
        """
        shared = Counter[int]({HOME: 0})
        for place, load in processes.values():
            shared.update({place: load})
        loads = dict(shared) | {HOME: agents_load}
        self._calm_periods = self._calm_periods + 1 if sum(loads.values()) < _CALM else 0
        if self._calm_periods >= CALM_PERIODS:
            return {key: HOME for key, (place, _) in processes.items() if place != HOME}
        sharing = {place: load for place, load in loads.items() if shared[place] > LEAST_SHARED}
        busy = self._in_need(sharing, 1 if is_crowded else FULL_PERIODS)
        moves = {}
        for key, (place, load) in sorted(processes.items(), key=lambda item: -item[1][1]):
            if place in busy and loads[place] > COMFORTABLE and load > _LEAST_MOVED:
                target = _target(loads, place, load, most_workers)
                if loads.get(target, 0) + load < loads[place]:
                    loads[place] -= load
                    loads[target] = loads.get(target, 0) + load
                    moves[key] = target
        return moves

    def _in_need(self, loads: Mapping[int, float], full_periods: int) -> set[int]:
        busy = {at: self._busy_periods[at] + 1 for at, load in loads.items() if load > BUSY}
        full = {at: self._full_periods[at] + 1 for at, load in loads.items() if load > FULL}
        self._busy_periods, self._full_periods = Counter(busy), Counter(full)
        return {at for at in busy if busy[at] >= BUSY_PERIODS or full.get(at, 0) >= full_periods}


def _target(loads: dict[int, float], source: int, load: float, most_workers: int) -> int:
    """A worker with room, or else a new one, or else whichever place has least to do."""
    others = sorted(loads.keys() - {source}, key=loads.__getitem__)
    for place in others:
        if place != HOME and loads[place] + load <= COMFORTABLE:
            return place
    if len(loads) - 1 < most_workers:
        return max(loads) + 1
    return others[0] if others else source
