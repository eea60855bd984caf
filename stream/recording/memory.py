"""An agent's memory as a Recording. It keeps less detail of older time."""

import copy
import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, Self, TypeVar

from ..analysis.incidents.policy import owner_of
from ..model.batch import Batch
from ..model.digest import CollectiveCall, Digest, Standing, Step
from ..model.incident import Incident
from ..model.interruption import Interruption, joined
from ..model.losses import Loss, compact_losses
from ..model.metadata import mark_unfinished
from ..model.outline import Outline
from ..model.process import Process
from ..model.recorded import RecordedProcess
from ..model.rows import NO_ROWS, NO_TIME, Period, Rows, overlapping
from ..wire.store.summaries import stored_calls, stored_interruptions, stored_steps
from ..wire.store.tables import Collectives, Interruptions, Minutes, Steps, StoreTable
from .digest_history import DigestHistory
from .minutes import Minute
from .recording import Periods, Summed

T = TypeVar("T", bound=StoreTable)
Item = TypeVar("Item")

ENDED_KEPT = 64
# Of all processes together, and the least of one.
_ROWS, _FEWEST_ROWS = 1 << 17, 512
_PERIODS, _FEWEST_PERIODS, _MOST_PERIODS = 256, 8, 192
_MOST_LOSSES, _MOST_INCIDENTS, _MOST_INTERRUPTIONS = 128, 256, 128
_FIRST_RANKS_KEPT = 16
_JOINED_AT_ONCE = 256
_OUTLINE_ROWS = 16
_CUT_ROWS = 2_000_000
_NAMES, _ALL_NAMES = 1 << 11, 1 << 16


class Reference(NamedTuple):
    """A weak reference to a batch, which the history or a paused viewer keeps alive."""

    first_ns: int
    last_ns: int
    rows: int
    batch: Callable[[], Batch | None]

    @staticmethod
    def to(batch: Batch) -> "Reference":
        period = int(batch["start_ns"].min()), int(batch["end_ns"].max())
        return Reference(*period, len(batch), weakref.ref(batch))


def without_gone(references: Iterable[Reference]) -> list[Reference]:
    """Neighbours whose batches are gone become one."""
    kept: list[Reference] = []
    for is_gone, run in itertools.groupby(references, lambda own: own.batch() is None):
        if is_gone:
            firsts, lasts, _, gone = zip(*run, strict=True)
            kept.append(Reference(min(firsts), max(lasts), 0, gone[0]))
        else:
            kept += run
    return kept


class _Latest(Generic[T, Item]):
    """The latest rows of one table, in parts that each know their period."""

    def __init__(self, table: type[T], as_rows: Callable[[Sequence[Item]], T]) -> None:
        self.forgotten_ns = NO_TIME  # the end of the latest that it has let go
        self._table, self._as_rows = table, as_rows
        self._parts: deque[tuple[int, int, T]] = deque()
        self._new: list[Item] = []

    def add(self, items: Sequence[Item], most: float) -> None:
        self._new += items
        if len(self._new) >= _JOINED_AT_ONCE:
            self._join()
        while (len(self._parts) - 2) * _JOINED_AT_ONCE > most:
            _, self.forgotten_ns, _ = self._parts.popleft()

    def _join(self) -> None:
        if not self._new:
            return
        rows, self._new = self._as_rows(self._new), []
        if self._parts and len(self._parts[-1][2]) < _JOINED_AT_ONCE:
            rows = self._table.concat([self._parts.pop()[2], rows])
        for first in range(0, len(rows), _JOINED_AT_ONCE):
            part = rows.between(first, first + _JOINED_AT_ONCE)
            self._parts.append((int(part["start_ns"].min()), int(part.ends.max()), part))

    def snapshot(self) -> Self:
        taken = copy.copy(self)
        taken._parts, taken._new = self._parts.copy(), self._new.copy()
        return taken

    def touching(self, period: Period) -> T:
        self._join()
        near = (part for start, end, part in self._parts if end >= period[0] and start <= period[1])
        return self._table.concat(near).touching(period).by_start()


def _last_of(outlines: list[Outline], most_rows: float) -> list[Outline]:
    """Each takes the room of some rows more than it has."""
    if most_rows == math.inf:
        return outlines
    rows = itertools.accumulate(len(outline) + _OUTLINE_ROWS for outline in reversed(outlines))
    kept = sum(1 for _ in itertools.takewhile(lambda count: count <= most_rows, rows))
    return outlines[len(outlines) - kept :]


