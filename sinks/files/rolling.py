"""The sink that writes rolling files, and keeps them within their quota."""

import time
from collections import deque
from dataclasses import replace
from pathlib import Path

import trio

from ...stream.config.settings import Config
from ...stream.model.batch import Batch, coalesced
from ...stream.model.losses import Ledger
from ...stream.model.process import Process
from ...stream.runtime.fanout import Outlet, gather
from ...stream.runtime.observers import Event, Observers
from .file_format import FileFormat
from .retention import Retention
from .windows import Windows

# Live batches are small. Writing a few at once costs far less, and a crash loses no more than this.
GATHER_SECONDS = 0.25
_GATHER_ROWS = 1 << 14
_IDLE_SECONDS = 3.0  # the same for heartbeats, which only move the clock
# Open files cannot be deleted, so a window ends early when they take this much of the quota.
_OPEN_SHARE = 1 / 4
# One write should take only a few percent of a small quota.
_WRITE_ROWS_PER_MB, _FEWEST_WRITE_ROWS = 400, 1000


class RollingFiles:
    """With `by_job`, each job gets a folder of its own. `notes` are warnings for the files."""

    def __init__(
        self,
        config: Config,
        file_format: FileFormat,
        ledger: Ledger,
        observers: Observers,
        *,
        live: bool,
        by_job: bool = False,
        notes: deque[Event] | None = None,
    ) -> None:
        self.finished_files = 0
        self._config, self._observers, self._live, self._by_job = config, observers, live, by_job
        self._windows = Windows(
            *(config.trace_dir, file_format, ledger, observers, self._on_finished),
            roll=(config.roll_seconds, config.roll_mb),
            aligned=live,
            by_job=by_job,
            notes=notes,
        )
        self._retention = Retention(config.trace_dir, file_format, config.keep_mb * 1e6)
        self._newest: list[Path] = []
        self._clock_ns: int | None = None

    async def sink(self, batches: Outlet) -> None:
        """Write until the channel closes, then finish every file. The disk is used off the loop.

        Cancelling leaves the open files unfinished, since a thread may be stuck in the disk.
        """
        busy = limits = GATHER_SECONDS, _GATHER_ROWS * self._live
        idle = min(_IDLE_SECONDS, self._config.roll_seconds), int(self._live)
        while (gathered := await gather(batches, *limits)) is not None:
            limits = busy if any(map(len, gathered)) else idle
            gathered = [batch for batch in gathered if not batch.is_repeat]
            await trio.to_thread.run_sync(self.write, gathered, abandon_on_cancel=True)
        await trio.to_thread.run_sync(self.close, abandon_on_cancel=True)

    def write(self, batches: list[Batch]) -> None:
        if batches:
            # The earliest, or gathering would make the first rows look late.
            clock_ns = min(batch.clock_ns for batch in batches)
            self._clock_ns = max(clock_ns, clock_ns if self._clock_ns is None else self._clock_ns)
        if self._live:
            # Windows close while no job runs, and follow the wall clock when it steps back.
            now_ns = time.time_ns()
            self._clock_ns = min(self._clock_ns or now_ns, now_ns) if batches else now_ns
        if self._clock_ns is not None:
            self._windows.advance(self._clock_ns)
        most_rows = max(round(self._config.keep_mb * _WRITE_ROWS_PER_MB), _FEWEST_WRITE_ROWS)
        for batch in coalesced(batches, with_digests=False):
            while len(batch) > most_rows:
                first, rest = (
                    batch.rows.between(0, most_rows),
                    batch.rows.between(most_rows, len(batch)),
                )
                self._windows.write(replace(batch, rows=first, final=False, incidents=()))
                batch = replace(batch, rows=rest, losses=())
                self._keep_within_quota()
            self._windows.write(batch)
        self._windows.retry()
        self._keep_within_quota()

    def _keep_within_quota(self) -> None:
        self._enforce_quota()
        own_share = min(self._windows.open_files / max(self._retention.open_files, 1), 1)
        if self._windows.open_bytes > own_share * _OPEN_SHARE * self._config.keep_mb * 1e6:
            self._windows.roll_early()
            self._enforce_quota()

    def free(self, size: float) -> int:
        if deleted := self._retention.free(size):
            self._observers.log_once("deleting the oldest traces to keep the disk's reserve free")
        return deleted

    def close(self) -> None:
        self._windows.close()
        self._enforce_quota()

    def _enforce_quota(self) -> None:
        if self._retention.enforce(self._windows.open_bytes, spare=self._newest):
            keep_mb = self._config.keep_mb
            self._observers.log_once(f"deleting the oldest traces to stay under {keep_mb:g} MB")

    def _on_finished(self, path: Path, _process: Process) -> None:
        # However small the quota, the latest whole window stays.
        window = path.relative_to(self._config.trace_dir).parts[self._by_job]
        self._newest = [*(one for one in self._newest if window in one.parts), path]
        self._retention.add(path)
        self.finished_files += 1
        self._observers.tell("destination", kind="trace_file", target=str(path))
