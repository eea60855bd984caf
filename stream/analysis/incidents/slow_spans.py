"""Makes incidents of slow annotations: one for each stall, with where its time went."""

from collections import deque
from typing import NamedTuple

import numpy as np

from ...columns.intervals import union
from ...link.autograd import backward_ops_in, done_for
from ...model.digest import Step
from ...model.frames import line_of
from ...model.incident import Incident
from ...model.kinds import Kind
from ...model.latencies import family_of
from ...model.losses import Loss
from ...model.rows import FOREVER, NO_ROWS, NO_TIME, Rows
from ...model.sampling import is_sampled, stretches_in
from ...model.text import duration_text
from ..stacks.recent_stacks import RecentStacks
from ..tables.sums import Sums, with_roles
from ..time.idle import Explanation, in_words
from .span_places import Place, describe_span, place_of
from .span_times import Span, SpanTimes

MAX_ROWS = 1 << 18
MAX_HELD, _MOST_HUNG = 64, 4096
LONGEST_WAIT_NS = 30 * 10**9
_QUIET_NS, _MOST_AT_ONCE = 60 * 10**9, 8  # incidents in that time
_LEAST_SHARE = 0.2  # of a span's excess, for a line to be named
_MOST_WORKERS = 256


class _Recent(NamedTuple):
    until_ns: int
    spans: Rows
    work: Rows
    unobserved: Rows
    backward_ops: Rows


