"""One bounded queue per consumer, with every row accounted for."""

import math
from dataclasses import replace

import trio

from ..model.batch import Batch
from ..model.losses import Ledger, Loss, merge_losses
from ..model.process import Process

QUEUE_ROWS = 1 << 18
# Even an empty batch takes room, so that heartbeats cannot pile up without bound.
_BATCH_ROWS = 16
_MAX_OWED = 1024
_QUIET_SECONDS = 1.0
_MODEST_SHARE = 1 / 8  # of the queue


class Outlet(trio.abc.ReceiveChannel[Batch]):
    """A consumer's channel. At any time, produced = delivered + dropped + queued.

    What it drops is added to the ledger, and to the `losses` of that process's next batch.
    """

    def __init__(self, stage: str, ledger: Ledger, limit_rows: int = QUEUE_ROWS) -> None:
        self.stage = stage
        self.produced = self.delivered = self.dropped = self.queued = 0
        self._ledger = ledger
        self._limit_rows = limit_rows
        self._send, self._receive = trio.open_memory_channel[Batch](math.inf)
        self._owed: dict[Process, tuple[Loss, ...]] = {}
        self._shares: dict[Process, int] = {}  # of the queue, in rows
        self._taken = trio.Event()
        self._stalled = False
        self._refusal: str | None = None

    def _has_room(self, times: float = 1) -> bool:
        batches = self._send.statistics().current_buffer_used
        return self.queued + _BATCH_ROWS * batches < times * self._limit_rows

    def _is_modest(self, batch: Batch) -> bool:
        """A process that has little queued may go past a limit that others have reached."""
        share = self._shares.get(batch.process, 0) + len(batch) + _BATCH_ROWS
        return share <= _MODEST_SHARE * self._limit_rows and self._has_room(1.5)

    async def wait_for_room(self, patience_s: float) -> None:
        """Hold back a source that can wait, unless the consumer has stopped taking batches."""
        while not (self._has_room() or self._stalled or self._refusal):
            self._taken = trio.Event()
            with trio.move_on_after(patience_s) as waiting:
                await self._taken.wait()
            self._stalled = waiting.cancelled_caught

    def offer(self, batch: Batch, sheds: bool = False) -> None:
        """Queue the batch or drop it. Never waits."""
        self.produced += len(batch)
        if self._refusal:
            self._drop(batch, self._refusal)
        elif not sheds and (self._has_room() or self._is_modest(batch)):
            self._queue(batch)
        else:
            loss = self._drop(batch, "overloaded" if sheds else "queue_full")
            owed = merge_losses((*self._owed.get(batch.process, ()), *batch.losses, *loss))
            if owed and (batch.process in self._owed or len(self._owed) < _MAX_OWED):
                self._owed[batch.process] = owed
            # A consumer frees what it holds for a process when it hears of its end.
            if batch.final and self._send.statistics().current_buffer_used < self._limit_rows:
                self._queue(Batch(batch.process, batch.rows.only(), batch.clock_ns, final=True))

    def _queue(self, batch: Batch) -> None:
        if owed := self._owed.pop(batch.process, ()):
            batch = replace(batch, losses=merge_losses((*owed, *batch.losses)))
        self.queued += len(batch)
        self._shares[batch.process] = self._shares.get(batch.process, 0) + len(batch) + _BATCH_ROWS
        self._send.send_nowait(batch)

    def _drop(self, batch: Batch, reason: str) -> tuple[Loss, ...]:
        if not len(batch):
            return ()
        self.dropped += len(batch)
        self._ledger.add(self.stage, reason, len(batch))
        period = int(batch["start_ns"].min()), int(batch["end_ns"].max())
        return (Loss(self.stage, reason, len(batch), *period),)

    def untold_losses(self) -> tuple[Loss, ...]:
        """What was dropped with no later batch to carry the news."""
        return merge_losses(loss for losses in self._owed.values() for loss in losses)

    def finish(self) -> None:
        """No more batches will come; the consumer still gets those that are queued."""
        self._send.close()

    def abandon(self, reason: str) -> None:
        """The consumer is gone. Drop what it has queued, and all that follows."""
        if self._refusal:
            return
        self._refusal = reason
        self._ledger.add(self.stage, reason, self.queued)
        self.dropped += self.queued
        self.queued = 0
        self._shares.clear()
        self._receive.close()
        self._taken.set()

    def _deliver(self, batch: Batch) -> Batch:
        self._stalled = False
        self._taken.set()
        if not self._refusal:
            self.queued -= len(batch)
            self.delivered += len(batch)
            if share := self._shares.pop(batch.process) - len(batch) - _BATCH_ROWS:
                self._shares[batch.process] = share
        return batch

    async def receive(self) -> Batch:
        return self._deliver(await self._receive.receive())

    async def aclose(self) -> None:
        """Only the pipeline ends an outlet, since only it knows why the consumer stopped."""
        await trio.lowlevel.checkpoint()


async def gather(batches: Outlet, seconds: float, most_rows: int) -> list[Batch] | None:
    """What comes within `seconds` of the next batch. Empty if none comes; None at the end."""
    gathered: list[Batch] = []
    with trio.move_on_after(_QUIET_SECONDS) as waiting:
        rows = 0
        async for batch in batches:
            gathered.append(batch)
            if len(gathered) == 1:
                waiting.relative_deadline = seconds
            if (rows := rows + len(batch)) >= most_rows:
                return gathered
        return gathered or None
    return gathered
