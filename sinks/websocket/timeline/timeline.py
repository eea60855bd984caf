"""The timelines of all processes, in bounded memory."""

import heapq
from collections.abc import Hashable

from ....stream.model.batch import Batch
from ....stream.model.process import Process
from ....stream.recording.memory import ENDED_KEPT
from ....stream.runtime.history import History, weight_of
from .track import Track

# Of the history's size, and on top of it.
TIER_SHARES = (1 / 12, 1 / 24, 1 / 24)
PIN_SHARE, ALL_PINS_SHARE = 1 / 4, 1 / 2


def _rank_of(process: Process) -> tuple[str, str, int, int | None]:
    return process.job, process.host, process.rank, process.world_size


def _weight(track: Track, tier: int) -> int:
    """What has ended counts for more, or it would keep its share for ever."""
    return track.tier_bytes[tier] * (8 if track.has_ended else 1)


class Timeline:
    def __init__(self, history: History) -> None:
        self.tracks: dict[int, Track] = {}  # by the process's key
        self.history = history
        self._pins: dict[Hashable, tuple[int, int, list[Batch], int]] = {}
        self._most_living = 0

    def add(self, batch: Batch) -> None:
        """Takes what `History.add` has returned, and refers to the history's copy of it."""
        key = batch.process.key
        if key not in self.tracks:
            self.tracks[key] = Track(batch.process)
            living = sum(not track.has_ended for track in self.tracks.values())
            self._most_living = max(self._most_living, living)
        track = self.tracks[key]
        if track.add(batch, self.history.copy_of(batch) or batch):
            track.flush()
            self._make_room()
        if batch.final:
            self._forget_ended()

    def flush(self) -> None:
        for track in self.tracks.values():
            track.flush()
        self._make_room()

    def _make_room(self) -> None:
        for tier, share in enumerate(TIER_SHARES):
            tracks = list(self.tracks.values())
            excess = (
                sum(track.tier_bytes[tier] for track in tracks) - share * self.history.limit_bytes
            )
            if excess <= 0:
                continue
            # The largest gives way, so that a flood costs the others nothing.
            largest = [(-_weight(track, tier), at) for at, track in enumerate(tracks)]
            heapq.heapify(largest)
            while excess > 0:
                track = tracks[at := largest[0][1]]
                excess -= track.tier_bytes[tier]
                track.age(tier)
                excess += track.tier_bytes[tier]
                heapq.heapreplace(largest, (-_weight(track, tier), at))

    def _forget_ended(self) -> None:
        ended = [track for track in self.tracks.values() if track.has_ended]
        ended.sort(key=lambda track: (any(track.tiers), not track.process.helper, track.clock_ns))
        for at, track in enumerate(ended):
            is_empty = not any(track.tiers) and not track.gaps
            if is_empty or len(ended) - at > max(ENDED_KEPT, self._most_living):
                del self.tracks[track.process.key]

    def shown(self) -> list[Track]:
        """The tracks that have something to show, in the order of the page."""
        tracks = [track for track in self.tracks.values() if track.version]
        is_going_on = {track.process.job for track in tracks if not track.has_ended}
        ranks = {_rank_of(track.process) for track in tracks if not track.process.helper}

        def order(track: Track) -> tuple[object, ...]:
            """Workers follow their rank, and launchers come last."""
            own = track.process
            is_launcher, is_over = _rank_of(own) not in ranks, own.job not in is_going_on
            return is_launcher, is_over, own.job, own.rank, own.helper, own.key

        return sorted(tracks, key=order)

    @property
    def now_ns(self) -> int:
        tracks = [track for track in self.tracks.values() if track.version]
        living = [track for track in tracks if not track.has_ended]
        return max((track.clock_ns for track in living or tracks), default=0)

    def partly_held(self, from_ns: int, to_ns: int) -> dict[int, int | None]:
        """Where what it holds of each process begins, or None if it has all of this period."""
        held: dict[int, int | None] = {}
        for track in self.shown():
            is_whole = track.first_ns <= from_ns and None not in track.batches(from_ns, to_ns)
            held[track.process.key] = None if is_whole else track.first_ns
        return held

    def pin(self, viewer: Hashable, from_ns: int, to_ns: int) -> None:
        """Keep the activities around a paused view, so that it can still be zoomed into later."""
        middle_ns, limit = (from_ns + to_ns) // 2, self.history.limit_bytes
        if (known := self._pins.get(viewer)) and known[0] <= middle_ns <= known[1]:
            return
        held = [batch for track in self.tracks.values() for batch in track.held(from_ns, to_ns)]
        held.sort(key=lambda batch: abs(batch.clock_ns - middle_ns))
        kept, size, reach_ns = [], 0, (to_ns - from_ns) // 2
        for batch in held:
            if size > PIN_SHARE * limit:
                reach_ns = abs(batch.clock_ns - middle_ns)
                break
            kept.append(batch)
            size += weight_of(batch)
        if kept:
            self.unpin(viewer)
            self._pins[viewer] = middle_ns - reach_ns, middle_ns + reach_ns, kept, size
        while len(self._pins) > 1 and (
            sum(size for *_, size in self._pins.values()) > ALL_PINS_SHARE * limit
        ):
            self.unpin(next(iter(self._pins)))

    def unpin(self, viewer: Hashable) -> None:
        self._pins.pop(viewer, None)
