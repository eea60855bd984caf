"""Wires a source to the sinks and runs them."""

import contextlib
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import partial

import trio

from ...sinks.chrome.capture import Capture, scheduled_capture
from ...sinks.chrome.file import Destination
from ...sinks.chrome.flight_recorder import FlightRecorder
from ...sinks.chrome.rolling import RollingFiles
from ...sinks.chrome.short_windows import Thinning
from ...sinks.files.budget import WriteBudget
from ...sinks.files.free_space import FreeSpace
from ...sinks.notify.messages import Places
from ...sinks.notify.notifier import Notifier
from ...sinks.prometheus.sink import Metrics
from ...sinks.s3.uploads import Uploads
from ...sinks.store.sink import StoreSink
from ...sinks.store.thinning import StoreThinning
from ...sinks.websocket.control_route import serve_control
from ...sinks.websocket.past import Past, PastReader
from ...sinks.websocket.server import Server
from ...sinks.websocket.stream_route import StreamRoute
from ...sinks.websocket.timeline.timeline import Timeline
from ...sinks.websocket.view_messages import ViewMessages
from ...sinks.websocket.view_route import ViewRoute
from ...sources.collector.server import Collectors
from ...stream.config.settings import Config
from ...stream.model.batch import Relayed, Shipment
from ...stream.model.errors import KinestreamError, describe, innermost_error
from ...stream.model.kinds import KIND_BY_LABEL
from ...stream.model.losses import UNCOUNTED, Loss
from ...stream.runtime.control import Control
from ...stream.runtime.history import History
from ...stream.runtime.isolation import isolated_sink, isolated_source
from ...stream.runtime.observers import Event, Observer, Observers
from ...stream.runtime.pipeline import Pipeline, Source
from ...stream.runtime.session import Session
from ...stream.runtime.status import Status, UploadCounts
from ...stream.runtime.supervisor import NamedSink, Task, keep_running
from ...stream.runtime.workers.pool import Pool
from ...stream.wire.store.names import STORE_FOLDER
from . import plugins
from .alarms import Alarms
from .closing_summary import ClosingSummary
from .downloads import download_route
from .endpoints import url_of
from .memory import keep_freed_memory, return_freed_memory
from .routes import metrics_route, stacks_route
from .stored_activities import read_stored
from .targets import listed_in

# How long a plug-in sink may take no batch before it is left behind.
PLUGIN_SECONDS = 3.0
# The same for the files of a job that has ended, as on a frozen file system.
DISK_SECONDS = 15.0
COUNTS_SECONDS = 10.0
WORKER_COMMAND = sys.executable, "-P", "-m", f"{__package__}.worker"


@contextlib.contextmanager
def open_session(config: Config, ids: dict[str, str] | None = None) -> Iterator[Session]:
    """Observers are registered for as long as this lasts, however it ends."""
    loaded = {(sort, name): plugins.load(sort, name) for sort, name in plugins.named_in(config)}
    with contextlib.closing(Observers()) as observers:
        session = Session(config, observers, ids)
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


def _ending_signals() -> list[signal.Signals]:
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not is_under_nohup)]


def _with_session(plugin: Callable[[Event, Session], object], session: Session) -> Observer:
    return lambda event: plugin(event, session)


