"""Wires a source to the sinks and runs them."""

import contextlib
import ctypes
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

import trio

from ..sinks import prometheus
from ..sinks.chrome.sink import write_traces
from ..sinks.websocket.server import Server
from ..sinks.websocket.viewers import Viewers
from ..stream.batch import Shipment
from ..stream.config import Config
from ..stream.errors import KinestreamError, innermost_error
from ..stream.observers import Observers
from ..stream.pipeline import NamedSink, Pipeline, Source
from ..stream.session import Session
from .summary import summary_lines


@contextlib.contextmanager
def open_session(config: Config, *, live: bool) -> Iterator[Session]:
    observers = Observers()
    try:
        yield Session(config, observers, live=live)
    finally:
        observers.close()


def _keep_freed_memory() -> None:
    """Each batch needs megabytes for a moment. glibc would return them and fault them in again."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 32 << 20)
        mallopt(mmap_threshold, 16 << 20)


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
        self._listener = listener
        self._source = source
        self._source_scope = trio.CancelScope()
        self._stop_source = stop_source or self._source_scope.cancel
        self._lingering = trio.CancelScope()

    def skip_linger(self) -> None:
        self._lingering.cancel()

    def run(self, *tasks: Callable[[], Awaitable[None]]) -> None:
        """Block until the session is over. `tasks` run beside it, and are then cancelled."""
        _keep_freed_memory()
        try:
            trio.run(self._run, tasks)
        except BaseExceptionGroup as group:
            if isinstance(error := innermost_error(group), KinestreamError):
                raise error from None
            raise

    async def _run(self, tasks: tuple[Callable[[], Awaitable[None]], ...]) -> None:
        session, config = self.session, self.session.config
        viewers, metrics = Viewers(session), prometheus.Metrics(session)
        sinks = [NamedSink("websocket", viewers.sink), NamedSink("prometheus", metrics.sink)]
        if not config.no_trace:
            sinks.append(NamedSink("trace", write_traces))

        async def scrape() -> tuple[str, bytes]:
            return prometheus.CONTENT_TYPE, await metrics.render()

        pipeline, server = Pipeline(session, sinks), Server(session, viewers, {"/metrics": scrape})
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._handle_signals, signals, nursery.cancel_scope)
                nursery.start_soon(server.run, self._listener)
                for task in tasks:
                    nursery.start_soon(task)
                await self._stream(pipeline)
                self.has_drained = True
                for line in summary_lines(session):
                    session.observers.log(line)
                with self._lingering:
                    if config.linger and not self._lingering.cancel_called:
                        session.observers.log(
                            f"serving for {config.linger:g} s more; Ctrl-C ends it"
                        )
                        await trio.sleep(config.linger)
                await viewers.say_goodbye()
                nursery.cancel_scope.cancel()

    async def _stream(self, pipeline: Pipeline) -> None:
        # One shipment of room: more would only hide a backlog from the source that can count it.
        send, receive = trio.open_memory_channel[Shipment](1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pipeline.run, receive)
            with send, self._source_scope:
                await self._source(send, self.session)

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
