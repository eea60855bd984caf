"""Step time and GPU use over time, from periods that are single steps or whole minutes."""

import numpy as np

from ..columns.table import Table
from ..model.digest import PHASES
from ..model.tally import sum_by
from .records import Record, StepFigures


class TrendCell(Record):
    start_ns: int
    end_ns: int
    steps: int
    mean_step_ns: int | None
    max_step_ns: int | None
    busy: float | None


def _median_ns(periods: Table, column: str) -> int:
    order = periods[column].argsort(kind="stable")
    reach = periods["steps"].take(order).cumsum()
    middles = reach.searchsorted([(reach[-1] + 1) // 2, reach[-1] // 2 + 1])
    return int(periods[column].take(order.take(middles)).sum()) // 2


def step_figures(periods: Table) -> StepFigures:
    """From minutes, the median is that of their medians."""
    periods = periods.where(periods["steps"] > 0)
    if not len(periods):
        return StepFigures()
    median_ns = _median_ns(periods, "step_median_ns")
    phases = {phase: int(np.maximum(periods[f"{phase}_ns"], 0).sum()) for phase in PHASES}
    return StepFigures(
        count=int(periods["steps"].sum()),
        median_ns=median_ns,
        host_median_ns=_median_ns(periods, "host_median_ns"),
        gpu_pace_median_ns=median_ns if periods["busy_ns"].any() else None,
        max_ns=int(periods["step_max_ns"].max()),
        busy_ns=int(periods["busy_ns"].sum()),
        idle_ns=int(periods["idle_ns"].sum()),
        exposed_communication_ns=int(periods["exposed_communication_ns"].sum()),
        phases_ns=phases if any(phases.values()) else None,
    )


def trend(periods: Table, from_ns: int, to_ns: int, cells: int) -> list[TrendCell]:
    """Up to that many equal stretches. One in which no period has its middle is left out."""
    if not len(periods):
        return []
    starts, ends = periods["start_ns"], periods["end_ns"]
    cell_ns = max(-(-(to_ns - from_ns) // cells), int(np.median(ends - starts)), 1)
    index = ((starts + (ends - starts) // 2 - from_ns) // cell_ns).clip(0, cells - 1)
    names = "steps", "step_total_ns", "busy_ns", "idle_ns"
    steps, totals, busy, idle = (sum_by(index, periods[name], cells).tolist() for name in names)
    longest = np.zeros(cells, np.int64)
    np.maximum.at(longest, index, periods["step_max_ns"])
    return [
        TrendCell(
            start_ns=from_ns + at * cell_ns,
            end_ns=min(from_ns + (at + 1) * cell_ns, to_ns),
            steps=steps[at],
            mean_step_ns=totals[at] // steps[at] if steps[at] else None,
            max_step_ns=int(longest[at]) or None,
            busy=round(busy[at] / (busy[at] + idle[at]), 4) if busy[at] + idle[at] else None,
        )
        for at in np.unique(index).tolist()
    ]
