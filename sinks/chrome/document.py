"""The text of one process's trace file. No I/O."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import msgspec
import numpy as np

from ...stream.columns.intervals import groups
from ...stream.columns.loops import Texts
from ...stream.columns.rings import IdTable
from ...stream.columns.table import Array
from ...stream.model.digest import Cut
from ...stream.model.incident import INCIDENT_EVENT, Incident
from ...stream.model.kinds import CALLS, GPU_WORK, NOTE_CATEGORY, Kind
from ...stream.model.losses import LEFT_OUT, PAUSED, Loss, compact_losses
from ...stream.model.metadata import encode_metadata
from ...stream.model.process import FIRST_EXTRA_TID, PIDS_APART
from ...stream.model.rows import LATEST_NS, NO_TIME, Period, Rows
from ...stream.model.snapshot import Snapshot
from .event_text import lane_piece, one_event, render, render_flows
from .overlaps import LaneSet

FORMAT_VERSION = 1
SIGNATURE = b'{"schemaVersion": 1, "kinestream": {'
_CLASHING_DEVICE_PID = 1 << 23  # above any real pid
_CALLS_KEPT, _FORWARD_OPS_KEPT = 1 << 15, 1 << 16  # as the starts of arrows
# Readers hold `ts` in a double, which keeps nanoseconds for 46 days.
LONGEST_SPAN_NS = 40 * 86400 * 10**9


@dataclass
class Thinned:
    """What a file says of itself once activities of its process have been left out."""

    since_ns: int
    whole_ns: list[Period] = field(default_factory=list)  # the times that its window has whole
    recalled: int = 0  # of its activities, those that a file counts as left out
    is_aside: bool = False  # it has no activities, so it lies where HTA does not look

    def listed(self) -> list[list[int]]:
        return [[start_ns, min(end_ns, LATEST_NS)] for start_ns, end_ns in self.whole_ns]


def footer(**members: Any) -> bytes:
    return b"\n],\n%b}\n" % encode_metadata(members)


def is_footer(text: bytes) -> bool:
    return text.startswith(b"\n],")


class Document:
    def __init__(
        self,
        process: Snapshot,
        base_ns: int,
        ids: Mapping[str, str],
        path: str | None = None,
        among: int | None = None,
        store_agent: str = "",
        cut: Cut | None = None,
        thinned: Thinned | None = None,
    ) -> None:
        """`path` is its place in the trace folder, for a file that retention may delete.

        `among` numbers a process that shares its file with others, whose pids may be its own.
        `cut` is for a file that was cut out of the stream.
        """
        self._among, self._store_agent, self._cut = among, store_agent, cut
        self._thinned = thinned
        self.process = process  # as of the latest batch
        self.base_ns = base_ns
        self.activities = 0
        self.ended_ns = 0  # set for the last file of a process
        self._ids = dict(ids)
        self._path = path
        self._losses: tuple[Loss, ...] = ()
        self._lane_sets: dict[tuple[int, int], LaneSet] = {}
        self._tids: dict[tuple[int, int, int], int] = {}  # in the file, by pid, tid and level
        self._taken: set[tuple[int, int]] = set()  # each of those with its pid
        self._extra_tids = itertools.count(FIRST_EXTRA_TID)
        self._lanes: dict[bytes, int] = {}  # each `lane_piece`, and its number
        self._flow_count = 0
        self.forget_unwritten()

    def forget_unwritten(self) -> None:
        """After a failed write, refer to nothing that may not be in the file."""
        self._named: dict[tuple[int, int | None], str] = {}
        self._forget_flows()

    def shrink(self) -> None:
        """Once only stragglers can come. They get no arrow, and can get a lane of their own."""
        self._forget_flows()
        for lane_set in self._lane_sets.values():
            lane_set.forget_detail()

    def _forget_flows(self) -> None:
        # In these two, `tid` holds the number of a lane.
        self._calls = IdTable(_CALLS_KEPT, "correlation", "start_ns", "tid", spread=4)
        self._forward_ops = IdTable(_FORWARD_OPS_KEPT, "sequence", "start_ns", "tid", spread=2)

    def identity(self) -> dict[str, Any]:
        process = self.process
        distributed = {"rank": process.rank} | process.header.get("distributedInfo", {})
        if process.world_size is not None:
            distributed.setdefault("world_size", process.world_size)
        return {
            "kinestream": {
                "expires": self._path is not None,
                "format": FORMAT_VERSION,
                "pid": process.pid,
                "started_ns": process.started_ns,
                **self._role(),
                **({"job": process.job} if process.job else {}),
                **({"path": self._path} if self._path else {}),
                **({"stored": True, "agent": self._store_agent} if self._store_agent else {}),
                **(msgspec.to_builtins(self._cut) if self._cut else {}),
                **(self._thinning() if self._thinned else {}),
                **({"command": process.command} if process.command else {}),
            },
            "distributedInfo": distributed | {"rank": process.rank},
            "host_name": process.host,
        }

    def _thinning(self) -> dict[str, Any]:
        """In the header too, since a file that is cut short has no footer."""
        assert self._thinned
        return {"thinned_ns": self._thinned.since_ns, "whole_ns": self._thinned.listed()}

    def header(self, **more: Any) -> bytes:
        process = self.process
        members: dict[str, Any] = {
            "schemaVersion": 1,
            **self.identity(),
            **more,
            **self._ids,
            "displayTimeUnit": "ms",
            "baseTimeNanoseconds": self.base_ns,
        }
        members |= {key: value for key, value in process.header.items() if key not in members}
        self._header_keys, self._told = set(members), self._role()
        first = self._name(process.pid, None, self._prefixed(self._process_name(process.pid)))
        # HTA finds the rank by the first `"rank": ` in the text, and needs the space.
        spaced = msgspec.json.format(b"{%b}" % encode_metadata(members), indent=0)
        return spaced[:-1] + b',\n"traceEvents": [' + first[1:]

    def footer(self) -> bytes:
        # Devices are known only once CUDA has started, which can be after the header was written.
        late = {k: v for k, v in self.process.header.items() if k not in self._header_keys}
        if self._role() != self._told:
            late["kinestream_role"] = self._role()
        return footer(**late, kinestream_counts=self.counts(self._losses))

    def counts(self, losses: Iterable[Loss]) -> dict[str, Any]:
        counts: dict[str, Any] = {"activities": self.activities, "dropped": []}
        for loss in compact_losses(losses):
            key = loss.reason if loss.reason in (PAUSED, LEFT_OUT) else "dropped"
            counts.setdefault(key, []).append(asdict(loss))
        if thinned := self._thinned:
            counts |= {"whole_ns": thinned.listed(), "recalled": thinned.recalled}
        has_ended = self.ended_ns and self.process.command and not self.process.outlives_agent
        return counts | ({"ended_ns": self.ended_ns} if has_ended and not self._cut else {})

    def _role(self) -> dict[str, bool]:
        """These show only in what a process does, which can be after the header was written."""
        return {"helper": self.process.helper, "simulated": self.process.simulated}

    def note_losses(self, losses: tuple[Loss, ...], at_ns: int) -> bytes:
        self._losses = compact_losses((*self._losses, *losses))
        return b"".join(
            self.note(
                f"dropped {loss.count or 'an unknown number'} ({loss.stage}: {loss.reason})",
                at_ns,
                asdict(loss),
            )
            for loss in losses
            if loss.reason not in (PAUSED, LEFT_OUT)
        )

    def incident(self, incident: Incident) -> bytes:
        """As metadata, which no reader takes for an activity."""
        pid = self.process.pid + (self._among or 0) * PIDS_APART
        return one_event(name=INCIDENT_EVENT, ph="M", ts=0, pid=pid, tid=0, args=incident._asdict())

    def note(self, text: str, at_ns: int, args: Mapping[str, Any]) -> bytes:
        pid, at_us = self.process.pid, max(at_ns - self.base_ns, 0) // 1000
        return one_event(
            name=text, cat=NOTE_CATEGORY, ph="i", s="p", pid=pid, tid=pid, ts=at_us, args=args
        )

    def event_texts(self, rows: Rows) -> Iterator[bytes | memoryview]:
        if len(rows) and rows["start_ns"].min() < self.base_ns:  # cut off what `ts` cannot hold
            cut = {name: np.maximum(rows[name], self.base_ns) for name in ("start_ns", "end_ns")}
            rows = rows.replace(**cut)
        lanes, names = np.empty(len(rows), np.int64), list[bytes]()
        on_device = rows["device"] >= 0
        # Kineto uses a device's number as its pid. In a container the job's pid can be as small.
        pids = np.where(on_device, ~rows["device"].astype(np.int64), rows["pid"] + (1 << 32))
        for key, in_group in groups(pids):
            for tid, at in groups(rows["tid"].take(in_group)):
                at = in_group.take(at)
                device = ~key if key < 0 else None
                lanes[at] = self._place(rows, at, device, key - (1 << 32), tid, names)
        self.activities += len(rows)
        yield b"".join(names)
        yield from render(rows, Texts(list(self._lanes), lanes), self.base_ns)
        ends = rows.only("kind", "start_ns", "correlation", "sequence").replace(tid=lanes)
        yield from self._launch_flows(rows, ends)
        yield from self._backward_flows(rows, ends)

    def _place(
        self, rows: Rows, at: Array, device: int | None, pid: int, tid: int, names: list[bytes]
    ) -> Array:
        if device is None:
            group_name = self._process_name(pid)
            lane_name = self.process.thread_names.get((pid, tid), f"thread {tid}")
        else:
            pid = device + _CLASHING_DEVICE_PID * (device == self.process.pid)
            group_name = f"GPU {device}{' (simulated)' * self.process.simulated}"
            lane_name = f"stream {tid}" if tid >= 0 else "all streams"
        pid += (self._among or 0) * PIDS_APART
        names.append(self._name(pid, None, self._prefixed(group_name)))
        key = pid, tid or pid  # Perfetto takes thread 0 for the main thread
        lane_set = self._lane_sets.get(key) or self._lane_sets.setdefault(key, LaneSet())
        pieces = np.empty(len(at), np.int64)
        for level, same in groups(
            lane_set.place(rows["start_ns"].take(at), rows["end_ns"].take(at))
        ):
            lane = self._tid_in_file(pid, tid, level)
            names.append(self._name(pid, lane, f"{lane_name} +{level}" if level else lane_name))
            pieces[same] = self._lanes.setdefault(lane_piece(pid, lane), len(self._lanes))
        return pieces

    def _tid_in_file(self, pid: int, tid: int, level: int) -> int:
        """The extra lanes of a replayed file of ours arrive as plain threads, so tids can clash."""
        if (pid, tid, level) not in self._tids:
            lane = next(self._extra_tids) if level else tid
            while (pid, lane) in self._taken:
                lane = next(self._extra_tids)
            self._taken.add((pid, lane))
            self._tids[pid, tid, level] = lane
        return self._tids[pid, tid, level]

    def _prefixed(self, name: str) -> str:
        return name if self._among is None else f"rank {self.process.rank}: {name}"

    def _process_name(self, pid: int) -> str:
        return self.process.pid_names.get(pid) or f"process {pid}"

    def _name(self, pid: int, tid: int | None, name: str) -> bytes:
        if self._named.get((pid, tid)) == name:
            return b""
        self._named[pid, tid] = name
        what = "process_name" if tid is None else "thread_name"
        return one_event(name=what, ph="M", ts=0, pid=pid, tid=tid or 0, args={"name": name})

    def _launch_flows(self, rows: Rows, ends: Rows) -> Iterable[memoryview]:
        self._calls.add(ends.where(rows.is_kind(CALLS) & (rows["correlation"] >= 0)))
        work = ends.where(rows.is_kind(GPU_WORK) & (rows["launch_ns"] != NO_TIME))
        return self._flows(b"ac2g", self._calls, self._calls.find(work["correlation"]), work)

    def _backward_flows(self, rows: Rows, ends: Rows) -> Iterable[memoryview]:
        if "sequence" not in rows.columns:
            return ()
        numbered = (rows["kind"] == Kind.CPU_OP.value) & (rows["sequence"] >= 0)
        origins = rows["origin_tid"]
        # Each forward thread counts on its own.
        ends = ends.replace(
            sequence=rows["sequence"] + (np.where(origins, origins, rows["tid"]) << 40)
        )
        forward = ends.where(numbered & (origins == 0))
        backward = ends.where(numbered & (origins != 0))
        # Ops share a number until one of them makes an autograd node, so the latest is the one.
        self._forward_ops.add(forward.sorted_by("start_ns"))
        slots = self._forward_ops.find(backward["sequence"])
        return self._flows(b"fwdbwd", self._forward_ops, slots, backward)

    def _flows(
        self, category: bytes, table: IdTable, slots: Array, ends: Rows
    ) -> Iterable[memoryview]:
        """Perfetto refuses a flow that runs backwards, or whose start is in another file."""
        drawn = (slots >= 0) & (table.get("start_ns", slots, ends["start_ns"]) <= ends["start_ns"])
        if not drawn.any():
            return ()
        # Flow ids are global in Perfetto, and traces of several ranks are often merged.
        number = self.process.rank if self._among is None else self._among
        first_id = (number % 4096 + 1) * 10**8 + self._flow_count
        self._flow_count += int(drawn.sum())
        start, end = table.take(slots[drawn]), ends.where(drawn)
        return render_flows(
            category,
            first_id,
            (Texts(list(self._lanes), start["tid"]), start["start_ns"] - self.base_ns),
            (Texts(list(self._lanes), end["tid"]), end["start_ns"] - self.base_ns),
        )
