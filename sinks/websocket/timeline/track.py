"""One process's part of the timeline."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ....stream.model.batch import Batch
from ....stream.model.digest import Step
from ....stream.model.incident import Incident
from ....stream.model.kinds import Kind
from ....stream.model.losses import PAUSED, Loss, compact_losses
from ....stream.model.process import Process
from ....stream.model.rows import FOREVER, NO_ROWS, NO_TIME, Rows, overlapping
from ....stream.recording.memory import Reference
from .items import SOURCE_COLUMNS, items_of, merged
from .lanes import Lanes, device_of
from .matches import COLUMNS as MATCHED_COLUMNS
from .segment import Segment, joined, names_in, text_bytes

LEVELS = (20, 25, 30)  # outlines of about 1 ms, 30 ms and 1 s, each older than the one before
SEGMENT_NS = 10**9
SEGMENT_ROWS = 1 << 15
MAX_GAPS, MAX_STEPS = 128, 512
_MOST_PENDING = 64
_JOINED_AT_ONCE = 16
_KNOWN_NAMES = 1 << 13
_COUNTER_REACH_NS = 10 * 10**9

Filter = Callable[[Rows], Rows]


class Change(NamedTuple):
    low_start_ns: int
    low_end_ns: int


class Track:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.lanes = Lanes(process)
        self.steps: list[Step] = []  # for the strip, so not all of the older ones
        self.hang: Incident | None = None
        self.tiers: list[deque[Segment]] = [deque() for _ in LEVELS]
        self.tier_bytes = [0] * len(LEVELS)
        self.version = 0
        self.clock_ns = NO_TIME
        self.has_ended = False
        self.open_spans = NO_ROWS
        self.gaps: list[Loss] = []
        self.devices: set[int] = set()
        self._changes: deque[Change] = deque(maxlen=256)
        self._pending: list[Batch] = []
        self._pending_rows = 0
        self._has_news = False
        self._names: set[str] = set()
        self._has_clock = process.origin.has_heartbeat or process.origin.is_remote

    def add(self, batch: Batch, held: Batch) -> bool:
        """`held` is the history's copy. Returns whether `flush` is due even with no viewer."""
        self._has_news, self.has_ended = True, batch.final
        self.open_spans = NO_ROWS if batch.final else batch.open_spans
        self.clock_ns = batch.clock_ns if self._has_clock else max(self.clock_ns, batch.clock_ns)
        if batch.digest:
            self.hang = batch.digest.hang
            self.add_steps(batch.digest.steps)
        if drops := [loss for loss in batch.losses if loss.reason != PAUSED]:
            self.gaps = [*compact_losses((*self.gaps, *drops), MAX_GAPS)]
        if len(held):
            self._pending.append(held)
            self._pending_rows += len(held)
        is_full = self._pending_rows >= SEGMENT_ROWS or len(self._pending) >= _MOST_PENDING
        return is_full or batch.final

    def add_steps(self, new: list[Step]) -> None:
        self.steps += new
        while len(steps := self.steps) > MAX_STEPS:
            # The slower of each older pair stays, since that is the one that people look for.
            half = len(steps) // 4 * 2
            pairs = zip(steps[:half:2], steps[1:half:2], strict=True)
            steps[:half] = [max(pair, key=lambda step: step.time_ns) for pair in pairs]

    def flush(self) -> None:
        """Make what was added visible, as a new version."""
        if not self._has_news:
            return
        change = Change(FOREVER, FOREVER)
        if self._pending:
            segment, newest = self._segment(), self.tiers[0]
            change = Change(segment.first_ns, segment.low_end_ns)
            if self.has_ended or not self._has_clock:
                self.clock_ns = max(self.clock_ns, segment.last_ns)
            if newest and newest[-1].rows + segment.rows < SEGMENT_ROWS:
                if abs(segment.last_ns - newest[-1].low_end_ns) < SEGMENT_NS:
                    self.tier_bytes[0] -= newest[-1].bytes
                    segment = joined([newest.pop(), segment], segment.level)
            newest.append(segment)
            self.tier_bytes[0] += segment.bytes
        self._changes.append(change)
        self.version, self._has_news = self.version + 1, False

    def take_open_spans(self, living: "Track") -> None:
        """For a track read from the store, which has only spans that have ended."""
        spans = living.open_spans.where(living.open_spans["start_ns"] <= self.clock_ns)
        if not np.array_equal(spans["start_ns"], self.open_spans["start_ns"]):
            self.open_spans, self._has_news = spans, True
            self.flush()

    def _segment(self) -> Segment:
        batches, rows = self._pending, self._pending_rows
        self._pending, self._pending_rows = [], 0
        outline = items_of([batch.rows for batch in batches], self.lanes, LEVELS[0])
        new = names_in(outline) - self._names
        self._names = self._names | new if len(self._names) < _KNOWN_NAMES else set()
        if len(outline):
            self.devices |= set(map(device_of, set(outline["lane"].tolist()))) - {-1}
        low_end_ns = min(int(batch["end_ns"].min()) for batch in batches)
        references = list(map(Reference.to, batches))
        return Segment(LEVELS[0], outline, references, low_end_ns, rows, text_bytes(new))

    def age(self, tier: int) -> None:
        """Move the oldest segments of a tier to the next, or forget one of the last."""
        own, is_last = self.tiers[tier], tier == len(LEVELS) - 1
        count = 1 if is_last else min(_JOINED_AT_ONCE, (len(own) + 3) // 4)
        leaving = [own.popleft() for _ in range(count)]
        self.tier_bytes[tier] -= sum(segment.bytes for segment in leaving)
        if not is_last:
            self.tiers[tier + 1].append(segment := joined(leaving, LEVELS[tier + 1]))
            self.tier_bytes[tier + 1] += segment.bytes

    @property
    def first_ns(self) -> int:
        """Where what is held begins. A span that was open for days does not move this."""
        if (oldest := next(self.segments(), None)) is None:
            return int(self.open_spans["start_ns"].min(initial=self.clock_ns))
        reach_ns = 0 if self.tiers[-1] else max(oldest.last_ns - oldest.low_end_ns, 60 * SEGMENT_NS)
        earliest_ns = min(segment.first_ns for segment in self.segments())
        return max(earliest_ns, oldest.low_end_ns - reach_ns)

    def change_since(self, version: int) -> Change | None:
        """What has changed since that version, or None if it is too old to tell."""
        if (count := self.version - version) > len(self._changes):
            return None
        recent = [Change(FOREVER, FOREVER), *(self._changes[-1 - at] for at in range(count))]
        return Change(*map(min, zip(*recent, strict=True)))

    def segments(self, from_ns: int = NO_TIME, to_ns: int = FOREVER) -> Iterator[Segment]:
        for tier in reversed(self.tiers):
            yield from (own for own in tier if own.last_ns >= from_ns and own.first_ns <= to_ns)

    def batches(self, from_ns: int, to_ns: int) -> list[Batch | None]:
        segments = self.segments(from_ns, to_ns)
        return [batch for segment in segments for batch in segment.batches(from_ns, to_ns)]

    def held(self, from_ns: int, to_ns: int) -> list[Batch]:
        return [batch for batch in self.batches(from_ns, to_ns) if batch is not None]

    def items(self, from_ns: int, to_ns: int, level: int, keep: Filter | None = None) -> Rows:
        """`keep` chooses by name, so it looks at exact activities wherever they are held."""
        exact, outlines = [], []
        for segment in self.segments(from_ns, to_ns):
            batches = segment.batches(from_ns, to_ns) if keep or level < segment.level else [None]
            if None in batches:
                outlines.append(segment.outline)
            else:
                columns = *SOURCE_COLUMNS, "metadata", *(MATCHED_COLUMNS if keep else ())
                exact += [batch.rows.only(*columns) for batch in batches if batch]
        rows, outline = (overlapping(Rows.concat(own), from_ns, to_ns) for own in (exact, outlines))
        if keep:
            rows, outline = keep(rows), keep(outline)
        return merged(Rows.concat([items_of([rows], self.lanes, level), outline]), level)

    def readings_before(self, time_ns: int) -> Rows:
        """Each counter's last value before this time."""
        segments = self.segments(time_ns - _COUNTER_REACH_NS, time_ns)
        outlines = (segment.outline for segment in segments)
        found = Rows.concat(items.where(items["kind"] == Kind.COUNTER.value) for items in outlines)
        if not len(found := found.where(found["end_ns"] < time_ns)):
            return NO_ROWS
        found = found.take(found["end_ns"].argsort()[::-1])
        return found.take(np.unique(found["lane"], return_index=True)[1])
