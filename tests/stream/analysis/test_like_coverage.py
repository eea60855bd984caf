"""A change in what we cost raises no incident, and hides none. Causes are planted."""

import random

import numpy as np
import pytest
from kinestream.stream.analysis.budget.step_coverage import StepCoverage
from kinestream.stream.analysis.incidents.slow.step_times import StepTimes
from kinestream.stream.analysis.incidents.slow.workload import Workload
from kinestream.stream.analysis.incidents.slowdowns import SlowdownDetector
from kinestream.stream.analysis.incidents.tracker import IncidentTracker
from kinestream.stream.analysis.stops.hang_verdict import hang_verdict
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.digest import CollectiveCall, Digest, Order, Step
from kinestream.stream.model.extent import CPU
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import NO_ROWS, Rows
from kinestream.stream.model.sampling import stretch_rows, stretches_in
from kinestream.stream.model.tally import tally_of
from kinestream.stream.wire.nats.packed_digests import pack_digest, unpack_digest
from kinestream.stream.wire.store.summaries import steps_from, stored_steps

from tests.activities import MS, SECOND, Driver, annotation, span

COST = 1.4
EVERY_OP, SOME_STEPS, SLICES, SHAPES = "every op", "some steps", "slices", "shapes"


def stretches(*periods):
    starts, ends, chances = np.array(periods).T
    return stretch_rows(1, (starts * MS).astype(int), (ends * MS).astype(int), chances, ends < 0)


def steps_of(*phases, step_ms=20, noise=0.05, seed=0, cost=COST):
    """Each phase is its seconds, how it is observed, and how much slower the job itself is."""
    dice, now, steps = random.Random(seed), 0, []
    for seconds, how, *slower in phases:
        until = now + seconds * SECOND
        while now < until:
            by_chance = float(dice.random() < 0.04)
            coverage = {EVERY_OP: 1, SOME_STEPS: by_chance, SLICES: 0.03, SHAPES: None}[how]
            ours = 1.9 if coverage is None else 1 + (cost - 1) * coverage
            length = round(step_ms * MS * ours * [*slower, 1][0] * dice.lognormvariate(0, noise))
            steps.append(Step(len(steps) + 1, now, now := now + length, {}, False, 0, coverage))
    return steps


def slowdowns(*phases, **how):
    """As a hub finds them, each as its type and the second at which it began or ended."""
    detector, found, steps = SlowdownDetector(), [], steps_of(*phases, **how)
    for at in range(0, len(steps), 10):
        own = steps[at : at + 10]
        digest = Digest(own[0].start_ns, own[-1].end_ns, steps=own)
        found += detector.check(unpack_digest(pack_digest(digest)), is_final=False)
    return found


def test_a_steps_coverage_is_what_was_chosen_for_it_and_not_what_its_slowness_drew():
    coverage = StepCoverage()
    by_step = (100, 200.1, 0), (200.1, 300.1, 0.5), (300.1, 450, 0), (450, 9000, 1)
    in_slices = (9000, 9075, 0), (9075, 9100, 0.25), (9100, 9500, 1)
    coverage.add(stretches_in(stretches(*by_step, *in_slices)))
    steps = (0, 100), (100, 200), (200, 300), (300, 9000), (9000, 9500)
    assert [coverage.of(start * MS, end * MS) for start, end in steps] == [1, 0, 1, 0, 0.25]


def test_the_store_and_a_hub_keep_each_steps_coverage():
    steps = steps_of((1, EVERY_OP), (1, SOME_STEPS), (1, SLICES), (1, SHAPES))
    assert steps_from(stored_steps(steps)) == steps
    assert unpack_digest(pack_digest(Digest(0, 1, steps=steps))).steps == steps


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("sampled", "step_ms"), [(SOME_STEPS, 20), (SLICES, 500)])
@pytest.mark.parametrize("capture", [EVERY_OP, SHAPES])
@pytest.mark.parametrize("first", [0, 60])
def test_the_first_minute_and_a_capture_are_no_slowdown(first, capture, sampled, step_ms, seed):
    phases = (first, EVERY_OP), (40, sampled), (30, capture), (30, sampled), (300, EVERY_OP)
    assert not slowdowns(*phases, step_ms=step_ms, seed=seed)
    assert not slowdowns(*phases, step_ms=step_ms, seed=seed, noise=0.4)


@pytest.mark.parametrize(
    ("sampled", "step_ms", "healthy_s"), [(SOME_STEPS, 20, 10), (SLICES, 500, 20)]
)
def test_slowdown_that_is_smaller_than_the_first_minutes_cost_is_found(sampled, step_ms, healthy_s):
    phases = (60, EVERY_OP), (healthy_s, sampled), (60, sampled, 1.35), (40, sampled)
    began, ended = slowdowns(*phases, step_ms=step_ms, noise=0.02)
    assert began.start_ns == pytest.approx((60 + healthy_s) * SECOND, abs=2 * SECOND)
    assert ended.end_ns - ended.start_ns == pytest.approx(60 * SECOND, rel=0.05)
    assert ended.details["usual_ns"] == pytest.approx(step_ms * MS, rel=0.04)
    assert ended.details["mean_ns"] == pytest.approx(1.35 * step_ms * MS, rel=0.04)


