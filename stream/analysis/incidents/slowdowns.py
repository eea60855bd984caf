"""Tells when a job's steps stay longer than they were, though no one step stands out."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ...model.digest import STEPS, Digest, Step
from ...model.extent import CPU
from ...model.frames import parsed_frame
from ...model.incident import Incident
from ...model.tally import COUNT, OTHER
from ...model.text import duration_text
from ..tables.classify import COMMUNICATION
from ..tables.view import as_shown
from ..time.idle import UNOBSERVED, in_words
from .base import DigestDetector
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
        self.times_ns = _faded(self.times_ns, kept)
        for (table, _), tally in as_shown(digest.tables).items():
            if table in ("idle", "classes"):
                self.times_ns.update(tally.column())
        self.steps = self.steps * kept + len(digest.steps)
        self.lines_ns, self.line_steps = _faded(self.lines_ns, kept), self.line_steps * kept
        if new := digest.tables.get(("step_lines", CPU)):
            self.lines_ns.update(new.column())
            self.line_steps += new.column(COUNT).get(STEPS, 0)
        if ops := digest.tables.get(("cpu_ops", CPU)):
            self.ops = self.ops * kept + 1
            is_training = any(name.startswith(_BACKWARD) for name in ops.names)
            self.backward_ops = self.backward_ops * kept + is_training


@dataclass
class _SlowPhase:
    """Slow blocks in a row, which may turn out to be a slowdown."""

    first: Step
    end_ns: int = 0
    blocks: int = 0
    steps: int = 0
    total_ns: int = 0
    uses: _Uses = field(default_factory=_Uses)
    is_regular: bool | None = None
    is_told: bool = False


class SlowdownDetector(DigestDetector):
    def __init__(self) -> None:
        self._has_steps = False
        self._steps: list[Step] = []  # of the block that is filling
        self._levels = StepLevels()
        self._level = Level()  # of the last block, or of the first in a slow phase
        self._usual_uses = _Uses()
        self._before: list[Step] = []  # the last normal block, in which a slowdown may have begun
        self._normal: list[_Block] = []  # since the last slow one
        self._phase: _SlowPhase | None = None
        self._earlier = 0, 0  # the first and the last step of the slow phase before
        self._gaps: tuple[int, ...] = ()

    def check(self, digest: Digest, is_final: bool) -> Iterator[Incident]:
        self._has_steps |= bool(digest.steps)
        is_usual = self._has_steps and not self._phase
        for step in digest.steps:
            # Step 0 holds the job's start-up.
            if step.number and step.op_coverage is not None and step.load:
                if step.load != 1:  # as it would have been at a typical size
                    step = step._replace(gpu_pace_ns=round(step.time_ns / step.load))
                self._levels.see(step)
                self._steps.append(step)
                is_long = step.end_ns - self._steps[0].start_ns >= BLOCK_NS
                if len(self._steps) >= (BLOCK_STEPS if is_long else _MOST_BLOCK_STEPS):
                    yield from self._end_block(digest)
        if self._phase:
            yield from self._judge(self._phase, digest)
        elif is_usual and digest.tables and not self._is_slow(self._steps):
            kept = 0.5 ** (max(digest.end_ns - digest.start_ns, 0) / _HALF_LIFE_NS)
            self._usual_uses.add(digest, kept)
        if self._phase and is_final:
            yield from self._end(self._phase)

    @property
    def ratio(self) -> float | None:
        """Of the slow steps to the usual ones. None unless a slowdown is going on."""
        if not (self._phase and self._phase.is_told):
            return None
        return self._phase.total_ns / max(self._phase.steps * self._level.usual_ns, 1)

    def _is_slow(self, steps: list[Step]) -> bool:
        return bool(self._level.bar_ns and steps) and _like_mean_ns(steps) > self._level.bar_ns

    def _end_block(self, digest: Digest) -> Iterator[Incident]:
        steps, self._steps, phase = self._steps, [], self._phase
        is_full, mean_ns = all(step.is_full for step in steps), _like_mean_ns(steps)
        is_slowed = bool(phase and phase.is_told)
        level = self._levels.level(is_full, is_slowed)
        if not phase:
            self._level = level
        scale = self._level.usual_ns / level.usual_ns if level.usual_ns else 1
        block = _Block(_as_alike(steps, mean_ns, scale), mean_ns, is_full)
        # Once it has begun, it lasts until the steps are nearer to the usual than to the bar.
        bar_ns = (level.bar_ns + level.usual_ns) / 2 if is_slowed else level.bar_ns
        if level.bar_ns and mean_ns > bar_ns:
            phase = self._add_slow(block)
            if phase.end_ns - phase.first.start_ns > LONGEST_NS:
                yield from self._end(phase, ", and is now taken as the usual")
                self._levels = StepLevels()
            return
        self._normal.append(block)
        if phase and phase.blocks >= SLOW_BLOCKS:
            if len(self._normal) < NORMAL_BLOCKS:
                return
            if not phase.is_told:  # all of it may have been in this digest
                yield from self._judge(phase, digest)
            is_clear = is_full or self._levels.knows_sampled
            remark = "" if is_clear else ", and may go on now that ops are sampled"
            yield from self._end(phase, remark)
        for normal in self._normal:
            self._levels.add(normal.mean_ns, normal.is_full)
        self._phase, self._before, self._normal = None, block.steps, []

    def _add_slow(self, block: _Block) -> _SlowPhase:
        steps = [*(step for normal in self._normal for step in normal.steps), *block.steps]
        if not self._phase:
            middle_ns = (self._level.usual_ns + _total_ns(block.steps) / len(block.steps)) / 2
            steps = self._before + steps
            del steps[: _change_in(steps, middle_ns)]
            self._phase = _SlowPhase(steps[0])
        self._phase.blocks += 1
        self._phase.steps += len(steps)
        self._phase.total_ns += _total_ns(steps)
        self._before, self._normal, self._phase.end_ns = block.steps, [], steps[-1].end_ns
        return self._phase

    def _judge(self, phase: _SlowPhase, digest: Digest) -> Iterator[Incident]:
        """Adds the digest to the phase, and tells it once it is long enough and has no excuse."""
        phase.uses.add(digest)
        if phase.blocks < SLOW_BLOCKS or phase.is_told:
            return
        number, (first, last) = phase.first.number, self._earlier
        if phase.is_regular is None:
            # It comes back after as many steps as the last time, from that one's start or its end.
            before, self._gaps = self._gaps, (number - first, number - last)
            pairs = zip(before, self._gaps, strict=False)
            phase.is_regular = any(abs(new - old) <= BLOCK_STEPS for old, new in pairs)
        is_regular = phase.is_regular and phase.steps <= 2 * (last - first + 1)
        usual, slow = self._usual_uses, phase.uses
        stops_training = usual.backward_ops > usual.ops / 2 and slow.backward_ops < slow.ops / 2
        grew = self._what_grew(phase)[0]
        is_evaluation = grew.startswith("annotation:") and bool(_EVALUATION.search(grew))
        if not (is_regular or stops_training or is_evaluation):
            phase.is_told = True
            yield self._describe(phase, "slowdown", f"since step {number}, steps take")

    def _end(self, phase: _SlowPhase, remark: str = "") -> Iterator[Incident]:
        self._phase = None
        if phase.blocks >= SLOW_BLOCKS:
            self._trim_end(phase)
            self._earlier = phase.first.number, phase.first.number + phase.steps - 1
        if phase.is_told:
            lasted = duration_text(phase.end_ns - phase.first.start_ns)
            opening = f"a slowdown lasted {lasted} from step {phase.first.number}{remark}"
            yield self._describe(phase, "slowdown_ended", f"{opening}: steps took")

    def _trim_end(self, phase: _SlowPhase) -> None:
        """To the last slow step, which is in the last slow block or the one after it."""
        counted, after = self._before, self._normal[0].steps if self._normal else []
        middle_ns = (self._level.usual_ns + phase.total_ns / phase.steps) / 2
        steps = counted + after
        steps = steps[: len(steps) - _change_in(steps[::-1], middle_ns)]
        phase.steps += len(steps) - len(counted)
        phase.total_ns += _total_ns(steps) - _total_ns(counted)
        phase.end_ns = steps[-1].end_ns

    def _what_grew(self, phase: _SlowPhase) -> tuple[str, float]:
        """A key of the uses, and by how much in each step."""
        usual, slow = self._usual_uses, phase.uses
        excess = {
            key: time_ns - usual.times_ns[key] / usual.steps * slow.steps
            for key, time_ns in slow.times_ns.items()
            if usual.steps and key != f"{UNOBSERVED}:"
        }
        key = max(excess, key=excess.__getitem__, default="")
        # As a share, since the digests do not begin and end with the slow steps.
        whole_ns = slow.times_ns.total() - usual.times_ns.total() / (usual.steps or 1) * slow.steps
        share = min(excess.get(key, 0) / max(whole_ns, 1), 1)
        growth_ns = phase.total_ns / phase.steps - self._level.usual_ns
        return (key, share * growth_ns) if share > 1 / 5 else ("", 0)

    def _line_that_grew(self, phase: _SlowPhase, growth_ns: float) -> str:
        usual, slow = self._usual_uses, phase.uses
        excess = {
            line: time_ns / slow.line_steps - usual.lines_ns[line] / usual.line_steps
            for line, time_ns in slow.lines_ns.items()
            if line != OTHER and usual.line_steps and slow.line_steps
        }
        line = max(excess, key=excess.__getitem__, default="")
        return line if excess.get(line, 0) > growth_ns / 5 else ""

    def _describe(self, phase: _SlowPhase, incident_type: str, opening: str) -> Incident:
        mean_ns, (key, grew_ns) = phase.total_ns // phase.steps, self._what_grew(phase)
        text = f"{opening} {duration_text(mean_ns)}, not {duration_text(self._level.usual_ns)}"
        cause, _, name = key.partition(":")
        if ":" not in key:
            cause, name = (key, "") if key == COMMUNICATION else ("gpu_work", key)
        if key:
            words = in_words(key) if ":" in key else f"{key} kernels"
            text += f"; {duration_text(grew_ns)} more of each in {words}"
        details = {
            "step": phase.first.number,
            "steps": phase.steps,
            "usual_ns": round(self._level.usual_ns),
            "mean_ns": mean_ns,
            "cause": cause if key else "unknown",
            "name": name[:1024],
            "grew_ns": round(grew_ns),
        }
        if line := self._line_that_grew(phase, mean_ns - self._level.usual_ns):
            text += f", at {parsed_frame[line].in_words}"
            details["line"] = parsed_frame[line].as_data()
        return Incident(incident_type, phase.first.start_ns, phase.end_ns, text, details)


def _faded(times_ns: Counter[str], kept: float) -> Counter[str]:
    return Counter({key: round(ns * kept) for key, ns in times_ns.most_common(_NAMES_KEPT)})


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
