"""The ways in which a table is summed from activities."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...columns.loops import group_rows
from ...columns.memo import factorize
from ...model.kinds import GPU_WORK, Kind
from ...model.rows import NO_TIME, Rows
from ...model.tally import Tally, tally, tally_indexed
from ..ranks.collective_names import collectives_of, transferred
from ..time.split import Part
from .classify import Role, copy_direction, kernel_class, span_role

PAIR_SEPARATOR = "\0"
_KERNELS = frozenset({Kind.KERNEL})


class Summing(NamedTuple):
    """`tally` gets the activities of these kinds, with these columns and their times.

    GPU work is summed for each device, and has a `part`. All else is summed for the host.
    """

    kinds: frozenset[Kind]
    columns: tuple[str, ...]
    tally: Callable[[Rows], Tally]
    # The row for a text of the first column, if that decides. The page can then find a row's calls.
    row_of: Callable[[str], str] | None = None


def time_by(
    column: str,
    kinds: frozenset[Kind],
    rename: Callable[[Any], str] = str,
    histogram: bool = False,
) -> Summing:
    """The calls, their time and the longest, for each value of a column."""

    def by_text(rows: Rows) -> Tally:
        starts, durations = rows["start_ns"], rows["end_ns"] - rows["start_ns"]
        found = tally_indexed(
            *factorize(rows.held(column)), durations, histogram=histogram, starts=starts
        )
        return found.renamed(rename)

    return Summing(kinds, (column,), by_text, rename)


def without_step_number(name: str) -> str:
    return "ProfilerStep" if span_role[name] == Role.STEP.value else name


def _classes(kernels: Rows) -> Tally:
    by_name = tally(kernels.held("name"), kernels["end_ns"] - kernels["start_ns"])
    return by_name.renamed(kernel_class.__getitem__)


def _kernel_ops(kernels: Rows) -> Tally:
    names, name_at = factorize(kernels.held("name"))
    ops, op_at = factorize(kernels.held("op"))
    firsts, index = group_rows(name_at.astype(np.int64) * len(ops) + op_at)
    pairs = ((names[name_at[first]], ops[op_at[first]]) for first in firsts.tolist())
    durations = kernels["end_ns"] - kernels["start_ns"]
    return tally_indexed(list(map(PAIR_SEPARATOR.join, pairs)), index, durations)


def _launch_delays(work: Rows) -> Tally:
    launched = work["launch_ns"] != NO_TIME
    delays = np.maximum(work["start_ns"][launched] - work["launch_ns"][launched], 0)
    return tally_indexed([""], np.zeros(len(delays), np.intp), delays, histogram=True)


def _with_bytes(rows: Rows, size: str = "size") -> Tally:
    moved = transferred(rows.held("metadata"), size)
    return tally(rows.held("name"), rows["end_ns"] - rows["start_ns"], moved)


def _copies(copies: Rows) -> Tally:
    return _with_bytes(copies).renamed(copy_direction.__getitem__)


def communication_in(work: Rows) -> Rows:
    """The kernels that communicate, each named for its collective."""
    kernels = work.where(work["part"] == Part.COMMUNICATION.value)
    return kernels.replace(name=collectives_of(kernels)) if len(kernels) else kernels


def _collectives(kernels: Rows) -> Tally:
    return _with_bytes(communication_in(kernels))


def _bus(kernels: Rows) -> Tally:
    """Those whose size and group are known, with the bytes that crossed a link."""
    kernels = communication_in(kernels)
    return _with_bytes(
        kernels.where(transferred(kernels.held("metadata"), "bus_size") > 0), "bus_size"
    )


_OF_COLLECTIVES = "part", "name", "annotation", "metadata"
ANNOTATIONS = time_by("annotation", GPU_WORK, without_step_number)
CPU_OPS = time_by("name", frozenset({Kind.CPU_OP}))
CLASSES = Summing(_KERNELS, ("name",), _classes, kernel_class.__getitem__)
KERNEL_OPS = Summing(_KERNELS, ("name", "op"), _kernel_ops)
LAUNCH_DELAYS = Summing(GPU_WORK, ("launch_ns",), _launch_delays)
COPIES = Summing(frozenset({Kind.GPU_MEMCPY}), ("name", "metadata"), _copies)
COLLECTIVES = Summing(GPU_WORK, _OF_COLLECTIVES, _collectives)
BUS = Summing(GPU_WORK, _OF_COLLECTIVES, _bus)
