"""Why a job has stopped, which a report says before all else."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from ...stream.config.times import time_text
from ...stream.model.ending import STOPS
from ...stream.model.incident import ReportedIncident
from ...stream.model.metadata import whole
from .. import terminal

_SHOWN = 5


def stops_among(incidents: list[ReportedIncident]) -> list[ReportedIncident]:
    """The latest crashes, and the hangs that were never over and that no crash tells of."""
    crashes = [own for own in incidents if own.type == "crash"]
    ends = [own for own in incidents if own.type == "hang_ended"]

    def is_left(hang: ReportedIncident) -> bool:
        is_over = any(end.process == hang.process and end.end_ns > hang.start_ns for end in ends)
        return not is_over and not any(_follows(crash, hang) for crash in crashes)

    hangs = [own for own in incidents if own.type == "hang"][-4 * _SHOWN :]
    return sorted([*crashes, *filter(is_left, hangs)], key=lambda own: own.end_ns)[-_SHOWN:]


def _follows(crash: ReportedIncident, hang: ReportedIncident) -> bool:
    hung_ns = whole(crash.details, "hung_ns")
    is_then = crash.end_ns - hung_ns <= hang.end_ns and hang.start_ns <= crash.end_ns
    return is_then and crash.details.get("culprits") == hang.details.get("culprits")


def stop_lines(stops: list[ReportedIncident]) -> Iterator[RenderableType]:
    """Where each host has had an agent of its own, the one that knows the culprit comes first."""
    lines = []
    for stop in sorted(stops, key=lambda own: not own.details.get("culprits")):
        title = "Stopped" if str(stop.details.get("cause")) in STOPS else stop.type.capitalize()
        text = stop.text if stop.type == "crash" else str(stop.details.get("verdict") or stop.text)
        lines.append(terminal.line(f"{title} at {time_text(stop.start_ns)}: {text}", "bold red"))
    if lines:
        yield Group(*lines)
