"""The messages that wait for the broker."""

import threading
from collections import Counter, deque

from ...stream.model.losses import Ledger
from .packer import Message

_MESSAGE_BYTES = 400  # that holding one takes beside its data


class Outbox:
    """The sink fills it, and NATS's thread empties it."""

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
