"""A selection's exact activities, for `read`, `export` and a download."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..model.batch import Batch, coalesced
from ..model.digest import Cut
from ..model.errors import KinestreamError
from ..model.kinds import CALLS, GPU_WORK, NOTE_CATEGORY, SPANS, Kind
from ..model.losses import LEFT_OUT, UNCOUNTED, Loss
from ..model.periods import without
from ..model.process import Process
from ..model.recorded import RecordedProcess
from ..model.rows import NO_ROWS, Period, Rows
from ..model.sampling import is_stretch
from .exact import LAUNCH_REACH_NS, launch_times
from .one_span import narrowed
from .recording import Recording
from .selection import ResolvedSelection
from .summarise import cuts_of, incidents_of

MOST_ROWS_IN_ONE_FILE = 1_000_000


class Excerpt(NamedTuple):
    """One process's part of a file, from which `report` gives the selection's answers."""

    batch: Batch
    cut: Cut | None  # None if it is the whole process
    missing: list[Period]  # in order: the times whose activities are gone

    @property
    def missing_ns(self) -> int:
        return sum(end_ns - start_ns for start_ns, end_ns in self.missing)

    def after(self, earlier: "Excerpt") -> "Excerpt":
        """With the other in place of all that ends by the time from which this one is whole."""
        edge_ns, own, other = self.missing[-1][1], self.batch, earlier.batch
        rows = other.rows.where(other["end_ns"] < edge_ns), own.rows.where(own["end_ns"] >= edge_ns)
        missing = [(start, min(end, edge_ns)) for start, end in earlier.missing if start < edge_ns]
        named = own.snapshot.with_names_of(other.snapshot)
        gaps = (
            replace(loss, end_ns=min(loss.end_ns, edge_ns))
            for loss in other.losses
            if loss.reason == LEFT_OUT and loss.start_ns < edge_ns
        )
        batch = replace(own, rows=Rows.concat(rows), snapshot=named, losses=(*own.losses, *gaps))
        return Excerpt(batch, self.cut, missing)

    @property
    def losses(self) -> tuple[Loss, ...]:
        """So that a report on the file does not take what is missing for idle time."""
        gaps = ((own.start_ns, own.end_ns) for own in self.batch.losses if own.reason == LEFT_OUT)
        periods = without(self.missing, gaps)
        gone = (Loss("download", "no_longer_held", UNCOUNTED, *period) for period in periods)
        return (*self.batch.losses, *gone)


def batches_of(recording: Recording, selection: ResolvedSelection) -> Iterator[Batch]:
    """Oldest first, with the GPU work that was launched in the selection and ran after it, and
    the earlier launches and ops of the work that ran in it.

    Each process ends with an empty batch, which has its losses and incidents.
    """
    recording = narrowed(recording, selection.span)
    for recorded, period in selection.periods.items():
        if len(earlier := _context_before(recording, recorded, period)):
            yield Batch(recorded.process, earlier, int(earlier["end_ns"].max()))
    for recorded, rows in _launched_in(recording, selection):
        yield Batch(recorded.process, rows, int(rows["end_ns"].max()))
    yield from _endings(recording, selection).values()


def _launched_in(
    recording: Recording, selection: ResolvedSelection
) -> Iterator[tuple[RecordedProcess, Rows]]:
    periods = selection.periods
    reach = {
        own: (start_ns, end_ns + LAUNCH_REACH_NS) for own, (start_ns, end_ns) in periods.items()
    }
    for recorded, rows in recording.activities(reach):
        began_ns = np.minimum(launch_times(rows), rows["start_ns"])
        if len(rows := rows.where(began_ns <= periods[recorded][1])):
            yield recorded, rows


def _endings(recording: Recording, selection: ResolvedSelection) -> dict[RecordedProcess, Batch]:
    losses, told = recording.losses(selection.periods), incidents_of(recording, selection)
    return {
        recorded: Batch(
            *(recorded.process, NO_ROWS, to_ns),
            losses=(
                *(loss for own, loss in losses if own in (recorded, None)),
                *recording.damaged.values(),
            ),
            final=True,
            incidents=tuple(own.incident for own in told if own.process == recorded.process.key),
        )
        for recorded, (_, to_ns) in selection.periods.items()
    }


def _context_before(recording: Recording, recorded: RecordedProcess, period: Period) -> Rows:
    """What links up the period's first work again, and tells whether its ops were observed."""
    from_ns, to_ns = period
    columns = "start_ns", "launch_ns", "correlation", "op_id", "annotation_id"
    begun = Rows.concat(
        rows.pick(rows.is_kind(GPU_WORK | {Kind.CPU_OP}) & (launch_times(rows) < from_ns), *columns)
        for _, rows in recording.activities(
            {recorded: (from_ns, min(to_ns, from_ns + LAUNCH_REACH_NS))}
        )
    )
    if not len(begun):
        return NO_ROWS
    launched = begun["correlation"]
    ids = np.append(begun["op_id"], begun["annotation_id"])
    found = []
    for _, near in recording.activities({recorded: (int(launch_times(begun).min()), from_ns)}):
        is_launch = near.is_kind(CALLS) & np.isin(near["correlation"], launched[launched >= 0])
        is_op = near.is_kind(SPANS) & np.isin(near["id"], ids[ids != 0])
        found.append(
            near.where((is_launch | is_op | is_stretch(near)) & (near["end_ns"] < from_ns))
        )
    return Rows.concat(found)


def cuts_for_files(recording: Recording, selection: ResolvedSelection) -> dict[Process, Cut]:
    """A whole process needs none."""
    is_whole = selection.is_whole
    return {
        recorded.process: cut
        for recorded, cut in cuts_of(recording, selection).items()
        if not (recorded.process.origin.is_summarised or (is_whole and recorded.has_ended))
    }


def excerpts_of(
    recording: Recording, selection: ResolvedSelection, most_rows: float = MOST_ROWS_IN_ONE_FILE
) -> list[Excerpt]:
    """Raises KinestreamError if the activities are too many for one file."""
    batches, count = [], 0
    for batch in batches_of(recording, selection):
        if (count := count + len(batch)) > most_rows:
            raise KinestreamError(
                f"one file holds at most {most_rows:,} activities; "
                "choose less, or export to a folder"
            )
        batches.append(batch)
    joined = {own.process: own for own in coalesced(batches)}
    cuts = cuts_for_files(recording, selection)
    return [
        Excerpt(
            joined[own.process],
            cuts.get(own.process),
            _missing(recording.covered(own, period), period),
        )
        for own, period in selection.periods.items()
    ]


def for_one_file(parts: list[Excerpt]) -> list[Excerpt]:
    """None if there is no activity at all."""
    if not any(len(part.batch) for part in parts):
        return []
    noted = (part._replace(batch=noted_if_silent(part.batch, part.cut)) for part in parts)
    return [part for part in noted if len(part.batch)]


def noted_if_silent(batch: Batch, cut: Cut | None) -> Batch:
    """A rank that did nothing in the stretch still belongs in its file, which needs an event."""
    if len(batch) or not cut or batch.process.helper:
        return batch
    note = Rows.of(
        kind=Kind.INSTANT,
        category=[NOTE_CATEGORY],
        name=["no activity in this stretch"],
        start_ns=cut.period[1],
        end_ns=cut.period[1],
        pid=batch.process.pid,
        tid=batch.process.pid,
    )
    return replace(batch, rows=note)


def _missing(covered: list[Period], period: Period) -> list[Period]:
    edges = [period[0], *itertools.chain(*covered), period[1]]
    return [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]
