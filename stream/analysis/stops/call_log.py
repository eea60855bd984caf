"""Follows the calls that one rank issues, in order to say where it stands once it has stalled."""

import json
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import structs

from ...columns.memo import Memo, of_distinct
from ...model.calls import MAX_CHANNELS, IssuedCall, Members, RankCalls
from ...model.kinds import SPANS
from ...model.metadata import UNFINISHED
from ...model.process import Process
from ...model.rows import FOREVER, NO_ROWS, Rows
from ..ranks.channels import IN_GRAPH, Identity, gloo_channel, identities
from ..ranks.collective_names import gloo_calls
from ..tables.classify import GLOO_WAIT, POINT_TO_POINT, Role
from ..tables.sums import Sums
from .habits import Habits

_MOST_PENDING, _MOST_DONE, _MOST_HELD = 256, 32, 1 << 12
_RECORD = "record_param_comms"
_COLUMNS = "start_ns", "end_ns", "name", "metadata"
_IDLE_GPU_NS = 500_000_000  # with less lag than this, no kernel is stuck
# Gloo ends the calls that are under way when it gives up on one.
_FAILING_NS, _MOST_FAILING = 10**9, 32


class _Logged(NamedTuple):
    start_ns: int
    end_ns: int | None  # None on a GPU, where a later kernel of its channel tells that it is done
    call: IssuedCall


def _ranks_in(group: str) -> tuple[int, ...]:
    """Empty if the list in its name is cut short."""
    try:
        listed = json.loads(group[group.index(" [") :])
    except ValueError:
        return ()
    return tuple(rank for rank in listed if type(rank) is int and 0 <= rank < 1 << 31)


_listed_ranks = Memo(_ranks_in, limit=1024)


