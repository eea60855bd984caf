"""Changing the job of a running agent."""

import contextlib
from collections.abc import Iterator
from typing import Any

from websockets.sync.client import unix_connect

from ...sources.subscription import Subscription, open_route, receive
from ...stream.model.errors import KinestreamError
from ...stream.runtime.observers import say
from ...stream.wire.websocket import pack


@contextlib.contextmanager
def command(url: str, token: str | None, **fields: object) -> Iterator[dict[str, Any]]:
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
        connection.send(pack(fields))
        answer = receive(connection)
        if answer["type"] != "applied":
            raise KinestreamError(f"the agent refused: {answer.get('reason')}")
        if answer["unanswered"]:
            say(f"warning: {answer['unanswered']} processes have yet to take the change")
        yield answer


def set_paused(url: str, token: str | None, paused: bool) -> None:
    with command(url, token, type="pause" if paused else "resume"):
        pass
