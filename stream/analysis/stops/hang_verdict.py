"""Which ranks a hang goes back to, and what is wrong. The same live, on a hub and for dumps."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ...model.calls import IssuedCall, RankCalls
from ...model.text import list_text, ranks_in_words
from ..ranks.channels import GLOO
from ..tables.classify import POINT_TO_POINT
from .wait_graph import WaitGraph, Waits, awaited_by, in_cycles

ABSENT, ORDER, SIZE = "absent", "order", "size"
_ALWAYS_ONE_SIZE = frozenset({"allreduce", "broadcast", "reduce"})
_MOSTLY_ONE_SIZE = _ALWAYS_ONE_SIZE | POINT_TO_POINT | {"allgather", "reducescatter"}
_SPELLED = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
}
_MOST_DESCRIBED, _SWAPPED, _LAST_CALLS = 4, 4, 4
_UNDECIDED = "; nothing shows which of them is wrong"


class HangVerdict(NamedTuple):
    fault: str = ""  # empty with no verdict
    culprits: tuple[int, ...] = ()
    text: str = ""
    suspects: tuple[int, ...] = ()  # that differ, with nothing to show which is wrong
    waited_in: tuple[str, ...] = ()  # for each of the first absent culprits, who is in what call

    def sentence(self, whereabouts: Callable[[int], str]) -> str:
        """`whereabouts` says what has become of an absent rank, as in "has died", if it can."""
        if not self.waited_in:
            return self.text
        alike = defaultdict[str, defaultdict[str, list[int]]](lambda: defaultdict(list))
        for rank, call in zip(self.culprits, self.waited_in, strict=False):
            alike[call][whereabouts(rank)].append(rank)
        parts = []
        for call, places in alike.items():
            parts.append(call)
            for place, ranks in places.items():
                each = f", and {'each ' * (len(ranks) > 1)}{place}" if place else ""
                parts.append(f"{ranks_in_words(ranks)} never came{each}")
        if others := self.culprits[len(self.waited_in) :]:
            parts.append(f"nor did {ranks_in_words(others)}")
        return "; ".join(parts)

    def details(self, sentence: str) -> dict[str, Any]:
        """For its incident."""
        found = {"verdict": sentence, "fault": self.fault, "suspects": list(self.suspects)}
        return {"culprits": list(self.culprits)} | {key: own for key, own in found.items() if own}


def hang_verdict(
    ranks: Mapping[int, RankCalls],
    world_size: int,
    unseen: Collection[int] = (),
    gone: Collection[int] = (),
) -> HangVerdict:
    """A rank that is not among `ranks` is in no call. Of the `unseen`, nothing is known.

    Those that are `gone` have died, and will not finish even what they had issued.
    """
    graph = WaitGraph(ranks, world_size)
    if mismatch := _first_mismatch(graph, _ALWAYS_ONE_SIZE):
        return mismatch
    if gone:
        graph = WaitGraph(
            {rank: own for rank, own in ranks.items() if rank not in gone}, world_size
        )
    waits = graph.waits()
    awaited = awaited_by(waits, waits)
    hidden = awaited.intersection(unseen)
    if idle := {rank for rank in awaited - hidden if not graph.pending.get(rank)}:
        return _absent(graph, waits, idle | _stuck_behind(graph, waits) - hidden)
    if hidden:
        return HangVerdict(
            text=f"the job waits for {ranks_in_words(hidden)}, of which nothing is known here"
        )
    if mismatch := _first_mismatch(graph, _MOSTLY_ONE_SIZE):
        return mismatch
    if deadlocked := in_cycles(in_order := graph.waits_in_order(in_batches=True)):
        return _deadlock(graph, in_order, deadlocked)
    if behind := _stuck_behind(graph, waits):
        return _absent(graph, waits, behind)
    return _all_there(graph)


def last_odd_size(own: RankCalls) -> IssuedCall | None:
    """One of its last calls, if that must have the size of its peers' and had a new one."""
    odd, last = own.odd_size, ((call.channel, call.number) for call in own.calls[-_LAST_CALLS:])
    is_last = odd and (odd.channel, odd.number) in last
    return odd if odd and is_last and odd.name in _ALWAYS_ONE_SIZE | POINT_TO_POINT else None


def odd_size_text(rank: int, call: IssuedCall) -> str:
    verb = "expects" if call.name == "recv" else "sends"
    amount = f"{call.elements:,} elements" if call.elements else f"{call.bytes:,} bytes"
    return f"rank {rank} {verb} {amount} in {_label(call)}, a size that it never had before"


