"""How long the annotations of each name usually take, and which of them take far longer."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ....columns.intervals import groups, innermost_on_lane
from ....columns.memo import Memo, factorize
from ....columns.recent import Recent
from ....model.digest import Step
from ....model.kinds import Kind
from ....model.latencies import family_of
from ....model.rows import FOREVER, NO_ROWS, Rows
from ...tables.classify import Role, span_role
from .lulls import takes_work
from .noise import BEYOND_THE_LONGEST, LEAST_EXCESS_NS, SHORT_NS
from .norms import AHEAD, NEIGHBOURS, Norms, Sample, stated_in
from .regular_phases import RegularPhases
from .step_times import FEWEST_NEIGHBOURS, USUAL_FACTOR, usual_and_bar

MAX_FAMILIES, _MOST_HUNG = 512, 4096
_MOST_JUDGED, _FEW_JUDGED = 128, 16  # of one name in one digest: if any is long, and if none is
_MOST_ENDED, _MOST_WAITING = 1024, 1 << 14
# PyTorch's own are parts of steps, and a wait for work lasts as long as a lull in traffic.
_NOT_JUDGED = re.compile(
    r"^(Optimizer\.|nccl:|DistributedDataParallel\.|FSDP|FullyShardedDataParallel\.|## Call)"
    r"|^(PP:|(?-i:Forward|Backward) \d+\Z)"  # a pipeline's, with their waits for other stages
    r"|^other\Z"  # which stands for unrelated names
    r"|(?<![a-z])(a?wait(ing)?|idle|poll(ing)?|recv|sleep|dequeue"
    r"|(accept|listen|receive)(?![ _.-][a-z])"
    r"|(accept|receive|get|next)[ _.-]?(request|connection|work|task|job|message)s?)(?![a-z])",
    re.IGNORECASE,
)
_is_judged = Memo[str, bool](
    lambda name: span_role[name] == Role.PLAIN.value and not _NOT_JUDGED.search(name[:1024]),
    1 << 12,
)
COLUMNS = ("name", "start_ns", "end_ns", "tid", "id", "metadata")


class Span(NamedTuple):
    name: str
    start_ns: int
    end_ns: int
    tid: int
    id: int
    metadata: bytes
    usual_ns: int = 0  # for its size, and with its time in a queue
    number: int = 0  # among those of its name

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns

    @property
    def excess_ns(self) -> int:
        return self.duration_ns - self.usual_ns

    def overlap_ns(self, other: "Span | Step") -> int:
        return min(self.end_ns, other.end_ns) - max(self.start_ns, other.start_ns)

    def shares_a_cause_with(self, other: "Span") -> bool:
        """One stall holds up all that is open on its thread, and others by about as much."""
        is_related = self.tid == other.tid or family_of[self.name] == family_of[other.name]
        is_related |= other.excess_ns / 2 < self.excess_ns < 2 * other.excess_ns
        return is_related and 2 * self.overlap_ns(other) > min(self.duration_ns, other.duration_ns)


def _listed(rows: Rows) -> list[Span]:
    return [Span(*row) for row in rows.tuples(*COLUMNS)]


class _Family:
    def __init__(self, first: Span, factor: float) -> None:
        self.first, self.count = first, 0
        self.norms, self.phases = Norms[Span](factor), RegularPhases()
        self.begun: deque[int] = deque(maxlen=NEIGHBOURS)
        self.sized = Recent[int, None](NEIGHBOURS)  # the ids of long ones that fit a stated size
        self._factor = factor
        self._durations: deque[int] = deque(maxlen=NEIGHBOURS)
        self._shortest_ns = 0  # of those
        self._longest_ns = 0  # that was not slow
        self._ended = NO_ROWS  # lately

    def usual_and_bar(self) -> tuple[int, int]:
        """For a span that is still open, and whose size is not known. 0 until there are enough."""
        if len(self._durations) < FEWEST_NEIGHBOURS:
            return 0, 0
        least_ns = round(self.norms.noise.excess_ns)
        usual_ns, bar_ns = usual_and_bar(self._durations, self._factor, least_ns)
        return usual_ns, max(bar_ns, round(BEYOND_THE_LONGEST * self._longest_ns))

    def stands_out(self, span: Span) -> bool:
        """From the shortest, since its size is not known yet."""
        return span.duration_ns > self._shortest_ns + LEAST_EXCESS_NS

    def choose(self, spans: Rows, still_open: Rows) -> Iterator[Sample[Span]]:
        """Takes ended spans, in order. Of very many, the longest and the latest are judged."""
        starts, ends = spans["start_ns"], spans["end_ns"]
        durations, first = ends - starts, self.first
        # The first is warming up, and so are those that run beside it for about as long.
        is_warm = (starts >= first.end_ns) | (ends > first.end_ns + first.duration_ns)
        is_typical = np.arange(len(spans)) >= len(spans) - _MOST_JUDGED
        is_chosen = durations > LEAST_EXCESS_NS
        if not is_chosen.any():
            is_typical[:-_FEW_JUDGED] = False
        elif is_chosen.sum() > _MOST_JUDGED:
            is_chosen &= durations >= np.partition(durations, -_MOST_JUDGED)[-_MOST_JUDGED]
        at = np.flatnonzero((is_chosen | is_typical) & is_warm)
        self._ended = Rows.concat([self._ended, spans.only("start_ns", "end_ns")])
        begun = np.sort(np.append(self._ended["start_ns"], still_open["start_ns"]))
        over = np.sort(self._ended["end_ns"]).searchsorted(starts.take(at), "right")
        ahead = np.maximum(begun.searchsorted(starts.take(at)) - over, 0).tolist()
        self._ended = self._ended.between(max(len(self._ended) - _MOST_ENDED, 0), len(self._ended))
        count, self.count = self.count, self.count + len(spans)
        self.norms.noise.count(len(spans), int(ends[-1]))
        self.begun += starts[-32:].tolist()
        self._durations += durations[-NEIGHBOURS:].tolist()
        self._shortest_ns = min(self._durations)
        for span, place, others in zip(_listed(spans.take(at)), at.tolist(), ahead, strict=True):
            span = span._replace(number=count + place)
            yield Sample(span, span.duration_ns, span.metadata, {AHEAD: others}, is_typical[place])

    def judge(self, sample: Sample[Span]) -> Iterator[Span]:
        for span, usual_ns, is_slow, _ in self.norms.add(sample):
            if is_slow:
                yield span._replace(usual_ns=usual_ns + stated_in[span.metadata].apart_ns)
            else:
                self._longest_ns = max(self._longest_ns, span.duration_ns)
                if span.duration_ns > SHORT_NS and stated_in[span.metadata].sizes:
                    self.sized[span.id] = None


def _inherit_sizes(
    samples: list[Sample[Span]], outer: Rows, periods_of: Callable[[Rows], Rows]
) -> None:
    """A span that states no size has that of the request around it."""
    if not (samples := [sample for sample in samples if not stated_in[sample.metadata].sizes]):
        return
    tids, starts, ids = np.array([(own.tid, own.start_ns, own.id) for own, *_ in samples]).T
    if not len(outer := outer.where(~np.isin(outer["id"], ids))):
        return
    periods = periods_of(outer)
    found = innermost_on_lane(
        (periods["tid"], periods["start_ns"], periods["end_ns"]), tids, starts
    )
    for sample, at in zip(samples, found.tolist(), strict=True):
        if at >= 0:
            sample.amounts.update(stated_in[outer["metadata"][periods["id"][at]]].sizes)


class SpanTimes:
    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._families = Recent[str, _Family](MAX_FAMILIES)
        self._waiting: list[Sample[Span]] = []  # for their GPU work
        # The ids of spans that have been part of a hang, and are not told again when they end.
        self.hung = Recent[int, None](_MOST_HUNG)

    @property
    def waiting_ns(self) -> int:
        """When the oldest began that has yet to be judged."""
        return min((sample.subject.start_ns for sample in self._waiting), default=FOREVER)

    @property
    def suspect_ns(self) -> int:
        """The same of those that are long enough to turn out slow."""
        spans = (sample.subject for sample in self._waiting)
        long = (span for span in spans if span.duration_ns > LEAST_EXCESS_NS)
        suspects = (span for span in long if (own := self.family(span)) and own.stands_out(span))
        return min((span.start_ns for span in suspects), default=FOREVER)

    def add(self, ended: Rows, open_spans: Rows, periods_of: Callable[[Rows], Rows]) -> None:
        """Takes annotations. `periods_of` says when a thread was working for each of some spans."""
        if not (found := self._by_family(ended)):
            return
        open_spans, samples = self._annotations(open_spans), list[Sample[Span]]()
        still_open = dict(self._by_family(open_spans))
        for name, own in found:
            own, factor = own.sorted_by("end_ns"), self._factor or USUAL_FACTOR
            family = self._families.get(name) or _Family(_listed(own.between(0, 1))[0], factor)
            self._families[name] = family
            samples += family.choose(own, still_open.get(name, NO_ROWS))
        self._waiting += samples
        spans = Rows.concat([ended.only(*COLUMNS), open_spans])
        if len(outer := spans.where(spans["metadata"] != b"")):
            _inherit_sizes(samples, outer, periods_of)

    def judge(
        self, until_ns: int, amounts_of: Callable[[Rows], list[dict[str, float]]]
    ) -> list[Span]:
        """Returns the slow ones among those that had ended by then."""
        if len(self._waiting) > _MOST_WAITING:
            until_ns = FOREVER
        due = [sample for sample in self._waiting if sample.subject.end_ns <= until_ns]
        if not due:
            return []
        self._waiting = [sample for sample in self._waiting if sample.subject.end_ns > until_ns]
        columns = zip(*(sample.subject for sample in due), strict=True)
        slow: list[Span] = []
        amounts = amounts_of(Rows.of(**dict(zip(COLUMNS, columns, strict=False))))
        for sample, own in zip(due, amounts, strict=True):
            sample.amounts.update(own)
            if family := self.family(sample.subject):
                slow += family.judge(sample)
        return [span for span in slow if span.id not in self.hung] if self._factor else []

    def family(self, span: Span) -> _Family | None:
        return self._families.get(family_of[span.name])

    def _by_family(self, spans: Rows) -> list[tuple[str, Rows]]:
        if not len(spans):
            return []
        names, index = factorize(spans["name"])
        slots: dict[str, int] = {}
        numbers = [
            slots.setdefault(family_of[name], len(slots)) if _is_judged[name] else -1
            for name in names
        ]
        listed = list(slots)
        found = groups(np.array(numbers).take(index))
        return [(listed[slot], spans.take(at)) for slot, at in found if slot >= 0]

    def overdue(self, open_spans: Rows, factor: float = 1) -> list[Span]:
        """Those that have been open for `factor` times what makes one slow, the oldest first."""
        found = []
        for name, own in self._by_family(self._annotations(open_spans, LEAST_EXCESS_NS)):
            if (family := self._families.get(name)) and (times := family.usual_and_bar())[1]:
                found += [
                    span._replace(usual_ns=times[0])
                    for span in _listed(
                        own.where(own["end_ns"] - own["start_ns"] > factor * times[1])
                    )
                    if not family.norms.is_larger_than_any(span.metadata)
                ]
        return sorted(found, key=lambda span: span.start_ns)

    def may_be_slow(self, open_spans: Rows) -> Rows:
        """Those that have others of their name to be compared with."""
        own = self._by_family(self._annotations(open_spans))
        return Rows.concat(spans for name, spans in own if name in self._families)

    def _annotations(self, spans: Rows, least_ns: int = -1) -> Rows:
        if not len(spans):
            return Rows()
        is_long = spans["end_ns"] - spans["start_ns"] > least_ns
        return spans.pick(is_long & (spans["kind"] == Kind.USER_ANNOTATION.value), *COLUMNS)

    def is_lull(self, span: Span, stack: str) -> bool:
        """Whether it waits for work while there is none: no other of its name begins."""
        middle = span.start_ns + span.duration_ns // 4, span.end_ns - span.duration_ns // 4
        begun = family.begun if (family := self.family(span)) else ()
        return takes_work(stack) and not any(middle[0] < start_ns < middle[1] for start_ns in begun)
