"""Runs a plug-in on a thread and a trio loop of its own, where even blocking harms only itself."""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, TypeVar

import trio

from ..model.batch import Batch, Shipment
from ..model.errors import describe, innermost_error
from .fanout import Outlet
from .pipeline import Sender, Source
from .session import Session
from .supervisor import Sink

T = TypeVar("T")
Plugin = Callable[[Any, Session], Awaitable[None]]
# How long a plug-in's own cancellation can be kept waiting.
_POLL_SECONDS = 0.1


async def _on_loop(token: trio.lowlevel.TrioToken, call: Callable[[], Awaitable[T]]) -> T:
    return await trio.to_thread.run_sync(lambda: trio.from_thread.run(call, trio_token=token))


class _Batches(trio.abc.ReceiveChannel[Batch]):
    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._token = trio.lowlevel.current_trio_token()

    async def _poll(self) -> Batch | None:
        with trio.move_on_after(_POLL_SECONDS):
            return await self._outlet.receive()
        return None

    async def receive(self) -> Batch:
        while (batch := await _on_loop(self._token, self._poll)) is None:
            pass
        # A plug-in may index a column once for each row.
        return replace(batch, rows=batch.rows.expanded(), open_spans=batch.open_spans.expanded())

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


class _Sender(trio.abc.SendChannel[Shipment]):
    def __init__(self, channel: Sender) -> None:
        self._channel = channel
        self._token = trio.lowlevel.current_trio_token()

    async def send(self, value: Shipment) -> None:
        if not isinstance(value, Shipment):
            raise TypeError(f"a source sends Shipment objects, not {type(value).__name__}")
        await _on_loop(self._token, functools.partial(self._channel.send, value))

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


async def _run_apart(plugin: Plugin, channel: object, session: Session) -> None:
    def run() -> None:
        try:
            trio.run(plugin, channel, session)
        except Exception:
            raise
        except BaseException as error:  # sys.exit() in a plug-in must not end the agent
            raise RuntimeError(describe(error)).with_traceback(
                innermost_error(error).__traceback__
            ) from None

    await trio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1))


def isolated_sink(plugin: Plugin, session: Session) -> Sink:
    return lambda outlet: _run_apart(plugin, _Batches(outlet), session)


def isolated_source(name: str, plugin: Plugin, session: Session) -> Source:
    async def source(send: Sender) -> None:
        try:
            await _run_apart(plugin, _Sender(send), session)
        except Exception as error:
            session.observers.log(f"source {name} failed: {describe(error)}", "error")

    return source
