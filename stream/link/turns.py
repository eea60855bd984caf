"""When each thread was working for an annotation.

A turn is a time in which a task, a generator or an executor's thread works for an annotation. It
is an activity of the kind OTHER with that annotation's name and id, so no table counts it.
"""

import numpy as np

from ..columns.intervals import groups, innermost
from ..columns.memo import of_distinct
from ..columns.table import Array
from ..model.kinds import Kind
from ..model.metadata import ASYNC_RANGE
from ..model.rows import Rows
from .autograd import done_for

TURN_CATEGORY = "span_turn"
_PERIOD = "tid", "start_ns", "end_ns"


def is_turn(rows: Rows) -> Array:
    if "category" not in rows.columns:
        return np.zeros(len(rows), np.bool_)
    found: Array = rows["kind"] == Kind.OTHER.value
    if len(at := found.nonzero()[0]):
        categories = rows.held("category").take(at)
        found[at] = of_distinct(categories, TURN_CATEGORY.__eq__, np.bool_)
    return found


def turns_in(rows: Rows) -> Rows:
    return rows.pick(is_turn(rows), "id", *_PERIOD)


def is_detached(spans: Rows) -> Array:
    """Whether each has paused, or could end elsewhere. Only its turns are then its own."""
    return of_distinct(spans.held("metadata"), lambda members: ASYNC_RANGE in members, np.bool_)


def working_periods(spans: Rows, turns: Rows) -> Rows:
    """When a thread was working for each of these spans, whose place among them is `id`."""
    if not len(spans):
        return Rows()
    whole = spans.only(*_PERIOD).replace(id=np.arange(len(spans)))
    order = spans["id"].argsort()
    places = order.take(spans["id"].take(order[:-1]).searchsorted(turns["id"]))
    starts = np.maximum(turns["start_ns"], spans["start_ns"].take(places))
    ends = np.minimum(turns["end_ns"], spans["end_ns"].take(places))
    is_own = (spans["id"].take(places) == turns["id"]) & (starts < ends)
    own = turns.only("tid").replace(start_ns=starts, end_ns=ends, id=places).where(is_own)
    return Rows.concat([whole.where(~is_detached(spans)), own])


def done_in(periods: Rows, tids: Array, times: Array, backward_ops: Rows) -> Array:
    """Whether each thread, at its time, was in one of these periods or worked for one that was."""
    is_inside = np.zeros(len(times), np.bool_)
    for tid, at in groups(periods["tid"]):
        around = innermost(periods["start_ns"].take(at), periods["end_ns"].take(at), times)
        is_inside |= (around >= 0) & done_for(tid, tids, times, backward_ops)
    return is_inside
