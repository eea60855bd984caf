"""Replays a job with changed times, against the same job as it was."""

from collections.abc import Mapping

import numpy as np

from ....columns.table import Array
from .step_graph import StepGraph, Times
from .what_ifs import WhatIfs, lower_median

LATE = 0.03  # of the step, by which a rank must exceed its peers to count as late
_HIDDEN_WAIT_SHARE = 0.25
_MOST_TRIED = 4  # ranks among peers that get a replay of their own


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

    def without_excess(self, times: Times, is_chosen: Array) -> Times:
        compute, host = (self.what_if.without_excess(own, is_chosen) for own in times[:2])
        return times._replace(compute=compute, host=host)

    def most_savings(self, has_verdict: bool) -> dict[int, float]:
        """The most of a step that fixing each rank would save, for a job with no pipeline."""
        graph, what_if, step_ns = self.graph, self.what_if, max(self.step_ns, 1)
        if what_if.stage.any():
            return {}
        with_no_transfers_ns = self.replay(graph.times._replace(transfer=graph.times.transfer * 0))
        waited_ns = with_no_transfers_ns - what_if.totals(self.base.own).mean(axis=1).min()
        shares = np.full(len(graph.ranks), max(waited_ns, 0) / step_ns)
        excess = what_if.excess(self.base.own).clip(min=0).mean(axis=1) / step_ns
        for ranks in (ranks for ranks in what_if.peers if has_verdict and len(ranks) > 1):
            shares[ranks] = excess[ranks]
            for at in ranks[excess[ranks].argsort()[-_MOST_TRIED:]]:
                if excess[at] > LATE:
                    is_own = np.arange(len(shares))[:, None] == at
                    shares[at] = self.saving(self.without_excess(self.base, is_own))
        misfit = abs(self.replayed_ns / step_ns - 1)
        return dict(zip(graph.ranks, (shares + misfit).tolist(), strict=True))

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
