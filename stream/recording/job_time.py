"""Gives each nanosecond of one run to one part of goodput."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..columns.intervals import covered_before, union
from ..columns.table import Array
from ..model.interruption import CHECKPOINTS, COMPILATION, EVALUATION, SAVED, STALLS
from ..model.losses import PAUSED, Loss
from ..model.periods import shared
from ..model.rows import FOREVER, Period
from ..wire.store.tables import Interruptions
from .progress import Progress
from .recording import Recording
from .restarts import Attempt

PRODUCTIVE, REPEATED, STARTUP, HANGS = "productive", "repeated_steps", "startup", "hangs"
SHUTDOWN, DOWNTIME, UNKNOWN = "shutdown", "downtime", "unknown"
_MOST_HANGS_PLACED = 16
_SAMPLE_NS = 100_000_000
# Where these have lost data, a long step may be several, or hold anything.
_BLIND_STAGES = "collection", "collector", "socket", "agent", "subscribe", "hub"


class Layer(NamedTuple):
    """Periods, each with the time in it that goes to one part. That time is spread evenly."""

    part: str
    starts: Array
    ends: Array
    times: Array


class RunTime(NamedTuple):
    times: Counter[str]  # by part
    steps: Counter[str]  # productive and repeated
    checkpoints: int
    saved_steps: int | None  # that its last checkpoint holds
    all_steps: int  # also outside the selection


def time_of(
    recording: Recording,
    attempt: Attempt,
    period: Period,
    is_restarted: bool,
    losses: list[Loss],
) -> RunTime:
    """`period` may reach beyond the run's end, up to its restart."""
    saved_ns, hangs = _last_checkpoint_ns(attempt), [hang for hang, _ in attempt.hangs()]
    exact_at = [*period, *(sum(hang) // 2 for hang in hangs[-_MOST_HANGS_PLACED:])]
    exact_at += [] if saved_ns is None else [saved_ns]
    progress = Progress(recording, attempt.clock, attempt.minutes, exact_at)
    kept_ns = progress.start_of_step(saved_ns or 0) if is_restarted else FOREVER
    blind = [(loss.start_ns, loss.end_ns) for loss in losses if _is_blind(loss)]
    layers = [
        # The end of a hang is told a little late, so only the step that it is in counts.
        _whole(
            HANGS,
            (own for hang in hangs for own in shared([hang], [progress.around(sum(hang) // 2)])),
        ),
        *(_of_cause(attempt.interruptions, own) for own in (COMPILATION, CHECKPOINTS, EVALUATION)),
        _whole(DOWNTIME, [(attempt.stopped_ns, FOREVER)] * is_restarted),
        *_outside_steps(attempt, progress),
        _whole(UNKNOWN, blind),
        _between_steps(progress, blind),
        _of_cause(attempt.interruptions, STALLS),
        _whole(REPEATED, [(kept_ns, FOREVER)]),
        _whole(PRODUCTIVE, [period]),
    ]
    times = _shared_out(period, layers, _of_cause(attempt.of_others, CHECKPOINTS))
    first, last = (progress.steps_by(edge_ns) for edge_ns in period)
    kept = min(max(progress.steps_by(kept_ns), first), last)
    saves = attempt.interruptions.where(attempt.interruptions["cause"] == CHECKPOINTS)
    if not len(saves) and len(others := attempt.of_others):
        saves = others.where(others["cause"] == CHECKPOINTS)
        saves = saves.where(saves["rank"] == saves["rank"].min(initial=FOREVER))
    return RunTime(
        times,
        Counter({PRODUCTIVE: kept - first, REPEATED: last - kept}),
        int(saves.touching(period)["visits"].sum()),
        None if saved_ns is None else progress.steps_by(saved_ns),
        progress.steps,
    )


def _is_blind(loss: Loss) -> bool:
    return loss.reason == PAUSED or loss.stage in _BLIND_STAGES


def _last_checkpoint_ns(attempt: Attempt) -> int | None:
    """Not one that the crash has cut short, unless a library has said that it was written."""
    rows = Interruptions.concat([attempt.interruptions, attempt.of_others])
    ends, is_save = rows["end_ns"], rows["cause"] == CHECKPOINTS
    failures = [since_ns for (since_ns, _), has_ended in attempt.hangs() if not has_ended]
    failed_ns = min([attempt.stopped_ns if attempt.crash else FOREVER, *failures])
    is_cut = is_save & (rows["start_ns"] <= failed_ns + _SAMPLE_NS) & (ends >= failed_ns)
    if not failures and (is_whole := is_save & ~is_cut).any():  # it may have just been finished
        usual_ns = rows["time_ns"][is_whole].sum() / max(rows["visits"][is_whole].sum(), 1)
        is_cut &= rows["time_ns"] < 0.9 * usual_ns
    if attempt.crash and attempt.crash.details.get("cause") in ("preempted", "interrupted"):
        is_cut[:] = False  # a job answers those with a checkpoint
    # A nanosecond earlier, since a rough one can be placed at the very end of its step.
    ends = np.append(ends[is_save & ~is_cut] - 1, ends[rows["cause"] == SAVED])
    return int(ends.max()) if len(ends) else None


def _outside_steps(attempt: Attempt, progress: Progress) -> list[Layer]:
    run, stopped_ns = attempt.run, attempt.stopped_ns
    if not progress.steps:
        has_begun = bool(len(attempt.minutes))
        return [_whole(STARTUP if has_begun else UNKNOWN, [(0, FOREVER)])]
    first_ns, last_ns = progress.period
    stalled = [(last_ns + 2 * progress.usual_ns, stopped_ns)] if attempt.crash else []
    is_over = attempt.crash or not run.is_unfinished
    return [
        _whole(STARTUP if progress.has_startup else UNKNOWN, [(0, first_ns)]),
        _whole(STALLS, stalled),
        _whole(SHUTDOWN if is_over else UNKNOWN, [(last_ns, FOREVER)]),
    ]


def _between_steps(progress: Progress, blind: list[Period]) -> Layer:
    """The time that no step accounts for, as between two cells of a notebook."""
    starts = np.append(progress.ends[:-1], progress.starts)
    ends = np.append(progress.starts[1:], progress.ends)
    known = _whole(UNKNOWN, blind)
    times = ends - starts - np.append(np.zeros_like(progress.times[1:]), progress.times)
    times -= np.subtract(*(covered_before(known.starts, known.ends, at) for at in (ends, starts)))
    return Layer(UNKNOWN, starts[times > 0], ends[times > 0], times[times > 0])


def _whole(part: str, periods: Iterable[Period]) -> Layer:
    own = [period for period in periods if period[0] < period[1]]
    starts, ends = union(*np.array(own, np.int64).reshape(-1, 2).T)
    return Layer(part, starts, ends, ends - starts)


def _of_cause(rows: Interruptions, cause: str) -> Layer:
    rows = rows.where((rows["cause"] == cause) & (rows["end_ns"] > rows["start_ns"]))
    return Layer(cause, rows["start_ns"], rows["end_ns"], rows["time_ns"])


def _shared_out(period: Period, layers: list[Layer], elsewhere: Layer) -> Counter[str]:
    """An earlier layer hides the later ones. A stall during a checkpoint `elsewhere` is that."""
    own = (edges for layer in (*layers, elsewhere) for edges in (layer.starts, layer.ends))
    edges = np.unique(np.concatenate([np.array(period), *own]).clip(*period))
    left, times = np.diff(edges), Counter[str]()
    for layer in layers:
        taken = np.minimum(_spread(layer, edges), left)
        left -= taken
        if layer.part in (STALLS, SHUTDOWN):
            waited = np.minimum(_spread(elsewhere, edges), taken)
            times[elsewhere.part] += int(waited.sum())
            taken -= waited
        times[layer.part] += int(taken.sum())
    return times


def _spread(layer: Layer, edges: Array) -> Array:
    """Its time between each edge and the next. All its own edges are among them, or outside."""
    firsts, lasts = (edges.searchsorted(own.clip(edges[0], edges[-1])) for own in layer[1:3])
    changes, shares = np.zeros(len(edges)), layer.times / (layer.ends - layer.starts)
    np.add.at(changes, firsts, shares)
    np.add.at(changes, lasts, -shares)
    lengths, shares = np.diff(edges), changes.cumsum()[:-1].clip(0, 1)
    # A float has too few digits for the nanoseconds of a year.
    return np.where(shares > 1 - 1e-12, lengths, (shares * lengths).round().astype(np.int64))
