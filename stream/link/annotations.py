"""Which annotation a call was made in."""

import numpy as np

from ..columns.intervals import groups, innermost_on_lane
from ..columns.rings import Ring
from ..columns.table import Array
from ..model.kinds import Kind
from ..model.rows import FOREVER, NO_ROWS, NO_TIME, Rows
from ..model.sampling import is_sampled
from .autograd import works_for_another
from .turns import is_detached, is_turn

_MAX_WORKERS = 1024


class _Spans:
    """Recent and open spans of one sort, searched by thread and time."""

    def __init__(self, capacity: int, *names: str) -> None:
        self._names = ("tid", "start_ns", "end_ns", *names)
        self._closed = Ring(capacity, *self._names)
        self._open = NO_ROWS
        self._forgotten_ns = NO_TIME

    def close(self, rows: Rows, mask: Array) -> None:
        if not mask.any():
            return
        rows, ring = rows.only(*self._names).where(mask), self._closed
        slots = ring.next_slots(len(rows))
        leaving = [rows["end_ns"][: -ring.capacity]]
        if ring.added:
            leaving.append(ring["end_ns"].take(slots[slots < ring.added]))
        self._forgotten_ns = int(np.concatenate(leaving).max(initial=self._forgotten_ns))
        ring.add(rows)

    def set_open(self, rows: Rows) -> None:
        self._open = rows.replace(end_ns=np.full(len(rows), FOREVER)).only(*self._names)

    def step_back(self, now_ns: int) -> None:
        if self._closed.added:
            ends = self._closed["end_ns"]
            ends[ends > now_ns] = NO_TIME
        self._forgotten_ns = min(self._forgotten_ns, now_ns)

    def around(self, tids: Array, times: Array) -> tuple[Rows, Array]:
        """Some spans, and for each time the index of the innermost one on its thread, or -1."""
        spans, ring = self._open, self._closed
        if ring.added and len(times):
            near = ((ring["end_ns"] > times.min()) & (ring["start_ns"] <= times.max())).nonzero()[0]
            spans = Rows.concat([Rows(ring.take(near)), spans])
        found = innermost_on_lane((spans["tid"], spans["start_ns"], spans["end_ns"]), tids, times)
        # The right span may be forgotten, and the one around it would be a wrong answer.
        found[times < self._forgotten_ns] = -1
        return spans, found


class Annotations:
    """Finds annotations by time, so they may close in any order and need no CUPTI id."""

    def __init__(self, capacity: int) -> None:
        self._annotations = _Spans(capacity, "id", "name")
        self._backward_ops = _Spans(capacity, "origin_tid")
        self._served: dict[int, int] = {}  # by each of autograd's threads; 0 if it served several

    def close(self, rows: Rows) -> None:
        self._annotations.close(rows, _encloses(rows))
        if "origin_tid" in rows.columns:
            self._backward_ops.close(rows, working := works_for_another(rows))
            if is_sampled(rows) and len(self._served) < _MAX_WORKERS:
                ops = rows.only("tid", "origin_tid").where(working)
                for tid, at in groups(ops["tid"]):
                    origins = ops["origin_tid"].take(at)
                    if (origins != self._served.setdefault(tid, int(origins[0]))).any():
                        self._served[tid] = 0

    def set_open(self, rows: Rows) -> None:
        self._annotations.set_open(rows.where(_encloses(rows)))
        self._backward_ops.set_open(rows.where(works_for_another(rows)))

    def step_back(self, now_ns: int) -> None:
        """The clock was set back. Spans that lie ahead of it would be taken for those to come."""
        self._annotations.step_back(now_ns)
        self._backward_ops.step_back(now_ns)

    def annotate(self, calls: Rows) -> Rows:
        """Give each call the innermost annotation on its thread, or that whose turn it was.

        Autograd's threads seldom have one; they take that of the thread they work for. While ops
        are not observed, that is known only if they have always worked for the same.
        """
        ids, names = np.zeros(len(calls), np.int64), calls["annotation"].copy()

        def look_up(asked: Array, tids: Array) -> Array:
            spans, found = self._annotations.around(tids, calls["start_ns"].take(asked))
            hit = found >= 0
            ids[asked[hit]] = spans["id"].take(found[hit])
            names[asked[hit]] = spans["name"].take(found[hit])
            return asked[~hit]

        bare = look_up(np.arange(len(calls)), calls["tid"])
        if len(bare):
            ops, found = self._backward_ops.around(calls["tid"][bare], calls["start_ns"][bare])
            look_up(bare[found >= 0], ops["origin_tid"].take(found[found >= 0]))
            if self._served:
                bare = bare[(found < 0) & (calls["probability"][bare] < 1)]
                for tid, at in groups(calls["tid"][bare]):
                    if origin := self._served.get(tid):
                        look_up(bare[at], np.full(len(at), origin))
        return calls.replace(annotation_id=ids, annotation=names)


def _encloses(rows: Rows) -> Array:
    encloses = np.asarray(rows["kind"] == Kind.USER_ANNOTATION.value)
    if encloses.any():
        encloses[encloses] = ~is_detached(rows.pick(encloses, "metadata"))
    return np.asarray(encloses | is_turn(rows))
