"""Finds a cause's line of code or its kernel, by comparing its ranks with others."""

import itertools
import statistics
from collections import Counter
from collections.abc import Mapping

from msgspec import structs

from ...model.verdict import Cause
from .rank_usage import RankUsage, largest
from .replay.step_sample import Replayed

_MOST_COMPARED = 16
_LEAST_DEVIATION = 0.1  # of the step, for a line to be what varies


class Usages(dict[int, RankUsage]):
    """By rank."""

    def excuses(self) -> dict[int, float]:
        """The most of each one's time that goes to our observing it more than the others."""
        usual = statistics.median_low(usage.coverage for usage in self.values())
        return {rank: usage.cost_share_beyond(usual) for rank, usage in self.items()}

    def others(
        self, ranks: list[int], stages: Mapping[int, int], are_peers: bool = True
    ) -> list[RankUsage]:
        """Some to compare these ranks with: of the first one's stage, or of the other stages."""
        others, stage = sorted(self.keys() - set(ranks)), stages.get(ranks[0])
        chosen = [rank for rank in others if (stages.get(rank) == stage) == are_peers] or others
        return [self[rank] for rank in chosen[:: len(chosen) // _MOST_COMPARED + 1]]

    def placed(self, cause: Cause, replayed: Replayed) -> Cause:
        usage, is_uneven = self[cause.ranks[0]], cause.rule == "uneven_work"
        if cause.rule in ("slow_link", "pipeline_bubble"):
            return cause
        if cause.rule == "gc":
            return structs.replace(cause, line=self._gc_line(cause.ranks))
        ranks = cause.ranks[:1] if is_uneven else cause.ranks
        others = self.others(ranks, replayed.stages, cause.rule != "stage_imbalance")
        if cause.on_gpu:
            clock = usage.clock_text(others) if cause.rule == "straggler" else ""
            evidence = "; ".join(filter(None, (cause.evidence, clock)))
            return structs.replace(cause, kernel=usage.longer_kernel(others), evidence=evidence)
        if is_uneven:
            return structs.replace(
                cause, line=self._varying_line(cause.ranks, replayed.replay.step_ns)
            )
        return structs.replace(cause, line=usage.longer_line(others))

    def _gc_line(self, ranks: list[int]) -> str:
        """Each rank has only a few collections, and its samples can miss those."""
        times = Counter[str]()
        for rank in ranks[:_MOST_COMPARED]:
            times.update(self[rank].gc_lines())
        return largest(times, times.total() / 2)

    def _varying_line(self, ranks: list[int], step_ns: int) -> str:
        """The one whose time differs most from step to step."""
        by_rank = [self[rank].line_variances() for rank in ranks[:_MOST_COMPARED]]
        lines = dict.fromkeys(itertools.chain(*by_rank))
        variances = {line: statistics.fmean(own.get(line, 0) for own in by_rank) for line in lines}
        return largest(variances, (_LEAST_DEVIATION * step_ns / 1e6) ** 2)
