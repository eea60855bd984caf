"""The sink that writes the store."""

import secrets
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from ...stream.model.batch import Batch
from ...stream.runtime.arrow_threads import on_arrow_thread
from ...stream.runtime.fanout import Outlet, gather
from ...stream.runtime.observers import Observers
from ...stream.runtime.status import Status
from ..files.free_space import FreeSpace
from .digested import Digested
from .thinning import Held, StoreThinning

if TYPE_CHECKING:
    from .writer import StoreWriter

COMMIT_SECONDS = 4.0  # with the pipeline's own delay, a crash loses less than 10 s
_IDLE_COMMIT_SECONDS = 30.0  # while nothing happens but the passing of time
# Each commit writes every open minute anew, which a hub of many ranks cannot afford so often.
_SECONDS_A_SUMMARISED = 1 / 32
_GATHER_SECONDS, _GATHER_ROWS, _IDLE_GATHER_SECONDS = 0.5, 1 << 15, 3.0


class StoreSink:
    def __init__(
        self,
        folder: Path,
        quota_bytes: float,
        space: FreeSpace,
        status: Status,
        observers: Observers,
        thinning: StoreThinning | None = None,
    ) -> None:
        self.has_ended, self._thinning = trio.Event(), thinning
        self.agent = secrets.token_hex(6)  # in the names of its files
        self._folder, self._quota_bytes, self._space = folder, quota_bytes, space
        self._status, self._observers = status, observers
        self._writer: StoreWriter | None = None
        self._digested, self._safe_batches = Digested(), 0

    def free(self, size: float) -> int:
        return self._writer.retention.free(size) if self._writer else 0

    async def sink(self, batches: Outlet) -> None:
        """Write until the channel closes. Cancelling loses the last few seconds, and no file."""
        batches.passed_on = lambda: self._safe_batches
        busy = limits = _GATHER_SECONDS, _GATHER_ROWS * self._status.live  # a replay gathers none
        idle = _IDLE_GATHER_SECONDS, int(self._status.live)  # until the first activity
        committed_at = trio.current_time()
        while (gathered := await gather(batches, *limits)) is not None:
            limits = busy if any(map(len, gathered)) else idle
            await self._take(self._digested.add(gathered, batches.finished_batches))
            if writer := self._writer:
                period_s = COMMIT_SECONDS if writer.has_news else _IDLE_COMMIT_SECONDS
                period_s = max(period_s, writer.summarised_processes * _SECONDS_A_SUMMARISED)
                if trio.current_time() >= committed_at + period_s:
                    committed_at = trio.current_time()
                    await on_arrow_thread(writer.commit)
            if not writer or not writer.has_news:
                self._safe_batches = self._digested.passed_on
        await self._take(self._digested.rest())
        if self._writer:
            is_last = True
            await on_arrow_thread(self._writer.commit, is_last)
        self.has_ended.set()

    async def _take(self, batches: list[Batch]) -> None:
        if not batches:
            return
        parts: list[tuple[Batch, Held | None]] = [(batch, None) for batch in batches]
        if thinning := self._thinning:
            if self._writer:
                thinning.pay(*self._writer.take_written_bytes())
            parts = list(thinning.thin(batches, trio.current_time()))
        await on_arrow_thread(self._add, parts)

    def _add(self, parts: list[tuple[Batch, Held | None]]) -> None:
        if self._writer is None:
            # Importing pyarrow takes a tenth of a second, for which the stream should not wait.
            from .drafts import Drafts
            from .writer import StoreWriter

            drafts, ledger = Drafts(self._folder, self._space, self.agent), self._status.ledger
            self._writer = StoreWriter(drafts, self._quota_bytes, ledger, self._observers)
        for batch, held in parts:
            self._writer.add(batch, held)
