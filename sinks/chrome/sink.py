"""The sink that writes rolling trace files."""

import time
from pathlib import Path

import trio

from ...stream.model.batch import Batch, coalesced
from ...stream.model.process import Process
from ...stream.runtime.fanout import Outlet, gather
from ...stream.runtime.session import Session
from .repair import repair_folder
from .retention import Retention
from .windows import Windows

# Live batches are small. Writing a few at once costs far less, and a crash loses no more than this.
GATHER_SECONDS = 0.25
_GATHER_ROWS = 1 << 14


async def write_traces(batches: Outlet, session: Session) -> None:
    """Write until the channel closes, then finish every file. The disk is used off the loop.

    Cancelling leaves the open files unfinished, since a thread may be stuck in the disk.
    """
    writer = _Writer(session)
    session.observers.tell("destination", kind="trace_dir", target=str(session.config.trace_dir))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_repair, session)
        most_rows = _GATHER_ROWS * session.live
        while (gathered := await gather(batches, GATHER_SECONDS, most_rows)) is not None:
            gathered = [batch for batch in gathered if not batch.is_repeat]
            await trio.to_thread.run_sync(writer.write, gathered, abandon_on_cancel=True)
    await trio.to_thread.run_sync(writer.close, abandon_on_cancel=True)


async def _repair(session: Session) -> None:
    def on_repaired(path: Path) -> None:
        session.observers.log(f"repaired {path}, which an agent left unfinished")

    folder, warn = session.config.trace_dir, session.observers.warn_once
    await trio.to_thread.run_sync(repair_folder, folder, on_repaired, warn, abandon_on_cancel=True)


class _Writer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._windows = Windows(
            session.config, session, session, self._on_finished, aligned=session.live, expires=True
        )
        self._retention = Retention(session.config.trace_dir, session.config.keep_mb * 1e6)
        self._newest: list[Path] = []
        self._clock_ns: int | None = None

    def write(self, batches: list[Batch]) -> None:
        if batches:
            # The earliest, or gathering would make the first rows look late.
            clock_ns = min(batch.clock_ns for batch in batches)
            self._clock_ns = max(clock_ns, clock_ns if self._clock_ns is None else self._clock_ns)
        if self._session.live:
            # Windows close while no job runs, and follow the wall clock when it steps back.
            now_ns = time.time_ns()
            self._clock_ns = min(self._clock_ns or now_ns, now_ns) if batches else now_ns
        if self._clock_ns is not None:
            self._windows.advance(self._clock_ns)
        for batch in coalesced(batches, with_digests=False):
            self._windows.write(batch)
        self._windows.retry()
        self._enforce_quota()

    def close(self) -> None:
        self._windows.close()
        self._enforce_quota()

    def _enforce_quota(self) -> None:
        if self._retention.enforce(self._windows.open_bytes, spare=self._newest):
            keep_mb = self._session.config.keep_mb
            self._session.observers.log_once(
                f"deleting the oldest traces to stay under {keep_mb:g} MB"
            )

    def _on_finished(self, path: Path, _process: Process) -> None:
        # However small the quota, the latest whole window stays.
        window = path.relative_to(self._session.config.trace_dir).parts[self._session.has_many_jobs]
        self._newest = [*(one for one in self._newest if window in one.parts), path]
        self._retention.add(path)
        self._session.finished_files += 1
        self._session.observers.tell("destination", kind="trace_file", target=str(path))
