"""The exact stream of a running agent, from its WebSocket."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal, Self
from urllib.parse import SplitResult, parse_qs, urlencode, urlsplit

import msgpack
import msgspec
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from ..stream.config.settings import default_url, is_loopback
from ..stream.model.batch import Batch
from ..stream.model.errors import KinestreamError, describe
from ..stream.model.losses import Loss
from ..stream.model.process import Process
from ..stream.model.redaction import redact
from ..stream.model.rows import NO_ROWS
from ..stream.wire.websocket import VERSION, unpack_batch

_MAX_MESSAGE_BYTES = 256 << 20
_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}


def route_url(url: str, route: str, token: str | None, **query: str) -> SplitResult:
    """Of the agent whose page, or whose /ws, is at `url`. Raises ValueError."""
    parts = urlsplit(url if "://" in url else f"http://{url}")
    given = {key: values[-1] for key, values in parse_qs(parts.query).items()}
    token = given.pop("token", None) or token or os.environ.get("KINESTREAM_TOKEN")
    path = f"{parts.path.rstrip('/').removesuffix('/ws')}/{route}"
    given |= {key: text for key, text in (query | {"token": token}).items() if text}
    return parts._replace(path=path, query=urlencode(given), fragment="")


@contextlib.contextmanager
def open_route(url: str, route: str, token: str | None, **query: str) -> Iterator[ClientConnection]:
    """Connect to a WebSocket route."""
    with contextlib.ExitStack() as stack:
        shown = redact(url.partition("?")[0])
        try:
            parts = route_url(url, route, token, **query)
            target = parts._replace(scheme=_SCHEMES.get(parts.scheme, parts.scheme)).geturl()
            proxy: Literal[True] | None = None if is_loopback(parts.hostname or "") else True
            # No pings: their answers would wait behind the stream whenever the reader is slow.
            opening = connect(
                target,
                proxy=proxy,
                compression=None,
                ping_interval=None,
                close_timeout=1,
                max_size=_MAX_MESSAGE_BYTES,
            )
            connection = stack.enter_context(opening)
        except InvalidStatus as error:
            reason = bytes(error.response.body[:200]).decode(errors="replace").strip()
            raise KinestreamError(f"the agent at {shown} refused: {reason or error}") from None
        except (OSError, ValueError, WebSocketException) as error:
            reason = describe(error) if isinstance(error, OSError) else "that is not an agent's URL"
            raise KinestreamError(f"cannot reach an agent at {shown}: {reason}") from None
        yield connection


def receive(connection: ClientConnection, timeout_s: float | None = None) -> dict[str, Any]:
    try:
        message = msgpack.unpackb(connection.recv(timeout_s))
    except ConnectionClosed:
        raise KinestreamError("the connection to the agent was lost") from None
    except (ValueError, TypeError):
        message = None
    if not isinstance(message, dict) or "type" not in message:
        raise KinestreamError("the server does not speak kinestream's protocol")
    return message


class Subscription:
    """Iterate for batches until the session ends. Nothing is missed without a `batch.losses`."""

    def __init__(
        self,
        url: str | None = None,
        *,
        kinds: Iterable[str] = (),
        pids: Iterable[int] = (),
        name: str | None = None,
        history: bool = False,
        token: str | None = None,
    ) -> None:
        url = url or default_url()
        kinds = [kinds] if isinstance(kinds, str) else kinds
        query = {
            "kind": ",".join(getattr(kind, "label", kind) for kind in kinds),
            "pid": ",".join(map(str, pids)),
            "name": name or "",
            "history": "1" * history,
        }
        with contextlib.ExitStack() as stack:
            self._connection = stack.enter_context(open_route(url, "ws", token, **query))
            self.greeting = receive(self._connection)
            if self.greeting.get("version") != VERSION:
                raise KinestreamError(
                    f"the agent speaks version {self.greeting.get('version')}, and we {VERSION}"
                )
            self._stack = stack.pop_all()
        self.status: dict[str, Any] = {}
        self.in_history = history
        self.forgotten_ns: int | None = None
        self.has_ended = False
        self._processes: dict[int, Process] = {}
        self._losses: list[Loss] = []
        self._latest = Batch(Process(0, ""), NO_ROWS, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def close(self) -> None:
        self.has_ended = True
        self._stack.close()

    def __iter__(self) -> Iterator[Batch]:
        while not self.has_ended:
            if (batch := self.poll()) is not None:
                yield batch

    def poll(self) -> Batch | None:
        """Read one message. The agent sends at least one a second; not all of them are batches."""
        try:
            return self._take(receive(self._connection))
        except msgspec.ValidationError as error:
            raise KinestreamError(f"the agent has sent a malformed message: {error}") from None

    def _take(self, message: dict[str, Any]) -> Batch | None:
        match message.pop("type"):
            case "activities":
                self._latest = unpack_batch(message, self._processes)
                return self._with_losses(self._latest)
            case "process":
                process = self._processes.setdefault(message["key"], Process(0, ""))
                process.header = message["header"]
            case "gap":
                self._losses.append(msgspec.convert(message, Loss))
            case "history_end":
                self.in_history, self.forgotten_ns = False, message["forgotten_ns"]
            case "status":
                self.status = message
            case "end":
                self.status = message
                self.close()
                if self._losses:
                    empty = Batch(self._latest.process, NO_ROWS, self._latest.clock_ns)
                    return self._with_losses(empty)
        return None

    def _with_losses(self, batch: Batch) -> Batch:
        losses, self._losses = tuple(self._losses), []
        return replace(batch, losses=losses)
