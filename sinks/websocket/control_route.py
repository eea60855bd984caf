"""The route that changes a job: one msgpack command on a connection. See docs/protocol.md."""

import contextlib
import time
from dataclasses import replace
from typing import Any

import msgspec
import trio
from websockets import ConnectionClosed
from websockets.trio.server import ServerConnection

from ...stream.config.settings import Collection
from ...stream.config.trace_ids import TraceIds
from ...stream.config.values import parse_kinds
from ...stream.model.errors import KinestreamError
from ...stream.runtime.control import Control
from ...stream.runtime.observers import Observers
from ...stream.wire.websocket import Applied, Command, pack
from .messages import RefusedMessage

APPLY_SECONDS = 3.0
_COMMAND_SECONDS = 10.0


def parse_command(data: str | bytes) -> Command:
    try:
        return msgspec.msgpack.decode(data, type=Command)  # type: ignore[arg-type]
    except msgspec.ValidationError as error:
        raise KinestreamError(f"this is no command: {error}") from None
    except (msgspec.DecodeError, TypeError, ValueError):
        raise KinestreamError("a command is a msgpack map") from None


def _given(command: Command, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(command, name)) is not None}


def _requested(command: Command, standing: Collection) -> Collection:
    try:
        kinds = standing.kinds if command.kinds is None else parse_kinds(command.kinds)
    except ValueError as error:
        raise KinestreamError(f"the field 'kinds' {error}") from None
    changes = _given(command, "external_correlation", "shapes", "backlog_mb")
    return replace(standing, kinds=kinds, **changes)


async def serve_control(
    connection: ServerConnection, control: Control, own_ids: TraceIds, observers: Observers
) -> None:
    async def confirm() -> None:
        unanswered = await control.wait_until_applied(APPLY_SECONDS)
        await connection.send(pack(Applied(time.time_ns(), unanswered, **own_ids.ids())))

    async def obey(command: Command) -> None:
        ids = _given(command, "trace_id", "group_trace_id")
        if command.type == "set_ids":
            for name, value in ids.items():
                setattr(own_ids, name, value)
            await confirm()
        elif command.type not in ("pause", "resume", "request"):
            raise KinestreamError("the type of a command is pause, resume, request or set_ids")
        elif not control.has_collectors:
            raise KinestreamError("this agent has no job to change")
        elif command.type == "request":
            collection = _requested(command, control.standing)
            with control.request(command.trace_id or "without an ID", collection):
                observers.tell("stage", name="capture_started", **ids)
                try:
                    await confirm()
                    await connection.wait_closed()  # so a client that dies leaves nothing changed
                finally:
                    observers.tell("stage", name="capture_ended", **ids)
        else:
            control.set_paused(command.type == "pause")
            observers.tell("stage", name="paused" if control.paused else "collecting")
            await confirm()

    with contextlib.suppress(ConnectionClosed, trio.TooSlowError):
        with trio.fail_after(_COMMAND_SECONDS):
            data = await connection.recv()
        try:
            await obey(parse_command(data))
        except KinestreamError as error:
            await connection.send(pack(RefusedMessage(str(error))))
