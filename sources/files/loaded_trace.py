"""One process's activities from trace files, ready to be shipped in order of time."""

import bisect
import re
from dataclasses import dataclass

import numpy as np

from ...stream.columns.loops import group_rows
from ...stream.columns.memo import Memo
from ...stream.columns.table import Array
from ...stream.model.kinds import CALLS, GPU_WORK, LINKED, POINTS, SPANS, Kind
from ...stream.model.losses import LEFT_OUT, UNFINISHED_FILE, UNFINISHED_RUN, Loss
from ...stream.model.process import FIRST_EXTRA_TID, Origin, Process
from ...stream.model.rows import COLUMNS, FOREVER, NO_ROWS, NO_TIME, Rows, kind_table
from ...stream.model.sampling import LANE_NAMES
from ...stream.model.stacks import is_stack_lane
from .events import Contents
from .index import Flag, Index, Record, joined, reorder
from .left_out import Thinning, gaps_between
from .op_links import forward_thread, mend_op_ids
from .spool import Spool
from .whole_steps import earlier_work, gpu_end, gpu_starts

_LONGEST_LEAD_NS = 30 * 10**9


@dataclass
class Part:
    """One file. A process has several if it was written by kinestream and rolled."""

    process: Process
    contents: Contents  # with absolute times
    losses: tuple[Loss, ...]
    written_by_us: bool
    ended_ns: int = 0  # if it is the last of a job that was watched to its end
    thinning: Thinning | None = None  # if it is a window that a budget has left
    is_merged: bool = False  # its file has several processes, and the first has all shared lanes
    is_being_written: bool = False


class _Intervals:
    """Some of an index's rows, of which it tells the open ones as time goes on."""

    def __init__(self, index: Index, is_own: Array) -> None:
        self._starts, self._ends = index["start_ns"], index["end_ns"]
        rows = np.flatnonzero(is_own).astype(np.int32)
        self._rows = rows[self._starts[rows].argsort(kind="stable")]

    def rewind(self) -> None:
        self._begun = 0
        self._open: Array = self._rows[:0]

    def open_at(self, at_ns: int) -> Array:
        begun = bisect.bisect_right(self._rows, at_ns, key=self._starts.__getitem__)
        rows, self._begun = np.append(self._open, self._rows[self._begun : begun]), begun
        self._open = np.asarray(rows[self._ends[rows] > at_ns])
        return self._open


