"""Which stack a thread was in during a set of short waits, from samples or from traced calls."""

import re

import numpy as np

from ...columns.intervals import (
    complement,
    flatten_innermost,
    groups,
    intersect,
    outer_first,
    union_of_ordered,
)
from ...columns.memo import Memo
from ...columns.table import Array
from ...model.frames import stack_of
from ...model.rows import NO_ROWS, NO_TIME, Rows
from ...model.stacks import THREAD_LANES
from ...model.tally import sum_by
from ...model.text import printable

# A wait this many sampling periods long has held a sample, but for one time in twenty.
SURE_PERIODS = 3
# So have short waits during one stack that add up to this many, but for one in three hundred.
_SURE_PERIODS_IN_ALL = 8
_BUILT_IN = re.compile(r"<built-in (?:function|method) (\S+?)(?: of .*)?>")


def _called_from(call: tuple[str, str]) -> str:
    caller, name = call
    if name.startswith("nn.Module: "):  # no frame, and every instance has a name of its own
        return caller
    frame = printable(found[1] if (found := _BUILT_IN.fullmatch(name)) else name[:1100])
    return stack_of([*caller.split("\n"), frame]) if caller else frame


_stacks = Memo(_called_from, limit=1 << 13)


def stacks_of_calls(calls: Rows) -> Rows:
    """Kineto's nested calls in the form of samples, which are exact and so have no period."""
    found = []
    for tid, at in groups(calls["tid"]):
        own = calls.take(at.take(outer_first(calls["start_ns"].take(at), calls["end_ns"].take(at))))
        stacks, callers = [], list[tuple[int, str]]()
        columns = (own[name].tolist() for name in ("start_ns", "end_ns", "name"))
        for start_ns, end_ns, name in zip(*columns, strict=True):
            while callers and callers[-1][0] <= start_ns:
                callers.pop()
            stacks.append(_stacks[callers[-1][1] if callers else "", name])
            callers.append((end_ns, stacks[-1]))
        starts, ends, inner = flatten_innermost(own["start_ns"], own["end_ns"])
        flat = Rows({"start_ns": starts, "end_ns": ends, "period_ns": np.zeros_like(starts)})
        names = np.array(stacks, object).take(inner)
        flat = flat.replace(name=names, tid=np.full(len(flat), THREAD_LANES + tid))
        found.append(flat.where(names != ""))
    return Rows.concat(found)


def by_lane(stacks: Rows) -> dict[int, Rows]:
    """Each lane's stacks, in order and with no overlap."""
    lanes = {}
    for lane, at in groups(stacks["tid"]):
        own = stacks.take(at.take(stacks["start_ns"].take(at).argsort(kind="stable")))
        ends = np.minimum(own["end_ns"], np.append(own["start_ns"][1:], own["end_ns"][-1]))
        lanes[lane] = own.replace(end_ns=ends)
    return lanes


def within(stacks: Rows, starts: Array, ends: Array) -> Rows:
    """The parts of a lane's stacks that lie in these ordered, disjoint intervals."""
    if not len(stacks):
        return NO_ROWS
    starts, ends, at = intersect(starts, ends, stacks["start_ns"], stacks["end_ns"])
    return stacks.take(at).replace(start_ns=starts, end_ns=ends)


def filled_from(own: Rows, other: Rows) -> Rows:
    """`own`, and `other` for the time in which that has no stack."""
    if not len(own):
        return other
    joined = Rows.concat(
        [own, within(other, *complement(*union_of_ordered(own["start_ns"], own["end_ns"])))]
    )
    return joined.take(joined["start_ns"].argsort(kind="stable"))


def during(
    stacks: Rows, starts: Array, ends: Array, before: str | None, cut_ns: int = NO_TIME
) -> Rows:
    """Gives a stack to waits that are alike. `before` is the last that such a wait has had.

    A stack that was seen before and after a short wait says nothing of that wait. So only samples
    that fell into a wait count, and each stands for the waits up to the next. A wait that begins at
    `cut_ns` was going on already.
    """
    if not len(stacks):
        return NO_ROWS
    from_ns, to_ns, at = intersect(starts, ends, stacks["start_ns"], stacks["end_ns"])
    is_seen = from_ns == stacks["start_ns"].take(at)
    lasted_ns = to_ns - np.where(from_ns == cut_ns, stacks["start_ns"].take(at), from_ns)
    is_seen |= lasted_ns >= SURE_PERIODS * stacks["period_ns"].take(at)
    all_waits_ns = sum_by(at, to_ns - from_ns, len(stacks))
    is_seen |= (all_waits_ns >= _SURE_PERIODS_IN_ALL * stacks["period_ns"]).take(at)
    if not len(at) or not (is_seen.any() or before):
        return NO_ROWS
    places = np.arange(len(at))
    earlier = np.maximum.accumulate(np.where(is_seen, places, -1))
    later = np.minimum.accumulate(np.where(is_seen, places, len(at))[::-1])[::-1]
    waits = np.append(starts.searchsorted(from_ns, "right"), -1)
    # The beginning of a wait belongs to the first sample in it.
    takes_later = (waits.take(later) == waits[:-1]) & (waits.take(earlier) != waits[:-1])
    if before is None:
        takes_later |= earlier < 0
    names = np.append(stacks["name"].take(at), np.array([before], object))
    return Rows(
        {
            "start_ns": from_ns,
            "end_ns": to_ns,
            "name": names.take(np.where(takes_later, later, earlier)),
        }
    )
