"""The plain HTTP routes, which join the port to the other sinks."""

import time
from collections.abc import Callable
from http import HTTPStatus

import msgspec
import trio

from ...sinks.prometheus.sink import CONTENT_TYPE, OPENMETRICS, Metrics
from ...sinks.websocket.access import RefusedError
from ...sinks.websocket.server import Query, Reply, Route
from ...stream.analysis.stacks.recent_stacks import MAX_THREADS
from ...stream.model.process import Process
from ...stream.results.encoding import json_text
from ...stream.results.stacks import JobStacks, RankGroup, Stacks
from ...stream.runtime.control import Control
from ...stream.runtime.status import Status

_STACKS_SECONDS = 5.0
_MOST_GROUPS = 256


def metrics_route(metrics: Metrics, is_catching_up: Callable[[], bool]) -> Route:
    async def scrape(_: Query, accepted: str) -> Reply:
        if is_catching_up():  # or Prometheus would see the counters fall, and count twice
            reason = "the hub is catching up with the totals that it had before its restart"
            raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, reason)
        if "application/openmetrics-text" in accepted:  # only that has exemplars
            return Reply(OPENMETRICS, await metrics.render(is_openmetrics=True))
        return Reply(CONTENT_TYPE, await metrics.render())

    return scrape


def stacks_route(status: Status, control: Control) -> Route:
    known = status.answers.ranks

    def is_fresh(process: Process, asked_ns: int) -> bool:
        return process in known.stacks and known.stacks[process][0].seen_ns >= asked_ns

    async def stacks(_: Query, _accepted: str) -> Reply:
        control.stacks_wanted_ns = asked_ns = time.time_ns()
        # A hub and a replay cannot ask, and answer with the latest that they have.
        with trio.move_on_after(_STACKS_SECONDS):
            while any(own.stack_lag_ns and not is_fresh(own, asked_ns) for own in status.lags_ns):
                await trio.sleep(0.05)
        by_job: dict[str, list[Process]] = {}
        for process in status.lags_ns:
            if not process.helper or is_fresh(process, asked_ns):  # a rank may have had no op yet
                by_job.setdefault(process.job, []).append(process)
        stuck, jobs = set(status.answers.stuck()), []
        for job, ranks in by_job.items():
            groups = known.groups(ranks, stuck, _MOST_GROUPS, MAX_THREADS)
            missing = sorted(process.rank for process in ranks if process not in known.stacks)
            jobs.append(JobStacks(job, msgspec.convert(groups, list[RankGroup]), missing))
        return Reply("application/json", json_text(Stacks(asked_ns, jobs)).encode())

    return stacks
