"""The source that collectors connect to, over a Unix socket."""

import contextlib
import errno
import math
import socket
from collections.abc import Callable
from functools import partial

import trio

from ...stream.runtime.control import Control
from ...stream.runtime.observers import Observers
from ...stream.runtime.pipeline import Sender
from ...stream.runtime.status import Status
from ...stream.runtime.supervisor import keep_running
from .connection import Connection
from .devices import Devices
from .gathering import Pace
from .peers import Peer
from .stacks.target import Target
from .unmarked import Unmarked

MAX_CONNECTIONS = 1024


class Collectors:
    """Serves every collector that connects. A bad one costs only its own connection."""

    def __init__(
        self,
        listener: socket.socket,
        control: Control,
        status: Status,
        observers: Observers,
        marked: tuple[str, ...] = (),
    ) -> None:
        """`marked` are the functions that the agent's own job has been told to mark."""
        self._unmarked = Unmarked(marked, observers)
        self._listener, self._control = listener, control
        self._status, self._observers = status, observers
        self._peers: list[Peer] = []
        self.devices = Devices(self._peers)
        self._pace, self._targets = Pace(), set[Target]()
        self._connections: set[Connection] = set()
        self._accepting = trio.CancelScope()
        self._grace_s = math.inf
        self.has_had_peers = False

    def has_peer(self, pid: int) -> bool:
        return any(peer.seen_pid == pid for peer in self._peers)

    def finish(self, grace_s: float) -> None:
        """End once all have left, or after `grace_s` and what they have sent by then."""
        self._grace_s = min(self._grace_s, grace_s)
        self._accepting.cancel()

    async def run(self, send: Sender) -> None:
        self._control.has_collectors = True
        async with trio.open_nursery() as nursery:
            read_devices = partial(self.devices.run, self._observers.warn_once)
            nursery.start_soon(keep_running, "the GPUs' readings", read_devices, self._observers)
            nursery.start_soon(self._unmarked.run)
            await self._serve_all(send)
            self._unmarked.finish()
            nursery.cancel_scope.cancel()

    async def _serve_all(self, send: Sender) -> None:
        self._listener.setblocking(False)
        async with trio.open_nursery() as nursery:

            def serve(stream: trio.SocketStream) -> None:
                shared = self._control, self._status, self._observers, self._peers, self.devices
                connection = Connection(stream, *shared, self._pace, self._targets, self._unmarked)
                self._connections.add(connection)
                nursery.start_soon(self._serve, connection, send)

            with self._accepting:
                while True:
                    await trio.lowlevel.wait_readable(self._listener)
                    if not self._accept_waiting(serve):
                        await trio.sleep(0.1)
            # A job can end before the agent has started; its connection is still in the backlog.
            finishing_at = trio.current_time()
            self._accept_waiting(serve)
            while self._connections and trio.current_time() < finishing_at + self._grace_s:
                await trio.sleep(0.01)
                self._accept_waiting(serve)
            # Or a collector would connect again, and send to a backlog that nobody reads.
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RD)
            self._accept_waiting(serve)
            for connection in self._connections:
                connection.end()

    def _accept_waiting(self, serve: Callable[[trio.SocketStream], None]) -> bool:
        """Returns False if some have to stay in the backlog."""
        while len(self._connections) < MAX_CONNECTIONS:
            try:
                connection, _ = self._listener.accept()
            except OSError as error:
                return error.errno == errno.EAGAIN
            serve(trio.SocketStream(trio.socket.from_stdlib_socket(connection)))
        return False

    async def _serve(self, connection: Connection, send: Sender) -> None:
        await connection.run(send)
        self.has_had_peers |= connection.peer is not None
        self._connections.remove(connection)
