"""One collector's connection: frames in, shipments to the pipeline, and settings back."""

import contextlib
import os
import select
import socket
import struct
import time
from dataclasses import replace

import trio

from ...stream.model.batch import Shipment
from ...stream.model.ending import KILLED, STOPS, Ending
from ...stream.model.kinds import Kind
from ...stream.model.losses import CUT_OFF, UNCOUNTED, Loss
from ...stream.model.rows import Rows
from ...stream.runtime.control import Control
from ...stream.runtime.observers import Observers
from ...stream.runtime.pipeline import Sender
from ...stream.runtime.status import Status
from . import frames
from .crowding import Crowding
from .decoder import Decoder
from .devices import Devices
from .exits import ExitWatch, on_request, own_word
from .gathering import Gatherer, Pace
from .host.oom_kills import OomWatch
from .missing_marks import MissingMarks
from .peers import LOST_HOOK, Peer, Peers
from .stacks.sampler import StackSampler

GREETING_SECONDS = 10.0
_RECEIVE_BYTES = 1 << 20


class Connection:
    def __init__(
        self,
        stream: trio.SocketStream,
        control: Control,
        status: Status,
        observers: Observers,
        peers: Peers,
        devices: Devices,
        pace: Pace,
        missing_marks: MissingMarks,
    ) -> None:
        self._stream, self._control, self._status = stream, control, status
        self._observers, self._peers, self._devices = observers, peers, devices
        self._reader = frames.FrameReader()
        self._gatherer = Gatherer(pace)
        self._decoder: Decoder | None = None
        self._missing_marks = missing_marks
        self._stacks: StackSampler | None = None
        self._orders = b""  # the last that were sent
        self._said_goodbye = self._was_blind = self._we_ended = self._hands_over = False
        self._facts: dict[str, str] = {}
        self._exit: ExitWatch | None = None
        self.peer: Peer | None = None

    async def run(self, send: Sender) -> None:
        """Until the collector leaves, or after `end` until all that it has sent is read."""
        async with self._stream, trio.open_nursery() as nursery:
            self._nursery = nursery
            nursery.start_soon(self._keep_sending_settings)
            try:
                await self._read(send)
            except frames.ProtocolError as error:
                self._observers.warn_once(f"closed a connection to the collector socket: {error}")
                self._status.ledger.add("socket", "bad_frame", 1)
            except Exception as error:  # the collector connects again, and declares the gap
                self._observers.log_bug("a collector's connection", error)
            if self.peer and self._exit and self._stacks:
                with contextlib.closing(self._exit):
                    ending = await self._ending(self.peer, self._exit)
                await self._stacks.finish()
            nursery.cancel_scope.cancel()
        self._control.acknowledge(self, None)
        if self.peer and self._stacks:
            self._peers.remove(self.peer)
            self._control.gathering.discard(self.peer.process)
            await send.send(self._stacks.attend(self._last_shipment(self.peer, ending)))

    async def _ending(self, peer: Peer, watch: ExitWatch) -> Ending | None:
        """That of a worker or a launcher is not the job's. A rank that it harms fails in turn."""
        assert self._decoder is not None
        if not peer.may_be_rank or (peer.process.helper and (peer.is_child or peer.child_failed)):
            return None
        is_orderly, ending = self._said_goodbye, own_word(self._facts)
        printed = own_word(self._facts, even_printed=True)
        # It may go on after its goodbye, as after `profile()`, or be ended by its parent.
        is_excused = is_orderly and (peer.is_child or (peer.python and not peer.is_exiting))
        if not (ending or self._we_ended or (is_excused and not printed)):
            ending = await watch.ending(printed, self._decoder.heard_ns, is_orderly)
        if not ending or (peer.is_child and ending.cause in STOPS | {KILLED}):
            return None
        peer.note_failure()
        return on_request(ending, self._control.stop_request)

    def end(self, hands_over: bool) -> None:
        """Take no more. A collector that is still there keeps the rest for the next agent.

        `hands_over` says that one is expected, so that this is not the end of the run.
        """
        self._hands_over = hands_over
        with contextlib.suppress(OSError, ValueError):
            hung_up = select.poll()
            hung_up.register(self._stream.socket, select.POLLRDHUP)
            self._we_ended = not hung_up.poll(0)
            self._send_orders()
            self._stream.socket.shutdown(socket.SHUT_RD)

    def _send_orders(self) -> None:
        """Its plan, and how far the sinks have got, which it tells the next agent if we die."""
        if not (peer := self.peer):
            return
        delivered_s = max(self._status.delivered_ns.get(peer.process, 0), 0) // 10**9
        plan = self._control.plan_for(peer.process)
        if (orders := frames.orders_frame(delivered_s, self._we_ended, plan)) != self._orders:
            self._orders = orders if self._send_now(orders) else self._orders

    def _send_now(self, frame: bytes) -> bool:
        """A frame this small is written whole or not at all."""
        with contextlib.suppress(OSError):
            return bool(os.write(self._stream.socket.fileno(), frame))
        return False

    async def _keep_sending_settings(self) -> None:
        with contextlib.suppress(trio.BrokenResourceError):
            while True:
                serial = self._control.serial
                # A capture's plan goes first, to be in force when the collector confirms.
                self._send_orders()
                collection = self._control.collection_for(self.peer.process if self.peer else None)
                await self._stream.send_all(frames.settings_frame(collection, serial))
                await self._control.wait_for_change(serial)

    async def _read(self, send: Sender) -> None:
        greeting_deadline, gatherer = trio.current_time() + GREETING_SECONDS, self._gatherer
        try:
            while (
                data := await self._receive(gatherer.due_s if self.peer else greeting_deadline)
            ) != b"":
                if data is None and self.peer is None:
                    raise frames.ProtocolError(f"it sent no greeting in {GREETING_SECONDS:g} s")
                if data is None:
                    await self._pass_on(gatherer.take(), send)
                for frame in self._reader.feed(data or b""):
                    if isinstance(frame, dict):
                        self._learn(frame)
                    elif self.peer is None:
                        raise frames.ProtocolError("it sent a shipment before its greeting")
                    elif isinstance(frame, frames.RawStacks):
                        assert self._stacks is not None
                        self._stacks.take_dump(frame)
                    else:
                        await self._pass_on(gatherer.add(frame, trio.current_time()), send)
        except frames.ProtocolError:
            await self._pass_on(gatherer.take(), send)
            raise
        await self._pass_on(gatherer.take(), send)

    async def _receive(self, deadline: float) -> bytes | bytearray | None:
        """Empty at the end, and None at the deadline."""
        with trio.move_on_at(deadline):
            try:
                return await self._stream.receive_some(_RECEIVE_BYTES)
            except trio.BrokenResourceError:  # it left without reading its settings
                return b""
        return None

    async def _pass_on(self, shipments: list[frames.RawShipment], send: Sender) -> None:
        if not (peer := self.peer) or not self._stacks:
            return
        self._control.gathering.add(peer.process)
        for raw in shipments:
            await self._control.wait_for_room(peer.process)
            await send.send(self._stacks.attend(self._shipment(peer, raw)))
            self._send_orders()
            self._stacks.wake()
        if not self._gatherer:
            self._control.gathering.discard(peer.process)

    def _learn(self, facts: dict[str, str]) -> None:
        if self.peer is None:
            # From the kernel: the process may know itself by another pid, or claim someone else's.
            credentials = self._stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            peer = Peer(facts, self._peers, struct.unpack("3i", credentials)[0])
            self._decoder = Decoder(peer.process, self._observers.warn_once)
            self.peer, self._was_blind = peer, bool(facts.get("reconnected"))
            self._crowding = Crowding(peer.seen_pid)
            self._exit = ExitWatch(peer.seen_pid, self._control.reaped, OomWatch(peer.seen_pid))
            self._peers.append(peer)
            self._control.acknowledge(self, 0)
            peer.send, tids = self._send_now, self._decoder.tids
            self._stacks = StackSampler(peer, self._peers, tids, self._control, self._observers)
            self._nursery.start_soon(self._stacks.run)
        self._facts = facts
        self.peer.learn(facts, self._observers)
        self._missing_marks.learn(facts)

    def _shipment(self, peer: Peer, raw: frames.RawShipment) -> Shipment:
        assert self._decoder is not None
        self._control.acknowledge(self, raw.serial)
        self._said_goodbye = bool(raw.flags & frames.GOODBYE)
        try:
            shipment = self._observe(peer, self._decoder.decode(raw, time.monotonic_ns()))
        except frames.ProtocolError:
            raise
        except Exception as error:
            self._observers.log_bug(f"decoding for pid {peer.process.pid}", error)
            shipment = self._decoder.skip(raw, time.monotonic_ns())
        if self._exit and peer.may_be_rank:
            self._exit.oom.poll()
        lag_ns = max(time.time_ns() - shipment.clock_ns, 0)
        shipment = replace(
            shipment, lag_ns=lag_ns, ending=own_word(self._facts), may_be_rank=peer.may_be_rank
        )
        if self._was_blind:
            shipment = replace(shipment, after_blindness=True)
        control = self._control
        is_blind = Kind.USER_ANNOTATION not in control.current.kinds
        self._was_blind = is_blind or (self._was_blind and raw.serial != control.serial)
        return peer.with_declared_losses(shipment)

    def _observe(self, peer: Peer, shipment: Shipment) -> Shipment:
        had_gpu_work = bool(peer.used_devices)
        peer.see(shipment)
        peer.check_rank(self._peers, self._observers)
        if peer.used_devices and not had_gpu_work and peer.runs_torch_unobserved():
            peer.log(self._observers, f"no PyTorch ops: {LOST_HOOK}", "warning")
        stretch, (count, timed_ns) = self._crowding.stretch(), shipment.timed_ops
        timed_ops, spans_ns = (count, int(timed_ns * stretch)), int(shipment.spans_ns * stretch)
        shipment = replace(shipment, timed_ops=timed_ops, spans_ns=spans_ns)
        shipment = peer.host.attend(shipment)
        if readings := self._devices.attend(peer):
            return replace(shipment, rows=Rows.concat([shipment.rows, readings]))
        return shipment

    def _last_shipment(self, peer: Peer, ending: Ending | None) -> Shipment:
        assert self._decoder is not None
        process, now_ns = peer.process, time.time_ns()
        try:
            # If we have cut a frame short, the collector counts it.
            cut_short = 0 if self._we_ended else self._reader.unfinished_records()
            shipment = self._decoder.finish(cut_short, time.monotonic_ns())
            peer.see(shipment)
        except Exception as error:
            self._observers.log_bug(f"decoding for pid {process.pid}", error)
            loss = Loss("agent", "decode_failed", UNCOUNTED, now_ns, now_ns)
            shipment = Shipment(process, clock_ns=now_ns, losses=(loss,), final=True)
        process.outlives_agent = self._hands_over and self._we_ended and not self._said_goodbye
        if not (self._said_goodbye or self._we_ended):
            since_ns = min(shipment.clock_ns - process.gpu_lag_ns, now_ns)
            peer.losses.append(Loss("job", CUT_OFF, UNCOUNTED, since_ns, now_ns))
            # A pool of workers is killed all at once, and gets one line.
            who = "a helper" if process.helper else f"rank {process.rank}, pid {process.pid}"
            text = (
                f"a process was killed or could not finish sending; what it still held is missing "
                f"and uncounted ({who}{f' of job {process.job}' * bool(process.job)})"
            )
            if not (ending and (process.world_size or 0) > 1):  # most such ranks are victims
                peer.log(self._observers, text, "warning")
        return peer.with_declared_losses(
            replace(shipment, ending=ending, may_be_rank=peer.may_be_rank)
        )
