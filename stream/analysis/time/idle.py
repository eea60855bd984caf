"""Why a device was idle: what the thread that next gave it work was doing in the meantime."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...columns.intervals import (
    complement,
    covered_before,
    flatten_innermost,
    flatten_outermost,
    groups,
    intersect,
    union,
)
from ...columns.memo import factorize
from ...columns.table import Array
from ...model.kinds import Kind
from ...model.losses import Loss, periods_of
from ...model.rows import NO_ROWS, Rows
from ...model.tally import Tally, merge, tally, tally_of
from ...model.text import short_label
from ..tables.classify import Role


class Cause(NamedTuple):
    words: str  # in a sentence
    heading: str  # of a column in `top` and `report`


UNOBSERVED, STARTUP = "not_observed", "startup"
CAUSES = {
    "data_loading": Cause("data loading", "Data"),
    "gc": Cause("garbage collection", "GC"),
    "compilation": Cause("compilation", "Compile"),
    "sync": Cause("a sync", "Sync"),
    "op": Cause("op", "Ops"),
    "collective": Cause("a collective on the CPU", "Collective"),
    "annotation": Cause("annotation", "Annotations"),
    "python": Cause("plain Python", "Python"),
    STARTUP: Cause("start-up", "Start-up"),  # only as the tables are shown
    "launch": Cause("launch latency", "Launch"),
    "unknown": Cause("unknown", "Unknown"),
    UNOBSERVED: Cause("code whose ops were not observed", "Not observed"),
}
# What is left when no op is seen. Had ops been observed, some of this time would be theirs.
WITHOUT_OPS = ("collective", "annotation", "python")
_NO_TIMES = np.zeros(0, np.int64)


def in_words(key: str) -> str:
    """A key of an "idle" table, in words for the user."""
    cause, _, name = key.partition(":")
    words = CAUSES[cause].words if cause in CAUSES else cause
    if cause == UNOBSERVED and name:
        return f"annotation {short_label(name)}, whose ops were not observed"
    if cause in ("op", "annotation"):
        return f"{words} {short_label(name)}" if name else f"other {words}s"
    return words


def by_cause(idle: Tally) -> Tally:
    """An "idle" table without the names of ops and annotations."""
    return idle.renamed(lambda key: key.partition(":")[0] + ":")


class _Pieces(NamedTuple):
    cause: str
    starts: Array
    ends: Array
    names: Array | None = None


class Explanation:
    """Gives each nanosecond of the gaps one cause.

    `spans` have a `role`, and must hold all that overlap the gaps. Autograd's threads have nothing
    open between ops, so time that its own thread does not explain goes to `main_tid`.
    """

    def __init__(self, gaps: Rows, spans: Rows, main_tid: int, losses: Sequence[Loss] = ()) -> None:
        self._pieces: list[_Pieces] = []
        if not len(gaps):
            return
        starts, ends, tids = gaps["start_ns"], gaps["end_ns"], gaps["tid"]
        launched = gaps["launch_ns"].clip(starts, ends)
        self._pieces.append(_Pieces("launch", launched, ends))
        at = (launched > starts).nonzero()[0]
        starts, ends, tids = starts.take(at), launched.take(at), tids.take(at)
        if len(at) and len(spans):
            spans = spans.where((spans["end_ns"] > starts[0]) & (spans["start_ns"] < ends[-1]))
        for tid, at in groups(tids):
            left = starts.take(at), ends.take(at)
            # With no launch record, nothing says that the host was the cause.
            for layer in _layers(spans, tid, main_tid, losses) if tid else ():
                left = self._carve(left, layer)
                if not len(left[0]):
                    break
            self._pieces.append(_Pieces("python" if tid else "unknown", *left))

    def _carve(self, gaps: tuple[Array, Array], layer: _Pieces) -> tuple[Array, Array]:
        starts, ends, at = intersect(*gaps, layer.starts, layer.ends)
        if not len(at):
            return gaps
        names = None if layer.names is None else layer.names.take(at)
        self._pieces.append(_Pieces(layer.cause, starts, ends, names))
        return intersect(*gaps, *complement(starts, ends))[:2]

    def pieces(self, *causes: str) -> Rows:
        """The gaps with these causes, or with any, in order. `name` is a key of an "idle" table."""
        parts = []
        for cause, starts, ends, names in self._pieces:
            if len(starts) and cause in (causes or CAUSES):
                own, index = (
                    ([""], np.zeros(len(starts), int)) if names is None else factorize(names)
                )
                keys = np.array([f"{cause}:{name}" for name in own], object).take(index)
                parts.append(Rows({"start_ns": starts, "end_ns": ends, "name": keys}))
        found = Rows.concat(parts)
        found = found.where(found["end_ns"] > found["start_ns"])
        return found.take(found["start_ns"].argsort())

    def periods(self, cause: str) -> tuple[Array, Array]:
        """Ordered and disjoint."""
        if not (own := [one for one in self._pieces if one.cause == cause]):
            return _NO_TIMES, _NO_TIMES
        starts, ends = zip(*((one.starts, one.ends) for one in own), strict=True)
        return union(np.concatenate(starts), np.concatenate(ends))

    def by_cause(self, starts: Array, ends: Array) -> dict[str, int]:
        """The time inside these disjoint periods, as keys of an "idle" table with no names."""
        times, edges = Counter[str](), np.append(starts, ends)
        for piece in self._pieces:
            before = covered_before(piece.starts, piece.ends, edges)
            times[f"{piece.cause}:"] += int(
                before[len(starts) :].sum() - before[: len(starts)].sum()
            )
        return +times

    def longer_than(self, least_ns: int) -> Rows:
        """The pieces that are this long, each with the place of its cause in CAUSES as `id`."""
        parts = []
        for cause, starts, ends, _ in self._pieces:
            if len(at := (ends - starts >= least_ns).nonzero()[0]):
                numbers = np.full(len(at), list(CAUSES).index(cause))
                parts.append(Rows({"start_ns": starts[at], "end_ns": ends[at], "id": numbers}))
        return Rows.concat(parts)

    def unobserved_in(self, starts: Array, ends: Array) -> "Explanation":
        """In these ordered stretches, the lack of an op says nothing."""
        marked, observed = Explanation(NO_ROWS, NO_ROWS, 0), complement(starts, ends)
        for piece in self._pieces:
            if piece.cause not in WITHOUT_OPS:
                marked._pieces.append(piece)
                continue
            for cause, within in ((UNOBSERVED, (starts, ends)), (piece.cause, observed)):
                firsts, lasts, at = intersect(*within, piece.starts, piece.ends)
                names = None if piece.names is None else piece.names.take(at)
                marked._pieces.append(_Pieces(cause, firsts, lasts, names))
        return marked

    def between(self, from_ns: int, to_ns: int) -> Tally:
        unnamed: dict[str, int] = {}
        named = []
        for cause, starts, ends, names in self._pieces:
            durations = np.maximum(np.minimum(ends, to_ns) - np.maximum(starts, from_ns), 0)
            if not (total_ns := int(durations.sum())):
                continue
            if names is None:
                unnamed[f"{cause}:"] = unnamed.get(f"{cause}:", 0) + total_ns
            else:
                found = tally(names[durations > 0], durations[durations > 0])
                named.append(Tally([f"{cause}:{name}" for name in found.names], found.values))
        return merge([tally_of(unnamed), *named])


def _layers(spans: Rows, tid: int, main_tid: int, losses: Sequence[Loss]) -> Iterator[_Pieces]:
    """Ordered, disjoint stretches of each cause. An earlier layer hides the later ones."""
    if losses:
        yield _Pieces("unknown", *periods_of(losses))
    if not len(spans):
        return
    starts, ends, kinds, roles = (spans[name] for name in ("start_ns", "end_ns", "kind", "role"))

    def any_of(cause: str, mask: Array) -> Iterator[_Pieces]:
        if mask.any():
            yield _Pieces(cause, *union(starts[mask], ends[mask]))

    def each_of(cause: str, mask: Array) -> Iterator[_Pieces]:
        if len(at := mask.nonzero()[0]):
            # The outermost op is the one that the user called; the innermost annotation says most.
            flatten = flatten_outermost if cause == "op" else flatten_innermost
            *stretches, own = flatten(starts.take(at), ends.take(at))
            yield _Pieces(cause, stretches[0], stretches[1], spans["name"].take(at.take(own)))

    yield from any_of("gc", kinds == Kind.PYTHON_GC.value)  # on any thread, since it holds the GIL
    threads = [spans["tid"] == one for one in dict.fromkeys((tid, main_tid))]
    is_annotation, is_step = kinds == Kind.USER_ANNOTATION.value, roles == Role.STEP.value
    for own in threads:
        yield from any_of("compilation", own & (roles == Role.COMPILING.value))
        yield from any_of("data_loading", own & (roles == Role.LOADING.value))
        yield from any_of("sync", own & (roles == Role.SYNC.value))
        if (roles == Role.GLOO.value).any():  # on a GPU, the same op only orders two streams
            yield from any_of("collective", own & (roles == Role.WAIT.value))
        yield from each_of("op", own & ~is_annotation & ~is_step)
    yield from any_of("collective", roles == Role.GLOO.value)
    for own in threads:
        yield from each_of("annotation", own & is_annotation & ~is_step)
