"""Links GPU work to the call that launched it, and that call to its op and annotation."""

import numpy as np

from ..columns.rings import GrowingIdTable
from ..columns.table import Array
from ..model.batch import Shipment
from ..model.kinds import CALLS, GPU_WORK, LINKED, SPANS, Kind
from ..model.rows import CAPTURED, FOREVER, NO_ROWS, NO_TIME, Rows
from .annotations import Annotations
from .collectives import Collectives

WAIT_NS = 5 * 10**9
# No process makes 2**32 CUDA calls in an hour. An older match is another call with the same id.
STALE_NS = 3600 * 10**9

# A correlation record is needed only until its call has come, which is in the same buffer or next.
_MOST_EXTERNALS, _EXTERNALS_KEPT_NS = 1 << 17, 200_000_000
# A process that is too busy for small tables to hold this gets larger ones. It is over a block.
_KEPT_NS = 1_500_000_000

_LAUNCHED = GPU_WORK | {Kind.CUDA_SYNC}
_LINKS = ("op_id", "op", "annotation_id", "annotation")
_HINTS = ("buffer", "orphan", "collective", "deadline_ns")


class Correlator:
    """The links of one process. Records may come in any order; each comes out exactly once.

    Calls and ops are retained by count, since a kernel can start long after its launch and one
    graph launch owns many kernels. A record that lacks something waits for it, up to `wait_ns`
    and up to `capacity` records, and then leaves with the links that are known.
    """

    def __init__(self, wait_ns: int = WAIT_NS, capacity: int = 1 << 17) -> None:
        self._wait_ns = wait_ns
        self._capacity = capacity
        self._ops = GrowingIdTable(2 * capacity, _KEPT_NS, "id", "name", spread=2)  # dense ids
        self._open_ops = NO_ROWS
        self._annotations = Annotations(capacity // 4)
        self._collectives = Collectives()
        most = min(4 * capacity, _MOST_EXTERNALS)
        self._externals = GrowingIdTable(
            most, _EXTERNALS_KEPT_NS, "correlation", "op_id", "deadline_ns"
        )
        self._launches = GrowingIdTable(
            capacity, _KEPT_NS, "correlation", "start_ns", "tid", *_LINKS
        )
        self._waiting_calls = NO_ROWS
        self._waiting_work = NO_ROWS
        self._watermark_ns = NO_TIME
        self._buffers_done = 0

    @property
    def waiting(self) -> int:
        return len(self._waiting_calls) + len(self._waiting_work)

    @property
    def earliest_waiting_ns(self) -> int:
        """When the oldest GPU work that is still held began."""
        return int(self._waiting_work["start_ns"].min()) if len(self._waiting_work) else FOREVER

    def feed(self, shipment: Shipment) -> Rows:
        """Take a shipment, and return every activity that is now as linked as it will be."""
        return Rows.concat(self.feed_apart(shipment))

    def feed_apart(self, shipment: Shipment) -> tuple[Rows, Rows, Rows]:
        """The same, as three parts: what needs no link, the calls, and what they launched."""
        before_ns, parts = self._watermark_ns, self._link(shipment)
        if shipment.process.origin.has_heartbeat and self._watermark_ns < before_ns:
            self._annotations.step_back(self._watermark_ns)
        return parts

    def _link(self, shipment: Shipment) -> tuple[Rows, Rows, Rows]:
        rows = shipment.rows
        others = rows.where(~rows.is_kind(LINKED))
        if shipment.may_launch:
            self._remember(others, shipment)
        if len(others) == len(rows) and not self.waiting:
            return others.without(*_HINTS), NO_ROWS, NO_ROWS
        rows = rows.replace(deadline_ns=np.full(len(rows), shipment.steady_ns + self._wait_ns))
        calls = Rows.concat([self._waiting_calls, rows.where(rows.is_kind(CALLS))])
        work = Rows.concat([self._waiting_work, rows.where(rows.is_kind(_LAUNCHED))])
        calls = self._link_calls(calls, shipment)
        work = self._collectives.carry(self._link_work(work, shipment))
        return others.without(*_HINTS), calls.without(*_HINTS), work.without(*_HINTS)

    def _remember(self, rows: Rows, shipment: Shipment) -> None:
        spans = rows.only("id", "name").where(rows.is_kind(SPANS) & (rows["id"] > 0))
        self._ops.add_at(spans, shipment.steady_ns)
        self._annotations.close(rows)
        self._collectives.remember(rows)
        self._collectives.remember(shipment.open_spans)
        expiry = np.full(len(shipment.externals), shipment.steady_ns + STALE_NS)
        self._externals.add_at(shipment.externals.replace(deadline_ns=expiry), shipment.steady_ns)
        if shipment.watermark_ns is not None:
            self._watermark_ns = shipment.watermark_ns
            self._buffers_done = shipment.buffers_done
            self._annotations.set_open(shipment.open_spans)
            self._open_ops = shipment.open_spans.take(shipment.open_spans["id"].argsort())

    def _link_calls(self, calls: Rows, shipment: Shipment) -> Rows:
        if not len(calls):
            return calls
        op_ids = self._op_ids(calls, shipment.steady_ns)
        # A correlation record precedes its call's. Once every earlier buffer is in and none came,
        # the call has no op and need not wait.
        knows_op = (op_ids != 0) | (calls["buffer"] < self._buffers_done)
        # A collector takes its calls before its watermark, even if the clock then says otherwise.
        is_vouched = shipment.process.origin.has_heartbeat and shipment.watermark_ns is not None
        ready = knows_op & (is_vouched or calls["start_ns"] < self._watermark_ns)
        ready = self._or_out_of_time(ready, calls, shipment)
        calls = calls.replace(op_id=op_ids)
        self._waiting_calls, calls = _copy_of(calls, ~ready), calls.where(ready)
        if not len(calls):
            return calls
        calls = self._annotations.annotate(self._name_ops(calls))
        # A driver call inside a runtime call shares its id. The outer one is the launch.
        is_driver = calls["kind"] == Kind.CUDA_DRIVER.value
        launches = calls.only("correlation", "start_ns", "tid", *_LINKS)
        has_id, now_ns = calls["correlation"] >= 0, shipment.steady_ns
        self._launches.add_at(launches.where(~is_driver & has_id), now_ns)
        if is_driver.any():
            launches = launches.where(is_driver & has_id)
            self._launches.add_at(launches.where(self._find_launches(launches) < 0), now_ns)
        return calls

    def _link_work(self, work: Rows, shipment: Shipment) -> Rows:
        if not len(work):
            return work
        slots = self._find_launches(work)
        ready = self._or_out_of_time((slots >= 0) | work["orphan"], work, shipment)
        self._waiting_work = _copy_of(work, ~ready)
        work, slots = work.where(ready), slots[ready]
        if not len(work):
            return work
        links = {name: self._launches.get(name, slots, work[name]) for name in _LINKS}
        # Without its launch, work can still have an op: from its source, or a correlation record.
        alone = (slots < 0) | (work["op_id"] != 0)
        if (is_captured := work["op_id"] <= CAPTURED).any():
            links |= {key: np.where(is_captured, work[key], links[key]) for key in ("op_id", "op")}
        alone = (alone & ~is_captured).nonzero()[0]
        if len(alone):
            rows = work.take(alone)
            rows = self._name_ops(rows.replace(op_id=self._op_ids(rows, shipment.steady_ns)))
            for name in ("op_id", "op"):
                links[name] = links[name].copy()
                links[name][alone] = rows[name]
        if "annotation" in work.columns:  # our own files name it, and may not hold the span
            given, links["launch_annotation"] = work["annotation"], links["annotation"]
            links["annotation"] = np.where(given != "", given, links["annotation"])
        return work.replace(
            launch_ns=self._launches.get("start_ns", slots, work["launch_ns"]),
            launch_tid=self._launches.get("tid", slots, work["launch_tid"]),
            **links,
        )

    def _find_launches(self, rows: Rows) -> Array:
        slots = self._launches.find(rows["correlation"])
        launched_ns = self._launches.get("start_ns", slots, rows["start_ns"])
        return np.where(np.abs(rows["start_ns"] - launched_ns) < STALE_NS, slots, -1)

    def _op_ids(self, rows: Rows, steady_ns: int) -> Array:
        given, slots = rows["op_id"], self._externals.find(rows["correlation"])
        stale = self._externals.get("deadline_ns", slots, given) <= steady_ns
        return self._externals.get("op_id", np.where(stale | (given != 0), -1, slots), given)

    def _name_ops(self, rows: Rows) -> Rows:
        """Add each op's name. An id whose op is unknown leads nowhere, and is removed."""
        ids = rows["op_id"]
        slots = self._ops.find(ids)
        names, known = self._ops.get("name", slots, rows["op"]), slots >= 0
        if len(self._open_ops):
            at = self._open_ops["id"][:-1].searchsorted(ids)
            is_open = (self._open_ops["id"].take(at) == ids) & (ids > 0)
            names = np.where(is_open, self._open_ops["name"].take(at), names)
            known |= is_open
        if "op" in rows.columns:  # from a rolled file whose op is in the file before
            known |= rows["op"] != ""
        return rows.replace(op_id=np.where(known, ids, 0), op=names)

    def _or_out_of_time(self, ready: Array, rows: Rows, shipment: Shipment) -> Array:
        ready = ready | (rows["deadline_ns"] <= shipment.steady_ns) | shipment.final
        ready[(~ready).nonzero()[0][: -self._capacity]] = True
        return ready


def _copy_of(rows: Rows, mask: Array) -> Rows:
    """A slice would keep the whole shipment alive."""
    return rows.take(mask.nonzero()[0]) if mask.any() else NO_ROWS


class Unwrapper:
    """Widens CUPTI's 32-bit correlation ids, so that one is never taken for an earlier one."""

    def __init__(self) -> None:
        self._latest: int | None = None

    def widen(self, ids: Array) -> Array:
        ids = ids.astype(np.int64)
        if not len(ids):
            return ids
        previous = int(ids[0]) if self._latest is None else self._latest
        steps = np.diff(ids, prepend=previous).astype(np.int32)
        widened = previous + steps.cumsum(dtype=np.int64)
        self._latest = int(widened[-1])
        # Only a straggler from just before the first id that was seen can fall below zero.
        return np.where(widened < 0, ids, widened)
