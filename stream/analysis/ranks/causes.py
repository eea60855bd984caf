"""Tells why a parallel job is slow, by replaying its steps with one thing changed."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from ...columns.table import Array
from ...model.text import duration_text, ranks_text
from ...model.verdict import Cause, Replay
from .step_graph import NoVerdictError, StepGraph, Times
from .what_ifs import WhatIfs, lower_median

FEWEST_STEPS = 4
WORST_FIT = 0.35
# Of the step, that a fix must save. The host's times are noisier than the GPU's.
LEAST_ON_GPU, LEAST_ON_HOST = 0.05, 0.1
_LEAST_UNEVEN_ON_HOST, _LEAST_OF_SHORT_STAGES, _LEAST_BUBBLE = 0.2, 0.15, 0.25
_LATE = 0.03  # of the step, by which a rank must exceed its peers to count as late
_SLOW_LINK = 2
_MICROBATCHES_A_STAGE = 4  # the usual advice


class Diagnosis:
    """`excuses` has, for each rank, the share of its time that our observing may have added."""

    def __init__(self, graph: StepGraph, stages: Mapping[int, int], excuses: Mapping[int, float]):
        self._graph, self._what_if = graph, WhatIfs(graph, stages)
        self._excuses = np.array([excuses.get(rank, 0) for rank in graph.ranks])
        self._step_ns = float(graph.step_times.mean())
        self._replayed_ns = graph.replay(graph.times)
        # A host that runs ahead hides its own time behind waits, but cannot go faster than that.
        hosts = self._what_if.totals(graph.times.host + graph.rows["ahead_ns"])
        has_run_ahead = bool(graph.rows["ahead_ns"].any())
        self._floor_ns = min(float(lower_median(hosts.ravel())), self._replayed_ns) * has_run_ahead
        self._base = self._without_hidden_waits()
        self._base_ns = self._replay(self._base)
        self._even = self._what_if.even(self._base)
        self._path = graph.critical_path(self._base)
        self.costs = self._costs()  # for each rank, as a share of the step

    def _replay(self, times: Times) -> float:
        return max(self._graph.replay(times), self._floor_ns)

    def _saving(self, fixed: Times, before: Times | None = None) -> float:
        before_ns = self._replay(before) if before else self._base_ns
        return round(max(before_ns - self._replay(fixed), 0) / max(self._base_ns, 1), 4)

    def _without_hidden_waits(self) -> Times:
        """A GPU's gap can be a wait that was not recorded. Then closing it alone saves little."""
        times = self._graph.times
        if not times.compute.any():
            return times
        closed = times._replace(host=self._what_if.without_long_gaps(times.host))
        alone_ns = self._replayed_ns - self._replay(closed)
        with_the_rest_ns = self._replayed_ns - self._replay(self._what_if.even(closed))
        return closed if 4 * alone_ns < with_the_rest_ns else times

    def _costs(self) -> Array:
        """What evening out would save, shared by each rank's excess on the critical path."""
        graph, rows = self._graph, self._path.rows
        excess = (self._base.own - self._even.own)[rows] * self._path.shares
        by_rank = np.bincount(graph.owner[rows], excess, len(graph.ranks)).clip(min=0)
        only_work = self._even._replace(transfer=self._base.transfer)
        return np.asarray(by_rank / max(by_rank.sum(), 1) * self._saving(only_work))

    def replay(self) -> Replay:
        graph, base, causes, no_verdict = self._graph, self._base, [], ""
        try:
            causes = self._causes()
        except NoVerdictError as error:
            no_verdict = str(error)
        return Replay(
            graph.steps,
            graph.matches,
            round(self._step_ns),
            round(self._replayed_ns),
            even_ns=round(min(self._replay(self._even), self._replayed_ns)),
            transfer_share=self._saving(base._replace(transfer=base.transfer * 0)),
            no_verdict=no_verdict,
            causes=sorted(causes, key=lambda cause: -cause.share),
            critical_path=[] if no_verdict else graph.pieces(self._path),
        )

    def _causes(self) -> list[Cause]:
        graph = self._graph
        if abs(self._replayed_ns / max(self._step_ns, 1) - 1) > WORST_FIT:
            raise NoVerdictError("a replay does not give the steps that were measured")
        if graph.steps < FEWEST_STEPS:
            raise NoVerdictError("too few steps were seen on all ranks")
        causes = [*self._stage_imbalance(), *self._gc(), *self._slow_link()]
        if graph.steps >= self._steps_needed():
            causes += self._late_ranks()
        elif not causes and self._is_late().any():
            raise NoVerdictError("too few steps were seen to tell a slow rank from chance")
        return causes or list(self._bubble())

    def _steps_needed(self) -> float:
        """So that by chance, one of the fewest peers is the last in all once in a thousand times."""
        counts = [len(ranks) for ranks in self._what_if.peers if len(ranks) > 1]
        return 1 + 3 / math.log10(min(counts)) if counts else 0

    def _ranks(self, chosen: Array, weights: Array) -> list[int]:
        at = np.flatnonzero(chosen)
        return [self._graph.ranks[own] for own in at[(-weights[at]).argsort(kind="stable")]]

    def _excess(self) -> Array:
        excess = self._what_if.excess(self._base.compute + self._base.host)
        return np.asarray((excess - self._excuses[:, None] * self._step_ns).clip(min=0))

    def _is_late(self) -> Array:
        """By rank and step."""
        excess = self._excess()
        return np.asarray(excess >= np.maximum(excess.max(axis=0) / 2, _LATE * self._step_ns))

    def _without_excess(self, times: Times, is_chosen: Array) -> Times:
        compute, host = (self._what_if.without_excess(own, is_chosen) for own in times[:2])
        return times._replace(compute=compute, host=host)

    def _is_on_gpu(self, is_chosen: Array) -> bool:
        compute, host = ((self._what_if.excess(own) * is_chosen).sum() for own in self._base[:2])
        return bool(compute > max(host, 0))

    def _late_ranks(self) -> Iterator[Cause]:
        is_late, steps, times = self._is_late(), self._graph.steps, self._base
        is_slow = is_late.mean(axis=1) >= (0.75 if steps >= 16 else 0.9)
        for ranks in self._what_if.peers:  # one that has only lately become slow
            if len(ranks) > 1 and steps >= (latest := math.ceil(1 + 6 / math.log10(len(ranks)))):
                is_slow[ranks] |= is_late[ranks, -max(latest, FEWEST_STEPS) :].all(axis=1)
        if is_slow.any():
            times = self._without_excess(times, is_slow[:, None])
            yield from self._straggler(is_slow, times)
        yield from self._uneven_work(times, is_late & ~is_slow[:, None])

    def _straggler(self, is_slow: Array, fixed: Times) -> Iterator[Cause]:
        share, on_gpu = self._saving(fixed), self._is_on_gpu(is_slow[:, None])
        if share < (LEAST_ON_GPU if on_gpu else LEAST_ON_HOST):
            return
        values = self._base.compute if on_gpu else self._base.host
        excess = self._what_if.excess(values).mean(axis=1)
        ranks, worst = self._ranks(is_slow, excess), np.where(is_slow, excess, -np.inf).argmax()
        longer = f"{duration_text(excess[worst])} longer than on its peers in each step"
        evidence = f"its own work on the host takes {longer}"
        if on_gpu:
            own_ns = self._what_if.totals(values)[worst].mean()
            evidence = f"its kernels take {longer}, {own_ns / max(own_ns - excess[worst], 1):.1f}x"
        yield Cause("straggler", ranks, share, evidence, on_gpu)

    def _uneven_work(self, times: Times, is_late: Array) -> Iterator[Cause]:
        what_if, steps = self._what_if, self._graph.steps
        late = what_if.excess(times.compute + times.host).clip(min=0) * is_late
        on_gpu = self._is_on_gpu(is_late) or bool(
            times.compute.sum() > times.host.sum() and not is_late.any()
        )
        spread = times._replace(compute=what_if.spread(times.compute))
        if not on_gpu:
            spread = spread._replace(host=what_if.spread(times.host))
        removed = self._without_excess(times, np.ones_like(is_late))
        # Two odd steps are not a pattern.
        usual_ns = np.sort(late.max(axis=0))[:-2].sum() / steps
        by_rank = late.sum(axis=1)
        is_one_rank = by_rank.max() > 0.8 * late.max(axis=0).sum() > 0
        least = LEAST_ON_GPU if on_gpu else LEAST_ON_HOST if is_one_rank else _LEAST_UNEVEN_ON_HOST
        if (is_one_rank or not on_gpu) and usual_ns < least * self._step_ns:
            return
        share, other = (self._saving(fixed, times) for fixed in (removed, spread))
        if on_gpu and not is_one_rank:
            share, other = other, share
        if share < least:
            return
        typical = duration_text(late.max(axis=0).sum() / max(is_late.any(axis=0).sum(), 1))
        if is_one_rank:
            count = int(is_late[by_rank.argmax()].sum())
            evidence = f"it was late in {count} of {steps} sampled steps, by {typical} on average"
            yield Cause(
                "waiting_for_a_rank", self._ranks(by_rank > 0, by_rank)[:1], share, evidence, on_gpu
            )
            return
        evidence = "the work differs from one microbatch to the next"
        if is_late.any():
            where = "on the GPU" if on_gpu else "on the host"
            evidence = f"a different rank is late in each step, by {typical} {where}"
        ranks = self._ranks(by_rank > 0 if is_late.any() else by_rank == 0, by_rank)
        yield Cause("uneven_work", ranks, share, evidence, on_gpu, other)

    def _stage_imbalance(self) -> Iterator[Cause]:
        what_if, base = self._what_if, self._base
        totals = what_if.stage_totals(base.compute + base.host)
        is_long = totals > (totals.mean() + totals.max()) / 2
        if not is_long.any() or totals.max() < (1 + LEAST_ON_HOST) * totals[~is_long].mean():
            return
        usual_ns, computes = totals[~is_long].mean(), what_if.stage_totals(base.compute)
        more_compute_ns = computes[is_long].mean() - computes[~is_long].mean()
        on_gpu = bool(2 * more_compute_ns > totals[is_long].mean() - usual_ns)
        spread = what_if.with_stages_at(base, np.mean)
        removed = what_if.with_stages_at(
            base, lambda own: np.where(is_long, own[~is_long].mean(), own)
        )
        share, other = map(self._saving, (spread, removed) if on_gpu else (removed, spread))
        is_chosen = is_long[what_if.stage]
        least = LEAST_ON_GPU if on_gpu else 1.5 * LEAST_ON_HOST + self._excuses[is_chosen].mean()
        if 2 * is_long.sum() > len(
            totals
        ):  # a short one is usual: the first computes no input gradient
            least = max(least, _LEAST_OF_SHORT_STAGES)
        if share >= least:
            stages = ranks_text(np.flatnonzero(is_long).tolist(), "stage")
            evidence = (
                f"each step has {duration_text(totals[is_long].mean())} of work in {stages} "
                f"(of 0-{len(totals) - 1}), and {duration_text(usual_ns)} in the others"
            )
            ranks = self._ranks(is_chosen, totals[what_if.stage])
            yield Cause("stage_imbalance", ranks, share, evidence, on_gpu, other)

    def _gc(self) -> Iterator[Cause]:
        base = self._base
        times = self._what_if.totals(base.gc)
        is_long = times >= _LATE * self._step_ns
        if is_long.any() and (share := self._saving(base._replace(gc=base.gc * 0))) >= LEAST_ON_GPU:
            steps, each = is_long.any(axis=0), duration_text(times[is_long].mean())
            evidence = f"collections of {each} held up {steps.sum()} of {len(steps)} sampled steps"
            if 2 * is_long.sum() <= steps.sum() * len(times):
                evidence += ", on different ranks at different times" * bool(
                    is_long.any(axis=1).sum() > 1
                )
            yield Cause("gc", self._ranks(is_long.any(axis=1), times.sum(axis=1)), share, evidence)

    def _slow_link(self) -> Iterator[Cause]:
        graph, base, channel = self._graph, self._base, self._what_if.channel
        own, usual = self._what_if.usual_transfers(base.transfer)
        own_ns, usual_ns = (np.bincount(channel, times) / graph.steps for times in (own, usual))
        is_slow = (own_ns >= _SLOW_LINK * usual_ns) & (own_ns - usual_ns > _LATE * self._step_ns)
        if not is_slow.any():
            return
        fixed = np.where(is_slow[channel], np.minimum(base.transfer, usual), base.transfer)
        share = self._saving(base._replace(transfer=fixed))
        if share < (LEAST_ON_GPU if base.compute.any() else LEAST_ON_HOST):
            return
        worst = int(np.where(is_slow, own_ns - usual_ns, 0).argmax())
        members = graph.members[is_slow[graph.channel[graph.members]]]
        ranks, of_worst = (
            np.bincount(graph.owner[rows], minlength=len(graph.ranks)) > 0
            for rows in (members, members[graph.channel[members] == worst])
        )
        example = graph.examples[np.where(channel == worst, own - usual, -1).argmax()]
        name = "sends" if graph.rows["peer"][example] >= 0 else graph.rows["name"][example]
        evidence = (
            f"transfers between {ranks_text(self._ranks(of_worst, of_worst * 1))} ({name}) take "
            f"{own_ns[worst] / max(usual_ns[worst], 1):,.1f}x as long as their like elsewhere"
        )
        yield Cause("slow_link", self._ranks(ranks, of_worst * 1), share, evidence)

    def _bubble(self) -> Iterator[Cause]:
        """A stage idles while the pipeline fills and drains, for a microbatch of each other stage."""
        graph, what_if, times = self._graph, self._what_if, self._base
        stages, totals = int(what_if.stage.max()) + 1, what_if.totals(times.own).mean(axis=1)
        if stages < 2 or not (microbatches := self._microbatches()):
            return
        # Other schedules fill the bubble, so it is no more than the time that a replay leaves.
        left_ns = self._replay(times._replace(transfer=times.transfer * 0)) - totals.mean()
        bubble_ns = min(totals.mean() * (stages - 1) / microbatches, left_ns)
        wanted = _MICROBATCHES_A_STAGE * stages
        saved_ns = min(bubble_ns * (1 - microbatches / wanted), self._base_ns - self._floor_ns)
        is_large = (stages - 1) / (microbatches + stages - 1) > _LEAST_BUBBLE
        if is_large and (share := saved_ns / self._base_ns) >= LEAST_ON_HOST:
            evidence = (
                f"{stages} even stages with {microbatches} microbatch{'es' * (microbatches > 1)} "
                f"idle for {bubble_ns / self._base_ns:.0%} of each step; the saving is for the "
                f"same batch in {wanted}"
            )
            yield Cause("pipeline_bubble", list(graph.ranks), round(float(share), 4), evidence)

    def _microbatches(self) -> int:
        """The first stage's sends in a step. Several with no work between them are one."""
        graph, rank = self._graph, int(self._what_if.stage.argmin())
        rows = (
            np.arange(graph.lengths[rank])
            + graph.firsts[rank]
            + graph.lengths[rank] * np.arange(graph.steps)[:, None]
        )
        sends = np.flatnonzero(graph.is_named("send")[rows[0]])
        work = np.append(0, np.median(self._base.own[rows], axis=0).cumsum())
        before = np.diff(np.append(0, work[sends]))
        return (
            int(np.count_nonzero(before > 0.1 * np.median(before[before >= before.mean()])))
            if len(sends)
            else 0
        )
