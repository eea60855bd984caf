"""Tells when a job's steps stay longer than they were, though no one step stands out."""

import re
from collections import Counter
from typing import Any, NamedTuple

from ...model.digest import CPU, STEPS, Digest, Step
from ...model.frames import parsed_frame
from ...model.incident import Incident
from ...model.tally import COUNT, OTHER
from ...model.text import duration_text
from ..tables.classify import COMMUNICATION
from ..tables.view import as_shown
from ..time.idle import UNOBSERVED, in_words
from .step_levels import Level, StepLevels

# Steps are judged in blocks, so that one checkpoint or evaluation can spoil only one.
BLOCK_STEPS, BLOCK_NS = 5, 10**9
SLOW_BLOCKS, NORMAL_BLOCKS = 4, 3  # in a row, to begin and to end a slowdown
LONGEST_NS = 6 * 3600 * 10**9  # after which the slow level is the usual one
_MOST_BLOCK_STEPS = 1 << 12
_NAMES_KEPT, _HALF_LIFE_NS = 64, 60 * 10**9
_EVALUATION = re.compile(r"(?<![a-z])(eval|valid)(?!uate_function)", re.IGNORECASE)
_BACKWARD = "autograd::engine::evaluate_function"


class _Block(NamedTuple):
    steps: list[Step]  # with the times that they would have had at the coverage of the level
    mean_ns: float  # at its own coverage
    is_full: bool


class _Uses:
    """Where the time of some digests went: each cause of idling, and each class of kernel."""

    def __init__(self) -> None:
        self.times_ns = Counter[str]()
        self.lines_ns = Counter[str]()  # of `line_steps`, since stacks come later than the rest
        self.steps = self.line_steps = self.ops = self.backward_ops = 0.0

    def add(self, digest: Digest, kept: float = 1.0) -> None:
        times = {key: round(ns * kept) for key, ns in self.times_ns.most_common(_NAMES_KEPT)}
        self.times_ns = Counter(times)
        for (table, _), one in as_shown(digest.tables).items():
            if table in ("idle", "classes"):
                self.times_ns.update(one.column())
        self.steps = self.steps * kept + len(digest.steps)
        lines = {key: round(ns * kept) for key, ns in self.lines_ns.most_common(_NAMES_KEPT)}
        self.lines_ns, self.line_steps = Counter(lines), self.line_steps * kept
        if new := digest.tables.get(("step_lines", CPU)):
            self.lines_ns.update(new.column())
            self.line_steps += new.column(COUNT).get(STEPS, 0)
        if ops := digest.tables.get(("cpu_ops", CPU)):
            self.ops = self.ops * kept + 1
            is_training = any(name.startswith(_BACKWARD) for name in ops.names)
            self.backward_ops = self.backward_ops * kept + is_training


