"""Sorts activities into time windows, each a folder with one file per process."""

import contextlib
import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from ...stream.columns.intervals import groups
from ...stream.model.batch import Batch
from ...stream.model.errors import describe
from ...stream.model.losses import ANALYSIS_FAILED, Ledger, Loss, loss_of, merge_losses
from ...stream.model.process import Process
from ...stream.model.rows import Rows
from ...stream.runtime.observers import Event, Observers
from .file_format import FileFormat, WindowFile
from .free_space import reason_of

SECOND = 10**9
# Long enough for the records of a busy GPU, which CUPTI holds back, to reach their own window.
GRACE_NS = 2 * SECOND
MAX_UNFINISHED = 64
_FAR_AHEAD_NS = 60 * SECOND
MOST_ROWS = 1 << 16  # in one write, which bounds the memory for its text


JOB_PREFIX = "job-"


def plain_name(text: str, otherwise: str) -> str:
    return re.sub(r"[^\w.-]", "_", text, flags=re.ASCII).lstrip(".-")[:64] or otherwise


def folder_name(start_ns: int) -> str:
    start = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=start_ns // 1000)
    return start.strftime("%Y%m%dT%H%M%S.%fZ")


@dataclass
class _Window:
    start_ns: int
    base_ns: int | None = None  # chosen with its first activities
    latest_ns: int = 0
    files: dict[Process, WindowFile] = field(default_factory=dict)


