"""The connection to NATS. Its library needs asyncio, so it runs on a thread of its own."""

import asyncio
import contextlib
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import trio
from nats.aio.client import Client
from nats.errors import SecureConnWantedError
from nats.js.api import StreamConfig
from nats.js.errors import NotFoundError

from ...config.broker import EVERY_SUBJECT, STREAM, Broker
from ...config.settings import Config
from ...model.errors import KinestreamError, Log, describe

TIMEOUT_SECONDS = 5
# For a stream that we create. One that exists is left as its operator has set it.
KEPT_SECONDS, KEPT_BYTES = 3600, 1 << 30
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.1, 2.0


def connection_options(broker: Broker, config: Config) -> dict[str, Any]:
    options: dict[str, Any] = {"servers": list(broker.servers), "name": "kinestream"}
    if broker.password is None:
        options["token"] = broker.user
    else:
        options |= {"user": broker.user, "password": broker.password}
    if config.nats_creds:
        options["user_credentials"] = str(config.nats_creds)
    names_tls = any(server.startswith("tls:") for server in broker.servers)
    if names_tls or config.nats_ca or config.nats_cert:
        try:
            options["tls"] = context = ssl.create_default_context(cafile=config.nats_ca)
            if config.nats_cert:
                context.load_cert_chain(config.nats_cert, config.nats_key, password=lambda: "")
        except OSError as error:
            raise KinestreamError(f"cannot use the TLS files for NATS: {describe(error)}") from None
    return options


async def ensure_stream(client: Client) -> None:
    streams = client.jetstream(timeout=TIMEOUT_SECONDS)
    try:
        await streams.stream_info(STREAM)
    except NotFoundError:
        await streams.add_stream(
            StreamConfig(
                STREAM, subjects=[EVERY_SUBJECT], max_age=KEPT_SECONDS, max_bytes=KEPT_BYTES
            )
        )


class Connection:
    def __init__(self, broker: Broker, config: Config, log: Log) -> None:
        self._broker = broker
        self._options = connection_options(broker, config)
        self._log = log
        self._is_in_trouble = False
        self._cause: Exception | None = None

    async def keep(self, work: Callable[[Client], Awaitable[None]]) -> None:
        """Calls `work` on each new connection, until it returns. Any failure starts it over."""
        retry_s = _FIRST_RETRY_SECONDS
        while True:
            client, self._cause = Client(), None
            try:
                await self._connect(client)
                return await work(client)
            except Exception as error:
                retry_s = min(2 * retry_s, _LAST_RETRY_SECONDS)
                if not self._is_in_trouble:
                    self._is_in_trouble, retry_s = True, _FIRST_RETRY_SECONDS
                    self._complain(self._cause or error)
            finally:
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(client.close(), 1)
            await asyncio.sleep(retry_s)

    async def _connect(self, client: Client) -> None:
        async def note(error: Exception) -> None:
            self._cause = error  # the library raises only that no server is left

        async with asyncio.timeout(TIMEOUT_SECONDS * (1 + len(self._broker.servers))):
            await client.connect(
                **self._options,
                error_cb=note,
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                connect_timeout=TIMEOUT_SECONDS,
            )
        self._cause = None

    @property
    def may_not_subscribe(self) -> bool:
        """Whether the broker has refused this user the subscription on which it would reply."""
        return "permissions violation for subscription" in str(self._cause).lower()

    def is_working(self) -> None:
        if self._is_in_trouble:
            self._is_in_trouble = False
            self._log(f"NATS at {self._broker} works again", "info")

    def _complain(self, error: Exception) -> None:
        reason = self._broker.scrub(describe(error))
        if "ServiceUnavailable" in reason:
            reason += " (is JetStream on? nats-server needs -js)"
        if isinstance(error, SecureConnWantedError):
            reason = "TLS was asked for, and the server does not offer it"
        self._log(f"NATS at {self._broker}: {reason}; trying again", "warning")


async def run_asyncio(main: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """From trio. Cancelling this cancels `main`, and waits for it."""
    loop = asyncio.new_event_loop()
    # The library's own tasks can fail too, and `keep` sees the effect.
    loop.set_exception_handler(lambda *_: None)
    task = loop.create_task(main())

    def run() -> None:
        with contextlib.suppress(asyncio.CancelledError):
            loop.run_until_complete(task)

    async def cancel_with_us() -> None:
        try:
            await trio.sleep_forever()
        finally:
            # The library swallows a cancellation in places, so it is repeated.
            with trio.CancelScope(shield=True):
                while not task.done():
                    loop.call_soon_threadsafe(task.cancel)
                    await trio.sleep(0.05)

    with contextlib.closing(loop):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cancel_with_us)
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(run, limiter=trio.CapacityLimiter(1))
            nursery.cancel_scope.cancel()