class LoadedTrace:
    def __init__(self, parts: list[Part], spool: Spool) -> None:
        self.process = parts[0].process
        # At its start a rank has done nothing yet, and may not know that it is one.
        ends = [part.contents.index["end_ns"].max(initial=0) for part in parts]
        last = parts[max(reversed(range(len(parts))), key=ends.__getitem__)]
        latest, self.started_ns = last.process, self.process.started_ns  # as its agent had it
        self.is_unfinished = any(
            loss.reason in (UNFINISHED_FILE, UNFINISHED_RUN) for loss in last.losses
        )
        self.is_being_recorded = last.is_being_written
        for name in ("helper", "rank", "world_size", "job"):
            setattr(self.process, name, getattr(latest, name))
        self.process.header["distributedInfo"] = latest.header["distributedInfo"]
        self.process.cut = (
            latest.cut if all(part.process.cut == latest.cut for part in parts) else None
        )
        self.process.simulated = any(part.process.simulated for part in parts)
        losses = [loss for part in parts for loss in part.losses]
        self.losses = tuple(loss for loss in losses if loss.reason != LEFT_OUT)
        once_each = {said[:4]: said for part in parts for said in part.contents.incidents}
        self.process.recorded = sorted(once_each.values(), key=lambda incident: incident.end_ns)
        self._shared = Memo[object, object](lambda text: text, limit=1 << 14)
        self._records = Memo[tuple[int, int], tuple[object, ...]](
            lambda place: tuple(map(self._shared.__getitem__, spool.get(place))), limit=1 << 14
        )
        self._device_of_pid: dict[int, int] = {}
        for lanes in (part.contents.lanes for part in parts):
            self._device_of_pid |= lanes.device_of_pid
            self.process.pid_names |= lanes.pid_names
            self.process.thread_names |= lanes.thread_names
        self._device_of_pid.pop(self.process.pid, None)

        index = self._index = joined([part.contents.index for part in parts])
        if parts[0].written_by_us:
            _join_extra_lanes(index, self.process.thread_names)
        self.ends = _sort_for_shipping(index)
        self._forward_tid = forward_thread(index)
        kinds = index["kind"]
        self._work, launched_ns = self._link_calls(parts[0].written_by_us)
        # For each GPU activity, the earliest launch of the work from there on.
        self._launches_left = np.append(np.minimum.accumulate(launched_ns[::-1])[::-1], FOREVER)
        has_id = (kinds == Kind.OTHER.value) & (index["id"] > 0)  # as a span's turns have
        self._spans = _Intervals(index, kind_table(SPANS)[kinds] | has_id)
        is_traced = index["flags"] & Flag.TRACED.value > 0
        self._calls = _Intervals(index, is_traced | kind_table(CALLS | {Kind.PYTHON_GC})[kinds])
        self.first_ns = self.process.started_ns = int(index["start_ns"].min())
        self.last_ns = int(index["end_ns"].max())
        self.ended_ns = max(part.ended_ns for part in parts)
        self.gaps = gaps_between(
            [part.thinning for part in parts if part.thinning],
            [loss for loss in losses if loss.reason == LEFT_OUT],
            (self.first_ns, max(self.last_ns, self.ended_ns)),
        )
        self.last_work_ns = int(index["end_ns"][self._work].max(initial=0))
        # A job that we watched, or a part of one, counts as it did live.
        is_watched = bool(self.process.command or self.process.cut or self.gaps)
        # A later window of a replay lacks the work that its first step had in the one before.
        is_window = parts[0].written_by_us and not parts[0].is_merged
        is_later = is_window and self.first_ns > self.started_ns
        has_steps = (index["flags"] & Flag.STEP.value).any()
        if len(self._work) and has_steps and not (is_watched or is_later):
            known_ns = np.where(self._orphans[self._work], NO_TIME, launched_ns)
            self._count_whole_steps(known_ns, int(launched_ns.max()))
        self.id_span = int(max(index["id"].max(), index["number"].max())) + 1
        self.may_launch = bool(kind_table(LINKED)[kinds].any())
        self.process.origin = Origin(
            derives_spans=not (kinds == Kind.GPU_USER_ANNOTATION).any(),
            lacks_steps=not any(part.contents.has_steps for part in parts),
            has_startup=parts[0].written_by_us and not self.process.cut,
            has_only_stacks=_has_only_stacks(index),
            has_optimizer=any(part.contents.has_optimizer for part in parts),
        )
        self.rewind()

    @property
    def unshipped_ends(self) -> Array:
        return self.ends[self.shipped :]

    @property
    def next_launch_ns(self) -> int:
        """The earliest launch of any GPU work that has not been shipped, or FOREVER."""
        return int(self._launches_left[self._work.searchsorted(self.shipped)])

    def _link_calls(self, trust_ids: bool) -> tuple[Array, Array]:
        """Leave on each call the op id that a live run's correlation record would have given.

        Returns the rows of GPU work, and the time at which each was launched.
        """
        starts = self._index["start_ns"]
        kinds, ids, correlations = (self._index[name] for name in ("kind", "id", "number"))
        calls = kind_table(CALLS)[kinds].nonzero()[0]
        launched = kind_table(GPU_WORK | {Kind.CUDA_SYNC})[kinds].nonzero()[0]
        if not trust_ids:
            mend_op_ids(self._index, calls, launched)
        calls = calls[correlations[calls] >= 0]
        calls = calls[correlations[calls].argsort()]
        self._orphans = np.zeros(len(kinds), np.bool_)
        self._orphans[launched], launched_ns = True, starts[launched]
        if len(calls):
            found = calls[correlations[calls[:-1]].searchsorted(correlations[launched])]
            has_call = correlations[found] == correlations[launched]
            self._orphans[launched] = ~has_call
            # The correlator finds these. Work keeps an op id only if its launch cannot tell it.
            ids[launched[has_call & (ids[found] == ids[launched])]] = 0
            launched_ns = np.where(has_call, np.minimum(launched_ns, starts[found]), launched_ns)
        is_work = kind_table(GPU_WORK)[kinds[launched]]
        return launched[is_work], launched_ns[is_work]

    def _count_whole_steps(self, launched_ns: Array, last_launch_ns: int) -> None:
        def device_of(row: int) -> int:
            place = int(self._index["offset"][row]), int(self._index["size"][row])
            return Record._make(self._records[place]).device

        self.process.gpu_starts_ns = gpu_starts(self._index, self._work, launched_ns, device_of)
        self.process.earlier_work = earlier_work(self._index, self._work, launched_ns)
        if not self.is_unfinished:  # or else its last work may be missing
            self.process.gpu_end_ns = gpu_end(self._index, last_launch_ns)

    def rewind(self) -> None:
        self.shipped = self._told_gaps = 0
        self._spans.rewind()
        self._calls.rewind()

    def next_rows(self, until_ns: int, most: int) -> Rows:
        """The next activities that end by this time."""
        last = min(int(self.ends.searchsorted(until_ns, "right")), self.shipped + most)
        at, self.shipped = np.arange(self.shipped, last), last
        return self._rows(at)

    def next_gaps(self, until_ns: int) -> list[Loss]:
        """Those that begin by this time. All at once, they would be merged over the windows."""
        first = self._told_gaps
        self._told_gaps = bisect.bisect(self.gaps, until_ns, first, key=lambda gap: gap.start_ns)
        return self.gaps[first : self._told_gaps]

    def open_spans(self, at_ns: int) -> Rows:
        """The ops and annotations that are open at this time, which must not go back."""
        rows = self._rows(self._spans.open_at(at_ns))
        return rows.replace(end_ns=np.full(len(rows), at_ns)) if len(rows) else rows

    def open_calls(self, at_ns: int) -> Rows:
        """The same for calls, collections and traced Python calls, with their true ends."""
        return self._rows(self._calls.open_at(at_ns))

    def _rows(self, at: Array) -> Rows:
        if not len(at):
            return NO_ROWS
        own = {name: values.take(at) for name, values in self._index.items()}
        offsets, sizes, flags, numbers = map(own.pop, ("offset", "size", "flags", "number"))
        kinds = own.pop("kind")
        columns = {name: values.astype(np.int64) for name, values in own.items()}
        firsts, slots = group_rows(offsets)
        places = zip(offsets.take(firsts).tolist(), sizes.take(firsts).tolist(), strict=True)
        spooled = zip(*map(self._records.__getitem__, places), strict=True)
        for name, values in zip(Record._fields, spooled, strict=True):
            if name in ("category", "pid", "device") or any(values):
                columns[name] = np.fromiter(values, COLUMNS[name].dtype, len(values)).take(slots)
        pids, devices, ids = columns["pid"], columns["device"], columns["id"]
        for pid, device in self._device_of_pid.items():
            # Kineto gives pid 0, which is also the first GPU's, to Python threads that ran no op.
            is_there = (pids == pid) & (devices < 0)
            is_traced = is_there & (flags & Flag.TRACED.value > 0)
            pids[is_traced], devices[is_there & ~is_traced] = self.process.pid, device
        linked, numbers = kind_table(LINKED)[kinds], numbers.astype(np.int64)
        # An annotation needs some id, for the GPU work inside it to be grouped by.
        span_ids = np.where((ids == 0) & (kinds == Kind.USER_ANNOTATION.value), -1 - at, ids)
        is_backward = flags & Flag.BACKWARD.value > 0
        return Rows(columns).replace(
            kind=kinds,
            id=np.where(linked, 0, span_ids),
            op_id=np.where(linked, ids, 0),
            correlation=np.where(linked, numbers, -1),
            sequence=np.where(linked, -1, numbers),
            origin_tid=np.where(is_backward, self._forward_tid or columns["tid"], 0),
            orphan=self._orphans[at],
            pid=np.where(devices < 0, pids, self.process.pid),
        )


