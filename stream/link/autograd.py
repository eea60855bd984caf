"""Which thread one of autograd's threads was working for. With a GPU, they run `backward()`."""

import numpy as np

from ..columns.intervals import groups, innermost_on_lane
from ..columns.table import Array
from ..model.rows import NO_ROWS, Rows


def works_for_another(rows: Rows) -> Array:
    return np.asarray((rows["origin_tid"] != 0) & (rows["origin_tid"] != rows["tid"]))


def backward_ops_in(rows: Rows) -> Rows:
    if "origin_tid" not in rows.columns:
        return NO_ROWS
    return rows.pick(works_for_another(rows), "tid", "origin_tid", "start_ns", "end_ns")


def done_for(tid: int, tids: Array, times: Array, backward_ops: Rows) -> Array:
    """Whether each of these threads was `tid` at its time, or was working for it.

    Outside its ops, a thread is known to do so only if it has served no other.
    """
    is_own: Array = tids == tid
    for worker, at in groups(backward_ops["tid"]):
        ops = backward_ops.take(at)
        serves = ops["origin_tid"] == tid
        if serves.all():
            is_own |= tids == worker
        elif serves.any():
            around = innermost_on_lane((ops["tid"], ops["start_ns"], ops["end_ns"]), tids, times)
            is_own |= (around >= 0) & serves.take(around)
    return is_own
