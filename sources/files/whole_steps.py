"""The steps in which a trace's GPU work begins and ends. The GPU's time counts for all of those."""

from collections.abc import Callable

import numpy as np

from ...stream.columns.loops import group_rows
from ...stream.columns.table import Array
from ...stream.model.extent import EarlierWork
from ...stream.model.kinds import CALLS
from ...stream.model.rows import NO_TIME, kind_table
from .index import Flag, Index

_PROMPT_NS = 1_000_000  # from a launch to its work, on a GPU that is free


def _step_at(index: Index, at_ns: int) -> tuple[int, int]:
    """Its start and end; that moment if it is in no step."""
    steps = np.flatnonzero(index["flags"] & Flag.STEP.value)
    starts, ends = index["start_ns"][steps], index["end_ns"][steps]
    around = (starts <= at_ns) & (at_ns < ends)
    return int(starts[around].min(initial=at_ns)), int(ends[around].max(initial=at_ns))


def gpu_starts(
    index: Index, work: Array, launched_ns: Array, device_of: Callable[[int], int]
) -> dict[int, int]:
    """For each GPU that was idle when the step of its first work began, that step's start.

    `work` lists rows, and `launched_ns` has their launches, with NO_TIME for one that is missing.
    """
    has_launches = (launched_ns != NO_TIME).any()
    order = index["start_ns"][work].argsort(kind="stable")
    firsts: dict[int, int] = {}
    for at in order[group_rows(index["offset"][work[order]])[0]].tolist():  # each record once
        firsts.setdefault(device_of(int(work[at])), at)
    found = {}
    for device, at in firsts.items():
        start_ns = int(index["start_ns"][work[at]])
        launch_ns = int(launched_ns[at]) if has_launches else start_ns
        # Work that had to queue, or is from before the trace, followed work that is not in it.
        if launch_ns != NO_TIME and (step_ns := _step_at(index, launch_ns)[0]) < launch_ns:
            if start_ns - launch_ns <= max(_PROMPT_NS, launch_ns - step_ns):
                found[device] = step_ns
    return found


def gpu_end(index: Index, last_launch_ns: int) -> int:
    return _step_at(index, last_launch_ns)[1]


def earlier_work(index: Index, work: Array, launched_ns: Array) -> EarlierWork | None:
    """A host that runs ahead has work in the GPU's queue when the trace begins."""
    calls = index["number"][kind_table(CALLS)[index["kind"]]]
    is_own, correlations = launched_ns != NO_TIME, index["number"][work]
    if not is_own.any():
        return None
    first = int(calls[calls >= 0].min())
    if not (is_earlier := (correlations >= 0) & (correlations < first)).any():
        return None
    end_ns, starts = int(index["end_ns"][work[is_earlier]].max()), index["start_ns"][work[is_own]]
    # A long wait after it, as for data, is the trace's own.
    follows = launched_ns[is_own][starts.argmin()] < end_ns + _PROMPT_NS
    return EarlierWork(first, int(starts.min()) if follows else end_ns)
