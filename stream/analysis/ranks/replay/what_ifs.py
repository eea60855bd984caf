"""The ways in which a job's times can be changed before they are replayed."""

from collections.abc import Callable, Mapping

import numpy as np

from ....columns.table import Array
from ....model.outline import STEP_ROW
from .step_graph import StepGraph, Times, numbered, quantile_by

_NOTABLE_GAP = 0.01  # of a step


def lower_median(values: Array, axis: int = 0) -> Array:
    """Of two ranks, the faster."""
    return np.asarray(np.quantile(values, 0.5, axis, method="lower"))


def _usual(values: Array) -> Array:
    """`values` are by rank and step. A rank with no peer is compared with its own usual step."""
    return lower_median(values if len(values) > 1 else values[0])


class WhatIfs:
    """Ranks of one stage with as many calls are peers. Their rows are compared one by one."""

    def __init__(self, graph: StepGraph, stages: Mapping[int, int]) -> None:
        self._graph = graph
        self.stage = np.array([stages[rank] for rank in graph.ranks])
        kinds = numbered(self.stage, graph.lengths)
        self.peers = [np.flatnonzero(kinds == kind) for kind in range(kinds.max() + 1)]
        # For each set of peers, its rows by rank, step and call.
        self._rows = [
            graph.firsts[ranks, None, None]
            + np.arange(graph.steps * graph.lengths[ranks[0]]).reshape(graph.steps, -1)
            for ranks in self.peers
        ]
        examples, rows = graph.examples, graph.rows
        self.channel = graph.channel[examples]
        calls = np.bincount(graph.channel[graph.members]) // graph.steps
        stage_of = self.stage[graph.owner[examples]]
        place = stage_of, rows["number"][examples], calls[self.channel], graph.name[examples]
        is_collective = rows["peer"][examples] < 0
        sizes = rows["size"][examples], rows["bytes"][examples]
        # Sends of one size are alike. Collectives are so only at the same place in the program.
        self._alike = numbered(*sizes, is_collective, *(key * is_collective for key in place))

    def totals(self, values: Array) -> Array:
        """By rank and step."""
        return np.add.reduceat(values, self._graph.heads).reshape(-1, self._graph.steps)

    def excess(self, values: Array) -> Array:
        """By rank and step, how much more it took than its peers usually did in that step."""
        totals = self.totals(values)
        for ranks in self.peers:
            totals[ranks] -= _usual(totals[ranks])
        return totals

    def stage_totals(self, values: Array) -> Array:
        """For each stage, the mean step of its usual rank."""
        means = self.totals(values).mean(axis=1)
        return quantile_by(self.stage, means)

    def without_excess(self, values: Array, is_chosen: Array) -> Array:
        """The chosen steps of each rank take as long as its peers', cut where they were longer."""
        values, cut = values.copy(), self.excess(values).clip(min=0) * is_chosen
        for ranks, rows in zip(self.peers, self._rows, strict=True):
            if cut[ranks].any():
                over = (values[rows] - _usual(values[rows])).clip(min=0)
                share = cut[ranks] / over.sum(axis=2).clip(min=1)
                values[rows] -= over * share.clip(max=1)[:, :, None]
        return values

    def spread(self, values: Array) -> Array:
        """The same sum, shared evenly among peers and steps."""
        values = values.copy()
        for rows in self._rows:
            values[rows] = values[rows].mean(axis=(0, 1))
        return values

    def with_stages_at(self, times: Times, wanted: Callable[[Array], Array | float]) -> Times:
        """Scales each stage's own time to what `wanted` makes of the stages' totals.

        What follows a step's last collective is the optimizer, and is scaled on its own.
        """
        graph, factors = self._graph, np.ones(len(times.host))
        is_last = np.roll(graph.is_named(STEP_ROW), -1) & (graph.rows["peer"] < 0)
        if not np.all(self.totals(is_last)):
            is_last[:] = False
        for is_part in (is_last, ~is_last):
            totals = self.stage_totals((times.compute + times.host) * is_part)
            by_stage = wanted(totals) / totals.clip(min=1)
            factors[is_part] = by_stage[self.stage[graph.owner[is_part]]]
        return times._replace(compute=times.compute * factors, host=times.host * factors)

    def without_long_gaps(self, host: Array) -> Array:
        """Without the GPU's idle time that a peer or another stage does not have."""
        host, notable_ns = host.copy(), _NOTABLE_GAP * self._graph.step_times.mean()
        least = [np.median(host[rows], axis=1).min(axis=0) for rows in self._rows]
        lowest_ns = min(gaps.sum() for gaps in least)
        for rows, gaps in zip(self._rows, least, strict=True):
            gaps = gaps * min(lowest_ns / max(gaps.sum(), 1), 1)
            host[rows] = np.where(host[rows] > gaps + notable_ns, gaps, host[rows])
        return host

    def usual_transfers(self, transfers: Array) -> tuple[Array, Array]:
        """For each match, the median on its own channel, and that of the usual like channel."""
        own = numbered(self._alike, self.channel)
        medians, alike = quantile_by(own, transfers), quantile_by(own, self._alike)
        return medians.take(own), quantile_by(alike, medians).take(self._alike)

    def even(self, times: Times) -> Times:
        compute, host, gc = map(self.spread, times[:3])
        spread = Times(compute, host, gc, self.usual_transfers(times.transfer)[1])
        return self.with_stages_at(spread, np.mean)
