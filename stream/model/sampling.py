"""The stretches of time in which a process's ops were observed, or were not, under a budget.

Each stretch is an activity, so it reaches every file and client. Time in no stretch was observed.
"""

from typing import NamedTuple

import numpy as np

from ..columns.memo import Memo
from ..columns.table import Array
from .kinds import Kind
from .metadata import decode_metadata, encode_metadata
from .rows import NO_ROWS, Rows

NOT_OBSERVED = "not observed"  # in place of an op's name
CATEGORY = "op_sampling"
# A lane each, so that a short observed stretch still shows between long ones that were not.
OBSERVED_TID, UNOBSERVED_TID = 999_999_997, 999_999_998
LANE_NAMES = {OBSERVED_TID: "ops observed", UNOBSERVED_TID: "ops not observed"}


class Plan(NamedTuple):
    """How a collector is to choose the stretches that it observes."""

    probability: float = 1.0
    by_step: bool = False  # whole steps, and not slices of time
    step_end: str = ""  # how the name of the annotation or mark that ends a step begins
    overdue_ns: int = 0  # a step that has lasted this long is running slow; 0 for never
    observes_slow: bool = False
    is_capturing: bool = False


def _describe(stretch: tuple[float, bool]) -> bytes:
    return encode_metadata({"probability": stretch[0]} | ({"mid_step": True} if stretch[1] else {}))


def _read(members: bytes) -> tuple[float, bool]:
    values = decode_metadata(members)
    given = values.get("probability", 1)
    is_valid = type(given) in (int, float) and (given == 0 or 1e-6 <= given <= 1)
    return float(given) if is_valid else 1.0, values.get("mid_step") is True


_described, _parsed = Memo(_describe, limit=4096), Memo(_read, limit=4096)


def stretch_rows(pid: int, starts: Array, ends: Array, chances: Array, mid_step: Array) -> Rows:
    """`chances` are the probabilities with which they were chosen, or 0 if they were not."""
    tids = np.where(chances > 0, OBSERVED_TID, UNOBSERVED_TID)
    return Rows.of(
        kind=Kind.OTHER,
        category=[CATEGORY],
        name=[LANE_NAMES[tid] for tid in tids.tolist()],
        metadata=[_described[key] for key in zip(chances.tolist(), mid_step.tolist(), strict=True)],
        start_ns=starts,
        end_ns=ends,
        pid=pid,
        tid=tids,
    )


def is_stretch(rows: Rows) -> Array:
    found: Array = rows["kind"] == Kind.OTHER.value
    if found.any():
        found[found] = rows["category"][found] == CATEGORY
    return found


def stretches_in(rows: Rows) -> Rows:
    """In order, with their `probability`, and `mid_step` if an op may have been running already."""
    if not len(rows) or not (found := is_stretch(rows)).any():
        return NO_ROWS
    rows = rows.only("start_ns", "end_ns", "metadata").where(found).sorted_by("start_ns")
    chances, mid_step = zip(*map(_parsed.__getitem__, rows["metadata"]), strict=True)
    return rows.without("metadata").replace(
        probability=np.array(chances, np.float32), mid_step=np.array(mid_step)
    )


def is_sampled(rows: Rows) -> bool:
    return "probability" in rows.columns
