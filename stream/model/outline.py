"""What a replay needs of one rank's step: its calls to other ranks, and its time between them."""

import numpy as np

from ..columns.table import Array, Column, Table
from .rows import LATEST_NS

STEP_ROW = "step"
MANY_RANKS = 256  # beyond this, a hub gets only the outlines of a job's calls
TEXTS = ("name", "channel")
NUMBERS = (
    *("step", "start_ns", "duration_ns", "size", "number", "sequence", "calls", "bytes", "peer"),
    *("compute_ns", "host_ns", "gc_ns", "ahead_ns", "follows", "overlaps", "rest_ns"),
)
_LARGEST = 1 << 48
_LOWEST = -np.array([name in ("sequence", "peer") for name in NUMBERS if name != "start_ns"], int)
_GOLDEN = (5**0.5 - 1) / 2


class Outline(Table):
    """A row for the step itself, then one for each call, in order. docs/store.md has the columns.

    A row's `compute_ns`, `host_ns` and `gc_ns` are the rank's own time until the next row.
    """

    __slots__ = ()
    SCHEMA = dict.fromkeys(TEXTS, Column(object, "")) | dict.fromkeys(NUMBERS, Column(np.int64, 0))

    def __repr__(self) -> str:
        return f"Outline({list(self.tuples(*self.SCHEMA))})"

    def touches(self, period: tuple[int, int]) -> bool:
        """With every row."""
        starts = self["start_ns"]
        return bool(starts[-1] <= period[1] and (starts + self["duration_ns"]).min() >= period[0])


def lot_of(step: int) -> float:
    """From 0 to 1. The steps with the lowest are sampled, so all ranks agree without talking.

    Those are spread evenly, and keep in time with nothing that a job does every few steps.
    """
    return step * _GOLDEN % 1


def whole_steps(rows: Table) -> list[Outline]:
    """Each step on its own, without any that is cut or does not hold together."""
    if not len(rows):
        return []
    columns: dict[str, Array] = {name: rows[name] for name in Outline.SCHEMA}
    firsts = np.flatnonzero(columns["name"] == STEP_ROW)
    lasts, at = np.append(firsts[1:], len(rows)), np.arange(len(rows))
    own = np.maximum(firsts.searchsorted(at, "right") - 1, 0)
    if not len(firsts):
        return []
    is_wrong = ((columns["follows"] > 0) & (at - columns["follows"] <= firsts[own])) | (
        at + columns["overlaps"] >= lasts[own]
    )
    numbers = np.array([columns[name] for name in NUMBERS if name != "start_ns"])
    is_wrong |= (numbers > _LARGEST).any(axis=0) | (numbers < _LOWEST[:, None]).any(axis=0)
    is_wrong |= (columns["start_ns"] > LATEST_NS) | (columns["start_ns"] < -LATEST_NS)
    is_wrong |= columns["step"] != columns["step"][firsts[own]]
    is_whole = columns["calls"][firsts] == lasts - firsts
    is_whole &= ~np.logical_or.reduceat(is_wrong, firsts)
    all_steps = Outline(columns)
    return [
        all_steps.between(*edges) for edges in zip(firsts[is_whole], lasts[is_whole], strict=True)
    ]