class Windows:
    """Writes batches as they come. Blocks on the disk, and never raises for it."""

    def __init__(
        self,
        folder: Path,
        file_format: FileFormat,
        ledger: Ledger,
        observers: Observers,
        on_finished: Callable[[Path, Process], None],
        *,
        roll: tuple[float, float] = (1e9, 1e9),  # seconds and megabytes; never, by default
        aligned: bool = False,
        by_job: bool = False,
        is_single: bool = False,  # one window, whose base is early enough for whatever may come
        notes: deque[Event] | None = None,
    ) -> None:
        self._folder, self._format, self._by_job = folder, file_format, by_job
        self._ledger, self._observers, self._on_finished = ledger, observers, on_finished
        self._notes, self._is_single = notes, is_single
        self._roll_ns, self._roll_bytes = round(roll[0] * SECOND), roll[1] * 1e6
        self._grace_ns = min(GRACE_NS, 2 * self._roll_ns)
        # Live windows line up across hosts. A replay's start with it, so a short trace stays whole.
        self._origin_ns = 0 if aligned else None
        # HTA compares ranks by `ts` alone, so agents that know nothing of each other need one base.
        self._base_unit_ns = 86400 * SECOND if aligned else SECOND
        self._clock_ns: int | None = None
        self._open: dict[int, _Window] = {}
        self._started_ns: dict[Process, int] = {}
        self._unfinished: list[tuple[WindowFile, _Window]] = []
        self._owed: dict[Process, tuple[Loss, ...]] = {}
        self._is_failing = False

    @property
    def open_bytes(self) -> int:
        return sum(file.disk_bytes for one in self._open.values() for file in one.files.values())

    @property
    def open_files(self) -> int:
        return sum(len(window.files) for window in self._open.values())

    def write(self, batch: Batch) -> None:
        """Call `advance` first, with a time no later than the batch's own."""
        process, rows, clock_ns = batch.process, batch.rows, self._clock_ns
        assert clock_ns is not None
        self._started_ns.setdefault(process, process.started_ns)
        self._owe(
            process, [one for one in batch.losses if (one.stage, one.reason) != ANALYSIS_FAILED]
        )
        if len(rows):
            slots = (rows["end_ns"] - (self._origin_ns or 0)) // self._roll_ns
            first = max(self._slot(clock_ns - self._grace_ns), 0)  # none is before the origin
            slots[slots < first] = self._slot(clock_ns)
            for slot, at in groups(slots):
                self._write(slot, process, rows if len(at) == len(rows) else rows.take(at))
        for incident in batch.incidents:
            try:
                self._file(self._slot(clock_ns), process, Rows()).write_incident(incident)
            except OSError as error:
                self._report(error)
        if batch.final:
            for window in self._open.values():
                self._forget_if_deleted(window, process)
        if process in self._owed and (batch.final or not self._is_failing):
            self._write(self._slot(clock_ns), process, Rows())
        self._write_notes()
        if batch.final:
            self._owed.pop(process, None)
            del self._started_ns[process]
            for window in self._open.values():
                if process in window.files:
                    self._finish(window.files.pop(process), window)

    def advance(self, clock_ns: int) -> None:
        """Move to this time, and finish the windows whose grace is over."""
        self._clock_ns = clock_ns
        if self._origin_ns is None:
            self._origin_ns = clock_ns
        first, last = self._slot(clock_ns - self._grace_ns), self._slot(clock_ns + _FAR_AHEAD_NS)
        for slot in [slot for slot in self._open if not first <= slot <= last]:
            self._close(self._open.pop(slot))

    def _write_notes(self) -> None:
        """Into the newest window that has files. Until there is one, they wait."""
        while self._notes and (slots := [slot for slot, one in self._open.items() if one.files]):
            window, event = self._open[max(slots)], self._notes.popleft()
            text = f"{event.data['level']}: {event.data['text']}"
            for file in window.files.values():
                with contextlib.suppress(OSError):
                    file.write_note(text, window.latest_ns, {"time_ns": event.time_ns})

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

    def _slot(self, time_ns: int) -> int:
        return (time_ns - (self._origin_ns or 0)) // self._roll_ns

    def _write(self, slot: int, process: Process, rows: Rows) -> None:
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
                self._recovered()
                if file.data_bytes >= self._roll_bytes:
                    self._roll(slot)
                if not len(rows):
                    break
        except OSError as error:
            self._lose(process, rows, error)
        except Exception as error:
            self._observers.log_bug(f"the trace file of pid {process.pid}", error)
            self._count(process, rows, "write_failed")

    def _write_owed(self, file: WindowFile, window: _Window) -> None:
        if losses := self._owed.pop(file.process, ()):
            file.write_losses(losses, max(window.latest_ns, window.start_ns))

    def _what_fits(self, file: WindowFile, rows: Rows) -> tuple[Rows, Rows]:
        written = file.activities
        bytes_each = file.data_bytes / written if written else 1000
        room = max(int((self._roll_bytes - file.data_bytes) / bytes_each), 16)
        if len(rows) <= room:
            return rows.between(0, MOST_ROWS), rows.between(MOST_ROWS, len(rows))
        room = min(room, MOST_ROWS)
        order = rows["end_ns"].argsort(kind="stable")
        return rows.take(order[:room]), rows.take(order[room:])

    def _file(self, slot: int, process: Process, rows: Rows) -> WindowFile:
        start_ns = (self._origin_ns or 0) + slot * self._roll_ns
        window = self._open.setdefault(slot, _Window(start_ns, latest_ns=start_ns))
        oldest_ns = int(rows["start_ns"].min(initial=window.start_ns))
        too_old_ns = window.start_ns - self._format.longest_span_ns
        if window.base_ns is not None and max(oldest_ns, too_old_ns) < window.base_ns:
            window = self._roll(slot)  # a process has joined with a span from before the base
        if window.base_ns is None:
            earliest_ns = min(oldest_ns, 0 if self._is_single else min(self._started_ns.values()))
            window.base_ns = max(earliest_ns, too_old_ns) // self._base_unit_ns * self._base_unit_ns
        self._forget_if_deleted(window, process)
        if process in window.files and window.files[process].is_outdated():
            self._finish(window.files.pop(process), window)
        if process not in window.files:
            folder = self._folder
            if self._by_job:
                folder /= JOB_PREFIX + plain_name(process.job, "default")
            folder /= folder_name(window.start_ns)
            window.files[process] = self._format.create(folder, process, window.base_ns)
        return window.files[process]

    def _roll(self, slot: int) -> _Window:
        """End a window early, for all processes. Its successor has the rest of its time."""
        window = self._open[slot]
        self._close(window)
        start_ns = max(window.latest_ns, window.start_ns + 1000)
        self._open[slot] = _Window(start_ns, latest_ns=start_ns)
        return self._open[slot]

    def _close(self, window: _Window) -> None:
        for process in list(window.files):
            self._forget_if_deleted(window, process)
        for file in window.files.values():
            self._write_owed(file, window)
            self._finish(file, window)

    def _finish(self, file: WindowFile, window: _Window) -> None:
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
            self._on_finished(path, file.process)

    def _forget_if_deleted(self, window: _Window, process: Process) -> None:
        if process in window.files and not window.files[process].is_in_place():
            self._count_deleted(window.files.pop(process), window)

    def _count_deleted(self, file: WindowFile, window: _Window) -> None:
        file.abandon()
        text = f"an open trace file in {self._folder} was removed; writing goes on in a new one"
        self._observers.warn_once(text)
        if file.activities:
            period = window.start_ns, window.latest_ns
            self._ledger.add("trace_file", "deleted", file.activities)
            self._owe(file.process, [Loss("trace_file", "deleted", file.activities, *period)])

    def _lose(self, process: Process, rows: Rows, error: OSError) -> None:
        self._report(error)
        self._count(process, rows, reason_of(error))

    def _count(self, process: Process, rows: Rows, reason: str) -> None:
        self._ledger.add("trace_file", reason, len(rows))
        self._owe(process, loss_of(rows, "trace_file", reason))

    def _owe(self, process: Process, losses: Sequence[Loss]) -> None:
        """Keep these for the process's next file that can be written."""
        if losses and process in self._started_ns:
            self._owed[process] = merge_losses((*self._owed.get(process, ()), *losses))

    def _report(self, error: OSError) -> None:
        if not self._is_failing:
            self._is_failing = True
            text = f"cannot write traces in {self._folder}: {describe(error)}"
            self._observers.log(f"{text}; dropping and counting until it works", "error")

    def _recovered(self) -> None:
        if self._is_failing:
            self._is_failing = False
            self._observers.log("writing traces again", "info")
