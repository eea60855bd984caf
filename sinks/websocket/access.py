"""Who may use the port."""

import contextlib
import hmac
import os
from http import HTTPStatus
from urllib.parse import parse_qs, urlsplit

import trio
from websockets.http11 import Request

from ...stream.config.settings import Config, is_loopback
from .peer_user import End, user_of


class RefusedError(Exception):
    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class WrongTokenError(RefusedError):
    def __init__(self) -> None:
        super().__init__(HTTPStatus.UNAUTHORIZED, "the token is wrong")


def _only(request: Request, header: str) -> str | None:
    values = request.headers.get_all(header)
    if len(values) > 1:
        raise RefusedError(HTTPStatus.BAD_REQUEST, f"more than one {header} header")
    return values[0] if values else None


def check_site(request: Request, config: Config) -> None:
    """Keep out other web pages, which a browser on this machine would let call us."""
    host, origin = (_only(request, "Host") or "").lower(), _only(request, "Origin")
    try:
        name, site = urlsplit(f"//{host}").hostname or "", urlsplit((origin or "").lower())
        is_proxy = site.hostname in config.allow_host and site.port is None
    except ValueError:
        raise RefusedError(HTTPStatus.BAD_REQUEST, "the Host or Origin is malformed") from None
    # A foreign name that resolves to loopback is how a page gets around its origin. It cannot know
    # the token, and with one the agent may be reached under any name.
    if config.token is None and not is_loopback(name) and name not in config.allow_host:
        reason = "without --token, the Host must be loopback or be named by --allow-host"
        raise RefusedError(HTTPStatus.FORBIDDEN, reason)
    if origin is None or site.netloc == host or is_proxy or origin.lower() in config.allow_origin:
        return
    reason = "requests from other origins are refused, unless named by --allow-origin"
    raise RefusedError(HTTPStatus.FORBIDDEN, reason)


def check_token(request: Request, token: str) -> None:
    scheme, _, bearer = (_only(request, "Authorization") or "").partition(" ")
    query = request.path.partition("?")[2]
    # A form sends a space as "+", and someone who pastes a token means a "+" by it.
    readings = query, query.replace("+", "%2B")
    offered = [given for reading in readings for given in parse_qs(reading).get("token", [])]
    offered += [bearer] * (scheme.lower() == "bearer")
    if not offered:
        reason = "give the token, as ?token= or as a Bearer token"
        raise RefusedError(HTTPStatus.UNAUTHORIZED, reason)
    if not any(
        hmac.compare_digest(given.encode(errors="replace"), token.encode()) for given in offered
    ):
        raise WrongTokenError


async def check_user(connection: trio.socket.SocketType, threads: trio.CapacityLimiter) -> None:
    """GPU hosts are shared, so loopback alone proves nothing."""
    uid = None
    with contextlib.suppress(OSError):  # it has gone
        ends = End.of(connection.getpeername()), End.of(connection.getsockname())
        uid = await trio.to_thread.run_sync(user_of, *ends, limiter=threads)
    if uid not in (0, os.geteuid()):
        who = "the kernel does not say who you are" if uid is None else f"you are uid {uid}"
        reason = f"without --token, only the agent's user and root get in, and {who}"
        raise RefusedError(HTTPStatus.FORBIDDEN, reason)
