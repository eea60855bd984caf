"""Turns Flight Recorder dumps into the calls that a verdict on a hang needs. No I/O."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping

from msgspec import structs

from ...stream.analysis.ranks.collective_names import ELEMENT_BYTES
from ...stream.analysis.stops.habits import Habits
from ...stream.analysis.tables.classify import POINT_TO_POINT, SYNCHRONISING, collective_name
from ...stream.model.calls import IssuedCall, Members, RankCalls
from .dump_files import MOST_RANKS, Dump, Entry

_PEERS = re.compile(r":(send|recv) ([0-9]{1,5})(?:->|<-)([0-9]{1,5})\Z")
_DEFAULT_GROUP = "0"
_NEAR = 64  # a group's status can also be the number of a send, which is then far off


@functools.lru_cache(256)
def _listed(text: str) -> tuple[int, ...]:
    return tuple(rank for rank in map(int, re.findall("[0-9]{1,9}", text)) if rank < MOST_RANKS)


def world_size_of(dumps: Mapping[int, Dump]) -> int:
    groups = {str(group.ranks) for dump in dumps.values() for group in dump.pg_config.values()}
    return 1 + max([*dumps, *(max(_listed(text), default=0) for text in groups)])


def is_done(entry: Entry) -> bool:
    """Gloo only retires its entries. NCCL also retires one that has timed out."""
    return entry.state == "completed" or (entry.retired and entry.profiling_name.startswith("gloo"))


class _Reader:
    def __init__(self, rank: int, dump: Dump, world_size: int) -> None:
        self._rank, self._dump, self._world_size = rank, dump, world_size
        self._members: dict[str, Members] = {}
        self._record_ids = {entry.record_id for entry in dump.entries}
        self._group = functools.cache(self._read_group)

    def _read_group(self, name: str) -> tuple[str, tuple[int, ...]]:
        """Its channel and its ranks. Gloo lists none, and disjoint groups can share a name."""
        config = self._dump.pg_config.get(name)
        ranks = _listed(str(config.ranks)) if config else ()
        if name == _DEFAULT_GROUP:
            ranks = tuple(range(self._world_size))
        channel = f"group {name} from {min(ranks, default='')}"
        self._members[channel] = Members(len(ranks), ranks)
        return channel, ranks

    def _call(self, entry: Entry, has_ended: bool) -> IssuedCall:
        channel, ranks = self._group(entry.process_group[0])
        name = collective_name[entry.profiling_name.partition(" ")[0]]
        if peers := _PEERS.search(entry.profiling_name):  # by their places in the group
            peer = ranks[int(peers[3])] if int(peers[3]) < len(ranks) else int(peers[3])
            ends = (self._rank, peer) if name == "send" else (peer, self._rank)
            channel += f" {ends[0]}>{ends[1]}"
            self._members[channel] = Members(2, ends)
        counts = [min(math.prod(shape), 1 << 48) for shape in entry.shapes()]
        widths = (ELEMENT_BYTES.get(dtype, 1) for dtype in entry.dtypes())
        size = sum(count * width for count, width in zip(counts, widths, strict=False))
        return IssuedCall(channel, entry.collective_seq_id, name, sum(counts), size, has_ended)

    def _calls_backwards(self) -> Iterator[IssuedCall]:
        """The members of a batch never complete. The entry that closes it does."""
        batches: dict[tuple[str, int], bool] = {}
        past: set[str] = set()  # groups that have completed a later collective
        for entry in reversed(self._dump.entries):
            group, has_ended = entry.process_group[0], is_done(entry)
            batch = group, entry.p2p_seq_id
            if entry.profiling_name.endswith(":coalesced"):
                batches[batch] = has_ended
            elif _PEERS.search(entry.profiling_name):
                batches.setdefault(batch, has_ended or self._closing_is_left_out(entry))
                yield self._call(entry, has_ended or batches[batch])
                continue
            else:
                yield self._call(entry, has_ended or group in past)
            if has_ended and not entry.profiling_name.startswith("gloo"):
                past.add(group)

    def _closing_is_left_out(self, last: Entry) -> bool:
        """Of a dump that has only the entries which are not complete."""
        status = self._dump.pg_status.get(last.pg_id)
        is_past = status and 0 < last.p2p_seq_id <= status.last_completed_collective
        return bool(is_past) and last.record_id + 1 not in self._record_ids

    def _counts_batches(self) -> set[str]:
        """Groups whose count of collectives also rises with sends, as in torch 2.4 and 2.5."""
        return {
            entry.process_group[0]
            for before, entry in itertools.pairwise(self._dump.entries)
            if _PEERS.search(entry.profiling_name)
            and (before.record_id + 1, before.process_group)
            == (entry.record_id, entry.process_group)
            and entry.collective_seq_id > before.collective_seq_id
        }

    def read(self) -> RankCalls:
        calls, habits, uncounted = (
            [*self._calls_backwards()][::-1],
            Habits(),
            self._counts_batches(),
        )
        counts = {entry.process_group[0]: entry.collective_seq_id for entry in self._dump.entries}
        issued = {
            self._group(name)[0]: None if name in uncounted else count
            for name, count in counts.items()
        }
        for call in calls:
            habits.add(call)
            if call.name in POINT_TO_POINT:  # they are numbered by group, and not by peer
                issued[call.channel] = None
        return RankCalls(calls, issued, self._members, habits.has_left_its_order, habits.odd_size)

    def statuses(self) -> dict[str, int]:
        """Both the names and the ids of groups rise in the order in which they were made."""
        dump = self._dump
        if len(dump.pg_config) != len(dump.pg_status) or not all(
            map(str.isdecimal, dump.pg_config)
        ):
            return {}
        names = dict(zip(sorted(dump.pg_status), sorted(dump.pg_config, key=int), strict=True))
        if any(names.get(entry.pg_id) != entry.process_group[0] for entry in dump.entries):
            return {}
        return {
            self._group(name)[0]: dump.pg_status[at].last_enqueued_collective
            for at, name in names.items()
        }


def calls_in(dumps: Mapping[int, Dump], world_size: int) -> dict[int, RankCalls]:
    readers = {rank: _Reader(rank, dump, world_size) for rank, dump in dumps.items()}
    ranks = {rank: reader.read() for rank, reader in readers.items()}
    latest: dict[str, int] = {}
    for own in ranks.values():
        latest |= {name: max(count or 0, latest.get(name, 0)) for name, count in own.issued.items()}
    # A dump may have only the entries that are under way, and so none of a group.
    for rank, own in ranks.items():
        for channel, number in readers[rank].statuses().items():
            if channel in latest and number >= 0 and abs(number - latest[channel]) <= _NEAR:
                own.issued.setdefault(channel, number)
    ranks = _with_failed_calls(ranks)
    done = _done_anywhere(ranks)
    return {rank: _without_stale(own, done) for rank, own in ranks.items()}


def _with_failed_calls(ranks: Mapping[int, RankCalls]) -> dict[int, RankCalls]:
    """Gloo retires a call that has timed out. None can have ended that a member never issued."""
    least: dict[str, int] = {}
    for own in ranks.values():
        counted = ((name, count) for name, count in own.issued.items() if count is not None)
        least |= {name: min(count, least.get(name, count)) for name, count in counted}
    found = {}
    for rank, own in ranks.items():
        calls = list(own.calls)
        for at, call in enumerate(calls):
            if call.name in SYNCHRONISING and call.number > least.get(call.channel, call.number):
                calls[at] = structs.replace(call, is_done=False)
        found[rank] = structs.replace(own, calls=calls)
    return found


def _done_anywhere(ranks: Mapping[int, RankCalls]) -> dict[str, int]:
    done: dict[str, int] = {}
    for own in ranks.values():
        pending = {call.channel: call.number for call in reversed(own.calls) if not call.is_done}
        for channel, count in own.issued.items():
            if count:
                done[channel] = max(done.get(channel, 0), pending.get(channel, count + 1) - 1)
    return done


def _without_stale(own: RankCalls, done: Mapping[str, int]) -> RankCalls:
    """After an error of its GPU, a rank no longer notices that its calls complete."""
    stale = (
        at
        for at, call in enumerate(own.calls)
        if not call.is_done
        and call.name in SYNCHRONISING
        and call.number <= done.get(call.channel, 0)
    )
    last = max(stale, default=0)
    earlier = [
        structs.replace(call, is_done=True) if call.name in POINT_TO_POINT else call
        for call in own.calls[:last]
    ]
    return structs.replace(own, calls=earlier + own.calls[last:])
