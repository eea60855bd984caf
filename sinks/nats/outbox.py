"""The messages that wait for the broker, and the task that sends them."""

import asyncio
import threading
import time
from collections import Counter, deque

from nats.aio.client import Client
from nats.js.errors import APIError, NoStreamResponseError

from ...stream.config.broker import DROPPED_HEADER
from ...stream.model.losses import UNCOUNTED, Ledger, Loss
from ...stream.runtime.observers import Observers
from ...stream.wire.nats.connection import TIMEOUT_SECONDS, Connection, ensure_stream
from .packer import Message, Packer

_HEADER_BYTES = 256  # the broker counts them against its limit
_MESSAGE_BYTES = 400  # that holding one takes beside its data
POLL_SECONDS = 0.05
_TOO_LARGE_FOR_THE_STREAM = 10054  # JetStream's error code


class Outbox:
    """The messages that wait for the broker. The sink fills it, and NATS's thread empties it."""

    def __init__(self, limit_bytes: float, ledger: Ledger) -> None:
        self.bytes = self.sent = self.past_batches = 0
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
        self.past_batches = self._sending.after_batches if self._sending else self.past_batches
        self._sending = None
        self.sent += 1

    def drop(self, message: Message, reason: str) -> None:
        self.dropped[message.publisher] += message.activities
        self._ledger.add("publish", reason, message.activities)


class Sender:
    """Empties the outbox, under asyncio. Its user needs no right but to publish."""

    def __init__(
        self,
        connection: Connection,
        outbox: Outbox,
        packer: Packer,
        ledger: Ledger,
        observers: Observers,
    ) -> None:
        self._connection, self._outbox, self._packer = connection, outbox, packer
        self._ledger, self._observers = ledger, observers
        self._unconfirmed_since_ns: int | None = None
        self._has_ensured_stream = False  # on this connection

    async def run(self, client: Client) -> None:
        outbox, self._has_ensured_stream = self._outbox, False
        self._packer.limit_to(client.max_payload - _HEADER_BYTES)
        while True:
            if (message := outbox.next()) is None:
                await asyncio.sleep(POLL_SECONDS)
                continue
            fits = 0 < len(message.data) <= client.max_payload - _HEADER_BYTES
            if fits and await self._publish(client, message):
                self._connection.is_working()
                outbox.dropped.pop(message.publisher, None)
            else:
                outbox.drop(message, "too_large")
            outbox.done()

    async def _publish(self, client: Client, message: Message) -> bool:
        """Returns False if the stream refuses it for its size."""
        # By the id, the broker knows one that is sent twice.
        headers = {"Nats-Msg-Id": f"{message.publisher}-{message.sequence}"}
        if unsent := self._outbox.dropped.get(message.publisher):
            headers[DROPPED_HEADER] = str(unsent)
        if self._unconfirmed_since_ns is not None:
            await client.publish(message.subject, message.data, headers=headers)
            await client.flush(TIMEOUT_SECONDS)
            period = self._unconfirmed_since_ns, time.time_ns()
            self._ledger.record(Loss("publish", "unconfirmed", UNCOUNTED, *period))
            return True
        try:
            streams = client.jetstream(timeout=TIMEOUT_SECONDS)
            await streams.publish(message.subject, message.data, headers=headers)
        except APIError as error:
            if error.err_code != _TOO_LARGE_FOR_THE_STREAM:
                raise
            self._packer.limit_to(len(message.data) // 2)
            self._observers.warn_once(f"NATS refused a message: {error.description}")
            return False
        except (NoStreamResponseError, TimeoutError):
            if self._connection.may_not_subscribe:
                self._unconfirmed_since_ns = time.time_ns()
                self._observers.warn_once(
                    "this NATS user may not subscribe to _INBOX.>, so the broker cannot confirm "
                    "what we publish; only a hub can count what is lost"
                )
            elif self._has_ensured_stream:
                raise
            else:
                self._has_ensured_stream = True
                await ensure_stream(client)
            return await self._publish(client, message)
        return True
