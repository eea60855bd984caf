"""Works out a connected process's rank and job, and whether it is only a helper."""

import contextlib
import re
import shlex
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...stream.config.ranks import job_in, number_in, rank_in
from ...stream.link.backward import marked_passes
from ...stream.model.batch import Shipment
from ...stream.model.errors import Level
from ...stream.model.kinds import CALLS, GPU_WORK, Kind
from ...stream.model.losses import UNCOUNTED, Loss
from ...stream.model.process import COLLECTOR, Process
from ...stream.model.redaction import redact
from ...stream.model.rows import LATEST_NS, Rows
from ...stream.runtime.observers import Observers
from .frames import ProtocolError
from .host.meter import HostMeter
from .host.processes import stat_of
from .procfs import stat_fields, task_folder

LOST_HOOK = (
    "Python needs the PYTHONPATH that `run` sets. Put your folders after it, as in "
    "PYTHONPATH=$PYTHONPATH:DIR, and do not use -I, -E or -S"
)
_MOST_DEPARTED = 1024
_NO_WORK = frozenset({Kind.PYTHON_GC, Kind.OTHER})


def _ancestors(pid: int) -> list[int]:
    found: list[int] = []
    while len(found) < 16 and (fields := stat_fields(pid)) and (pid := int(fields[1])):
        found.append(pid)
    return found


def _send_nothing(_frame: bytes) -> None:
    pass


