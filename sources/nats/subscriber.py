"""Reads the stream in order, no faster than the sinks take it."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import replace

import msgspec
import trio
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy

from ...stream.config.broker import DROPPED_HEADER, EVERY_SUBJECT, STREAM
from ...stream.config.ranks import number_in
from ...stream.config.settings import Config
from ...stream.model.batch import Batch, Relayed
from ...stream.model.errors import KinestreamError, Log, describe
from ...stream.model.losses import UNCOUNTED, Ledger, Loss
from ...stream.runtime.fanout import Outlet
from ...stream.runtime.observers import Observers
from ...stream.runtime.pipeline import Sender
from ...stream.wire.nats.connection import TIMEOUT_SECONDS, Connection, ensure_stream, run_asyncio
from .positions import Position, PositionFile
from .remote_processes import RemoteProcesses

_FETCHED = 32
_FETCH_SECONDS = 0.3
_CHECK_SECONDS = 3.0
_SAVE_SECONDS, _TICK_SECONDS = 1.0, 0.25
_LAST_WORD_SECONDS = 20.0
_PUBLISHERS_SAVED = 4096


async def _stream_state(client: Client) -> tuple[str, int, int]:
    """When the stream was created, and the numbers of its oldest and newest messages."""
    reply = await client.request(f"$JS.API.STREAM.INFO.{STREAM}", timeout=TIMEOUT_SECONDS)
    info = msgspec.json.decode(reply.data)
    return info["created"], info["state"]["first_seq"], info["state"]["last_seq"]


class _Reader:
    """Reads one subject filter. It fetches under asyncio, and decodes under trio."""

    def __init__(
        self, subject: str, config: Config, log: Log, on_loss: Callable[[Loss], None]
    ) -> None:
        self._on_loss = on_loss
        self.position: Position | None = None
        self.position_file = PositionFile(config.trace_dir, subject)
        self.next = self._read_ns = 0  # the number to read next, and the time of the one before
        self.is_repeating = self.position_file.exists  # until it is known not to be
        self.current_at = 0.0  # when it last had all that there was
        self.send, self.receive = trio.open_memory_channel[tuple[Position, list[Msg], int]](0)
        self._fetching: Position | None = None
        self.subject = subject
        assert config.subscribe
        self._connection = Connection(config.subscribe, config, log)

    async def fetch(self) -> None:
        read = functools.partial(self._read, trio.lowlevel.current_trio_token())
        await run_asyncio(lambda: self._connection.keep(read))

    async def _locate(self, client: Client) -> Position:
        created, oldest, newest = await _stream_state(client)
        if not self._fetching or self._fetching.created != created or newest + 1 < self.next:
            self._fetching, loss = self.position_file.resume(created, oldest, newest)
            if loss:
                self._on_loss(loss)
            self.next = self._fetching.first
        return self._fetching

    async def _declare_expired(self, client: Client, position: Position) -> None:
        if (await _stream_state(client))[1] > self.next:
            now_ns = time.time_ns()
            since_ns = min(self._read_ns or position.last_ns or now_ns, now_ns)
            self._on_loss(Loss("subscribe", "expired", UNCOUNTED, since_ns, now_ns))

    async def _read(self, token: trio.lowlevel.TrioToken, client: Client) -> None:
        await ensure_stream(client)
        position = await self._locate(client)
        # The broker keeps nothing for us. A lost message shows in the numbers, and we start over.
        settings = ConsumerConfig(
            ack_policy=AckPolicy.NONE,
            deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=self.next,
            inactive_threshold=300,
        )
        streams = client.jetstream(timeout=TIMEOUT_SECONDS)
        consumer = await streams.pull_subscribe(self.subject, stream=STREAM, config=settings)
        self._connection.is_working()
        delivered, checked_at = 0, time.monotonic()
        while True:
            messages, has_looked = list[Msg](), False
            with contextlib.suppress(TimeoutError):
                messages = await consumer.fetch(_FETCHED, _FETCH_SECONDS)
            for message in messages:
                if message.metadata.sequence.consumer != (delivered := delivered + 1):
                    raise KinestreamError("a message was lost on the way")
            for number in (message.metadata.sequence.stream for message in messages):
                if number != self.next and not has_looked:  # those between may be of other subjects
                    await self._declare_expired(client, position)
                    has_looked = True
                self.next = number + 1
            if messages:
                self._read_ns = round(messages[-1].metadata.timestamp.timestamp() * 1e9)
            if not messages and time.monotonic() > checked_at + _CHECK_SECONDS:
                newest = (await _stream_state(client))[2]
                info, checked_at = await consumer.consumer_info(), time.monotonic()
                told = info.delivered.consumer_seq if info.delivered else 0
                if told > delivered + consumer.pending_msgs:
                    raise KinestreamError("a message was lost on the way")
                if told == delivered and not info.num_pending:
                    await self._declare_expired(client, position)
                    self.next, self._read_ns = max(self.next, newest + 1), time.time_ns()
            handing = functools.partial(self.send.send, (position, messages, self.next - 1))
            await asyncio.to_thread(trio.from_thread.run, handing, trio_token=token)


class Subscriber:
    def __init__(
        self, config: Config, ledger: Ledger, outlets: list[Outlet], observers: Observers
    ) -> None:
        self._folder, self._outlets, self._observers = config.trace_dir, outlets, observers
        self._ledger, self._processes = ledger, RemoteProcesses(ledger, observers.warn_once)
        self._readers = [
            _Reader(subject, config, observers.log, self._processes.declare)
            for subject in config.subject or (EVERY_SUBJECT,)
        ]
        self._ending = trio.Event()
        if any(reader.position_file.is_among_others for reader in self._readers):
            observers.warn_once(
                f"a hub with another --subject has written in {config.trace_dir}; "
                "what both filters match is written there again"
            )
        self._heard_s = 0.0  # counts only the time in which a host could have been heard

    @property
    def is_catching_up(self) -> bool:
        """While it reads again what the last hub has counted."""
        return any(reader.is_repeating for reader in self._readers)

    def finish(self) -> None:
        self._ending.set()

    async def run(self, send: Sender) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_saving)
            nursery.start_soon(self._keep_time, send)
            for reader in self._readers:
                nursery.start_soon(reader.fetch)
                nursery.start_soon(self._relay, reader, send)
            await self._ending.wait()
            await self._listen_once_more()
            nursery.cancel_scope.cancel()
        for batch in self._processes.finish(self._heard_s, time.time_ns()):
            await send.send(Relayed(batch))

    async def _listen_once_more(self) -> None:
        """Only a word from it tells a host that lives from one that has just died."""
        since_s = self._heard_s + _TICK_SECONDS
        with trio.move_on_after(_LAST_WORD_SECONDS):
            while self._can_hear and self._processes.in_doubt(since_s, self._heard_s):
                await trio.sleep(_TICK_SECONDS / 2)

    @property
    def _can_hear(self) -> bool:
        return all(reader.current_at > trio.current_time() - 2 for reader in self._readers)

    async def _relay(self, reader: _Reader, send: Sender) -> None:
        with reader.receive:
            async for position, messages, last in reader.receive:
                for publisher, expected in position.expected.items():
                    self._processes.expected.setdefault(publisher, expected)
                self._processes.restore(position.living, reader.subject, self._heard_s)
                position.expected, position.living = {}, []
                reader.position, is_current = position, not messages
                for message in messages:
                    await trio.lowlevel.checkpoint()
                    about = message.metadata
                    reader.is_repeating = about.sequence.stream <= position.last
                    sent_ns = round(about.timestamp.timestamp() * 1e9)
                    lag_ns = max(time.time_ns() - sent_ns, 0)
                    dropped = number_in(message.headers or {}, DROPPED_HEADER) or 0
                    with trio.CancelScope(shield=True):  # all of a message counts, or none
                        for batch in self._take(message.data, dropped, sent_ns, reader.subject):
                            batch = replace(batch, is_repeat=reader.is_repeating)
                            await send.send(Relayed(batch, lag_ns))
                    position.last = max(position.last, about.sequence.stream)
                    position.last_ns = max(position.last_ns, time.time_ns() - lag_ns)
                    is_current = not about.num_pending
                if is_current:
                    position.last, position.last_ns = max(position.last, last), time.time_ns()
                    reader.current_at = trio.current_time()
                    reader.is_repeating = False

    def _take(self, message: bytes, dropped: int, sent_ns: int, subject: str) -> list[Batch]:
        try:
            return self._processes.take(message, self._heard_s, dropped, sent_ns, subject)
        except Exception as error:
            self._observers.log_bug("reading a message from NATS", error)
            self._ledger.add("subscribe", "bad_message", 1)
            return []

    async def _keep_time(self, send: Sender) -> None:
        for tick in itertools.count():
            await trio.sleep(_TICK_SECONDS)
            self._heard_s += _TICK_SECONDS * self._can_hear
            if not tick % 4:
                with trio.CancelScope(shield=True):
                    for batch in self._processes.expire(self._heard_s, time.time_ns()):
                        await send.send(Relayed(batch))

    async def _keep_saving(self) -> None:
        while True:
            # A position is saved a moment late, when the trace files have all that came before.
            noted, outlets = self._positions(), self._outlets
            produced = [outlet.produced for outlet in outlets]
            is_repeating = self.is_catching_up  # then the last hub's note is the better
            await trio.sleep(_SAVE_SECONDS)
            taken = (outlet.delivered + outlet.dropped for outlet in outlets)
            if not is_repeating and all(map(int.__ge__, taken, produced)):
                await trio.to_thread.run_sync(self._save, noted)

    def _positions(self) -> list[tuple[PositionFile, Position]]:
        latest = dict(
            itertools.islice(reversed(self._processes.expected.items()), _PUBLISHERS_SAVED)
        )
        positions = []
        for reader in self._readers:
            if reader.position:
                living = self._processes.saved(reader.subject)
                position = msgspec.structs.replace(reader.position, expected=latest, living=living)
                positions.append((reader.position_file, position))
        return positions

    def _save(self, positions: list[tuple[PositionFile, Position]]) -> None:
        try:
            for position_file, position in positions:
                position_file.save(position)
        except OSError as error:
            self._observers.warn_once(
                f"cannot note the hub's position in {self._folder}: "
                f"{describe(error)}; after a restart it will read the whole stream as new"
            )

    def save(self) -> None:
        """Call once the sinks have finished."""
        if not self.is_catching_up:
            self._save(self._positions())
