"""Whether a size has grown steadily up to now, step after step."""

from typing import NamedTuple

import numpy as np

from ...columns.table import Array

LEAST_BYTES, LEAST_SAMPLES, LEAST_STEPS = 16 * 10**6, 5, 8
_FINENESS = 12  # neighbours are merged once they lie closer than their age divided by this
_THINNED_EVERY = 32
_QUARTERS = np.linspace(0, 1, 5)
_TOP_SHARE = 1 / 16  # of the growth, which must be as recent as a steady pace would have it
_NEW_SHARE = 0.1  # of the growth, which must lie above every earlier peak
_SLOWER = 0.75


class Growth(NamedTuple):
    first_step: int
    steps: int
    start_ns: int
    end_ns: int
    grown_bytes: int
    new_bytes: int  # of those, above every earlier peak
    size_bytes: int
    bytes_per_step: float
    bytes_per_s: float
    is_slowing: bool  # as a cache does that misses ever less


class _Sample(NamedTuple):
    step: int
    at_ns: int
    size: int  # the lowest of those that it stands for
    peak: int


class Trend:
    """One size through a process's life, in a few hundred samples. Older ones lie further apart."""

    def __init__(self) -> None:
        self._samples: list[_Sample] = []
        self._added = 0

    def add(self, step: int, at_ns: int, size: int) -> None:
        sample = _Sample(step, at_ns, size, size)
        if self._samples and step <= self._samples[-1].step:
            self._samples[-1] = _merged(self._samples[-1], sample)
            return
        self._samples.append(sample)
        self._added += 1
        if self._added % _THINNED_EVERY == 0:
            self._thin(step)

    def _thin(self, now: int) -> None:
        kept, since = self._samples[:2], self._samples[1].step
        for sample in self._samples[2:]:
            if (sample.step - since) * _FINENESS < now - sample.step:
                kept[-1] = _merged(kept[-1], sample)
            else:
                since = sample.step
                kept.append(sample)
        self._samples = kept

    def gain_since(self, step: int) -> float:
        """Along a fitted line."""
        samples = [sample for sample in self._samples if sample.step >= step]
        if len(samples) < 2:
            return 0
        steps, _, sizes, _ = np.array(samples, np.float64).T
        return _gain(steps, sizes, steps[0])

    def floor_rise_since(self, step: int) -> int:
        """The lesser of the two rises between the lowest sizes of each third of that time."""
        samples = [sample for sample in self._samples if sample.step >= step]
        lowest: dict[int, int] = {}
        for sample in samples:
            third = 3 * (sample.step - step) // (samples[-1].step - step + 1)
            lowest[third] = min(lowest.get(third, sample.size), sample.size)
        return min(lowest[1] - lowest[0], lowest[2] - lowest[1]) if len(lowest) == 3 else 0

    def growth(self) -> Growth | None:
        """Over the longest stretch in which every quarter has grown, if it still does."""
        samples = self._samples
        if len(samples) < LEAST_SAMPLES:
            return None
        steps, _, sizes, peaks = np.array(samples, np.float64).T
        # What has been given back since was no growth.
        floors = np.minimum.accumulate(sizes[::-1])[::-1]
        spans, grown = steps[-1] - steps, floors[-1] - floors
        earlier_peaks = np.append(0, np.maximum.accumulate(peaks[:-1]))
        new = np.minimum(floors[-1] - earlier_peaks, grown)
        fits = (grown >= LEAST_BYTES) & (spans >= LEAST_STEPS) & (new >= _NEW_SHARE * grown)
        fits[1 - LEAST_SAMPLES :] = False
        if not len(starts := fits.nonzero()[0]):
            return None
        edges = np.interp(steps[starts, None] + spans[starts, None] * _QUARTERS, steps, floors)
        if not len(starts := starts[np.diff(edges).min(axis=1) >= grown[starts] / 8]):
            return None
        at = int(starts[0])
        near_top = steps[at:][sizes[at:] > sizes[at:].max() - _TOP_SHARE * grown[at]][0]
        if steps[-1] - near_top > 2 * _TOP_SHARE * spans[at]:
            return None
        # The first quarter may hold the end of the warm-up, or the time before the growth.
        since = steps[at] + spans[at] / 4
        bytes_per_step = _gain(steps, sizes, since) / (steps[-1] - since)
        first, last = samples[at], samples[-1]
        if bytes_per_step <= 0 or last.at_ns <= first.at_ns:
            return None
        since_ns = np.interp(since, steps, [sample.at_ns - last.at_ns for sample in samples])
        return Growth(
            *(first.step, last.step - first.step, first.at_ns, last.at_ns),
            *(int(grown[at]), int(new[at]), last.size, bytes_per_step),
            bytes_per_s=float(bytes_per_step * (steps[-1] - since) * 1e9 / max(-since_ns, 1)),
            is_slowing=_is_slowing(steps, floors, at),
        )


def _merged(first: _Sample, second: _Sample) -> _Sample:
    lower = first if first.size <= second.size else second
    return lower._replace(peak=max(first.peak, second.peak))


def _gain(steps: Array, sizes: Array, since: float) -> float:
    places = np.linspace(-0.5, 0.5, 32)  # evenly spaced, or the many recent samples would decide
    even = np.interp(since + (places + 0.5) * (steps[-1] - since), steps, sizes)
    return float(places @ (even - even.mean()) / (places @ places))


def _is_slowing(steps: Array, floors: Array, start: int) -> bool:
    """Against its own first half, and against the time before it."""
    span = steps[-1] - steps[start]
    # The first sample may still be part of the warm-up.
    before = min(span, steps[start] - steps[1])
    edges = steps[start] + np.array([-max(before, 0), 0, span / 2, span])
    earlier, first_half, second_half = np.diff(np.interp(edges, steps, floors))
    was_faster = 2 * before >= span and 2 * second_half / span < _SLOWER * earlier / before
    return bool(was_faster or second_half < _SLOWER * first_half)
