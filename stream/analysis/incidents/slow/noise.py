"""How far over the usual a time must be to stand out, learned from the times that did not."""

from collections import deque

# Until a host's noise is known, a delay must be long. Under a few time slices, none ever counts.
_FIRST_EXCESS_NS, _FIRST_COUNT = 100_000_000, 16
LEAST_EXCESS_NS, MOST_EXCESS_NS = 10_000_000, 200_000_000
SHORT_NS = 100_000_000  # a delay that a busy host can cause, and that training does not feel
BEYOND_THE_LONGEST = 1.5  # latencies have long tails, which are no news
_MOST_RATIO = 4  # times the factor
_SHORT_ONES_TOLD = 2
_BLOCKS, _BLOCK_COUNT, _BLOCK_NS = 8, 1024, 1800 * 10**9  # so it remembers four hours or more


class _Block:
    def __init__(self, start_ns: int) -> None:
        self.start_ns, self.count = start_ns, 0
        self.excess_ns, self.ratios = 0.0, [0.0, 0.0]  # the highest that were ordinary
        self.short_ones = 0


class Noise:
    """A time is slow if it is both so many times the usual and so much longer."""

    def __init__(self, factor: float, least_excess_ns: int = LEAST_EXCESS_NS) -> None:
        self._factor, self._least_excess_ns = factor, least_excess_ns
        self._blocks = deque([_Block(0)], _BLOCKS)
        self._count, self._ratio, self._excess_ns = 0, factor, 0.0

    def count(self, more: int, now_ns: int) -> None:
        self._count += more
        block = self._blocks[-1]
        block.count, block.start_ns = block.count + more, block.start_ns or now_ns
        if block.count >= _BLOCK_COUNT and abs(now_ns - block.start_ns) >= _BLOCK_NS:
            self._blocks.append(_Block(now_ns))
            self._update()

    @property
    def excess_ns(self) -> float:
        unknown_ns = _FIRST_EXCESS_NS * (_FIRST_COUNT / max(self._count, 1)) ** 0.25
        return float(min(max(unknown_ns, self._excess_ns, self._least_excess_ns), MOST_EXCESS_NS))

    def bar_ns(self, usual_ns: float) -> float:
        return max(self._ratio * usual_ns, usual_ns + self.excess_ns)

    def learn(self, time_ns: float, usual_ns: float, is_slow: bool) -> None:
        """Each bar learns only from the times that it alone has let pass."""
        block, excess_ns, ratio = self._blocks[-1], time_ns - usual_ns, time_ns / max(usual_ns, 1)
        if is_slow and excess_ns < SHORT_NS:
            block.short_ones += 1
            if sum(block.short_ones for block in self._blocks) >= _SHORT_ONES_TOLD:
                block.excess_ns = max(block.excess_ns, excess_ns)
        elif is_slow or ratio * BEYOND_THE_LONGEST < self._factor:
            return
        elif excess_ns > self.excess_ns:
            block.ratios = sorted([*block.ratios, ratio])[-2:]
        else:
            block.excess_ns = max(block.excess_ns, excess_ns)
        self._update()

    def _update(self) -> None:
        self._excess_ns = BEYOND_THE_LONGEST * max(block.excess_ns for block in self._blocks)
        # The highest alone may be one hiccup of the host, and would hide stalls for hours.
        second = sorted(ratio for block in self._blocks for ratio in block.ratios)[-2]
        ratio = BEYOND_THE_LONGEST * second
        self._ratio = min(max(self._factor, ratio), _MOST_RATIO * self._factor)
