"""What people have open while a job runs, and clients that read nothing."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from urllib.parse import urlsplit

import msgspec
from websockets import ConnectionClosed
from websockets.sync.client import connect

from ... import subscribe
from ...stream.model.errors import KinestreamError
from .agents import Agent

SCRAPE_SECONDS = 5
# What the page asks for at a width of 1,400 pixels.
FOLLOWING = (
    {"type": "view", "span_ns": 25 * 10**8, "pixels": 1100},
    {"type": "view", "id": "map", "span_ns": 1 << 36, "pixels": 1000},
    {"type": "summary", "span_ns": 2 * 10**9},
)
_UPGRADE = (
    "GET /{} HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)


def in_background(work: Callable[[], None]) -> None:
    """On a thread that ends with the agent."""

    def run() -> None:
        with contextlib.suppress(ConnectionClosed, OSError, KinestreamError):
            work()

    threading.Thread(target=run, daemon=True).start()


def watch(agent: Agent) -> None:
    follow(agent)
    scrape(agent)


def follow(agent: Agent) -> None:
    """As the page does."""

    def keep_following() -> None:
        url = f"ws{agent.url[4:]}view"
        with connect(url, proxy=None, max_size=None, close_timeout=0) as connection:
            for request in FOLLOWING:
                connection.send(msgspec.json.encode(request), text=True)
            for _ in connection:
                pass

    in_background(keep_following)


def scrape(agent: Agent) -> None:
    """As Prometheus does."""

    def keep_scraping() -> None:
        while agent.process.poll() is None:
            agent.scrape()
            time.sleep(SCRAPE_SECONDS)

    in_background(keep_scraping)


def delays_ms(agent: Agent, *kinds: str) -> dict[str, list[float]]:
    """Fills with the time from the end of each step's probe until a subscriber has it."""
    delays: dict[str, list[float]] = {kind: [] for kind in kinds}

    def listen() -> None:
        with subscribe(agent.url, kinds=kinds, name="probe") as batches:
            for activity in (activity for batch in batches for activity in batch):
                delays[activity.category].append((time.time_ns() - activity.end_ns) / 1e6)

    in_background(listen)
    return delays


def _ask(agent: Agent, request: str) -> socket.socket:
    raw = socket.socket()
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    raw.connect(("127.0.0.1", urlsplit(agent.url).port))
    raw.sendall(request.encode())
    return raw


def stalled_viewer(agent: Agent, route: str) -> socket.socket:
    """It asks for a view, and never reads."""
    raw, request = _ask(agent, _UPGRADE.format(route)), msgspec.json.encode(FOLLOWING[0])
    raw.recv(12)
    raw.sendall(bytes([0x81, 0x80 | len(request), 0, 0, 0, 0]) + request)
    return raw


def stalled_request(agent: Agent, path: str) -> tuple[int, socket.socket]:
    """It reads the status of the response, and no more."""
    raw = _ask(agent, f"GET /{path} HTTP/1.1\r\nHost: localhost\r\n\r\n")
    return int(raw.recv(12, socket.MSG_WAITALL)[9:]), raw
