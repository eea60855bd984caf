"""Clients that connect and then read nothing, or say nothing."""

import contextlib
import os
import socket
import tracemalloc

import trio
from kinestream.sinks.websocket import limits
from kinestream.sinks.websocket.server import GZIP, Server
from kinestream.stream.config.settings import Config
from kinestream.stream.runtime.observers import Observers

from tests.support import eventually

BODY_BYTES = 12 << 20  # more than the kernel takes off the agent's hands


class NoViews:
    run = staticmethod(trio.sleep_forever)


def with_a_server(client):
    """Runs `client(port)` on a thread, against a real server whose routes have large answers."""

    def large(content_type):
        async def route(_):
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
            assert [status for status, _ in downloads] == [200, 200, 429, 429]
            assert is_whole(ask(stack, port, "/metrics")[1])
            assert is_whole(downloads[0][1]) and is_whole(downloads[1][1])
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
