"""The plain HTTP routes, which join the port to the other sinks."""

from collections.abc import Callable
from http import HTTPStatus

import trio

from ...sinks.chrome.excerpt import MAX_PROCESSES, excerpt
from ...sinks.prometheus.sink import CONTENT_TYPE, Metrics
from ...sinks.websocket.access import RefusedError
from ...sinks.websocket.server import GZIP, Query, Route
from ...sinks.websocket.timeline.timeline import Timeline
from ...sinks.websocket.view_requests import RequestError, whole_number
from ...stream.config.trace_ids import TraceIds


def plain_routes(
    timeline: Timeline, metrics: Metrics, ids: TraceIds, is_catching_up: Callable[[], bool]
) -> dict[str, Route]:
    downloading = trio.Lock()

    async def scrape(_: Query) -> tuple[str, bytes]:
        if is_catching_up():  # or Prometheus would see the counters fall, and count twice
            reason = "the hub is catching up with the totals that it had before its restart"
            raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, reason)
        return CONTENT_TYPE, await metrics.render()

    async def download(query: Query) -> tuple[str, bytes]:
        try:
            bounds = [whole_number(query.get(key, [""])[-1], key) for key in ("start_ns", "end_ns")]
        except RequestError as error:
            raise RefusedError(HTTPStatus.BAD_REQUEST, str(error)) from None
        if downloading.locked():
            raise RefusedError(HTTPStatus.TOO_MANY_REQUESTS, "another download is being made")
        async with downloading:
            timeline.flush()
            if not (batches := timeline.excerpt(*bounds)):
                reason = "the agent holds no activities of that time; the trace files may"
                raise RefusedError(HTTPStatus.NOT_FOUND, reason)
            if len(batches) > MAX_PROCESSES:
                reason = f"one file holds at most {MAX_PROCESSES} processes; use the trace files"
                raise RefusedError(HTTPStatus.BAD_REQUEST, reason)
            return GZIP, await trio.to_thread.run_sync(excerpt, batches, ids.ids())

    return {"/metrics": scrape, "/trace": download}
