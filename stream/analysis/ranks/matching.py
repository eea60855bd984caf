"""Finds the calls that are one collective on all the ranks of a group."""

import itertools
from collections import deque
from collections.abc import Hashable, Iterator

from ...model.digest import CollectiveCall, Order
from ..tables.classify import SYNCHRONISING

MAX_WAITING = 1 << 14
_SLACK_NS = 1_000_000  # for clocks that drift, and ranks that leave one after another
Match = dict[int, CollectiveCall]  # by rank


class BySequence:
    """A number comes again in a group that is made anew, and in each lap of a replay."""

    def __init__(self) -> None:
        self._waiting: dict[int, list[Match]] = {}  # by number, the oldest first
        self._latest: dict[int, int] = {}  # each rank's number
        self._count = 0

    def add(self, rank: int, _clock: Hashable, call: CollectiveCall) -> Iterator[Match | None]:
        if self._latest.get(rank) == call.number:  # a further kernel of the same call
            return
        self._latest[rank] = call.number
        matches = self._waiting.setdefault(call.number, [])
        if all(rank in match for match in matches):
            matches.append({})
            self._count += 1
        at = next(at for at, match in enumerate(matches) if rank not in match)
        matches[at][rank] = call
        if len(matches[at]) >= call.size:
            yield self._remove(call.number, at)
        elif self._count * call.size > 16 * MAX_WAITING:
            self._remove(next(iter(self._waiting)), 0)

    def _remove(self, number: int, at: int) -> Match:
        match, self._count = self._waiting[number].pop(at), self._count - 1
        if not self._waiting[number]:
            del self._waiting[number]
        return match

    def forget(self, rank: int) -> None:
        self._latest.pop(rank, None)
        for match in itertools.chain.from_iterable(self._waiting.values()):
            match.pop(rank, None)


class ByOrder:
    """Matches the n-th call of every rank, and yields None whenever the ranks are out of step.

    A match is checked: its calls must have one name, and must all have been running at some
    moment. That needs no agreement between clocks, since each one's offset is learned from earlier
    matches. After a drop the counts mean nothing, and that check alone brings the ranks in step.
    """

    def __init__(self) -> None:
        self._queues: dict[int, deque[CollectiveCall]] = {}
        self._clocks: dict[int, Hashable] = {}
        self._offsets_ns: dict[Hashable, int] = {}
        self._filled = 0

    def add(self, rank: int, clock: Hashable, call: CollectiveCall) -> Iterator[Match | None]:
        """Add a rank's call. `clock` names its host's clock, which other ranks may share."""
        if rank not in self._queues:
            self._queues[rank] = deque(maxlen=max(16 * MAX_WAITING // call.size, 256))
        self._filled += not self._queues[rank]
        self._queues[rank].append(call)
        self._clocks[rank] = clock
        while self._filled >= call.size:
            heads = {rank: queue[0] for rank, queue in self._queues.items() if queue}
            leaving, is_match = self._judge(heads)
            for one in leaving:
                self._queues[one].popleft()
                self._filled -= not self._queues[one]
            yield heads if is_match else None

    def forget(self, rank: int) -> None:
        self._filled -= bool(self._queues.pop(rank, None))
        self._clocks.pop(rank, None)

    def _judge(self, heads: Match) -> tuple[list[int], bool]:
        """The ranks whose oldest call can be removed, and whether those calls match."""
        order = max(call.order for call in heads.values())
        if order == Order.SEVERAL_GROUPS:
            return [rank for rank, call in heads.items() if call.order == order], False
        names = {call.name for call in heads.values()}
        if order == Order.COUNTED:
            newest = max(call.number for call in heads.values())
            if behind := [rank for rank, call in heads.items() if call.number < newest]:
                return behind, False
            if len(names) > 1 or not names <= SYNCHRONISING:
                return list(heads), len(names) == 1
            if not self._knows_clocks():
                self._learn_clocks(heads)
            is_match = self._overlap(heads)
            self._learn_clocks(heads)
            return list(heads), is_match
        if rooted := [rank for rank, call in heads.items() if call.name not in SYNCHRONISING]:
            return rooted, len(rooted) == len(heads) and len(names) == 1
        if not self._knows_clocks():
            return list(heads), False
        if len(names) == 1 and self._overlap(heads, slack_ns=0):
            self._learn_clocks(heads)
            return list(heads), True
        return [min(heads, key=lambda rank: heads[rank].end_ns - self._offset_ns(rank))], False

    def _knows_clocks(self) -> bool:
        clocks = set(self._clocks.values())
        return len(clocks) == 1 or clocks <= self._offsets_ns.keys()

    def _learn_clocks(self, heads: Match) -> None:
        """Ranks leave a collective together, whatever their clocks say."""
        self._offsets_ns = {}
        for rank, call in heads.items():
            known_ns = self._offsets_ns.get(self._clocks[rank], call.end_ns)
            self._offsets_ns[self._clocks[rank]] = min(known_ns, call.end_ns)

    def _offset_ns(self, rank: int) -> int:
        return self._offsets_ns.get(self._clocks[rank], 0)

    def _overlap(self, heads: Match, slack_ns: int = _SLACK_NS) -> bool:
        last_in = max(call.start_ns - self._offset_ns(rank) for rank, call in heads.items())
        first_out = min(call.end_ns - self._offset_ns(rank) for rank, call in heads.items())
        return last_in <= first_out + slack_ns
