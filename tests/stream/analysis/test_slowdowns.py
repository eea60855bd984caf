"""A sustained slowdown is found, with its start, its end and its cause, and nothing else is."""

import random

import pytest
from kinestream.stream.analysis.incidents.slowdowns import SlowdownDetector
from kinestream.stream.model.digest import Digest, Step
from kinestream.stream.model.extent import CPU
from kinestream.stream.model.tally import tally_of

from tests.activities import MS, SECOND

TRAINING = "autograd::engine::evaluate_function: MmBackward0"


def incidents(*phases, noise=0.05, seed=0, digest_ns=SECOND // 2):
    """Each phase is a count of steps, their milliseconds, and where those over 54 go."""
    detector, chance, found = SlowdownDetector(), random.Random(seed), []
    now = number = 0
    digest, uses = Digest(0, 0), {}
    for count, milliseconds, *more in phases:
        cause, op = (*more, *("data_loading:", TRAINING)[len(more) :])
        for _ in range(count):
            length = round(milliseconds * MS * chance.lognormvariate(0, noise))
            number, now = number + 1, now + length
            digest.steps.append(Step(number, now - length, now, {}, False))
            for key, ns in (("python:", min(length, 54 * MS)), (cause, max(length - 54 * MS, 0))):
                uses[key] = uses.get(key, 0) + ns
            if now > digest.start_ns + digest_ns:
                digest.tables = {("idle", 0): tally_of(uses), ("cpu_ops", CPU): tally_of({op: 1})}
                digest.end_ns = now
                found += detector.check(digest, is_final=False)
                digest, uses = Digest(now, now), {}
    return [*found, *detector.check(digest, is_final=True)]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("digest_ns", [SECOND // 2, 4 * SECOND])
def test_eight_slow_seconds_have_a_start_an_end_and_a_cause(seed, digest_ns):
    began, ended = incidents((150, 54), (55, 145), (150, 54), seed=seed, digest_ns=digest_ns)
    assert (began.type, ended.type) == ("slowdown", "slowdown_ended")
    assert began.start_ns == ended.start_ns and began.end_ns <= ended.end_ns
    told = ended.details
    assert (told["step"], told["steps"], told["cause"]) == (151, 55, "data_loading")
    assert ended.end_ns - ended.start_ns == pytest.approx(55 * 145 * MS, rel=0.03)
    assert told["grew_ns"] == pytest.approx(91 * MS, rel=0.1)


def test_one_that_lasts_to_the_end_of_the_run_ends_with_it_and_long_steps_count_too():
    found = incidents((40, 2000), (30, 2800))
    assert [(one.type, one.details["step"]) for one in found] == [
        ("slowdown", 41),
        ("slowdown_ended", 41),
    ]


@pytest.mark.parametrize(
    ("phases", "noise"),
    [
        *(([(4000, 54)], noise) for noise in (0.05, 0.3, 0.8)),
        ([(30, 400), (60, 120), (600, 54)], 0.05),  # warm-up
        ([(300, 54), (1, 9000), (1, 4000)] * 4, 0.05),  # an evaluation and a checkpoint
        ([(300, 54), (200, 20)] * 4, 0.05),  # an evaluation with fast steps of its own
        ([(300, 54), (60, 145, "op:aten::mm", "aten::mm")] * 4, 0.05),  # with no backward pass
        ([(300, 54), (60, 145, "annotation:run_validation")] * 4, 0.05),
        ([(300, 54), (15, 145), (300, 54)], 0.05),  # too short
        ([(300, 54), (300, 60)], 0.05),  # too little
    ],
)
def test_noise_warm_up_and_evaluation_raise_none(phases, noise):
    assert not [one for seed in range(3) for one in incidents(*phases, noise=noise, seed=seed)]


def test_phase_that_nothing_explains_is_raised_only_until_it_proves_regular():
    regular = incidents(*[(300, 54), (60, 145)] * 5)
    irregular = incidents(*(phase for gap in (300, 700, 450) for phase in [(gap, 54), (60, 145)]))
    assert [one.details["step"] for one in regular if one.type == "slowdown"] == [301]
    assert len(irregular) == 6


def test_regular_phase_that_does_not_end_and_a_slow_creep_are_raised():
    stuck = incidents(*[(300, 54), (60, 145)] * 3, (600, 145))
    assert [one.details["step"] for one in stuck if one.type == "slowdown"] == [301, 1021]
    creeping = incidents(*((500, 54 + at) for at in range(60)))
    assert creeping[-1].type == "slowdown_ended" and creeping[-1].details["cause"] == "data_loading"
