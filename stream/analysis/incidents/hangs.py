"""Tells a process that is stuck from one that is idle."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...columns.intervals import groups
from ...columns.table import Array
from ...link.boundaries import OPTIMIZER_STEP
from ...model.batch import Batch, Shipment
from ...model.frames import line_of
from ...model.incident import Incident
from ...model.kinds import CALLS, GPU_WORK, SPANS, Kind
from ...model.latencies import family_of
from ...model.rows import NO_TIME, Rows
from ...model.stacks import StackNeeds, StackProgress, ThreadState
from ...model.text import duration_text, short_label
from ..ranks.rank_stacks import describe_stack
from ..tables.classify import Role, span_role
from .base import Candidate, Context, Detector, News
from .slow.span_times import Span
from .stopped_steps import RecentStates, StepPace, is_moving, patience
from .stuck_spans import StuckSpans

MAX_THREADS, MAX_DEPTH = 32, 16  # in a description
_RECENT_ROWS = 1 << 17
_SUSPICIOUS_LAG_NS = 10**9
_STACKS_WAIT_NS = 5 * 10**9  # at most, before a hang is raised without them
_SURVIVAL_NS, _CAN_TIME_OUT = 3 * 10**9, ("collective", "gpu", "op", "data_loading")
# Not calls: NCCL's watchdog keeps polling through any hang.
_PROGRESS = SPANS | GPU_WORK
_COMPILING = re.compile(r"dynamo_timed|compile_|\.compile|[Aa]utotun")
_CAUSES = {Role.GLOO: "collective", Role.SEND: "collective", Role.LOADING: "data_loading"}


class _Hang(NamedTuple):
    cause: str
    stuck_ns: int
    span: str = ""
    tid: int = 0
    request: Span | None = None


class HangDetector(Detector):
    """Finds hangs. It adds up time from heartbeats, so setting the clock causes none."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.current: Incident | None = None
        self._process, self._limit_ns = context.process, context.hang_ns
        self._spans = StuckSpans(context)
        self._pace, self._states, self._sampling = StepPace(), RecentStates(), StackProgress()
        self._io_ns = self._stuck_tid = self._watched_ns = 0
        self._now_ns = self._progress_ns = self._work_ns = 0
        self._quiet_since: dict[int, int] = {}  # of each thread that has a span open
        self._open = Rows()
        self._clock_ns = 0
        self._is_training = False
        self._recent: deque[Batch] = deque()
        self._recent_rows = 0
        self._suspects: dict[str, Any] | None = None
        self._worked_ns, self._is_in_a_phase = NO_TIME, False
        self._ended: Incident | None = None  # the latest, until it is known to have been survived
        self._resumed_ns, self._is_failing = 0, False

    @property
    def unsurvived(self) -> Incident | None:
        return self.current or self._ended

    @property
    def is_moving(self) -> bool:
        """Not by its other threads, which may log or poll through any hang."""
        is_recent = self._now_ns - self._limit_ns // 2 <= max(
            self._worked_ns, self._io_ns or NO_TIME
        )
        return not self.current and (is_recent or self._is_in_a_phase or self._runs_python())

    def _runs_python(self) -> bool:
        seen_ns = min(self._sampling.until_ns, self._clock_ns)
        if self._clock_ns - seen_ns > self._limit_ns:
            return False
        return is_moving(
            self.context.stacks.times_ns(self._step_tid, seen_ns - self._limit_ns // 2, seen_ns)
        )

    @property
    def tid(self) -> int:
        """The thread that hangs, or else the one that does the steps."""
        return self._stuck_tid or self._step_tid

    @property
    def _step_tid(self) -> int:
        return self._pace.tid or self._process.pid

    @property
    def stack_needs(self) -> StackNeeds:
        """A third of the way to a hang, each rank's stacks are fetched, to be there in time.

        Steps that have stopped are judged by the stacks, so those are fetched again at the limit.
        """
        third_ns, progress_ns = self._limit_ns // 3, self._on_clock(self._progress_ns)
        began = [self._progress_ns, *self._quiet_since.values()]
        overdue = [
            self._now_ns - (self._clock_ns - span.start_ns) for span in self._spans.overdue[-8:]
        ]
        began += overdue
        if self._process.gpu_lag_ns > third_ns:
            began.append(self._work_ns)
        due = [at_ns + third_ns for at_ns in began if 0 < third_ns <= self._now_ns - at_ns]
        if due and (limit_ns := self._pace.limit_ns(self._limit_ns)):
            if (judged_ns := max(self._progress_ns, self._io_ns) + limit_ns) <= self._now_ns:
                due.append(judged_ns)
        return StackNeeds(
            self._on_clock(max(due)) if due else 0,
            progress_ns,
            self._pace.is_overdue(self._clock_ns) or bool(overdue),
            suspect_tid=self.tid if due else 0,
            clock_ns=self._clock_ns,
        )

    def _on_clock(self, own_ns: int) -> int:
        return self._clock_ns - (self._now_ns - own_ns)

    def see(self, batch: Batch, shipment: Shipment, elapsed_ns: int) -> None:
        """Unlike the others, it needs every batch."""
        self._now_ns += elapsed_ns
        self._clock_ns, self._sampling = batch.clock_ns, shipment.stacks
        self._is_failing = shipment.ending is not None
        self._states.see(shipment.stacks.thread, self._now_ns - elapsed_ns, self._now_ns)
        if shipment.stacks.thread == ThreadState.IN_IO:
            self._io_ns = self._now_ns
        moved = batch["tid"][:0]
        if len(batch):
            moved = batch["tid"][batch.rows.is_kind(_PROGRESS)]
            if len(moved):
                self._progress_ns = self._now_ns
                if self._process.origin.has_heartbeat:
                    self._pace.see(batch.rows)
            if batch.rows.is_kind(GPU_WORK).any():
                self._work_ns = self._worked_ns = self._now_ns
            elif (moved == self._step_tid).any():
                self._worked_ns = self._now_ns
        if self.current and not self._resumed_ns and self._has_resumed(batch, moved):
            self._resumed_ns = batch.clock_ns
        if batch.losses:  # what was dropped may have been anyone's progress
            self.start_over()
        if shipment.watermark_ns is not None:
            # A library's range and a backward pass wait for other threads, whose spans say more.
            self._open = batch.open_spans.where(batch.open_spans["kind"] != Kind.OTHER.value)
            known = self._quiet_since
            tids = self._open["tid"].tolist() if len(self._open) else []
            self._quiet_since = {tid: known.get(tid, self._now_ns) for tid in tids}
        if len(moved):
            for tid in self._quiet_since:
                if moved[-1] == tid or (moved == tid).any():
                    self._quiet_since[tid] = self._now_ns
        self._remember(batch)

    def _has_resumed(self, batch: Batch, moved: Array) -> bool:
        if self.current and self.current.details["cause"] == "gpu":
            return bool(batch.rows.is_kind(GPU_WORK).any())
        return bool((moved == self._stuck_tid).any()) or not self._stuck_tid

    def start_over(self) -> None:
        self._progress_ns = self._work_ns = self._watched_ns = self._now_ns
        self._quiet_since = {}
        self._pace.start_over()

    def _note_training(self, news: News) -> None:
        if not self._is_training and len(spans := news.sums.spans):
            names = spans["name"][spans["kind"] == Kind.USER_ANNOTATION.value].tolist()
            self._is_training = any(name.startswith(OPTIMIZER_STEP) for name in set(names))
        if not self.context.step_times.may_serve or (self._process.world_size or 0) > 1:
            self._is_training |= any(step.phases for step in news.digest.steps[-1:])

    def _remember(self, batch: Batch) -> None:
        """Keep what happened since CUPTI's oldest buffer was begun, until that looks overdue."""
        lag_ns = self._process.gpu_lag_ns
        if lag_ns < min(_SUSPICIOUS_LAG_NS, self._limit_ns // 2):
            self._suspects = None
        elif self._suspects is None:
            self._suspects = _suspects([*self._recent, batch], batch.clock_ns - lag_ns)
        if len(batch) and self._suspects is None and self._process.gpu_status == "on":
            self._recent.append(batch)
            self._recent_rows += len(batch)
        while self._recent and (
            self._recent[0].clock_ns < batch.clock_ns - lag_ns or self._recent_rows > _RECENT_ROWS
        ):
            self._recent_rows -= len(self._recent.popleft())

    def check(self, news: News) -> Iterator[Incident | Candidate]:
        if news.is_final:
            if not self._is_failing and (hang := self.unsurvived) and self._resumed_ns:
                yield self._over(hang)
            return
        self._note_training(news)
        # In training, the thread that does the steps has rules of its own.
        self._spans.see(news.open_spans, self._step_tid if self._is_training else 0)
        found = self._diagnose(news.silent_ns) if self._limit_ns else None
        self._is_in_a_phase = not (self.current or news.silent_ns) and self._is_in_known_phase()
        if self._is_in_a_phase and found and not found.request:
            return
        if self.current and not found:
            self._ended, self.current = self.current, None
            self._spans.current, self._stuck_tid = None, 0
            self._resumed_ns = self._resumed_ns or self._clock_ns
        if self._ended and (found or self._has_survived(self._ended)):
            yield self._over(self._ended)
        if found and (not self.current or self._is_another(found)):
            yield self._candidate(found)
        elif found:
            self._update(found, news)

    def _has_survived(self, hang: Incident) -> bool:
        """A call that times out also ends, and takes its process with it a moment later."""
        may_fail = hang.details["cause"] in _CAN_TIME_OUT and self._pace.end_ns < hang.end_ns
        is_too_soon = may_fail and self._clock_ns < self._resumed_ns + _SURVIVAL_NS
        return not (self._is_failing or is_too_soon)

    def _is_in_known_phase(self) -> bool:
        """Only asked of a step that is overdue, and of one that has not outlasted that phase."""
        if not self._pace.is_overdue(self._clock_ns):
            return False
        latest = self.context.stacks.latest(self._step_tid, self._pace.end_ns)[:1]
        spans = self._open["name"][self._open["start_ns"] >= self._pace.end_ns].tolist()
        codes = [
            *(thread.stack for thread in latest),
            *(family_of[name] or "span" for name in spans),
        ]
        patience_ns = (
            self.context.phases.patience_ns(code, self._pace.number + 1) for code in codes
        )
        return self._clock_ns - self._pace.end_ns < max(patience_ns, default=0)

    def _candidate(self, found: _Hang) -> Candidate:
        """It is not held, since the process may yet move, and the stacks may excuse it."""
        limit_ns, needed_ns = self._limit_ns, self._limit_ns // 4
        if found.cause == "steps":
            limit_ns = self._pace.limit_ns(limit_ns) or limit_ns
            needed_ns = limit_ns * 9 // 10
        since_ns = self._clock_ns - found.stuck_ns

        def is_ready(_: News) -> bool:
            # Not by the news, whose stacks are held back with the GPU's work.
            return found.cause == "silent" or self._sampling.until_ns >= since_ns + needed_ns

        def begin(news: News) -> Incident:
            self._spans.current = found.request
            return self._update(found, news)

        due_ns = since_ns + limit_ns
        return Candidate(since_ns, due_ns, is_ready, begin, _STACKS_WAIT_NS, is_held=False)

    def _update(self, found: _Hang, news: News) -> Incident:
        self._stuck_tid, self._resumed_ns = found.tid, 0
        hang = self.current = self._describe(found, news.silent_ns)
        periods = self.context.hangs
        if periods and periods[-1][1] >= hang.start_ns:
            periods.pop()
        periods.append((hang.start_ns, hang.end_ns))
        middle_ns = (hang.start_ns + hang.end_ns) // 2
        hung = {span.id: None for span in self._spans.overdue if span.start_ns < middle_ns}
        self.context.span_times.hung.update(hung)
        return hang

    def _over(self, hang: Incident) -> Incident:
        self._ended, self.current = None, None
        end_ns = max(self._resumed_ns, hang.end_ns)
        text = f"the hang is over, after {duration_text(end_ns - hang.start_ns)}"
        return Incident("hang_ended", hang.start_ns, end_ns, text, {})

    def _is_another(self, found: _Hang) -> bool:
        """One request can be stuck for ever, and must not hide the hangs after it."""
        if not (told := self._spans.current):
            return False
        if found.request:
            return self._spans.is_news(found.request)
        return self._clock_ns - found.stuck_ns > told.start_ns + self._limit_ns

    def _diagnose(self, silent_ns: int) -> _Hang | None:
        if silent_ns >= self._limit_ns:
            return _Hang("silent", silent_ns)
        # A stuck kernel hides its own record, and those of the calls around it.
        stuck_ns = min(self._process.gpu_lag_ns, self._now_ns - self._work_ns)
        if stuck_ns >= self._limit_ns:
            return _Hang("gpu", stuck_ns)
        return self._quiet_thread() or self._stopped_steps() or self._stuck_span()

    def _quiet_thread(self) -> _Hang | None:
        quiet = {
            tid: self._now_ns - since_ns
            for tid, since_ns in self._quiet_since.items()
            if self._now_ns - since_ns >= self._limit_ns
        }
        found = []
        for tid, spans in self._open_by_thread().items() if quiet else ():
            names = spans["name"].tolist()
            if tid not in quiet or any(map(_COMPILING.search, names)):
                continue
            quiet_ns = min(quiet[tid], self._clock_ns - int(spans["start_ns"][-1]))
            roles = {span_role[name] for name in names}
            cause = next((cause for role, cause in _CAUSES.items() if role in roles), None)
            if cause is None and (spans["kind"] != Kind.USER_ANNOTATION.value).any():
                cause = "op"
            elif cause is None and self._is_training:
                # A server waits for requests inside annotations all day. Training does not.
                cause, quiet_ns = "annotation", min(quiet_ns, self._now_ns - self._progress_ns)
            if cause and quiet_ns >= self._limit_ns:
                found.append(_Hang(cause, quiet_ns, names[-1], tid))
        return max(
            found, key=lambda hang: (hang.cause != "annotation", hang.stuck_ns), default=None
        )

    def _stuck_span(self) -> _Hang | None:
        if self._spans.overdue and not any(map(_COMPILING.search, self._open["name"].tolist())):
            if span := self._spans.find(watched_ns := self._now_ns - self._watched_ns):
                return _Hang("span", min(span.duration_ns, watched_ns), span.name, span.tid, span)
        return None

    def _stopped_steps(self) -> _Hang | None:
        quiet_ns = self._now_ns - max(self._progress_ns, self._io_ns)
        if (limit_ns := self._pace.limit_ns(self._limit_ns)) is None or quiet_ns < limit_ns:
            return None
        spans, tid = self._open["name"].tolist(), self._step_tid
        if any(map(_COMPILING.search, spans)):
            return None
        if self.current and self.current.details["cause"] == "steps":
            return _Hang("steps", quiet_ns, tid=tid)
        stop_ns, times_ns = self._on_clock(self._progress_ns), self.context.stacks.times_ns
        seen_ns = min(self._sampling.until_ns, self._clock_ns)
        now = times_ns(tid, from_ns := max(stop_ns, seen_ns - limit_ns), seen_ns)
        # A server's thread can end with its request, and its last sample stands for a while.
        if 2 * now.total() < seen_ns - from_ns and not self._is_training:
            now = times_ns(self._process.pid, from_ns, seen_ns)
        before = times_ns(tid, 0, self._pace.end_ns)
        states = self._states.times_ns(self._now_ns - limit_ns)
        factor = patience(now, before, spans, states, self._is_training)
        is_hang = factor and quiet_ns >= factor * limit_ns
        return _Hang("steps", quiet_ns, tid=tid) if is_hang else None

    def _open_by_thread(self) -> dict[int, Rows]:
        """Each thread's open spans, outermost first."""
        spans = self._open.only("kind", "name", "start_ns", "tid").sorted_by("start_ns")
        return {tid: spans.take(at) for tid, at in groups(spans["tid"])}

    def _describe(self, found: _Hang, silent_ns: int) -> Incident:
        cause, stuck_ns, name, _, request = found
        now_ns, process = self._clock_ns + silent_ns, self._process
        threads: list[dict[str, Any]] = [
            {
                "tid": tid,
                "name": process.thread_names.get((process.pid, tid), f"thread {tid}"),
                "spans": [
                    {"name": short_label(span), "open_ns": now_ns - start_ns}
                    for span, start_ns in spans.tuples("name", "start_ns")
                ][-MAX_DEPTH:],
            }
            for tid, spans in list(self._open_by_thread().items())[:MAX_THREADS]
        ]
        what = {
            "silent": "the process has sent no heartbeat, so it is stopped or frozen",
            "gpu": "GPU work has not finished",
            "steps": "the steps have stopped",
        }.get(cause, f"{short_label(name)} has not ended")
        what, own = self._spans.describe(request) if request else (what, {})
        text = f"hung for {duration_text(stuck_ns)}: {what}"
        suspects = (self._suspects if cause == "gpu" else None) or {"launch": None, "ops": []}
        if launch := suspects["launch"]:
            text += f"; it was launched by {launch['op'] or launch['call']}"
        elif suspects["ops"]:
            text += f"; its launch is hidden, among {', '.join(suspects['ops'])}"
        details: dict[str, Any] = {"cause": cause, "threads": threads, **suspects, **own}
        if "line" not in own and (
            stacks := self.context.stacks.latest(self.tid, now_ns - stuck_ns)
        ):
            line = line_of(stacks[0].stack)
            text += f"; {stacks[0].name} is at {line.in_words}"
            details |= {"line": line.as_data(), "stacks": list(map(describe_stack, stacks))}
        for thread in () if request else threads[:4]:
            path = " > ".join(span["name"] for span in thread["spans"])
            text += f"; {thread['name']} is in {path}"
        return Incident("hang", now_ns - stuck_ns, now_ns, text, details)


def _suspects(batches: list[Batch], since_ns: int) -> dict[str, Any]:
    """The first launch since then whose work has not come, and the ops that ran."""
    columns = "kind", "name", "start_ns", "end_ns", "correlation", "op", "annotation"
    rows = Rows.concat(batch.rows.only(*columns) for batch in batches)
    rows = rows.where(rows["end_ns"] >= since_ns).sorted_by("start_ns")
    finished = rows["correlation"][rows.is_kind(GPU_WORK)]
    calls = rows.where(rows.is_kind(CALLS) & ~np.isin(rows["correlation"], finished))
    at = next((at for at, name in enumerate(calls["name"]) if "Launch" in name), None)
    launch = None
    if at is not None:
        launch = {key: short_label(calls[key][at]) for key in ("op", "annotation")}
        launch |= {"call": short_label(calls["name"][at])}
    ops = dict.fromkeys(rows["name"][rows["kind"] == Kind.CPU_OP.value].tolist())
    return {"launch": launch, "ops": [short_label(name) for name in list(ops)[:8]]}
