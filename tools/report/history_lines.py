"""How a report begins: the runs, the trend of step time, and the incidents by time of day."""

import contextlib
import math
from collections.abc import Iterator

import msgspec
from rich.console import Group, RenderableType
from rich.text import Text

from ...stream.analysis.incidents.policy import least_telling_last, policy_of
from ...stream.config.times import period_text, time_text, zone_text
from ...stream.model.incident import ReportedIncident
from ...stream.model.losses import left_out_text
from ...stream.model.text import duration_text, short_label
from ...stream.recording.recording import STORE_STAGES
from ...stream.recording.runs import unfinished_text
from ...stream.results.stacks import RankGroup
from ...stream.results.trend import TrendCell
from .. import terminal
from .documents import ReportDocument, ReportedRun

_RUNS_LISTED = 20
_TREND_ROWS, _BAR_CELLS = 12, 30
_FRAMES_SHOWN = 6


def runs_table(runs: list[ReportedRun]) -> Iterator[RenderableType]:
    rows = [
        [
            str(run.run),
            period_text(run.start_ns, run.end_ns),
            short_label(run.command),
            short_label(run.job),
            run.hosts[0] + (f" and {len(run.hosts) - 1} more" if len(run.hosts) > 1 else ""),
            str(run.ranks),
            duration_text(run.step_times.median_ns) if run.step_times else "-",
        ]
        for run in runs[-_RUNS_LISTED:]
    ]
    if len(runs) > len(rows):
        rows.insert(0, ["…", f"{len(runs) - len(rows):,} earlier runs"])
    headings = ["Run", "Time", "Command", "Job", "Host", "Ranks", "Median step"]
    return terminal.table(headings, rows, names=5)


def source_lines(report: ReportDocument) -> Iterator[Text]:
    for run in report.runs[-_RUNS_LISTED:]:
        if run.unfinished:
            yield terminal.line(unfinished_text(run.run, run.being_recorded), "bold")
    period = period_text(report.start_ns, report.end_ns)
    starts = (run.start_ns for run in report.runs)
    zones = zone_text(report.start_ns, report.end_ns, *starts)
    yield terminal.line(f"This is about {period}. Times are in {zones}.")
    if report.detail != "exact":
        text = "It comes from summaries alone, whose tables are of whole minutes."
        yield terminal.line(text, "bold")


def left_out_lines(report: ReportDocument) -> Iterator[Text]:
    if report.left_out:
        yield terminal.line(left_out_text(report.left_out))
    if any(own.stage not in STORE_STAGES for own in report.left_out):
        text = "The tables lack what was left out. The time between two windows is unknown."
        yield terminal.line(text, "bold")


def trend_table(trend: list[TrendCell]) -> Iterator[RenderableType]:
    cells = [cell for cell in trend if cell.steps]
    if len(cells) < 2:
        return
    size = math.ceil(len(cells) / _TREND_ROWS)
    rows = [cells[at : at + size] for at in range(0, len(cells), size)]
    counts = [sum(cell.steps for cell in row) for row in rows]
    means = [
        sum(cell.steps * (cell.mean_step_ns or 0) for cell in row) / count
        for row, count in zip(rows, counts, strict=True)
    ]
    listed = []
    for at, (row, count, mean_ns) in enumerate(zip(rows, counts, means, strict=True)):
        busy = [cell.busy for cell in row if cell.busy is not None]
        start = time_text(row[0].start_ns, rows[at - 1][0].start_ns if at else None)
        bar = "█" * max(round(_BAR_CELLS * mean_ns / (max(means) or 1)), 1)
        times = map(duration_text, (mean_ns, max(cell.max_step_ns or 0 for cell in row)))
        listed.append([start, bar, *times, f"{count:,}", terminal.share(sum(busy), len(busy))])
    headings = ["Step time from", "", "Mean", "Slowest", "Count", "GPU busy"]
    yield from terminal.table(headings, listed, names=2)


def _alike(incidents: list[ReportedIncident]) -> list[list[ReportedIncident]]:
    """In order of time. Ranks that say the same at one time are one group, unless they hang."""
    replaced = {
        (policy.ends, incident.process, incident.start_ns)
        for incident in incidents
        if (policy := policy_of(incident.type)).replaces_start
    }
    groups: list[list[ReportedIncident]] = []
    latest: dict[str, list[ReportedIncident]] = {}
    for incident in sorted(incidents, key=lambda own: (own.start_ns, own.end_ns)):
        if (incident.type, incident.process, incident.start_ns) in replaced:
            continue
        group = latest.get(key := f"{incident.type} {incident.details.get('cause')}")
        if (
            group
            and all(incident.process != other.process for other in group[-8:])
            and incident.start_ns < group[0].end_ns
            and not policy_of(incident.type).is_listed_by_rank
        ):
            group.append(incident)
        else:
            groups.append([incident])
            latest[key] = groups[-1]
    return groups


def incident_lines(incidents: list[ReportedIncident], most: int) -> Iterator[RenderableType]:
    groups, lines = _alike(incidents), []
    shown = sorted(groups, key=lambda group: least_telling_last(group[0]))[:most]
    for first, *others in sorted(shown, key=lambda group: (group[0].start_ns, group[0].end_ns)):
        line = terminal.incident_line(first)
        if others:
            line.append(f" (and on {len(others)} more rank{'s' if len(others) > 1 else ''})")
        lines.append(Text.assemble(time_text(first.start_ns), "  ", line))
    if (left_out := len(groups) - most) > 0:
        lines.append(terminal.line(f"and {left_out:,} shorter incidents; see --top or --json"))
    if lines:
        yield Group(*lines)


def hang_stacks(incidents: list[ReportedIncident]) -> Iterator[RenderableType]:
    """Where every rank was in the last hang."""
    hangs = [own for own in incidents if own.type == "hang" and own.details.get("ranks")]
    if hang := max(hangs, key=lambda hang: hang.end_ns, default=None):
        # Details are whatever a file has recorded.
        with contextlib.suppress(msgspec.ValidationError):
            groups = msgspec.convert(hang.details["ranks"], list[RankGroup])
            heading = terminal.line(f"In the hang at {time_text(hang.start_ns)}:")
            yield Group(heading, *terminal.stack_lines(groups, _FRAMES_SHOWN))
