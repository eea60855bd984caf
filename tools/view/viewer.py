"""`kinestream view`: the page on a folder, with no agent and no stream."""

import contextlib
import signal
import socket
from collections.abc import Sequence
from pathlib import Path

import trio
from websockets.trio.server import ServerConnection

from ...sinks.websocket.past import PastReader
from ...sinks.websocket.server import Server
from ...sinks.websocket.stream_route import StreamRoute
from ...sinks.websocket.timeline.timeline import Timeline
from ...sinks.websocket.view_messages import ViewMessages
from ...sinks.websocket.view_route import ViewRoute
from ...sources.store.store import Store
from ...stream.config.settings import Config
from ...stream.config.trace_ids import TraceIds
from ...stream.recording.memory import MemoryRecording
from ...stream.runtime.control import Control
from ...stream.runtime.history import History
from ...stream.runtime.observers import Observers, say
from ...stream.runtime.status import Status
from ..agent.downloads import download_route
from ..agent.endpoints import open_port, url_of
from ..inputs import open_store
from .stored_timeline import StoredTimeline


def view(config: Config, paths: Sequence[Path]) -> int:
    with open_port(config.listen) as port, open_store(config, paths) as store:
        store.processes()  # so that a newer format is refused here, and not on the page
        with contextlib.closing(Observers()) as observers:
            trio.run(_serve, config, store, port, observers)
    return 0


async def _serve(config: Config, store: Store, port: socket.socket, observers: Observers) -> None:
    timeline, ids = Timeline(History()), TraceIds()
    shared = Status(live=False), Control(config.collection), ids
    past = PastReader(lambda: StoredTimeline(store), timeline)
    stream = StreamRoute(timeline.history, *shared)
    stream.finish()
    pages = ViewRoute(ViewMessages(timeline, *shared, past, is_only_past=True))
    routes = {"/trace": download_route(MemoryRecording(), past, ids)}
    server = Server(config, stream, pages, _refuse, routes, observers)
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(server.run, [port])
            hint = " (it asks for the token)" * bool(config.token)
            say(f"until Ctrl-C, the page is at {url_of(port)}{hint}")
            await anext(signals)
            nursery.cancel_scope.cancel()


async def _refuse(connection: ServerConnection) -> None:
    await connection.aclose(1008, "there is no job to control")
