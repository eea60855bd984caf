"""The time that a device lost to each of the usual faults. Findings are made from its sums."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...columns.intervals import covered_before, flatten_outermost, innermost, union
from ...columns.table import Array
from ...model.kinds import Kind
from ...model.rows import LATEST_NS, Rows
from ...model.tally import Tally, merge, tally, tally_of
from ..tables.classify import Role
from .idle import Explanation
from .split import OPEN_GAP_NS, Split

_IDLE_CAUSES = {
    "data_loading": "data_loading",
    "gc": "gc",
    "compilation": "compilation",
    "collective": "exposed_communication",
}
SYMPTOMS = (*_IDLE_CAUSES.values(), "sync", "launch_bound", "pageable_copies")
WHOLE = "whole:"  # the row with all the time that was looked at
TINY_KERNEL_NS = 100_000
_USUAL_LAUNCH_NS = 50_000  # from a launch to its work, which a host that is ahead hides
_NEVER = np.zeros(0, np.int64), np.zeros(0, np.int64)  # the host is elsewhere by then
_SHORT_GAP_NS = 1_000_000  # a longer one has more to it than the next launch


class Symptom(NamedTuple):
    name: str
    starts: Array  # of the time that was lost, ordered and disjoint
    ends: Array
    places: Array | None = None  # an op or an annotation for each
    blamed: tuple[Array, Array] | None = None  # when the host caused it, if at another time


class Symptoms:
    """Of one window. `annotated` has the main thread's innermost annotations, in order."""

    def __init__(
        self,
        split: Split,
        gaps: Rows,
        explanation: Explanation,
        spans: Rows,
        annotated: Rows,
        main_tid: int,
    ) -> None:
        self._period, self._annotated = split.period, annotated
        found = [Symptom(name, *explanation.periods(cause)) for cause, name in _IDLE_CAUSES.items()]
        if len(split.busy[0]):
            exposed = split.exposed_communication()
            found.append(Symptom("exposed_communication", *exposed, blamed=_NEVER))
            found.append(self._placed("pageable_copies", *split.exposed_pageable_copies()))
        if len(gaps) and gaps["gap_end_ns"].min() < LATEST_NS:
            found += self._in_gaps(gaps, spans, main_tid)
        self.found = [one for one in found if len(one.starts)]

    def _in_gaps(self, gaps: Rows, spans: Rows, main_tid: int) -> Iterator[Symptom]:
        starts, ends, rest = gaps["start_ns"], gaps["end_ns"], gaps["start_ns"]
        since, began, ended = (
            gaps[f"{edge}_ns"] for edge in ("busy_since", "gap_start", "gap_end")
        )
        awaits_launch = (gaps["launch_ns"] >= began) & (gaps["tid"] != 0)
        syncs = spans.where(spans["role"] == Role.SYNC.value) if len(spans) else spans
        if len(syncs) and len(syncs := syncs.where(np.isin(syncs["tid"], _tids(gaps, main_tid)))):
            blocked = union(syncs["start_ns"], syncs["end_ns"])
            # Had the host not been blocked, it could have been this far ahead with its launches.
            # Once it has launched the next work, the GPU no longer waits for it.
            launched = gaps["launch_ns"]
            until = np.minimum(launched, began + OPEN_GAP_NS)
            lead_ns = covered_before(*blocked, until) - covered_before(*blocked, since)
            # Only a gap's last part is accounted for once it is known that a launch follows.
            closing = np.maximum(began, ended - OPEN_GAP_NS)
            lost_until = np.minimum(closing + lead_ns, launched + _USUAL_LAUNCH_NS)
            is_lost = awaits_launch & (starts >= closing)
            rest = np.where(is_lost, lost_until.clip(starts, ends), starts)
            at = (rest > starts).nonzero()[0]
            latest = blocked[0].searchsorted(until.take(at)) - 1
            blamed = blocked[0].take(latest), blocked[1].take(latest)
            ops = _ops_around(spans.where(np.isin(spans["tid"], syncs["tid"])), blamed[0])
            yield Symptom("sync", starts.take(at), rest.take(at), ops, blamed)
        is_bound = (began > since) & (began < since + TINY_KERNEL_NS)
        is_bound &= (ended < began + _SHORT_GAP_NS) & awaits_launch & (ends > rest)
        yield self._placed("launch_bound", rest[is_bound], ends[is_bound])

    def _placed(self, name: str, starts: Array, ends: Array) -> Symptom:
        if not len(starts) or not len(own := self._annotated):
            return Symptom(name, starts, ends)
        at = innermost(own["start_ns"], own["end_ns"], starts)
        return Symptom(name, starts, ends, np.append(own["name"], np.array([""], object)).take(at))

    def notable(self) -> Iterator[Symptom]:
        """Those whose line of code is worth looking up."""
        least_ns = (self._period[1] - self._period[0]) // 100
        return (one for one in self.found if (one.ends - one.starts).sum() >= least_ns)

    def tally(self) -> Tally:
        """By "symptom:place"."""
        parts = [tally_of({WHOLE: self._period[1] - self._period[0]})]
        for name, starts, ends, places, _ in self.found:
            if places is None:
                parts.append(Tally([f"{name}:"], np.array([[len(starts), (ends - starts).sum()]])))
            else:
                own = tally(places, ends - starts)
                parts.append(Tally([f"{name}:{place}" for place in own.names], own.values))
        return merge(parts)


def _tids(gaps: Rows, main_tid: int) -> Array:
    """A thread that launches nothing may wait for the GPU all it likes."""
    return np.append(np.unique(gaps["tid"]), main_tid)


def _ops_around(spans: Rows, times: Array) -> Array:
    """The outermost op or call at each of these ordered times, at which one is open."""
    holds_one = times.searchsorted(spans["end_ns"], "right") > times.searchsorted(spans["start_ns"])
    is_op = (spans["kind"] != Kind.USER_ANNOTATION.value) & (spans["role"] != Role.STEP.value)
    ops = spans.where(holds_one & is_op)
    starts, _, own = flatten_outermost(ops["start_ns"], ops["end_ns"])
    names = np.append(ops["name"].take(own), np.array([""], object))
    return np.asarray(names.take(starts.searchsorted(times, "right") - 1))