def _join_extra_lanes(index: Index, names: dict[tuple[int, int], str]) -> None:
    """We draw what overlaps on a thread on a lane "NAME +1". It is still that thread's."""
    for (pid, extra), name in list(names.items()):
        if extra >= FIRST_EXTRA_TID and (found := re.fullmatch(r"(.*) \+[0-9]+", name, re.S)):
            own = [tid for (at, tid), other in names.items() if (at, other) == (pid, found[1])]
            if len(own) == 1:
                index["tid"][index["tid"] == extra] = own[0]
                del names[pid, extra]


def _has_only_stacks(index: Index) -> bool:
    spans = index["tid"][~kind_table(POINTS)[index["kind"]]]
    return len(spans) > 0 and bool(is_stack_lane(spans).all())


def _sort_for_shipping(index: Index) -> Array:
    """Returns the time at which each row is due, which for most is its end."""
    # Stacks, and the stretches in which ops were observed, come before what happened in them.
    at = np.flatnonzero(index["kind"] == Kind.OTHER.value)
    tids = index["tid"][at].astype(np.int64)
    due_ns = index["end_ns"]
    if len(at := at[np.isin(tids, [*LANE_NAMES]) | is_stack_lane(tids)]):
        due_ns = due_ns.copy()
        due_ns[at] = np.maximum(index["start_ns"][at], due_ns[at] - _LONGEST_LEAD_NS)
    order = due_ns.argsort(kind="stable")
    sorted_ns = due_ns[order] if len(at) else None
    del due_ns
    reorder(index, order)
    return index["end_ns"] if sorted_ns is None else sorted_ns
