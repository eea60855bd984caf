"""What stands beside the timeline: the session's state, and the answers for a stretch of it."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from ....stream.analysis.findings import findings_of
from ....stream.analysis.flame import describe_flame
from ....stream.analysis.plain_data import (
    describe_job,
    describe_names,
    describe_process,
    describe_time,
)
from ....stream.analysis.stragglers import WINDOW_NS, Job
from ....stream.analysis.stretch import tables_between
from ....stream.analysis.trend import step_figures
from ....stream.model.process import Process
from ....stream.model.rows import Rows
from ....stream.runtime.status import Status
from ....stream.runtime.usage import resident_bytes
from ....stream.wire.store.summaries import as_minutes, stored_steps
from .digest_history import Period
from .items import overlapping
from .timeline import Timeline
from .track import Track

EXACT_ROWS = 150_000  # a summary of more comes from the digests
INCIDENTS_SHOWN = 64
_NAMES, _CAUSES = 30, 6


class OwnCost:
    def __init__(self) -> None:
        self._at = time.monotonic(), time.process_time()
        self._share: float | None = None

    def read(self) -> dict[str, Any]:
        now, (wall_s, cpu_s) = (time.monotonic(), time.process_time()), self._at
        if now[0] - wall_s >= 2:
            self._at, self._share = now, round((now[1] - cpu_s) / (now[0] - wall_s), 4)
        return {"cpu_share": self._share, "memory_bytes": resident_bytes()}


def describe_status(status: Status, timeline: Timeline, cost: OwnCost) -> dict[str, Any]:
    tracks, totals = timeline.shown(), status.totals
    living = [track for track in tracks if not track.has_ended]
    return {
        "simulated": status.simulated,
        "first_ns": min((track.first_ns for track in tracks), default=None),
        "now_ns": timeline.now_ns if tracks else None,
        "forgotten_ns": timeline.history.forgotten_ns,
        "activities": totals.activities,
        "gpu_work": totals.gpu_work,
        "linked": totals.linked,
        "unobserved": totals.unobserved,
        "costs": [
            {"process": track.process.key, "overhead": bill.overhead, "op_coverage": bill.coverage}
            for track in tracks
            if (bill := status.bills.get(track.process))
        ],
        "dropped": status.ledger.listed(),
        "lag_ns": round(status.lag_s * 1e9),
        "gpu_lag_ns": max((track.process.gpu_lag_ns for track in living), default=0),
        "hangs": [
            {"process": track.process.key, "rank": track.process.rank} | _light(hang._asdict())
            for track in living
            if (hang := track.digests.hang)
        ][:8],
        "stuck": [
            {"process": one.key, "rank": one.rank, "line": line.label if line else None}
            for one in status.answers.stuck()[:8]
            for line in [status.answers.ranks.line(one)]
        ],
        "jobs": [
            describe_job(key, job) | {"has_suspect": job.has_suspect}
            for key, job in status.answers.jobs.items()
        ],
        **cost.read(),
    }


def processes(timeline: Timeline, stored: Sequence[dict[str, Any]] = ()) -> dict[str, Any]:
    """`stored` are those of the stretch in view. Any that memory lacks come first."""
    listed = [
        describe_process(track.process)
        | {"devices": sorted(track.devices), "ended": track.has_ended}
        | {"gpu_status": track.process.gpu_status}
        for track in timeline.shown()
    ]
    keys = {one["key"] for one in listed}
    return {"processes": [*(one for one in stored if one["key"] not in keys), *listed]}


def incidents(status: Status) -> dict[str, Any]:
    return {"incidents": list(map(_light, list(status.answers.incidents)[-INCIDENTS_SHOWN:]))}


def _light(incident: dict[str, Any]) -> dict[str, Any]:
    """Without a hang's stacks, which would be sent again and again."""
    kept = {key: one for key, one in incident["details"].items() if key not in ("stacks", "ranks")}
    return incident | {"details": kept}


def steps(track: Track) -> dict[str, Any]:
    listed = [
        [
            one.number,
            one.start_ns,
            one.end_ns - one.start_ns,
            one.split.get("busy"),
            one.is_slow,
            one.time_ns,
        ]
        for one in track.digests.steps
    ]
    return {"process": track.process.key, "steps": listed}


def _exact(track: Track, from_ns: int, to_ns: int, most: int) -> Period | None:
    batches = track.batches(from_ns, to_ns)
    if None in batches or sum(len(one) for one in batches if one) > 4 * most:
        return None
    parts: list[Rows] = [overlapping(one.rows, from_ns, to_ns) for one in batches if one]
    if sum(map(len, parts)) > most:
        return None
    from_ns, to_ns = track.accounted(from_ns, to_ns)
    parts.append(track.open_spans)
    tables = tables_between(track.process, parts, from_ns, to_ns, track.devices, losses=track.gaps)
    return Period(from_ns, to_ns, tables)


def summary(
    tracks: list[Track],
    from_ns: int,
    to_ns: int,
    is_following: bool,
    flame: str = "",
    jobs: Mapping[str, Job] | None = None,
) -> dict[str, Any]:
    """The answers for a stretch. Near the present it sums digests, since kernels come late."""
    periods, is_exact = {}, True
    for track in tracks:
        found = None
        if (track.has_ended or not is_following) and not track.process.origin.is_summarised:
            found = _exact(track, from_ns, to_ns, EXACT_ROWS // len(tracks))
        if found is None and (found := track.digests.between(from_ns, to_ns)):
            is_exact = False
        if found:
            periods[track.process] = found
    # A verdict on stragglers is about the job's last minute.
    recent = {one.process.job for one in tracks if to_ns > one.clock_ns - WINDOW_NS}
    judged = [describe_job(key, job) for key, job in (jobs or {}).items() if key in recent]
    described = describe_summary(periods, from_ns, to_ns, is_exact, flame, judged)
    for own, track in zip(
        described["processes"], (one for one in tracks if one.process in periods), strict=True
    ):
        own["step_times"] = step_figures(
            as_minutes(stored_steps(track.digests.latest_steps(from_ns, to_ns)))
        )
    return described


def describe_summary(
    periods: dict[Process, Period],
    from_ns: int,
    to_ns: int,
    is_exact: bool,
    flame: str = "",
    jobs: Sequence[dict[str, Any]] = (),
) -> dict[str, Any]:
    """`flame` is the weight of the first process's flame graph, if that is wanted."""
    first = next((one.tables for one in periods.values()), {})
    return {
        **({"flame": describe_flame(first, flame)} if flame else {}),
        "exact": is_exact,
        **({"asked_ns": [from_ns, to_ns]} if is_exact else {}),
        "findings": findings_of({process: one.tables for process, one in periods.items()}, jobs),
        "start_ns": min((one.start_ns for one in periods.values()), default=from_ns),
        "end_ns": max((one.end_ns for one in periods.values()), default=to_ns),
        "processes": [
            describe_process(process) | describe_time(one.tables, _CAUSES) | _lines_apart(one)
            for process, one in periods.items()
        ],
        **describe_names(
            [one.tables for one in periods.values()], _NAMES, [one.key for one in periods]
        ),
    }


def _lines_apart(period: Period) -> dict[str, Any]:
    """The stretch of the lines, unless it is about that of the rest."""
    start_ns, end_ns = period.lines_ns or period[:2]
    off_ns = abs(start_ns - period.start_ns) + abs(end_ns - period.end_ns)
    return {"lines_ns": [start_ns, end_ns]} if 4 * off_ns > period.end_ns - period.start_ns else {}
