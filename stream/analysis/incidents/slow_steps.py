"""Makes incidents of the steps that step_times.py has found slow, with where their time went."""

import re
from collections.abc import Iterator

from ...model.frames import line_of
from ...model.incident import Incident
from ...model.text import duration_text
from ..stacks.lines import heaviest_line
from ..time.idle import UNOBSERVED, in_words
from ..time.steps import SlowStep
from .base import Candidate, Detector, News
from .stack_wait import with_line

_PATIENCE_NS = 60 * 10**9  # longer than its lines wait for their stacks


class SlowStepDetector(Detector):
    def check(self, news: News) -> Iterator[Candidate]:
        return map(_candidate, news.slow_steps)


def _candidate(slow: SlowStep) -> Candidate:
    def is_ready(news: News) -> bool:
        return slow.done_ns in news.step_lines

    def conclude(news: News) -> Incident:
        incident = _describe(slow)
        if not (lines := news.step_lines.get(slow.done_ns)):
            return incident
        excess_ns = slow.step.time_ns - slow.usual_ns
        incident = with_line(incident, *heaviest_line(lines.once), excess_ns)
        awaits_workers = "line" in incident.details and incident.details["cause"] == "data_loading"
        if awaits_workers and (stack := heaviest_line(lines.workers)[0]):
            text = f", while its workers were in {line_of(stack).in_words}"
            return incident.extended(text, worker_line=line_of(stack).as_data())
        return incident

    return Candidate(slow.step.start_ns, slow.done_ns, is_ready, conclude, _PATIENCE_NS)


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
