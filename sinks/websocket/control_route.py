"""The route that changes a job: one msgpack command on a connection. See docs/protocol.md."""

import contextlib
import time
from dataclasses import replace
from typing import Any

import msgpack
import trio
from websockets import ConnectionClosed
from websockets.trio.server import ServerConnection

from ...stream.config.settings import Collection
from ...stream.config.trace_ids import TraceIds
from ...stream.config.values import parse_id, parse_kinds
from ...stream.model.errors import KinestreamError
from ...stream.runtime.control import Control
from ...stream.runtime.observers import Observers
from ...stream.wire.websocket import pack

APPLY_SECONDS = 3.0
_COMMAND_SECONDS = 10.0
_FIELDS = {
    "type": str,
    "trace_id": str,
    "group_trace_id": str,
    "kinds": str,
    "external_correlation": bool,
    "shapes": bool,
    "backlog_mb": int,
}


def parse_command(data: str | bytes) -> dict[str, Any]:
    try:
        command = msgpack.unpackb(data)
    except (ValueError, TypeError):
        command = None
    if not isinstance(command, dict):
        raise KinestreamError("a command is a msgpack map")
    command = {key: value for key, value in command.items() if value is not None}
    for key, value in command.items():
        if type(command[key]) is not _FIELDS.get(key):
            raise KinestreamError(f"the field {key!r} is unknown or has the wrong type")
        try:
            if key == "kinds":
                command[key] = parse_kinds(value)
            elif key.endswith("_id"):
                parse_id(value)
            elif key == "backlog_mb" and not 0 < value <= 65536:
                raise ValueError("is not from 1 to 65,536")
        except ValueError as error:
            raise KinestreamError(f"the field {key!r} {error}") from None
    return command


async def serve_control(
    connection: ServerConnection, control: Control, own_ids: TraceIds, observers: Observers
) -> None:
    with contextlib.suppress(ConnectionClosed, trio.TooSlowError):
        with trio.fail_after(_COMMAND_SECONDS):
            data = await connection.recv()
        try:
            await _obey(parse_command(data), connection, control, own_ids, observers)
        except KinestreamError as error:
            await connection.send(pack({"type": "refused", "reason": str(error)}))


async def _obey(
    command: dict[str, Any],
    connection: ServerConnection,
    control: Control,
    own_ids: TraceIds,
    observers: Observers,
) -> None:
    verb = command.pop("type", None)
    ids = {key: command.pop(key) for key in ("trace_id", "group_trace_id") if key in command}

    async def confirm() -> None:
        unanswered = await control.wait_until_applied(APPLY_SECONDS)
        await connection.send(
            pack(
                {
                    "type": "applied",
                    "at_ns": time.time_ns(),
                    "unanswered": unanswered,
                    **own_ids.ids(),
                }
            )
        )

    if verb == "set_ids":
        for name, value in ids.items():
            setattr(own_ids, name, value)
        await confirm()
    elif verb not in ("pause", "resume", "request"):
        raise KinestreamError("the type of a command is pause, resume, request or set_ids")
    elif not control.has_collectors:
        raise KinestreamError("this agent has no job to change")
    elif verb == "request":
        collection: Collection = replace(control.standing, **command)
        with control.request(ids.get("trace_id", "without an ID"), collection):
            observers.tell("stage", name="capture_started", **ids)
            try:
                await confirm()
                await connection.wait_closed()  # so a client that dies leaves nothing changed
            finally:
                observers.tell("stage", name="capture_ended", **ids)
    else:
        control.set_paused(verb == "pause")
        observers.tell("stage", name="paused" if control.paused else "collecting")
        await confirm()
