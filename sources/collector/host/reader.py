"""Reads every rank and its DataLoader workers once a second, off the agent's loop."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, partial

import trio

from ....stream.model.host import Limit
from ..peers import Peer
from .cgroups import folders_of, quota_in, room_in, room_on_host
from .meter import Reading
from .processes import Usage, children_of, idle_times, size_limits_of, stat_of, usage_of

SAMPLE_SECONDS = 1.0
_PATIENCE_SECONDS = 10.0
_MOST_THREADS = 8  # all but one of them are blocked
_MOST_CHILDREN = 256


class Round:
    """One reading of several processes. What they share is read once."""

    def __init__(self, root: str = "") -> None:
        self.pid = 0  # the rank that is being read
        self._root = root
        self._room_in, self._quota_in = cache(room_in), cache(quota_in)
        self._room_on_host = cache(partial(room_on_host, root))
        self._idle_times = cache(partial(idle_times, root))

    def read(self, helpers: dict[int, list[int]]) -> dict[int, Reading]:
        """Takes each rank's pid, with those of the helpers that are known to work for it."""
        groups = {pid: folders_of(self._root, pid, "memory") for pid in helpers}
        sharers = Counter(folder for own in groups.values() for folder in ("", *own))
        found = {}
        for pid in helpers:
            self.pid = pid
            if reading := self._read_rank(pid, helpers[pid], groups[pid], sharers):
                found[pid] = reading
        self.pid = 0
        return found

    def _read_rank(
        self, pid: int, helpers: list[int], groups: list[str], sharers: Counter[str]
    ) -> Reading | None:
        root = self._root
        if not (stat := stat_of(root, pid)) or not (own := usage_of(root, pid, stat)):
            return None
        workers = self._read_workers([*helpers, *children_of(root, pid)])
        rooms = filter(None, (self._room_on_host(), *map(self._room_in, groups)))
        limits = {}
        if room := min(rooms, key=lambda room: room.free_bytes, default=None):
            name = "cgroup" if room.owner else "host"
            limits[name] = Limit(room.limit_bytes, room.free_bytes, sharers[room.owner])
        # Each process has these to itself, and the workers inherit them.
        everyone = own, *workers.values()
        sizes = {
            "RLIMIT_AS": max(usage.mapped_bytes for usage in everyone),
            "RLIMIT_DATA": max(usage.data_bytes for usage in everyone),
        }
        for (name, size), limit in zip(sizes.items(), size_limits_of(root, pid), strict=True):
            if limit:
                limits[name] = Limit(limit, max(limit - size, 0))
        folders = folders_of(root, pid, "cpu")
        quotas = {folder: quota for folder in folders if (quota := self._quota_in(folder))}
        return Reading(own, workers, limits, quotas, self._idle_times() if workers else {})

    def _read_workers(self, pids: list[int]) -> dict[int, Usage]:
        workers = {}
        for pid in list(dict.fromkeys(pids))[:_MOST_CHILDREN]:
            stat = stat_of(self._root, pid)
            if stat and stat.is_worker and (usage := usage_of(self._root, pid, stat)):
                workers[pid] = usage
        return workers


def _is_read(peer: Peer) -> bool:
    """A program with neither Python nor a GPU is no job, whatever has loaded the collector."""
    return peer.may_be_rank and bool(peer.python or peer.device_uuids)


class HostReader:
    """A process whose files block is left out for as long as they do, and the others go on."""

    def __init__(
        self, peers: Callable[[], Iterable[Peer]], is_wanted: Callable[[], bool], root: str = ""
    ) -> None:
        self._peers, self._is_wanted, self._root = peers, is_wanted, root
        self._threads = trio.CapacityLimiter(_MOST_THREADS)
        self._blocked: dict[int, Round] = {}  # by pid

    async def run(self, warn: Callable[[str], None]) -> None:
        while True:
            await trio.sleep(SAMPLE_SECONDS)
            if self._is_wanted():
                await self.sample(warn)

    async def sample(self, warn: Callable[[str], None]) -> None:
        peers = {peer.seen_pid: peer for peer in self._peers() if peer.seen_pid}
        self._blocked = {pid: stuck for pid, stuck in self._blocked.items() if stuck.pid == pid}
        ranks = (pid for pid, peer in peers.items() if _is_read(peer))
        helpers = {pid: list[int]() for pid in ranks if pid not in self._blocked}
        if not helpers:
            return
        for pid, peer in peers.items():
            if peer.rank_peer and peer.rank_peer.seen_pid in helpers:
                helpers[peer.rank_peer.seen_pid].append(pid)
        current = Round(self._root)
        with trio.move_on_after(_PATIENCE_SECONDS) as waiting:
            readings = await trio.to_thread.run_sync(
                current.read, helpers, abandon_on_cancel=True, limiter=self._threads
            )
            for pid, reading in readings.items():
                peers[pid].host.add(reading)
        if waiting.cancelled_caught and (pid := current.pid):
            self._blocked[pid] = current
            warn(f"the memory and CPU of pid {pid} are not read while /proc does not answer")
