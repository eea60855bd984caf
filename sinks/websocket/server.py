"""One port for the page, the WebSocket and plain routes such as /metrics."""

import logging
import socket
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path
from urllib.parse import parse_qs, quote

import trio
from isal import igzip
from websockets.datastructures import Headers
from websockets.http11 import Request, Response
from websockets.trio.server import ServerConnection, serve

from ...stream.session import Session
from .access import RefusedError, check_site, check_token
from .control import serve_control
from .viewers import Selection, Viewers

# Returns the content type and the body.
Route = Callable[[], Awaitable[tuple[str, bytes]]]

PAGE_FOLDER = Path(__file__).with_name("page")
MAX_REQUEST_BYTES = 1 << 16
_TEXT = "text/plain; charset=utf-8"
_PAGE_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    "Cache-Control": "no-store",
    "Connection": "close",
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'self'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

# A client's bad manners are not the job's business, and its stderr is ours too.
_QUIET = logging.Logger("kinestream.http")
_QUIET.addHandler(logging.NullHandler())


def _split(request: Request) -> tuple[str, dict[str, list[str]]]:
    path, _, query = request.path.partition("?")
    return path, parse_qs(query, keep_blank_values=True)


def _respond(request: Request, status: HTTPStatus, content_type: str, body: bytes) -> Response:
    headers = Headers(_HEADERS | {"Content-Type": content_type})
    if len(body) > 4096 and "gzip" in ",".join(request.headers.get_all("Accept-Encoding")):
        body = igzip.compress(body, 1)
        headers["Content-Encoding"] = "gzip"
    headers["Content-Length"] = str(len(body))
    return Response(status, status.phrase, headers, b"" if request.method == "HEAD" else body)


class Server:
    def __init__(self, session: Session, viewers: Viewers, routes: dict[str, Route]) -> None:
        self._session = session
        self._token = session.config.token
        self._viewers = viewers
        self._routes = routes
        self._page = {
            f"/{path.name}": (f"{_PAGE_TYPES[path.suffix]}; charset=utf-8", path.read_bytes())
            for path in PAGE_FOLDER.iterdir()
            if path.suffix in _PAGE_TYPES
        }
        self._page["/"] = self._page.pop("/index.html")

    async def run(self, listener: socket.socket) -> None:
        """Serve until cancelled, which drops every connection at once."""
        await serve(
            self._handle,
            listeners=[trio.SocketListener(trio.socket.from_stdlib_socket(listener.dup()))],
            process_request=self._answer,
            compression=None,  # deflate is a hundred times slower than sending it all
            max_size=MAX_REQUEST_BYTES,
            open_timeout=30,  # also limits how long a plain response may take
            server_header=None,
            logger=_QUIET,
        )

    async def _answer(self, connection: ServerConnection, request: Request) -> Response | None:
        assert isinstance(connection.stream, trio.SocketStream)
        try:
            return await self._route(request, connection.stream.socket.family == socket.AF_UNIX)
        except RefusedError as refusal:
            return _respond(request, refusal.status, _TEXT, f"{refusal}\n".encode(errors="replace"))

    async def _route(self, request: Request, is_owner: bool) -> Response | None:
        path, query = _split(request)
        if path == "/healthz":
            return _respond(request, HTTPStatus.OK, _TEXT, b"ok\n")
        if not is_owner:
            check_site(request, self._token)
            if self._token is not None:
                check_token(request, query, self._token)
            elif path == "/control":  # GPU hosts are shared, so loopback proves nothing
                reason = "only the agent's owner can change the job, unless it has a --token"
                raise RefusedError(HTTPStatus.FORBIDDEN, reason)
        if path == "/control":
            return None
        if request.method not in ("GET", "HEAD"):
            raise RefusedError(HTTPStatus.METHOD_NOT_ALLOWED, "only GET and HEAD are served")
        if path == "/ws":
            self._admit(query)
            return None
        if path in self._routes:
            return _respond(request, HTTPStatus.OK, *await self._routes[path]())
        if path not in self._page:
            raise RefusedError(HTTPStatus.NOT_FOUND, "not found")
        content_type, body = self._page[path]
        if self._token is not None:
            # The page's own files need it too. A cookie would go to every port of this host.
            suffix = f"?token={quote(self._token, safe='')}".encode()
            body = body.replace(b'.js"', b'.js%b"' % suffix).replace(b'.css"', b'.css%b"' % suffix)
        return _respond(request, HTTPStatus.OK, content_type, body)

    def _admit(self, query: dict[str, list[str]]) -> None:
        if self._viewers.is_full:
            raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, "there are too many viewers")
        try:
            Selection.parse(query)
        except ValueError as error:
            raise RefusedError(HTTPStatus.BAD_REQUEST, str(error)) from None

    async def _handle(self, connection: ServerConnection) -> None:
        assert connection.request is not None
        path, query = _split(connection.request)
        if path == "/control":
            await serve_control(connection, self._session)
        else:
            await self._viewers.serve(connection, Selection.parse(query))