def _are(ranks: Collection[int]) -> str:
    return "are" if len(ranks) > 1 else "is"


def _label(call: IssuedCall, is_numbered: bool = True) -> str:
    name = _SPELLED.get(call.name, call.name)
    return f"{name} #{call.number}" if is_numbered and call.name not in POINT_TO_POINT else name


def _stuck_behind(graph: WaitGraph, waits: Waits) -> set[int]:
    """Those that most of a group waits for, and that wait for nobody but who waits for them."""
    all_waits = {wait for own in waits.values() for wait in own}
    missed = set[int]().union(*{wait.absent for wait in all_waits if graph.is_outnumbered(wait)})

    in_order = functools.cache(lambda: graph.waits_in_order(in_batches=False))

    def is_origin(rank: int) -> bool:
        own = waits.get(rank, []) + (in_order()[rank] if graph.pending.get(rank) else [])
        return all(
            wait.call.name in POINT_TO_POINT
            and wait.absent.isdisjoint(missed)
            and rank in awaited_by(waits, wait.absent)
            for wait in own
        )

    return set(filter(is_origin, missed))


def _missed_call(graph: WaitGraph, waits: Waits, absent: int) -> tuple[list[int], str]:
    """The first call that waits for this rank in the largest group, and the ranks in it."""
    present = defaultdict[tuple[str, int], dict[int, IssuedCall]](dict)
    for rank, own in waits.items():
        for call in (wait.call for wait in own if absent in wait.absent):
            present[call.channel, call.number][rank] = call
    first = max(present.values(), key=len)
    call = next(iter(first.values()))
    return sorted(first), _label(call, call.channel not in graph.uncounted)


def _absent(graph: WaitGraph, waits: Waits, origins: set[int]) -> HangVerdict:
    culprits = tuple(sorted(origins))
    calls = (_missed_call(graph, waits, rank) for rank in culprits[:_MOST_DESCRIBED])
    waited_in = tuple(f"{ranks_in_words(ranks)} {_are(ranks)} in {call}" for ranks, call in calls)
    return HangVerdict(ABSENT, culprits, waited_in=waited_in)


def _deadlock(graph: WaitGraph, waits: Waits, deadlocked: set[int]) -> HangVerdict:
    """A rank that has skipped a call is ahead, so the one that is missed most can be innocent."""
    strayed = {rank for rank, own in graph.ranks.items() if own.has_left_its_order}
    odd = strayed & deadlocked if 2 * len(strayed) <= len(graph.ranks) else set()
    if not odd:
        own_waits = {wait for rank in deadlocked for wait in waits[rank]}
        missed = {wait.absent for wait in own_waits if graph.is_outnumbered(wait)}
        odd = deadlocked & set[int]().union(*missed)
    first = min(odd or deadlocked)
    others, call = _missed_call(graph, waits, first)
    own = _label(own_call := waits[first][0].call, is_numbered=False)
    if call.partition(" ")[0] == own:
        own += f" with {ranks_in_words(graph.members(own_call.channel) - {first})}"
        call += " of another group"
    text = f"rank {first} is in {own}, while {list_text(others)} {_are(others)} in {call}"
    if not odd or odd == deadlocked:
        return HangVerdict(ORDER, text=text + _UNDECIDED, suspects=tuple(sorted(deadlocked)))
    if rest := odd - {first}:
        text += f"; {ranks_in_words(rest)} {_are(rest)} out of order too"
    return HangVerdict(ORDER, tuple(sorted(odd)), text)


def _first_mismatch(graph: WaitGraph, of_one_size: Collection[str]) -> HangVerdict | None:
    """Every later call of that channel may differ too, on ranks that did nothing wrong."""
    by_number = defaultdict[tuple[str, int], dict[int, IssuedCall]](dict)
    for rank, calls in graph.calls.items():
        for call in calls:
            by_number[call.channel, call.number][rank] = call
    found: dict[str, HangVerdict] = {}
    for (channel, _), by_rank in sorted(by_number.items()):
        if channel not in found and (sides := _sides(graph, by_rank, of_one_size)):
            found[channel] = _mismatch(graph, by_rank, sides)
    return max(found.values(), key=lambda verdict: bool(verdict.culprits), default=None)


