"""Which line of code a late annotation was at, and how to speak of it."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from ....columns.intervals import complement, flatten_outermost, groups, intersect, union
from ....model.catalog import ASYNC_FIELD, FRAMES_FIELD, QUEUED_FIELD, SUSPENDED_FIELD
from ....model.frames import Frame, line_of
from ....model.metadata import decode_metadata, encode_metadata
from ....model.rows import NO_ROWS, Rows
from ....model.stacks import stack_in
from ....model.text import short_label
from ...stacks.recent_stacks import RecentStacks
from .span_times import Span

_METADATA_BYTES = 4096
_MOST_PERIODS = 64  # the longest, whose stacks are looked at
_WAITS_FOR_A_FUTURE = "concurrent/futures/_base.py("


class Place(NamedTuple):
    stack: str = ""  # empty if it is not known
    time_ns: int = 0  # on that stack's line; 0 if that is not known
    awaits: bool = False  # its task waited there, while its thread went on with others
    tid: int = 0


def threads_over(span: Span, turns: Rows) -> Rows:
    """Ordered, disjoint periods, each with the thread on which the span's progress depended.

    That is an executor's while one has its work. While its task waits it is its own, which another
    task may hold up. While its generator is suspended, it is none.
    """
    turns = turns.where(turns["id"] == span.id)
    starts, ends = (turns[edge].clip(span.start_ns, span.end_ns) for edge in ("start_ns", "end_ns"))
    is_own = turns["tid"] == span.tid
    own, at = union(starts[is_own], ends[is_own]), np.flatnonzero(~is_own & (starts < ends))
    if len(at):
        firsts, lasts, outermost = flatten_outermost(starts.take(at), ends.take(at))
        firsts, lasts, kept = intersect(*complement(*own), firsts, lasts)
        tids = turns["tid"].take(at.take(outermost.take(kept)))
    else:
        firsts = lasts = tids = at
    if not (len(turns) and SUSPENDED_FIELD in decode_metadata(span.metadata)):
        whole = np.array([span.start_ns]), np.array([span.end_ns])
        own = intersect(*whole, *complement(firsts, lasts))[:2]
    return Rows.of(
        start_ns=np.append(firsts, own[0]),
        end_ns=np.append(lasts, own[1]),
        tid=np.append(tids, np.full(len(own[0]), span.tid)),
    ).sorted_by("start_ns")


def place_of(
    span: Span, stacks: RecentStacks, *, only_sampled: bool = False, turns: Rows = NO_ROWS
) -> Place:
    """A sample from just before the span may excuse it as a lull, but is too little to blame."""
    periods = threads_over(span, turns)
    lengths = periods["end_ns"] - periods["start_ns"]
    handed_over_ns = int(lengths[periods["tid"] != span.tid].sum())
    places = _places(periods.take(lengths.argsort()[-_MOST_PERIODS:]), stacks, only_sampled)
    if handed_over_ns:  # its wait for the executor is that thread's time, or the queue's
        places = [place for place in places if _WAITS_FOR_A_FUTURE not in _innermost(place.stack)]
    # Samples are coarse, but for how long each thread had the span is exact.
    shares = {tid: int(lengths.take(at).sum()) for tid, at in groups(periods["tid"])}
    if 2 * max(shares.values(), default=0) >= span.excess_ns:
        places = [place for place in places if 2 * shares[place.tid] >= span.excess_ns]
    # One thread's ordinary work can take longer than the other's stall.
    if enough := [place for place in places if 2 * place.time_ns >= span.excess_ns]:
        return min(enough, key=lambda place: abs(place.time_ns - span.excess_ns))
    place = max(places, key=lambda place: place.time_ns, default=Place(tid=span.tid))
    awaited = stack_in(decode_metadata(span.metadata))
    if awaited and (place.tid == span.tid or 2 * handed_over_ns < span.duration_ns):
        return Place(awaited, awaits=True, tid=span.tid)
    return place


def _places(periods: Rows, stacks: RecentStacks, only_sampled: bool) -> list[Place]:
    """Each thread's line on which it spent longest."""
    times, found = Counter[tuple[int, Frame]](), {}
    for tid, from_ns, to_ns in periods.tuples("tid", "start_ns", "end_ns"):
        from_ns = stacks.sampled_from_ns(tid, from_ns, to_ns) if only_sampled else from_ns
        stack, time_ns = stacks.busiest(tid, from_ns, to_ns)
        if stack:
            found[tid, line_of(stack)] = stack
            times[tid, line_of(stack)] += time_ns
    places: dict[int, Place] = {}
    for (tid, line), time_ns in times.most_common():
        places.setdefault(tid, Place(found[tid, line], time_ns, tid=tid))
    return list(places.values())


def _innermost(stack: str) -> str:
    return "".join(stack.split("\n")[-3:])


def describe_span(span: Span) -> tuple[str, dict[str, Any]]:
    """Its name for an incident's text, which goes to logs, and its metadata for the details."""
    metadata = decode_metadata(span.metadata)
    for ours in (ASYNC_FIELD, FRAMES_FIELD, QUEUED_FIELD, SUSPENDED_FIELD):
        metadata.pop(ours, None)
    if len(encode_metadata(metadata)) > _METADATA_BYTES:
        metadata = {"metadata left out": True}
    details = {"span": span.name[:1024], "tid": span.tid, "usual_ns": span.usual_ns}
    return short_label(span.name), details | {"metadata": metadata}