class Agent:
    """Builds the sinks around a source. With `by_job`, each job's files get their own folder."""

    def __init__(
        self, session: Session, port: socket.socket, *, live: bool = True, by_job: bool = False
    ) -> None:
        self.status, self.control = Status(live), Control(session.config.collection)
        self.stopped_by: signal.Signals | None = None
        self.has_drained = False
        self.save_at_end: str | None = None  # why the flight recorder should be saved
        self.is_catching_up: Callable[[], bool] = lambda: False  # a hub can be
        self._session, self._config, self._observers = session, session.config, session.observers
        config, ledger, observers = session.config, self.status.ledger, session.observers
        self.summary = ClosingSummary(self.status, lambda: self._files.finished_files)
        self._history = History(round(config.history_mb * (1 << 20)))
        self._space = space = FreeSpace(config.trace_dir, config.reserve_mb)
        store = config.trace_dir / STORE_FOLDER, config.store_mb * 1e6
        budget = WriteBudget(config.write_mb_per_s) if live and config.write_mb_per_s else None
        copy_of = self._history.copy_of
        thinning = StoreThinning(budget, copy_of, ledger, observers) if budget else None
        self._store = StoreSink(*store, space, self.status, observers, thinning)
        store_agent = self._store.agent if config.writes("store") else ""
        traces = Destination(config.trace_dir, space, config.trace_dir, store_agent, by_job)
        stored = partial(read_stored, store[0], store_agent, observers) if store_agent else None
        self._files: RollingFiles = RollingFiles(
            *(config, traces, ledger, observers),
            live=live,
            notes=session.trace_notes,
            thinning=Thinning(budget, copy_of, stored) if budget else None,
            store_ended=self._store.has_ended.wait,
        )
        self._recorder = FlightRecorder(
            traces, config.keep_mb, self._history, session, ledger, observers
        )
        space.deleters += [self._files.free] if config.writes("chrome") else []
        space.deleters.append(self._store.free)
        space.deleters += [self._recorder.retention.free] if live else []
        self._listeners, self._opening = [port], list[Shipment]()
        self._source_scope, self._lingering = trio.CancelScope(), trio.CancelScope()

    def collectors(self, listener: socket.socket) -> Collectors:
        config = self._config
        self.control.paused = config.paused
        # A hub's own default says nothing of the hosts whose costs it shows.
        if config.budget and (config.is_budget_named or not config.subscribe):
            self.status.budget = config.budget / 100
        marked = (*self._config.span, *self._config.step)
        return Collectors(listener, self.control, self.status, self._observers, marked)

    def serve_owner(self, listener: socket.socket) -> None:
        """Serve a Unix socket too, whose clients may change the job without the token."""
        self._listeners.append(listener)
        self.control.socket_path = listener.getsockname()

    @property
    def exit_status(self) -> int:
        """Being stopped is how a demo, a loop or a service ends, if the drain was clean."""
        return 0 if self.has_drained else 128 + (self.stopped_by or signal.SIGINT)

    def declare_predecessor(self, delivered_ns: int, died_ns: int) -> None:
        """An agent before this one was killed, and has taken with it what it had not delivered."""
        loss = Loss("agent", "died", UNCOUNTED, min(delivered_ns, died_ns), died_ns)
        self._opening = [Shipment.declaring(loss)]

    def skip_linger(self) -> None:
        self._lingering.cancel()

    def run(self, source: Source, stop: Callable[[], None] | None = None, *tasks: Task) -> None:
        """Block until `source` has ended. `tasks` run beside it, and are then cancelled.

        SIGINT, SIGTERM or SIGHUP calls `stop`, or else cancels the source, and drains what is held.
        """
        keep_freed_memory()
        try:
            trio.run(self._run, source, stop or self._source_scope.cancel, tasks)
        except BaseExceptionGroup as group:
            if isinstance(error := innermost_error(group), KinestreamError):
                raise error from None
            raise

    def _server(self, metrics: Metrics) -> Server:
        timeline, shared = Timeline(self._history), (self.status, self.control, self._session)
        past = PastReader(self._open_past, timeline) if self._config.writes("store") else None
        stream = StreamRoute(self._history, *shared)
        view = ViewRoute(
            ViewMessages(timeline, *shared, past, writes_traces=self._config.writes("chrome"))
        )
        self.control.is_watched = lambda: bool(len(stream) or len(view))
        return Server(
            self._config,
            stream,
            view,
            lambda client: serve_control(client, self.control, self._session, self._observers),
            {
                "/metrics": metrics_route(metrics, self.is_catching_up),
                "/stacks": stacks_route(self.status, self.control),
                "/trace": download_route(self.status.recording, past, self._session),
            },
            self._observers,
        )

    def _open_past(self) -> Past:
        from ...sources.store.store import Store
        from ..view.stored_timeline import StoredTimeline

        store = Store([self._config.trace_dir / STORE_FOLDER], self._observers.warn_once)
        return StoredTimeline(store, self._store.agent)

    def _optional_sinks(self) -> Iterator[NamedSink]:
        config, ledger, observers = self._config, self.status.ledger, self._observers
        # A replay holds up nobody, and can wait longer.
        patience_s = DISK_SECONDS if self.status.live else NamedSink.patience_s
        if config.writes("chrome"):
            yield NamedSink("trace", self._files.sink, patience_s, is_costly=True, restarts=True)
        if config.writes("store"):
            yield NamedSink("store", self._store.sink, patience_s, is_costly=True, restarts=True)
        if config.publish:
            from ...sinks.nats.publisher import Publisher

            publisher = partial(Publisher, config, ledger, observers, self.status.live)
            yield NamedSink("nats", lambda batches: publisher().sink(batches), restarts=True)
        if config.request.has_window:
            place = Destination(config.capture_dir, self._space)
            group = self._session.group_trace_id
            capture = Capture(place, config.request, group, ledger, observers)
            yield NamedSink("capture", partial(scheduled_capture, capture, self.control))
        for name in config.sink:
            sink = isolated_sink(plugins.load("sink", name), self._session)
            yield NamedSink(name, sink, PLUGIN_SECONDS)

    def _notifier(self, url: str) -> Notifier | None:
        config = self._config
        if not (config.notify and self.status.live):
            return None
        folder = None if config.no_trace else str(config.trace_dir.absolute())
        files = f"s3://{config.upload}" if config.upload else folder
        places = Places(config.notify_page or url, files, socket.gethostname())
        return Notifier(config.notify, places, self.status, self._observers)

    async def _run(self, source: Source, stop: Callable[[], None], tasks: Iterable[Task]) -> None:
        config, status, observers = self._config, self.status, self._observers
        metrics = Metrics(status, self.control, self._session, config.max_series)
        server = self._server(metrics)
        sinks = [
            NamedSink("websocket", server.sink, restarts=True),
            NamedSink("prometheus", metrics.sink, restarts=True),
            *self._optional_sinks(),
        ]
        uploads, url = None, url_of(self._listeners[0])
        notifier = self._notifier(url)
        alarms = Alarms(self._recorder, observers, status.live, notifier.add if notifier else None)
        pipeline = Pipeline(
            config,
            self.control,
            status,
            observers,
            sinks,
            alarms.raise_alarm,
            self._history,
            self._session,
            Pool(WORKER_COMMAND, status.workers, observers) if status.live else None,
        )
        if config.upload:
            status.uploads = counts = UploadCounts()
            uploads = Uploads(config.trace_dir, config.upload, self._store.agent, counts, observers)
            tasks = (*tasks, uploads.run)
        with (
            trio.open_signal_receiver(*_ending_signals()) as signals,
            listed_in(config.targets_dir, url, observers),
        ):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._handle_signals, signals, stop, nursery.cancel_scope)
                nursery.start_soon(return_freed_memory)
                nursery.start_soon(server.run, self._listeners)
                if notifier:
                    nursery.start_soon(notifier.run)
                for task in (self._keep_telling_counts, *tasks):
                    nursery.start_soon(keep_running, "the agent's upkeep", task, observers)
                observers.tell("destination", kind="url", target=url)
                with trio.CancelScope() as saving:
                    async with alarms.saving():
                        await self._stream(source, pipeline)
                        if self.save_at_end and not status.totals.incidents["crash"]:
                            alarms.save(self.save_at_end)
                        saving.relative_deadline = 0 if pipeline.has_hung_on_files else DISK_SECONDS
                self.has_drained = True
                self._tell_counts()
                for line in self.summary.lines(config):
                    observers.log(line)
                if notifier:
                    await notifier.finish()
                if uploads and not pipeline.has_hung_on_files:
                    await uploads.finish()
                with self._lingering:
                    if config.linger and not self._lingering.cancel_called:
                        observers.log(f"serving for {config.linger:g} s more; Ctrl-C ends it")
                        await trio.sleep(config.linger)
                await server.say_goodbye()
                nursery.cancel_scope.cancel()

    async def _stream(self, source: Source, pipeline: Pipeline) -> None:
        # One shipment of room: more would only hide a backlog from the source that can count it.
        send, receive = trio.open_memory_channel[Shipment | Relayed](1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pipeline.run, receive)
            self._observers.tell("stage", name="collecting")
            with send, self._source_scope:
                for shipment in self._opening:
                    await send.send(shipment)
                async with trio.open_nursery() as plugged_in:
                    for name in self._config.source:
                        plugin = plugins.load("source", name)
                        plugged_in.start_soon(isolated_source(name, plugin, self._session), send)
                    await source(send)
                    plugged_in.cancel_scope.cancel()
            self._observers.tell("stage", name="draining")

    def _tell_counts(self) -> None:
        activities = {label: self.status.totals.kinds[label] for label in KIND_BY_LABEL}
        dropped = {" ".join(why): count for why, count in self.status.ledger.counts().items()}
        self._observers.tell("event_counts", activities=activities, dropped=dropped)

    async def _keep_telling_counts(self) -> None:
        while True:
            await trio.sleep(COUNTS_SECONDS)
            self._tell_counts()

    async def _handle_signals(
        self, signals: AsyncIterator[int], stop: Callable[[], None], everything: trio.CancelScope
    ) -> None:
        self.stopped_by = signal.Signals(await anext(signals))
        stop()
        self.skip_linger()
        # `timeout` and some supervisors signal both a process and its group: that is one request.
        insistent_from = trio.current_time() + 1
        async for _ in signals:
            if trio.current_time() > insistent_from:
                self._observers.log("stopped without draining", "warning")
                everything.cancel()
