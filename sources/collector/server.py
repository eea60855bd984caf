"""The source that collectors connect to, over a Unix socket."""

import contextlib
import errno
import math
import socket
import time
from collections.abc import Callable
from dataclasses import replace

import trio

from ...stream.model.batch import Shipment
from ...stream.model.kinds import Kind
from ...stream.model.losses import Ledger
from ...stream.model.rows import Rows
from ...stream.runtime.control import Control
from ...stream.runtime.observers import Observers
from ...stream.runtime.pipeline import Sender
from . import frames
from .decoder import Decoder
from .devices import Devices
from .heartbeats import HeartbeatFilter
from .peers import LOST_HOOK, Peer

MAX_CONNECTIONS = 1024
GREETING_SECONDS = 10.0
_RECEIVE_BYTES = 1 << 20


class Collectors:
    """Serves every collector that connects. A bad one costs only its own connection."""

    def __init__(
        self, listener: socket.socket, control: Control, ledger: Ledger, observers: Observers
    ) -> None:
        self._listener, self._control = listener, control
        self._ledger, self._observers = ledger, observers
        self._peers: list[Peer] = []
        self._devices = Devices(self._peers)
        self._connections: set[trio.SocketStream] = set()
        self._accepting = trio.CancelScope()
        self._grace_s = math.inf
        self.has_had_peers = False

    def finish(self, grace_s: float) -> None:
        """End once all have left, or after `grace_s` and what they have sent by then."""
        self._grace_s = min(self._grace_s, grace_s)
        self._accepting.cancel()

    async def run(self, send: Sender) -> None:
        self._control.has_collectors = True
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._devices.run, self._observers.warn_once)
            await self._serve_all(send)
            nursery.cancel_scope.cancel()

    async def _serve_all(self, send: Sender) -> None:
        self._listener.setblocking(False)
        async with trio.open_nursery() as nursery:

            def serve(stream: trio.SocketStream) -> None:
                self._connections.add(stream)
                nursery.start_soon(self._serve, stream, send)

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
            for stream in self._connections:
                with contextlib.suppress(OSError):
                    stream.socket.shutdown(socket.SHUT_RD)  # what is buffered can still be read

    def _accept_waiting(self, serve: Callable[[trio.SocketStream], None]) -> bool:
        """Returns False if some have to stay in the backlog."""
        while len(self._connections) < MAX_CONNECTIONS:
            try:
                connection, _ = self._listener.accept()
            except OSError as error:
                return error.errno == errno.EAGAIN
            serve(trio.SocketStream(trio.socket.from_stdlib_socket(connection)))
        return False

    async def _serve(self, stream: trio.SocketStream, send: Sender) -> None:
        connection = _Connection(stream, self._control, self._observers, self._peers, self._devices)
        async with stream, trio.open_nursery() as nursery:
            nursery.start_soon(connection.send_settings)
            try:
                await connection.read(send)
            except frames.ProtocolError as error:
                self._observers.warn_once(f"closed a connection to the collector socket: {error}")
                self._ledger.add("socket", "bad_frame", 1)
            nursery.cancel_scope.cancel()
        self._control.acknowledge(connection, None)
        if connection.peer:
            self.has_had_peers = True
            self._peers.remove(connection.peer)
            await send.send(connection.last_shipment())
        self._connections.remove(stream)


class _Connection:
    def __init__(
        self,
        stream: trio.SocketStream,
        control: Control,
        observers: Observers,
        peers: list[Peer],
        devices: Devices,
    ) -> None:
        self._stream, self._control, self._observers = stream, control, observers
        self._peers, self._devices = peers, devices
        self._reader = frames.FrameReader()
        self._heartbeats = HeartbeatFilter()
        self._decoder: Decoder | None = None
        self._cut_short = 0
        self._said_goodbye = self._was_blind = False
        self.peer: Peer | None = None

    async def send_settings(self) -> None:
        control = self._control
        with contextlib.suppress(trio.BrokenResourceError):
            while True:
                serial = control.serial
                await self._stream.send_all(frames.settings_frame(control.current, serial))
                await control.wait_for_change(serial)

    async def read(self, send: Sender) -> None:
        greeting_deadline = trio.current_time() + GREETING_SECONDS
        while data := await self._receive(math.inf if self.peer else greeting_deadline):
            for frame in self._reader.feed(data):
                if isinstance(frame, dict):
                    self._learn(frame)
                    self._heartbeats = HeartbeatFilter()
                elif self._heartbeats.passes(frame, trio.current_time()):
                    await send.send(self._decode(frame))
        self._cut_short = self._reader.unfinished_records()

    async def _receive(self, deadline: float) -> bytes | bytearray:
        with trio.move_on_at(deadline):
            try:
                return await self._stream.receive_some(_RECEIVE_BYTES)
            except trio.BrokenResourceError:  # it left without reading its settings
                return b""
        raise frames.ProtocolError(f"it sent no greeting in {GREETING_SECONDS:g} s")

    def _learn(self, facts: dict[str, str]) -> None:
        if self.peer is None:
            self.peer = Peer(facts, self._peers)
            self._peers.append(self.peer)
            self._was_blind = bool(facts.get("reconnected"))
            self._control.acknowledge(self, 0)
            self._decoder = Decoder(self.peer.process, self._observers.warn_once)
        self.peer.learn(facts, self._observers)

    def _decode(self, raw: frames.RawShipment) -> Shipment:
        if self.peer is None or self._decoder is None:
            raise frames.ProtocolError("it sent a shipment before its greeting")
        self._control.acknowledge(self, raw.serial)
        shipment = self._decoder.decode(raw, time.monotonic_ns())
        control = self._control
        is_blind = Kind.USER_ANNOTATION not in control.current.kinds
        if self._was_blind:
            shipment = replace(shipment, after_blindness=True)
        self._was_blind = is_blind or (self._was_blind and raw.serial != control.serial)
        had_gpu_work = bool(self.peer.used_devices)
        self.peer.see(shipment)
        if self.peer.used_devices and not had_gpu_work and self.peer.runs_torch_unobserved():
            self._observers.warn_once(f"no PyTorch ops: {LOST_HOOK}")
        self._said_goodbye = bool(raw.flags & frames.GOODBYE)
        if readings := self._devices.attend(self.peer):
            shipment = replace(shipment, rows=Rows.concat([shipment.rows, readings]))
        return shipment

    def last_shipment(self) -> Shipment:
        assert self.peer is not None and self._decoder is not None
        if not self._said_goodbye:
            self._observers.warn_once(
                "a process was killed or could not finish sending; what it still held is missing "
                "and uncounted (its last 100 ms, if the agent was keeping up)"
            )
        shipment = self._decoder.finish(self._cut_short, time.monotonic_ns())
        self.peer.see(shipment)
        return shipment
