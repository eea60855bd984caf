"""Finds the time between the windows of a process whose traces had a budget."""

from typing import Annotated, Any, NamedTuple

import msgspec

from ...stream.model.losses import LEFT_OUT, Loss, left_out_in
from ...stream.model.periods import without
from ...stream.model.rows import LATEST_NS, Period
from .values import member

_Time = Annotated[int, msgspec.Meta(ge=0, le=LATEST_NS)]


class _Told(msgspec.Struct):
    thinned_ns: _Time
    whole_ns: list[tuple[_Time, _Time]]
    recalled: Annotated[int, msgspec.Meta(ge=0)] = 0


class Thinning(NamedTuple):
    """What one window's file says."""

    since_ns: int
    whole: list[Period]
    recalled: int


def thinning_in(ours: dict[str, Any], header: dict[str, Any], last_ns: int) -> Thinning | None:
    """`last_ns` is the end of its last activity, or of its process."""
    counts = member(header, "kinestream_counts", dict) or {}
    try:
        told = msgspec.convert(ours | counts, _Told)
    except msgspec.ValidationError:
        return None
    # A gapless stretch that had not ended, or a file that is cut short, has no more than this.
    whole = [
        (start_ns, end_ns if counts and end_ns < LATEST_NS else min(end_ns, last_ns))
        for start_ns, end_ns in told.whole_ns
    ]
    return Thinning(told.thinned_ns, whole, told.recalled)


def gaps_between(windows: list[Thinning], declared: list[Loss], period: Period) -> list[Loss]:
    """In order. An incident's window can lie in a gap that an earlier file has declared."""
    first_ns, end_ns = period
    periods = [(max(loss.start_ns, 0), min(loss.end_ns, LATEST_NS)) for loss in declared]
    periods += [(window.since_ns, end_ns) for window in windows]
    gaps = without(periods, (period for window in windows for period in window.whole))
    count = sum(loss.count for loss in declared) - sum(window.recalled for window in windows)
    if count <= 0 and all(gap[1] <= first_ns for gap in gaps):
        return []
    if not gaps:
        return [Loss("recorded", LEFT_OUT, count, end_ns, end_ns)]
    return left_out_in(gaps, "recorded", max(count, 0))
