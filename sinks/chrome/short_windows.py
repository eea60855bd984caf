"""Writes the windows that are left of a job whose traces are over the budget."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...stream.analysis.incidents.policy import policy_of
from ...stream.columns.recent import Recent
from ...stream.model.batch import Batch
from ...stream.model.incident import Incident
from ...stream.model.kinds import Kind
from ...stream.model.losses import LEFT_OUT, Ledger, Loss, compact_losses, loss_of
from ...stream.model.metadata import mark_unfinished
from ...stream.model.periods import without
from ...stream.model.rows import FOREVER, NO_ROWS, NO_TIME, Period, Rows
from ...stream.model.snapshot import Snapshot
from ...stream.runtime.observers import Observers
from ..files.budget import WriteBudget
from ..files.pace import SECOND, Edge
from ..files.schedule import Window
from ..files.stretches import CopyOf, Piece, Stretch, Stretches
from ..files.thinning import Form, Sorted, Thinner
from .document import Thinned
from .windows import GRACE_NS, Windows

STAGE = "trace_file"
# A file stays open for its late GPU work and stacks. By then the store has committed them too.
_LATE_NS = 12 * SECOND
_LAST_NS = 30 * SECOND  # the newest stays longer, to take the news of its process's end
_COMMIT_SECONDS = 8.0  # after a process has ended or frozen, by which the store has all of it
_LONGEST_NS = 3 * SECOND  # of an incident that is more than one step or span
_MOST_UNTOLD, _MANY_ROWS, _MOST_JOBS = 256, 1000, 256

# Gives a process's activities that overlap a period, and the times of which it has all.
ReadStored = Callable[[Snapshot, Period], tuple[Iterable[Rows], list[Period]]]
# Makes the files of a window that begins at this time, and is short or else rolls.
OpenWindows = Callable[[int, bool, dict[int, Thinned]], Windows]


class Thinning(NamedTuple):
    """What a live agent's traces need in order to keep to its budget."""

    budget: WriteBudget
    copy_of: CopyOf
    read_stored: ReadStored | None = None


class _Folder(NamedTuple):
    files: Windows
    thinned: dict[int, Thinned]  # by the key of each process that has a file there


@dataclass(eq=False)
class _Member:
    """A process that has been thinned, and what it has that is in no file yet."""

    own: Stretches
    told_ns: int
    left_out: int = 0
    losses: tuple[Loss, ...] = ()
    incidents: list[Incident] = field(default_factory=list)
    open: list[Stretch] = field(default_factory=list)  # those with a file
    deferred: list[Stretch] = field(default_factory=list)
    last_window: Edge | None = None
    has_ended: bool = False
    clock_ns: int = 0
    moved_s: float = 0  # when its clock last did


def _period_of(incident: Incident) -> Period | None:
    policy = policy_of(incident.type)
    if not policy.kept or policy.ends:
        return None
    start_ns, end_ns = policy.kept(incident.start_ns, incident.end_ns)
    return start_ns, end_ns if policy.recurs else min(end_ns, start_ns + _LONGEST_NS)


def _cut_to(stretch: Stretch, spans: Rows) -> Rows:
    spans, parts = spans.where(spans["kind"] == Kind.USER_ANNOTATION.value), []
    for period in stretch.periods if len(spans) else ():
        starts, ends = spans["start_ns"].clip(*period), spans["end_ns"].clip(*period)
        parts.append(spans.replace(start_ns=starts, end_ns=ends).where(starts < ends))
    return mark_unfinished(Rows.concat(parts))


