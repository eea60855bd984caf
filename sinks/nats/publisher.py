"""The sink. A bounded buffer bridges an outage of the broker, and the excess is counted."""

import asyncio
import math
import time

import trio
from nats.aio.client import Client
from nats.js.errors import APIError, NoStreamResponseError

from ...stream.config.broker import DROPPED_HEADER
from ...stream.config.settings import Config
from ...stream.model.losses import UNCOUNTED, Ledger, Loss
from ...stream.runtime.fanout import Outlet, gather
from ...stream.runtime.observers import Observers
from ...stream.wire.nats.connection import TIMEOUT_SECONDS, Connection, ensure_stream, run_asyncio
from .outbox import Outbox
from .packer import Message, Packer

SUMMARY_SECONDS = 5.0
_FOR_THE_STREAM, _FOR_SUMMARIES = (0.25, 1 << 14), (SUMMARY_SECONDS, 1 << 18)  # to gather: s, rows
LAST_CHANCE_SECONDS = 10.0  # at the end, for a broker that takes nothing
_POLL_SECONDS = 0.05
_HEADER_BYTES = 256  # the broker counts them against its limit
_TOO_LARGE_FOR_THE_STREAM = 10054  # JetStream's error code


class Publisher:
    """Its NATS user needs no right but to publish."""

    def __init__(self, config: Config, ledger: Ledger, observers: Observers, live: bool) -> None:
        assert config.publish
        self._config, self._ledger, self._observers = config, ledger, observers
        self._waits = not live  # for room in the outbox
        self._outbox = Outbox(config.publish_buffer_mb * 1e6, ledger)
        self._packer = Packer(config.publish_summaries)
        self._connection = Connection(config.publish, config, observers.log)
        self._unconfirmed_since_ns: int | None = None
        self._has_ensured_stream = False  # on this connection

    async def sink(self, batches: Outlet) -> None:
        """Publish until the channel closes. What the broker has not taken by then is counted."""
        outbox = self._outbox
        self._observers.tell("destination", kind="nats", target=str(self._config.publish))
        limits = _FOR_SUMMARIES if self._config.publish_summaries else _FOR_THE_STREAM
        batches.passed_on = lambda: outbox.past_batches if outbox else math.inf
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(run_asyncio, lambda: self._connection.keep(self._send_all))
                while (gathered := await gather(batches, *limits)) is not None:
                    for message in await trio.to_thread.run_sync(list, self._packer.pack(gathered)):
                        self._waits = self._waits and await self._drain(outbox.limit_bytes / 2)
                        outbox.add(message._replace(after_batches=batches.finished_batches))
                await self._drain(0)
                nursery.cancel_scope.cancel()
        finally:
            while unsent := outbox.next():
                outbox.drop(unsent, "broker_gone")
                outbox.done()

    async def _drain(self, to_bytes: float) -> bool:
        """Returns False if the broker has stopped taking messages."""
        outbox, sent, deadline = self._outbox, None, 0.0
        while outbox and outbox.bytes >= to_bytes:
            if sent != outbox.sent:
                sent, deadline = outbox.sent, trio.current_time() + LAST_CHANCE_SECONDS
            if trio.current_time() > deadline:
                return False
            await trio.sleep(_POLL_SECONDS)
        return True

    async def _send_all(self, client: Client) -> None:
        """Empties the outbox, under asyncio."""
        outbox, self._has_ensured_stream = self._outbox, False
        self._packer.limit_to(client.max_payload - _HEADER_BYTES)
        while True:
            if (message := outbox.next()) is None:
                await asyncio.sleep(_POLL_SECONDS)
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
