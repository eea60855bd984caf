"""Finds the op of each launch, and the thread of a backward op, where a file does not say."""

import numpy as np

from ...stream.columns.intervals import innermost_on_lane
from ...stream.columns.table import Array
from ...stream.model.kinds import SPANS, Kind
from ...stream.model.rows import kind_table
from .index import Flag, Index

_CLEAR_SHARE = 0.9


def mend_op_ids(index: Index, calls: Array, launched: Array) -> None:
    """Where an id says nothing, the op around the launch is taken. Both are lists of rows."""
    ids, correlations = index["id"], index["number"]
    # Kineto wrote a call's own correlation id here: in 2022 and 2023 always, and for a while
    # longer when it had no op. Following that id would lead to an unrelated op.
    ids[launched[ids[launched] == correlations[launched]]] = 0
    is_unsure = ids[calls] == correlations[calls]
    if not ids[calls].any() and not ids[launched].any():  # as some builds for ROCm write them
        is_unsure[:] = True
    if len(shared := _renumber_shared_ids(index)):
        is_unsure |= np.isin(ids[calls], shared)
        ids[launched[np.isin(ids[launched], shared)]] = 0
    _link_by_time(index, calls[is_unsure])


def _renumber_shared_ids(index: Index) -> Array:
    """Gives each span an id of its own. Returns those that several had."""
    ids = index["id"]
    spans = np.flatnonzero(kind_table(SPANS)[index["kind"]] & (ids > 0))
    spans = spans[ids[spans].argsort(kind="stable")]
    repeats = spans[1:][ids[spans[1:]] == ids[spans[:-1]]]
    shared = np.unique(ids[repeats])
    ids[repeats] = ids.max() + 1 + np.arange(len(repeats))
    return shared


def _link_by_time(index: Index, calls: Array) -> None:
    ids, tids, starts, ends = (index[name] for name in ("id", "tid", "start_ns", "end_ns"))
    ids[calls] = 0
    if len(calls) and len(ops := np.flatnonzero(index["kind"] == Kind.CPU_OP.value)):
        found = innermost_on_lane((tids[ops], starts[ops], ends[ops]), tids[calls], starts[calls])
        calls, around = calls[found >= 0], ops[found[found >= 0]]
        unnumbered = np.unique(around[ids[around] == 0])
        ids[unnumbered] = ids.max() + 1 + np.arange(len(unnumbered))
        ids[calls] = ids[around]


def forward_thread(index: Index) -> int | None:
    """The thread that autograd's threads work for. A file names it only by torch's own number."""
    tids, starts, ends, numbers = (index[name] for name in ("tid", "start_ns", "end_ns", "number"))
    is_backward = index["flags"] & Flag.BACKWARD.value > 0
    if not len(backward := np.flatnonzero(is_backward)):
        return None
    # Under checkpointing, a backward op has forward ops inside it.
    spans = np.flatnonzero(kind_table(SPANS)[index["kind"]] & ~is_backward)
    around = tids[backward], starts[backward], ends[backward]
    spans = spans[innermost_on_lane(around, tids[spans], starts[spans]) < 0]
    numbered = spans[numbers[spans] >= 0]
    # A forward op shares its sequence number with its backward op. A thread that only loads data
    # stays at one number, so each counts once.
    paired = numbered[np.isin(numbers[numbered], numbers[backward])]
    paired_tids = np.unique(np.stack([tids[paired], numbers[paired]]), axis=1)[0]
    for votes in (paired_tids, tids[numbered], tids[spans]):
        if len(votes):
            threads, counts = np.unique(votes, return_counts=True)
            # With several threads that train, none is better than the wrong one.
            is_clear = counts.max() >= _CLEAR_SHARE * counts.sum()
            return int(threads[counts.argmax()]) if is_clear else None
    return None
