"""Tells when a job's steps stay longer than they were, though no one step stands out."""

import re
import statistics
from collections import Counter, deque
from typing import Any, NamedTuple

from ..model.digest import CPU, STEPS, Digest, Incident, Step
from ..model.frames import parsed_frame
from ..model.tally import COUNT, OTHER
from ..model.text import duration_text
from .classify import COMMUNICATION
from .estimates import with_estimates
from .idle import UNOBSERVED, in_words

# Steps are judged in blocks, so that one checkpoint or evaluation can spoil only one.
BLOCK_STEPS, BLOCK_NS = 5, 10**9
FEWEST_USUAL_BLOCKS = 4
_RECENT_BLOCKS, _SAMPLED_BLOCKS, _LONGEST_STRIDE = 128, 256, 256  # the sample reaches back 18 hours
SLOW_BLOCKS, NORMAL_BLOCKS = 4, 3  # in a row, to begin and to end a slowdown
FACTOR = 1.25
LONGEST_NS = 6 * 3600 * 10**9  # after which the slow level is the usual one
_MOST_BLOCK_STEPS = 1 << 12
_NAMES_KEPT, _HALF_LIFE_NS = 64, 60 * 10**9
_EVALUATION = re.compile(r"(?<![a-z])(eval|valid)(?!uate_function)", re.IGNORECASE)
_BACKWARD = "autograd::engine::evaluate_function"


class _Block(NamedTuple):
    steps: list[Step]
    mean_ns: float


class _Uses:
    """Where the time of some digests went: each cause of idling, and each class of kernel."""

    def __init__(self) -> None:
        self.times_ns = Counter[str]()
        self.lines_ns = Counter[str]()  # of `line_steps`, since stacks come later than the rest
        self.steps = self.line_steps = self.ops = self.backward_ops = 0.0

    def add(self, digest: Digest, kept: float = 1.0) -> None:
        times = {key: round(ns * kept) for key, ns in self.times_ns.most_common(_NAMES_KEPT)}
        self.times_ns = Counter(times)
        for (table, _), one in with_estimates(digest.tables).items():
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


class _Level:
    """The usual step time: the median of the run's normal blocks, so that creeping shows too."""

    def __init__(self) -> None:
        self.usual_ns = self.bar_ns = 0.0
        self._sample: list[float] = []  # every `_stride`-th block
        self._recent: deque[float] = deque(maxlen=_RECENT_BLOCKS)
        self._blocks, self._stride = 0, 1

    def add(self, mean_ns: float) -> None:
        self._blocks += 1
        self._recent.append(mean_ns)
        if self._blocks % self._stride == 0:
            self._sample.append(mean_ns)
        if len(self._sample) > _SAMPLED_BLOCKS and self._stride < _LONGEST_STRIDE:
            self._sample, self._stride = self._sample[::2], 2 * self._stride
        del self._sample[:-_SAMPLED_BLOCKS]
        # One block among many changes little.
        if FEWEST_USUAL_BLOCKS <= self._blocks <= 32 or self._blocks % 8 == 0:
            recent, self.usual_ns = sorted(self._recent), statistics.median(self._sample)
            spread_ns = recent[len(recent) * 9 // 10] - statistics.median(recent)
            self.bar_ns = max(FACTOR * self.usual_ns, self.usual_ns + 2 * spread_ns)


class SlowdownDetector:
    """Of one process. It needs only digests, so a hub finds what the host has found."""

    def __init__(self) -> None:
        self.current: Incident | None = None
        self._steps: list[Step] = []  # of the block that is filling
        self._level = _Level()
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
            if step.number:  # step 0 holds the job's start-up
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
        return bool(self._level.bar_ns) and _total_ns(steps) > self._level.bar_ns * len(steps)

    def _end_block(self, digest: Digest) -> list[Incident]:
        steps, self._steps = self._steps, []
        block = _Block(steps, _total_ns(steps) / len(steps))
        # Once it has begun, it lasts until the steps are nearer to the usual than to the bar.
        bar_ns = (
            (self._level.bar_ns + self._level.usual_ns) / 2 if self.current else self._level.bar_ns
        )
        if self._level.bar_ns and block.mean_ns > bar_ns:
            self._add_slow(block)
            if self._first and self._last_ns - self._first.start_ns > LONGEST_NS:
                news, self._level = self._end(", and is now taken as the usual"), _Level()
                return news
            return []
        self._normal.append(block)
        if self._slow_blocks >= SLOW_BLOCKS and len(self._normal) < NORMAL_BLOCKS:
            return []
        news = []
        if self._slow_blocks >= SLOW_BLOCKS and not self.current:
            self._slow_uses.add(digest)  # all of it was in one digest
            news = self._judge()
        news += self._end()
        for one in self._normal:
            self._level.add(one.mean_ns)
        self._before, self._normal = steps, []
        return news

    def _add_slow(self, block: _Block) -> None:
        middle_ns = (self._level.usual_ns + block.mean_ns) / 2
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


def _change_in(steps: list[Step], middle_ns: float) -> int:
    """Where steps that are mostly under `middle_ns` give way to those that are mostly over it."""
    balance, lowest = 0.0, (0.0, 0)
    for at, step in enumerate(steps[:-1], 1):
        balance += step.time_ns - middle_ns
        lowest = min(lowest, (balance, at))
    return lowest[1]
