"""What stands beside the timeline: the session's state, and the answers for a stretch of it."""

import time
from typing import Any

from ...stream.analysis.analyser import tables_between
from ...stream.analysis.plain_data import (
    describe_devices,
    describe_job,
    describe_names,
    describe_process,
    idle_causes,
)
from ...stream.model.digest import CPU
from ...stream.model.rows import Rows
from ...stream.runtime.session import Session
from ...stream.runtime.usage import resident_bytes
from .chapters import Chapter
from .items import overlapping
from .reel import Reel
from .store import Timeline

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


def status(session: Session, timeline: Timeline, cost: OwnCost) -> dict[str, Any]:
    reels, totals = timeline.shown(), session.totals
    living = [reel for reel in reels if not reel.has_ended]
    return {
        "paused": session.control.paused,
        "simulated": session.simulated,
        "first_ns": min((reel.first_ns for reel in reels), default=None),
        "now_ns": timeline.now_ns if reels else None,
        "forgotten_ns": session.history.forgotten_ns,
        "activities": totals.activities,
        "gpu_work": totals.gpu_work,
        "linked": totals.linked,
        "dropped": session.ledger.listed(),
        "lag_ns": round(session.lag_s * 1e9),
        "gpu_lag_ns": max((reel.process.gpu_lag_ns for reel in living), default=0),
        "hangs": [
            {"process": reel.process.key, "rank": reel.process.rank} | hang._asdict()
            for reel in living
            if (hang := reel.chapters.hang)
        ][:8],
        "jobs": [describe_job(key, job) for key, job in session.answers.jobs.items()],
        **cost.read(),
    }


def processes(timeline: Timeline) -> dict[str, Any]:
    listed = [
        describe_process(reel.process)
        | {"devices": sorted(reel.devices), "ended": reel.has_ended}
        | {"gpu_status": reel.process.gpu_status}
        for reel in timeline.shown()
    ]
    return {"processes": listed}


def incidents(session: Session) -> dict[str, Any]:
    return {"incidents": list(session.answers.incidents)[-INCIDENTS_SHOWN:]}


def steps(reel: Reel) -> dict[str, Any]:
    listed = [
        [one.number, one.start_ns, one.end_ns - one.start_ns, one.split.get("busy"), one.is_slow]
        for one in reel.chapters.steps
    ]
    return {"process": reel.process.key, "steps": listed}


def _exact(reel: Reel, from_ns: int, to_ns: int, most: int) -> Chapter | None:
    batches = reel.batches(from_ns, to_ns)
    if None in batches or sum(len(one) for one in batches if one) > 4 * most:
        return None
    parts: list[Rows] = [overlapping(one.rows, from_ns, to_ns) for one in batches if one]
    if sum(map(len, parts)) > most:
        return None
    # As in the digests, a GPU is idle only after its first work, and not after the job's last.
    first_ns, last_ns = reel.work_ns if reel.devices else (reel.first_ns, reel.clock_ns)
    from_ns = max(from_ns, first_ns)
    to_ns = min(to_ns, last_ns if reel.has_ended else reel.clock_ns - reel.process.gpu_lag_ns)
    to_ns = max(to_ns, from_ns)
    parts.append(reel.open_spans)
    return Chapter(
        from_ns, to_ns, tables_between(reel.process, parts, from_ns, to_ns, reel.devices)
    )


def summary(reels: list[Reel], from_ns: int, to_ns: int, is_following: bool) -> dict[str, Any]:
    """At the live edge, only the digests know which GPU work is still to come."""
    chapters, is_exact = {}, True
    for reel in reels:
        found = None
        if (reel.has_ended or not is_following) and not reel.process.origin.is_summarised:
            found = _exact(reel, from_ns, to_ns, EXACT_ROWS // len(reels))
        if found is None and (found := reel.chapters.between(from_ns, to_ns)):
            is_exact = False
        if found:
            chapters[reel.process] = found
    return {
        "exact": is_exact,
        "start_ns": min((one.start_ns for one in chapters.values()), default=from_ns),
        "end_ns": max((one.end_ns for one in chapters.values()), default=to_ns),
        "processes": [
            describe_process(process)
            | {"devices": describe_devices(one.tables, _CAUSES)}
            | {"main_thread": idle_causes(one.tables.get(("idle", CPU)), _CAUSES)}
            for process, one in chapters.items()
        ],
        **describe_names([one.tables for one in chapters.values()], _NAMES),
    }
