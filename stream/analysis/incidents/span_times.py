"""How long the annotations of each name usually take, and which of them take far longer."""

import re
from collections import deque
from typing import NamedTuple

import numpy as np

from ...columns.intervals import groups
from ...columns.memo import Memo, factorize
from ...columns.recent import Recent
from ...model.digest import Step
from ...model.frames import frames_of
from ...model.kinds import Kind
from ...model.latencies import family_of
from ...model.rows import NO_TIME, Rows
from ..tables.classify import Role, span_role
from .step_times import FEWEST_NEIGHBOURS, LEAST_EXCESS_NS, usual_and_bar

NEIGHBOURS = 128
MAX_FAMILIES, _MOST_HUNG = 512, 4096
_USUAL_FACTOR = 3.0  # for a hang, if slow spans are not wanted
_BEYOND_THE_LONGEST = 1.5  # latencies have long tails, which are no news
# PyTorch's own are parts of steps, and a wait for work lasts as long as a lull in traffic.
_NOT_JUDGED = re.compile(
    r"^(Optimizer\.|nccl:|DistributedDataParallel\.|FSDP|FullyShardedDataParallel\.|## Call)"
    r"|^other\Z"  # which stands for unrelated names
    r"|(?<![a-z])(a?wait(ing)?|idle|poll(ing)?|recv|sleep|dequeue"
    r"|(accept|listen|receive)(?![ _.-][a-z])"
    r"|(accept|receive|get|next)[ _.-]?(request|connection|work|task|job|message)s?)(?![a-z])",
    re.IGNORECASE,
)
_TAKES_WORK = re.compile(
    r"(^|/)(queues?\.py get|socket\.py accept|(zmq/.*|connection\.py) (accept|poll|recv\w*))$"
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
    usual_ns: int = 0

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns

    def overlap_ns(self, other: "Span | Step") -> int:
        return min(self.end_ns, other.end_ns) - max(self.start_ns, other.start_ns)

    def shares_a_cause_with(self, other: "Span") -> bool:
        """One stall holds up all that is open on its thread, and often the others of its name."""
        is_related = self.tid == other.tid or family_of[self.name] == family_of[other.name]
        return is_related and 2 * self.overlap_ns(other) > min(self.duration_ns, other.duration_ns)


def _listed(rows: Rows) -> list[Span]:
    return [Span(*row) for row in rows.tuples(*COLUMNS)]


class _Family:
    def __init__(self, first: Span, factor: float) -> None:
        self.usual_ns = self.bar_ns = 0  # 0 until there have been enough
        self._factor = factor
        self._first = first
        self._recent: deque[tuple[int, bool]] = deque(maxlen=NEIGHBOURS)  # and if it is ordinary
        self._early: list[Span] = []
        self.begun: deque[int] = deque(maxlen=NEIGHBOURS)

    def _bar(self, others: list[tuple[int, bool]]) -> tuple[int, int]:
        usual_ns, bar_ns = usual_and_bar((ns for ns, _ in others), self._factor)
        longest_ns = max((ns for ns, is_ordinary in others if is_ordinary), default=0)
        return usual_ns, max(bar_ns, round(_BEYOND_THE_LONGEST * longest_ns))

    def add(self, spans: Rows) -> list[Span]:
        """Returns those that are slow. The first few are judged once there are enough."""
        durations = spans["end_ns"] - spans["start_ns"]
        # The first is warming up, and so are those that run beside it for about as long.
        is_warm = spans["start_ns"] >= self._first.end_ns
        is_warm |= spans["end_ns"] > self._first.end_ns + self._first.duration_ns
        is_long = is_warm & (durations > max(self.bar_ns, LEAST_EXCESS_NS))
        long_spans = _listed(spans.where(is_long).between(0, NEIGHBOURS))
        if self.bar_ns:
            slow = [span._replace(usual_ns=self.usual_ns) for span in long_spans]
            is_ordinary = is_warm & ~is_long
        else:
            self._early += long_spans
            slow, is_ordinary = [], is_warm
        last = slice(-NEIGHBOURS, None)
        self._recent += zip(durations[last].tolist(), is_ordinary[last].tolist(), strict=True)
        if len(self._recent) > FEWEST_NEIGHBOURS:
            slow += self._judge_early()
        if len(self._recent) >= FEWEST_NEIGHBOURS + bool(self._early):
            self.usual_ns, self.bar_ns = self._bar(list(self._recent))
        return slow

    def _judge_early(self) -> list[Span]:
        slow = []
        for span in sorted(self._early, key=lambda span: -span.duration_ns):
            like = [
                (ns, True)
                for ns, ordinary in self._recent
                if ordinary and 2 * ns > span.duration_ns
            ]
            others = [entry for entry in self._recent if entry not in like]
            if len(others) >= max(FEWEST_NEIGHBOURS, 4 * len(like)):
                usual_ns, bar_ns = self._bar(others)
                if span.duration_ns > bar_ns:
                    slow.append(span._replace(usual_ns=usual_ns))
        lengths, self._early = {span.duration_ns for span in slow}, []
        if slow:
            marked = [(ns, is_ordinary and ns not in lengths) for ns, is_ordinary in self._recent]
            self._recent = deque(marked, NEIGHBOURS)
        return slow


class SpanTimes:
    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._families = Recent[str, _Family](MAX_FAMILIES)
        # The ids of spans that have been part of a hang, and are not told again when they end.
        self.hung = Recent[int, None](_MOST_HUNG)

    def add(self, ended: Rows) -> list[Span]:
        """Takes annotations, and returns those that are slow."""
        slow = []
        for name, own in self._by_family(ended):
            own = own.sorted_by("end_ns")
            family = self._families.get(name)
            family = family or _Family(_listed(own.between(0, 1))[0], self._factor or _USUAL_FACTOR)
            self._families[name] = family
            slow += family.add(own)
            family.begun += own["start_ns"][-32:].tolist()
        return [span for span in slow if span.id not in self.hung] if self._factor else []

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
            if (family := self._families.get(name)) and family.bar_ns:
                own = own.where(own["end_ns"] - own["start_ns"] > factor * family.bar_ns)
                found += [span._replace(usual_ns=family.usual_ns) for span in _listed(own)]
        return sorted(found, key=lambda span: span.start_ns)

    def may_be_slow(self, open_spans: Rows) -> Rows:
        """Those that have others of their name to be compared with."""
        own = self._by_family(self._annotations(open_spans, NO_TIME))
        return Rows.concat(spans for name, spans in own if name in self._families)

    def _annotations(self, spans: Rows, least_ns: int) -> Rows:
        if not self._families or not len(spans):
            return Rows()
        is_long = spans["end_ns"] - spans["start_ns"] > least_ns
        return spans.pick(is_long & (spans["kind"] == Kind.USER_ANNOTATION.value), *COLUMNS)

    def is_lull(self, span: Span, stack: str) -> bool:
        """Whether it waits for work while there is none: no other of its name begins."""
        takes_work = any(
            _TAKES_WORK.search(f"{frame.file} {frame.function.rpartition('.')[2]}")
            for frame in frames_of(stack)
        )
        middle = span.start_ns + span.duration_ns // 4, span.end_ns - span.duration_ns // 4
        begun = family.begun if (family := self._families.get(family_of[span.name])) else ()
        return takes_work and not any(middle[0] < start_ns < middle[1] for start_ns in begun)
