"""The sink. A bounded buffer bridges an outage of the broker, and the excess is counted."""

import asyncio
import threading
from collections import Counter, deque

import trio
from nats.aio.client import Client

from ...stream.config.broker import DROPPED_HEADER
from ...stream.config.settings import Config
from ...stream.model.losses import Ledger
from ...stream.runtime.fanout import Outlet, gather
from ...stream.runtime.observers import Observers
from ...stream.wire.nats.connection import TIMEOUT_SECONDS, Connection, run_asyncio
from .packer import Message, Packer

GATHER_SECONDS, SUMMARY_SECONDS = 0.25, 5.0
LAST_CHANCE_SECONDS = 10.0  # at the end, for a broker that takes nothing
_GATHER_ROWS = 1 << 14
_HEADER_BYTES = 256  # the broker counts them against its limit
_MESSAGE_BYTES = 400  # that holding one takes beside its data
_POLL_SECONDS = 0.05


class _Outbox:
    """The messages that wait for the broker. The sink fills it, and NATS's thread empties it."""

    def __init__(self, limit_bytes: float, ledger: Ledger) -> None:
        self.bytes = self.sent = 0
        self.limit_bytes = limit_bytes
        self.dropped = Counter[str]()  # by publisher, since its last message that went out
        self._ledger = ledger
        self._lock = threading.Lock()
        self._messages: deque[Message] = deque()
        self._sending: Message | None = None

    def __bool__(self) -> bool:
        return bool(self._messages or self._sending)

    def add(self, message: Message) -> None:
        """Past the limit the oldest are dropped, so that a hub sees the present first."""
        with self._lock:
            self._messages.append(message)
            self.bytes += len(message.data) + _MESSAGE_BYTES
            while self.bytes > self.limit_bytes and len(self._messages) > 1:
                self.drop(self._take(), "buffer_full")

    def _take(self) -> Message:
        self.bytes -= len(self._messages[0].data) + _MESSAGE_BYTES
        return self._messages.popleft()

    def next(self) -> Message | None:
        """The message to send. It stays the same until `done`, since its ack may be lost."""
        with self._lock:
            if not self._sending and self._messages:
                self._sending = self._take()
            return self._sending

    def done(self) -> None:
        self._sending = None
        self.sent += 1

    def drop(self, message: Message, reason: str) -> None:
        self.dropped[message.publisher] += message.activities
        self._ledger.add("publish", reason, message.activities)


async def publish(
    config: Config, ledger: Ledger, observers: Observers, live: bool, batches: Outlet
) -> None:
    """Publish until the channel closes. What the broker has not taken by then is counted."""
    outbox = _Outbox(config.publish_buffer_mb * 1e6, ledger)
    assert config.publish
    connection = Connection(config.publish, config, observers.log)
    packer = Packer(config.publish_summaries)

    async def send(client: Client) -> None:
        streams = client.jetstream(timeout=TIMEOUT_SECONDS)
        while True:
            if (message := outbox.next()) is None:
                await asyncio.sleep(_POLL_SECONDS)
                continue
            if message.data and len(message.data) + _HEADER_BYTES <= client.max_payload:
                # By the id, the broker knows one that is sent twice.
                headers = {"Nats-Msg-Id": f"{message.publisher}-{message.sequence}"}
                if unsent := outbox.dropped.get(message.publisher):
                    headers[DROPPED_HEADER] = str(unsent)
                await streams.publish(message.subject, message.data, headers=headers)
                connection.is_working()
                outbox.dropped.pop(message.publisher, None)
            else:
                outbox.drop(message, "too_large")
            outbox.done()

    async def drain(to_bytes: float) -> bool:
        """Returns False if the broker has stopped taking messages."""
        sent, deadline = None, 0.0
        while outbox and outbox.bytes >= to_bytes:
            if sent != outbox.sent:
                sent, deadline = outbox.sent, trio.current_time() + LAST_CHANCE_SECONDS
            if trio.current_time() > deadline:
                return False
            await trio.sleep(_POLL_SECONDS)
        return True

    observers.tell("destination", kind="nats", target=str(config.publish))
    seconds = SUMMARY_SECONDS if config.publish_summaries else GATHER_SECONDS
    waits = not live
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run_asyncio, lambda: connection.keep(send))
            most_rows = _GATHER_ROWS * (16 if config.publish_summaries else 1)
            while (gathered := await gather(batches, seconds, most_rows)) is not None:
                for message in await trio.to_thread.run_sync(list, packer.pack(gathered)):
                    waits = waits and await drain(outbox.limit_bytes / 2)
                    outbox.add(message)
            await drain(0)
            nursery.cancel_scope.cancel()
    finally:
        while unsent := outbox.next():
            outbox.drop(unsent, "broker_gone")
            outbox.done()