class SlowSpans:
    def __init__(self, times: SpanTimes, stacks: RecentStacks) -> None:
        self._times, self._stacks = times, stacks
        self._held: list[Span] = []
        self._told: deque[Span] = deque(maxlen=MAX_HELD)
        self._hung: dict[int, None] = {}  # their ids
        self._told_ns: deque[int] = deque(maxlen=_MOST_AT_ONCE)
        self._slow_steps: deque[Step] = deque(maxlen=MAX_HELD)
        self._step: Step | None = None  # the latest
        self._recent: deque[_Recent] = deque()
        # One op of each of autograd's threads, for each that it has served: few ops are observed.
        self._served = NO_ROWS
        self._forgotten_ns = NO_TIME

    @property
    def needed_ns(self) -> int:
        """The time up to which a span waits for stacks, or 0."""
        return max((one.end_ns for one in self._held), default=0)

    def note_hang(self, overdue: list[Span], hang: Incident) -> None:
        """What has been part of a hang is not told again when it ends."""
        since_ns = (hang.start_ns + hang.end_ns) // 2
        self._hung |= {one.id: None for one in overdue if one.start_ns < since_ns}
        for key in list(self._hung)[:-_MOST_HUNG]:
            del self._hung[key]

    def add(self, found: Sums, parts: list[Rows], steps: list[Step], end_ns: int) -> None:
        self._slow_steps += [one for one in steps if one.is_slow]
        self._step = steps[-1] if steps else self._step
        slow = [one for one in self._times.add(found.annotations) if one.id not in self._hung]
        self._held = sorted(self._held + slow, key=lambda one: -one.duration_ns)[:MAX_HELD]
        if len(found.spans) or len(found.work):
            stretches = Rows.concat(stretches_in(part) for part in parts if is_sampled(part))
            unobserved = stretches.where(stretches["probability"] == 0)
            backward_ops = Rows.concat(map(backward_ops_in, parts))
            self._recent.append(_Recent(end_ns, found.spans, found.work, unobserved, backward_ops))
            if len(backward_ops):
                ops = Rows.concat([backward_ops, self._served])
                firsts = np.unique(ops["tid"] << 32 | ops["origin_tid"], return_index=True)[1]
                self._served = ops.take(np.sort(firsts)[:_MOST_WORKERS])

    def take(self, open_spans: Rows, known_ns: int, clock_ns: int) -> list[Incident]:
        """`known_ns` is how far GPU work and stacks have come, or FOREVER if no more will."""
        incidents, overdue = [], self._times.overdue(open_spans) if self._held else []
        overdue = [one for one in overdue if one.id not in self._hung]
        held, self._held = self._held, []
        for span in held:
            if any(map(span.shares_a_cause_with, self._told)) or self._is_in_a_slow_step(span):
                continue
            is_early = span.end_ns > known_ns or self._may_be_in_more(span, [*overdue, *self._held])
            if is_early and known_ns != FOREVER and 0 <= clock_ns - span.end_ns < LONGEST_WAIT_NS:
                self._held.append(span)
            elif incident := self._describe(span, open_spans):
                incidents.append(incident)
        self._forget(open_spans, clock_ns)
        return sorted(incidents, key=lambda one: one.end_ns)

    def _is_in_a_slow_step(self, span: Span) -> bool:
        return any(
            2 * (min(one.end_ns, span.end_ns) - max(one.start_ns, span.start_ns)) > span.duration_ns
            for one in self._slow_steps
        )

    def _may_be_in_more(self, span: Span, others: list[Span]) -> bool:
        """The span or the step around it says more, and may turn out to be slow too."""
        step = self._step
        if step and step.end_ns < span.end_ns and span.start_ns - step.end_ns < 2 * step.time_ns:
            return True
        family = family_of[span.name]
        around = (one for one in others if one.tid == span.tid and family_of[one.name] != family)
        return any(one.start_ns <= span.start_ns and one.end_ns >= span.end_ns for one in around)

    def _describe(self, span: Span, open_spans: Rows) -> Incident | None:
        told = self._told_ns
        is_too_many = len(told) == _MOST_AT_ONCE and 0 <= span.end_ns - told[0] < _QUIET_NS
        if is_too_many or self._times.is_lull(span, place_of(span, self._stacks).stack):
            return None
        backward_ops = Rows.concat([self._served, *(one.backward_ops for one in self._recent)])
        place = self._place(span, backward_ops)
        self._told.append(span)
        told.append(span.end_ns)
        name, details = describe_span(span)
        text = f"{name} took {duration_text(span.duration_ns)}, not {duration_text(span.usual_ns)}"
        if place.awaits:
            text += f"; its task was waiting at {line_of(place.stack).in_words}"
            details |= {"cause": "await", "name": "", "line": line_of(place.stack).as_data()}
            return Incident("slow_span", span.start_ns, span.end_ns, text, details)
        key, time_ns, causes = self._explain(span, open_spans, backward_ops)
        words = "ops" if key == "op:" else in_words(key)
        text += f"; {duration_text(time_ns)} went to {words}"
        details |= dict(zip(("cause", "name"), key[:1024].split(":", 1), strict=True))
        details |= {"causes_ns": causes, "gpu_ns": (gpu_ns := self._gpu_ns(span, backward_ops))}
        text += f"; its GPU work took {duration_text(gpu_ns)}" * bool(gpu_ns)
        if place.time_ns >= _LEAST_SHARE * (span.duration_ns - span.usual_ns):
            line = line_of(place.stack)
            text += f"; {duration_text(place.time_ns)} in {line.in_words}"
            details |= {"line": line.as_data(), "line_ns": place.time_ns}
        return Incident("slow_span", span.start_ns, span.end_ns, text, details)

    def _place(self, span: Span, backward_ops: Rows) -> Place:
        """While it waits in `backward()`, the line that matters is that of autograd's thread."""
        least_ns = (span.duration_ns - span.usual_ns) / 2
        for tid in set(backward_ops["tid"].tolist()):
            if (backward_ops["origin_tid"][backward_ops["tid"] == tid] == span.tid).all():
                place = place_of(span._replace(tid=tid), self._stacks, only_sampled=True)
                if place.time_ns > least_ns:
                    return place
        return place_of(span, self._stacks, only_sampled=True)

    def _explain(
        self, span: Span, open_spans: Rows, backward_ops: Rows
    ) -> tuple[str, int, dict[str, int]]:
        """Its thread's time: the largest cause with its time, and the time by cause."""
        spans = Rows.concat([*(one.spans for one in self._recent), with_roles(open_spans)[0]])
        is_around = (spans["start_ns"] <= span.start_ns) & (spans["end_ns"] >= span.end_ns)
        is_own = done_for(span.tid, spans["tid"], spans["start_ns"], backward_ops)
        is_own |= spans["kind"] == Kind.PYTHON_GC.value
        spans = spans.where(is_own & ~is_around & (spans["end_ns"] > span.start_ns))
        spans = spans.replace(tid=np.full(len(spans), span.tid))
        whole = Rows.of(
            start_ns=span.start_ns, end_ns=span.end_ns, launch_ns=span.end_ns, tid=span.tid
        )
        lost = [Loss("", "", 0, span.start_ns, self._forgotten_ns)] * (
            self._forgotten_ns > span.start_ns
        )
        explanation = Explanation(whole, spans, span.tid, lost)
        if len(unobserved := Rows.concat(one.unobserved for one in self._recent)):
            explanation = explanation.unobserved_in(
                *union(unobserved["start_ns"], unobserved["end_ns"])
            )
        alike = family_of[f"annotation:{span.name}"]  # other requests on an event loop
        times = explanation.between(span.start_ns, span.end_ns)
        times = times.renamed(lambda key: "python:" if family_of[key] == alike else key)
        causes = times.renamed(lambda key: key.partition(":")[0]).column()
        cause = max(causes, key=lambda one: (one != "unknown", causes[one]))
        named = {key: ns for key, ns in times.column().items() if key.startswith(f"{cause}:")}
        key = max(named, key=named.__getitem__)
        if cause != "op" or 2 * named[key] > causes[cause]:
            return key, named[key], causes
        return "op:", causes[cause], causes

    def _gpu_ns(self, span: Span, backward_ops: Rows) -> int:
        work = Rows.concat(one.work for one in self._recent)
        is_inside = (work["launch_ns"] >= span.start_ns) & (work["launch_ns"] < span.end_ns)
        is_own = done_for(span.tid, work["launch_tid"], work["launch_ns"], backward_ops)
        work = work.where(is_inside & is_own)
        starts, ends = union(work["start_ns"], work["end_ns"])
        return int(np.sum(ends - starts))

    def _forget(self, open_spans: Rows, clock_ns: int) -> None:
        """Only a process that is in a span which may turn out to be slow keeps anything."""
        starts = self._times.may_be_slow(open_spans)["start_ns"]
        since_ns = min(
            [clock_ns, *(one.start_ns for one in self._held), int(starts.min(initial=FOREVER))]
        )
        rows, recent = sum(len(one.spans) + len(one.work) for one in self._recent), self._recent
        while recent and (recent[0].until_ns <= since_ns or rows > MAX_ROWS or len(recent) > 1024):
            until_ns, spans, work, *_ = recent.popleft()
            rows, self._forgotten_ns = rows - len(spans) - len(work), until_ns
