"""Wires a source to the sinks and runs them."""

import contextlib
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

import trio

from ..sinks.chrome.capture import scheduled_capture
from ..sinks.chrome.sink import write_traces
from ..sinks.prometheus.sink import Metrics
from ..sinks.websocket.server import Server
from ..sinks.websocket.timeline.timeline import Timeline
from ..stream.config.settings import Config
from ..stream.model.batch import Relayed, Shipment
from ..stream.model.errors import KinestreamError, describe, innermost_error
from ..stream.runtime.isolation import isolated_sink, isolated_source
from ..stream.runtime.observers import Event, Observer, Observers
from ..stream.runtime.pipeline import NamedSink, Pipeline, Sender, Source
from ..stream.runtime.session import Session
from . import plugins
from .alarms import Alarms
from .endpoints import url_of
from .memory import keep_freed_memory, return_freed_memory
from .routes import plain_routes
from .summary import summary_lines

# How long a plug-in sink may take no batch before it is left behind.
PLUGIN_SECONDS = 3.0
COUNTS_SECONDS = 10.0


@contextlib.contextmanager
def open_session(
    config: Config, *, live: bool, ids: dict[str, str] | None = None
) -> Iterator[Session]:
    """Observers are registered for as long as this lasts, however it ends."""
    loaded = {(sort, name): plugins.load(sort, name) for sort, name in plugins.named_in(config)}
    with contextlib.closing(Observers()) as observers:
        session = Session(config, observers, live=live, ids=ids)
        for name in config.observer:
            observers.add(name, _with_session(loaded["observer", name], session))
        observers.tell("trace_ids", **session.ids())
        observers.tell("stage", name="starting")
        for warning in config.warnings:
            observers.log(warning, "warning")
        try:
            yield session
        except BaseException as error:
            observers.tell("stage", name="failed", reason=describe(error))
            raise
        observers.tell("stage", name="finished")


def _with_session(plugin: Callable[[Event, Session], object], session: Session) -> Observer:
    return lambda event: plugin(event, session)


def _tell_counts(session: Session) -> None:
    activities = {kind.label: count for kind, count in session.totals.by_kind.items()}
    dropped = {" ".join(why): count for why, count in session.ledger.counts().items()}
    session.observers.tell("event_counts", activities=activities, dropped=dropped)


async def _keep_telling_counts(session: Session) -> None:
    while True:
        await trio.sleep(COUNTS_SECONDS)
        _tell_counts(session)


class Agent:
    """Serves `source` until it ends. SIGINT or SIGTERM ends it early, and drains what is held.

    `stop_source` asks the source to end; without one, the source is cancelled.
    """

    def __init__(
        self,
        session: Session,
        listener: socket.socket,
        source: Source,
        stop_source: Callable[[], None] | None = None,
    ) -> None:
        self.session = session
        self.stopped_by: signal.Signals | None = None
        self.has_drained = False
        self.save_at_end: str | None = None  # why the flight recorder should be saved
        self._listeners = [listener]
        self._source = source
        self._source_scope = trio.CancelScope()
        self._stop_source = stop_source or self._source_scope.cancel
        self._lingering = trio.CancelScope()

    def serve_owner(self, listener: socket.socket) -> None:
        """Serve a Unix socket too, whose clients may change the job without the token."""
        self._listeners.append(listener)
        self.session.control_socket = listener.getsockname()

    @property
    def status(self) -> int:
        """Being stopped is how a demo, a loop or a service ends, if the drain was clean."""
        return 0 if self.has_drained else 128 + (self.stopped_by or signal.SIGINT)

    def skip_linger(self) -> None:
        self._lingering.cancel()

    def run(self, *tasks: Callable[[], Awaitable[None]]) -> None:
        """Block until the session is over. `tasks` run beside it, and are then cancelled."""
        keep_freed_memory()
        try:
            trio.run(self._run, tasks)
        except BaseExceptionGroup as group:
            if isinstance(error := innermost_error(group), KinestreamError):
                raise error from None
            raise

    async def _run(self, tasks: tuple[Callable[[], Awaitable[None]], ...]) -> None:
        session, config = self.session, self.session.config
        timeline, metrics = Timeline(session.history), Metrics(session)
        server = Server(session, timeline, plain_routes(session, timeline, metrics))
        sinks = [NamedSink("websocket", server.sink), NamedSink("prometheus", metrics.sink)]
        if not config.no_trace:
            sinks.append(NamedSink("trace", write_traces, is_costly=True))
        if config.publish:
            from ..sinks.nats.publisher import publish

            sinks.append(NamedSink("nats", publish))
        if config.request.has_window:
            sinks.append(NamedSink("capture", scheduled_capture))
        for name in config.sink:
            sinks.append(NamedSink(name, isolated_sink(plugins.load("sink", name)), PLUGIN_SECONDS))

        alarms = Alarms(session)
        pipeline = Pipeline(session, sinks, alarms.raise_alarm)
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._handle_signals, signals, nursery.cancel_scope)
                nursery.start_soon(_keep_telling_counts, session)
                nursery.start_soon(return_freed_memory, session.history.limit_bytes)
                nursery.start_soon(server.run, self._listeners)
                for task in tasks:
                    nursery.start_soon(task)
                session.observers.tell("destination", kind="url", target=url_of(self._listeners[0]))
                async with alarms.saving():
                    await self._stream(pipeline)
                    if self.save_at_end:
                        alarms.save(self.save_at_end)
                _tell_counts(session)
                self.has_drained = True
                for line in summary_lines(session):
                    session.observers.log(line)
                with self._lingering:
                    if config.linger and not self._lingering.cancel_called:
                        session.observers.log(
                            f"serving for {config.linger:g} s more; Ctrl-C ends it"
                        )
                        await trio.sleep(config.linger)
                await server.say_goodbye()
                nursery.cancel_scope.cancel()

    async def _stream(self, pipeline: Pipeline) -> None:
        # One shipment of room: more would only hide a backlog from the source that can count it.
        send, receive = trio.open_memory_channel[Shipment | Relayed](1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pipeline.run, receive)
            self.session.observers.tell("stage", name="collecting")
            with send, self._source_scope:
                await self._run_sources(send)
            self.session.observers.tell("stage", name="draining")

    async def _run_sources(self, send: Sender) -> None:
        async with trio.open_nursery() as nursery:
            for name in self.session.config.source:
                nursery.start_soon(
                    isolated_source(name, plugins.load("source", name)), send, self.session
                )
            await self._source(send, self.session)
            nursery.cancel_scope.cancel()

    async def _handle_signals(
        self, signals: AsyncIterator[int], everything: trio.CancelScope
    ) -> None:
        self.stopped_by = signal.Signals(await anext(signals))
        self._stop_source()
        self.skip_linger()
        # `timeout` and some supervisors signal both a process and its group: that is one request.
        insistent_from = trio.current_time() + 1
        async for _ in signals:
            if trio.current_time() > insistent_from:
                self.session.observers.log("stopped without draining", "warning")
                everything.cancel()
