"""What a viewport shows of one process, and later only what has changed in it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict

from ....stream.columns.intervals import groups
from ....stream.columns.memo import Memo, factorize
from ....stream.columns.table import Array
from ....stream.model.kinds import Kind
from ....stream.model.rows import FOREVER, NO_ROWS, Rows
from ....stream.model.text import kernel_label, short_label
from ..messages import FrameMessage, LaneItems
from .items import items_of, merged
from .matches import Match
from .track import Track

MAX_ITEMS = 30_000  # in a frame; more than this are merged further
MAX_LANES = 256
_CELL_PIXELS = 2  # at least
_FURTHEST_NS = 1 << 52  # from a frame's origin, so that a double holds it

_kernel_labels, _labels = Memo(kernel_label, limit=4096), Memo(short_label, limit=4096)


def level_for(span_ns: int, pixels: int) -> int:
    return min(max(_CELL_PIXELS * span_ns // pixels - 1, 0).bit_length(), 60)


class Cut(NamedTuple):
    """The stretch, detail and filter of a frame. With a track's version, they fix its content."""

    from_ns: int
    to_ns: int
    level: int
    match: Match
    is_patch: bool


@dataclass
class Cursor:
    """What one view has been sent of one process."""

    level: int
    version: int | None = None
    reached_ns: int = 0

    def advance(self, track: Track, from_ns: int, to_ns: int, match: Match) -> Cut | None:
        """The next frame or patch for this view, or None if nothing has changed."""
        if self.version == track.version:
            return None
        change = None if self.version is None else track.change_since(self.version)
        if from_ns < self.reached_ns:  # the clock has stepped back
            change = None
        self.version, self.reached_ns = track.version, from_ns
        if change and (change.low_start_ns > to_ns or change.low_end_ns == FOREVER):
            return Cut(FOREVER, to_ns, self.level, match, is_patch=True)
        from_ns = max(from_ns, change.low_end_ns) if change else from_ns
        return Cut(from_ns >> self.level << self.level, to_ns, self.level, match, bool(change))


def frame(track: Track, cut: Cut) -> tuple[FrameMessage, int]:
    """The frame and its level. If that is not the cut's, a patch is of no use."""
    from_ns, to_ns, level, match, is_patch = cut
    items = matches = NO_ROWS
    if from_ns != FOREVER:
        items = track.items(from_ns, to_ns, level)
        while len(items) > MAX_ITEMS and level < 60:
            items = merged(items, level := level + 1)
        if match:
            matches = track.items(from_ns, to_ns, level, match.keep)
        if not is_patch:
            items = Rows.concat([items, track.readings_before(from_ns)])
    open_spans = track.open_spans.where(track.open_spans["start_ns"] <= to_ns)
    open_spans = open_spans.replace(end_ns=open_spans["start_ns"]) if len(open_spans) else NO_ROWS
    origin_ns, labels = min(to_ns, track.clock_ns), {"": 0}
    message = FrameMessage(
        process=track.process.key,
        origin_ns=origin_ns,
        cell_ns=1 << level,
        patch=is_patch,
        from_ns=None if from_ns == FOREVER else from_ns,
        gaps=[gap for gap in track.gaps if gap.start_ns <= to_ns],
        lanes=_lanes(track, items, origin_ns, labels),
        matches=_lanes(track, matches, origin_ns, labels),
        open=_lanes(track, items_of([open_spans], track.lanes, 0), origin_ns, labels),
        labels=list(labels),  # which those three have filled
    )
    return message, level


def _numbered(names: Array, spell: Memo[str, str], labels: dict[str, int]) -> Array:
    distinct, index = factorize(names)
    numbers = [labels.setdefault(spell[name], len(labels)) for name in distinct]
    return np.array(numbers, np.int32).take(index)


def _lanes(track: Track, items: Rows, origin_ns: int, labels: dict[str, int]) -> list[LaneItems]:
    if not len(items):
        return []
    items = items.take(items["end_ns"].argsort(kind="stable"))
    names, is_kernel = np.zeros(len(items), np.int32), items["kind"] == Kind.KERNEL.value
    for own, spell in ((is_kernel, _kernel_labels), (~is_kernel, _labels)):
        names[own] = _numbered(items["name"][own], spell, labels)
    starts = (items["start_ns"] - origin_ns).clip(-_FURTHEST_NS, _FURTHEST_NS)
    ends = (items["end_ns"] - origin_ns).clip(-_FURTHEST_NS, _FURTHEST_NS)
    shares = np.ceil(100 * np.nan_to_num(items["value"]) / np.maximum(ends - starts, 1))
    columns = {
        "start": starts,
        "duration": ends - starts,
        "kind": items["kind"],
        "label": names,
        "op": _numbered(items["op"], _labels, labels),
        "count": items["count"],
    }
    found = []
    for lane, at in list(groups(items["lane"]))[:MAX_LANES]:
        described = track.lanes.describe(lane)
        is_counter = described.sort == "counter"
        values = items["value"].take(at) if is_counter else shares.take(at).clip(0, 100).astype(int)
        own_columns = {name: column.take(at) for name, column in columns.items()}
        found.append(LaneItems(**asdict(described), **own_columns, value=values))
    return found
