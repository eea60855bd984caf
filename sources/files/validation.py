"""Takes out of a file what cannot be true, since one such event would spoil every sum."""

from collections.abc import Iterator

import numpy as np

from ...stream.columns.table import Array
from ...stream.model.kinds import CALLS, GPU_WORK, Kind
from ...stream.model.rows import FOREVER, kind_table
from ...stream.model.text import duration_text, kernel_label
from .events import Contents
from .index import Index, Record, reorder
from .interpreter import ON_DEVICE
from .spool import Spool

_APART_NS = 3600 * 10**9
# Kernels of one stream do overlap a little, as in a graph or with programmatic dependent launch.
_OVERLAP_NS = 10**9
_MOST_CHECKED, _MOST_NAMED = 256, 3


def take_out_impossible(contents: Contents, spool: Spool) -> Iterator[str]:
    """Yields warnings."""
    index = contents.index

    def record(row: int) -> Record:
        return spool.get((int(index["offset"][row]), int(index["size"][row])))

    def names(rows: Array) -> str:
        lengths = (index["end_ns"][rows] - index["start_ns"][rows]).tolist()
        named = (
            f"{kernel_label(record(row).name)} ({duration_text(ns)})"
            for row, ns in zip(rows[:_MOST_NAMED], lengths, strict=False)
        )
        return ", ".join(named) + ", …" * (len(rows) > _MOST_NAMED)

    untimed = _untimed(index)
    overlong = [
        row
        for row, later in _with_work_inside(index)
        if row not in untimed and record(row).device in {record(inner).device for inner in later}
    ]
    for rows, reason, why in (
        (untimed, "no_valid_time", "with no valid time"),
        (np.array(overlong), "impossible_duration", "that outlasts later work of its own stream"),
    ):
        if len(rows):
            contents.skipped[reason] += len(rows)
            yield f"left out {len(rows):,} × GPU activity {why}: {names(rows)}"
    if len(untimed) or overlong:
        reorder(index, np.delete(np.arange(len(contents)), [*untimed, *overlong]))
    if len(contents.lanes.calling_pids) > 1 and (count := _unlink_ambiguous(index)):
        yield (
            f"it holds several processes whose ids clash, so {count:,} GPU activities have no op; "
            "give each process's own file"
        )


def _untimed(index: Index) -> Array:
    """CUPTI gives 0 for a time that it could not take."""
    starts = index["start_ns"]
    first_ns = starts.min(where=starts > 0, initial=FOREVER)
    is_apart = (starts <= 0) & (index["end_ns"] < first_ns - _APART_NS) & (first_ns < FOREVER)
    return np.flatnonzero(is_apart & kind_table(ON_DEVICE | CALLS)[index["kind"]])


def _with_work_inside(index: Index) -> Iterator[tuple[int, Array]]:
    """Long GPU work, each with some later launches on a stream of its number that it outlasts."""
    work = np.flatnonzero(kind_table(GPU_WORK)[index["kind"]])
    starts, ends, streams, launches = (
        index[name][work] for name in ("start_ns", "end_ns", "tid", "number")
    )
    long = np.flatnonzero(ends - starts > _OVERLAP_NS)
    for at in long[(starts - ends)[long].argsort()[:_MOST_CHECKED]].tolist():
        is_inside = (starts > starts[at]) & (ends < ends[at] - _OVERLAP_NS)
        is_inside &= (streams == streams[at]) & ((launches != launches[at]) | (launches < 0))
        yield int(work[at]), work[is_inside][:_MOST_CHECKED]


def _unlink_ambiguous(index: Index) -> int:
    """Where processes were merged with no tag, a correlation id can have a launch in each."""
    numbers = index["number"]
    launches, counts = np.unique(
        numbers[(index["kind"] == Kind.CUDA_RUNTIME.value) & (numbers >= 0)], return_counts=True
    )
    is_ambiguous = kind_table(GPU_WORK)[index["kind"]] & np.isin(numbers, launches[counts > 1])
    numbers[is_ambiguous], index["id"][is_ambiguous] = -1, 0
    return int(is_ambiguous.sum())
