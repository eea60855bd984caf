"""One process's activities from trace files, ready to be shipped in order of time."""

import itertools
from dataclasses import dataclass

import numpy as np

from ...stream.columns.intervals import innermost_on_lane
from ...stream.columns.memo import Memo
from ...stream.columns.table import Array
from ...stream.model.kinds import CALLS, GPU_WORK, LINKED, SPANS, Kind
from ...stream.model.losses import Loss
from ...stream.model.process import Origin, Process
from ...stream.model.rows import COLUMNS, FOREVER, NO_ROWS, Rows, kind_table
from ...stream.model.sampling import LANE_NAMES
from ...stream.model.stacks import is_stack_lane
from .events import INDEXED, SPOOLED, EventReader
from .spool import Spool

_LONGEST_LEAD_NS = 30 * 10**9
_END = INDEXED.index("end_ns")
_SHARED = ("category", "name", "metadata", "event_fields", "op", "annotation")


@dataclass
class Part:
    """One file. A process has several if it was written by kinestream and rolled."""

    process: Process
    index: Array  # in the columns of INDEXED, with absolute times
    reader: EventReader
    losses: tuple[Loss, ...]
    written_by_us: bool


class _Intervals:
    """Some of an index's rows, of which it tells the open ones as time goes on."""

    def __init__(self, index: dict[str, Array], rows: Array) -> None:
        self._rows = rows[index["start_ns"][rows].argsort(kind="stable")]
        self._starts, self._ends = index["start_ns"][self._rows], index["end_ns"]

    def rewind(self) -> None:
        self._begun = 0
        self._open: Array = self._rows[:0]

    def open_at(self, at_ns: int) -> Array:
        begun = int(self._starts.searchsorted(at_ns, "right"))
        rows, self._begun = np.append(self._open, self._rows[self._begun : begun]), begun
        self._open = np.asarray(rows[self._ends[rows] > at_ns])
        return self._open


