"""Finds a process's backward passes. A collector marks them; other traces have only their ops."""

import numpy as np

from ..columns.intervals import covered_before, innermost, innermost_on_lane, union
from ..columns.memo import of_distinct
from ..model.kinds import Kind
from ..model.rows import FOREVER, NO_ROWS, Rows
from .boundaries import BACKWARD, RETURNS_GRADIENTS, WITHOUT_OPTIMIZER

_COLUMNS = "name", "start_ns", "end_ns", "tid", "metadata"


def _named(rows: Rows, kind: Kind, name: str) -> Rows:
    rows = rows.pick(rows["kind"] == kind.value, *_COLUMNS)
    return rows.where(of_distinct(rows.held("name"), name.__eq__, np.bool_)) if len(rows) else rows


def marked_passes(rows: Rows) -> Rows:
    return _named(rows, Kind.OTHER, BACKWARD)


def _backward_ops(rows: Rows) -> Rows:
    if "origin_tid" not in rows.columns:
        return NO_ROWS
    is_backward = (rows["origin_tid"] != 0) & (rows["kind"] == Kind.CPU_OP.value)
    return rows.pick(is_backward, "start_ns", "end_ns", "origin_tid")


def outside_requests(passes: Rows, rows: Rows, open_spans: Rows) -> Rows:
    """Without those that only return gradients inside an annotation, as for a saliency map."""
    returns = np.array([RETURNS_GRADIENTS in members for members in passes["metadata"]], np.bool_)
    if not returns.any():
        return passes
    ended, going_on = (
        own.pick(own["kind"] == Kind.USER_ANNOTATION.value, "start_ns", "end_ns", "tid")
        for own in (rows, open_spans)
    )
    spans = Rows.concat([ended, _as_open(going_on)])
    lanes = spans["tid"], spans["start_ns"], spans["end_ns"]
    is_inside = innermost_on_lane(lanes, passes["tid"], passes["start_ns"]) >= 0
    needs_optimizer = [WITHOUT_OPTIMIZER not in members for members in passes["metadata"]]
    return passes.where(~(returns & is_inside) | needs_optimizer)


def _as_open(rows: Rows) -> Rows:
    return rows.replace(end_ns=np.full(len(rows), FOREVER)) if len(rows) else rows


class BackwardPasses:
    def __init__(self) -> None:
        self._are_marked = False
        self._going_on = NO_ROWS  # the pass whose ops have come last

    def feed(self, rows: Rows, open_spans: Rows = NO_ROWS, final: bool = False) -> Rows:
        """Returns those that have ended, on the thread that has asked for them."""
        passes = marked_passes(rows)
        self._are_marked = self._are_marked or bool(len(passes) or len(marked_passes(open_spans)))
        if not self._are_marked:
            passes = self._from_ops(rows, open_spans, final)
        if not len(passes):
            return passes
        # torch.compile runs one to trace it.
        compiles = [
            _named(own, Kind.USER_ANNOTATION, "torch.compile") for own in (rows, open_spans)
        ]
        around = Rows.concat([compiles[0], _as_open(compiles[1])])
        return passes.where(innermost(around["start_ns"], around["end_ns"], passes["start_ns"]) < 0)

    def _from_ops(self, rows: Rows, open_spans: Rows, final: bool) -> Rows:
        """A pass lasts until an op outside it records for the next."""
        ops = Rows.concat([self._going_on, _backward_ops(rows)])
        if not len(ops):
            return NO_ROWS
        ops = ops.sorted_by("start_ns")
        around = Rows.concat([ops, _as_open(_backward_ops(open_spans))])
        inside = union(around["start_ns"], around["end_ns"])
        forward = np.sort(rows["start_ns"][rows["sequence"] >= 0])
        forward = forward[covered_before(*inside, forward + 1) == covered_before(*inside, forward)]
        rounds, firsts = np.unique(forward.searchsorted(ops["start_ns"]), return_index=True)
        passes = ops.take(firsts).replace(end_ns=np.maximum.reduceat(ops["end_ns"], firsts))
        has_ended = (rounds < len(forward)) | final
        self._going_on, passes = passes.where(~has_ended), passes.where(has_ended)
        if not len(passes):
            return NO_ROWS
        names = np.full(len(passes), BACKWARD, object)
        return passes.replace(name=names, tid=passes["origin_tid"]).only(*_COLUMNS)
