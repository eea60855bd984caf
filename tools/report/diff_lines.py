"""A diff as lines and tables."""

from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType

from ...stream.config.times import period_text
from ...stream.model.text import duration_text
from .. import terminal
from .comparison import COMPARED

_TOTALS = {
    "step": "Median step",
    "mean_step": "Mean step",
    "p99": "99th percentile of steps",
    "max": "Slowest step",
    "period": "Whole time",
    "gpu": "GPU time",
    "cpu_ops": "Time in ops",
}
_VIEWS = {
    "causes": "cause",
    "lines": "line of code (estimate)",
    "annotations": "annotation",
    "kernels": "kernel",
}
_HEADINGS = ["Before", "After", "Change", ""]


def _cells(row: dict[str, Any]) -> list[str]:
    before, after, change = (
        duration_text(row[f"{key}_ns"]) for key in ("before", "after", "change")
    )
    percent = "new" if row["percent"] is None else f"{row['percent']:+.1f}%"
    return [before, after, "+" * (row["change_ns"] > 0) + change, "" if "rest" in row else percent]


def verdict_lines(document: dict[str, Any]) -> list[RenderableType]:
    said = [f"Not comparable: {one['text']}" for one in document["not_comparable"]] or [
        f"{_TOTALS[name]} grew by more than {document['fail_over']:g}%"
        for name in document["exceeded"]
    ]
    lines = [terminal.line(text, "bold red") for text in said]
    if document["verdict"] == "pass":
        lines.append(terminal.line(f"Nothing grew by more than {document['fail_over']:g}%", "bold"))
    return [*lines, *map(terminal.line, document.get("notes", ()))]


def diff_parts(document: dict[str, Any]) -> Iterator[RenderableType]:
    before, after = document["steps"]
    sides = (
        f"{name}: {period_text(side['start_ns'], side['end_ns'])} {side['zone']}"
        + ", from summaries alone" * (side["detail"] != "exact")
        for name, side in zip(("Before", "After"), document["sides"], strict=True)
    )
    yield Group(*map(terminal.line, sides))
    yield terminal.line(
        f"Per step and rank, from {before:,} steps before and {after:,} after"
        if document["per_step"]
        else "Whole traces per rank, since at least one has no steps"
    )
    yield from terminal.estimate_lines(*document.get("op_coverage", ()))
    totals = document["totals"] | document.get("tail", {})
    rows = [[words, *_cells(totals[name])] for name, words in _TOTALS.items() if name in totals]
    yield terminal.table(["", *_HEADINGS], rows)
    yield from _tables(document)


def _tables(document: dict[str, Any]) -> Iterator[RenderableType]:
    for view, rows in document["breakdown"].items():
        heading = f"{_TOTALS['mean_step' if document['per_step'] else 'period']} by {_VIEWS[view]}"
        if any("rest" not in row for row in rows):
            yield terminal.table(
                [heading, *_HEADINGS], ([one["label"], *_cells(one)] for one in rows)
            )
    for key in ("p50", "p99"):
        if not (spans := [one for one in document["spans"] if one[key]["change_ns"]]):
            continue
        yield terminal.table(
            [f"Span, {key}", *_HEADINGS, "Count"],
            (
                [
                    one["label"],
                    *_cells(one[key]),
                    f"{one['before_count']:,} > {one['after_count']:,}",
                ]
                for one in spans
            ),
        )
    for table in filter(document.get, COMPARED):
        yield terminal.table(
            [terminal.heading_of(table, "op_coverage" in document), *_HEADINGS, "Calls"],
            (
                [one["label"], *_cells(one), f"{one['before_count']:g} > {one['after_count']:g}"]
                for one in document[table]
            ),
        )
