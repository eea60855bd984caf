"""Numbers one rank's collectives, so that they can be matched with those of the others."""

from collections import deque
from typing import Any

from ...columns.memo import Memo
from ...model.catalog import CAPTURE_FIELD
from ...model.digest import CollectiveCall, Digest, Order
from ...model.metadata import decode_metadata, whole
from ...model.process import Process
from ...model.rows import NO_ROWS, Rows
from ...model.sampling import is_sampled
from ..tables.classify import POINT_TO_POINT, Role, collective_name

MAX_HELD = 1 << 14
MAX_GROUPS = 256
IN_GRAPH = " in a graph"  # ends the group of calls that no PyTorch can number
_SEVERAL_STREAMS_NS = 60 * 10**9  # how long a second stream is remembered
_ORPHAN_NS = 10**9
# As PyTorch's word for a call, "sendrecv" is a batch of these. A kernel of that name may be more.
_BETWEEN_PEERS = POINT_TO_POINT | {"sendrecv"}


def _identify(members: bytes) -> tuple[str, int, int, str]:
    """The group, its size, the sequence number or -1, and the collective."""
    values = decode_metadata(members)
    group = ""
    if "Process Group Name" in values:  # disjoint groups can share a name
        group = f"{values['Process Group Name']} {values.get('Process Group Ranks', '')}"[:256]
        group += IN_GRAPH * (CAPTURE_FIELD in values)
    name = collective_name[str(values.get("Collective name"))]
    return group, whole(values, "Group size"), whole(values, "Seq", -1), name


_identities = Memo(_identify, limit=1024)


def _listed(rows: Rows, *names: str) -> list[tuple[Any, ...]]:
    rows = rows.only("start_ns", *names)
    rows = rows.take(rows["start_ns"].argsort(kind="stable"))
    return list(zip(*(rows[name].tolist() for name in ("start_ns", *names)), strict=True))


