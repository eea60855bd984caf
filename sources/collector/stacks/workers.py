"""Samples a rank's DataLoader workers while it waits for them."""

from collections.abc import Collection

import trio

from ....stream.model.stacks import END_OF_LANES, WORKER_LANES
from ..peers import Peer
from .lanes import StackLanes
from .places import places
from .py_spy import PySpyRun
from .schedule import Schedule
from .target import SamplerError, Target

_SECONDS = 2.0
_AT_ONCE = 8
_MOST_FAILURES = 2  # after which a helper is taken to be no worker


class Workers:
    def __init__(
        self, rank: Peer, targets: Collection[Target], lanes: StackLanes, schedule: Schedule
    ) -> None:
        """`targets` are all the connected processes."""
        self.recordings: set[PySpyRun] = set()
        self._rank, self._targets, self._lanes, self._schedule = rank, targets, lanes, schedule
        self._numbers: dict[Target, int] = {}  # the least recently sampled comes first

    def sample(self, nursery: trio.Nursery, is_stalled: bool, now_ns: int) -> None:
        """One at a time, since all do the same. In a stall, any may be the one that is stuck."""
        room = (_AT_ONCE if is_stalled else 1) - len(self.recordings)
        if room <= 0 or not self._schedule.can_afford(now_ns, is_stalled):
            return
        self._number_workers()
        busy = {recording.target for recording in self.recordings}
        for target in [target for target in self._numbers if target not in busy][:room]:
            if not places().workers.take(target):
                break
            number = self._numbers[target] = self._numbers.pop(target)
            self.recordings.add(recording := PySpyRun(target, self._schedule.usual_hz))
            nursery.start_soon(self._record, recording, number)

    def _number_workers(self) -> None:
        """Each epoch has new ones, which take over the lanes."""
        helpers = [target for target in self._targets if target.peer.rank_peer is self._rank]
        workers = [
            target for target in helpers if target.peer.python and target.failures < _MOST_FAILURES
        ]
        known = {target: number for target, number in self._numbers.items() if target in workers}
        new = [target for target in workers if target not in known]
        free = (lane for lane in range(END_OF_LANES - WORKER_LANES) if lane not in known.values())
        self._numbers = dict(zip(new, free, strict=False)) | known

    async def _record(self, recording: PySpyRun, number: int) -> None:
        target = recording.target
        try:
            seen = await recording.run(_SECONDS)
            is_worker = self._lanes.add_worker(number, seen, recording.hz) or not seen
        except SamplerError:  # most often, its epoch has just ended
            is_worker = False
        finally:
            places().workers.give_back(target)
        target.failures = 0 if is_worker else target.failures + 1
        self._schedule.account_extra(recording.cpu_ns)
        self.recordings.remove(recording)
