"""Samples a rank's DataLoader workers while it waits for them."""

from collections.abc import Collection

import trio

from ....stream.model.stacks import END_OF_LANES, WORKER_LANES
from ..peers import Peer
from .access import SamplerError
from .lanes import StackLanes
from .places import places
from .py_spy import PySpyRun
from .schedule import Schedule

_SECONDS = 2.0
_AT_ONCE = 8
_MOST_FAILURES = 2  # after which a helper is taken to be no worker


class Workers:
    def __init__(
        self, rank: Peer, peers: Collection[Peer], lanes: StackLanes, schedule: Schedule
    ) -> None:
        self.recordings: set[PySpyRun] = set()
        self._rank, self._peers, self._lanes, self._schedule = rank, peers, lanes, schedule
        self._numbers: dict[Peer, int] = {}  # the least recently sampled comes first

    def sample(self, nursery: trio.Nursery, is_stalled: bool, now_ns: int) -> None:
        """One at a time, since all do the same. In a stall, any may be the one that is stuck."""
        room = (_AT_ONCE if is_stalled else 1) - len(self.recordings)
        if room <= 0 or not self._schedule.can_afford(now_ns, is_stalled):
            return
        self._number_workers()
        busy = {recording.peer for recording in self.recordings}
        for worker in [peer for peer in self._numbers if peer not in busy][:room]:
            if not places().workers.take(worker):
                break
            number = self._numbers[worker] = self._numbers.pop(worker)
            self.recordings.add(recording := PySpyRun(worker, self._schedule.usual_hz))
            nursery.start_soon(self._record, recording, number)

    def _number_workers(self) -> None:
        """Each epoch has new ones, which take over the lanes."""
        helpers = [peer for peer in self._peers if peer.rank_peer is self._rank and peer.python]
        workers = [peer for peer in helpers if peer.missed_workers < _MOST_FAILURES]
        known = {peer: number for peer, number in self._numbers.items() if peer in workers}
        new = [peer for peer in workers if peer not in known]
        free = (lane for lane in range(END_OF_LANES - WORKER_LANES) if lane not in known.values())
        self._numbers = dict(zip(new, free, strict=False)) | known

    async def _record(self, recording: PySpyRun, number: int) -> None:
        peer = recording.peer
        try:
            seen = await recording.run(_SECONDS)
            is_worker = self._lanes.add_worker(number, seen, recording.hz) or not seen
        except SamplerError:  # most often, its epoch has just ended
            is_worker = False
        finally:
            places().workers.give_back(peer)
        peer.missed_workers = 0 if is_worker else peer.missed_workers + 1
        self._schedule.account_extra(recording.cpu_ns)
        self.recordings.remove(recording)
