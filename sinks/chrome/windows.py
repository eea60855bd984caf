"""Sorts activities into time windows, each a folder with one file per process."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...stream.columns.intervals import groups
from ...stream.model.batch import Batch
from ...stream.model.errors import describe
from ...stream.model.losses import (
    ANALYSIS_FAILED,
    LEFT_OUT,
    Ledger,
    Loss,
    compact_losses,
    loss_of,
    merge_losses,
)
from ...stream.model.rows import NO_ROWS, Rows
from ...stream.model.snapshot import Snapshot
from ...stream.runtime.observers import Event, Observers
from ..files.free_space import reason_of
from .document import LONGEST_SPAN_NS
from .file import Destination, TraceFile

SECOND = 10**9
# Long enough for the records of a busy GPU, which CUPTI holds back, to reach their own window.
GRACE_NS = 2 * SECOND
MAX_UNFINISHED = 64
_FAR_AHEAD_NS = 60 * SECOND
MOST_ROWS = 1 << 16  # in one write, which bounds the memory for its text


@dataclass
class _Window:
    start_ns: int
    latest_ns: int
    base_ns: int | None = None  # chosen with its first activities
    files: dict[int, TraceFile] = field(default_factory=dict)  # by the key of their process


class Windows:
    """Writes batches as they come. Blocks on the disk, and never raises for it."""

    def __init__(
        self,
        destination: Destination,
        ledger: Ledger,
        observers: Observers,
        on_finished: Callable[[Path, Snapshot], None],
        *,
        roll: tuple[float, float] = (1e9, 1e9),  # seconds and megabytes; never, by default
        aligned: bool = False,
        is_single: bool = False,  # one window, whose base is early enough for whatever may come
        begins_ns: int = 0,  # no window starts before this
    ) -> None:
        self.notes = deque[Event](maxlen=256)  # warnings, for the files of the newest window
        self._destination, self._is_single, self._begins_ns = destination, is_single, begins_ns
        self._ledger, self._observers, self._on_finished = ledger, observers, on_finished
        self._roll_ns, self._roll_bytes = round(roll[0] * SECOND), roll[1] * 1e6
        self._grace_ns = min(GRACE_NS, 2 * self._roll_ns)
        # Live windows line up across hosts. A replay's start with it, so a short trace stays whole.
        self._origin_ns, self._aligned = 0, aligned
        # HTA compares ranks by `ts` alone, so agents that know nothing of each other need one base.
        self._base_unit_ns = 86400 * SECOND if aligned else SECOND
        self._clock_ns: int | None = None
        self._open: dict[int, _Window] = {}
        self._started_ns: dict[int, int] = {}
        self._unfinished: list[tuple[TraceFile, _Window]] = []
        self._unreported: dict[int, tuple[Loss, ...]] = {}
        self._is_failing = False

    @property
    def open_bytes(self) -> int:
        return sum(
            file.disk_bytes for window in self._open.values() for file in window.files.values()
        )

    @property
    def open_files(self) -> int:
        return sum(len(window.files) for window in self._open.values())

    def write(self, batch: Batch) -> None:
        """Call `advance` first, with a time no later than the batch's own."""
        process, rows, clock_ns = batch.snapshot, batch.rows, self._clock_ns
        assert clock_ns is not None
        key = process.key
        self._started_ns.setdefault(key, process.started_ns)
        for window in self._open.values():
            if key in window.files:
                window.files[key].document.process = process
        missing = [loss for loss in batch.losses if (loss.stage, loss.reason) != ANALYSIS_FAILED]
        self._owe(key, missing)
        if len(rows):
            slots = (rows["end_ns"] - self._origin_ns) // self._roll_ns
            # None is before the origin.
            first = max(self._slot(clock_ns - self._grace_ns), self._first_slot)
            slots[slots < first] = self._slot(clock_ns)
            for slot, at in groups(slots):
                self._write(slot, process, rows if len(at) == len(rows) else rows.take(at))
        for incident in batch.incidents:
            try:
                file = self._file(self._slot(clock_ns), process, NO_ROWS)
                file.append(file.document.incident(incident))
            except OSError as error:
                self._report(error)
        if batch.final:
            for window in self._open.values():
                self._forget_if_deleted(window, key)
        if key in self._unreported and (batch.final or not self._is_failing):
            self._write(self._slot(clock_ns), process, NO_ROWS)
        self._write_notes()
        if batch.final:
            self.release(key, batch.clock_ns)

    def release(self, key: int, ended_ns: int = 0) -> None:
        """Finish the files of the process with this key."""
        for window in self._open.values():
            self._forget_if_deleted(window, key)
            if key in window.files:
                self._write_owed(window.files[key], window)
                window.files[key].document.ended_ns = ended_ns
                self._finish(window.files.pop(key), window)
        self._unreported.pop(key, None)
        self._started_ns.pop(key, None)

    def shrink(self, key: int) -> None:
        for window in self._open.values():
            if key in window.files:
                window.files[key].document.shrink()

    def take_unfinished(self, other: "Windows") -> None:
        """From one that is done with, the files that a full disk has left unfinished."""
        self._unfinished += other._unfinished

    def advance(self, clock_ns: int) -> None:
        """Move to this time, and finish the windows whose grace is over."""
        if self._clock_ns is None and not self._aligned:
            self._origin_ns = clock_ns
        self._clock_ns = clock_ns = max(clock_ns, self._begins_ns) if self._begins_ns else clock_ns
        first, last = self._slot(clock_ns - self._grace_ns), self._slot(clock_ns + _FAR_AHEAD_NS)
        for slot in [slot for slot in self._open if not first <= slot <= last]:
            self._close(self._open.pop(slot))

    def _write_notes(self) -> None:
        """Into the newest window that has files. Until there is one, they wait."""
        while self.notes and (
            slots := [slot for slot, window in self._open.items() if window.files]
        ):
            window, event = self._open[max(slots)], self.notes.popleft()
            text = f"{event.data['level']}: {event.data['text']}"
            for file in window.files.values():
                at_ns = self._time_of_notes(file, window)
                note = file.document.note(text, at_ns, {"time_ns": event.time_ns})
                with contextlib.suppress(OSError):
                    file.append(note)

    def _time_of_notes(self, file: TraceFile, window: _Window) -> int:
        """Not before the process began, as the start of an empty window can be."""
        return max(window.latest_ns, min(file.document.process.started_ns, self._clock_ns or 0))

    def roll_early(self) -> None:
        for slot in [slot for slot, window in self._open.items() if window.files]:
            self._roll(slot)

    def retry(self) -> None:
        """Finish the files that a full disk left unfinished."""
        waiting, self._unfinished = self._unfinished, []
        for file, window in waiting:
            self._finish(file, window)

    def close(self) -> None:
        while self._open:
            self._close(self._open.pop(min(self._open)))
        self.retry()
        for file, _ in self._unfinished:
            file.abandon()

    @property
    def _first_slot(self) -> int:
        return self._slot(self._begins_ns) if self._begins_ns else 0

    def _slot(self, time_ns: int) -> int:
        return (time_ns - self._origin_ns) // self._roll_ns

    def _write(self, slot: int, process: Snapshot, rows: Rows) -> None:
        try:
            while True:
                file = self._file(slot, process, rows)
                window = self._open[slot]
                if not (self._is_failing and len(rows)):  # or each attempt would add a note
                    self._write_owed(file, window)
                if not len(rows):
                    break
                if (is_old := rows["end_ns"] < window.base_ns).any():
                    self._count(process, rows.where(is_old), "too_old")
                    rows = rows.where(~is_old)
                    continue
                now, rest = self._what_fits(file, rows)
                file.write(now)
                rows = rest
                window.latest_ns = max(window.latest_ns, int(now["end_ns"].max()))
                if self._is_failing:
                    self._is_failing = False
                    self._observers.log("writing traces again")
                if file.data_bytes >= self._roll_bytes:
                    self._roll(slot)
                if not len(rows):
                    break
        except OSError as error:
            self._report(error)
            self._count(process, rows, reason_of(error))
        except Exception as error:
            self._observers.log_bug(f"the trace file of pid {process.pid}", error)
            self._count(process, rows, "write_failed")

    def _write_owed(self, file: TraceFile, window: _Window) -> None:
        if losses := self._unreported.pop(file.document.process.key, ()):
            with contextlib.suppress(OSError):  # they are in the footer too
                file.append(file.document.note_losses(losses, self._time_of_notes(file, window)))

    def _what_fits(self, file: TraceFile, rows: Rows) -> tuple[Rows, Rows]:
        written = file.activities
        bytes_each = file.data_bytes / written if written else 1000
        room = max(int((self._roll_bytes - file.data_bytes) / bytes_each), 16)
        if len(rows) <= room:
            return rows.between(0, MOST_ROWS), rows.between(MOST_ROWS, len(rows))
        room = min(room, MOST_ROWS)
        order = rows["end_ns"].argsort(kind="stable")
        return rows.take(order[:room]), rows.take(order[room:])

    def _file(self, slot: int, process: Snapshot, rows: Rows) -> TraceFile:
        key, start_ns = process.key, self._origin_ns + slot * self._roll_ns
        start_ns = max(start_ns, self._begins_ns) if self._begins_ns else start_ns
        window = self._open.setdefault(slot, _Window(start_ns, latest_ns=start_ns))
        oldest_ns = int(rows["start_ns"].min(initial=window.start_ns))
        too_old_ns = window.start_ns - LONGEST_SPAN_NS
        if window.base_ns is not None and max(oldest_ns, too_old_ns) < window.base_ns:
            window = self._roll(slot)  # a process has joined with a span from before the base
        if window.base_ns is None:
            earliest_ns = min(oldest_ns, 0 if self._is_single else min(self._started_ns.values()))
            window.base_ns = max(earliest_ns, too_old_ns) // self._base_unit_ns * self._base_unit_ns
        self._forget_if_deleted(window, key)
        if key in window.files and window.files[key].is_outdated():
            self._finish(window.files.pop(key), window)
        if key not in window.files:
            file = TraceFile(self._destination, window.start_ns, process, window.base_ns)
            window.files[key] = file
        return window.files[key]

    def _roll(self, slot: int) -> _Window:
        """End a window early, for all processes. Its successor has the rest of its time."""
        window = self._open[slot]
        self._close(window)
        start_ns = max(window.latest_ns, window.start_ns + 1000)
        self._open[slot] = _Window(start_ns, latest_ns=start_ns)
        return self._open[slot]

    def _close(self, window: _Window) -> None:
        for key in list(window.files):
            self._forget_if_deleted(window, key)
        for file in window.files.values():
            self._write_owed(file, window)
            self._finish(file, window)

    def _finish(self, file: TraceFile, window: _Window) -> None:
        try:
            path = file.finish()
        except FileNotFoundError:
            self._count_deleted(file, window)
        except OSError as error:
            self._report(error)
            self._unfinished.append((file, window))
            if len(self._unfinished) > MAX_UNFINISHED:
                self._unfinished.pop(0)[0].abandon()
        else:
            self._on_finished(path, file.document.process)

    def _forget_if_deleted(self, window: _Window, key: int) -> None:
        if key in window.files and not window.files[key].is_in_place():
            self._count_deleted(window.files.pop(key), window)

    def _count_deleted(self, file: TraceFile, window: _Window) -> None:
        file.abandon()
        folder = self._destination.folder
        text = f"an open trace file in {folder} was removed; writing goes on in a new one"
        self._observers.warn_once(text)
        if file.activities:
            loss = Loss("trace_file", "deleted", file.activities, window.start_ns, window.latest_ns)
            self._ledger.record(loss)
            self._owe(file.document.process.key, [loss])

    def _count(self, process: Snapshot, rows: Rows, reason: str) -> None:
        self._ledger.add("trace_file", reason, len(rows))
        self._owe(process.key, loss_of(rows, "trace_file", reason))

    def _owe(self, key: int, losses: Sequence[Loss]) -> None:
        """Keep these for the process's next file that can be written."""
        if losses and key in self._started_ns:
            owed = *self._unreported.get(key, ()), *losses
            # Between two gaps lies a window that is whole, so they stay apart.
            gaps = compact_losses(loss for loss in owed if loss.reason == LEFT_OUT)
            others = merge_losses(loss for loss in owed if loss.reason != LEFT_OUT)
            self._unreported[key] = *others, *gaps

    def _report(self, error: OSError) -> None:
        if not self._is_failing:
            self._is_failing = True
            text = f"cannot write traces in {self._destination.folder}: {describe(error)}"
            self._observers.log(f"{text}; dropping and counting until it works", "error")