def _sides(
    graph: WaitGraph, calls: dict[int, IssuedCall], of_one_size: Collection[str]
) -> list[list[int]]:
    """The ranks that agree with each other, the fewest first. Empty if all agree."""
    some = next(iter(calls.values()))
    is_pair = some.name in POINT_TO_POINT
    # With no counts, calls are paired by guess. On a channel, gloo has only those of one name.
    is_gloo = some.channel.startswith(GLOO)
    if some.channel in graph.uncounted and not (is_gloo or is_pair):
        return []
    compares_sizes = all(call.name in of_one_size and call.bytes for call in calls.values())
    are_done = [call.is_done for call in calls.values()]
    if (is_pair and any(are_done)) or (is_gloo and all(are_done)):
        return []
    sides = defaultdict[tuple[str, int], list[int]](list)
    for rank, call in calls.items():
        sides["" if is_pair else call.name, call.bytes * compares_sizes].append(rank)
    if len(sides) < 2 or (is_gloo and _are_only_swapped(graph, calls)):
        return []
    return sorted(sides.values(), key=len)


def _are_only_swapped(graph: WaitGraph, calls: dict[int, IssuedCall]) -> bool:
    """Gloo's threads can begin calls in any order, so a few numbers on, the sizes agree again."""
    some = next(iter(calls.values()))
    sizes = [
        {call.number: call.bytes for call in graph.calls[rank] if call.channel == some.channel}
        for rank in calls
    ]
    return any(
        len({tuple(sorted(own.get(at, 0) for at in range(first, last + 1))) for own in sizes}) == 1
        for first in range(some.number - _SWAPPED, some.number + 1)
        for last in range(some.number, some.number + _SWAPPED + 1)
    )


def _odd_sides(graph: WaitGraph, calls: dict[int, IssuedCall], sides: list[list[int]]) -> list[int]:
    """All but the largest side, or in a tie those that have departed from their own habits."""
    if len(sides[-1]) > len(sides[-2]):
        return sorted(rank for side in sides[:-1] for rank in side)

    def has_odd_size(rank: int) -> bool:
        odd, call = graph.ranks[rank].odd_size, calls[rank]
        return bool(odd and (odd.channel, odd.bytes) == (call.channel, call.bytes))

    for has_departed in (has_odd_size, lambda rank: graph.ranks[rank].has_left_its_order):
        odd = [side for side in sides if all(map(has_departed, side))]
        if len(odd) == len(sides) - 1:
            return sorted(rank for side in odd for rank in side)
    return []


def _mismatch(
    graph: WaitGraph, calls: dict[int, IssuedCall], sides: list[list[int]]
) -> HangVerdict:
    odd = _odd_sides(graph, calls, sides)
    first = next(side for side in sides if not odd or side[0] in odd)
    others = next(side for side in reversed(sides) if side is not first and side[0] not in odd)
    own, usual = calls[first[0]], calls[others[0]]
    label = _label(usual, usual.channel not in graph.uncounted)
    if own.name == usual.name or own.name in POINT_TO_POINT:
        fault, text = SIZE, ", ".join(_sizes_in_words(first, own, others, usual, label))
    else:
        own_label = _label(own, is_numbered=False)
        fault, text = ORDER, f"{ranks_in_words(first)} {_are(first)} in {own_label}"
        text += f", while {list_text(others)} {_are(others)} in {label}"
    if odd:
        return HangVerdict(fault, tuple(odd), text)
    return HangVerdict(fault, text=text + _UNDECIDED, suspects=tuple(sorted(calls)))


def _sizes_in_words(
    odd: list[int], own: IssuedCall, others: list[int], usual: IssuedCall, label: str
) -> Iterator[str]:
    in_elements = own.elements != usual.elements
    unit = "elements" if in_elements else "bytes"
    amount, other = (call.elements if in_elements else call.bytes for call in (own, usual))
    verbs = [("expect" if call.name == "recv" else "send") for call in (own, usual)]
    begin = f"{ranks_in_words(odd)} {verbs[0]}{'s' * (len(odd) == 1)} {amount:,} {unit} and "
    if own.name in POINT_TO_POINT:
        yield f"{begin}{ranks_in_words(others)} {verbs[1]}s {other:,}"
    else:
        yield f"{begin}{'the others' if others[1:] else f'rank {others[0]} sends'} {other:,}"
        yield f"in {label}"


def _all_there(graph: WaitGraph) -> HangVerdict:
    present = defaultdict[tuple[str, int], list[int]](list)
    for rank, calls in graph.pending.items():
        for call in calls[:1]:
            present[call.channel, call.number].append(rank)
    for (channel, _), ranks in present.items():
        if len(ranks) > 1 and graph.members(channel) == set(ranks):
            label = _label(graph.pending[ranks[0]][0], channel not in graph.uncounted)
            return HangVerdict(
                text=f"{ranks_in_words(ranks)} have all come to {label}, and it does not end"
            )
    return HangVerdict()