class Peer:
    """A connected process and its place among the others."""

    def __init__(self, facts: dict[str, str], others: "Peers", seen_pid: int) -> None:
        """`seen_pid` is as the agent sees it, or 0 for a process in a namespace that it cannot."""
        self.seen_pid = seen_pid
        self.send: Callable[[bytes], object] = _send_nothing  # to its collector, if any
        pid, started_ns = number_in(facts, "pid"), number_in(facts, "started_ns")
        if pid is None or started_ns is None or pid >= 1 << 31 or started_ns >= LATEST_NS:
            raise ProtocolError("its greeting lacks a process id or a start time")
        self.process = Process(pid, started_ns=started_ns, helper=True, origin=COLLECTOR)
        self._launch = facts.get("KINESTREAM_LAUNCH")  # another container may have the same pids
        by_pid = {peer.seen_pid: peer for peer in others if peer._launch == self._launch}
        self._ancestors, self._parent_pid = _ancestors(seen_pid), number_in(facts, "parent_pid")
        self._parent = next((by_pid[up] for up in self._ancestors if up in by_pid), None)
        # A short process has ended by the time that it is read, and so may its parent have.
        if not self._parent and self._parent_pid:
            self._parent = others.find(self._launch, self._parent_pid, started_ns)
        self.host = HostMeter(pid)
        # The workers of a short epoch come and go between two readings.
        if self._parent and (stat := stat_of("", seen_pid)) and stat.is_worker:
            self._parent.host.waits.note_start(stat.started_ns)
        self._rank_from: tuple[str, int] | None = None
        self._is_distributed = False  # it has set up torch.distributed, and so is a rank
        self._checked_claim: object = None
        self._torch = ""
        self._has_ops = self._trains = self._launched_ranks = False
        self.device_uuids: list[str] = []  # in the order that the process numbers them
        self.used_devices: set[int] = set()
        self.python = 0  # its version, as 311, if the collector was started from Python
        self.is_exiting = False  # its Python has begun to take itself apart
        self.rank_peer: Peer | None = None  # the rank that this one works for
        self.child_failed = False
        self.missed_workers = 0  # recordings of it in a row that found no DataLoader worker
        self.losses: list[Loss] = []  # for its next shipment
        self._refused_kinds: set[str] = set()
        since_s, until_s = (number_in(facts, key) for key in ("delivered_s", "agent_lost_s"))
        if since_s and until_s and max(since_s, until_s) < 1 << 32:
            period = min(since_s, until_s) * 10**9, until_s * 10**9
            self.losses.append(Loss("agent", "died", UNCOUNTED, *period))

    def adopt(self, other: "Peer") -> None:
        """Connections that have waited are read in any order, so a child can come first."""
        is_above = self.process.pid == other._parent_pid or self.seen_pid in other._ancestors
        is_older = self.process.started_ns < other.process.started_ns
        if is_above and is_older and other._launch == self._launch and other is not self._root:
            other._parent = other._parent or self

    @property
    def _root(self) -> "Peer":
        peer = self
        while peer._parent:
            peer = peer._parent
        return peer

    def log(self, observers: Observers, text: str, level: Level = "info") -> None:
        """Once for each launch, since its ranks say the same and `serve` sees many launches."""
        observers.log_once(text, level, key=(self._launch, text))

    def with_declared_losses(self, shipment: Shipment) -> Shipment:
        losses, self.losses = self.losses, []
        return replace(shipment, losses=(*shipment.losses, *losses)) if losses else shipment

    def learn(self, facts: dict[str, str], observers: Observers) -> None:
        process = self.process
        process.name = facts.get("name", "")
        if command := facts.get("command", "").rstrip("\x1f"):
            process.command = shlex.join(words := command.split("\x1f"))
            if (title := redact(words[0])) != words[0]:  # its last "/" may be inside a secret
                process.name = title.rpartition("/")[2]
        process.pid_names[process.pid] = process.name
        process.simulated = "simulated" in facts
        process.launched_ns = number_in(facts, "launched_ns") or 0
        self._learn_rank(facts)
        version = number_in(facts, "cupti_version")
        if version not in (None, process.header.get("cupti_version")):
            process.header = process.header | {"cupti_version": version}
        self.device_uuids = re.findall("[0-9a-f]{32}", facts.get("devices", ""))
        process.gpu_status = facts.get("gpu", "")
        if process.gpu_status not in ("", "on"):
            self.log(observers, f"no GPU activity: {process.gpu_status}. CPU spans still stream.")
        if process.simulated:
            self.log(observers, "GPU activity is simulated: a stand-in for libcupti is loaded")
        self._torch, self.python = facts.get("torch", ""), number_in(facts, "python") or 0
        self.is_exiting = "python_exits" in facts
        for key in facts:
            if key.startswith("warning."):
                self.log(observers, facts[key], "warning")
            elif key.startswith("refused.") and key not in self._refused_kinds:
                self._refused_kinds.add(key)
                kind, now_ns = key.removeprefix("refused.")[:32], time.time_ns()
                self.log(observers, f"CUPTI refused to trace {kind}: {facts[key]}", "warning")
                self.losses.append(Loss("cupti", f"refused_{kind}", UNCOUNTED, now_ns, now_ns))

    def _learn_rank(self, facts: dict[str, str]) -> None:
        process = self.process
        process.job = job_in(facts, process.host)
        if found := rank_in(facts):
            self._rank_from, (_, process.rank, process.world_size) = found[:2], found
        told = re.fullmatch("([0-9]{1,9}) ([0-9]{1,9})", facts.get("distributed", ""))
        if told and int(told[2]) > 1:  # a group of one says nothing of the launcher's ranks
            self._is_distributed = True
            process.rank, process.world_size = map(int, told.groups())
        # Under Lightning, the process that starts the others is rank 0 itself.
        is_launched = found and found[0] != "LOCAL_RANK" and not self._has_inherited_rank
        if self._parent and (self._is_distributed or is_launched):
            self._parent._launched_ranks = True

    @property
    def is_child(self) -> bool:
        """Of a profiled process, with no rank of its own."""
        is_ranked = self._is_distributed or (self._rank_from and not self._has_inherited_rank)
        return self._parent is not None and not is_ranked

    def note_failure(self) -> None:
        if self._parent:
            self._parent.child_failed = True

    @property
    def _has_inherited_rank(self) -> bool:
        return bool(self._parent and self._parent._rank_from == self._rank_from)

    @property
    def _claim(self) -> tuple[str, int] | None:
        """Its job and its rank, unless it has no rank or has only inherited one."""
        has_rank = self._is_distributed or (self._rank_from and not self._has_inherited_rank)
        if not has_rank or self.process.helper:
            return None
        return self.process.job, self.process.rank

    def check_rank(self, peers: list["Peer"], observers: Observers) -> None:
        if (claim := self._claim) == self._checked_claim:
            return
        self._checked_claim = claim
        twins = (peer for peer in peers if peer is not self and peer._claim == claim)
        if claim and (twin := next(twins, None)):
            text = (
                f"pids {twin.process.pid} and {self.process.pid} both claim rank {claim[1]}"
                f"{f' of job {claim[0]}' * bool(claim[0])}, so only one is compared with "
                "the other ranks. Give separate jobs their own --job"
            )
            observers.log_once(text, "warning", key=(self._launch, claim[0], "rank"))

    def see(self, shipment: Shipment) -> None:
        """Judge the process by what it does. HTA keeps one file per rank, so only one may count."""
        if len(rows := shipment.rows):
            self._has_ops = self._has_ops or not rows.is_kind(_NO_WORK).all()
            if self.process.helper and not self._trains:
                self._trains = bool(len(marked_passes(rows)))
            if "device" in rows.columns:
                devices = rows["device"][rows.is_kind(GPU_WORK)]
                self.used_devices.update(np.bincount(devices[devices >= 0]).nonzero()[0].tolist())
                self._name_threads(rows)
        # A fork server, which has no ops, can stand between a rank and its workers.
        parent = self._parent
        while parent and parent._rank_from == self._rank_from and not parent._has_ops:
            parent = parent._parent
        is_alike = parent and parent._rank_from == self._rank_from and not self._is_distributed
        self.rank_peer = parent if is_alike else None
        is_rank = self.used_devices or self._trains or (self._is_distributed and self._has_ops)
        looks_like_helper = bool(self.rank_peer) or self._launched_ranks or not self._has_ops
        self.process.helper = looks_like_helper and not is_rank
        if parent and is_alike and parent._is_distributed:
            for name in ("rank", "world_size", "job"):
                setattr(self.process, name, getattr(parent.process, name))

    @property
    def may_be_rank(self) -> bool:
        """It is one, or may be one that has yet to run an op."""
        is_other = self.rank_peer or self._launched_ranks
        return self._is_distributed or not self.process.helper or not is_other

    def runs_torch_unobserved(self) -> bool:
        try:
            maps = b"" if self._torch else Path(f"/proc/{self.seen_pid}/maps").read_bytes()
        except OSError:
            return False
        return b"libtorch_python" in maps

    def _name_threads(self, rows: Rows) -> None:
        """A thread that only makes CUDA calls never passes through the collector."""
        pid, tids = self.process.pid, rows["tid"][rows.is_kind(CALLS)]
        for tid in set(tids[np.diff(tids, prepend=-1) != 0].tolist()):
            if (pid, tid) not in self.process.thread_names:
                name = f"thread {tid}"
                with contextlib.suppress(OSError):
                    comm = task_folder(self.seen_pid, tid) / "comm"
                    name = comm.read_text(errors="replace").strip()
                self.process.name_thread(pid, tid, name)


class Peers(list[Peer]):
    """The connected processes. It remembers some that have left, for their children's sake."""

    def __init__(self) -> None:
        super().__init__()
        self._departed: dict[tuple[str | None, int], tuple[Peer, int]] = {}  # and when

    def append(self, peer: Peer, /) -> None:
        for other in self:
            peer.adopt(other)
        super().append(peer)

    def remove(self, peer: Peer, /) -> None:
        super().remove(peer)
        peer.send = _send_nothing  # or it would keep its connection, with the decoder and its names
        self._departed[peer._launch, peer.process.pid] = peer, time.time_ns()
        if len(self._departed) > _MOST_DEPARTED:
            del self._departed[next(iter(self._departed))]

    def find(self, launch: str | None, pid: int, at_ns: int) -> Peer | None:
        """The one that had this pid at that time."""
        for peer in self:
            if (peer._launch, peer.process.pid) == (launch, pid):
                return peer
        if not (departed := self._departed.pop((launch, pid), None)):
            return None
        self._departed[launch, pid] = peer, left_ns = departed  # so it is the last to go
        return peer if left_ns >= at_ns else None
