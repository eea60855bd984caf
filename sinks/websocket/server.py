"""One port for the page, the WebSocket and plain routes such as /metrics."""

import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple, cast
from urllib.parse import parse_qs, quote

import trio
from isal import igzip
from websockets.datastructures import Headers
from websockets.http11 import Request, Response
from websockets.trio.server import ServerConnection, serve

from ...stream.columns.recent import Recent
from ...stream.config.settings import Config
from ...stream.runtime.fanout import Outlet
from ...stream.runtime.observers import Observers
from ...stream.runtime.supervisor import keep_running
from . import limits
from .access import RefusedError, WrongTokenError, check_site, check_token, check_user
from .connections import Connections, CountingListener
from .stream_route import Selection, StreamRoute
from .token_form import SCRIPT_SOURCE, token_form
from .view_route import ViewRoute

Query = dict[str, list[str]]


class Reply(NamedTuple):
    content_type: str
    body: bytes
    headers: Mapping[str, str] = {}


# It is given the query and the Accept header, and may raise RefusedError.
Route = Callable[[Query, str], Awaitable[Reply]]

PAGE_FOLDER = Path(__file__).with_name("page")
_MAX_ADDRESSES = 4096
GZIP = "application/gzip"
_TEXT = "text/plain; charset=utf-8"
_PAGE_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    "Cache-Control": "no-store",
    "Connection": "close",
    "Content-Security-Policy": (
        f"default-src 'self'; script-src 'self' {SCRIPT_SOURCE}; img-src data:; "
        "frame-ancestors 'self'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

# A client's bad manners are not the job's business, and its stderr is ours too.
_QUIET = logging.Logger("kinestream.http")
_QUIET.addHandler(logging.NullHandler())


def _split(request: Request) -> tuple[str, Query]:
    """Only the last part of the path counts, since a proxy may leave its prefix on."""
    path, _, query = request.path.partition("?")
    return "/" + path.rpartition("/")[2], parse_qs(query, keep_blank_values=True)


def _respond(
    request: Request,
    status: HTTPStatus,
    content_type: str,
    body: bytes,
    more: Mapping[str, str] = {},
) -> Response:
    headers = Headers(_HEADERS | {"Content-Type": content_type, **more})
    accepted = ",".join(request.headers.get_all("Accept-Encoding"))
    if content_type == GZIP:
        headers["Content-Disposition"] = 'attachment; filename="kinestream.pt.trace.json.gz"'
    elif len(body) > 4096 and "gzip" in accepted:
        body = igzip.compress(body, 1)
        headers["Content-Encoding"] = "gzip"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        headers["Retry-After"] = "1"
    headers["Content-Length"] = str(len(body))
    return Response(status, status.phrase, headers, b"" if request.method == "HEAD" else body)


async def _send(
    connection: ServerConnection, stream: trio.SocketStream, response: Response
) -> None:
    """The library would copy the body, and keep both copies in a cycle after a failed send."""
    body, response.body = response.body, b""
    with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
        await stream.send_all(response.serialize())
        await stream.send_all(body)
        await stream.send_eof()
        await connection.wait_closed()
    await stream.aclose()


class Server:
    def __init__(
        self,
        config: Config,
        stream: StreamRoute,
        view: ViewRoute,
        control: Callable[[ServerConnection], Awaitable[None]],
        routes: dict[str, Route],
        observers: Observers,
    ) -> None:
        self._config, self._token, self._observers = config, config.token, observers
        self._connections = Connections()
        self._stream, self._view, self._control, self._routes = stream, view, control, routes
        self._allowances = Recent[tuple[str, bool], limits.Allowance](_MAX_ADDRESSES)
        self._lookups = trio.CapacityLimiter(2)  # so that clients cannot take the sinks' threads
        self._page = {
            f"/{path.name}": (f"{_PAGE_TYPES[path.suffix]}; charset=utf-8", path.read_bytes())
            for path in PAGE_FOLDER.iterdir()
            if path.suffix in _PAGE_TYPES
        }
        self._page["/"] = self._page.pop("/index.html")

    async def sink(self, batches: Outlet) -> None:
        async for batch in batches:
            self._stream.offer(batch)
            self._view.add(batch)
        self._stream.finish()
        self._view.finish()

    async def say_goodbye(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stream.say_goodbye)
            nursery.start_soon(self._view.say_goodbye)

    async def run(self, listeners: list[socket.socket]) -> None:
        """Serve until cancelled, which drops every connection at once."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_running, "the timeline", self._view.run, self._observers)
            for listener in listeners:
                listen = partial(self._listen, listener)
                nursery.start_soon(keep_running, "the HTTP port", listen, self._observers)

    async def _listen(self, listener: socket.socket) -> None:
        own = trio.SocketListener(trio.socket.from_stdlib_socket(listener.dup()))
        await serve(
            self._handle,
            listeners=[cast(trio.SocketListener, CountingListener(own, self._connections))],
            process_request=self._answer,
            compression=None,  # deflate is a hundred times slower than sending it all
            max_size=limits.MAX_REQUEST_BYTES,
            open_timeout=30,  # also limits how long a plain response may take
            server_header=None,
            logger=_QUIET,
        )

    async def _answer(self, connection: ServerConnection, request: Request) -> Response | None:
        assert isinstance(connection.stream, trio.SocketStream)
        self._connections.admit(connection.stream)
        try:
            response = await self._route(request, connection)
        except RefusedError as refusal:
            body = f"{refusal}\n".encode(errors="replace")
            response = _respond(request, refusal.status, _TEXT, body)
            accepted = ",".join(request.headers.get_all("Accept"))
            if refusal.status == HTTPStatus.UNAUTHORIZED and "text/html" in accepted:
                form = token_form(isinstance(refusal, WrongTokenError))
                response = _respond(request, refusal.status, *form)
        except Exception as error:  # the library would only tell the logger that we silence
            self._observers.log_bug("an HTTP route", error)
            status = HTTPStatus.INTERNAL_SERVER_ERROR
            response = _respond(request, status, _TEXT, b"the agent's log has the cause\n")
        if response:
            for origin in request.headers.get_all("Origin")[:1]:
                if origin.lower() in self._config.allow_origin:
                    response.headers["Access-Control-Allow-Origin"] = origin
            is_download = response.headers["Content-Type"] == GZIP
            self._connections.respond(connection.stream, len(response.body), is_download)
            await _send(connection, connection.stream, response)
        return response

    def _check_rate(self, client: tuple[str, bool]) -> None:
        if client not in self._allowances:
            rate = limits.REQUESTS_PER_SECOND, limits.REQUEST_BURST
            self._allowances[client] = limits.Allowance(*rate)
        if not self._allowances[client].allows_one():
            reason = f"more than {limits.REQUESTS_PER_SECOND} requests a second"
            raise RefusedError(HTTPStatus.TOO_MANY_REQUESTS, reason)

    async def _check_access(self, request: Request, connection: ServerConnection) -> None:
        assert isinstance(connection.stream, trio.SocketStream)
        if connection.stream.socket.family == socket.AF_UNIX:  # only the owner can open that
            return
        path, address = _split(request)[0], str((connection.remote_address or [""])[0])
        is_public = self._token is None and path == "/metrics"
        check_site(request, self._config)
        if self._token is not None:
            check_token(request, self._token)
        elif path == "/control":  # a proxy that the owner runs would pass for the owner
            reason = "only the agent's owner can change the job, unless it has a --token"
            raise RefusedError(HTTPStatus.FORBIDDEN, reason)
        elif not is_public:
            await check_user(connection.stream.socket, self._lookups)
        # Last and apart, or a stranger at the same address could use up the owner's requests.
        self._check_rate((address, is_public))

    async def _route(self, request: Request, connection: ServerConnection) -> Response | None:
        path, query = _split(request)
        if path == "/healthz":
            return _respond(request, HTTPStatus.OK, _TEXT, b"ok\n")
        await self._check_access(request, connection)
        if path == "/control":
            return None
        if request.method not in ("GET", "HEAD"):
            raise RefusedError(HTTPStatus.METHOD_NOT_ALLOWED, "only GET and HEAD are served")
        if path in ("/ws", "/view"):
            self._admit(query if path == "/ws" else {})
            return None
        if path == "/trace" and not self._connections.has_room_for_a_download:
            reason = "earlier downloads are still being read"
            raise RefusedError(HTTPStatus.TOO_MANY_REQUESTS, reason)
        if path in self._routes:
            accepted = ",".join(request.headers.get_all("Accept"))
            return _respond(request, HTTPStatus.OK, *await self._routes[path](query, accepted))
        if path not in self._page:
            raise RefusedError(HTTPStatus.NOT_FOUND, "not found")
        content_type, body = self._page[path]
        if self._token is not None:
            # The page's own files need it too. A cookie would go to every port of this host.
            suffix = f"?token={quote(self._token, safe='')}".encode()
            body = body.replace(b'.js"', b'.js%b"' % suffix).replace(b'.css"', b'.css%b"' % suffix)
        return _respond(request, HTTPStatus.OK, content_type, body)

    def _admit(self, query: Query) -> None:
        if len(self._stream) + len(self._view) >= limits.MAX_VIEWERS:
            raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, "there are too many viewers")
        try:
            Selection.parse(query)
        except ValueError as error:
            raise RefusedError(HTTPStatus.BAD_REQUEST, str(error)) from None

    async def _handle(self, connection: ServerConnection) -> None:
        assert connection.request is not None
        path, query = _split(connection.request)
        try:
            if path == "/control":
                await self._control(connection)
            elif path == "/view":
                await self._view.serve(connection)
            else:
                await self._stream.serve(connection, Selection.parse(query))
        except Exception as error:
            self._observers.log_bug(f"a client of {path}, which was cut off", error)
