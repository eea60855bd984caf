"""The timelines of all processes, in bounded memory."""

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
        tracks = self.tracks.values()
        for tier, share in enumerate(TIER_SHARES):
            while (
                sum(track.tier_bytes[tier] for track in tracks) > share * self.history.limit_bytes
            ):
                # The largest gives way, so that a flood costs the others nothing. What has ended
                # counts for more, or it would keep its share for ever.
                max(tracks, key=lambda one: one.tier_bytes[tier] * (1 + 7 * one.has_ended)).age(
                    tier
                )

    def _forget_ended(self) -> None:
        ended = [track for track in self.tracks.values() if track.has_ended]
        ended.sort(key=lambda track: (any(track.tiers), not track.process.helper, track.clock_ns))
        for at, track in enumerate(ended):
            is_empty = not any(track.tiers) and not track.gaps
            if is_empty or len(ended) - at > max(ENDED_KEPT, self._most_living):
                del self.tracks[track.process.key]

    def shown(self) -> list[Track]:
        """The tracks that have something to show, in the order of the page."""
        tracks = [one for one in self.tracks.values() if one.version]
        is_going_on = {one.process.job for one in tracks if not one.has_ended}
        ranks = {_rank_of(one.process) for one in tracks if not one.process.helper}

        def order(track: Track) -> tuple[object, ...]:
            """Workers follow their rank, and launchers come last."""
            own = track.process
            is_launcher, is_over = _rank_of(own) not in ranks, own.job not in is_going_on
            return is_launcher, is_over, own.job, own.rank, own.helper, own.key

        return sorted(tracks, key=order)

    @property
    def now_ns(self) -> int:
        tracks = [one for one in self.tracks.values() if one.version]
        living = [one for one in tracks if not one.has_ended]
        return max((one.clock_ns for one in living or tracks), default=0)

    def pin(self, viewer: Hashable, from_ns: int, to_ns: int) -> None:
        """Keep the activities around a paused view, so that it can still be zoomed into later."""
        middle_ns, limit = (from_ns + to_ns) // 2, self.history.limit_bytes
        if (known := self._pins.get(viewer)) and known[0] <= middle_ns <= known[1]:
            return
        held = [one for track in self.tracks.values() for one in track.held(from_ns, to_ns)]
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
