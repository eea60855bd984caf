"""The sink. A bounded buffer bridges an outage of the broker, and the excess is counted."""

import math

import trio

from ...stream.config.settings import Config
from ...stream.model.losses import Ledger
from ...stream.runtime.fanout import Outlet, gather
from ...stream.runtime.observers import Observers
from ...stream.wire.nats.connection import Connection, run_asyncio
from .outbox import POLL_SECONDS, Outbox, Sender
from .packer import Packer

GATHER_SECONDS, SUMMARY_SECONDS = 0.25, 5.0
LAST_CHANCE_SECONDS = 10.0  # at the end, for a broker that takes nothing
_GATHER_ROWS = 1 << 14


async def publish(
    config: Config, ledger: Ledger, observers: Observers, live: bool, batches: Outlet
) -> None:
    """Publish until the channel closes. What the broker has not taken by then is counted."""
    outbox = Outbox(config.publish_buffer_mb * 1e6, ledger)
    assert config.publish
    connection = Connection(config.publish, config, observers.log)
    packer = Packer(config.publish_summaries)
    sender = Sender(connection, outbox, packer, ledger, observers)

    async def drain(to_bytes: float) -> bool:
        """Returns False if the broker has stopped taking messages."""
        sent, deadline = None, 0.0
        while outbox and outbox.bytes >= to_bytes:
            if sent != outbox.sent:
                sent, deadline = outbox.sent, trio.current_time() + LAST_CHANCE_SECONDS
            if trio.current_time() > deadline:
                return False
            await trio.sleep(POLL_SECONDS)
        return True

    observers.tell("destination", kind="nats", target=str(config.publish))
    seconds = SUMMARY_SECONDS if config.publish_summaries else GATHER_SECONDS
    waits = not live
    batches.passed_on = lambda: outbox.past_batches if outbox else math.inf
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run_asyncio, lambda: connection.keep(sender.run))
            most_rows = _GATHER_ROWS * (16 if config.publish_summaries else 1)
            while (gathered := await gather(batches, seconds, most_rows)) is not None:
                for message in await trio.to_thread.run_sync(list, packer.pack(gathered)):
                    waits = waits and await drain(outbox.limit_bytes / 2)
                    outbox.add(message._replace(after_batches=batches.finished_batches))
            await drain(0)
            nursery.cancel_scope.cancel()
    finally:
        while unsent := outbox.next():
            outbox.drop(unsent, "broker_gone")
            outbox.done()
