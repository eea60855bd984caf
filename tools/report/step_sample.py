"""The steps that a diff compares. Observing ops costs time, so both sides get the same mix."""

import math
from typing import NamedTuple

import numpy as np

from ...stream.columns.table import Array
from ...stream.results.trend import step_figures
from ...stream.wire.store.tables import Minutes

FEWEST_STEPS = 10
UNLIKE_COVERAGE = 0.05  # a smaller difference costs even a job of small ops under 2%
_WHOLE_WEIGHT = 1 << 20  # the median counts whole steps


class StepSample:
    """Of all ranks. Each period is one step if `are_listed`, and else a minute."""

    def __init__(self, periods: Minutes, are_listed: bool, weights: Array | None = None) -> None:
        weights = np.ones(len(periods)) if weights is None else weights
        is_kept = (periods["steps"] > 0) & ~np.isnan(periods["op_coverage"]) & (weights > 0)
        self._periods, self._weights = periods.where(is_kept), weights[is_kept]
        self._are_listed = are_listed
        self._steps = self._periods["steps"] * self._weights
        self._is_full = self._periods["op_coverage"] == 1

    @property
    def count(self) -> int:
        return int(self._periods["steps"].sum())

    @property
    def counts_by_coverage(self) -> Array:
        """Of the steps that were sampled, and of those whose ops were all observed."""
        return np.bincount(self._is_full, self._periods["steps"], minlength=2)

    def mixed_as(self, counts: Array) -> "StepSample":
        """Weighted, as if it had these `counts_by_coverage`."""
        weights = counts / np.maximum(self.counts_by_coverage, 1)
        return StepSample(self._periods, self._are_listed, weights.take(self._is_full.astype(int)))

    @property
    def coverage(self) -> float:
        return self._mean(self._periods["op_coverage"] * self._periods["steps"])

    @property
    def mean_ns(self) -> float:
        return self._mean(self._periods["step_total_ns"])

    def _mean(self, totals: Array) -> float:
        return float((totals * self._weights).sum() / self._steps.sum()) if self.count else 0

    @property
    def median_ns(self) -> int:
        steps = np.ceil(self._steps * _WHOLE_WEIGHT).astype(np.int64)
        return step_figures(self._periods.replace(steps=steps)).median_ns if self.count else 0

    @property
    def max_ns(self) -> int:
        return int(self._periods["step_max_ns"].max(initial=0))

    @property
    def p99_ns(self) -> int | None:
        """None where only the minutes are known."""
        if not self._are_listed or not self.count:
            return None
        times = self._periods["step_total_ns"]
        weights = self._weights.take(order := times.argsort(kind="stable"))
        below = weights.cumsum() - weights
        return int(times[order[below.searchsorted(0.99 * below[-1])]])

    def error_ns(self, ranks: int) -> float | None:
        """The standard error of the mean. Ranks wait for each other, so they count as one."""
        if not self._are_listed or self.count < 2 * ranks:
            return None
        weights = self._weights
        variance = float(np.cov(self._periods["step_total_ns"], aweights=weights))
        return math.sqrt(variance * ranks * (weights**2).sum() / weights.sum() ** 2)


class Compared(NamedTuple):
    before: StepSample
    after: StepSample
    # Whether the difference in coverage that is left is known to have made no verdict.
    is_fair: bool = False


def like_steps(before: StepSample, after: StepSample, ranks: int) -> Compared:
    """All their steps, if too few are alike."""
    counts = np.minimum(before.counts_by_coverage, after.counts_by_coverage)
    if not counts.any() or counts.sum() < min(FEWEST_STEPS * ranks, before.count, after.count):
        return Compared(before, after)
    old, new = before.mixed_as(counts), after.mixed_as(counts)
    if abs(new.coverage - old.coverage) > UNLIKE_COVERAGE:
        return Compared(old, new)
    # Steps that are slower though less of them was observed, as when a job slows down after its
    # first minute, are no less of a regression for having no like.
    has_less = after.coverage < before.coverage - UNLIKE_COVERAGE
    if has_less and after.mean_ns * old.mean_ns > new.mean_ns * before.mean_ns:
        return Compared(before, after, is_fair=True)
    return Compared(old, new, is_fair=True)
