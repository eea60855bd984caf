"""Numbers one rank's collectives, so that they can be matched with those of the others."""

from typing import Any

from ...model.digest import CollectiveCall, Digest, Order
from ...model.process import Process
from ...model.rows import NO_ROWS, Rows
from ..tables.classify import GLOO_WAIT, POINT_TO_POINT, Role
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
        self._lanes: dict[str, dict[int, int]] = {}  # when each last ran a call of no known group
        self._order = Order.COUNTED

    def note_drop(self) -> None:
        self._order = Order.AFTER_DROP

    def add(self, kernels: Rows, ranges: Rows) -> None:
        self._kernels = Rows.concat([self._kernels, kernels])
        self._ranges = Rows.concat([self._ranges, ranges])

    def number(self, digest: Digest, settled_ns: int, open_spans: Rows) -> None:
        if len(kernels := self._kernels):
            ready = kernels["start_ns"] < settled_ns
            ready[:-MAX_HELD] = True
            self._kernels = kernels.where(~ready)
            self._number_kernels(digest, kernels.where(ready))
        # Worker threads end their ranges in any order.
        running = open_spans.where(open_spans["role"] == Role.GLOO.value)
        running = running.where(running["name"] != GLOO_WAIT)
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