class CallLog:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._log: deque[_Logged] = deque(maxlen=_MOST_HELD)
        self._issued: dict[str, int] = {}
        self._members: dict[str, Members] = {}
        self._sequenced: set[str] = set()  # channels whose numbers are PyTorch's own
        self._nameless: set[str] = set()  # whose counts several groups may share
        self._finished_ns: dict[str, int] = {}  # the launch of each channel's latest kernel
        self._habits = Habits()
        self._launches = np.empty(0, np.int64)  # when NCCL's latest annotations began
        self._open = NO_ROWS
        self._has_missed_some = False
        self._active_ns = 0
        self._told: tuple[object, RankCalls] | None = None

    def note_drop(self) -> None:
        self._has_missed_some = True

    def note_open(self, spans: Rows) -> None:
        self._open = spans

    def add(self, sums: Sums, parts: list[Rows]) -> None:
        issued = [(*own, True) for own in _ended(sums.gloo)]
        if len(sums.spans) and (sums.spans["role"] == Role.RECORD.value).any():
            issued += [(*own, False) for own in self._launching_records(sums, parts)]
        if issued and len(self._open):  # one may have ended in the last shipment of all
            ended = np.isin(self._open["start_ns"], [start_ns for start_ns, *_ in issued])
            self._open = self._open.where(~ended)
        for start_ns, end_ns, name, members, is_gloo in sorted(issued):
            for call in self._number(identities[members], name, is_gloo, self._issued):
                self._log.append(_Logged(start_ns, end_ns if is_gloo else None, call))
                self._habits.add(call)
            self._active_ns = max(self._active_ns, end_ns)
        for launch_ns, members in sums.communication.tuples("launch_ns", "metadata"):
            for channel, *_ in self._channels(identities[members], "", is_gloo=False):
                if channel in self._issued:
                    self._finished_ns[channel] = max(self._finished_ns.get(channel, 0), launch_ns)

    def _launching_records(
        self, sums: Sums, parts: list[Rows]
    ) -> Iterator[tuple[int, int, str, bytes]]:
        """Others only set up, wait or fill a batch, and under a budget those go unseen."""
        spans = sums.annotations
        is_nccl = of_distinct(spans.held("name"), lambda name: name.startswith("nccl:"), np.bool_)
        self._launches = np.sort(np.append(self._launches[-16:], spans["start_ns"][is_nccl]))
        for part in parts:
            is_record = of_distinct(part.held("name"), _RECORD.__eq__, np.bool_)
            records = part.pick(is_record & part.is_kind(SPANS), *_COLUMNS)
            first = self._launches.searchsorted(records["start_ns"])
            last = self._launches.searchsorted(records["end_ns"], side="right")
            yield from _ended(records.where(first < last))

    def _channels(
        self, identity: Identity, name: str, is_gloo: bool
    ) -> Iterator[tuple[str, str, Members]]:
        """Each with the name of the call on it."""
        group, rank = identity.group.removesuffix(IN_GRAPH), self._process.rank
        name = name if is_gloo else identity.name
        for direction, peer in identity.repeats or identity.peers:
            ends = (rank, peer) if direction == "send" else (peer, rank)
            channel = f"{group} {ends[0]}>{ends[1]}"
            yield gloo_channel(channel, "") if is_gloo else channel, direction, Members(2, ends)
        if identity.peers or name == "other":
            return
        channel = gloo_channel(group, name) if is_gloo else group
        if name in POINT_TO_POINT or name == "sendrecv":  # with whom is not known
            yield f"{channel} {rank}>", name, Members(1, (rank,))
        else:
            size = identity.size or self._process.world_size or 0
            yield channel, name, Members(size, _listed_ranks[group])

    def _number(
        self, identity: Identity, name: str, is_gloo: bool, issued: dict[str, int]
    ) -> Iterator[IssuedCall]:
        ends = list(self._channels(identity, name, is_gloo))
        for channel, called, members in ends:
            if channel not in self._members and len(self._members) >= MAX_CHANNELS:
                continue
            self._members[channel] = members
            issued[channel] = issued.get(channel, 0) + 1
            if identity.sequence >= 0 and called not in POINT_TO_POINT:
                issued[channel] = identity.sequence
                self._sequenced.add(channel)
            if not identity.group:
                self._nameless.add(channel)
            sizes = (identity.elements, identity.bytes) if len(ends) == 1 else (0, 0)
            yield IssuedCall(channel, issued[channel], called, *sizes)

    def is_stalled(self, now_ns: int, patience_ns: int) -> bool:
        """Whether it has had no call, or the same call, for that long."""
        since_ns = int(self._under_way()["start_ns"].min(initial=self._active_ns))
        return max(now_ns - since_ns, self._process.gpu_lag_ns) >= patience_ns

    def _under_way(self) -> Rows:
        """On gloo, a send or a receive that nobody awaits yet holds nothing up."""
        if not len(self._open):
            return NO_ROWS
        calls = gloo_calls([self._open])
        if not (self._open["name"] == GLOO_WAIT).any():
            return calls.where(~np.isin(calls["name"], list(POINT_TO_POINT)))
        return calls

    def standing(self, failed_ns: int | None = None) -> RankCalls:
        """`failed_ns` is when one of its calls has failed for good, if one has."""
        gpu_is_idle = self._process.gpu_status == "on" and self._process.gpu_lag_ns < _IDLE_GPU_NS
        latest = self._active_ns, max(self._finished_ns.values(), default=0)
        state = latest, [*self._open_calls()], len(self._under_way()), gpu_is_idle, failed_ns
        if not self._told or self._told[0] != state:
            self._told = state, self._standing(gpu_is_idle, failed_ns)
        return self._told[1]

    def _standing(self, gpu_is_idle: bool, failed_ns: int | None) -> RankCalls:
        issued, habits, calls = self._issued.copy(), self._habits.copy(), []
        failing_ns = min(failed_ns, self._active_ns) - _FAILING_NS if failed_ns else FOREVER
        for age, (start_ns, end_ns, call) in enumerate(self._log, -len(self._log)):
            if end_ns is None:
                is_done = gpu_is_idle or start_ns <= self._finished_ns.get(call.channel, 0)
                calls.append(structs.replace(call, is_done=is_done))
            else:
                has_failed = age >= -_MOST_FAILING and end_ns > failing_ns
                calls.append(structs.replace(call, is_done=not has_failed))
        awaited = set(self._under_way()["start_ns"].tolist())
        for start_ns, name, members, is_gloo in sorted(self._open_calls()):
            for call in self._number(identities[members], name, is_gloo, issued):
                habits.add(call)
                if not is_gloo or start_ns in awaited:
                    calls.append(call)
        calls = _shortened(calls)
        known = self._sequenced if self._has_missed_some else issued.keys() - self._nameless
        return RankCalls(
            calls,
            {channel: count if channel in known else None for channel, count in issued.items()},
            {call.channel: self._members[call.channel] for call in calls},
            habits.has_left_its_order,
            habits.odd_size,
        )

    def _open_calls(self) -> Iterator[tuple[int, str, bytes, bool]]:
        """NCCL's are open while it connects two ranks, or while its queue is full."""
        if len(spans := self._open):
            for calls in (gloo_calls([spans]), spans.where(spans["name"] == _RECORD)):
                for start_ns, name, members in calls.tuples("start_ns", "name", "metadata"):
                    yield start_ns, name, members, name != _RECORD


def _ended(rows: Rows) -> Iterator[tuple[int, int, str, bytes]]:
    return (row for row in rows.tuples(*_COLUMNS) if UNFINISHED not in row[-1])


def _shortened(calls: list[IssuedCall]) -> list[IssuedCall]:
    """The last that are done and the first that are not. A later record replaces its number's."""
    latest = {(call.channel, call.number): at for at, call in enumerate(calls)}
    done = [at for at in latest.values() if calls[at].is_done]
    pending = [at for at in latest.values() if not calls[at].is_done]
    return [calls[at] for at in sorted(done[-_MOST_DONE:] + pending[:_MOST_PENDING])]
