"""Makes incidents of the slow steps that are no regular phase, with where their time went."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

from ....columns.recent import Recent
from ....model.digest import Step
from ....model.frames import line_of
from ....model.incident import Incident
from ....model.latencies import family_of
from ....model.rows import FOREVER, NO_ROWS, NO_TIME, Rows
from ....model.tally import OTHER
from ....model.text import duration_text, printable
from ...stacks.lines import StretchLines, heaviest_line
from ...stacks.recent_stacks import EARLY_NS
from ...time.idle import UNOBSERVED, in_words
from ...time.steps import SlowStep
from ..base import Candidate, Context, Detector, News
from ..stack_wait import with_line
from .lulls import is_idle_server
from .noise import SHORT_NS
from .phase import Delay
from .phase_code import is_apart
from .regular_phases import SERVER_TIMES_TOLD, WAITS, with_slow_phase
from .span_times import COLUMNS, Span

_PATIENCE_NS = 60 * 10**9  # longer than its lines wait for their stacks
_MOST_LONG_SPANS, _MOST_ORDINARY = 1024, 256
_FEWEST_SAMPLES = 4


class SlowStepDetector(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._first: Step | None = None  # after start-up
        self._long_spans = NO_ROWS
        self._calm_ns = FOREVER  # since when no step has been slow
        self._ordinary = Recent[str, None](_MOST_ORDINARY)  # stacks of such times
        self._calm_sampled_ns = 0
        self._stalled: set[str] = set()  # the stacks in which the last slow step was long

    def check(self, news: News) -> Iterator[Candidate]:
        if not self._first and (
            step := next((own for own in news.digest.steps if own.number), None)
        ):
            self._first, self._calm_ns = step, step.start_ns
        spans = news.sums.annotations
        spans = spans.pick(spans["end_ns"] - spans["start_ns"] > SHORT_NS, *COLUMNS)
        spans = Rows.concat([self._long_spans, spans])
        self._long_spans = spans.between(max(len(spans) - _MOST_LONG_SPANS, 0), len(spans))
        for slow in news.slow_steps:
            is_ready = partial(_has_lines, slow)
            conclude = partial(self._conclude, slow)
            start_ns = slow.step.start_ns
            yield Candidate(start_ns, slow.done_ns, is_ready, conclude, _PATIENCE_NS, in_order=True)

    def _spans_in(self, slow: SlowStep) -> Iterator[Span]:
        spans = self._long_spans
        is_inside = (spans["start_ns"] >= slow.step.start_ns) & (spans["end_ns"] <= slow.done_ns)
        return itertools.starmap(Span, spans.where(is_inside).tuples(*COLUMNS))

    def _rare_spans_in(self, slow: SlowStep) -> Counter[str]:
        """The time of the outermost annotations that ordinary steps do not have, or not as long."""
        rare = []
        for span in self._spans_in(slow):
            family = self.context.span_times.family(span)
            if family and self.context.step_times.is_rare(family.count):
                rare.append(span)
        times, until_ns = Counter[str](), NO_TIME
        for span in sorted(rare, key=lambda span: (span.start_ns, -span.end_ns)):
            if span.start_ns >= until_ns:
                times[printable(family_of[span.name]) or "span"] += span.duration_ns
                until_ns = span.end_ns
        return times

    def _conclude(self, slow: SlowStep, news: News) -> Incident | None:
        incident, step = _with_lines(_describe(slow), slow, news), slow.step
        tid = news.digest.extent.main_tid or self.context.process.pid
        self._learn_ordinary(slow, tid)
        if self._is_lull(slow, incident, tid):
            self.context.step_times.has_lulls = True
            return None
        delay = self._as_delay(slow, incident, tid, news.step_lines.get(slow.done_ns))
        if self._is_left_to_its_span(slow) or not (step.is_slow or self._runs_other_code(delay)):
            return None
        is_regular, slow_phase = self.context.phases.judge(delay, self._ordinary)
        self.context.phases.count(news.digest)
        hung_ns = sum(
            max(min(end_ns, slow.done_ns) - max(start_ns, step.start_ns), 0)
            for start_ns, end_ns in self.context.hangs
        )
        if is_regular or 2 * hung_ns > delay.excess_ns:
            return None
        return with_slow_phase(incident, slow_phase)

    def _learn_ordinary(self, slow: SlowStep, tid: int) -> None:
        """From the time before it. A gap in the samples draws the last stall out into that time."""
        stacks, step = self.context.stacks, slow.step
        times = stacks.long_times_ns(tid, step.start_ns, step.end_ns, only_begun=True)
        stalled = {stack for stack, time_ns in times.items() if time_ns > 2 * slow.usual_ns}
        for stack, time_ns in stacks.long_times_ns(tid, self._calm_ns, step.start_ns).items():
            is_stamped_early = stack in stalled and time_ns <= EARLY_NS
            if stack not in self._stalled and not is_stamped_early:
                self._ordinary[stack] = None
                self._calm_sampled_ns += time_ns
        self._stalled, self._calm_ns = stalled, step.end_ns

    def _is_lull(self, slow: SlowStep, incident: Incident, tid: int) -> bool:
        """A thread for each request ends with it, and then the first thread says more."""
        if not self.context.step_times.may_serve or incident.details["cause"] == "data_loading":
            return False
        step, excess_ns = slow.step, slow.step.time_ns - slow.usual_ns
        for own in (tid, self.context.process.pid):
            times = self.context.stacks.long_times_ns(own, step.start_ns, step.end_ns)
            if 2 * times.total() > excess_ns:
                return 2 * sum(times[stack] for stack in filter(is_idle_server, times)) > excess_ns
        return False

    def _is_left_to_its_span(self, slow: SlowStep) -> bool:
        """Its excess lies in one that every step has, and that fits its size or is a request."""
        step_times, spans = self.context.step_times, self._long_spans
        # A request goes on after its backward pass, into the next step.
        overlaps = (spans["end_ns"] > slow.step.start_ns) & (spans["start_ns"] < slow.done_ns)
        for span in itertools.starmap(Span, spans.where(overlaps).tuples(*COLUMNS)):
            family = self.context.span_times.family(span)
            if family and (step_times.may_serve or span.id in family.sized):
                rest_ns = slow.step.time_ns - span.overlap_ns(slow.step)
                if not step_times.is_rare(family.count) and rest_ns < 2 * slow.usual_ns:
                    return True
        return False

    def _runs_other_code(self, delay: Delay) -> bool:
        """Than ordinary steps do, of which enough samples must have been seen."""
        is_enough = self._calm_sampled_ns >= _FEWEST_SAMPLES * delay.sample_ns
        is_known = delay.is_code_known and is_enough and not delay.is_wait
        return is_known and is_apart(delay.stacks, self._ordinary)

    def _as_delay(
        self, slow: SlowStep, incident: Incident, tid: int, lines: StretchLines | None
    ) -> Delay:
        """Its code is its own annotations, or else its stacks, or else only its cause."""
        step, details, spans = slow.step, incident.details, self._rare_spans_in(slow)
        excess_ns, stacks = step.time_ns - slow.usual_ns, self.context.stacks
        waited_ns = step.split.get("exposed_communication", 0)
        waited_ns = max(waited_ns + slow.idle.column().get("collective:", 0) - slow.usual_ns, 0)
        is_victim = 2 * waited_ns > excess_ns
        if not is_victim:  # the rank that it waited for judges that time
            excess_ns -= waited_ns
        sampled = stacks.long_times_ns(tid, step.start_ns, step.end_ns, only_begun=True)
        sample_ns = stacks.period_ns(tid, step.start_ns, step.end_ns)
        if lines and not sample_ns:  # a file has traced calls in place of samples
            sampled = Counter(lines.once.column())
            del sampled[OTHER]
        is_known = 2 * sampled.total() > excess_ns >= _FEWEST_SAMPLES * sample_ns
        is_wait = details["cause"] in WAITS
        if 2 * spans.total() > excess_ns:
            code = spans + Counter({"other": step.time_ns - spans.total()})
            is_wait, is_known, sample_ns = False, True, 0
        elif is_known:
            scale = step.time_ns / sampled.total()
            code = Counter({stack: round(ns * scale) for stack, ns in sampled.items()})
            if details["cause"] == "gpu_work":  # an evaluation runs code of its own
                is_wait = not is_apart(code, self._ordinary)
        else:
            words = in_words(f"{details['cause']}:{details['name']}")
            code = Counter({printable(words): step.time_ns})
        if is_victim or details["cause"] == "gc":  # both can strike on any line
            words = "waiting for other ranks" if is_victim else in_words("gc:")
            code, is_wait, is_known = Counter({words: step.time_ns}), is_victim, True
        first_ns = self._first.start_ns if self._first else step.start_ns
        return Delay(
            *(step.number, step.start_ns - first_ns, step.start_ns, slow.usual_ns, excess_ns),
            *(code, sample_ns, is_wait, is_known),
            times_told=SERVER_TIMES_TOLD if self.context.step_times.are_calls else 1,
        )


def _has_lines(slow: SlowStep, news: News) -> bool:
    return slow.done_ns in news.step_lines


def _with_lines(incident: Incident, slow: SlowStep, news: News) -> Incident:
    if not (lines := news.step_lines.get(slow.done_ns)):
        return incident
    incident = with_line(incident, *heaviest_line(lines.once), slow.step.time_ns - slow.usual_ns)
    awaits_workers = "line" in incident.details and incident.details["cause"] == "data_loading"
    if awaits_workers and (stack := heaviest_line(lines.workers)[0]):
        text = f", while its workers were in {line_of(stack).in_words}"
        return incident.extended(text, worker_line=line_of(stack).as_data())
    return incident


def _describe(slow: SlowStep) -> Incident:
    step, usual_ns, idle, _ = slow
    # A slow step is observed only once it is overdue, so one annotation can be there in two ways.
    idle = idle.renamed(lambda key: re.sub(f"^{UNOBSERVED}:(?=.)", "annotation:", key))
    times = {key: (in_words(key), time_ns) for key, time_ns in idle.column().items()}
    if step.split:
        exposed_ns = step.split["exposed_communication"]
        times["communication:"] = "communication", exposed_ns
        times["gpu_work:"] = "GPU work", step.split["busy"] - exposed_ns
    text = f"step {step.number} took {duration_text(step.time_ns)}, not {duration_text(usual_ns)}"
    key = max(times, key=lambda key: times[key][1], default=None)
    if key:
        text += f"; {duration_text(times[key][1])} went to {times[key][0]}"
    cause, _, name = (key or "unknown").partition(":")
    details = {"step": step.number, "usual_ns": usual_ns, "cause": cause, "name": name[:1024]}
    details["time_ns"] = step.time_ns
    return Incident("slow_step", step.start_ns, step.end_ns, text, details)
