"""What stands beside the timeline: the session's state, and the answers for a stretch of it."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec

from ....stream.recording.summary import Summary
from ....stream.results.describe import describe_names, describe_process, describe_time
from ....stream.results.findings import findings_of
from ....stream.results.flame import describe_flame
from ....stream.results.trend import step_figures
from ....stream.runtime.status import Status
from ....stream.runtime.usage import resident_bytes
from .timeline import Timeline
from .track import Track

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
            if (hang := track.hang)
        ][:8],
        "stuck": [
            {"process": one.key, "rank": one.rank, "line": line.label if line else None}
            for one in status.answers.stuck()[:8]
            for line in [status.answers.ranks.line(one)]
        ],
        "jobs": [job.summary(key) for key, job in status.answers.jobs.items()],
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
    return {
        "incidents": [
            _light(msgspec.to_builtins(one))
            for one in list(status.answers.incidents)[-INCIDENTS_SHOWN:]
        ]
    }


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
        for one in track.steps
    ]
    return {"process": track.process.key, "steps": listed}


def describe_summary(
    summary: Summary, asked_ns: tuple[int, int], flame: str = ""
) -> dict[str, Any]:
    """`flame` is the weight of the first process's flame graph, if that is wanted."""
    tables = {process: own.tables for process, own in summary.processes.items()}
    return {
        **({"flame": describe_flame(next(iter(tables.values()), {}), flame)} if flame else {}),
        "exact": summary.is_exact,
        **({"asked_ns": asked_ns} if summary.is_exact else {}),
        "findings": findings_of(tables, [job for _, job in summary.jobs]),
        "start_ns": summary.period[0],
        "end_ns": summary.period[1],
        "processes": [
            describe_process(process)
            | describe_time(own.tables, _CAUSES)
            | {"step_times": step_figures(own.periods)}
            | ({"lines_ns": own.lines_ns} if own.lines_ns else {})
            for process, own in summary.processes.items()
        ],
        **describe_names(list(tables.values()), _NAMES, [process.key for process in tables]),
    }
