"""How a report begins: the runs, the trend of step time, and the incidents by time of day."""

import contextlib
from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from ...stream.analysis.incidents.policy import policy_of
from ...stream.config.times import period_text, time_text
from ...stream.model.text import duration_text, short_label
from ...stream.recording.runs import unfinished_text
from .. import terminal

_RUNS_LISTED = 20
_TREND_ROWS, _BAR_CELLS = 12, 30
_FRAMES_SHOWN = 6


def runs_table(runs: list[dict[str, Any]]) -> RenderableType:
    rows = [
        [
            str(run["run"]),
            period_text(run["start_ns"], run["end_ns"]),
            short_label(run["command"]),
            short_label(run["job"]),
            run["hosts"][0] + f" and {len(run['hosts']) - 1} more" * (len(run["hosts"]) > 1),
            str(run["ranks"]),
            duration_text(run["step_times"]["median_ns"]) if run["step_times"] else "-",
        ]
        for run in runs[-_RUNS_LISTED:]
    ]
    earlier = [["…", f"{len(runs) - len(rows):,} earlier runs"]] * (len(runs) > len(rows))
    headings = ["Run", "Time", "Command", "Job", "Host", "Ranks", "Median step"]
    return terminal.table(headings, earlier + rows, names=5)


def unfinished_lines(runs: list[dict[str, Any]]) -> Iterator[Text]:
    for run in runs[-_RUNS_LISTED:]:
        if run["unfinished"]:
            yield terminal.line(unfinished_text(run["run"], run["being_recorded"]), "bold")


def source_lines(document: dict[str, Any]) -> Iterator[Text]:
    period = period_text(document["start_ns"], document["end_ns"])
    yield terminal.line(f"This is about {period}. Times are in {document['zone']}.")
    if document["detail"] != "exact":
        text = "It comes from summaries alone, whose tables are of whole minutes."
        yield terminal.line(text, "bold")


def trend_lines(run: dict[str, Any]) -> Iterator[RenderableType]:
    cells = [one for one in run["trend"] if one["steps"]]
    size = -(-len(cells) // _TREND_ROWS)
    rows = [cells[at : at + size] for at in range(0, len(cells), size or 1)]
    if len(rows) < 2:
        return
    counts = [sum(one["steps"] for one in row) for row in rows]
    means = [
        sum(one["steps"] * one["mean_step_ns"] for one in row) / count
        for row, count in zip(rows, counts, strict=True)
    ]
    listed = []
    for at, (row, count, mean_ns) in enumerate(zip(rows, counts, means, strict=True)):
        busy = [one["busy"] for one in row if one["busy"] is not None]
        listed.append(
            [
                time_text(row[0]["start_ns"], rows[at - 1][0]["start_ns"] if at else None),
                "█" * max(round(_BAR_CELLS * mean_ns / (max(means) or 1)), 1),
                duration_text(mean_ns),
                duration_text(max(one["max_step_ns"] or 0 for one in row)),
                f"{count:,}",
                terminal.share(sum(busy), len(busy)),
            ]
        )
    headings = ["Step time from", "", "Mean", "Slowest", "Count", "GPU busy"]
    yield terminal.table(headings, listed, names=2)


def incident_lines(incidents: list[dict[str, Any]], most: int) -> Iterator[RenderableType]:
    """Ranks that say the same at one time share a line. If they are many, slow steps give way."""
    replaced = {
        (policy.ends, one["process"], one["start_ns"])
        for one in incidents
        if (policy := policy_of(one["type"])).replaces_start
    }
    alike: list[list[dict[str, Any]]] = []
    latest: dict[str, list[dict[str, Any]]] = {}
    for one in sorted(incidents, key=lambda one: (one["start_ns"], one["end_ns"])):
        if (one["type"], one["process"], one["start_ns"]) in replaced:
            continue
        group = latest.get(key := f"{one['type']} {one['details'].get('cause')}")
        is_new_rank = group and all(one["process"] != other["process"] for other in group[-8:])
        if (
            group
            and is_new_rank
            and one["start_ns"] < group[0]["end_ns"]
            and not policy_of(one["type"]).is_listed_by_rank
        ):
            group.append(one)
        else:
            alike.append([one])
            latest[key] = alike[-1]
    by_weight = sorted(
        alike,
        key=lambda group: (
            not policy_of(group[0]["type"]).is_grave,
            group[0]["start_ns"] - group[0]["end_ns"],
        ),
    )
    shown = sorted(by_weight[:most], key=lambda group: (group[0]["start_ns"], group[0]["end_ns"]))
    lines = []
    for first, *others in shown:
        line = terminal.incident_line(first)
        if others:
            line.append(f" (and on {len(others)} more rank{'s' * (len(others) > 1)})")
        lines.append(Text.assemble(time_text(first["start_ns"]), "  ", line))
    if len(alike) > most:
        lines.append(
            terminal.line(f"and {len(alike) - most:,} shorter incidents; see --top or --json")
        )
    if lines:
        yield Group(*lines)


def hang_stacks(incidents: list[dict[str, Any]]) -> Iterator[RenderableType]:
    """Where every rank was in the last hang."""
    hangs = [one for one in incidents if one["type"] == "hang" and one["details"].get("ranks")]
    if hang := max(hangs, key=lambda one: one["end_ns"], default=None):
        # Details are whatever a file has recorded.
        with contextlib.suppress(KeyError, TypeError, IndexError):
            lines = [*terminal.stack_lines(hang["details"]["ranks"], _FRAMES_SHOWN)]
            yield Group(terminal.line(f"In the hang at {time_text(hang['start_ns'])}:"), *lines)