class Recording:
    def __init__(self, parts: list[Part], spool: Spool) -> None:
        self.process = parts[0].process
        # At its start a rank has done nothing yet, and may not know that it is one.
        latest = max(reversed(parts), key=lambda one: one.index[:, _END].max(initial=0)).process
        for name in ("helper", "rank", "world_size", "job"):
            setattr(self.process, name, getattr(latest, name))
        self.process.header["distributedInfo"] = latest.header["distributedInfo"]
        self.process.simulated = any(part.process.simulated for part in parts)
        self.losses = tuple(loss for part in parts for loss in part.losses)
        said = {one[:4]: one for part in parts for one in part.reader.incidents}  # once each
        self.process.recorded = sorted(said.values(), key=lambda one: one.end_ns)
        self._spool = spool
        self._shared = Memo[object, object](lambda text: text, limit=1 << 14)
        self._device_of_pid: dict[int, int] = {}
        for part in parts:
            self._device_of_pid |= part.reader.device_of_pid
            self.process.pid_names |= part.reader.pid_names
            self.process.thread_names |= part.reader.thread_names
        self._device_of_pid.pop(self.process.pid, None)
        self._forward_tid = _forward_thread([part.reader for part in parts])

        index = (
            parts[0].index if len(parts) == 1 else np.concatenate([part.index for part in parts])
        )
        self._index = dict(zip(INDEXED, index.T, strict=True))
        kinds, starts = self._index["kind"], self._index["start_ns"]
        launched_ns = self._link_calls(parts[0].written_by_us)
        # Stacks, and the stretches in which ops were observed, come before what happened in them.
        due_ns, tids = self._index["end_ns"].copy(), self._index["tid"]
        leads = np.isin(tids, [*LANE_NAMES]) | is_stack_lane(tids)
        at = ((kinds == Kind.OTHER) & leads).nonzero()[0]
        due_ns[at] = np.maximum(starts[at], due_ns[at] - _LONGEST_LEAD_NS)
        self._by_end = due_ns.argsort(kind="stable")
        self.ends, self.last_ns = due_ns[self._by_end], int(self._index["end_ns"].max())
        self._spans = _Intervals(self._index, kind_table(SPANS)[kinds].nonzero()[0])
        firsts = itertools.accumulate((len(part.index) for part in parts), initial=0)
        calls = (
            np.array(one.reader.traced_calls, np.int64) + at
            for one, at in zip(parts, firsts, strict=False)
        )
        self._calls = _Intervals(self._index, np.concatenate([*calls]))
        self.first_ns = self.process.started_ns = int(starts.min())
        self.id_span = int(max(self._index["id"].max(), self._index["correlation"].max())) + 1
        self.may_launch = bool(kind_table(LINKED)[kinds].any())
        self.process.origin = Origin(
            derives_spans=not (kinds == Kind.GPU_USER_ANNOTATION).any(),
            lacks_steps=not any(part.reader.has_steps for part in parts),
            has_startup=parts[0].written_by_us,
        )
        # For each place in the order of shipping, the earliest launch of the work from there on.
        self._launches_left = np.minimum.accumulate(launched_ns[self._by_end][::-1])[::-1]
        self.rewind()

    @property
    def next_launch_ns(self) -> int:
        """The earliest launch of any GPU work that has not been shipped, or FOREVER."""
        return int(self._launches_left[self.shipped]) if self.shipped < len(self.ends) else FOREVER

    def _link_calls(self, trust_ids: bool) -> Array:
        """Leave on each call the op id that a live run's correlation record would have given.

        Returns the time of launch for GPU work, and FOREVER for the rest.
        """
        starts = self._index["start_ns"]
        launched_ns: Array = starts.copy()
        kinds, ids, correlations = (self._index[name] for name in ("kind", "id", "correlation"))
        calls = kind_table(CALLS)[kinds].nonzero()[0]
        launched = kind_table(GPU_WORK | {Kind.CUDA_SYNC})[kinds].nonzero()[0]
        if not trust_ids:
            # Kineto wrote a call's own correlation id here: in 2022 and 2023 always, and for a
            # while longer when it had no op. Following that id would lead to an unrelated op.
            self._link_by_time(calls[ids[calls] == correlations[calls]])
            ids[launched[ids[launched] == correlations[launched]]] = 0
        calls = calls[correlations[calls] >= 0]
        calls = calls[correlations[calls].argsort()]
        self._orphans = np.zeros(len(kinds), np.bool_)
        self._orphans[launched] = True
        if len(calls):
            found = calls[correlations[calls[:-1]].searchsorted(correlations[launched])]
            has_call = correlations[found] == correlations[launched]
            self._orphans[launched] = ~has_call
            # The correlator finds these. Work keeps an op id only if its launch cannot tell it.
            ids[launched[has_call & (ids[found] == ids[launched])]] = 0
            own = launched[has_call]
            launched_ns[own] = np.minimum(starts[own], starts[found[has_call]])
        launched_ns[~kind_table(GPU_WORK)[kinds]] = FOREVER
        return launched_ns

    def _link_by_time(self, calls: Array) -> None:
        ids, tids, starts, ends = (
            self._index[name] for name in ("id", "tid", "start_ns", "end_ns")
        )
        ops = (self._index["kind"] == Kind.CPU_OP).nonzero()[0]
        ids[calls] = 0
        if len(calls) and len(ops):
            found = innermost_on_lane(
                (tids[ops], starts[ops], ends[ops]), tids[calls], starts[calls]
            )
            calls, around = calls[found >= 0], ops[found[found >= 0]]
            unnumbered = np.unique(around[ids[around] == 0])
            ids[unnumbered] = ids.max() + 1 + np.arange(len(unnumbered))
            ids[calls] = ids[around]

    def rewind(self) -> None:
        self.shipped = 0
        self._spans.rewind()
        self._calls.rewind()

    def next_rows(self, until_ns: int, most: int) -> Rows:
        """The next activities that end by this time."""
        last = min(int(self.ends.searchsorted(until_ns, "right")), self.shipped + most)
        at, self.shipped = self._by_end[self.shipped : last], last
        return self._rows(at)

    def open_spans(self, at_ns: int) -> Rows:
        """The ops and annotations that are open at this time, which must not go back."""
        return self._so_far(self._spans.open_at(at_ns), at_ns)

    def open_calls(self, at_ns: int) -> Rows:
        """The same for traced Python calls."""
        return self._so_far(self._calls.open_at(at_ns), at_ns)

    def _so_far(self, at: Array, at_ns: int) -> Rows:
        rows = self._rows(at)
        return rows.replace(end_ns=np.full(len(rows), at_ns)) if len(rows) else rows

    def _rows(self, at: Array) -> Rows:
        if not len(at):
            return NO_ROWS
        columns = {name: values[at] for name, values in self._index.items()}
        spooled = zip(*self._spool.get(columns.pop("offset"), columns.pop("size")), strict=True)
        for name, values in zip(SPOOLED, spooled, strict=True):
            if name == "category" or (name in _SHARED and any(values)):
                columns[name] = np.fromiter(map(self._shared.__getitem__, values), object, len(at))
            elif name == "is_backward":
                origins = (
                    np.full(len(at), self._forward_tid) if self._forward_tid else columns["tid"]
                )
                columns["origin_tid"] = np.where(values, origins, 0)
            elif name not in _SHARED:
                columns[name] = np.array(values, COLUMNS[name].dtype)
        for pid, device in self._device_of_pid.items():
            columns["device"][(columns["pid"] == pid) & (columns["device"] < 0)] = device
        kinds, ids = columns["kind"].astype(np.uint8), columns["id"]
        linked = kind_table(LINKED)[kinds]
        # An annotation needs some id, for the GPU work inside it to be grouped by.
        own = np.where((ids == 0) & (kinds == Kind.USER_ANNOTATION), -1 - at, ids)
        return Rows(columns).replace(
            kind=kinds,
            id=np.where(linked, 0, own),
            op_id=np.where(linked, ids, 0),
            orphan=self._orphans[at],
            pid=np.where(columns["device"] < 0, columns["pid"], self.process.pid),
        )


def _forward_thread(readers: list[EventReader]) -> int | None:
    """The thread that autograd's threads work for. A file names it only by torch's own number."""
    backward = {tid for reader in readers for tid in reader.backward_threads}
    counts: dict[int, int] = {}
    for reader in readers:
        for tid in reader.forward_ops.keys() - backward:
            counts[tid] = counts.get(tid, 0) + reader.forward_ops[tid]
    busiest = max(counts, key=counts.__getitem__, default=None)
    # With several threads that train, none is better than the wrong one.
    return busiest if busiest and counts[busiest] >= 0.9 * sum(counts.values()) else None
