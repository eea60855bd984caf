"""The route that saves a stretch: from memory, and from the store what memory has let go."""

import math
from http import HTTPStatus

import trio

from ...sinks.chrome.excerpt import MAX_PROCESSES, excerpt
from ...sinks.websocket.access import RefusedError
from ...sinks.websocket.past import PastReader
from ...sinks.websocket.server import GZIP, Query, Reply, Route
from ...sinks.websocket.view_requests import RequestError, whole_number
from ...stream.config.trace_ids import TraceIds
from ...stream.model.errors import KinestreamError
from ...stream.model.rows import FOREVER, Period
from ...stream.recording.excerpts import Excerpt, excerpts_of, for_one_file
from ...stream.recording.memory import MemoryRecording
from ...stream.recording.selection import between

MISSING = "Kinestream-Missing-Ns"  # the header: how much of the stretch the file lacks


def download_route(memory: MemoryRecording, past: PastReader | None, ids: TraceIds) -> Route:
    downloading = trio.Lock()

    async def download(query: Query, _accepted: str) -> Reply:
        try:
            from_ns, to_ns = (
                whole_number(query.get(key, [""])[-1], key) for key in ("start_ns", "end_ns")
            )
        except RequestError as error:
            raise RefusedError(HTTPStatus.BAD_REQUEST, str(error)) from None
        if downloading.locked():
            raise RefusedError(HTTPStatus.TOO_MANY_REQUESTS, "another download is being made")
        async with downloading:
            parts = await _gather(memory, past, (from_ns, to_ns))
            missing_ns = max((part.missing_ns for part in parts), default=0)
            parts = for_one_file(parts)
            if len(parts) > MAX_PROCESSES:
                reason = (
                    f"one file holds at most {MAX_PROCESSES} processes; use `kinestream export`"
                )
                raise RefusedError(HTTPStatus.BAD_REQUEST, reason)
            if not parts:
                raise RefusedError(HTTPStatus.NOT_FOUND, "no activities of that time are held")
            own_ids = {} if memory.processes() else parts[0].batch.process.trace_ids
            body = await trio.to_thread.run_sync(excerpt, parts, ids.ids() | own_ids)
            return Reply(GZIP, body, {MISSING: str(missing_ns)})

    return download


def _held(memory: MemoryRecording, period: Period) -> list[Excerpt]:
    selection = between(memory.processes(), period, lambda _: True)
    return excerpts_of(memory, selection, math.inf) if selection.periods else []


async def _gather(
    memory: MemoryRecording, past: PastReader | None, period: Period
) -> list[Excerpt]:
    parts = await trio.to_thread.run_sync(_held, memory.snapshot(), period)
    held = {part.batch.process.key: part for part in parts}
    whole = {key for key, part in held.items() if not part.missing}
    began_ns = min((recorded.start_ns for recorded in memory.processes()), default=FOREVER)
    if not past or (period[0] >= began_ns and len(whole) == len(held)):
        return parts
    try:
        stored = await past.excerpts(period, whole)
    except KinestreamError as error:
        raise RefusedError(HTTPStatus.BAD_REQUEST, str(error)) from None
    for part in stored:
        key = part.batch.process.key
        held[key] = held[key].after(part) if key in held else part
    return [*held.values()]
