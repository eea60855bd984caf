"""The record of what was not delivered."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ..columns.intervals import union
from ..columns.table import Array
from .rows import LATEST_NS, Period, Rows
from .stacks import STAGE as STACKS_STAGE

UNCOUNTED = 0
NO_END = LATEST_NS - 1  # of a loss that goes on for as long as its process did
GPU_STOPPED = "gpu_data_stopped"
PAUSED = "paused"  # the user asked for it, so it is no drop, and its time is in no table
# By plan, to keep the files within their budget. It is no drop, and its time is unknown to a reader
# of that file's activities.
LEFT_OUT = "left_out"
CUT_OFF = "cut_off"
UNFINISHED_FILE, UNFINISHED_RUN = "unfinished_file", "unfinished_run"
_LEAVE_THE_REST_WHOLE = "sampler_failed", GPU_STOPPED, UNFINISHED_RUN
_MOST_APART = 48  # a trace file and a message to a hub hold 64
# These activities reach the sinks, and are missing only from the answers.
ANALYSIS_FAILED = "agent", "analysis_failed"


@dataclass(frozen=True)
class Loss:
    """`count` activities from about this period were dropped at `stage`, for `reason`.

    A count of 0 says that nobody could count them, as when a process was killed.
    """

    stage: str
    reason: str
    count: int
    start_ns: int
    end_ns: int


def loss_of(rows: Rows, stage: str, reason: str) -> tuple[Loss, ...]:
    """The loss of these activities, or none if there are none."""
    if not len(rows):
        return ()
    period = int(rows["start_ns"].min()), int(rows["end_ns"].max())
    return (Loss(stage, reason, len(rows), *period),)


def left_out_in(gaps: list[Period], stage: str, count: int) -> list[Loss]:
    """A loss for each gap. They share the count by their lengths."""
    lengths = list(itertools.accumulate(end_ns - start_ns + 1 for start_ns, end_ns in gaps))
    counts = itertools.pairwise([0, *(count * length // lengths[-1] for length in lengths)])
    return [
        Loss(stage, LEFT_OUT, after - before, *gap)
        for gap, (before, after) in zip(gaps, counts, strict=True)
    ]


def hides_activities(loss: Loss) -> bool:
    """Whether it leaves holes among the ops and GPU work that there are."""
    return loss.stage != STACKS_STAGE and loss.reason not in _LEAVE_THE_REST_WHOLE


def periods_of(losses: Iterable[Loss]) -> tuple[Array, Array]:
    """Ordered and disjoint."""
    periods = [(loss.start_ns, loss.end_ns) for loss in losses if loss.start_ns < loss.end_ns]
    return union(*np.array(periods, np.int64).reshape(-1, 2).T)


def merge_losses(losses: Iterable[Loss]) -> tuple[Loss, ...]:
    """One loss per stage and reason, covering all of its kind."""
    merged: dict[tuple[str, str], Loss] = {}
    for loss in losses:
        known = merged.get((loss.stage, loss.reason))
        merged[loss.stage, loss.reason] = (
            loss
            if known is None
            else replace(
                known,
                count=known.count + loss.count,
                start_ns=min(known.start_ns, loss.start_ns),
                end_ns=max(known.end_ns, loss.end_ns),
            )
        )
    return tuple(merged.values())


def compact_losses(losses: Iterable[Loss], most: int = _MOST_APART) -> tuple[Loss, ...]:
    """Merges those of a stage and reason that touch, and the nearest until `most` are left."""
    ordered = sorted(losses, key=lambda loss: (loss.stage, loss.reason, loss.start_ns))
    distances = {
        at: later.start_ns - earlier.end_ns
        for at, (earlier, later) in enumerate(itertools.pairwise(ordered), 1)
        if (earlier.stage, earlier.reason) == (later.stage, later.reason)
    }
    joined = set(sorted(distances, key=distances.__getitem__)[: max(len(ordered) - most, 0)])
    compact: list[Loss] = []
    for at, loss in enumerate(ordered):
        if at in joined or (at in distances and loss.start_ns <= compact[-1].end_ns):
            (loss,) = merge_losses((compact.pop(), loss))
        compact.append(loss)
    return tuple(compact)


class Dropped(Struct, omit_defaults=True):
    """All the losses of one stage and reason. Only uncounted ones have a period."""

    stage: str
    reason: str
    count: int
    start_ns: int | None = None
    end_ns: int | None = None


class LeftOut(Struct):
    """How many activities one stage has left out by plan."""

    stage: str
    count: int


class Uncounted(NamedTuple):
    """The uncounted losses of one stage and reason. Those whose periods overlap are one."""

    times: int
    first_ns: int
    latest: Loss


class Ledger:
    """A session's losses by stage and reason. Safe to use from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[tuple[str, str]] = Counter()
        self._uncounted: dict[tuple[str, str], Uncounted] = {}
        self._left_out, self._recalled = Counter[str](), Counter[str]()

    def add(self, stage: str, reason: str, count: int) -> None:
        if count:
            with self._lock:
                self._counts[stage, reason] += count

    def leave_out(self, stage: str, count: int) -> None:
        with self._lock:
            self._left_out[stage] += count

    def recall(self, stage: str, count: int) -> None:
        """These had been left out, and are written after all."""
        with self._lock:
            self._recalled[stage] += count

    def thinning(self) -> tuple[Counter[str], Counter[str]]:
        """By stage, all that was left out, and what of that was recalled. Neither ever falls."""
        with self._lock:
            return self._left_out.copy(), self._recalled.copy()

    def left_out(self) -> list[LeftOut]:
        left_out, recalled = self.thinning()
        return [LeftOut(stage, max(left_out[stage] - recalled[stage], 0)) for stage in left_out]

    def record(self, loss: Loss) -> None:
        if loss.reason == PAUSED:
            return
        if loss.reason == LEFT_OUT:
            self.leave_out(loss.stage, loss.count)
            return
        if loss.count != UNCOUNTED:
            self.add(loss.stage, loss.reason, loss.count)
            return
        with self._lock:
            key = loss.stage, loss.reason
            times, first_ns, latest = self._uncounted.get(key, (1, loss.start_ns, loss))
            if loss.start_ns <= latest.end_ns and latest.start_ns <= loss.end_ns:
                (latest,) = merge_losses((latest, loss))
            else:
                times, latest = times + 1, max(latest, loss, key=lambda one: one.end_ns)
            self._uncounted[key] = Uncounted(times, min(first_ns, loss.start_ns), latest)

    def counts(self) -> dict[tuple[str, str], int]:
        with self._lock:
            return dict(self._counts)

    def uncounted(self) -> dict[tuple[str, str], Uncounted]:
        with self._lock:
            return dict(self._uncounted)

    def listed(self) -> list[Dropped]:
        return [Dropped(*why, count) for why, count in self.counts().items()] + [
            Dropped(*why, UNCOUNTED, losses.first_ns, losses.latest.end_ns)
            for why, losses in self.uncounted().items()
        ]


def _time_text(time_ns: int) -> str:
    moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=int(time_ns) // 1000)
    return f"{moment:%Y-%m-%dT%H:%M:%S}.{moment.microsecond // 1000:03}Z"


def loss_text(dropped: Dropped) -> str:
    why = f"{dropped.stage} {dropped.reason}"
    if dropped.start_ns is None or dropped.end_ns is None:
        return f"{dropped.count:,} {why}"
    start, end = _time_text(dropped.start_ns), _time_text(dropped.end_ns)
    until = " on" if dropped.end_ns == NO_END else f" to {end}" * (end != start)
    return f"an unknown number ({why}, from {start}{until})"


def left_out_text(left_out: list[LeftOut]) -> str:
    places = {"trace_file": "the Chrome traces", "store": "the store's exact activities"}
    counts = (
        f"{f'{own.count:,}' if own.count else 'some'} from {places.get(own.stage, 'these files')}"
        for own in left_out
    )
    return f"left out by plan (--write-mb-per-s): {', '.join(counts)}"


def dropped_text(dropped: list[Dropped]) -> str:
    return f"dropped: {', '.join(map(loss_text, dropped)) or 'nothing'}"
