"""Sampled Python stacks as activities, so that they reach every file and client.

One lasts from the sample that first saw it to the next that saw another. Its name is the user's
line, and its metadata has the frames. Each thread's stacks have a lane of their own, since they
would cross that thread's ops.
"""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from ..columns.memo import Memo
from ..columns.table import Array
from .catalog import FRAMES_FIELD, RATE_FIELD
from .frames import line_of, stack_of
from .kinds import Kind
from .metadata import decode_metadata, encode_metadata
from .rows import FOREVER, NO_ROWS, Rows
from .text import printable

CATEGORY = "python_stack"
TRACED_CATEGORY = "python_function"  # Kineto's, with one activity for each call
STAGE = "stacks"  # of a loss that costs no other activity
# A lane's tid is its thread's plus the first, or its DataLoader worker's number plus the second.
THREAD_LANES, WORKER_LANES, END_OF_LANES = 800_000_000, 810_000_000, 810_000_064
WORKER = "DataLoader worker"


class Sample(NamedTuple):
    lane: int
    start_ns: int
    end_ns: int
    stack: str
    hz: float  # 0 if it is known to have lasted all that time


class ThreadStack(NamedTuple):
    """What a thread was doing when it was last seen."""

    name: str
    stack: str
    since_ns: int
    seen_ns: int


class ThreadState(Enum):
    """What the system says of a thread that has stalled."""

    UNKNOWN = 0
    RUNNING = 1
    IN_IO = 2  # it has just read or written something
    AWAITS_INPUT = 3
    BLOCKED = 4


class StackProgress(NamedTuple):
    """What a source tells the analysis with each shipment."""

    until_ns: int = FOREVER  # every stack up to this time has been shipped
    cost_ns: int = 0  # to the job, since the last shipment
    thread: ThreadState = ThreadState.UNKNOWN  # of the one that `StackNeeds` has named


class StackNeeds(NamedTuple):
    """What the analysis asks of the source in return."""

    until_ns: int = 0  # an incident waits for the stacks up to this time
    progress_ns: int = 0  # when the process last did anything
    is_overdue: bool = False  # its step
    awaits_data: bool = False
    suspect_tid: int = 0  # a thread that may be hanging
    clock_ns: int = 0  # how far the analysis had got, which can be a block or two behind


def _describe(sample: tuple[str, float]) -> bytes:
    return encode_metadata({FRAMES_FIELD: sample[0].split("\n"), RATE_FIELD: sample[1]})


def stack_in(metadata: dict[str, Any]) -> str:
    """Empty if it has none. A replayed file can hold anything."""
    frames = metadata.get(FRAMES_FIELD)
    texts = [printable(str(frame)[:1100]) for frame in frames] if type(frames) is list else []
    return stack_of(texts)


def _read(members: bytes) -> tuple[str, int]:
    """The stack, and the mean time between samples."""
    values = decode_metadata(members)
    hz = values.get(RATE_FIELD, 0)
    is_sampled = type(hz) in (int, float) and 0.001 <= hz <= 1e6
    return stack_in(values), round(1e9 / hz) if is_sampled else 0


_described, _parsed = Memo(_describe, limit=1 << 11), Memo(_read, limit=1 << 11)
_labels = Memo[str, str](lambda stack: line_of(stack).label, limit=1 << 11)


def stack_rows(pid: int, samples: Sequence[Sample]) -> Rows:
    if not samples:
        return NO_ROWS
    lanes, starts, ends, stacks, rates = zip(*samples, strict=True)
    return Rows.of(
        kind=Kind.OTHER,
        category=[CATEGORY],
        name=[_labels[stack] for stack in stacks],
        metadata=[_described[sample] for sample in zip(stacks, rates, strict=True)],
        start_ns=starts,
        end_ns=ends,
        pid=pid,
        tid=lanes,
    )


def is_stack_lane(tids: Array) -> Array:
    return np.asarray((tids >= THREAD_LANES) & (tids < END_OF_LANES))


def _of_category(rows: Rows, category: str, *columns: str) -> Rows:
    if "category" not in rows.columns:
        return NO_ROWS
    rows = rows.pick(rows["kind"] == Kind.OTHER.value, "category", *columns)
    return rows.where(rows["category"] == category).only(*columns)


def samples_in(rows: Rows) -> Rows:
    """Each with its stack as `name`, and the mean time between samples as `period_ns`."""
    rows = _of_category(rows, CATEGORY, "start_ns", "end_ns", "tid", "metadata")
    if not len(rows) or not len(rows := rows.where(is_stack_lane(rows["tid"]))):
        return NO_ROWS
    stacks, periods = zip(*map(_parsed.__getitem__, rows["metadata"]), strict=True)
    rows = rows.without("metadata").replace(
        name=np.array(stacks, object), period_ns=np.array(periods, np.int64)
    )
    return rows.where(rows["name"] != "")


def traced_calls_in(rows: Rows) -> Rows:
    rows = _of_category(rows, TRACED_CATEGORY, "start_ns", "end_ns", "tid", "name", "device")
    return rows.where(rows["device"] < 0).without("device")
