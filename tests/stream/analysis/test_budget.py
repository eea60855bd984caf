"""The budget's plans and the cost's estimate, for made-up jobs."""

import random

import numpy as np
import pytest
from kinestream.stream.analysis.budget.cost import COVERAGE, OVERHEAD, Cost, StepExperiment
from kinestream.stream.analysis.budget.plans import LEAST_PROBABILITY, Budget
from kinestream.stream.model.digest import Digest, Step
from kinestream.stream.model.extent import CPU
from kinestream.stream.model.rows import Rows
from kinestream.stream.model.sampling import stretch_rows, stretches_in

from tests.activities import MS, SECOND, Driver, kernel, span

PERIOD = SECOND // 2


def live(budget, seconds, slowdown=0.25, step_ns=5 * MS, is_behind=False, forced=None):
    """Run a job that all its ops make slower by `slowdown`. Returns how much slower it was."""
    spent = own = 0
    for _ in range(2 * seconds):
        share = forced or budget.plan.probability
        own_ns = PERIOD / (1 + share * slowdown)
        steps = [Step(1, 0, step_ns, {}, False)] * max(PERIOD // step_ns, 1) if step_ns else []
        cost = Cost(PERIOD, PERIOD - own_ns, 0, own_ns * slowdown, 1, share)
        budget.update(cost, steps, "step" * bool(step_ns), is_behind)
        spent, own = spent + cost.ops_ns, own + own_ns
    return spent / own


@pytest.mark.parametrize("share", [0.001, 0.01, 0.05])
@pytest.mark.parametrize("step_ns", [0, 5 * MS, SECOND])
def test_cost_settles_just_under_the_budget(share, step_ns):
    budget = Budget(share)
    live(budget, round(2 / share), step_ns=step_ns)
    assert 0.85 * share < live(budget, 60, step_ns=step_ns) <= share
    assert budget.plan.by_step == (step_ns == 5 * MS)


def test_cheap_job_keeps_every_op_until_it_becomes_dense():
    budget = Budget(0.01)
    live(budget, 600, slowdown=0.005)
    assert budget.plan.probability == 1
    assert live(budget, 30) < 0.012


def test_first_steps_are_observed_whole():
    budget = Budget(0.01)
    live(budget, 1, slowdown=0.1, step_ns=SECOND)
    assert budget.plan.probability == 1
    live(budget, 2, slowdown=0.1, step_ns=SECOND)
    assert budget.plan.probability < 0.1


def test_slow_steps_are_observed_until_they_have_cost_too_much_and_it_is_paid_back():
    budget = Budget(0.01)
    live(budget, 60)
    usual = budget.plan
    assert usual.observes_slow and usual.overdue_ns == 25 * MS
    live(budget, 5, forced=1)
    assert not budget.plan.observes_slow and budget.plan.probability < 0.6 * usual.probability
    live(budget, 300)
    assert budget.plan == usual


def test_agent_that_is_behind_lowers_the_coverage_until_it_has_caught_up():
    budget = Budget(1.0)
    live(budget, 5)
    assert budget.plan.probability == 1
    live(budget, 10, is_behind=True)
    assert budget.plan.probability == LEAST_PROBABILITY and not budget.plan.observes_slow
    live(budget, 30)
    assert budget.plan.probability == 1


def overhead(kernel_ns):
    """Of a job that runs ten ops and one launch in every 100 us."""
    driver, starts = Driver(), np.arange(0, PERIOD, 10_000)
    for at in range(PERIOD, 6 * SECOND, PERIOD):
        launches = at + starts[::10]
        rows = [span("op", at + starts, at + starts + 5000)]
        if kernel_ns:
            queued = launches + 50 * MS * (kernel_ns >= 100_000)
            rows.append(kernel("k", queued, queued + kernel_ns, launches))
        driver.ship(at + PERIOD, *rows, timed_ops=(1000, 50_000))
    readings = driver.digests[-1].readings
    assert readings[COVERAGE, CPU] == 1
    return readings[OVERHEAD, CPU]


def test_work_on_the_host_costs_nothing_while_the_gpu_has_work_queued():
    assert overhead(60_000) == pytest.approx(overhead(0), rel=0.02) and overhead(0) > 0.01
    assert overhead(100_000) < overhead(0) / 20


@pytest.mark.parametrize(("noise", "expected"), [(0.01, 2.0), (3.0, 1.0)])
def test_observed_steps_correct_the_model_as_far_as_they_are_clear(noise, expected):
    dice, steps, at = random.Random(0), [], 1
    chances = np.array([0, 0, 0, 0.25] * 12)
    for chance in chances:
        duration_ns = round(MS * (1.25 if chance else 1) * dice.lognormvariate(0, noise))
        steps.append(Step(1, at, at := at + duration_ns, {}, False))
    starts, ends = (np.array([step[end] for step in steps]) for end in (1, 2))
    stretches = stretches_in(Rows.concat([stretch_rows(1, starts, ends, chances, chances < 0)]))
    experiment = StepExperiment()
    experiment.add(stretches, Digest(0, at, steps=steps))
    assert experiment.corrected(1.0, host_share=0.1) == pytest.approx(expected, abs=0.25)
