"""Where the time of a slow annotation went."""

from collections import deque
from typing import NamedTuple

import numpy as np

from ...columns.intervals import union
from ...link.autograd import backward_ops_in, done_for
from ...model.frames import line_of
from ...model.incident import Incident
from ...model.kinds import Kind
from ...model.latencies import family_of
from ...model.losses import Loss
from ...model.rows import NO_ROWS, NO_TIME, Rows
from ...model.sampling import is_sampled, stretches_in
from ...model.text import duration_text
from ..stacks.recent_stacks import RecentStacks
from ..tables.sums import with_roles
from ..time.idle import Explanation, in_words
from .base import News
from .span_places import Place, describe_span, place_of
from .span_times import Span
from .stack_wait import with_line

MAX_ROWS = 1 << 18
_MOST_WORKERS = 256


class _Recent(NamedTuple):
    until_ns: int
    spans: Rows
    work: Rows
    unobserved: Rows
    backward_ops: Rows


class SpanCauses:
    """Keeps the recent activities of a process, for the spans that may turn out to be slow."""

    def __init__(self, stacks: RecentStacks) -> None:
        self._stacks = stacks
        self._recent: deque[_Recent] = deque()
        # One op of each of autograd's threads, for each that it has served: few ops are observed.
        self._served = NO_ROWS
        self._forgotten_ns = NO_TIME

    def periods_of(self, spans: Rows) -> Rows:
        """When a thread was working for each of these spans, whose place among them is `id`."""
        return spans.only("tid", "start_ns", "end_ns").replace(id=np.arange(len(spans)))

    def describe(self, span: Span, open_spans: Rows) -> Incident:
        backward_ops, work = self._backward_ops(), self.work_of(span)
        place = self._place(span, backward_ops)
        name, details = describe_span(span)
        text = f"{name} took {duration_text(span.duration_ns)}, not {duration_text(span.usual_ns)}"
        incident = Incident("slow_span", span.start_ns, span.end_ns, text, details)
        if place.awaits:
            line = line_of(place.stack)
            text = f"; its task was waiting at {line.in_words}"
            return incident.extended(text, cause="await", name="", line=line.as_data())
        key, time_ns, causes = self._explain(span, open_spans, backward_ops)
        text = f"; {duration_text(time_ns)} went to {'ops' if key == 'op:' else in_words(key)}"
        starts, ends = union(work["start_ns"], work["end_ns"])
        if gpu_ns := int(np.sum(ends - starts)):
            text += f"; its GPU work took {duration_text(gpu_ns)}"
        cause, _, name = key[:1024].partition(":")
        incident = incident.extended(text, cause=cause, name=name, causes_ns=causes, gpu_ns=gpu_ns)
        return with_line(incident, place.stack, place.time_ns, span.duration_ns - span.usual_ns)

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
        spans = Rows.concat([*(past.spans for past in self._recent), with_roles(open_spans)[0]])
        is_around = (spans["start_ns"] <= span.start_ns) & (spans["end_ns"] >= span.end_ns)
        is_own = done_for(span.tid, spans["tid"], spans["start_ns"], backward_ops)
        is_own |= spans["kind"] == Kind.PYTHON_GC.value
        spans = spans.where(is_own & ~is_around & (spans["end_ns"] > span.start_ns))
        spans = spans.replace(tid=np.full(len(spans), span.tid))
        whole = Rows.of(
            start_ns=span.start_ns, end_ns=span.end_ns, launch_ns=span.end_ns, tid=span.tid
        )
        forgotten = Loss("", "", 0, span.start_ns, self._forgotten_ns)
        lost = [forgotten] if self._forgotten_ns > span.start_ns else []
        explanation = Explanation(whole, spans, span.tid, lost)
        if len(unobserved := Rows.concat(past.unobserved for past in self._recent)):
            explanation = explanation.unobserved_in(
                *union(unobserved["start_ns"], unobserved["end_ns"])
            )
        alike = family_of[f"annotation:{span.name}"]  # other requests on an event loop
        times = explanation.between(span.start_ns, span.end_ns)
        times = times.renamed(lambda key: "python:" if family_of[key] == alike else key)
        causes = times.renamed(lambda key: key.partition(":")[0]).column()
        cause = max(causes, key=lambda cause: (cause != "unknown", causes[cause]))
        named = {key: ns for key, ns in times.column().items() if key.startswith(f"{cause}:")}
        key = max(named, key=named.__getitem__)
        if cause != "op" or 2 * named[key] > causes[cause]:
            return key, named[key], causes
        return "op:", causes[cause], causes

    def _backward_ops(self) -> Rows:
        return Rows.concat([self._served, *(past.backward_ops for past in self._recent)])

    def work_of(self, span: Span) -> Rows:
        work, backward_ops = Rows.concat(past.work for past in self._recent), self._backward_ops()
        is_inside = (work["launch_ns"] >= span.start_ns) & (work["launch_ns"] < span.end_ns)
        is_own = done_for(span.tid, work["launch_tid"], work["launch_ns"], backward_ops)
        return work.where(is_inside & is_own)

    def remember(self, news: News) -> None:
        rows = sum(len(past.spans) + len(past.work) for past in self._recent)
        while rows > MAX_ROWS or len(self._recent) > 1024:
            self._forgotten_ns, spans, work, *_ = self._recent.popleft()
            rows -= len(spans) + len(work)
        spans, work = news.sums.spans, news.sums.work
        if not (len(spans) or len(work)):
            return
        stretches = Rows.concat(stretches_in(part) for part in news.parts if is_sampled(part))
        unobserved = stretches.where(stretches["probability"] == 0)
        backward_ops = Rows.concat(map(backward_ops_in, news.parts))
        self._recent.append(_Recent(news.digest.end_ns, spans, work, unobserved, backward_ops))
        if len(backward_ops):
            ops = Rows.concat([backward_ops, self._served])
            firsts = np.unique(ops["tid"] << 32 | ops["origin_tid"], return_index=True)[1]
            self._served = ops.take(np.sort(firsts)[:_MOST_WORKERS])

    def forget(self, until_ns: int) -> None:
        while self._recent and self._recent[0].until_ns <= until_ns:
            self._forgotten_ns = self._recent.popleft().until_ns
