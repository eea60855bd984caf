"""The tables that are plain sums over activities, in whatever order those arrive."""

from typing import NamedTuple

import numpy as np

from ...columns.intervals import groups
from ...columns.memo import factorize, of_distinct
from ...columns.table import Array
from ...model.digest import Tables
from ...model.extent import CPU, EarlierWork
from ...model.kinds import CALLS, GPU_WORK, NOTE_CATEGORY, SPANS, Kind
from ...model.latencies import latencies
from ...model.metadata import UNFINISHED
from ...model.rows import NO_ROWS, NO_TIME, Rows
from ...model.sampling import NOT_OBSERVED, is_sampled
from ...model.tally import Tally, tally_indexed
from ..ranks.collective_names import gloo_calls, with_collectives_as_ops
from ..time.split import Part
from .classify import COMMUNICATION, Role, kernel_class, span_role
from .declarations import EARLIER_PARTS, TABLES
from .summing import communication_in

_TIMES = ("kind", "name", "start_ns", "end_ns", "tid")
_SUMMINGS = {name: table.summing for name, table in TABLES.items() if table.summing}
_WORK = {*_TIMES, "device", "op", "op_id", "annotation", "annotation_id", "launch_ns", "launch_tid"}
_WORK |= {name for own in _SUMMINGS.values() if own.kinds <= GPU_WORK for name in own.columns}
_WORK -= {"part"}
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
    gloo: Rows = NO_ROWS  # its ranges, each named for its collective


def gather(parts: list[Rows], kinds: frozenset[Kind], *names: str) -> Rows:
    return Rows.concat(part.pick(part.is_kind(kinds), "kind", *names) for part in parts)


def sum_activities(parts: list[Rows], earlier: EarlierWork | None = None) -> Sums:
    parts = [part for part in parts if len(part)]
    if not parts:
        return Sums({}, NO_ROWS, NO_ROWS, NO_ROWS)
    found = _sum_work(parts)
    roles = found.spans["role"]
    if ((roles == Role.GLOO.value) | (roles == Role.SEND.value)).any():
        found = found._replace(gloo=gloo_calls(parts))
    if earlier:
        found.tables.update(_earlier_parts(parts, earlier))
    if not len(spans := gather(parts, _ANNOTATIONS, *_TIMES, "id", "metadata")):
        return found
    is_unfinished = of_distinct(
        spans.held("metadata"), lambda members: UNFINISHED in members, np.bool_
    )
    is_step = of_distinct(
        spans.held("name"), lambda name: span_role[name] == Role.STEP.value, np.bool_
    )
    if len(ended := spans.where(~is_unfinished & ~is_step)):
        durations = ended["end_ns"] - ended["start_ns"]
        found.tables["spans", CPU] = latencies(ended["name"], ended["start_ns"], durations)
    return found._replace(annotations=ended, unfinished=spans.where(is_unfinished))


def _earlier_parts(parts: list[Rows], earlier: EarlierWork) -> Tables:
    work = [part.where(part.is_kind(GPU_WORK) & (part["correlation"] >= 0)) for part in parts]
    work = [part.where(part["correlation"] < earlier.correlation) for part in work]
    if not (work := [part for part in work if len(part)]):
        return {}
    return {
        (EARLIER_PARTS[table], device): tally.narrowed()._replace(longest=None)
        for (table, device), tally in _sum_work(work).tables.items()
        if table in EARLIER_PARTS
    }


def _sum_work(parts: list[Rows]) -> Sums:
    counts = np.sum([np.bincount(part["kind"], minlength=len(Kind)) for part in parts], axis=0)
    instants = gather(parts, frozenset({Kind.INSTANT}), "category")
    counts[Kind.INSTANT] -= np.count_nonzero(instants["category"] == NOTE_CATEGORY)
    tables = {("activities", CPU): Tally(_LABELS, np.outer(counts, [1, 0]))}
    tables |= _declared_sums(parts, CPU)
    sampling = ["probability"] * any(map(is_sampled, parts))
    spans, ops = with_roles(gather(parts, _ON_THREADS, *_TIMES, *sampling))
    if ops:
        tables["cpu_ops", CPU] = ops
    work = gather(parts, GPU_WORK, *_WORK, *sampling)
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
    work = work.replace(part=_parts_of(work))
    for device, at in groups(work["device"]):
        tables |= _declared_sums([work if len(at) == len(work) else work.take(at)], device)
    # Work with no launch counts as launched when it began, on no thread.
    launched = np.where(work["launch_ns"] == NO_TIME, work["start_ns"], work["launch_ns"])
    work = work.replace(launch_ns=np.minimum(launched, work["start_ns"]))
    communication = communication_in(work)
    work = work.only("start_ns", "end_ns", "device", "launch_ns", "launch_tid", "part")
    return Sums(tables, work, spans, communication)


def with_roles(spans: Rows) -> tuple[Rows, Tally | None]:
    """The spans that can explain idle time, each with a `role`, and the CPU time by op."""
    if not len(spans):
        return NO_ROWS, None
    names, index = factorize(spans.held("name"))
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


def _declared_sums(parts: list[Rows], device: int) -> Tables:
    tables = {}
    for name, (kinds, columns, tally, _) in _SUMMINGS.items():
        if (kinds <= GPU_WORK) == (device != CPU):
            rows = gather(parts, kinds, "start_ns", "end_ns", *columns)
            if len(rows) and (found := tally(rows)).names:
                tables[name, device] = found
    return tables


def _parts_of(work: Rows) -> Array:
    names, index = factorize(work.held("name"))
    talks = np.array([kernel_class[name] == COMMUNICATION for name in names]).take(index)
    is_pageable = np.array(["Pageable" in name for name in names]).take(index)
    is_kernel, is_copy = work["kind"] == Kind.KERNEL.value, work["kind"] == Kind.GPU_MEMCPY.value
    cases = [is_kernel & talks, is_kernel, is_copy & is_pageable]
    parts = [Part.COMMUNICATION.value, Part.COMPUTE.value, Part.PAGEABLE_COPY.value]
    return np.select(cases, parts, Part.COPY.value).astype(np.uint8)
