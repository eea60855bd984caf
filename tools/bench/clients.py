"""What people have open while a job runs, each on a thread that ends with the agent."""

import contextlib
import json
import threading
import time
from collections.abc import Callable

from websockets import ConnectionClosed
from websockets.sync.client import ClientConnection, connect

from .harness import Served

SCRAPE_SECONDS = 5
# What the page asks for at a width of 1,400 pixels.
FOLLOWING = (
    {"type": "view", "span_ns": 25 * 10**8, "pixels": 1100},
    {"type": "view", "id": "map", "span_ns": 1 << 36, "pixels": 1000},
    {"type": "summary", "span_ns": 2 * 10**9},
)


def open_route(agent: Served, route: str) -> ClientConnection:
    return connect(f"ws{agent.url[4:]}{route}", proxy=None, max_size=None, close_timeout=0)


def in_background(work: Callable[[], None]) -> None:
    def run() -> None:
        with contextlib.suppress(ConnectionClosed, OSError):
            work()

    threading.Thread(target=run, daemon=True).start()


def watch(agent: Served) -> None:
    """A following viewer, and Prometheus."""

    def follow() -> None:
        with open_route(agent, "view") as connection:
            for request in FOLLOWING:
                connection.send(json.dumps(request))
            for _ in connection:
                pass

    def scrape() -> None:
        while agent.process.poll() is None:
            agent.scrape()
            time.sleep(SCRAPE_SECONDS)

    in_background(follow)
    in_background(scrape)
