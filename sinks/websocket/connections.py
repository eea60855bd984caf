"""Bounds the connections to a port, and the responses that wait for their clients to read them.

Past a bound the oldest connection is closed, so clients that sit idle lock nobody out.
"""

import contextlib
import socket
import struct
from dataclasses import dataclass

import trio

from .limits import MAX_CONNECTIONS, MAX_UNREAD_BYTES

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
