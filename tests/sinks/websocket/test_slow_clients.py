"""Clients that connect and then read nothing, or say nothing."""

import contextlib
import os
import socket
import tracemalloc
import weakref

import trio
import trio.testing
from kinestream.sinks.websocket import limits
from kinestream.sinks.websocket.server import GZIP, Server
from kinestream.sinks.websocket.stream_route import Selection, StreamRoute
from kinestream.stream.config.settings import Config
from kinestream.stream.config.trace_ids import TraceIds
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.process import Process
from kinestream.stream.runtime.control import Control
from kinestream.stream.runtime.history import History
from kinestream.stream.runtime.observers import Observers
from kinestream.stream.runtime.status import Status

from tests.activities import span
from tests.support import eventually

BODY_BYTES = 12 << 20  # more than the kernel takes off the agent's hands


class NoViews:
    run = staticmethod(trio.sleep_forever)


def with_a_server(client):
    """Runs `client(port)` on a thread, against a real server whose routes have large answers."""

    def large(content_type):
        async def route(_, _accepted):
            return content_type, bytes(BODY_BYTES)

        return route

    async def main(listener):
        routes = {"/metrics": large("text/plain"), "/trace": large(GZIP)}
        server = Server(Config(), None, NoViews, None, routes, observers)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(server.run, [listener])
            await trio.to_thread.run_sync(client, listener.getsockname()[1])
            nursery.cancel_scope.cancel()

    with contextlib.closing(Observers()) as observers:
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            trio.run(main, listener)


def ask(stack, port, path):
    """Returns the status, and the connection with the rest of the response unread."""
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
    connection.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    return int(connection.recv(12, socket.MSG_WAITALL)[9:]), connection


def is_whole(connection):
    with contextlib.suppress(ConnectionResetError), connection.makefile("rb") as rest:
        return len(rest.read()) > BODY_BYTES
    return False


def test_unread_scrapes_are_closed_oldest_first_and_their_memory_is_freed():
    def client(port):
        with contextlib.ExitStack() as stack:
            scrapes = [ask(stack, port, "/metrics") for _ in range(20)]
            assert tracemalloc.get_traced_memory()[1] < 4 * BODY_BYTES
            assert [status for status, _ in scrapes] == [200] * 20
            assert [is_whole(one) for _, one in scrapes] == [False] * 19 + [True]

    tracemalloc.start()
    try:
        with_a_server(client)
    finally:
        tracemalloc.stop()


def test_unread_downloads_make_later_ones_wait_and_do_not_keep_a_scrape_out():
    def client(port):
        with contextlib.ExitStack() as stack:
            downloads = [ask(stack, port, "/trace") for _ in range(4)]
            assert [status for status, _ in downloads] == [200, 429, 429, 429]
            assert is_whole(ask(stack, port, "/metrics")[1])
            assert is_whole(downloads[0][1])
        eventually(lambda: status_of(port, "/trace") == 200)

    with_a_server(client)


def status_of(port, path):
    with contextlib.ExitStack() as stack:
        return ask(stack, port, path)[0]


def test_idle_connections_without_the_token_lock_nobody_out(kinestream):
    agent = kinestream("serve", "--socket", "socket", "--no-trace", "--token", "t")
    viewer = agent.viewer("token=t")
    with contextlib.ExitStack() as stack:
        for _ in range(limits.MAX_CONNECTIONS + 50):
            stack.enter_context(socket.create_connection(("127.0.0.1", agent.port)))
        assert agent.get("healthz") == b"ok\n" and b"kinestream_" in agent.get("metrics?token=t")
        assert len(os.listdir(f"/proc/{agent.process.pid}/fd")) < limits.MAX_CONNECTIONS + 30
    agent.stop().succeeds()
    viewer.until_end()


def test_clients_that_stall_in_the_history_do_not_each_keep_a_copy_of_it():
    history, process, status, kept = History(1 << 20), Process(1), Status(), []
    route = StreamRoute(history, status, Control(Config().collection), TraceIds())

    class Stalled:
        stream = trio.testing.MemorySendStream()

        async def send(self, _):
            await trio.sleep_forever()

        async def __aiter__(self):
            yield await trio.sleep_forever()

    async def main():
        async with trio.open_nursery() as nursery:
            for _ in range(10):
                for _ in range(20):
                    batch = history.add(Batch(process, span("op", range(2000), 2000), 0))
                    kept.append(weakref.ref(history.copy_of(batch)))
                    route.offer(batch)
                nursery.start_soon(route.serve, Stalled(), Selection(history=True))
                await trio.testing.wait_all_tasks_blocked()
            alive = sum(one() is not None for one in kept)
            assert alive <= (1 + limits.MAX_OLD_HISTORIES) * len(history.batches())
            nursery.cancel_scope.cancel()

    trio.run(main)
    assert status.ledger.counts()["viewer", "overloaded"] > 0
