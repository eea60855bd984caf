"""The detectors of one process."""

from typing import NamedTuple

from ...model.batch import Batch, Shipment
from ...model.digest import Digest
from ...model.frames import parsed_frame
from ...model.incident import Incident
from ...model.process import Process
from ...model.rows import FOREVER, NO_ROWS, Rows
from ...model.stacks import StackNeeds
from ...model.text import duration_text
from ..stacks.lines import StretchLines, heaviest_line
from ..stacks.recent_stacks import RecentStacks
from ..tables.classify import Role, span_role
from ..tables.readings import MemoryWatch
from ..tables.sums import Sums
from ..time.steps import SlowStep
from .hangs import HangDetector
from .slow_spans import SlowSpans
from .span_times import SpanTimes
from .step_times import StepTimes, slow_step

_LOADING_SHARE, _LOADING_NS = 0.02, 100_000_000  # of the time, or at once, to look at the workers
_LEAST_SHARE = 0.2  # of a slow step's excess, for a line to be named


class News(NamedTuple):
    """What is new with one digest."""

    digest: Digest
    parts: list[Rows]
    sums: Sums
    open_spans: Rows
    slow_steps: list[SlowStep]
    step_lines: dict[int, StretchLines]  # of slow steps whose stacks have come, by `done_ns`
    stacks_until_ns: int  # every stack before this time has come
    silent_ns: int  # for how long nothing has been heard of the process
    is_final: bool


class ProcessDetectors:
    def __init__(self, process: Process, hang_seconds: float, slow_step_factor: float) -> None:
        self._process, self._stacks = process, RecentStacks(process)
        self.step_times = StepTimes(slow_step_factor)
        span_times, self._memory = SpanTimes(slow_step_factor), MemoryWatch()
        self._slow_spans = SlowSpans(span_times, self._stacks)
        self._hangs = HangDetector(process, round(hang_seconds * 1e9), self._stacks, span_times)
        self._slow_steps: dict[int, Incident] = {}
        self._open, self._loading_share = NO_ROWS, 0.0

    @property
    def stack_needs(self) -> StackNeeds:
        needs, spans = self._hangs.stack_needs, self._open
        old = spans["name"][spans["end_ns"] - spans["start_ns"] > _LOADING_NS].tolist()
        is_loading = any(span_role[name] == Role.LOADING.value for name in old)
        step_ns = min(self._slow_steps, default=0)
        return needs._replace(
            until_ns=max(needs.until_ns, step_ns, self._slow_spans.needed_ns),
            awaits_data=is_loading or self._loading_share > _LOADING_SHARE,
        )

    def see(self, batch: Batch, shipment: Shipment, elapsed_ns: int) -> None:
        """Call with every batch."""
        is_complete = shipment.watermark_ns is not None
        self._stacks.see(batch.rows)
        self._hangs.see(batch, elapsed_ns, is_complete, shipment.stacks)
        if is_complete:
            self._open = batch.open_spans

    def start_over(self) -> None:
        """During a pause, or after a change of the clock."""
        self._hangs.start_over()
        self.step_times.start_over()

    def check(self, seen: News) -> None:
        """Adds the incidents, the hang and the latest stacks to the digest."""
        digest = seen.digest
        for slow in seen.slow_steps:
            self._slow_steps[slow.done_ns] = slow_step(slow.step, slow.usual_ns, slow.idle)
        for done_ns, lines in seen.step_lines.items():
            if incident := self._slow_steps.pop(done_ns, None):
                digest.incidents.append(_with_line(incident, lines))
        self._slow_spans.add(seen.sums, seen.parts, digest.steps, digest.end_ns)
        known_ns = FOREVER if seen.is_final else seen.stacks_until_ns
        digest.incidents += self._slow_spans.take(seen.open_spans, known_ns, digest.end_ns)
        digest.incidents += self._memory.check(seen.parts)
        if not seen.is_final:
            self._hangs.note_training(seen.sums.spans)
            digest.incidents += self._hangs.check(seen.silent_ns)
            digest.hang = self._hangs.current
            if digest.hang:
                self._slow_spans.note_hang(self._hangs.spans.overdue, digest.hang)
        self._follow_stacks(digest)

    def _follow_stacks(self, digest: Digest) -> None:
        if self._stacks.has_news:
            digest.stacks, self._stacks.has_news = self._stacks.latest(self._hangs.tid), False
        if period_ns := digest.end_ns - digest.start_ns:
            idle = (one.column() for (table, _), one in digest.tables.items() if table == "idle")
            loading_ns = max((own.get("data_loading:", 0) for own in idle), default=0)
            self._loading_share += (min(loading_ns / period_ns, 1) - self._loading_share) / 2


def _with_line(slow_step: Incident, lines: StretchLines) -> Incident:
    line, time_ns = heaviest_line(lines.once)
    excess_ns = slow_step.details["time_ns"] - slow_step.details["usual_ns"]
    if time_ns < _LEAST_SHARE * excess_ns:
        return slow_step
    frame = parsed_frame[line]
    text = f"{slow_step.text}; {duration_text(time_ns)} in {frame.in_words}"
    details = slow_step.details | {"line": frame.as_data(), "line_ns": time_ns}
    if worker_line := heaviest_line(lines.workers)[0]:
        if slow_step.details["cause"] == "data_loading":
            text += f", while its workers were in {parsed_frame[worker_line].in_words}"
            details["worker_line"] = parsed_frame[worker_line].as_data()
    return slow_step._replace(text=text, details=details)
