"""What stands beside the timeline: the session's state, and the answers for a stretch of it."""

import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict, replace

from ....stream.model.incident import Incident, ReportedIncident
from ....stream.recording.goodput import goodput_of
from ....stream.recording.summary import Summary
from ....stream.results.describe import describe_names, describe_process, describe_time
from ....stream.results.findings import findings_of
from ....stream.results.flame import describe_flame
from ....stream.runtime.status import Status
from ....stream.runtime.usage import resident_bytes
from .. import messages
from .timeline import Timeline
from .track import Track

INCIDENTS_SHOWN = 64
_NAMES, _CAUSES, _JOBS = 30, 6, 4


class OwnCost:
    def __init__(self) -> None:
        self._at = time.monotonic(), time.process_time()
        self._share: float | None = None

    def cpu_share(self, workers_cpu_s: float) -> float | None:
        now, (wall_s, cpu_s) = (time.monotonic(), time.process_time() + workers_cpu_s), self._at
        if now[0] - wall_s >= 2:
            self._at, self._share = now, round((now[1] - cpu_s) / (now[0] - wall_s), 4)
        return self._share


def describe_status(
    status: Status, timeline: Timeline, cost: OwnCost, has_ended: bool, is_paused: bool
) -> messages.StatusMessage:
    tracks, totals = timeline.shown(), status.totals
    living = [track for track in tracks if not track.has_ended]
    hung = [(track.process, track.hang) for track in living if track.hang][:8]
    hangs = [(process, status.answers.as_shown(process, hang)) for process, hang in hung]
    stuck = {process: status.answers.ranks.line(process) for process in status.answers.stuck()[:8]}
    return messages.StatusMessage(
        ended=has_ended,
        paused=is_paused,
        simulated=status.simulated,
        first_ns=min((track.first_ns for track in tracks), default=None),
        now_ns=timeline.now_ns if tracks else None,
        forgotten_ns=timeline.history.forgotten_ns,
        activities=totals.activities,
        gpu_work=totals.gpu_work,
        linked=totals.linked,
        unobserved=totals.unobserved,
        costs=[
            messages.ProcessCost(track.process.key, bill.overhead, bill.coverage)
            for track in tracks
            if (bill := status.bills.get(track.process))
        ],
        dropped=status.ledger.listed(),
        left_out=status.ledger.left_out(),
        lag_ns=round(status.lag_s * 1e9),
        gpu_lag_ns=max((track.process.gpu_lag_ns for track in living), default=0),
        hangs=[
            messages.ShownIncident(*hang[:4], process.key, process.rank, _light(hang))
            for process, hang in hangs
        ],
        stuck=[
            messages.StuckRank(process.key, process.rank, line.label if line else None)
            for process, line in stuck.items()
        ],
        jobs=[job.summary(key) for key, job in status.answers.jobs.items()],
        cpu_share=cost.cpu_share(status.workers.cpu_s),
        memory_bytes=resident_bytes() + status.workers.resident_bytes,
        goodput=goodput_of(status.recording, most_jobs=_JOBS),
    )


def processes(
    timeline: Timeline, stored: Sequence[messages.ShownProcess] = ()
) -> messages.ProcessesMessage:
    """`stored` are those of the stretch in view. Any that memory lacks come first."""
    held = [
        messages.ShownProcess(
            **asdict(describe_process(track.process)),
            devices=sorted(track.devices),
            ended=track.has_ended,
            gpu_status=track.process.gpu_status,
        )
        for track in timeline.shown()
    ]
    keys = {process.key for process in held}
    return messages.ProcessesMessage([own for own in stored if own.key not in keys] + held)


def incidents(status: Status) -> messages.IncidentsMessage:
    latest = list(status.answers.incidents)[-INCIDENTS_SHOWN:]
    return messages.IncidentsMessage([replace(own, details=_light(own)) for own in latest])


def _light(incident: Incident | ReportedIncident) -> dict[str, Any]:
    """Its details without a hang's stacks, which would be sent again and again."""
    return {key: value for key, value in incident.details.items() if key not in ("stacks", "ranks")}


def steps(track: Track) -> messages.StepsMessage:
    listed = [
        messages.ShownStep(
            step.number,
            step.start_ns,
            step.end_ns - step.start_ns,
            step.split.get("busy"),
            step.is_slow,
            step.time_ns,
        )
        for step in track.steps
    ]
    return messages.StepsMessage(track.process.key, listed)


def describe_summary(
    summary: Summary, asked_ns: tuple[int, int], flame: str = ""
) -> messages.SummaryMessage:
    """`flame` is the weight of the first process's flame graph, if that is wanted."""
    tables = {process: own.tables for process, own in summary.processes.items()}
    names = describe_names(list(tables.values()), _NAMES, [process.key for process in tables])
    return messages.SummaryMessage(
        exact=summary.is_exact,
        start_ns=summary.period[0],
        end_ns=summary.period[1],
        findings=findings_of(tables, [job for _, job in summary.jobs], summary.stopped_ns(tables)),
        processes=[describe_time(*own, _CAUSES) for own in summary.processes.items()],
        asked_ns=asked_ns if summary.is_exact else None,
        flame=describe_flame(next(iter(tables.values()), {}), flame) if flame else None,
        **asdict(names),
    )