class ShortWindows:
    """`sort` is for the event loop, and the methods that write for a thread, never both at once.

    `rolling` has the gapless stretch with which each job begins.
    """

    def __init__(
        self,
        thinning: Thinning,
        rolling: Windows,
        open_windows: OpenWindows,
        ledger: Ledger,
        observers: Observers,
    ) -> None:
        self._budget, copy_of, self._read_stored = thinning
        form = Form(STAGE, True, _period_of, can_defer=bool(self._read_stored))
        self._thinner = Thinner(form, self._budget.chrome, copy_of, ledger)
        self._rolling, self._open_windows = rolling, open_windows
        self._ledger, self._observers = ledger, observers
        self._folders: dict[Window, _Folder] = {}
        self._members: dict[Stretches, _Member] = {}
        self._last_windows = Recent[str, Edge](_MOST_JOBS)
        self._sorted = deque[Sorted]()
        self._rows, self._now_s, self._clock_ns = 0, 0.0, 0

    @property
    def windows(self) -> list[Windows]:
        return [folder.files for folder in self._folders.values()]

    def pay(self, size: int) -> None:
        self._budget.chrome.pay(size, self._rows)
        self._rows = 0

    def sort(self, batches: list[Batch], now_s: float) -> list[Batch]:
        """Returns those of the processes that were never thinned. The rest waits for `write`."""
        self._budget.advance(now_s)
        self._now_s, whole = now_s, []
        for batch in batches:
            for found in self._thinner.sort(batch, now_s):
                self._rows += sum(len(piece.rows) for piece in found.pieces)
                if found.own.thinned_ns != FOREVER:
                    self._sorted.append(found)
                elif found.batch.process is batch.process:
                    whole.append(batch)
        return whole

    def write(self, clock_ns: int) -> Iterator[None]:
        """Yields after each large part, for the quota to be kept."""
        self._clock_ns = clock_ns
        while self._sorted:
            found = self._sorted.popleft()
            member, pieces = self._member_for(found), deque(found.pieces)
            try:
                while pieces:
                    self._write(member, piece := pieces.popleft())
                    if len(piece.rows) >= _MANY_ROWS:
                        yield
            finally:
                self._lose(member, pieces)
            self._tell(member)
        for member in list(self._members.values()):
            self._finish_what_is_due(member)

    def drop_unwritten(self) -> None:
        """After a failure. Of what was sorted, only what a file was to get is lost."""
        while self._sorted:
            found = self._sorted.popleft()
            self._lose(self._member_for(found), found.pieces)

    def _lose(self, member: _Member, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if piece.stretch.is_deferred:
                member.deferred.append(piece.stretch)
            elif len(piece.rows):
                self._ledger.add(STAGE, "write_failed", len(piece.rows))
                member.losses += loss_of(piece.rows, STAGE, "write_failed")

    def _member_for(self, found: Sorted) -> _Member:
        own, batch = found.own, found.batch
        if not (member := self._members.get(own)):
            member = self._members[own] = _Member(own, own.thinned_ns)
            member.open += [first for first in own.stretches[:1] if not first.window.start]
        member.left_out += found.left_out
        member.losses = compact_losses((*member.losses, *batch.losses))
        member.incidents = [*member.incidents, *batch.incidents][-_MOST_UNTOLD:]
        member.has_ended = batch.final
        if batch.clock_ns != member.clock_ns:
            member.clock_ns, member.moved_s = batch.clock_ns, self._now_s
        if found.left_out:
            self._observers.log_once(
                "Chrome traces are now short windows of whole steps and of incidents, to write at "
                f"most {self._budget.mb_per_s:g} MB/s (see --write-mb-per-s)"
            )
        return member

    def _files_of(self, stretch: Stretch) -> Windows:
        window = stretch.window
        if not window.start:
            return self._rolling
        if window not in self._folders:
            thinned: dict[int, Thinned] = {}
            files = self._open_windows(window.start.time_ns, bool(window.end), thinned)
            files.advance(self._clock_ns)
            self._folders[window] = _Folder(files, thinned)
        return self._folders[window].files

    def _put(
        self,
        member: _Member,
        stretch: Stretch,
        rows: Rows = NO_ROWS,
        recalled: int = 0,
        losses: tuple[Loss, ...] = (),
        incidents: tuple[Incident, ...] = (),
    ) -> None:
        own, files = member.own, self._files_of(stretch)
        if folder := self._folders.get(stretch.window):
            new = Thinned(own.thinned_ns, is_aside=stretch.from_ns == stretch.to_ns)
            thinned = folder.thinned.setdefault(own.latest.snapshot.key, new)
            member.last_window = stretch.window.start
            if stretch.window.start and not new.is_aside:
                self._last_windows[own.job] = stretch.window.start
            thinned.whole_ns = stretch.whole
            thinned.recalled += recalled
        if stretch not in member.open:
            member.open.append(stretch)
        files.write(replace(own.latest, rows=rows, final=False, losses=losses, incidents=incidents))

    def _write(self, member: _Member, piece: Piece) -> None:
        stretch = piece.stretch
        if stretch.is_deferred:
            member.deferred.append(stretch)
        elif len(piece.rows):
            losses: tuple[Loss, ...] = ()
            if stretch not in member.open and not stretch.window.is_for_incident:
                losses = self._gap_until(member, stretch.from_ns)
            last_ns = int(piece.rows["end_ns"].max())
            if not stretch.window.start and last_ns > stretch.to_ns:
                # Its file was begun with no word of gaps, and now reaches into the first.
                losses = (Loss(STAGE, LEFT_OUT, 0, stretch.to_ns, last_ns),)
            try:
                self._put(member, stretch, piece.rows, len(piece.rows) * piece.is_recalled, losses)
            except Exception:
                self._lose(member, [piece])
                raise
        if stretch in member.open:
            self._put_copies(member, stretch, piece.around)

    def _put_copies(self, member: _Member, stretch: Stretch, spans: Rows) -> None:
        """An annotation is whole in one file at most. The other windows in it get their part."""
        if stretch.window.start and len(copies := _cut_to(stretch, spans)):
            self._put(member, stretch, copies, len(copies))
            self._ledger.recall(STAGE, len(copies))

    def _gap_until(self, member: _Member, end_ns: int) -> tuple[Loss, ...]:
        count, member.left_out = member.left_out, 0
        held = [(stretch.from_ns, stretch.to_ns) for stretch in member.own.stretches]
        gaps = without([(member.told_ns, end_ns)], held) or [(end_ns, end_ns)]
        member.told_ns = max(member.told_ns, end_ns)
        return (Loss(STAGE, LEFT_OUT, count, gaps[0][0], gaps[-1][1]),) if count else ()

    def _tell(self, member: _Member) -> None:
        """An incident goes into its own window if that is still to be had, or else the newest."""
        if not member.open:
            return
        newest, waiting = _newest(member), []
        for incident in member.incidents:
            during = [
                stretch
                for stretch in (*member.open, *member.deferred)
                if stretch.from_ns < incident.end_ns and incident.start_ns < stretch.to_ns
            ]
            if during and during[0].is_deferred:
                waiting.append(incident)
            else:
                self._put(member, during[0] if during else newest, incidents=(incident,))
        if member.losses:
            self._put(member, newest, losses=member.losses)
        member.incidents, member.losses = waiting, ()

    def _is_late(self, member: _Member, stretch: Stretch, by_ns: int = _LATE_NS) -> bool:
        own = member.own
        lag_ns = own.lead_ns + min(own.latest.snapshot.gpu_lag_ns, _LAST_NS)
        return own.pace.clock_ns - by_ns - lag_ns > stretch.to_ns

    def _finish_what_is_due(self, member: _Member) -> None:
        if member.has_ended and not member.deferred:
            self._end(member)
            return
        for stretch in list(member.open):
            is_last = stretch is _newest(member)
            if self._is_late(member, stretch, _LAST_NS if is_last else _LATE_NS):
                self._finish(member, stretch)
            elif stretch.window in self._folders and self._is_late(member, stretch, GRACE_NS):
                self._files_of(stretch).shrink(member.own.latest.snapshot.key)
        for stretch in member.own.stretches:
            if not (stretch.is_deferred or stretch in member.open):
                stretch.is_finished |= self._is_late(member, stretch)

    def _end(self, member: _Member) -> None:
        own, end_ns = member.own, member.own.pace.clock_ns
        losses = self._gap_until(member, end_ns)
        if not member.open and (losses or member.losses or member.incidents):
            # Its last word goes into a window that there is, since a new one would be empty.
            start = member.last_window or self._last_windows.get(own.job, Edge(end_ns))
            window = Window(start, Edge(end_ns))
            self._put(member, Stretch(window, end_ns, end_ns, [], end_ns))
        member.losses += losses
        self._tell(member)
        for stretch in sorted(member.open, key=lambda stretch: stretch.to_ns):
            self._finish(member, stretch, end_ns if len(member.open) == 1 else 0)
        self._rolling.release(own.latest.snapshot.key)
        del self._members[own]

    def _finish(self, member: _Member, stretch: Stretch, ended_ns: int = 0) -> None:
        own, key = member.own, member.own.latest.snapshot.key
        self._put_copies(member, stretch, own.latest.open_spans)
        if folder := self._folders.get(stretch.window):
            folder.thinned[key].whole_ns = stretch.whole
        self._files_of(stretch).release(key, ended_ns)
        member.open.remove(stretch)
        stretch.is_finished = True
        if folder:
            del folder.thinned[key]
            if not folder.thinned:
                self._rolling.take_unfinished(self._folders.pop(stretch.window).files)

    def awaited(self, is_closing: bool = False) -> list[tuple[_Member, Stretch]]:
        """The windows of incidents that the store must have by now."""
        return [
            (member, stretch)
            for member in self._members.values()
            for stretch in member.deferred
            if is_closing
            or self._is_late(member, stretch)
            or self._now_s > member.moved_s + _COMMIT_SECONDS
        ]

    def read_awaited(self, is_closing: bool = False) -> None:
        assert self._read_stored
        for member, stretch in self.awaited(is_closing):
            member.deferred.remove(stretch)
            own, stretch.is_deferred = member.own, False
            end_ns = min(stretch.to_ns, own.pace.clock_ns)
            period = stretch.from_ns, end_ns + 2 * own.lead_ns + SECOND // 10
            parts, covered = self._read_stored(own.latest.snapshot, period)
            lacking = without([(stretch.from_ns, end_ns)], covered)
            stretch.whole_from_ns = max(
                stretch.whole_from_ns, lacking[-1][1] if lacking else NO_TIME
            )
            for piece in own.recalled(stretch, parts):
                self._ledger.recall(STAGE, len(piece.rows))
                self._rows += len(piece.rows)
                self._write(member, piece)
            self._tell(member)

    def close(self) -> None:
        for member in list(self._members.values()):
            member.deferred = []
            self._end(member)


def _newest(member: _Member) -> Stretch:
    return max(member.open, key=lambda stretch: stretch.to_ns)
