"""Matching and verdicts, on made-up ranks with no process and no clock."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kinestream.stream.analysis.incidents.tracker import IncidentTracker
from kinestream.stream.analysis.ranks.job import Job
from kinestream.stream.model.digest import CollectiveCall, Digest, Order
from kinestream.stream.model.extent import CPU
from kinestream.stream.model.losses import Loss
from kinestream.stream.model.metadata import encode_metadata
from kinestream.stream.model.process import Process
from kinestream.stream.model.tally import tally_of

from tests.activities import MS, SECOND, Driver, annotation, kernel
from tests.late_stacks import ITS_LINE, SLOW, LateStacks

NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


class Cluster:
    """Each rank is on a host of its own, whose clock is off by its offset."""

    def __init__(self, offsets=(0, 0, 0, 0), numbered=False, seed=0):
        self.offsets, self.numbered, self.random = offsets, numbered, random.Random(seed)
        self.drivers = [
            Driver(Process(1, f"host{rank}", rank=rank, world_size=len(offsets)))
            for rank in range(len(offsets))
        ]
        self.answers, self.now, self.count = IncidentTracker(), 10**6 * SECOND, 0

    def step(self, slow=None, lost=None, stream=20):
        self.count += 1
        work = [self.random.randint(95, 105) * MS for _ in self.drivers]
        if slow is not None:
            work[slow] += 60 * MS
        began, self.now = self.now, self.now + max(work) + 5 * MS
        numbers = {"Process Group Name": "0", "Group size": len(work), "Seq": self.count}
        for rank in self.random.sample(range(len(work)), len(work)):
            start, end = (time + self.offsets[rank] for time in (began, self.now))
            metadata = encode_metadata(numbers) if self.numbered else b""
            rows = [
                annotation("prepare", start, start + work[rank]),
                kernel(NCCL, start + work[rank], end, tid=stream, metadata=metadata),
            ]
            losses = (Loss("cupti", "no_buffer_space", 1, start, end),) * (rank == lost)
            rows = rows[:1] if rank == lost else rows
            self.answers.add(self.drivers[rank].ship(end, *rows, losses=losses))

    def run(self, steps, **how):
        for _ in range(steps):
            self.step(**how)
        return [one.rank for one in self.job.stragglers]

    @property
    def job(self):
        return self.answers.jobs[""]


OFFSETS = st.lists(st.integers(-3600 * SECOND, 3600 * SECOND), min_size=4, max_size=4)


@given(OFFSETS, st.booleans(), st.sampled_from([None, 0, 3]), st.integers(0, 99))
@settings(max_examples=15)
def test_the_verdict_does_not_depend_on_the_clocks(offsets, numbered, slow, seed):
    skewed, agreeing = Cluster(offsets, numbered, seed), Cluster(numbered=numbered, seed=seed)
    assert skewed.run(40, slow=slow) == agreeing.run(40, slow=slow) == [slow] * (slow is not None)
    assert skewed.job.stragglers == agreeing.job.stragglers
    for one in skewed.job.stragglers:
        assert (one.inferred, one.instead) == (not numbered, "annotation prepare")
        assert one.share == pytest.approx(60 / 165, abs=0.08)


def test_a_longer_start_up_is_not_what_a_straggler_does_instead():
    cluster = Cluster()
    cluster.run(40, slow=1)
    started = tally_of({"python:": 30 * SECOND})
    tables = {("startup", CPU): tally_of({"begun": 1}), ("idle", 0): started}
    tables["startup_idle", 0] = started
    cluster.job.add(cluster.drivers[1].process, Digest(cluster.now, cluster.now, tables))
    assert cluster.run(20, slow=1) == [1]
    assert cluster.job.stragglers[0].instead == "annotation prepare"


def test_after_a_drop_there_is_no_verdict_until_the_ranks_are_in_step_again():
    cluster = Cluster((0, 7 * SECOND, -SECOND, 0))
    assert cluster.run(40, slow=1) == [1]
    cluster.step(slow=1, lost=3)
    assert [] in [cluster.run(1, slow=1) for _ in range(10)]
    assert cluster.run(40, slow=1) == [1]
    assert cluster.job.ranks[1].waited_ns == 0  # so no pair was a false one


def test_sequence_numbers_carry_a_verdict_through_a_drop():
    cluster = Cluster(numbered=True)
    cluster.run(40, slow=1), cluster.step(slow=1, lost=3)
    assert cluster.run(10, slow=1) == [1] and cluster.job.inferred == 0


@pytest.mark.parametrize("kernels_of_a_call", [1, 2])
def test_numbers_that_come_again_are_all_matched_though_read_rank_by_rank(kernels_of_a_call):
    job = Job()
    for rank, wait_ns in enumerate([50 * MS, 0]):
        ends = enumerate(range(SECOND, 13 * SECOND, 100 * MS))
        calls = [
            CollectiveCall("0", 2, at % 12, "allreduce", end - MS - wait_ns, end, Order.GIVEN)
            for at, end in ends
            for _ in range(kernels_of_a_call)
        ]
        job.add(Process(rank, rank=rank, world_size=2), Digest(0, 13 * SECOND, collectives=calls))
    (late,) = job.judge(at_once=True)
    assert (job.matched, late.rank, late.share) == (120, 1, pytest.approx(0.5, abs=0.02))


def test_several_unnamed_groups_get_no_verdict():
    cluster = Cluster()
    for number in range(60):
        cluster.step(slow=1, stream=20 + number % 2)
    assert not cluster.job.stragglers and not cluster.job.is_in_step


def test_one_late_arrival_and_taking_turns_make_no_straggler():
    cluster = Cluster()
    cluster.run(1, slow=2)
    assert cluster.run(30) == []
    for number in range(80):
        assert cluster.run(1, slow=number % 4) == []


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_verdict_has_its_line_whichever_rank_ends_first(order):
    ranks = LateStacks().steps(30)
    for rank in order:
        ranks.send_stacks(rank, final=True)
    assert [(one.rank, one.details["line"]) for one in ranks.said] == [(SLOW, ITS_LINE)]
    assert [one.line for one in ranks.job.stragglers] == [ITS_LINE]


@pytest.mark.parametrize("marked", [True, False])
def test_a_straggler_has_its_line_though_the_others_gpus_are_never_idle(marked):
    ranks = LateStacks().steps(30, on_gpu=True, marked=marked)
    for rank in range(3):
        ranks.send_stacks(rank)
    ranks.steps(8, on_gpu=True, marked=marked)
    assert [one.details["line"] for one in ranks.said] == [ITS_LINE]


def test_a_line_is_compared_only_with_ranks_whose_stacks_have_come():
    ranks = LateStacks().steps(30)
    ranks.send_stacks(SLOW), ranks.steps(8)
    assert not ranks.said and ranks.job.has_suspect
    ranks.send_stacks(0), ranks.steps(8)
    assert [one.details["line"] for one in ranks.said] == [ITS_LINE]


def test_a_verdict_does_not_wait_long_for_its_line_and_gains_it_later():
    ranks = LateStacks().steps(40)
    ranks.idle(6)
    assert [one.details["line"] for one in ranks.said] == [""]
    for rank in range(3):
        ranks.send_stacks(rank)
    ranks.idle(2)
    assert [one.line for one in ranks.job.stragglers] == [ITS_LINE] and len(ranks.said) == 1
