"""Makes incidents of slow annotations: one for each stall, with where its time went."""

from collections import deque
from collections.abc import Iterator
from functools import partial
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
from ...model.rows import NO_ROWS, NO_TIME, Rows
from ...model.sampling import is_sampled, stretches_in
from ...model.text import duration_text
from ..tables.sums import with_roles
from ..time.idle import Explanation, in_words
from .base import Candidate, Context, Detector, News
from .span_places import Place, describe_span, place_of
from .span_times import Span
from .stack_wait import with_line

MAX_ROWS = 1 << 18
MAX_UNDECIDED = 64
_QUIET_NS, _MOST_AT_ONCE = 60 * 10**9, 8  # incidents in that time
_MOST_WORKERS = 256


class _Recent(NamedTuple):
    until_ns: int
    spans: Rows
    work: Rows
    unobserved: Rows
    backward_ops: Rows


def _is_ahead_of_its_gpu(span: Span, work: Rows) -> bool:
    """Its work sat in the GPU's queue through the delay and past its end, so that cost nothing."""
    if not len(work) or work["start_ns"].min() < span.end_ns:
        return False
    return 2 * (span.end_ns - int(work["launch_ns"].min())) > span.duration_ns - span.usual_ns


class SlowSpanDetector(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._times, self._stacks = context.span_times, context.stacks
        self._undecided: list[Span] = []  # the longest first
        self._overdue: list[Span] = []  # still open
        self._told: deque[Span] = deque(maxlen=MAX_UNDECIDED)
        self._slow_steps: deque[Step] = deque(maxlen=MAX_UNDECIDED)
        self._step: Step | None = None  # the latest
        self._recent: deque[_Recent] = deque()
        # One op of each of autograd's threads, for each that it has served: few ops are observed.
        self._served = NO_ROWS
        self._forgotten_ns = NO_TIME

    def check(self, news: News) -> Iterator[Candidate]:
        steps = news.digest.steps
        self._slow_steps += [step for step in steps if step.is_slow]
        self._step = steps[-1] if steps else self._step
        slow = self._times.add(news.sums.annotations)
        longest = sorted(self._undecided + slow, key=lambda span: -span.duration_ns)
        self._undecided = longest[:MAX_UNDECIDED]
        overdue = self._times.overdue(news.open_spans) if self._undecided else []
        self._overdue = [span for span in overdue if span.id not in self._times.hung]
        self._remember(news)
        self._forget(news)
        for span in slow:
            is_ready, conclude = partial(self._is_ready, span), partial(self._conclude, span)
            yield Candidate(span.start_ns, span.end_ns, is_ready, conclude)

    def _is_ready(self, span: Span, news: News) -> bool:
        if span not in self._undecided or self._is_accounted_for(span):
            return True
        return span.end_ns <= news.stacks_until_ns and not self._may_be_in_more(span)

    def _is_accounted_for(self, span: Span) -> bool:
        """By a span that has been told, or by a slow step."""
        is_in_a_slow_step = any(
            2 * span.overlap_ns(step) > span.duration_ns for step in self._slow_steps
        )
        return is_in_a_slow_step or any(map(span.shares_a_cause_with, self._told))

    def _may_be_in_more(self, span: Span) -> bool:
        """The span or the step around it says more, and may turn out to be slow too."""
        step = self._step
        if step and step.end_ns < span.end_ns and span.start_ns - step.end_ns < 2 * step.time_ns:
            return True
        longer = self._undecided[: self._undecided.index(span)]
        return any(
            other.start_ns <= span.start_ns and other.end_ns >= span.end_ns
            for other in self._overdue + longer
            if other.tid == span.tid and family_of[other.name] != family_of[span.name]
        )

    def _conclude(self, span: Span, news: News) -> Incident | None:
        if span not in self._undecided:  # longer ones have taken its place
            return None
        self._undecided.remove(span)
        if self._is_accounted_for(span) or self._is_one_too_many(span):
            return None
        if self._times.is_lull(span, place_of(span, self._stacks).stack):
            return None
        backward_ops = Rows.concat([self._served, *(past.backward_ops for past in self._recent)])
        work = self._work_of(span, backward_ops)
        if _is_ahead_of_its_gpu(span, work):
            return None
        self._told.append(span)
        return self._describe(span, news.open_spans, backward_ops, work)

    def _is_one_too_many(self, span: Span) -> bool:
        if len(self._told) < _MOST_AT_ONCE:
            return False
        return 0 <= span.end_ns - self._told[-_MOST_AT_ONCE].end_ns < _QUIET_NS

    def _describe(self, span: Span, open_spans: Rows, backward_ops: Rows, work: Rows) -> Incident:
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

    def _work_of(self, span: Span, backward_ops: Rows) -> Rows:
        work = Rows.concat(past.work for past in self._recent)
        is_inside = (work["launch_ns"] >= span.start_ns) & (work["launch_ns"] < span.end_ns)
        is_own = done_for(span.tid, work["launch_tid"], work["launch_ns"], backward_ops)
        return work.where(is_inside & is_own)

    def _remember(self, news: News) -> None:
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

    def _forget(self, news: News) -> None:
        """Only a process that is in a span which may turn out to be slow keeps anything."""
        starts = self._times.may_be_slow(news.open_spans)["start_ns"].tolist()
        since_ns = min([news.digest.end_ns, *starts, *(span.start_ns for span in self._undecided)])
        while self._recent and self._recent[0].until_ns <= since_ns:
            self._forgotten_ns = self._recent.popleft().until_ns