def test_slowdown_that_begins_with_the_sampling_is_found():
    (began,) = slowdowns((60, EVERY_OP), (60, SOME_STEPS, 1.45))
    assert 20 * MS <= began.details["usual_ns"] < 24 * MS  # less the least that we can have cost
    # A job that waits for its GPU has all its ops observed for free, until its host is too slow.
    (began,) = slowdowns((200, EVERY_OP), (60, SLICES, 1.4), cost=1, step_ms=500)
    assert began.start_ns == pytest.approx(200 * SECOND, abs=2 * SECOND)


def test_slowdown_lasts_through_a_capture_and_does_not_seem_cured_by_the_end_of_the_minute():
    slow = (20, SOME_STEPS, 1.5), (20, EVERY_OP, 1.5), (20, SOME_STEPS, 1.5)
    _, ended = slowdowns((60, EVERY_OP), (30, SOME_STEPS), *slow, (20, SOME_STEPS))
    assert ended.end_ns - ended.start_ns == pytest.approx(60 * SECOND, rel=0.05)
    assert ended.details["mean_ns"] == pytest.approx(30 * MS, rel=0.1)
    _, ended = slowdowns((30, EVERY_OP), (30, EVERY_OP, 1.4), (60, SLICES, 1.4), step_ms=500)
    assert (ended.start_ns, ended.end_ns) == pytest.approx((30 * SECOND, 60 * SECOND), rel=0.05)
    assert "may go on" in ended.text  # no value holds this doubt


def slow_steps(*phases):
    times, steps = StepTimes(1.25, Workload()), steps_of(*phases, step_ms=1000, noise=0.01)
    return [step.number for step in steps if times.judge(step, b"")[0].is_slow]


@pytest.mark.parametrize("first", [0, 60])
@pytest.mark.parametrize("how", [EVERY_OP, SHAPES])
def test_an_observed_step_is_slow_only_if_the_job_was(first, how):
    before = (first, EVERY_OP), (100, SLICES)
    assert not slow_steps(*before, (10, how), (100, SOME_STEPS))
    assert len(slow_steps(*before, (1, how, 2), (10, SLICES))) == 1


def test_slow_step_just_after_the_first_minute_is_not_hidden_by_it():
    assert len(slow_steps((60, EVERY_OP), (6, SLICES), (1, SLICES, 1.35), (5, SLICES))) == 1
    assert len(slow_steps((60, EVERY_OP), (100, SLICES), (1, EVERY_OP, 1.35))) == 1


def stragglers(coverages, slower=(1, 1, 1), has_bill=True):
    answers, now = IncidentTracker(), 0
    ranks = [Process(1, f"host{rank}", rank=rank, world_size=3) for rank in range(3)]
    for number in range(1, 100):
        own = [100 * MS * factor for factor in slower]
        work = [round(ns * (1 + 0.29 * share)) for ns, share in zip(own, coverages, strict=True)]
        began, now = now, now + max(work) + MS
        for rank, process in enumerate(ranks):
            call = CollectiveCall("", 3, number, "allreduce", began + work[rank], now, Order.GIVEN)
            step = Step(number, began, now, {}, False, 0, coverages[rank])
            digest = Digest(began, now, steps=[step], collectives=[call])
            if has_bill:
                cost_ns = round(29 * MS * coverages[rank])
                bill = {"overhead": cost_ns, "own": now - began - cost_ns}
                digest.tables["cost", CPU] = tally_of(bill)
            answers.add(Batch(process, NO_ROWS, now, digest=digest))
    return [incident.rank for incident in answers.incidents if incident.type == "straggler"]


@pytest.mark.parametrize("has_bill", [True, False])
def test_rank_is_no_straggler_for_being_observed_more(has_bill):
    assert stragglers((0, 1, 0), has_bill=has_bill) == []
    assert stragglers((0, 1, 0), (1, 2.2, 1), has_bill) == [1]
    for coverage in (0, 1):
        assert stragglers([coverage] * 3, (1, 1.2, 1), has_bill) == [1]


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_ranks_that_were_first_sampled_at_different_calls_do_not_seem_absent(backend):
    standings, calls = {}, 9
    for rank, first_sampled in enumerate((3, 6)):
        driver = Driver(Process(1, rank=rank, world_size=2))
        for at in range(calls):
            # Each call is asked for in one digest, and ends in the next.
            start, rows = (at + 1) * 1000, []
            if at and backend == "gloo":
                rows.append(annotation("gloo:all_reduce", (start - 5) * MS, (start + 5) * MS))
            if at < first_sampled:
                rows.append(span("c10d::allreduce_", (start + 990) * MS, (start + 991) * MS))
            else:
                rows.append(stretches((start, start + 1000, 0)).replace(probability=np.zeros(1)))
            driver.ship((start + 1000) * MS, Rows.concat(rows))
        standings[rank] = driver.ship(100_000 * MS).digest.calls
    assert not hang_verdict(standings, 2).culprits
