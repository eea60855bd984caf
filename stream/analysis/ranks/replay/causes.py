"""Tells the causes of a slow parallel job apart. docs/parallel.md has the rules in words."""

import math
from collections.abc import Iterator

import numpy as np

from ....columns.table import Array
from ....model.text import duration_text, ranks_text
from ....model.verdict import Cause, Replay
from .step_graph import NoVerdictError, Times
from .trials import LATE, Trials

FEWEST_STEPS = 4
_WORST_FIT, _WORST_FIT_OF_HEALTHY = 0.35, 0.2
# Of the step, that a fix must save. The host's times are noisier than the GPU's.
LEAST_ON_GPU, _LEAST_ON_HOST = 0.05, 0.1
_LEAST_OF_STAGES, _LEAST_UNEVEN_ON_HOST, _LEAST_BUBBLE = 0.15, 0.2, 0.25
_LONG_STAGE, _SLOW_LINK = 1.1, 2  # times as long as the others
_MICROBATCHES_A_STAGE = 4  # the usual advice
_MOST_ROUNDS = 4
_ODD_STEPS = 2  # so many are no pattern
_ONE_RANKS_SHARE = 0.8  # of all lateness, beyond which it is that rank's


def diagnose(trials: Trials) -> Replay:
    graph, base, causes, no_verdict = trials.graph, trials.base, [], ""
    try:
        causes = _causes(trials)
    except NoVerdictError as error:
        no_verdict = str(error)
    return Replay(
        *(graph.steps, graph.matches, round(trials.step_ns), round(trials.replayed_ns)),
        even_ns=round(min(trials.replay(trials.even), trials.replayed_ns)),
        transfer_share=trials.saving(base._replace(transfer=base.transfer * 0)),
        no_verdict=no_verdict,
        causes=sorted(causes, key=lambda cause: -cause.share),
        critical_path=[] if no_verdict else graph.pieces(trials.path),
    )


def _causes(trials: Trials) -> list[Cause]:
    error = abs(trials.replayed_ns / max(trials.step_ns, 1) - 1)
    misfit = NoVerdictError("a replay does not give the steps that were measured")
    if error > _WORST_FIT:
        raise misfit
    if trials.graph.steps < FEWEST_STEPS:
        raise NoVerdictError("too few steps were seen on all ranks")
    causes, lateness = (
        [*_stage_imbalance(trials), *_gc(trials), *_slow_link(trials)],
        trials.lateness(trials.base),
    )
    needed = (steps_to_rule_out(len(ranks)) for ranks in trials.what_if.peers if len(ranks) > 1)
    if trials.graph.steps >= max(needed, default=0):
        causes += _late_ranks(trials, lateness)
    elif not causes and lateness.any():
        raise NoVerdictError("too few steps were seen to tell a slow rank from chance")
    if not causes and error > _WORST_FIT_OF_HEALTHY:
        raise misfit
    return causes or list(_bubble(trials))


def steps_to_rule_out(peers: int, chance: float = 1e-3) -> int:
    """One of so many peers is the last in this many steps in a row only with this chance."""
    return max(math.ceil(1 - math.log(chance, peers)), FEWEST_STEPS)


def _least(on_gpu: bool) -> float:
    return LEAST_ON_GPU if on_gpu else _LEAST_ON_HOST


def _is_on_gpu(trials: Trials, is_chosen: Array) -> bool:
    compute, host = ((trials.what_if.excess(own) * is_chosen).sum() for own in trials.base[:2])
    return bool(compute > max(host, 0))


def _steadily_late(trials: Trials, lateness: Array) -> Array:
    """For each rank."""
    is_late, steps = lateness > 0, trials.graph.steps
    is_slow = is_late.mean(axis=1) >= (0.75 if steps >= 16 else 0.9)
    for ranks in trials.what_if.peers:  # one that has only lately become slow
        if len(ranks) > 1 and steps >= (latest := steps_to_rule_out(len(ranks), 1e-6)):
            is_slow[ranks] |= is_late[ranks, -latest:].all(axis=1)
    return np.asarray(is_slow)


def _late_ranks(trials: Trials, lateness: Array) -> Iterator[Cause]:
    times, of_stragglers, is_slow = trials.base, lateness * 0, np.zeros(len(lateness), np.bool_)
    # A slow rank can hide behind a slower one.
    for _ in range(_MOST_ROUNDS):
        is_new = _steadily_late(trials, lateness) & ~is_slow
        if is_slow.any():
            is_new &= lateness.mean(axis=1) >= _LEAST_ON_HOST * trials.step_ns
        if not is_new.any():
            break
        is_slow, of_stragglers = is_slow | is_new, of_stragglers + lateness * is_new[:, None]
        times = trials.without_excess(times, is_new[:, None])
        lateness = trials.lateness(times)
    if is_slow.any():
        yield from _straggler(trials, of_stragglers, times)
    lateness = lateness * ~is_slow[:, None]
    if lateness.sum(axis=1).max() > _ONE_RANKS_SHARE * lateness.max(axis=0).sum():
        yield from _late_at_times(trials, lateness, times)
    else:
        yield from _uneven_work(trials, lateness, times)