class _Held:
    def __init__(self, process: Process, most_names: int) -> None:
        self.recorded, self.digests = RecordedProcess(process), DigestHistory(most_names)
        self.references: list[Reference] = []
        self.open_spans = NO_ROWS
        self.steps = _Latest[Steps, Step](Steps, stored_steps)
        self.calls = _Latest[Collectives, CollectiveCall](Collectives, stored_calls)
        self.minutes = _Latest[Minutes, Minutes](Minutes, Minutes.concat)
        self.minute: Minute | None = None
        self.outlines: list[Outline] = []  # never changed, only replaced
        self.interruptions: list[Interruption] = []  # the same
        self.incidents: deque[Incident] = deque()
        self.losses: tuple[Loss, ...] = ()

    def snapshot(self) -> "_Held":
        taken, process = copy.copy(self), copy.copy(self.recorded.process)
        for name in ("header", "trace_ids", "pid_names", "thread_names"):
            setattr(process, name, dict(getattr(process, name)))
        taken.recorded = replace(self.recorded, process=process)
        taken.references, taken.incidents = self.references.copy(), self.incidents.copy()
        taken.digests, taken.steps = self.digests.snapshot(), self.steps.snapshot()
        taken.calls, taken.minutes = self.calls.snapshot(), self.minutes.snapshot()
        taken.minute = self.minute.snapshot() if self.minute else None
        return taken


