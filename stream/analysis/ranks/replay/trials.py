"""Replays a job with changed times, against the same job as it was."""

from collections.abc import Mapping

import numpy as np

from ....columns.table import Array
from .step_graph import StepGraph, Times
from .what_ifs import WhatIfs, lower_median

LATE = 0.03  # of the step, by which a rank must exceed its peers to count as late
_HIDDEN_WAIT_SHARE = 0.25


class Trials:
    """`excuses` has, for each rank, the share of its time that our observing may have added."""

    def __init__(self, graph: StepGraph, stages: Mapping[int, int], excuses: Mapping[int, float]):
        self.graph, self.what_if = graph, WhatIfs(graph, stages)
        self.excuses = np.array([excuses.get(rank, 0) for rank in graph.ranks])
        self.step_ns = float(graph.step_times.mean())
        self.replayed_ns = graph.replay(graph.times)
        self.floor_ns = self._hosts_ns()
        self.base = self._without_hidden_waits()
        self.base_ns = self.replay(self.base)
        self.even = self.what_if.even(self.base)
        self.path = graph.critical_path(self.base)

    def _hosts_ns(self) -> float:
        """A host that runs ahead hides its own time behind waits, but no fix can beat that time."""
        if not (ahead := self.graph.rows["ahead_ns"]).any():
            return 0
        hosts = self.what_if.totals(self.graph.times.host + ahead)
        return min(float(lower_median(hosts.ravel())), self.replayed_ns)

    def _without_hidden_waits(self) -> Times:
        """A GPU's gap can be a wait that was not recorded. Then closing it alone saves little."""
        times = self.graph.times
        if not times.compute.any():
            return times
        closed = times._replace(host=self.what_if.without_long_gaps(times.host))
        alone_ns = self.replayed_ns - self.replay(closed)
        with_the_rest_ns = self.replayed_ns - self.replay(self.what_if.even(closed))
        return closed if alone_ns < _HIDDEN_WAIT_SHARE * with_the_rest_ns else times

    def replay(self, times: Times) -> float:
        return max(self.graph.replay(times), self.floor_ns)

    def saving(self, fixed: Times, before: Times | None = None) -> float:
        """As a share of the step."""
        before_ns = self.replay(before) if before else self.base_ns
        return round(min(max(before_ns - self.replay(fixed), 0) / max(self.base_ns, 1), 1), 4)

    def costs(self) -> dict[int, float]:
        """What even work would save, shared out by each rank's excess on the critical path."""
        graph, rows = self.graph, self.path.rows
        excess = (self.base.own - self.even.own)[rows] * self.path.shares
        by_rank = np.bincount(graph.owner[rows], excess, len(graph.ranks)).clip(min=0)
        saving = self.saving(self.even._replace(transfer=self.base.transfer))
        shares = by_rank / max(by_rank.sum(), 1) * saving
        return dict(zip(graph.ranks, shares.round(4).tolist(), strict=True))

    def slack(self) -> float:
        """The most of a step that any rank loses by waiting for the others, as a share."""
        times = self.graph.times
        with_no_transfers_ns = self.replay(times._replace(transfer=times.transfer * 0))
        least_own_ns = self.what_if.totals(self.base.own).mean(axis=1).min()
        misfit_ns = abs(self.replayed_ns - self.step_ns)
        return float(max(with_no_transfers_ns - least_own_ns, 0) + misfit_ns) / max(self.step_ns, 1)

    def lateness(self, times: Times) -> Array:
        """By rank and step. It is 0 but for the latest, and those at least half as late."""
        excess = self.what_if.excess(times.compute + times.host)
        beyond_ours = excess - self.excuses[:, None] * self.step_ns
        least = np.maximum(beyond_ours.max(axis=0) / 2, max(LATE * self.step_ns, 1))
        return np.where(beyond_ours >= least, excess, 0)

    def ranks_by(self, weights: Array) -> list[int]:
        """Those that have a weight, the heaviest first."""
        order = (-weights.astype(float)).argsort(kind="stable")
        return [self.graph.ranks[at] for at in order[: np.count_nonzero(weights > 0)]]