def _straggler(trials: Trials, lateness: Array, fixed: Times) -> Iterator[Cause]:
    share, on_gpu = trials.saving(fixed), _is_on_gpu(trials, lateness > 0)
    if share < _least(on_gpu):
        return
    worst, values = (
        lateness.sum(axis=1).argmax(),
        trials.base.compute if on_gpu else trials.base.host,
    )
    own_ns, more_ns = (
        by_step(values)[worst, lateness[worst] > 0].mean()
        for by_step in (trials.what_if.totals, trials.what_if.excess)
    )
    longer = f"{duration_text(more_ns)} longer in each step than on its peers"
    evidence = f"its own work on the host takes {longer}"
    if on_gpu:
        evidence = f"its kernels take {longer} ({own_ns / max(own_ns - more_ns, 1):.1f}x)"
    yield Cause("straggler", trials.ranks_by(lateness.sum(axis=1)), share, evidence, on_gpu)


def _usual_share(trials: Trials, lateness: Array) -> float:
    """Of a step, by which its latest rank is late."""
    by_step = np.sort(lateness.max(axis=0))
    return float(by_step[:-_ODD_STEPS].sum() / len(by_step) / max(trials.step_ns, 1))


def _mean_text(lateness: Array) -> str:
    by_step = lateness.max(axis=0)
    return duration_text(by_step[by_step > 0].mean())


def _late_at_times(trials: Trials, lateness: Array, times: Times) -> Iterator[Cause]:
    by_rank = lateness.sum(axis=1)
    worst = (by_rank >= by_rank.max() / 2)[:, None]
    lateness, on_gpu = lateness * worst, _is_on_gpu(trials, lateness * worst > 0)
    share = trials.saving(trials.without_excess(times, lateness > 0), times)
    if min(share, _usual_share(trials, lateness)) >= _least(on_gpu):
        steps = f"{np.count_nonzero(lateness.any(axis=0))} of {trials.graph.steps} sampled steps"
        evidence = f"it was late in {steps}, by {_mean_text(lateness)} on average"
        yield Cause(
            "waiting_for_a_rank", trials.ranks_by(lateness.sum(axis=1)), share, evidence, on_gpu
        )


def _uneven_work(trials: Trials, lateness: Array, times: Times) -> Iterator[Cause]:
    """Kernels can only be spread more evenly. Time on the host can usually be removed."""
    what_if, has_late = trials.what_if, bool(lateness.any())
    on_gpu = _is_on_gpu(trials, lateness > 0) if has_late else bool(times.compute.any())
    if not on_gpu and _usual_share(trials, lateness) < _LEAST_UNEVEN_ON_HOST:
        return
    host = times.host if on_gpu else what_if.spread(times.host)
    spread = trials.saving(times._replace(compute=what_if.spread(times.compute), host=host), times)
    if on_gpu and spread < LEAST_ON_GPU:
        return
    removed = trials.saving(trials.without_excess(times, np.ones(lateness.shape)), times)
    if not on_gpu and removed < _LEAST_UNEVEN_ON_HOST:
        return
    evidence, ranks = (
        "some ranks or microbatches have more work than others",
        list(trials.graph.ranks),
    )
    if has_late:
        where = "on the GPU" if on_gpu else "on the host"
        evidence = f"a different rank is late in each step, by {_mean_text(lateness)} {where}"
        ranks = trials.ranks_by(lateness.sum(axis=1))
    share, other = (spread, removed) if on_gpu else (removed, spread)
    yield Cause("uneven_work", ranks, share, evidence, on_gpu, other)


def _stage_imbalance(trials: Trials) -> Iterator[Cause]:
    what_if, base = trials.what_if, trials.base
    totals, computes = (
        what_if.stage_totals(base.compute + base.host),
        what_if.stage_totals(base.compute),
    )
    is_long = totals > (totals.mean() + totals.max()) / 2
    if is_long.all() or not is_long.any() or totals.max() < _LONG_STAGE * totals[~is_long].mean():
        return
    long_ns, usual_ns = totals[is_long].mean(), totals[~is_long].mean()
    on_gpu = bool(computes[is_long].mean() - computes[~is_long].mean() > (long_ns - usual_ns) / 2)
    spread = trials.saving(what_if.with_stages_at(base, np.mean))
    cut = what_if.with_stages_at(base, lambda own: np.where(is_long, own[~is_long].mean(), own))
    if not on_gpu:
        kept = 1 - is_long * (totals - usual_ns) / what_if.stage_totals(base.host).clip(min=1)
        cut = base._replace(host=base.host * kept.clip(0, 1)[what_if.stage[trials.graph.owner]])
    share, other = (spread, trials.saving(cut)) if on_gpu else (trials.saving(cut), spread)
    is_chosen = is_long[what_if.stage]
    # One short stage is usual, since the first computes no gradient of its input.
    least = LEAST_ON_GPU if on_gpu and is_long.mean() <= 0.5 else _LEAST_OF_STAGES
    if share >= least + (0 if on_gpu else trials.excuses[is_chosen].mean()):
        stages = ranks_text(np.flatnonzero(is_long).tolist(), "stage")
        evidence = (
            f"each step has {duration_text(long_ns)} of work in {stages} "
            f"(of 0-{len(totals) - 1}), and {duration_text(usual_ns)} in the others"
        )
        ranks = trials.ranks_by(totals[what_if.stage] * is_chosen)
        yield Cause("stage_imbalance", ranks, share, evidence, on_gpu, other)


