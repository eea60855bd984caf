"""Who waits for whom, across all groups, sends and receives."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from msgspec import structs

from ...model.calls import IssuedCall, Members, RankCalls
from ..tables.classify import POINT_TO_POINT, SYNCHRONISING


class Wait(NamedTuple):
    call: IssuedCall
    absent: frozenset[int]


Waits = dict[int, list[Wait]]  # by rank, in order of issue


class WaitGraph:
    """A rank that is not among `ranks` counts as one that has issued nothing."""

    def __init__(self, ranks: Mapping[int, RankCalls], world_size: int) -> None:
        self.ranks, self._world_size = ranks, world_size
        self._told: dict[str, Members] = {}
        self._users = defaultdict[str, set[int]](set)
        uncounted = set()
        for rank, own in ranks.items():
            self._told |= own.members
            uncounted |= {channel for channel, count in own.issued.items() if count is None}
            for channel in own.issued:
                self._users[channel].add(rank)
        self.uncounted = frozenset(uncounted)
        self.members = functools.cache(self._members)
        self.calls, self._issued = {}, {}
        for rank, own in ranks.items():
            self.calls[rank], self._issued[rank] = _renumbered(own, self.uncounted)
        self._absent = functools.cache(functools.partial(self._absent_by, self._issued))
        self.pending = self._pending()

    def _members(self, channel: str) -> frozenset[int]:
        told = self._told.get(channel, Members(0))
        if told.ranks:
            return frozenset(told.ranks)
        return frozenset(
            range(self._world_size) if told.size >= self._world_size else self._users[channel]
        )

    def _absent_by(
        self, counts: Mapping[int, Mapping[str, int]], channel: str, number: int
    ) -> frozenset[int]:
        members = self.members(channel)
        return frozenset(rank for rank in members if counts.get(rank, {}).get(channel, 0) < number)

    def _pending(self) -> dict[int, list[IssuedCall]]:
        """A stuck GPU hides that earlier calls have ended, but one rank's word for it will do."""
        listed = {
            rank: [call for call in calls if not call.is_done] for rank, calls in self.calls.items()
        }
        done: dict[str, int] = {}
        for rank, calls in listed.items():
            first = _before_first(calls)
            for channel, count in self._issued[rank].items():
                done[channel] = max(done.get(channel, 0), first.get(channel, count))

        def has_ended(call: IssuedCall) -> bool:
            is_past = call.name in SYNCHRONISING and call.number <= done.get(call.channel, 0)
            return is_past and not self._absent(call.channel, call.number)

        return {
            rank: [own for own in calls if not has_ended(own)] for rank, calls in listed.items()
        }

    def waits(self) -> Waits:
        """For the ranks that have not even issued a call."""
        return {rank: list(_waits_in(calls, self._absent)) for rank, calls in self.pending.items()}

    def waits_in_order(self, in_batches: bool) -> Waits:
        """As if each rank did its calls one after another, as a GPU does whose host runs ahead.

        `in_batches` lets sends and receives in a row run side by side, as they may.
        """
        left = dict(self.pending)
        while True:
            running = {
                rank: _first_batch(calls) if in_batches else calls[:1]
                for rank, calls in left.items()
            }
            reached = {
                rank: self._issued[rank] | _before_first(calls[len(running[rank]) :])
                for rank, calls in left.items()
            }
            absent = functools.cache(functools.partial(self._absent_by, reached))
            waits = {rank: list(_waits_in(calls, absent)) for rank, calls in running.items()}
            free = [rank for rank, calls in running.items() if calls and not waits[rank]]
            if not free:
                return waits
            left |= {rank: left[rank][len(running[rank]) :] for rank in free}

    def is_outnumbered(self, wait: Wait) -> bool:
        """Whether most of the call's group is there."""
        return 2 * len(wait.absent) < len(self.members(wait.call.channel))


def awaited_by(waits: Waits, ranks: Collection[int]) -> set[int]:
    return set[int]().union(*{wait.absent for rank in ranks for wait in waits.get(rank, ())})


def in_cycles(waits: Waits) -> set[int]:
    """The ranks that wait for each other, without those that only wait for them."""
    ranks = {rank for rank, own in waits.items() if own}
    while (fewer := ranks & awaited_by(waits, ranks)) != ranks:
        ranks = fewer
    return ranks


def _renumbered(
    own: RankCalls, uncounted: Collection[str]
) -> tuple[list[IssuedCall], dict[str, int]]:
    """Where counts are not to be trusted, only the calls that are under way are compared."""
    issued = {name: 0 if name in uncounted else count or 0 for name, count in own.issued.items()}
    calls = []
    for call in own.calls:
        if call.channel not in uncounted:
            calls.append(call)
        elif not call.is_done:
            issued[call.channel] = issued.get(call.channel, 0) + 1
            calls.append(structs.replace(call, number=issued[call.channel]))
    return calls, issued


def _before_first(calls: list[IssuedCall]) -> dict[str, int]:
    return {call.channel: call.number - 1 for call in reversed(calls)}


def _first_batch(calls: list[IssuedCall]) -> list[IssuedCall]:
    count = next((at for at, own in enumerate(calls) if own.name not in POINT_TO_POINT), len(calls))
    return calls[: max(count, 1)]


def _waits_in(
    calls: list[IssuedCall], absent_from: Callable[[str, int], frozenset[int]]
) -> Iterator[Wait]:
    for call in calls:
        if absent := absent_from(call.channel, call.number):
            yield Wait(call, absent)
