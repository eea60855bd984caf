"""Finds single activities: the one that was clicked, those linked to it, and those by name."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict

from ....stream.columns.table import Array
from ....stream.link.autograd import done_for, works_for_another
from ....stream.model.activity import activities
from ....stream.model.frames import frames_of
from ....stream.model.kinds import CALLS, GPU_WORK, LINKED, SPANS, Kind
from ....stream.model.latencies import distributions, latencies
from ....stream.model.metadata import mark_unfinished
from ....stream.model.rows import CAPTURED, FOREVER, NO_ROWS, NO_TIME, Period, Rows
from ....stream.model.stacks import samples_in
from ....stream.model.text import kernel_label, short_label
from ....stream.results.records import SpanBucket
from ..messages import FoundMessage, Placed, SelectionMessage, ShownActivity, ShownPlace
from .matches import Match
from .track import Track

MAX_LINKS = 200
ANY_LANE = -1  # of a place that is known only by its times
_LAUNCH_REACH_NS = 30 * 10**9  # how long after its launch GPU work is looked for
_LONGEST_NAME = 16_384


class Place(NamedTuple):
    """Names one activity. Search results are in this order."""

    start_ns: int
    process: int
    lane: int
    end_ns: int

    @property
    def shown(self) -> ShownPlace:
        return ShownPlace(self.start_ns, self.process, str(self.lane), self.end_ns)


def search(
    tracks: list[Track],
    match: Match,
    after: Place,
    backwards: bool,
    bounds: tuple[int, int] = (NO_TIME, FOREVER),
    lane: int = ANY_LANE,
) -> FoundMessage:
    """The next match, going round at the ends. For a table's row, the durations of all too."""
    found = []
    for track in tracks:
        items = track.items(*bounds, 0, match.keep)
        if len(items) and lane != ANY_LANE:
            items = items.where(items["lane"] == lane)
        if len(items) and len(items := items.where(items["count"] == 1)):
            keys = np.full(len(items), track.process.key)
            found.append(np.stack([items["start_ns"], keys, items["lane"], items["end_ns"]]))
    if not found:
        return FoundMessage(*match, count=0, index=None, place=None)
    places = np.concatenate(found, axis=1)
    # Sorting a million matches to take one would stall the stream.
    beyond, is_equal = np.zeros(places.shape[1], np.bool_), np.ones(places.shape[1], np.bool_)
    for column, value in zip(places, after, strict=True):
        beyond |= is_equal & (column < value if backwards else column > value)
        is_equal &= column == value
    left = places[:, beyond] if beyond.any() else places
    count, remaining = places.shape[1], left.shape[1]
    for at in range(len(after)):
        left = left[:, left[at] == (left[at].max() if backwards else left[at].min())]
    index = remaining - 1 if backwards else count - remaining
    buckets = _buckets(*places[[0, 1, 3]]) if match.table else None
    return FoundMessage(*match, count, index, Place(*left[:, 0].tolist()).shown, buckets)


def _buckets(starts: Array, processes: Array, ends: Array) -> list[SpanBucket]:
    table = latencies(np.full(len(starts), "", object), starts, ends - starts)
    ((_, buckets),) = distributions(table)
    return [
        SpanBucket(upper_ns, count, max_ns, start_ns, int(processes[(starts == start_ns).argmax()]))
        for upper_ns, count, _, max_ns, start_ns in buckets
    ]


def _find(track: Track, period: Period, test: Callable[[Rows], Array]) -> Rows:
    found = [batch.rows.where(test(batch.rows)) for batch in track.held(*period)]
    if len(track.open_spans):
        found.append(mark_unfinished(track.open_spans.where(test(track.open_spans))))
    return Rows.concat(found)


