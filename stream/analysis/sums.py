"""The tables that are plain sums over activities, in whatever order those arrive."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..columns.intervals import groups
from ..columns.memo import factorize
from ..columns.table import Array
from ..model.digest import CPU, Tables
from ..model.kinds import CALLS, GPU_WORK, SPANS, Kind
from ..model.latencies import latencies
from ..model.metadata import UNFINISHED
from ..model.rows import NO_ROWS, NO_TIME, Rows
from ..model.sampling import NOT_OBSERVED, is_sampled
from ..model.tally import Tally, tally, tally_indexed
from .classify import COMMUNICATION, Role, copy_direction, kernel_class, span_role
from .collective_names import collectives_of, transferred, with_collectives_as_ops
from .split import Part

_TIMES = ("kind", "name", "start_ns", "end_ns", "tid")
_WORK = (*_TIMES, "device", "op", "annotation", "launch_ns", "launch_tid")
_ON_THREADS = SPANS | CALLS | {Kind.PYTHON_GC}
_ANNOTATIONS = frozenset({Kind.USER_ANNOTATION})
_SHORTEST_CALL_NS = 20_000  # a shorter one explains no idle time
_LABELS = [kind.label for kind in Kind]


class Sums(NamedTuple):
    """Activities taken apart for the rest of the analysis."""

    tables: Tables
    work: Rows  # with a `part`
    spans: Rows  # with a `role`
    communication: Rows  # kernels, each named for its collective
    annotations: Rows = NO_ROWS  # that have ended, without the steps
    unfinished: Rows = NO_ROWS  # annotations, and steps, that were cut short


def gather(parts: list[Rows], kinds: frozenset[Kind], *names: str) -> Rows:
    return Rows.concat(part.pick(part.is_kind(kinds), "kind", *names) for part in parts)


def sum_activities(parts: list[Rows]) -> Sums:
    parts = [part for part in parts if len(part)]
    if not parts:
        return Sums({}, NO_ROWS, NO_ROWS, NO_ROWS)
    found = _sum_work(parts)
    if not len(spans := gather(parts, _ANNOTATIONS, *_TIMES, "id", "metadata")):
        return found
    is_unfinished = _of_distinct(spans["metadata"], lambda one: UNFINISHED in one)
    is_step = _of_distinct(spans["name"], lambda one: span_role[one] == Role.STEP.value)
    if len(ended := spans.where(~is_unfinished & ~is_step)):
        durations = ended["end_ns"] - ended["start_ns"]
        found.tables["spans", CPU] = latencies(ended["name"], ended["start_ns"], durations)
    return found._replace(annotations=ended, unfinished=spans.where(is_unfinished))


def _of_distinct(column: Array, test: Callable[[Any], bool]) -> Array:
    distinct, index = factorize(column)
    return np.fromiter(map(test, distinct), np.bool_, len(distinct)).take(index)


def _sum_work(parts: list[Rows]) -> Sums:
    counts = sum(np.bincount(part["kind"], minlength=len(Kind)) for part in parts)
    tables = {("activities", CPU): Tally(_LABELS, np.outer(counts, [1, 0]))}
    sampling = ["probability"] * any(map(is_sampled, parts))
    spans, ops = with_roles(gather(parts, _ON_THREADS, *_TIMES, *sampling))
    if ops:
        tables["cpu_ops", CPU] = ops
    work = gather(parts, GPU_WORK, *_WORK, "metadata", "op_id", "annotation_id", *sampling)
    if not len(work):
        return Sums(tables, work, spans, NO_ROWS)
    work = with_collectives_as_ops(work)
    linked, observed = np.count_nonzero(work["op_id"]), len(work)
    if sampling:
        ops_column, is_unobserved = work["op"].copy(), work["probability"] == 0
        ops_column[is_unobserved] = NOT_OBSERVED
        work, observed = work.replace(op=ops_column), len(work) - int(is_unobserved.sum())
    tables["links", CPU] = Tally(
        ["linked", "unlinked"], np.outer([linked, observed - linked], [1, 0])
    )
    work = work.replace(device=np.maximum(work["device"], 0))  # a plug-in may name none
    part_of, communication = np.empty(len(work), np.uint8), []
    for device, at in groups(work["device"]):
        own = work if len(at) == len(work) else work.take(at)
        found, part_of[at], kernels = _device_tables(own)
        tables |= {(name, device): one for name, one in found.items() if one.names}
        communication.append(kernels)
    # Work with no launch counts as launched when it began, on no thread.
    launched = np.where(work["launch_ns"] == NO_TIME, work["start_ns"], work["launch_ns"])
    work = work.only("start_ns", "end_ns", "device", "launch_tid")
    work = work.replace(part=part_of, launch_ns=np.minimum(launched, work["start_ns"]))
    return Sums(tables, work, spans, Rows.concat(communication))


def with_roles(spans: Rows) -> tuple[Rows, Tally | None]:
    """The spans that can explain idle time, each with a `role`, and the CPU time by op."""
    if not len(spans):
        return NO_ROWS, None
    names, index = factorize(spans["name"])
    roles = np.fromiter(map(span_role.__getitem__, names), np.uint8, len(names)).take(index)
    durations = spans["end_ns"] - spans["start_ns"]
    is_op = (spans["kind"] == Kind.CPU_OP.value) & (roles != Role.STEP.value)
    # The estimates stand for all ops outside the observed stretches, also the few that were seen.
    at = (is_op & (spans["probability"] > 0) if is_sampled(spans) else is_op).nonzero()[0]
    own = index.take(at), durations.take(at)
    ops = tally_indexed(names, *own, starts=spans["start_ns"].take(at)) if len(at) else None
    telling = ~spans.is_kind(CALLS) | (roles == Role.SYNC.value) | (durations >= _SHORTEST_CALL_NS)
    telling &= spans["kind"] != Kind.OTHER.value  # a library's range, while it is open
    return spans.only(*_TIMES).replace(role=roles).where(telling), ops


def _device_tables(work: Rows) -> tuple[dict[str, Tally], Array, Rows]:
    durations, is_kernel = work["end_ns"] - work["start_ns"], work["kind"] == Kind.KERNEL.value
    names, index = factorize(work["name"])
    starts = work["start_ns"]
    kernels = tally_indexed(
        names, index[is_kernel], durations[is_kernel], histogram=True, starts=starts[is_kernel]
    )
    launched = work["launch_ns"] != NO_TIME
    delays = np.maximum(work["start_ns"][launched] - work["launch_ns"][launched], 0)
    tables = {
        "kernels": kernels,
        "classes": kernels._replace(longest=None).narrowed().renamed(kernel_class.__getitem__),
        "ops": tally_indexed(*factorize(work["op"]), durations, starts=starts),
        "annotations": tally_indexed(
            *factorize(work["annotation"]), durations, starts=starts
        ).renamed(without_step_number),
        "delays": tally_indexed([""], np.zeros(len(delays), np.intp), delays, histogram=True),
    }
    talks = np.array([kernel_class[name] == COMMUNICATION for name in names]).take(index)
    talks &= is_kernel
    parts = np.where(is_kernel, np.where(talks, Part.COMMUNICATION, Part.COMPUTE), Part.COPY)
    is_copy = work["kind"] == Kind.GPU_MEMCPY.value
    if len(copies := work.pick(is_copy, "name", "metadata", "start_ns", "end_ns")):
        tables["copies"] = _with_bytes(copies).renamed(copy_direction.__getitem__)
        is_pageable = np.array(["Pageable" in name for name in names]).take(index)
        parts[is_copy & is_pageable] = Part.PAGEABLE_COPY
    if len(talking := work.where(talks)):
        talking = talking.replace(name=collectives_of(talking))
        tables["collectives"] = _with_bytes(talking)
        is_known = transferred(talking["metadata"], "bus_size") > 0
        tables["bus"] = _with_bytes(talking.where(is_known), "bus_size")
    return tables, parts, talking


def _with_bytes(rows: Rows, size: str = "size") -> Tally:
    moved = transferred(rows["metadata"], size)
    return tally(rows["name"], rows["end_ns"] - rows["start_ns"], moved)


def without_step_number(name: str) -> str:
    return "ProfilerStep" if span_role[name] == Role.STEP.value else name
