"""Makes incidents of slow annotations: one for each stall, with where its time went."""

from collections import Counter, deque
from collections.abc import Iterator
from functools import partial

from ....model.digest import Step
from ....model.frames import Frame, frames_of
from ....model.incident import Incident
from ....model.latencies import family_of
from ....model.rows import FOREVER, Rows
from ...tables.classify import Role
from ...time.accountant import LONGEST_WAIT_NS
from ...time.idle import in_words
from ..base import Candidate, Context, Detector, News
from .noise import MOST_EXCESS_NS, SHORT_NS
from .phase import Delay
from .regular_phases import SERVER_TIMES_TOLD, WAITS, with_slow_phase
from .span_causes import SpanCauses
from .span_places import Place, place_of
from .span_times import Span

MAX_UNDECIDED = 64
_QUIET_NS, _MOST_AT_ONCE = 60 * 10**9, 8  # incidents in that time


def _is_ahead_of_its_gpu(span: Span, work: Rows) -> bool:
    """Its work sat in the GPU's queue through the delay and past its end, so that cost nothing."""
    if not len(work) or work["start_ns"].min() < span.end_ns:
        return False
    return 2 * (span.end_ns - int(work["launch_ns"].min())) > span.excess_ns


def _waits_for_a_lock(place: Place) -> bool:
    """A lock or a semaphore around a model is its queue. The task that holds it is judged."""
    if not place.awaits:
        return False
    function, file, _ = frames_of(place.stack)[-1]
    return function == "acquire" and file.endswith("asyncio/locks.py")


def _as_delay(span: Span, incident: Incident, first_ns: int) -> Delay:
    """A request is short, and has too few samples for more than its line."""
    details = incident.details
    line = Frame(*map(details["line"].get, Frame._fields)) if "line" in details else None
    code = line.text if line else in_words(f"{details['cause']}:{details['name']}")
    return Delay(
        *(span.number, span.start_ns - first_ns, span.start_ns, span.usual_ns, span.excess_ns),
        stacks=Counter({code: span.excess_ns}),
        sample_ns=0,
        is_wait=details["cause"] in WAITS,
        is_code_known=bool(line) or details["cause"] == "gc",
        times_told=SERVER_TIMES_TOLD,
    )