def _gc(trials: Trials) -> Iterator[Cause]:
    base, times = trials.base, trials.what_if.totals(trials.base.gc)
    is_long = times > LATE * trials.step_ns
    steps = np.count_nonzero(is_long.any(axis=0))
    if not steps or (share := trials.saving(base._replace(gc=base.gc * 0))) < LEAST_ON_GPU:
        return
    ranks, each = (
        trials.ranks_by((times * is_long).sum(axis=1)),
        duration_text(times[is_long].mean()),
    )
    evidence = f"collections of {each} held up {steps} of {trials.graph.steps} sampled steps"
    if len(ranks) > 1 and is_long.sum() / steps <= 0.75 * len(ranks):
        evidence += ", on different ranks at different times"
    yield Cause("gc", ranks, share, evidence)


def _slow_link(trials: Trials) -> Iterator[Cause]:
    graph, base, channel = trials.graph, trials.base, trials.what_if.channel
    own, usual = trials.what_if.usual_transfers(base.transfer)
    own_ns, usual_ns = (np.bincount(channel, times) / graph.steps for times in (own, usual))
    is_slow = (own_ns >= _SLOW_LINK * usual_ns) & (own_ns - usual_ns > LATE * trials.step_ns)
    if not is_slow.any():
        return
    fixed = np.where(is_slow[channel], np.minimum(base.transfer, usual), base.transfer)
    if (share := trials.saving(base._replace(transfer=fixed))) < _least(bool(base.compute.any())):
        return
    excess_ns, weights = (own_ns - usual_ns) * is_slow, np.zeros(len(graph.ranks))
    np.maximum.at(weights, graph.owner[graph.members], excess_ns[graph.channel[graph.members]])
    worst = excess_ns.argmax()
    example = graph.examples[np.where(channel == worst, own - usual, -1).argmax()]
    name = "sends" if graph.rows["peer"][example] >= 0 else graph.rows["name"][example]
    between = ranks_text(trials.ranks_by(weights == excess_ns[worst]))
    evidence = (
        f"transfers between {between} ({name}) take "
        f"{own_ns[worst] / max(usual_ns[worst], 1):,.1f}x as long as their like elsewhere"
    )
    yield Cause("slow_link", trials.ranks_by(weights), share, evidence)


def _bubble(trials: Trials) -> Iterator[Cause]:
    """While the pipeline fills and drains, a stage idles for one microbatch of each other."""
    base, stages = trials.base, int(trials.what_if.stage.max()) + 1
    microbatches = _microbatches(trials) if stages > 1 else 0
    if not microbatches or (stages - 1) / (microbatches + stages - 1) <= _LEAST_BUBBLE:
        return
    work_ns = float(trials.what_if.totals(base.own).mean())
    # Other schedules fill the bubble, so it is no more than the time that a replay leaves.
    left_ns = trials.replay(base._replace(transfer=base.transfer * 0)) - work_ns
    bubble_ns = min(work_ns * (stages - 1) / microbatches, left_ns)
    wanted, whole_ns = _MICROBATCHES_A_STAGE * stages, max(trials.base_ns, 1)
    saved_ns = min(bubble_ns * (1 - microbatches / wanted), whole_ns - trials.floor_ns)
    if (share := round(saved_ns / whole_ns, 4)) >= _LEAST_ON_HOST:
        evidence = (
            f"{stages} even stages with {microbatches} microbatch{'es' * (microbatches > 1)} idle "
            f"for {bubble_ns / whole_ns:.0%} of each step; the saving is for the same batch in "
            f"{wanted}"
        )
        yield Cause("pipeline_bubble", list(trials.graph.ranks), share, evidence)


def _microbatches(trials: Trials) -> int:
    """The first stage's sends in a step. Several with no work between them are one."""
    graph, rank = trials.graph, int(trials.what_if.stage.argmin())
    rows = np.arange(*graph.firsts[rank : rank + 2]).reshape(graph.steps, -1)
    if not len(sends := np.flatnonzero(graph.is_named("send")[rows[0]])):
        return 0
    work = np.append(0, np.median(trials.base.own[rows], axis=0).cumsum())
    between = np.diff(work[sends])
    return 1 + int(np.count_nonzero(between > 0.1 * between.sum() / max(len(between), 1)))
