"""Finds the one span that a selection names, and leaves other requests' work out of its period."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ..analysis.incidents.slow.span_places import threads_over
from ..analysis.incidents.slow.span_times import COLUMNS, Span
from ..columns.intervals import groups, intersect
from ..columns.memo import of_distinct
from ..columns.table import Array
from ..config.selection import Condition
from ..config.times import time_text
from ..link.autograd import backward_ops_in
from ..link.turns import done_in, is_turn, turns_in, working_periods
from ..model.catalog import CATALOG, QUEUED_FIELD
from ..model.errors import KinestreamError
from ..model.kinds import CALLS, GPU_WORK, SPANS, Kind
from ..model.latencies import family_of
from ..model.metadata import decode_metadata, encode_metadata, whole
from ..model.recorded import RecordedProcess
from ..model.rows import Period, Rows
from ..model.stacks import THREAD_LANES, is_stack_lane
from ..model.text import duration_text, short_label
from .exact import LAUNCH_REACH_NS
from .recording import Periods, Recording, holds_all

_LISTED, _MOST_NAMES = 8, 4096
_LAUNCHED, _ON_THREADS = GPU_WORK | {Kind.CUDA_SYNC}, SPANS | CALLS | {Kind.INSTANT}


@dataclass(frozen=True)
class SelectedSpan:
    recorded: RecordedProcess
    row: Rows
    working: Rows  # when each thread worked for it; empty if that is not known
    threads: Rows  # the one that it depended on at each time
    backward_ops: Rows

    def owns(self, rows: Rows) -> Array:
        """What is no thread's own, such as a collection or a counter, is every span's."""
        is_launched, tids, ids = rows.is_kind(_LAUNCHED), rows["tid"], rows["id"]
        is_own = done_in(
            self.working,
            np.where(is_launched, rows["launch_tid"], tids),
            np.where(is_launched, rows["launch_ns"], rows["start_ns"]),
            self.backward_ops,
        )
        is_on_gpu = rows["kind"] == Kind.GPU_USER_ANNOTATION.value
        is_stack = _is_stack(rows)
        is_own |= is_on_gpu & (ids == self.row["id"][0])
        is_own |= is_stack & np.isin(tids, THREAD_LANES + self.working["tid"])
        has_owner = is_launched | is_on_gpu | is_stack | rows.is_kind(_ON_THREADS) | is_turn(rows)
        return np.asarray(is_own | ~has_owner | (not len(self.working)))

    def on_one_thread(self, rows: Rows) -> Rows:
        """As if the main thread had done it all, so that that thread's tables are the span's."""
        if not len(self.working):
            return rows
        main_tid = self.recorded.extent.main_tid or self.recorded.process.pid
        stacks, rows = rows.where(_is_stack(rows)), rows.where(~_is_stack(rows))
        tids, launch_tids, own = rows["tid"], rows["launch_tid"], self.working["tid"]
        parts = [
            rows.replace(
                tid=np.where(rows.is_kind(_ON_THREADS) & np.isin(tids, own), main_tid, tids),
                launch_tid=np.where(np.isin(launch_tids, own), main_tid, launch_tids),
            )
        ]
        for tid, at in groups(self.threads["tid"]):
            seen = stacks.where(stacks["tid"] == THREAD_LANES + tid).sorted_by("start_ns")
            periods = self.threads["start_ns"].take(at), self.threads["end_ns"].take(at)
            starts, ends, kept = intersect(*periods, seen["start_ns"], seen["end_ns"])
            lanes = np.full(len(kept), THREAD_LANES + main_tid)
            parts.append(seen.take(kept).replace(start_ns=starts, end_ns=ends, tid=lanes))
        return Rows.concat(parts)

    def coverage_text(self, is_exact: bool = True) -> str:
        start_ns, end_ns, members = next(self.row.tuples("start_ns", "end_ns", "metadata"))
        text = f"{_text_of(self.recorded, self.row)} took {duration_text(end_ns - start_ns)}"
        if queued_ns := whole(decode_metadata(members), QUEUED_FIELD):
            text += f", of which {duration_text(queued_ns)} in an executor's queue"
        if not (is_exact and len(self.working)):
            return f"{text}. This covers all that its process did meanwhile, also for others"
        return (
            f"{text}. This covers its own ops and GPU work, until that ended; "
            "time that the process gave to others counts as idle"
        )


def _is_stack(rows: Rows) -> Array:
    return np.asarray((rows["kind"] == Kind.OTHER.value) & is_stack_lane(rows["tid"]))


class _OwnActivities:
    """A recording whose activities are only those of one span."""

    def __init__(self, recording: Recording, span: SelectedSpan, on_one_thread: bool) -> None:
        self._recording, self._span, self._on_one_thread = recording, span, on_one_thread

    def activities(self, periods: Periods) -> Iterator[tuple[RecordedProcess, Rows]]:
        for recorded, rows in self._recording.activities(periods):
            rows = rows.where(self._span.owns(rows))
            if len(rows := self._span.on_one_thread(rows) if self._on_one_thread else rows):
                yield recorded, rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._recording, name)


def narrowed(
    recording: Recording, span: SelectedSpan | None, on_one_thread: bool = False
) -> Recording:
    return cast(Recording, _OwnActivities(recording, span, on_one_thread)) if span else recording


def select_span(
    recording: Recording, periods: Periods, name: str, where: tuple[Condition, ...]
) -> tuple[SelectedSpan, Period]:
    """Its period lasts until its GPU work has ended. Raises KinestreamError unless there is one."""
    recorded, row = _find(recording, periods, name, where)
    start_ns, end_ns = next(row.tuples("start_ns", "end_ns"))
    turns, backward_ops = [], []
    for _, rows in recording.activities({recorded: (start_ns, end_ns)}):
        turns.append(turns_in(rows.where(rows["id"] == row["id"][0])))
        backward_ops.append(backward_ops_in(rows))
    working = working_periods(row, Rows.concat(turns))
    threads = threads_over(Span(*next(row.tuples(*COLUMNS))), Rows.concat(turns))
    span = SelectedSpan(recorded, row, working, threads, Rows.concat(backward_ops))
    done_ns = end_ns
    for _, rows in recording.activities({recorded: (end_ns, end_ns + LAUNCH_REACH_NS)}):
        work = rows.where(rows.is_kind(GPU_WORK) & (len(working) > 0))
        done_ns = int(work["end_ns"][span.owns(work)].max(initial=done_ns))
    return span, recorded.within((start_ns, done_ns))


def _find(
    recording: Recording, periods: Periods, name: str, where: tuple[Condition, ...]
) -> tuple[RecordedProcess, Rows]:
    def is_match(members: bytes) -> bool:
        metadata = decode_metadata(members)
        return all(condition.holds_for(metadata) for condition in where)

    names, named, matching = Counter[str](), _Found(), _Found()
    for recorded, rows in recording.activities(periods):
        spans = rows.pick(rows["kind"] == Kind.USER_ANNOTATION.value, *COLUMNS)
        families = [family_of[own] for own in spans["name"]]
        names.update(families if len(names) < _MOST_NAMES else filter(names.get, families))
        spans = spans.where((spans["name"] == name) | (np.array(families, object) == name))
        if len(spans):
            named.add(recorded, spans)
            matching.add(recorded, spans.where(of_distinct(spans["metadata"], is_match, np.bool_)))
    if matching.count == 1:
        return matching.first[0]
    label, wanted = short_label(name), " and ".join(condition.text for condition in where)
    if matching.count:
        raise KinestreamError(
            f"{matching.count:,} spans are named {label}{f' and have {wanted}' * bool(where)}; "
            f"choose one with --where, --rank, --from or --to. They are {matching.text}"
        )
    if named.count:
        problem = f"no span named {label} has {wanted}. There are {named.text}"
    else:
        listed = (f"{short_label(own)} ({count:,})" for own, count in names.most_common(_LISTED))
        problem = f"no span is named {label}. There are {', '.join(listed) or 'no spans'}"
    if not holds_all(recording, periods):
        problem += ". Some exact activities of that time are not there, and only they have spans"
    raise KinestreamError(problem)


class _Found:
    def __init__(self) -> None:
        self.count = 0
        self.first: list[tuple[RecordedProcess, Rows]] = []

    def add(self, recorded: RecordedProcess, spans: Rows) -> None:
        self.count += len(spans)
        room = min(_LISTED - len(self.first), len(spans))
        self.first += [(recorded, spans.take(np.array([at]))) for at in range(room)]

    @property
    def text(self) -> str:
        more = self.count - len(self.first)
        return "; ".join(_text_of(*own) for own in self.first) + f"; and {more:,} more" * bool(more)


def _text_of(recorded: RecordedProcess, row: Rows) -> str:
    name, start_ns, members = next(row.tuples("name", "start_ns", "metadata"))
    fields = [
        short_label(f"{key}={encode_metadata({'': value})[3:].decode()}")
        for key, value in decode_metadata(members).items()
        if key not in CATALOG
    ]
    facts = ", ".join([*fields[:_LISTED], f"rank {recorded.process.rank}"])
    return f"{short_label(name)} ({facts}) at {time_text(start_ns)}"
