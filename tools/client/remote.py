"""Asking a running agent, and changing its job."""

import contextlib
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from typing import Any

import msgspec
from websockets.sync.client import unix_connect

from ...sources.subscription import Subscription, open_route, receive, route_url
from ...stream.config.settings import is_loopback
from ...stream.model.errors import KinestreamError, describe
from ...stream.model.redaction import redact
from ...stream.runtime.observers import say
from ...stream.wire.websocket import Applied, Command, pack

_HTTP_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}
_PATIENCE_SECONDS = 30


def fetch(url: str, route: str, token: str | None) -> Any:
    """The JSON of a plain HTTP route."""
    shown = redact(url.partition("?")[0])
    try:
        parts = route_url(url, route, token)
        target = parts._replace(scheme=_HTTP_SCHEMES[parts.scheme]).geturl()
        proxies = urllib.request.ProxyHandler({} if is_loopback(parts.hostname or "") else None)
        with urllib.request.build_opener(proxies).open(target, timeout=_PATIENCE_SECONDS) as reply:
            return msgspec.json.decode(reply.read())
    except urllib.error.HTTPError as error:
        reason = error.read(200).decode(errors="replace").strip()
        raise KinestreamError(f"the agent at {shown} refused: {reason or error}") from None
    except (OSError, ValueError, KeyError, HTTPException, msgspec.DecodeError) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        reason = describe(cause) if isinstance(cause, OSError) else "that is not an agent's URL"
        raise KinestreamError(f"cannot reach an agent at {shown}: {reason}") from None


@contextlib.contextmanager
def command(url: str, token: str | None, **fields: Any) -> Iterator[Applied]:
    """Send a command, and give the agent's confirmation. A request lasts as long as the block.

    The agent's owner needs no token: only that user can open its Unix socket.
    """
    with Subscription(url, pids=[0], token=token) as subscription:
        path = subscription.greeting["control_socket"]
    with contextlib.ExitStack() as stack:
        try:
            connection = stack.enter_context(
                unix_connect(path or "/nonexistent", "ws://localhost/control")
            )
        except OSError:
            connection = stack.enter_context(open_route(url, "control", token))
        connection.send(pack(Command(**fields)))
        answer = receive(connection)
        if answer["type"] != "applied":
            raise KinestreamError(f"the agent refused: {answer.get('reason')}")
        applied = msgspec.convert(answer, Applied)
        if applied.unanswered:
            say(f"warning: {applied.unanswered} processes have yet to take the change")
        yield applied


def set_paused(url: str, token: str | None, paused: bool) -> None:
    with command(url, token, type="pause" if paused else "resume"):
        pass
