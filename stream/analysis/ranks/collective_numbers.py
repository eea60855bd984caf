"""Numbers one rank's collectives, so that they can be matched with those of the others."""

from typing import Any

from ...model.digest import CollectiveCall, Digest, Order
from ...model.process import Process
from ...model.rows import NO_ROWS, Rows
from ...model.sampling import is_sampled
from ..tables.classify import GLOO_WAIT, POINT_TO_POINT, Role, collective_name
from .channels import GLOO, GLOO_THREADS, gloo_channel, identities

MAX_HELD = 1 << 14
MAX_GROUPS = 256
_SEVERAL_LANES_NS = 60 * 10**9  # how long a further stream or thread is remembered
_OF_A_CALL = "end_ns", "name", "tid", "metadata"
# As PyTorch's word for a call, "sendrecv" is a batch of these. A kernel of that name may be more.
_BETWEEN_PEERS = POINT_TO_POINT | {"sendrecv"}


def _listed(rows: Rows, *names: str) -> list[tuple[Any, ...]]:
    rows = rows.only("start_ns", *names)
    rows = rows.take(rows["start_ns"].argsort(kind="stable"))
    return list(zip(*(rows[name].tolist() for name in ("start_ns", *names)), strict=True))


class CollectiveNumbers:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._kernels = self._ranges = NO_ROWS  # held until nothing earlier can come
        self._counts: dict[str, int] = {}
        self._issue_count = 0
        self._lanes: dict[str, dict[int, int]] = {}  # when each last ran a call of no known group
        self._entered: dict[str, CollectiveCall] = {}
        self._order = Order.COUNTED
        # Then the ops that ask for collectives are not all seen, and gloo's ranges are counted.
        self._is_sampled = False
        self._range_count, self._last_range = 0, (0, "")  # of gloo, while those ops are counted

    def note_drop(self) -> None:
        self._order = Order.AFTER_DROP

    def add(self, kernels: Rows, ranges: Rows, spans: Rows, parts: list[Rows]) -> None:
        """`spans` have a `role`; `parts` are the same activities with all their columns."""
        self._kernels = Rows.concat([self._kernels, kernels])
        if not self._is_sampled and any(map(is_sampled, parts)):
            self._count_ranges_from_now()
        if not len(spans):
            return
        self._ranges = Rows.concat([self._ranges, ranges])
        for start_ns, name in () if self._is_sampled else _listed(ranges, "name"):
            if name not in POINT_TO_POINT:
                self._range_count, self._last_range = self._range_count + 1, (start_ns, name)
        counted = ranges if self._is_sampled else spans.where(spans["role"] == Role.ISSUE.value)
        for start_ns, op in _listed(counted, "name"):
            if (name := collective_name[op]) not in POINT_TO_POINT:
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
            group, size, number, name, *_ = identities[members]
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
        running = open_spans.where(open_spans["role"] == Role.GLOO.value)
        running = running.where(running["name"] != GLOO_WAIT)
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

    def _number_kernels(self, digest: Digest, kernels: Rows) -> None:
        for start_ns, end_ns, name, stream, members in _listed(kernels, *_OF_A_CALL):
            group, size, number, called, *_ = identities[members]
            if name in POINT_TO_POINT or called in _BETWEEN_PEERS:
                continue
            order: int = Order.GIVEN if group and number >= 0 else self._order
            if not group:
                order = self._order_on(stream, start_ns, "nccl", 1)
            number = number if order == Order.GIVEN else self._count(group)
            size = size or self._process.world_size or 0
            digest.collectives.append(
                CollectiveCall(group, size, number, name, start_ns, end_ns, order)
            )

    def _number_ranges(self, digest: Digest, ranges: Rows) -> None:
        for start_ns, end_ns, name, tid, members in _listed(ranges, *_OF_A_CALL):
            if name not in POINT_TO_POINT:
                group, size, *_ = identities[members]
                order = self._order if group else self._order_on(tid, start_ns, GLOO, GLOO_THREADS)
                channel, size = gloo_channel(group, name), size or self._process.world_size or 0
                call = channel, size, self._count(channel), name, start_ns, end_ns, order
                digest.collectives.append(CollectiveCall(*call))

    def _order_on(self, lane: int, at_ns: int, backend: str, lanes_of_a_group: int) -> int:
        """For a call that names no group. Each group has streams or threads of its own."""
        since_ns, known = at_ns - _SEVERAL_LANES_NS, self._lanes.get(backend, {})
        lanes = self._lanes[backend] = {key: at for key, at in known.items() if at > since_ns}
        lanes[lane] = at_ns
        return Order.SEVERAL_GROUPS if len(lanes) > lanes_of_a_group else self._order

    def _count(self, group: str) -> int:
        if group not in self._counts and len(self._counts) >= MAX_GROUPS:
            self._counts.clear()
            self.note_drop()
        self._counts[group] = self._counts.get(group, 0) + 1
        return self._counts[group]