class CollectiveNumbers:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._kernels = self._ranges = NO_ROWS  # held until nothing earlier can come
        self._issued: dict[str, deque[int]] = {}
        self._counts: dict[str, int] = {}
        self._issue_count = 0
        self._streams: dict[int, int] = {}  # when each last ran a collective of no known group
        self._entered: dict[str, CollectiveCall] = {}
        self._order = Order.COUNTED
        # Then the ops that ask for collectives are not all seen, and gloo's ranges are counted.
        self._is_sampled = False
        self._range_count, self._last_range = 0, (0, "")  # of gloo, while those ops are counted

    def note_drop(self) -> None:
        self._order, self._issued = Order.AFTER_DROP, {}

    def add(self, kernels: Rows, spans: Rows, parts: list[Rows]) -> None:
        """`spans` have a `role`; `parts` are the same activities with all their columns."""
        self._kernels = Rows.concat([self._kernels, kernels])
        if not self._is_sampled and any(map(is_sampled, parts)):
            self._count_ranges_from_now()
        if not len(spans):
            return
        ranges = spans.where(spans["role"] == Role.GLOO.value)
        self._ranges = Rows.concat([self._ranges, ranges])
        for start_ns, span in () if self._is_sampled else _listed(ranges, "name"):
            if (name := collective_name[span]) not in POINT_TO_POINT:
                self._range_count, self._last_range = self._range_count + 1, (start_ns, name)
        counted = Role.GLOO if self._is_sampled else Role.ISSUE
        for start_ns, op in _listed(spans.where(spans["role"] == counted), "name"):
            if (name := collective_name[op]) not in POINT_TO_POINT:
                if not self._is_sampled:
                    self._issued.setdefault(name, deque(maxlen=MAX_HELD)).append(start_ns)
                self._issue_count += 1
                self._enter("", 0, self._issue_count, name, start_ns, self._order)
        if (spans["role"] == Role.RECORD.value).any():
            for part in parts:
                self._note_records(part)

    def _count_ranges_from_now(self) -> None:
        """Ranks begin to be sampled at different calls, so a count of ops would differ for good."""
        self._is_sampled, self._issue_count = True, self._range_count
        self._entered.pop("", None)
        if self._range_count:
            start_ns, name = self._last_range
            self._enter("", 0, self._range_count, name, start_ns, self._order)

    def _note_records(self, rows: Rows) -> None:
        records = rows.only("start_ns", "metadata").where(rows["name"] == "record_param_comms")
        for start_ns, members in _listed(records, "metadata"):
            group, size, number, name = _identities[members]
            if group and number >= 0 and name not in {*_BETWEEN_PEERS, "other"}:
                self._enter(group, size, number, name, start_ns, Order.GIVEN)

    def _enter(self, group: str, size: int, number: int, name: str, at_ns: int, order: int) -> None:
        if group in self._entered or len(self._entered) < MAX_GROUPS:
            size = size or self._process.world_size or 0
            self._entered[group] = CollectiveCall(group, size, number, name, at_ns, at_ns, order)

    def number(self, digest: Digest, settled_ns: int, open_spans: Rows) -> None:
        digest.entered = dict(self._entered)
        if len(kernels := self._kernels):
            ready = kernels["start_ns"] < settled_ns
            ready[:-MAX_HELD] = True
            self._kernels = kernels.where(~ready)
            self._number_kernels(digest, kernels.where(ready))
        # Worker threads end their ranges in any order.
        running = (
            open_spans.where(open_spans["role"] == Role.GLOO.value) if len(open_spans) else NO_ROWS
        )
        number, size = self._issue_count, self._process.world_size or 0
        for start_ns, span in _listed(running, "name") if self._is_sampled else ():
            if (name := collective_name[span]) not in POINT_TO_POINT:
                number += 1
                call = CollectiveCall("", size, number, name, start_ns, start_ns, self._order)
                digest.entered[""] = call
        before_ns = int(running["start_ns"].min(initial=settled_ns))
        if len(ranges := self._ranges):
            ready = ranges["start_ns"] < before_ns
            ready[:-MAX_HELD] = True
            self._ranges = ranges.where(~ready)
            self._number_ranges(digest, ranges.where(ready))
        if not len(running) and not len(self._ranges):
            for issued in self._issued.values():  # those went to NCCL
                while issued and issued[0] < settled_ns - _ORPHAN_NS:
                    issued.popleft()

    def _number_kernels(self, digest: Digest, kernels: Rows) -> None:
        for start_ns, end_ns, name, stream, members in _listed(
            kernels, "end_ns", "name", "tid", "metadata"
        ):
            group, size, number, called = _identities[members]
            if name in POINT_TO_POINT or called in _BETWEEN_PEERS:
                continue
            order = Order.GIVEN if group and number >= 0 else self._order
            if not group:
                since_ns = start_ns - _SEVERAL_STREAMS_NS
                self._streams = {key: at for key, at in self._streams.items() if at > since_ns}
                self._streams[stream] = start_ns
                order = Order.SEVERAL_GROUPS if len(self._streams) > 1 else order
            number = number if order == Order.GIVEN else self._count(group)
            size = size or self._process.world_size or 0
            digest.collectives.append(
                CollectiveCall(group, size, number, name, start_ns, end_ns, order)
            )

    def _number_ranges(self, digest: Digest, ranges: Rows) -> None:
        found = []
        for start_ns, end_ns, span in _listed(ranges, "end_ns", "name"):
            if (name := collective_name[span]) not in POINT_TO_POINT:
                issued = self._issued.get(name)
                issued_ns = issued.popleft() if issued and issued[0] <= start_ns else start_ns
                found.append((issued_ns, name, start_ns, end_ns))
        size = self._process.world_size or 0
        for _, name, start_ns, end_ns in sorted(found):
            number = self._count("gloo")
            digest.collectives.append(
                CollectiveCall("gloo", size, number, name, start_ns, end_ns, self._order)
            )

    def _count(self, group: str) -> int:
        if group not in self._counts and len(self._counts) >= MAX_GROUPS:
            self._counts.clear()
            self.note_drop()
        self._counts[group] = self._counts.get(group, 0) + 1
        return self._counts[group]
