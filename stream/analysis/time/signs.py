"""Finds the signs of compilations, checkpoints and evaluations among a process's activities."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...columns.intervals import union
from ...columns.memo import of_distinct
from ...model.interruption import CHECKPOINTS, COMPILATION, EVALUATION, SAVED
from ...model.kinds import Kind
from ...model.metadata import decode_metadata
from ...model.rows import Rows
from ...model.stacks import THREAD_LANES, samples_in
from ..tables.classify import Role
from ..tables.sums import Sums, gather
from .purposes import purpose_of_name, purpose_of_stack

CHECKPOINT_MARK = "kinestream.checkpoint"
NO_GRAD = "ops without gradients"  # a hint, as the name of a function is
_INSTANTS = frozenset({Kind.INSTANT})
_SHORTEST_SPAN_NS = 10**6  # `maybe_checkpoint` returns at once in most steps
# No backward pass runs these, so one with no sequence number has run without gradients.
_FORWARD_OPS = frozenset(
    f"aten::{op}" for op in ("linear", "conv1d", "conv2d", "conv3d", "embedding", "lstm", "gru")
)
_BETWEEN_BATCHES_NS = 250_000_000  # nearer ops are one sign


class Sign(NamedTuple):
    start_ns: int
    end_ns: int
    purpose: str
    hint: str = ""  # what suggests it, if it is not sure and its times are rough


def signs_in(parts: list[Rows], sums: Sums, main_tid: int) -> Iterator[Sign]:
    yield from _of_marks(parts, main_tid)
    yield from _of_spans(Rows.concat([sums.annotations, sums.unfinished]), main_tid)
    if len(spans := sums.spans):
        # A backward pass is compiled on autograd's thread.
        compiling = spans.pick(spans["role"] == Role.COMPILING.value, "start_ns", "end_ns")
        starts, ends = union(compiling["start_ns"], compiling["end_ns"])
        yield from (
            Sign(*own, COMPILATION) for own in zip(starts.tolist(), ends.tolist(), strict=True)
        )
    for part in parts:
        yield from _of_stacks(samples_in(part), main_tid)
        yield from _of_forward_ops(part, main_tid)


def _of_marks(parts: list[Rows], main_tid: int) -> Iterator[Sign]:
    marks = gather(parts, _INSTANTS, "name", "end_ns", "tid", "metadata")
    marks = marks.where(marks["name"] == CHECKPOINT_MARK)
    for end_ns, tid, members in marks.tuples("end_ns", "tid", "metadata"):
        time_ns = decode_metadata(members).get("duration_ns")
        start_ns = end_ns - time_ns if type(time_ns) is int and 0 <= time_ns < end_ns else end_ns
        # One that is written in the background holds the state of when it began.
        saved_ns = end_ns if tid == main_tid else start_ns
        yield Sign(saved_ns, saved_ns, SAVED)
        if tid == main_tid:
            yield Sign(start_ns, end_ns, CHECKPOINTS)


def _of_spans(spans: Rows, main_tid: int) -> Iterator[Sign]:
    spans = spans.where(spans["end_ns"] - spans["start_ns"] >= _SHORTEST_SPAN_NS)
    if not len(spans):
        return
    spans = spans.where(of_distinct(spans.held("name"), purpose_of_name.__getitem__, np.bool_))
    for name, start_ns, end_ns, tid in spans.tuples("name", "start_ns", "end_ns", "tid"):
        if tid == main_tid:
            yield Sign(start_ns, end_ns, purpose_of_name[name])
        elif purpose_of_name[name] == CHECKPOINTS:  # in the background, so it costs no time
            yield Sign(start_ns, start_ns, SAVED)


def _of_stacks(samples: Rows, main_tid: int) -> Iterator[Sign]:
    samples = samples.where(samples["tid"] == THREAD_LANES + main_tid)
    for stack, start_ns, end_ns in samples.tuples("name", "start_ns", "end_ns"):
        if (found := purpose_of_stack[stack])[0]:
            yield Sign(start_ns, end_ns, *found)


def _of_forward_ops(rows: Rows, main_tid: int) -> Iterator[Sign]:
    """For an evaluation that has no function of its own, or one of any name."""
    is_bare = (rows["kind"] == Kind.CPU_OP.value) & (rows["sequence"] < 0)
    if len(ops := rows.pick(is_bare & (rows["tid"] == main_tid), "name", "start_ns", "end_ns")):
        ops = ops.where(of_distinct(ops.held("name"), _FORWARD_OPS.__contains__, np.bool_))
        starts, ends = union(ops["start_ns"], ops["end_ns"] + _BETWEEN_BATCHES_NS)
        for start_ns, end_ns in zip(starts.tolist(), ends.tolist(), strict=True):
            yield Sign(start_ns, end_ns - _BETWEEN_BATCHES_NS, EVALUATION, NO_GRAD)
