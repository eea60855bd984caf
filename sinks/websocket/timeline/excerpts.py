"""The exact activities of a stretch, for a download."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ....stream.analysis.time.stretch import earlier_launches
from ....stream.model.batch import Batch
from ....stream.model.rows import Rows
from .items import overlapping
from .timeline import Timeline
from .track import Track

Period = tuple[int, int]


class Excerpt(NamedTuple):
    """Of one process."""

    batch: Batch
    period: Period  # that its time split is for
    missing: list[Period]  # in order: the times whose activities are gone

    @property
    def missing_ns(self) -> int:
        return sum(end_ns - start_ns for start_ns, end_ns in self.missing)

    def after(self, earlier: "Excerpt") -> "Excerpt":
        """With the other in place of all that ends by the time from which this one is whole."""
        cut_ns, own, other = self.missing[-1][1], self.batch, earlier.batch
        rows = other.rows.where(other["end_ns"] <= cut_ns), own.rows.where(own["end_ns"] > cut_ns)
        snapshot = own.snapshot.with_names_of(other.snapshot)
        batch = replace(own, rows=Rows.concat(rows), incidents=other.incidents, snapshot=snapshot)
        period = min(self.period[0], earlier.period[0]), self.period[1]
        return Excerpt(batch, period, earlier.missing)


def excerpts_of(timeline: Timeline, from_ns: int, to_ns: int) -> Iterator[Excerpt]:
    for track in timeline.shown():
        rows = Rows.concat(
            overlapping(one.rows, from_ns, to_ns) for one in track.held(from_ns, to_ns)
        )
        launched_ns = int(rows["launch_ns"][rows["launch_ns"] > 0].min(initial=from_ns))
        before = (one.rows for one in track.held(launched_ns, from_ns))
        rows = Rows.concat([*(earlier_launches(one, rows, from_ns) for one in before), rows])
        gaps = (one for one in track.gaps if one.end_ns >= from_ns and one.start_ns <= to_ns)
        still_open = track.open_spans.where(track.open_spans["start_ns"] <= to_ns)
        batch = Batch(track.process, rows, track.clock_ns, still_open, tuple(gaps))
        yield Excerpt(batch, track.accounted(from_ns, to_ns), _missing(track, from_ns, to_ns))


def _missing(track: Track, from_ns: int, to_ns: int) -> list[Period]:
    gone = [
        one.last_ns
        for segment in track.segments(from_ns, to_ns)
        for one in segment.references
        if one.last_ns >= from_ns and one.first_ns <= to_ns and one.batch() is None
    ]
    began_ns = max(from_ns, track.began_ns)
    if track.tiers[-1] and began_ns < track.first_ns:  # not even an outline may be left
        gone.append(track.first_ns)
    return [(began_ns, min(max(gone), to_ns))] if gone else []