class MemoryRecording:
    """With `keeps_all_names` it is for files, which end, and it forgets nothing but activities."""

    def __init__(self, keeps_all_names: bool = False) -> None:
        self.damaged: dict[str, Loss] = {}
        self.keeps_all_names = keeps_all_names
        self._held: dict[Process, _Held] = {}
        self.before_forgetting: Callable[[RecordedProcess], None] = lambda _: None
        self._most_living = 0
        self._kept_alive: list[Batch] = []
        self._cut_rows = 0

    def add(self, batch: Batch, kept: Batch | None) -> None:
        """`kept` has its activities, for as long as something else keeps it alive."""
        process, is_bounded = batch.process, not self.keeps_all_names
        if process not in self._held:
            if is_bounded:
                self._shrink_ended()
            self._held[process] = _Held(process, _NAMES if is_bounded else _ALL_NAMES)
        held = self._held[process]
        held.recorded.follow(batch)
        held.recorded.is_being_recorded = not batch.final
        if process.cut and process.cut.extent:
            held.recorded.start_ns, held.recorded.end_ns = process.cut.period
            self._cut_rows += len(batch)
            # It is summarised from its activities, as its stretch was.
            if not is_bounded and self._cut_rows <= _CUT_ROWS:
                self._kept_alive.append(batch)
        held.open_spans = NO_ROWS if batch.final else batch.open_spans
        if len(batch):
            held.references.append(Reference.to(batch if kept is None else kept))
            if not len(held.references) % _JOINED_AT_ONCE:
                held.references = without_gone(held.references)
        if batch.losses:
            most = _MOST_LOSSES if is_bounded else 1 << 16
            held.losses = compact_losses((*held.losses, *batch.losses), most)
        for incident in batch.incidents:
            owner = self._held.get(owner_of(incident, batch, self._held), held)
            owner.incidents.append(incident)
            if is_bounded and len(owner.incidents) > _MOST_INCIDENTS:
                owner.incidents.popleft()
        if batch.digest:
            self._add_digest(held, batch.digest)
        for rank, standing in batch.standings.items():
            if (peer := self._held.get(rank)) and peer.minute:
                peer.minute.standing = standing
        if batch.final and is_bounded:
            self._forget_ended()

    def _add_digest(self, held: _Held, digest: Digest) -> None:
        shares = len(self._held)
        most = math.inf if self.keeps_all_names else max(_ROWS // shares, _FEWEST_ROWS)
        held.digests.add(digest, min(max(_PERIODS // shares, _FEWEST_PERIODS), _MOST_PERIODS))
        held.steps.add(digest.steps, most)
        held.calls.add(digest.collectives, min(most, _ROWS))
        if digest.outlines:
            held.outlines = _last_of([*held.outlines, *digest.outlines], most / 4)
        if digest.interruptions:
            held.interruptions = [*held.interruptions, *digest.interruptions]
            if not self.keeps_all_names and len(held.interruptions) > _MOST_INTERRUPTIONS:
                held.interruptions = joined(held.interruptions, _MOST_INTERRUPTIONS * 3 // 4)
        process, before = held.recorded.process, held.minute
        if not process.rank and not process.helper and not self.keeps_all_names:
            most = min(most * (process.world_size or 1), _ROWS)  # its minutes are its job's clock
        if before is None or before.is_over or not before.is_continued_by(digest):
            held.minutes.add([before.row()] if before else [], most)
            start_ns = max(digest.start_ns, held.recorded.start_ns)
            held.minute = before = Minute(start_ns, before.standing if before else Standing())
        before.add(digest)

    def _shrink_ended(self) -> None:
        """Together they get the room of one process, or each new one would add to the memory."""
        ended = [held for held in self._held.values() if held.recorded.has_ended]
        for held in ended:
            held.digests.shrink(max(_MOST_PERIODS // len(ended), _FEWEST_PERIODS))
            held.outlines = _last_of(held.outlines, _ROWS / 4 / len(ended))
            for latest in (held.steps, held.calls):
                latest.add([], max(_ROWS // len(ended), _FEWEST_ROWS))

    def _forget_ended(self) -> None:
        """Helpers come and go, and are forgotten first. Goodput needs each run's first rank."""
        ended = [held.recorded for held in self._held.values() if held.recorded.has_ended]
        self._most_living = max(self._most_living, len(self._held) - len(ended) + 1)
        ended.sort(key=lambda recorded: (not recorded.process.helper, recorded.end_ns))
        firsts = [own for own in ended if own.step_count and not own.process.rank]
        spared = firsts[-_FIRST_RANKS_KEPT:]
        for recorded in ended[: -max(ENDED_KEPT, self._most_living)]:
            if recorded in spared:
                continue
            self.before_forgetting(recorded)
            del self._held[recorded.process]

    def snapshot(self) -> "MemoryRecording":
        """What it holds now, for one other thread to read. It shares all arrays.

        It keeps the activities alive. Its processes are copies, with the same keys.
        """
        taken = MemoryRecording(self.keeps_all_names)
        taken.damaged = dict(self.damaged)
        for held in map(_Held.snapshot, self._held.values()):
            taken._held[held.recorded.process] = held
            batches = (reference.batch() for reference in held.references)
            taken._kept_alive += [batch for batch in batches if batch is not None]
        return taken

    def processes(self) -> list[RecordedProcess]:
        return [held.recorded for held in self._held.values()]

    def _references(self, recorded: RecordedProcess, period: Period) -> list[Reference]:
        references = self._held[recorded.process].references
        return [own for own in references if own.last_ns >= period[0] and own.first_ns <= period[1]]

    def may_cover(self, period: Period) -> bool:
        return True

    def covered(self, recorded: RecordedProcess, period: Period) -> list[Period]:
        gone = [own.last_ns for own in self._references(recorded, period) if own.batch() is None]
        since_ns = max(gone) + 1 if gone else period[0]
        return [(since_ns, period[1])] if since_ns <= period[1] else []

    def count(self, recorded: RecordedProcess, period: Period) -> int:
        """As if each batch's activities were spread evenly."""
        return sum(
            rows
            * (min(last_ns, period[1]) - max(first_ns, period[0]) + 1)
            // (last_ns - first_ns + 1)
            for first_ns, last_ns, rows, _ in self._references(recorded, period)
        )

    def activities(self, periods: Periods) -> Iterator[tuple[RecordedProcess, Rows]]:
        for recorded, period in periods.items():
            batches = (own.batch() for own in self._references(recorded, period))
            parts = [batch.rows for batch in batches if batch is not None]
            for part in [*parts, mark_unfinished(self._held[recorded.process].open_spans)]:
                if len(rows := overlapping(part, *period)):
                    yield recorded, rows

    def digests(self, periods: Periods) -> dict[RecordedProcess, Summed]:
        return {
            own: self._held[own.process].digests.between(None if period == own.period else period)
            for own, period in periods.items()
        }

    def minutes(self, periods: Periods) -> dict[RecordedProcess, Minutes]:
        found = {}
        for recorded, period in periods.items():
            held = self._held[recorded.process]
            going_on = held.minute.row().touching(period) if held.minute else Minutes()
            found[recorded] = Minutes.concat([held.minutes.touching(period), going_on])
        return found

    def steps(self, periods: Periods) -> dict[RecordedProcess, Steps]:
        """None of a period of which it has only some."""
        held = {own: self._held[own.process].steps for own in periods}
        return {
            own: steps.touching(periods[own]) if steps.forgotten_ns < periods[own][0] else Steps()
            for own, steps in held.items()
        }

    def interruptions(self, periods: Periods) -> dict[RecordedProcess, Interruptions]:
        return {
            own: stored_interruptions(self._held[own.process].interruptions).touching(period)
            for own, period in periods.items()
        }

    def collectives(self, periods: Periods, most: int) -> dict[RecordedProcess, Collectives]:
        return {own: self._held[own.process].calls.touching(periods[own]) for own in periods}

    def outlines(self, periods: Periods) -> dict[RecordedProcess, list[Outline]]:
        return {
            own: [step for step in self._held[own.process].outlines if step.touches(period)]
            for own, period in periods.items()
        }

    def incidents(self, periods: Periods) -> Iterator[tuple[RecordedProcess, Incident]]:
        for recorded in periods:
            yield from ((recorded, told) for told in self._held[recorded.process].incidents)

    def losses(self, periods: Periods) -> list[tuple[RecordedProcess | None, Loss]]:
        return [
            (recorded, loss)
            for recorded, (from_ns, to_ns) in periods.items()
            for loss in self._held[recorded.process].losses
            if (from_ns, to_ns) == recorded.period
            or (loss.end_ns >= from_ns and loss.start_ns <= to_ns)
        ]
