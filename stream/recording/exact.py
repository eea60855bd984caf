"""The tables of a period, from its activities."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..analysis.budget.estimates import Estimator
from ..analysis.tables.declarations import ESTIMATES
from ..analysis.tables.sums import sum_activities
from ..analysis.tables.trimming import DigestSum
from ..analysis.time.accountant import Accountant
from ..analysis.time.idle import UNOBSERVED
from ..analysis.time.split import OPEN_GAP_NS, last_begun
from ..columns.intervals import groups
from ..columns.table import Array
from ..model.digest import Cut, Tables
from ..model.extent import CPU, Neighbour
from ..model.kinds import GPU_WORK, Kind
from ..model.losses import Loss
from ..model.outline import Outline
from ..model.process import Process
from ..model.recorded import RecordedProcess
from ..model.rows import FOREVER, NO_ROWS, NO_TIME, Period, Rows
from ..model.sampling import is_stretch
from ..model.tally import Tally
from ..wire.store.tables import Steps
from .recording import Recording

LAUNCH_REACH_NS = 10 * 10**9  # how long after its launch GPU work is looked for
MOST_NAMES = 1 << 13
_CHUNK_ROWS = 1 << 17
_NEAR_NS, _FURTHER = 10**6, 10


class Accounted(NamedTuple):
    tables: Tables
    outlines: list[Outline]


def accounted(
    process: Process, cut: Cut, parts: Iterable[Rows], losses: Iterable[Loss] = ()
) -> Accounted:
    """`parts` follow each other by their activities' starts."""
    accountant, total = Accountant(process, cut), DigestSum(MOST_NAMES)
    accountant.add([], losses)
    for rows, known_ns in _chunks(parts):
        accountant.add([rows])
        is_last = known_ns == FOREVER
        until_ns = FOREVER if is_last else accountant.settled_until(known_ns)
        total.add(accountant.settle(until_ns, is_last)[0])
    tables = _scaled_to_period(total.tables, accountant.estimator.represented_ns)
    return Accounted(tables, accountant.outliner.take())


def _chunks(parts: Iterable[Rows]) -> Iterator[tuple[Rows, int]]:
    """Each with the time by which all have begun. Equal activities always give equal chunks."""
    held = NO_ROWS
    for part in parts:
        held = Rows.concat([held, part])
        while len(held) > _CHUNK_ROWS:
            edge_ns = int(np.partition(held["start_ns"], _CHUNK_ROWS)[_CHUNK_ROWS])
            is_before = held["start_ns"] <= edge_ns
            yield _normal(held.where(is_before)), edge_ns
            held = held.where(~is_before)
    yield _normal(held), FOREVER


def _normal(rows: Rows) -> Rows:
    """The column `probability` says that there was a budget, and not every source keeps to that."""
    if is_stretch(rows).any() or (rows["probability"] < 1).any():
        return rows.replace(probability=rows["probability"])
    return rows.without("probability")


def _scaled_to_period(tables: Tables, represented_ns: float) -> Tables:
    """What was observed in a period stands for the rest of it, and for nothing outside."""
    key = ESTIMATES["cpu_ops"], CPU
    if key not in tables:
        return tables
    missed_ns = tables["coverage", CPU].column().get(UNOBSERVED, 0)
    scaled = tables[key].values * (missed_ns / max(represented_ns, 1))
    return tables | {key: Tally(tables[key].names, scaled.round().astype(np.int64))}


def read_in_order(
    recording: Recording, recorded: RecordedProcess, period: Period
) -> Iterator[Rows]:
    """In slices, so that a long period takes little memory."""
    for from_ns, to_ns in _slices(recording, recorded, period):
        rows = read(recording, recorded, (from_ns, to_ns))
        yield rows if from_ns == period[0] else rows.where(rows["start_ns"] >= from_ns)


def _slices(recording: Recording, recorded: RecordedProcess, period: Period) -> Iterator[Period]:
    from_ns, to_ns = period
    if to_ns - from_ns < _NEAR_NS or recording.count(recorded, period) <= 2 * _CHUNK_ROWS:
        yield period
    else:
        middle_ns = (from_ns + to_ns) // 2
        yield from _slices(recording, recorded, (from_ns, middle_ns))
        yield from _slices(recording, recorded, (middle_ns + 1, to_ns))


def read(recording: Recording, recorded: RecordedProcess, period: Period) -> Rows:
    return Rows.concat(rows for _, rows in recording.activities({recorded: period}))


def neighbours(
    recording: Recording, recorded: RecordedProcess, period: Period
) -> tuple[Neighbour, ...]:
    """Each GPU's last work before the period and its first after, which explain the gaps there."""
    from_ns, to_ns = period
    counted = [own for own in recorded.extent.periods if own.device != CPU]
    began_ns = {own.device: own.start_ns for own in counted if own.start_ns < from_ns <= own.end_ns}
    going_on = {own.device for own in counted if own.start_ns <= to_ns <= own.end_ns}
    before = after = NO_ROWS
    for reach_ns in _reaches():
        near = from_ns - reach_ns, from_ns
        if not began_ns or recording.count(recorded, near) > 8 * _CHUNK_ROWS:
            break
        work = _work_in(read(recording, recorded, near))
        before = last_begun(work.where(work["end_ns"] < from_ns))
        began_ns = {
            at: ns for at, ns in began_ns.items() if ns < near[0] and at not in before["device"]
        }
    for reach_ns in _reaches(OPEN_GAP_NS) if going_on else ():
        work = _work_in(read(recording, recorded, (to_ns, to_ns + reach_ns)))
        after = _first_begun(work.where(work["start_ns"] > to_ns))
        if going_on <= set(after["device"].tolist()):
            break
    work = Rows.concat([before, after])
    found = map(Neighbour, *(work[name].tolist() for name in Neighbour._fields))
    return (*found, *(recorded.process.cut.neighbours if recorded.process.cut else ()))


def _reaches(most_ns: int = FOREVER) -> Iterator[int]:
    reach_ns = _NEAR_NS
    while reach_ns <= most_ns:
        yield reach_ns
        reach_ns *= _FURTHER


def _work_in(rows: Rows) -> Rows:
    return sum_activities([rows.where(rows.is_kind(GPU_WORK))]).work


def _first_begun(work: Rows) -> Rows:
    starts = work["start_ns"]
    own = (at[starts.take(at) == starts.take(at).min()] for _, at in groups(work["device"]))
    return Rows.concat(map(work.take, own))


def launch_times(rows: Rows) -> Array:
    return np.where(rows["launch_ns"] == NO_TIME, rows["start_ns"], rows["launch_ns"])


def launched_by_steps(recording: Recording, recorded: RecordedProcess, steps: Steps) -> Tables:
    """The sums of what these steps have launched, wherever the GPU has run it."""
    starts, ends = steps["start_ns"], steps.ends
    estimator, total = Estimator(), DigestSum(MOST_NAMES)
    period = int(starts[0]), int(ends.max()) + LAUNCH_REACH_NS
    for _, rows in recording.activities({recorded: period}):
        times = launch_times(rows)
        at = starts.searchsorted(times, "right") - 1
        is_inside = (at >= 0) & (times < ends.take(at))
        inside = rows.where(is_inside & rows.is_kind(GPU_WORK | {Kind.CPU_OP}))
        estimator.add([inside])
        total.add(sum_activities([inside], recorded.extent.earlier_work).tables)
    total.add(estimator.take(final=True))
    return total.tables
