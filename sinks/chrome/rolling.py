"""The sink that writes rolling files, and keeps them within their quota."""

import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from pathlib import Path

import trio

from ...stream.config.settings import Config
from ...stream.model.batch import Batch, coalesced
from ...stream.model.losses import Ledger
from ...stream.model.snapshot import Snapshot
from ...stream.runtime.arrow_threads import on_arrow_thread
from ...stream.runtime.fanout import Outlet, gather
from ...stream.runtime.observers import Event, Observers
from ..files.budget import Meter
from .document import Thinned
from .file import Destination
from .layout import window_of
from .repair import repair_folder
from .retention import Retention
from .short_windows import ShortWindows, Thinning
from .windows import Windows

# Live batches are small. Writing a few at once costs far less, and a crash loses no more than this.
GATHER_SECONDS = 0.25
_GATHER_ROWS = 1 << 15
_BUSY_SECONDS, _BUSY_ROWS = 1.0, 4096  # the same after a write of so many
_IDLE_SECONDS = 3.0  # the same for heartbeats, which only move the clock
_STORE_SECONDS = 10.0  # at the end, for the store to get an incident's activities
# Open files cannot be deleted, so a window ends early when they take this much of the quota.
_OPEN_SHARE = 1 / 4
# One write should take only a few percent of a small quota.
_WRITE_ROWS_PER_MB, _FEWEST_WRITE_ROWS = 400, 1000


