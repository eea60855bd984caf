"""Where the time of a slow annotation went."""

from collections import Counter, deque
from typing import NamedTuple

import numpy as np

from ....columns.intervals import groups, union
from ....link.autograd import backward_ops_in, done_for
from ....link.turns import done_in, turns_in, working_periods
from ....model.catalog import QUEUED_FIELD, SUSPENDED_FIELD
from ....model.frames import line_of
from ....model.incident import Incident
from ....model.kinds import Kind
from ....model.latencies import family_of
from ....model.losses import Loss
from ....model.metadata import decode_metadata, whole
from ....model.rows import NO_ROWS, NO_TIME, Rows
from ....model.sampling import is_sampled, stretches_in
from ....model.tally import Tally, merge
from ....model.text import duration_text
from ...stacks.recent_stacks import RecentStacks
from ...tables.sums import with_roles
from ...time.idle import UNOBSERVED, Explanation, in_words
from ..base import News
from ..stack_wait import with_line
from .span_places import Place, describe_span, place_of, threads_over
from .span_times import COLUMNS, Span

MAX_ROWS = 1 << 18
_MOST_WORKERS = 256
_APART = {
    QUEUED_FIELD: ("queued_ns", "in an executor's queue"),
    SUSPENDED_FIELD: ("suspended_ns", "suspended"),
}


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
        self._ended_turns = NO_ROWS
        # One op of each of autograd's threads, for each that it has served: few ops are observed.
        self._served = self._open_turns = NO_ROWS
        self._forgotten_ns = NO_TIME

    def periods_of(self, spans: Rows) -> Rows:
        """When a thread was working for each of these spans, whose place among them is `id`."""
        periods = working_periods(spans, self._turns())
        # Such as an NVTX range that may end elsewhere. Its own thread is all that is known.
        unknown = np.setdiff1d(np.arange(len(spans)), periods["id"])
        rest = spans.only("tid", "start_ns", "end_ns").take(unknown).replace(id=unknown)
        return Rows.concat([periods, rest])

    def describe(self, span: Span, open_spans: Rows) -> Incident:
        backward_ops, work = self._backward_ops(), self.work_of(span)
        place = self._place(span, backward_ops)
        name, details = describe_span(span)
        text = f"{name} took {duration_text(span.duration_ns)}, not {duration_text(span.usual_ns)}"
        incident = Incident("slow_span", span.start_ns, span.end_ns, text, details)
        metadata = decode_metadata(span.metadata)
        for field, (key, words) in _APART.items():
            if apart_ns := whole(metadata, field):
                is_much = 20 * apart_ns > span.duration_ns
                text = f"; it was {words} for {duration_text(apart_ns)}" * is_much
                incident = incident.extended(text, **{key: apart_ns})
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
        return place_of(span, self._stacks, only_sampled=True, turns=self._turns())

    def _explain(
        self, span: Span, open_spans: Rows, backward_ops: Rows
    ) -> tuple[str, int, dict[str, int]]:
        """Its threads' time: the largest cause with its time, and the time by cause."""
        spans = Rows.concat([*(past.spans for past in self._recent), with_roles(open_spans)[0]])
        is_around = (spans["start_ns"] <= span.start_ns) & (spans["end_ns"] >= span.end_ns)
        spans = spans.where(~is_around & (spans["end_ns"] > span.start_ns))
        if len(working := self._working(span)):  # the rest are other tasks'
            is_own = done_in(working, spans["tid"], spans["start_ns"], backward_ops)
            spans = spans.where(is_own | (spans["kind"] != Kind.USER_ANNOTATION.value))
        periods = threads_over(span, self._turns())
        found = merge(
            [
                self._causes_in(periods.take(at), spans, backward_ops)
                for _, at in groups(periods["tid"])
            ]
        )
        alike = family_of[f"annotation:{span.name}"]  # other requests on an event loop
        times = found.renamed(lambda key: "python:" if family_of[key] == alike else key).column()
        # Its thread shows no op while it waits for an executor to take its work.
        queued_ns = whole(decode_metadata(span.metadata), QUEUED_FIELD)
        for key in ("python:", f"{UNOBSERVED}:"):
            if key in times:
                times[key], queued_ns = (
                    max(times[key] - queued_ns, 0),
                    max(queued_ns - times[key], 0),
                )
        causes = Counter[str]()
        for key, time_ns in times.items():
            causes[key.partition(":")[0]] += time_ns
        if not causes:
            return "unknown:", span.duration_ns, {}
        cause = max(causes, key=lambda cause: (cause != "unknown", causes[cause]))
        named = {key: ns for key, ns in times.items() if key.startswith(f"{cause}:")}
        key = max(named, key=named.__getitem__)
        if cause != "op" or 2 * named[key] > causes[cause]:
            return key, named[key], dict(causes)
        return "op:", causes[cause], dict(causes)

    def _causes_in(self, periods: Rows, spans: Rows, backward_ops: Rows) -> Tally:
        """Of one thread."""
        tid, from_ns = int(periods["tid"][0]), int(periods["start_ns"][0])
        is_own = done_for(tid, spans["tid"], spans["start_ns"], backward_ops)
        spans = spans.where(is_own | (spans["kind"] == Kind.PYTHON_GC.value))
        spans = spans.replace(tid=np.full(len(spans), tid))
        forgotten = Loss("", "", 0, from_ns, self._forgotten_ns)
        lost = [forgotten] if self._forgotten_ns > from_ns else []
        explanation = Explanation(periods.replace(launch_ns=periods["end_ns"]), spans, tid, lost)
        if len(unobserved := Rows.concat(past.unobserved for past in self._recent)):
            explanation = explanation.unobserved_in(
                *union(unobserved["start_ns"], unobserved["end_ns"])
            )
        return explanation.between(from_ns, int(periods["end_ns"][-1]))

    def _backward_ops(self) -> Rows:
        return Rows.concat([self._served, *(past.backward_ops for past in self._recent)])

    def _turns(self) -> Rows:
        return Rows.concat([self._ended_turns, self._open_turns])

    def _working(self, span: Span) -> Rows:
        alone = Rows.of(**{name: [getattr(span, name)] for name in COLUMNS})
        return working_periods(alone, self._turns())

    def work_of(self, span: Span) -> Rows:
        work = Rows.concat(past.work for past in self._recent)
        launches = work["launch_tid"], work["launch_ns"]
        return work.where(done_in(self._working(span), *launches, self._backward_ops()))

    def remember(self, news: News) -> None:
        rows = sum(len(past.spans) + len(past.work) for past in self._recent)
        while rows > MAX_ROWS or len(self._recent) > 1024:
            self._forgotten_ns, spans, work, *_ = self._recent.popleft()
            rows -= len(spans) + len(work)
        spans, work = news.sums.spans, news.sums.work
        turns = Rows.concat([self._ended_turns, *map(turns_in, news.parts)])
        self._ended_turns = turns.between(max(len(turns) - MAX_ROWS, 0), len(turns))
        self._open_turns = turns_in(news.open_spans)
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

    def forget(self, until_ns: int, turns_until_ns: int) -> None:
        """Only a span that may be slow needs its causes, but each needs its turns to be judged."""
        self._ended_turns = self._ended_turns.where(self._ended_turns["end_ns"] >= turns_until_ns)
        while self._recent and self._recent[0].until_ns <= until_ns:
            self._forgotten_ns = self._recent.popleft().until_ns