def select(track: Track, place: Place) -> SelectionMessage:
    """An activity and its links, or none if it is no longer held. `end_ns` picks among equals."""
    start_ns = place.start_ns
    rows = _find(track, (start_ns, start_ns), lambda rows: rows["start_ns"] == start_ns)
    if len(rows) and place.lane == ANY_LANE:
        rows = rows.where(rows.is_kind(SPANS | GPU_WORK))
        rows = rows.take((rows["kind"] != Kind.USER_ANNOTATION.value).argsort(kind="stable"))
    elif len(rows):
        rows = rows.where(track.lanes.of(rows) == place.lane)
    if not len(rows):
        return SelectionMessage(place.shown, None)
    row = rows.take(np.abs(rows["end_ns"] - place.end_ns).argsort(kind="stable")[:1])
    (own,) = activities(row)
    call = op = work = NO_ROWS
    launch_ns = own.start_ns if own.launch_ns is None else own.launch_ns

    def at_launch(kinds: frozenset[Kind], column: str, value: int | None) -> Rows:
        instant = launch_ns, launch_ns
        return _find(track, instant, lambda rows: rows.is_kind(kinds) & (rows[column] == value))

    if own.kind in LINKED and (op_id := int(row["op_id"][0])) and op_id > CAPTURED:
        op = at_launch(SPANS, "id", op_id)
    if own.kind in LINKED - CALLS and own.launch_ns is not None:
        call = at_launch(CALLS, "correlation", own.correlation)
    if own.kind in SPANS | CALLS:
        reach = own.start_ns - _LAUNCH_REACH_NS // 1000, own.end_ns + _LAUNCH_REACH_NS
        backward_ops = _find(track, (own.start_ns, own.end_ns), works_for_another)
        work = _find(track, reach, lambda rows: _launched_by(row, rows, backward_ops))
    activity = ShownActivity(
        **asdict(_placed(track, row)[0]),
        name=own.name[:_LONGEST_NAME],
        op=own.op,
        op_observed=own.kind not in LINKED or bool(row["probability"][0]),
        annotation=own.annotation,
        launch_delay_ns=own.launch_delay_ns,
        external_id=own.external_id,
        correlation=own.correlation,
        tid=own.tid,
        metadata=own.metadata,
    )
    if len(sample := samples_in(row)):
        activity.frames = [frame.described for frame in frames_of(sample["name"][0])]
    return SelectionMessage(
        place.shown,
        activity,
        launch=next(iter(_placed(track, call)), None),
        op=next(iter(_placed(track, op)), None),
        work=_placed(track, work.take(work["start_ns"].argsort()[:MAX_LINKS])),
        work_count=len(work),
        work_ns=int((work["end_ns"] - work["start_ns"]).sum()),
    )


def _launched_by(span: Rows, rows: Rows, backward_ops: Rows) -> Array:
    """The GPU work that this span, or anything inside it, has launched."""
    kind, own_id, correlation = (int(span[name][0]) for name in ("kind", "id", "correlation"))
    is_work = rows.is_kind(GPU_WORK)
    if kind in CALLS:
        return np.asarray(is_work & (rows["correlation"] == correlation) & (correlation >= 0))
    launched = rows["launch_ns"]
    inside = (launched >= span["start_ns"][0]) & (launched < span["end_ns"][0])
    if not span["name"][0].startswith("ProfilerStep#"):  # which is of the whole process
        inside &= done_for(int(span["tid"][0]), rows["launch_tid"], launched, backward_ops)
    by_id = rows["op_id" if kind == Kind.CPU_OP else "annotation_id"] == own_id
    return np.asarray(is_work & (inside | (by_id & (own_id != 0))))


def _placed(track: Track, rows: Rows) -> list[Placed]:
    if not len(rows):
        return []
    names = "kind", "category", "name", "start_ns", "end_ns", "launch_ns"
    columns = [track.lanes.of(rows).tolist(), *(rows[name].tolist() for name in names)]
    return [
        Placed(
            start_ns,
            track.process.key,
            str(lane),
            end_ns,
            kind=category or Kind(kind).label,
            label=(kernel_label if kind == Kind.KERNEL else short_label)(name),
            launch_ns=None if launch_ns == NO_TIME else launch_ns,
        )
        for lane, kind, category, name, start_ns, end_ns, launch_ns in zip(*columns, strict=True)
    ]