class SlowSpanDetector(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._times, self._stacks = context.span_times, context.stacks
        self._undecided: list[Span] = []  # the longest first
        self._overdue: list[Span] = []  # still open
        self._explained: deque[Span] = deque(maxlen=MAX_UNDECIDED)  # told, or found regular
        self._told: deque[int] = deque(maxlen=_MOST_AT_ONCE)  # their ends
        self._slow_steps: deque[Step] = deque(maxlen=MAX_UNDECIDED)
        self._step: Step | None = None  # the latest
        self._step_ns = 0  # of the latest that was not slow
        self._stepped_ns = 0  # the end of the latest, which a digest may not have yet
        self._causes = SpanCauses(context.stacks)

    def check(self, news: News) -> Iterator[Candidate]:
        steps = news.digest.steps
        self._slow_steps += [step for step in steps if step.is_slow]
        self._step = steps[-1] if steps else self._step
        ordinary = (step.time_ns for step in reversed(steps) if step.number and not step.is_slow)
        self._step_ns = next(ordinary, self._step_ns)
        if len(spans := news.sums.spans):
            ends = spans["end_ns"][spans["role"] == Role.STEP.value]
            self._stepped_ns = int(ends.max()) if len(ends) else self._stepped_ns
        self._causes.remember(news)
        self._times.add(news.sums.annotations, news.open_spans, self._causes.periods_of)
        settled_ns = max(news.settled_ns, news.digest.end_ns - LONGEST_WAIT_NS)
        slow = self._times.judge(FOREVER if news.is_final else settled_ns, self._amounts_of)
        slow = [span for span in slow if not self._is_lost_in_more(span, news)]
        longest = sorted(self._undecided + slow, key=lambda span: -span.duration_ns)
        self._undecided = longest[:MAX_UNDECIDED]
        overdue = self._times.overdue(news.open_spans) if self._undecided else []
        self._overdue = [span for span in overdue if span.id not in self._times.hung]
        self._forget(news)
        for span in slow:
            is_ready, conclude = partial(self._is_ready, span), partial(self._conclude, span)
            yield Candidate(span.start_ns, span.end_ns, is_ready, conclude)

    def _amounts_of(self, spans: Rows) -> list[dict[str, float]]:
        return self.context.workload.in_periods(self._causes.periods_of(spans), len(spans))

    def _is_lost_in_more(self, span: Span, news: News) -> bool:
        """A short delay counts only if it shows in the step or the request around it."""
        is_in_a_step = span.start_ns < self._stepped_ns + 2 * self._step_ns
        if self._step and is_in_a_step and not self.context.step_times.are_calls:
            least_ns = SHORT_NS if self._may_be_a_request(span) else MOST_EXCESS_NS
            return span.excess_ns < max(least_ns, self._step_ns / 2)
        if span.excess_ns >= SHORT_NS:
            return False
        spans = Rows.concat([news.sums.annotations, news.open_spans])
        is_around = (spans["start_ns"] <= span.start_ns) & (spans["end_ns"] >= span.end_ns)
        names = self._times.may_be_slow(spans.where(is_around & (spans["tid"] == span.tid)))["name"]
        return any(family_of[name] != family_of[span.name] for name in names)

    def _may_be_a_request(self, span: Span) -> bool:
        family, step_times = self._times.family(span), self.context.step_times
        return bool(family and step_times.may_serve and not step_times.is_rare(family.count))

    def _is_ready(self, span: Span, news: News) -> bool:
        if span not in self._undecided or self._is_accounted_for(span):
            return True
        return span.end_ns <= news.stacks_until_ns and not self._may_be_in_more(span)

    def _is_accounted_for(self, span: Span) -> bool:
        """By a span that has been told, or by a slow step."""
        is_in_a_slow_step = not self._may_be_a_request(span) and any(
            2 * span.overlap_ns(step) > span.duration_ns for step in self._slow_steps
        )
        return is_in_a_slow_step or any(map(span.shares_a_cause_with, self._explained))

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
        if self._is_accounted_for(span):
            return None
        place = place_of(span, self._stacks)
        if self._times.is_lull(span, place.stack) or _waits_for_a_lock(place):
            return None
        if _is_ahead_of_its_gpu(span, self._causes.work_of(span)):
            return None
        self._explained.append(span)
        incident = self._causes.describe(span, news.open_spans)
        if family := self._times.family(span):
            delay = _as_delay(span, incident, family.first.start_ns)
            is_regular, slow = family.phases.judge(delay)
            family.phases.count(news.digest)
            if is_regular:
                return None
            incident = with_slow_phase(incident, slow)
        if self._is_one_too_many(span):
            return None
        self._told.append(span.end_ns)
        return incident

    def _is_one_too_many(self, span: Span) -> bool:
        if len(self._told) < _MOST_AT_ONCE:
            return False
        return 0 <= span.end_ns - self._told[0] < _QUIET_NS

    def _forget(self, news: News) -> None:
        """Only a process that is in a span which may turn out to be slow keeps anything."""
        starts = self._times.may_be_slow(news.open_spans)["start_ns"].tolist()
        since_ns = min([news.digest.end_ns, *starts, *(span.start_ns for span in self._undecided)])
        suspect_ns = min(since_ns, self._times.suspect_ns)
        since_ns = min(since_ns, self._times.waiting_ns)
        self._causes.forget(suspect_ns, since_ns)
        if self._step and self.context.step_times.are_calls:  # the next ones have yet to be judged
            since_ns = min(since_ns, self._step.end_ns)
        self.context.workload.forget(since_ns)
