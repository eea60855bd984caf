"""One bounded queue per consumer, with every row accounted for."""

import math
from collections.abc import Callable
from dataclasses import replace

import trio

from ..model.batch import Batch
from ..model.losses import UNCOUNTED, Ledger, Loss, loss_of, merge_losses
from ..model.process import Process
from ..model.rows import NO_ROWS

# Eight ranks can each send a block at once. The history holds the newest of the same batches.
QUEUE_ROWS = 1 << 20
# Even an empty batch takes room, so that heartbeats cannot pile up without bound.
_BATCH_ROWS = 16
_MOST_WITH_LOSSES = 1024
_MOST_ANSWERS = 256  # digests, on top of a full queue
_CATCH_UP_ROWS = 1 << 18
_QUIET_SECONDS = 1.0
_WAITING_SHARE = 1 / 4  # of the queue, for a source that can wait
_MODEST_SHARE = 1 / 8  # of the queue


class Outlet(trio.abc.ReceiveChannel[Batch]):
    """A consumer's channel. At any time, produced = delivered + dropped + queued.

    What it drops is added to the ledger, and to the `losses` of that process's next batch.
    With `confirms`, a batch is delivered only when the consumer comes back for another.
    With `keeps_answers`, a batch that is dropped loses only its activities, while there is room.
    """

    def __init__(
        self,
        stage: str,
        ledger: Ledger,
        limit_rows: int = QUEUE_ROWS,
        confirms: bool = False,
        keeps_answers: bool = False,
    ) -> None:
        self.stage, self.confirms = stage, confirms
        self._answers_left = self._most_answers = _MOST_ANSWERS * keeps_answers
        self.produced = self.delivered = self.dropped = 0
        self.queued_batches = self.finished_batches = 0  # since the start
        # For a consumer with a buffer of its own: how many of those finished have left it.
        self.passed_on: Callable[[], float] = lambda: math.inf
        self._waiting = 0  # rows
        self._in_hand: list[Batch] = []
        self._ledger = ledger
        self._limit_rows = limit_rows
        self._send, self._receive = trio.open_memory_channel[Batch](math.inf)
        self._unreported_losses: dict[Process, tuple[Loss, ...]] = {}
        self._shares: dict[Process, int] = {}  # of the queue, in rows
        self._taken = trio.Event()
        self._stalled = False
        self._refusal: str | None = None

    @property
    def queued(self) -> int:
        return self._waiting + sum(map(len, self._in_hand))

    @property
    def is_filling(self) -> bool:
        return not self._has_room(1 / 2)

    def is_past(self, queued_batches: int) -> bool:
        """Whether the consumer has finished with all that had been queued at that count."""
        return bool(self._refusal) or min(self.finished_batches, self.passed_on()) >= queued_batches

    def _has_room(self, times: float = 1) -> bool:
        batches = self._send.statistics().current_buffer_used
        return self._waiting + _BATCH_ROWS * batches < times * self._limit_rows

    def _is_modest(self, batch: Batch) -> bool:
        """A process that has little queued may go past a limit that others have reached."""
        share = self._shares.get(batch.process, 0) + len(batch) + _BATCH_ROWS
        return share <= _MODEST_SHARE * self._limit_rows and self._has_room(1.5)

    async def wait_for_room(self, patience_s: float) -> None:
        """Hold back a source that can wait, unless the consumer has stopped taking batches."""
        while not (self._has_room(_WAITING_SHARE) or self._stalled or self._refusal):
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
            self._skip(batch, "overloaded" if sheds else "queue_full")
            if self._answers_left and (batch.digest or batch.incidents):
                self._answers_left -= 1
                self._queue(replace(batch, rows=NO_ROWS, losses=()))
                return
            self._declare_lost_answers(batch)
            if batch.final:
                self._queue_end(batch)

    def _declare_lost_answers(self, batch: Batch) -> None:
        if not self._most_answers or not (batch.digest or batch.incidents):
            return
        start_ns = batch.digest.start_ns if batch.digest else batch.clock_ns
        start_ns = min([start_ns, *(incident.start_ns for incident in batch.incidents)])
        loss = Loss(self.stage, "answers_lost", UNCOUNTED, start_ns, batch.clock_ns)
        self._ledger.record(loss)
        self._owe(batch.process, (loss,))

    def _skip(self, batch: Batch, reason: str) -> None:
        self._owe(batch.process, (*batch.losses, *self._drop(batch, reason)))

    def _owe(self, process: Process, losses: tuple[Loss, ...]) -> None:
        """Keep them for the process's next batch."""
        unreported = self._unreported_losses
        if losses and (process in unreported or len(unreported) < _MOST_WITH_LOSSES):
            unreported[process] = merge_losses((*unreported.get(process, ()), *losses))

    def _queue_end(self, batch: Batch) -> None:
        """A consumer frees what it holds for a process when it hears of its end."""
        queue = self._send.statistics()
        if queue.open_send_channels and queue.current_buffer_used < self._limit_rows:
            end = Batch(batch.process, NO_ROWS, batch.clock_ns, final=True, snapshot=batch.snapshot)
            self._queue(end)

    def _queue(self, batch: Batch) -> None:
        if owed := self._unreported_losses.pop(batch.process, ()):
            batch = replace(batch, losses=merge_losses((*owed, *batch.losses)))
        self._waiting += len(batch)
        self.queued_batches += 1
        self._shares[batch.process] = self._shares.get(batch.process, 0) + len(batch) + _BATCH_ROWS
        self._send.send_nowait(batch)

    def _drop(self, batch: Batch, reason: str) -> tuple[Loss, ...]:
        self.dropped += len(batch)
        self._ledger.add(self.stage, reason, len(batch))
        return loss_of(batch.rows, self.stage, reason)

    def untold_losses(self) -> tuple[Loss, ...]:
        """What was dropped with no later batch to carry the news."""
        return merge_losses(loss for losses in self._unreported_losses.values() for loss in losses)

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
        self._waiting, self._in_hand = 0, []
        self._shares.clear()
        self._receive.close()
        self._taken.set()

    def drop_in_hand(self) -> bool:
        """The consumer has failed, and will start again. Returns whether it had a batch."""
        in_hand, self._in_hand = self._in_hand, []
        self.finished_batches += len(in_hand)
        for batch in in_hand:
            self._skip(batch, "sink_failed")
            self._declare_lost_answers(batch)
            if batch.final and (len(batch) or batch.digest):  # a bare end would only fail again
                self._queue_end(batch)
        return bool(in_hand)

    def confirm_all_but(self, unfinished: list[Batch]) -> None:
        """For a consumer that has failed, and has itself accounted for the others in hand."""
        self.delivered += sum(map(len, self._in_hand)) - sum(map(len, unfinished))
        self.finished_batches += len(self._in_hand) - len(unfinished)
        self._in_hand = unfinished

    def _confirm(self) -> None:
        self.confirm_all_but([])

    async def receive(self) -> Batch:
        self._confirm()
        return await self.receive_more()

    async def receive_more(self) -> Batch:
        """Take a batch without having finished with the last."""
        return self._took(await self._receive.receive())

    def receive_queued(self, most_rows: int) -> list[Batch]:
        """As `receive_more`, for those that need no waiting."""
        batches: list[Batch] = []
        while self._send.statistics().current_buffer_used and most_rows > 0:
            batches.append(self._took(self._receive.receive_nowait()))
            most_rows -= len(batches[-1])
        return batches

    def _took(self, batch: Batch) -> Batch:
        self._stalled = False
        self._taken.set()
        if not self._refusal:
            self._waiting -= len(batch)
            self._in_hand.append(batch)
            if share := self._shares.pop(batch.process) - len(batch) - _BATCH_ROWS:
                self._shares[batch.process] = share
            if self._answers_left < self._most_answers and self._has_room():
                self._answers_left = self._most_answers
        if not self.confirms:
            self._confirm()
        return batch

    async def aclose(self) -> None:
        """Only the pipeline ends an outlet, since only it knows why the consumer stopped."""
        await trio.lowlevel.checkpoint()


async def gather(batches: Outlet, seconds: float, most_rows: int) -> list[Batch] | None:
    """What comes within `seconds` of the next batch. Empty if none comes; None at the end."""
    gathered: list[Batch] = []
    with trio.move_on_after(_QUIET_SECONDS) as waiting:
        try:
            gathered.append(await batches.receive())
            waiting.relative_deadline, rows = seconds, len(gathered[0])
            while rows < most_rows and not gathered[-1].final:
                gathered.append(await batches.receive_more())
                rows += len(gathered[-1])
        except trio.EndOfChannel:
            return gathered or None
    # A busy loop gives a consumer few turns, so it must be able to catch up in one.
    return gathered + batches.receive_queued(_CATCH_UP_ROWS if gathered and most_rows else 0)
