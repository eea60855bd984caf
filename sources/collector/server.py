"""The source that collectors connect to, over a Unix socket."""

import math
import socket
from functools import partial

import trio

from ...stream.model.batch import Shipment
from ...stream.model.kinds import Kind
from ...stream.runtime.control import Control
from ...stream.runtime.observers import Observers
from ...stream.runtime.pipeline import Sender
from ...stream.runtime.status import Status
from ...stream.runtime.supervisor import keep_running
from .backlog import MOST_SERVED, Backlog
from .connection import Connection
from .devices import Devices
from .gathering import Pace
from .host.reader import HostReader
from .missing_marks import MissingMarks
from .peers import Peers

_CROWDED_SECONDS, _STUCK_SECONDS = 0.05, 10.0
# A process that has left is read to its end quickly. With hundreds at once, each would stay for
# seconds, and be analysed again in each of them.
_MOST_LEFT = 8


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
        self._missing_marks = MissingMarks(marked, observers)
        self._listener, self._control = listener, control
        self._status, self._observers = status, observers
        self._peers = Peers()
        self.devices = Devices(self._peers)
        self._host = HostReader(
            lambda: (*self._peers, *self.devices.outside),
            lambda: Kind.COUNTER in control.current.kinds,
        )
        self._pace = Pace(lambda: control.is_capturing or control.is_watched())
        self._connections: set[Connection] = set()
        self._left: set[Connection] = set()  # those whose process had gone before its turn
        self._accepting, self._is_closed = trio.CancelScope(), False
        self._backlog = Backlog(listener)
        self._grace_s = self._had_room_at = math.inf
        self._told_at = -math.inf
        self.has_had_peers = False
        self.hands_over = False  # its jobs go on without it, and wait for the next agent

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
            read_host = partial(self._host.run, self._observers.warn_once)
            nursery.start_soon(keep_running, "the host's readings", read_host, self._observers)
            nursery.start_soon(self._missing_marks.run)
            await self._serve_all(send)
            self._missing_marks.finish()
            nursery.cancel_scope.cancel()

    async def _serve_all(self, send: Sender) -> None:
        backlog = self._backlog
        async with trio.open_nursery() as nursery:
            with self._accepting:
                while True:
                    self._admit(nursery, send)
                    if backlog:
                        await trio.sleep(_CROWDED_SECONDS)
                    else:
                        await trio.lowlevel.wait_readable(self._listener)
            # A job can end before the agent has started; its connection is still in the backlog.
            finishing_at = trio.current_time()
            self._admit(nursery, send)
            while self._connections and trio.current_time() < finishing_at + self._grace_s:
                await trio.sleep(0.01)
                self._admit(nursery, send)
            backlog.close_to_newcomers()
            self._is_closed = True
            for connection in self._connections:
                connection.end(self.hands_over)
            self._admit(nursery, send)
            while backlog and self._connections:
                await trio.sleep(_CROWDED_SECONDS)
                self._admit(nursery, send)
            if backlog:  # no descriptor is to be had
                backlog.declare("unread")
            self._pass_losses_on(nursery, send)

    def _admit(self, nursery: trio.Nursery, send: Sender) -> None:
        self._backlog.fill()
        self._start_serving(nursery, send)
        now = trio.current_time()
        if not self._backlog or len(self._connections) < self._backlog.most_served:
            self._had_room_at = now
        elif now > self._had_room_at + _STUCK_SECONDS:
            self._observers.warn_once(
                f"{len(self._connections):,} processes are connected, and further ones wait until "
                "one of them ends"
                + "; raise `ulimit -n` for more"
                * (self._backlog.most_served < MOST_SERVED)
            )
        if not self._backlog or now > self._told_at + _STUCK_SECONDS:
            self._pass_losses_on(nursery, send)

    def _start_serving(self, nursery: trio.Nursery, send: Sender) -> None:
        backlog = self._backlog
        while len(self._connections) < backlog.most_served:
            has_left = backlog.next_has_left
            if (has_left and len(self._left) >= _MOST_LEFT) or not (waiting := backlog.next()):
                return
            stream = trio.SocketStream(trio.socket.from_stdlib_socket(waiting))
            shared = self._control, self._status, self._observers, self._peers, self.devices
            connection = Connection(stream, *shared, self._pace, self._missing_marks)
            self._connections.add(connection)
            if has_left:
                self._left.add(connection)
            if self._is_closed:
                connection.end(self.hands_over)
            nursery.start_soon(self._serve, connection, nursery, send)

    def _pass_losses_on(self, nursery: trio.Nursery, send: Sender) -> None:
        if losses := self._backlog.take_losses():
            self._told_at = trio.current_time()
            self._observers.warn_once(
                "processes came faster than the agent could take them; "
                "what some of them recorded may be missing, and is uncounted"
            )
            nursery.start_soon(send.send, Shipment.declaring(*losses))

    async def _serve(self, connection: Connection, nursery: trio.Nursery, send: Sender) -> None:
        await connection.run(send)
        self.has_had_peers |= connection.peer is not None
        self._connections.remove(connection)
        self._left.discard(connection)
        self._start_serving(nursery, send)