class SlowdownDetector:
    """Of one process. It needs only digests, so a hub finds what the host has found."""

    def __init__(self) -> None:
        self.current: Incident | None = None
        self._steps: list[Step] = []  # of the block that is filling
        self._levels = StepLevels()
        self._level = Level()  # of the last block, or of the first in a slow phase
        self._usual_uses, self._slow_uses = _Uses(), _Uses()
        self._before: list[Step] = []  # the last normal block, in which a slowdown may have begun
        self._normal: list[_Block] = []  # since the last slow one
        self._slow_blocks = self._slow_steps = self._slow_ns = 0
        self._first: Step | None = None
        self._last_ns = 0
        self._earlier = 0, 0  # the first and the last step of the slow phase before
        self._gaps: tuple[int, ...] = ()
        self._is_regular: bool | None = None  # of the slow phase that is going on

    def add(self, digest: Digest, final: bool = False) -> list[Incident]:
        news, was_slow = [], bool(self._first)
        for step in digest.steps:
            if step.number and step.op_coverage is not None:  # step 0 holds the job's start-up
                self._levels.see(step)
                self._steps.append(step)
                is_long = step.end_ns - self._steps[0].start_ns >= BLOCK_NS
                if len(self._steps) >= (BLOCK_STEPS if is_long else _MOST_BLOCK_STEPS):
                    news += self._end_block(digest)
        if self._first or was_slow:
            self._slow_uses.add(digest)
        elif digest.tables and not self._is_slow(self._steps):
            kept = 0.5 ** (max(digest.end_ns - digest.start_ns, 0) / _HALF_LIFE_NS)
            self._usual_uses.add(digest, kept)
        if self._first and not self.current:
            news += self._judge()
        return news + (self._end() if final else [])

    @property
    def ratio(self) -> float:
        """Of the slow steps to the usual ones, during a slowdown."""
        return self._slow_ns / max(self._slow_steps * self._level.usual_ns, 1)

    def _is_slow(self, steps: list[Step]) -> bool:
        return bool(self._level.bar_ns and steps) and _like_mean_ns(steps) > self._level.bar_ns

    def _end_block(self, digest: Digest) -> list[Incident]:
        steps, self._steps = self._steps, []
        is_full, mean_ns = all(step.is_full for step in steps), _like_mean_ns(steps)
        level = self._levels.level(is_full, is_slowed=bool(self.current))
        if not self._first:
            self._level = level
        scale = self._level.usual_ns / level.usual_ns if level.usual_ns else 1
        block = _Block(_as_alike(steps, mean_ns, scale), mean_ns, is_full)
        # Once it has begun, it lasts until the steps are nearer to the usual than to the bar.
        bar_ns = (level.bar_ns + level.usual_ns) / 2 if self.current else level.bar_ns
        if level.bar_ns and mean_ns > bar_ns:
            self._add_slow(block)
            if self._first and self._last_ns - self._first.start_ns > LONGEST_NS:
                news, self._levels = self._end(", and is now taken as the usual"), StepLevels()
                return news
            return []
        self._normal.append(block)
        if self._slow_blocks >= SLOW_BLOCKS and len(self._normal) < NORMAL_BLOCKS:
            return []
        news = []
        if self._slow_blocks >= SLOW_BLOCKS and not self.current:
            self._slow_uses.add(digest)  # all of it was in one digest
            news = self._judge()
        is_clear = is_full or self._levels.knows_sampled
        news += self._end("" if is_clear else ", and may go on now that ops are sampled")
        for normal in self._normal:
            self._levels.add(normal.mean_ns, normal.is_full)
        self._before, self._normal = block.steps, []
        return news

    def _add_slow(self, block: _Block) -> None:
        middle_ns = (self._level.usual_ns + _total_ns(block.steps) / len(block.steps)) / 2
        steps = [*(step for one in self._normal for step in one.steps), *block.steps]
        if not self._first:
            steps = self._before + steps
            del steps[: _change_in(steps, middle_ns)]
            self._first, self._slow_uses = steps[0], _Uses()
            self._slow_steps = self._slow_ns = 0
        self._slow_blocks += 1
        self._slow_steps += len(steps)
        self._slow_ns += _total_ns(steps)
        self._before, self._normal, self._last_ns = block.steps, [], steps[-1].end_ns

    def _judge(self) -> list[Incident]:
        assert self._first
        if self._slow_blocks < SLOW_BLOCKS:
            return []
        number, (first, last) = self._first.number, self._earlier
        if self._is_regular is None:
            # It comes back after as many steps as the last time, from that one's start or its end.
            before, self._gaps = self._gaps, (number - first, number - last)
            pairs = zip(before, self._gaps, strict=False)
            self._is_regular = any(abs(new - old) <= BLOCK_STEPS for old, new in pairs)
        is_regular = self._is_regular and self._slow_steps <= 2 * (last - first + 1)
        usual, slow = self._usual_uses, self._slow_uses
        stops_training = usual.backward_ops > usual.ops / 2 and slow.backward_ops < slow.ops / 2
        grew = self._what_grew()[0]
        is_named = grew.startswith("annotation:") and bool(_EVALUATION.search(grew))
        if not (is_regular or stops_training or is_named):
            self.current = self._describe("slowdown", f"since step {number}, steps take")
        return [self.current] if self.current else []

    def _end(self, remark: str = "") -> list[Incident]:
        news = []
        if self._first and self._slow_blocks >= SLOW_BLOCKS:
            self._trim_end()
            self._earlier = self._first.number, self._first.number + self._slow_steps - 1
        if self.current and self._first:
            lasted = duration_text(self._last_ns - self._first.start_ns)
            opening = f"a slowdown lasted {lasted} from step {self._first.number}{remark}"
            news = [self._describe("slowdown_ended", f"{opening}: steps took")]
        self.current, self._first, self._slow_blocks, self._is_regular = None, None, 0, None
        return news

    def _trim_end(self) -> None:
        """To the last slow step, which is in the last slow block or the one after it."""
        counted, after = self._before, self._normal[0].steps if self._normal else []
        middle_ns = (self._level.usual_ns + self._slow_ns / self._slow_steps) / 2
        steps = counted + after
        steps = steps[: len(steps) - _change_in(steps[::-1], middle_ns)]
        self._slow_steps += len(steps) - len(counted)
        self._slow_ns += _total_ns(steps) - _total_ns(counted)
        self._last_ns = steps[-1].end_ns

    def _what_grew(self) -> tuple[str, float]:
        """A key of the uses, and by how much in each step."""
        usual, slow = self._usual_uses, self._slow_uses
        excess = {
            key: time_ns - usual.times_ns[key] / usual.steps * slow.steps
            for key, time_ns in (slow.times_ns.items() if usual.steps else ())
            if key != f"{UNOBSERVED}:"
        }
        key = max(excess, key=excess.__getitem__, default="")
        # As a share, since the digests do not begin and end with the slow steps.
        whole_ns = slow.times_ns.total() - usual.times_ns.total() / (usual.steps or 1) * slow.steps
        share = min(excess.get(key, 0) / max(whole_ns, 1), 1)
        growth_ns = self._slow_ns / self._slow_steps - self._level.usual_ns
        return (key, share * growth_ns) if share > 1 / 5 else ("", 0)

    def _line_that_grew(self, growth_ns: float) -> str:
        usual, slow = self._usual_uses, self._slow_uses
        excess = {
            line: time_ns / slow.line_steps - usual.lines_ns[line] / usual.line_steps
            for line, time_ns in slow.lines_ns.items()
            if line != OTHER and usual.line_steps and slow.line_steps
        }
        line = max(excess, key=excess.__getitem__, default="")
        return line if excess.get(line, 0) > growth_ns / 5 else ""

    def _describe(self, sort: str, opening: str) -> Incident:
        assert self._first
        mean_ns, (key, grew_ns) = self._slow_ns // self._slow_steps, self._what_grew()
        text = f"{opening} {duration_text(mean_ns)}, not {duration_text(self._level.usual_ns)}"
        cause, _, name = key.partition(":")
        if ":" not in key:
            cause, name = (key, "") if key == COMMUNICATION else ("gpu_work", key)
        if key:
            words = in_words(key) if ":" in key else f"{key} kernels"
            text += f"; {duration_text(grew_ns)} more of each in {words}"
        details: dict[str, Any] = {
            "step": self._first.number,
            "steps": self._slow_steps,
            "usual_ns": round(self._level.usual_ns),
            "mean_ns": mean_ns,
            "cause": cause if key else "unknown",
            "name": name[:1024],
            "grew_ns": round(grew_ns),
        }
        if line := self._line_that_grew(mean_ns - self._level.usual_ns):
            text += f", at {parsed_frame[line].in_words}"
            details["line"] = parsed_frame[line].as_data()
        return Incident(sort, self._first.start_ns, self._last_ns, text, details)


def _total_ns(steps: list[Step]) -> int:
    return sum(step.time_ns for step in steps)


def _like_mean_ns(steps: list[Step]) -> float:
    """Without the steps whose ops were all observed, unless all are such."""
    alike = [step for step in steps if not step.is_full] or steps
    return _total_ns(alike) / len(alike)


def _as_alike(steps: list[Step], mean_ns: float, scale: float) -> list[Step]:
    """With the mean as the time of those that `_like_mean_ns` leaves out, and all times scaled."""
    is_mixed = len({step.is_full for step in steps}) > 1
    if not is_mixed and scale == 1:
        return steps
    times = (mean_ns if is_mixed and step.is_full else step.time_ns for step in steps)
    return [
        step._replace(gpu_pace_ns=round(time_ns * scale))
        for step, time_ns in zip(steps, times, strict=True)
    ]


def _change_in(steps: list[Step], middle_ns: float) -> int:
    """Where steps that are mostly under `middle_ns` give way to those that are mostly over it."""
    balance, lowest = 0.0, (0.0, 0)
    for at, step in enumerate(steps[:-1], 1):
        balance += step.time_ns - middle_ns
        lowest = min(lowest, (balance, at))
    return lowest[1]
