"""The connections to a port, and the responses that wait for their clients to read them.

Both are bounded. Past a bound the oldest connection is closed, so idle clients lock nobody out.
"""

import contextlib
import socket
import struct
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import trio
from websockets import ConnectionClosed
from websockets.trio.server import ServerConnection

from . import limits
from .limits import MAX_CONNECTIONS, MAX_UNREAD_BYTES

T = TypeVar("T")
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # so that the kernel frees what it has not sent


@dataclass
class _Use:
    is_admitted: bool = False  # its request is being answered, or it has become a WebSocket
    is_download: bool = False
    response_bytes: int = 0


class Connections:
    def __init__(self) -> None:
        self._uses: dict[trio.SocketStream, _Use] = {}  # the oldest first

    def _open(self) -> dict[trio.SocketStream, _Use]:
        uses = self._uses.items()
        self._uses = {stream: use for stream, use in uses if stream.socket.fileno() >= 0}
        return self._uses

    def _unread_bytes(self, of_downloads: bool) -> int:
        uses = self._open().values()
        return sum(use.response_bytes for use in uses if use.is_download == of_downloads)

    def _close(self, stream: trio.SocketStream) -> None:
        del self._uses[stream]
        with contextlib.suppress(OSError):
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        stream.socket.close()

    def add(self, stream: trio.SocketStream) -> None:
        uses = self._open()
        uses[stream] = _Use()
        if len(uses) > MAX_CONNECTIONS:  # trace files need descriptors too
            waiting = [other for other, use in uses.items() if not use.is_admitted]
            # Those that have asked for nothing go before those that are reading a response.
            others = waiting[:-1] or waiting
            self._close(min(others, key=lambda other: uses[other].response_bytes > 0))

    def admit(self, stream: trio.SocketStream) -> None:
        if stream in self._uses:
            self._uses[stream].is_admitted = True

    @property
    def has_room_for_a_download(self) -> bool:
        """A download is costly to make, so a new one is refused and an old one is not closed."""
        return self._unread_bytes(of_downloads=True) < MAX_UNREAD_BYTES

    def respond(self, stream: trio.SocketStream, size: int, is_download: bool) -> None:
        """Note a response, which is held in memory until its connection closes."""
        if stream not in self._open():
            return
        excess = 0 if is_download else self._unread_bytes(False) + size - MAX_UNREAD_BYTES
        for other, use in list(self._uses.items()):
            if excess > 0 and use.response_bytes and not use.is_download:
                excess -= use.response_bytes
                self._close(other)
        self._uses[stream] = _Use(False, is_download, size)


class CountingListener(trio.abc.Listener[trio.SocketStream]):
    def __init__(self, listener: trio.SocketListener, connections: Connections) -> None:
        self._listener, self._connections = listener, connections
        self.socket = listener.socket

    async def accept(self) -> trio.SocketStream:
        while True:
            self._connections.add(stream := await self._listener.accept())
            if stream.socket.fileno() >= 0:
                return stream

    async def aclose(self) -> None:
        await self._listener.aclose()


class Clients(dict[T, trio.CancelScope]):
    """Those that are on one WebSocket route, each with the scope that it is served in."""

    def __init__(self) -> None:
        self._all_left = trio.Event()

    async def serve(
        self,
        client: T,
        connection: ServerConnection,
        talk: Callable[[], Awaitable[None]],
        hear: Callable[[str | bytes, trio.Nursery], None] = lambda _data, _nursery: None,
    ) -> None:
        async def listen() -> None:
            """Unread messages would hold up pongs, and a healthy client would be dropped."""
            allowance = limits.Allowance(limits.MESSAGES_PER_SECOND, limits.MESSAGE_BURST)
            with contextlib.suppress(ConnectionClosed):
                async for data in connection:
                    hear(data, nursery)
                    await trio.sleep(allowance.spend(1))
            nursery.cancel_scope.cancel()

        try:
            async with trio.open_nursery() as nursery:
                self[client] = nursery.cancel_scope
                nursery.start_soon(listen)
                with contextlib.suppress(ConnectionClosed, trio.TooSlowError):
                    await talk()
                    with trio.fail_after(limits.SEND_SECONDS):
                        await connection.aclose()
                nursery.cancel_scope.cancel()
        finally:
            del self[client]
            if not self:
                self._all_left.set()
            # A cancelled send has corrupted the stream, and a polite close would hang on it.
            await trio.aclose_forcefully(connection.stream)

    async def wait_until_gone(self) -> None:
        """For a moment at most."""
        self._all_left = trio.Event()
        with trio.move_on_after(limits.GOODBYE_SECONDS if self else 0):
            await self._all_left.wait()

    def cut_off(self) -> None:
        for scope in self.values():
            scope.cancel()
