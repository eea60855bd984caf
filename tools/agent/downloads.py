"""The route that saves a stretch: from memory, and from the store what memory has let go."""

from dataclasses import replace
from http import HTTPStatus

import trio

from ...sinks.chrome.excerpt import MAX_PROCESSES, excerpt
from ...sinks.websocket.access import RefusedError
from ...sinks.websocket.past import PastReader
from ...sinks.websocket.server import GZIP, Query, Reply, Route
from ...sinks.websocket.timeline.excerpts import Excerpt, excerpts_of
from ...sinks.websocket.timeline.timeline import Timeline
from ...sinks.websocket.view_requests import RequestError, whole_number
from ...stream.config.trace_ids import TraceIds
from ...stream.model.errors import KinestreamError
from ...stream.model.losses import UNCOUNTED, Loss

MISSING = "Kinestream-Missing-Ns"  # the header: how much of the stretch the file lacks


def download_route(timeline: Timeline, past: PastReader | None, ids: TraceIds) -> Route:
    downloading = trio.Lock()

    async def download(query: Query, _accepted: str) -> Reply:
        try:
            bounds = [whole_number(query.get(key, [""])[-1], key) for key in ("start_ns", "end_ns")]
        except RequestError as error:
            raise RefusedError(HTTPStatus.BAD_REQUEST, str(error)) from None
        if downloading.locked():
            raise RefusedError(HTTPStatus.TOO_MANY_REQUESTS, "another download is being made")
        async with downloading:
            timeline.flush()
            parts = await _gather(timeline, past, *bounds)
            missing_ns = max((one.missing_ns for one in parts), default=0)
            parts = [one for one in parts if len(one.batch) or len(one.batch.open_spans)]
            if len(parts) > MAX_PROCESSES:
                reason = (
                    f"one file holds at most {MAX_PROCESSES} processes; use `kinestream export`"
                )
                raise RefusedError(HTTPStatus.BAD_REQUEST, reason)
            if not parts:
                raise RefusedError(HTTPStatus.NOT_FOUND, "no activities of that time are held")
            batches = [replace(one.batch, losses=_losses_of(one)) for one in parts]
            periods = {one.batch.process: one.period for one in parts if not one.missing}
            own_ids = parts[0].batch.process.trace_ids if not timeline.tracks else {}
            body = await trio.to_thread.run_sync(excerpt, batches, ids.ids() | own_ids, periods)
            return Reply(GZIP, body, {MISSING: str(missing_ns)})

    return download


async def _gather(
    timeline: Timeline, past: PastReader | None, from_ns: int, to_ns: int
) -> list[Excerpt]:
    held = {one.batch.process.key: one for one in excerpts_of(timeline, from_ns, to_ns)}
    began_ns = min((track.first_ns for track in timeline.shown()), default=to_ns + 1)
    if not past or not (from_ns < began_ns or any(one.missing for one in held.values())):
        return [*held.values()]
    until = {key: one.missing[-1][1] if one.missing else None for key, one in held.items()}
    try:
        stored = await past.excerpts(from_ns, to_ns, until)
    except KinestreamError as error:
        raise RefusedError(HTTPStatus.BAD_REQUEST, str(error)) from None
    for one in stored:
        key = one.batch.process.key
        held[key] = held[key].after(one) if key in held else one
    return [*held.values()]


def _losses_of(part: Excerpt) -> tuple[Loss, ...]:
    """So that a report on the file does not take what is missing for idle time."""
    gone = (Loss("download", "no_longer_held", UNCOUNTED, *period) for period in part.missing)
    return (*part.batch.losses, *gone)
