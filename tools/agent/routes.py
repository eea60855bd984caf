"""The plain HTTP routes, which join the port to the other sinks."""

from collections.abc import Callable
from http import HTTPStatus

import trio

from ...sinks.chrome.excerpt import MAX_PROCESSES, excerpt
from ...sinks.prometheus.sink import CONTENT_TYPE, Metrics
from ...sinks.websocket.access import RefusedError
from ...sinks.websocket.past import PastReader
from ...sinks.websocket.server import GZIP, Query, Route
from ...sinks.websocket.timeline.timeline import Timeline
from ...sinks.websocket.view_requests import RequestError, whole_number
from ...stream.config.trace_ids import TraceIds
from ...stream.model.errors import KinestreamError


def metrics_route(metrics: Metrics, is_catching_up: Callable[[], bool]) -> Route:
    async def scrape(_: Query) -> tuple[str, bytes]:
        if is_catching_up():  # or Prometheus would see the counters fall, and count twice
            reason = "the hub is catching up with the totals that it had before its restart"
            raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, reason)
        return CONTENT_TYPE, await metrics.render()

    return scrape


def download_route(timeline: Timeline, past: PastReader | None, ids: TraceIds) -> Route:
    downloading = trio.Lock()

    async def download(query: Query) -> tuple[str, bytes]:
        try:
            bounds = [whole_number(query.get(key, [""])[-1], key) for key in ("start_ns", "end_ns")]
        except RequestError as error:
            raise RefusedError(HTTPStatus.BAD_REQUEST, str(error)) from None
        if downloading.locked():
            raise RefusedError(HTTPStatus.TOO_MANY_REQUESTS, "another download is being made")
        async with downloading:
            timeline.flush()
            batches = timeline.excerpt(*bounds)
            if len(batches) > MAX_PROCESSES:
                reason = f"one file holds at most {MAX_PROCESSES} processes; use the trace files"
                raise RefusedError(HTTPStatus.BAD_REQUEST, reason)
            if past and not any(map(len, batches)):
                try:
                    if stored := await past.excerpt(*bounds):
                        return GZIP, stored
                except KinestreamError as error:
                    raise RefusedError(HTTPStatus.BAD_REQUEST, str(error)) from None
            if not batches:
                reason = "the agent holds no activities of that time; the trace files may"
                raise RefusedError(HTTPStatus.NOT_FOUND, reason)
            return GZIP, await trio.to_thread.run_sync(excerpt, batches, ids.ids())

    return download