class RollingFiles:
    """`notes` are the warnings for the files, as they come. With no `thinning`, they are gapless.

    `store_ended` waits until the store that `thinning` reads has got all that it will.
    """

    def __init__(
        self,
        config: Config,
        destination: Destination,
        ledger: Ledger,
        observers: Observers,
        *,
        live: bool,
        notes: deque[Event] | None = None,
        thinning: Thinning | None = None,
        store_ended: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint,
    ) -> None:
        self.finished_files = 0
        self._meter, self._store_ended = Meter(), store_ended
        destination = destination._replace(meter=self._meter)
        self._folder, self._observers, self._live = destination.folder, observers, live
        self._roll_seconds, self._keep_mb, self._notes = config.roll_seconds, config.keep_mb, notes
        roll = config.roll_seconds, config.roll_mb
        self._windows = Windows(
            destination, ledger, observers, self._on_finished, roll=roll, aligned=live
        )

        def open_windows(begins_ns: int, is_short: bool, thinned: dict[int, Thinned]) -> Windows:
            return Windows(
                *(destination._replace(thinned=thinned), ledger, observers, self._on_finished),
                roll=(1e9, config.roll_mb) if is_short else roll,
                aligned=True,
                begins_ns=begins_ns,
            )

        self._short = thinning and ShortWindows(
            thinning, self._windows, open_windows, ledger, observers
        )
        self._retention = Retention(self._folder, config.keep_mb * 1e6)
        self._newest: list[Path] = []
        self._clock_ns: int | None = None

    async def sink(self, batches: Outlet) -> None:
        """Write until the channel closes, then finish every file. The disk is used off the loop.

        Cancelling leaves the open files unfinished, since a thread may be stuck in the disk.
        """
        self._observers.tell("destination", kind="trace_dir", target=str(self._folder))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_writing, batches)
            await trio.to_thread.run_sync(self._repair, abandon_on_cancel=True)

    def _repair(self) -> None:
        for path in repair_folder(self._folder, self._observers.warn_once):
            self._observers.log(f"repaired {path}, which an agent left unfinished")

    async def _keep_writing(self, batches: Outlet) -> None:
        usual = limits = GATHER_SECONDS, _GATHER_ROWS * self._live
        busy = min(_BUSY_SECONDS, self._roll_seconds / 2), _GATHER_ROWS * self._live
        idle = min(_IDLE_SECONDS, self._roll_seconds), int(self._live)
        while (gathered := await gather(batches, *limits)) is not None:
            rows = sum(map(len, gathered))
            limits = busy if rows >= _BUSY_ROWS else usual if rows else idle
            gathered = [batch for batch in gathered if not batch.is_repeat]
            notes = [self._notes.popleft() for _ in range(len(self._notes))] if self._notes else []
            if short := self._short:
                short.pay(self._meter.take())
                gathered = short.sort(gathered, trio.current_time())
            try:
                await trio.to_thread.run_sync(self.write, gathered, notes, abandon_on_cancel=True)
            except Exception:
                if short:
                    short.drop_unwritten()
                    batches.confirm_all_but(gathered)
                raise
            if short and short.awaited():
                await on_arrow_thread(short.read_awaited)
        if self._short and self._short.awaited(is_closing := True):
            with trio.move_on_after(_STORE_SECONDS):
                await self._store_ended()
            await on_arrow_thread(self._short.read_awaited, is_closing)
        await trio.to_thread.run_sync(self.close, abandon_on_cancel=True)

    def write(self, batches: list[Batch], notes: Iterable[Event] = ()) -> None:
        with_files = (windows for windows in reversed(self._all_windows) if windows.open_files)
        next(with_files, self._windows).notes += notes
        if batches:
            # The earliest, or gathering would make the first rows look late.
            clock_ns = min(batch.clock_ns for batch in batches)
            self._clock_ns = max(clock_ns, clock_ns if self._clock_ns is None else self._clock_ns)
        if self._live:
            # Windows close while no job runs, and follow the wall clock when it steps back.
            now_ns = time.time_ns()
            self._clock_ns = min(self._clock_ns or now_ns, now_ns) if batches else now_ns
        if self._clock_ns is not None:
            for windows in self._all_windows:
                windows.advance(self._clock_ns)
        most_rows = max(round(self._keep_mb * _WRITE_ROWS_PER_MB), _FEWEST_WRITE_ROWS)
        for batch in coalesced(batches, with_digests=False):
            while len(batch) > most_rows:
                first = batch.rows.between(0, most_rows)
                self._windows.write(replace(batch, rows=first, final=False, incidents=()))
                batch = replace(batch, rows=batch.rows.between(most_rows, len(batch)), losses=())
                self._keep_within_quota()
            self._windows.write(batch)
        for _ in self._short.write(self._clock_ns or 0) if self._short else ():
            self._keep_within_quota()
        for windows in self._all_windows:
            windows.retry()
        self._keep_within_quota()

    @property
    def _all_windows(self) -> list[Windows]:
        return [self._windows, *(self._short.windows if self._short else ())]

    @property
    def _open_bytes(self) -> int:
        return sum(windows.open_bytes for windows in self._all_windows)

    def _keep_within_quota(self) -> None:
        self._enforce_quota()
        open_files = sum(windows.open_files for windows in self._all_windows)
        own_share = min(open_files / max(self._retention.open_files, 1), 1)
        if self._open_bytes > own_share * _OPEN_SHARE * self._keep_mb * 1e6:
            max(self._all_windows, key=lambda windows: windows.open_bytes).roll_early()
            self._enforce_quota()

    def free(self, size: float) -> int:
        if deleted := self._retention.free(size):
            self._observers.log_once("deleting the oldest traces to keep the disk's reserve free")
        return deleted

    def close(self) -> None:
        if self._short:
            self._short.close()
        self._windows.close()
        self._enforce_quota()

    def _enforce_quota(self) -> None:
        if self._retention.enforce(self._open_bytes, spare=self._newest):
            self._observers.log_once(
                f"deleting the oldest traces to stay under {self._keep_mb:g} MB"
            )

    def _on_finished(self, path: Path, _process: Snapshot) -> None:
        # However small the quota, the latest whole window stays.
        window = window_of(path).name
        self._newest = [*(other for other in self._newest if window in other.parts), path]
        self._retention.add(path)
        self.finished_files += 1
        self._observers.tell("destination", kind="trace_file", target=str(path))
