"""A diff as lines and tables."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from ...stream.config.times import period_text
from ...stream.model.text import duration_text
from .. import terminal
from .changes import COMPARED, Change, Diff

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
    "phases": "phase",
    "causes": "cause",
    "lines": "line of code (estimate)",
    "annotations": "annotation",
    "kernels": "kernel",
}
_HEADINGS = ["Before", "After", "Change", ""]


def _cells(change: Change) -> list[str]:
    times = duration_text(change.before_ns), duration_text(change.after_ns)
    signed = ("+" if change.change_ns > 0 else "") + duration_text(change.change_ns)
    percent = "new" if change.percent is None else f"{change.percent:+.1f}%"
    return [*times, signed, "" if change.rest else percent]


def verdict_lines(diff: Diff) -> list[RenderableType]:
    said = [f"Not comparable: {obstacle.text}" for obstacle in diff.not_comparable] or [
        f"{_TOTALS[name]} grew by more than {diff.fail_over:g}%" for name in diff.exceeded
    ]
    lines = [terminal.line(text, "bold red") for text in said]
    if diff.verdict == "pass":
        lines.append(terminal.line(f"Nothing grew by more than {diff.fail_over:g}%", "bold"))
    return [*lines, *map(terminal.line, diff.notes or ())]


def diff_parts(diff: Diff) -> Iterator[RenderableType]:
    sides = (
        f"{name}: {period_text(side.start_ns, side.end_ns)} {side.zone}"
        + ("" if side.detail == "exact" else ", from summaries alone")
        for name, side in zip(("Before", "After"), diff.sides, strict=True)
    )
    yield Group(*map(terminal.line, sides))
    yield terminal.line(
        f"Per step and rank, from {diff.steps[0]:,} steps before and {diff.steps[1]:,} after"
        if diff.per_step
        else "Whole traces per rank, since at least one has no steps"
    )
    yield from terminal.estimate_lines(*diff.op_coverage or ())
    totals = diff.totals | (diff.tail or {})
    rows = ([words, *_cells(totals[name])] for name, words in _TOTALS.items() if name in totals)
    yield from terminal.table(["", *_HEADINGS], rows)
    for view, changes in diff.breakdown.items():
        if not all(change.rest for change in changes):
            heading = f"{_TOTALS['mean_step' if diff.per_step else 'period']} by {_VIEWS[view]}"
            rows = ([change.label or "", *_cells(change)] for change in changes)
            yield from terminal.table([heading, *_HEADINGS], rows)
    for percentile in ("p50", "p99"):
        rows = (
            [span.label, *_cells(change), f"{span.before_count:,} > {span.after_count:,}"]
            for span in diff.spans
            if (change := getattr(span, percentile)).change_ns
        )
        yield from terminal.table([f"Span, {percentile}", *_HEADINGS, "Count"], rows)
    for table in COMPARED:
        rows = (
            [row.label or "", *_cells(row), f"{row.before_count:g} > {row.after_count:g}"]
            for row in diff.rows(table)
        )
        heading = terminal.heading_of(table, diff.op_coverage is not None)
        yield from terminal.table([heading, *_HEADINGS, "Calls"], rows)
