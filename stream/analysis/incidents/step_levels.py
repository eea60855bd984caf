"""The usual time of a step, with every op observed and without, since observing them costs time."""

import math
import statistics
from collections import deque
from typing import NamedTuple

from ...model.digest import Step
from ..budget.step_coverage import MOST_COST

FACTOR = 1.25
FEWEST_USUAL_BLOCKS = 4
_RECENT_BLOCKS, _SAMPLED_BLOCKS, _LONGEST_STRIDE = 128, 256, 256  # the sample reaches back 18 hours
_STALE_BLOCKS = 64  # in a row with every op, after which the job is no longer a sampled one
_MOST_PAIRS = 256


class Level(NamedTuple):
    usual_ns: float = 0.0
    bar_ns: float = 0.0  # over which a block is slow; 0 while that is not known

    def times(self, factor: float) -> "Level":
        return Level(self.usual_ns * factor, self.bar_ns * factor)


class _History:
    """The median of the run's normal blocks, so that creeping shows too."""

    def __init__(self) -> None:
        self.level, self.blocks = Level(), 0
        self._sample: list[float] = []  # every `_stride`-th block
        self._recent: deque[float] = deque(maxlen=_RECENT_BLOCKS)
        self._stride = 1

    def add(self, mean_ns: float) -> None:
        self.blocks += 1
        self._recent.append(mean_ns)
        if self.blocks % self._stride == 0:
            self._sample.append(mean_ns)
        if len(self._sample) > _SAMPLED_BLOCKS and self._stride < _LONGEST_STRIDE:
            self._sample, self._stride = self._sample[::2], 2 * self._stride
        del self._sample[:-_SAMPLED_BLOCKS]
        # One block among many changes little.
        if FEWEST_USUAL_BLOCKS <= self.blocks <= 32 or self.blocks % 8 == 0:
            recent, usual_ns = sorted(self._recent), statistics.median(self._sample)
            spread_ns = recent[len(recent) * 9 // 10] - statistics.median(recent)
            self.level = Level(usual_ns, max(FACTOR * usual_ns, usual_ns + 2 * spread_ns))


class StepLevels:
    """A block is `full` if every op of all its steps was observed."""

    def __init__(self) -> None:
        self._full, self._sampled = _History(), _History()
        self._ratios: deque[float] = deque(maxlen=_MOST_PAIRS)  # of a full step to the one before
        self._previous: Step | None = None
        self._full_in_a_row = 0

    @property
    def knows_sampled(self) -> bool:
        return bool(self._sampled.level.bar_ns)

    def see(self, step: Step) -> None:
        before, self._previous = self._previous, step
        if step.is_full and before and not before.is_full:
            self._ratios.append(step.time_ns / max(before.time_ns, 1))

    def add(self, mean_ns: float, is_full: bool) -> None:
        """Takes a normal block."""
        (self._full if is_full else self._sampled).add(mean_ns)
        self._full_in_a_row = (self._full_in_a_row + 1) * is_full
        if self._full_in_a_row == _STALE_BLOCKS:
            self._sampled = _History()
            self._ratios.clear()

    def level(self, is_full: bool, is_slowed: bool) -> Level:
        """Where our cost is in doubt, the doubt neither begins a slowdown nor ends one."""
        full, sampled = self._full.level, self._sampled.level
        least, most = self._cost()
        if is_full and sampled.bar_ns:
            return sampled.times(least) if is_slowed else max(full, sampled.times(most))
        # A slowdown that begins with the sampling would otherwise be learnt as the usual.
        if not is_full and full.bar_ns and self._sampled.blocks < _RECENT_BLOCKS:
            return min(full.times(1 / least), sampled) if sampled.bar_ns else full.times(1 / least)
        return full if is_full else sampled

    def _cost(self) -> tuple[float, float]:
        """Between which the median ratio lies, give or take three standard errors."""
        ratios = sorted(self._ratios)
        if (at := math.floor(len(ratios) / 2 - 1.5 * math.sqrt(len(ratios)))) < 0 or not ratios:
            return 1.0, MOST_COST
        return min(max(ratios[at], 1), MOST_COST), max(ratios[-1 - at], 1)
