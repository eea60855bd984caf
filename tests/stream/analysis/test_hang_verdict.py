"""The verdict on a hang, against a model of a job with a planted fault."""

import msgspec
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from kinestream.sources.files.dump_calls import calls_in
from kinestream.sources.files.dump_files import Dump
from kinestream.stream.analysis.stops.habits import Habits
from kinestream.stream.analysis.stops.hang_verdict import hang_verdict
from kinestream.stream.model.calls import IssuedCall, Members, RankCalls

from tests.stuck_jobs import StuckJob

shapes = st.tuples(st.sampled_from([1, 2, 4]), st.integers(1, 3), st.sampled_from([1, 2, 4]))
jobs = st.builds(
    lambda shape, lead: StuckJob(*shape, lead),
    shapes.filter(lambda shape: shape[0] * shape[1] * shape[2] > 2),
    st.sampled_from([0, 1, 3, 40]),
)
shares = st.floats(0, 0.99)
some = settings(max_examples=80)


def verdict_on(job, only_active=False):
    dumps = {
        rank: msgspec.convert(dump, Dump, str_keys=True)
        for rank, dump in job.dumps(only_active).items()
    }
    return hang_verdict(calls_in(dumps, job.size), job.size)


@given(jobs, st.booleans())
def test_a_job_that_has_finished_has_no_verdict(job, only_active):
    verdict = verdict_on(job, only_active)
    assert not (verdict.culprits or verdict.text)


@some
@given(jobs, st.integers(0, 47), shares, st.booleans())
def test_a_rank_that_stops_is_the_one_culprit(job, rank, share, only_active):
    rank %= job.size
    del job.programs[rank][job.place(rank, share) :]
    assert verdict_on(job, only_active).culprits == (rank,)


@given(jobs, st.integers(0, 47), st.integers(1, 47))
def test_two_ranks_that_stop_between_steps_are_both_named(job, rank, apart):
    ranks = sorted({rank % job.size, (rank + apart) % job.size})
    for own in ranks:
        del job.programs[own][job.place(own, 0.99) :]
    assert list(verdict_on(job).culprits) == ranks


@some
@given(jobs, st.integers(0, 47), shares)
def test_a_rank_that_skips_a_collective_is_named_though_it_is_ahead(job, rank, share):
    rank %= job.size
    assume(job.programs[rank].pop(job.place(rank, share)).peer < 0)
    verdict = verdict_on(job)
    assert verdict.culprits == (rank,) or (not verdict.culprits and rank in verdict.suspects)


@some
@given(jobs, st.integers(0, 47), shares)
def test_a_rank_with_a_wrong_size_is_named_even_in_a_pair(job, rank, share):
    program = job.programs[rank := rank % job.size]
    at = job.place(rank, share)
    program[at] = program[at]._replace(elements=1000)
    verdict = verdict_on(job)
    assert (verdict.fault, verdict.culprits) == ("size", (rank,)) and "1,000" in verdict.text


def in_call(name, *done, channel="world", size=4, number=55):
    calls = [
        IssuedCall(channel, number - len(done) + at, name, n, n, True) for at, n in enumerate(done)
    ]
    calls.append(IssuedCall(channel, number, name, size, size))
    return RankCalls(calls, {channel: number}, {channel: Members(4)})


def said(ranks, **more):
    return hang_verdict(dict(enumerate(ranks)), 4, **more).sentence(lambda _: "is at `f` (a.py:3)")


def test_each_fault_has_its_sentence():
    usual = in_call("allreduce")
    assert (
        said([usual, usual, in_call("allgather"), usual])
        == "rank 2 is in all_gather, while 0, 1 and 3 are in all_reduce #55"
    )
    assert (
        said([usual, usual, in_call("allreduce", size=8), usual])
        == "rank 2 sends 8 elements and the others 4, in all_reduce #55"
    )
    waiting = "ranks 0, 1 and 2 are in all_reduce #55; rank 3 never came, and is at `f` (a.py:3)"
    assert said([usual] * 3) == said([usual] * 4, gone={3}) == waiting
    assert said([usual] * 4).endswith("have all come to all_reduce #55, and it does not end")


def test_nobody_is_blamed_for_a_tie_or_for_a_rank_that_is_not_seen():
    tie = hang_verdict(dict(enumerate([in_call("allreduce"), in_call("allgather")] * 2)), 4)
    assert (tie.culprits, tie.suspects) == ((), (0, 1, 2, 3))
    hidden = hang_verdict(dict.fromkeys((0, 1), in_call("allreduce")), 4, unseen={2, 3})
    assert not hidden.culprits and "waits for ranks 2 and 3" in hidden.text


def test_buckets_that_gloos_threads_began_in_another_order_are_no_wrong_size():
    usual, swapped = (in_call("allreduce", a, channel="gloo", size=b) for a, b in [(4, 8), (8, 4)])
    assert hang_verdict(dict(enumerate([usual, swapped, usual])), 4).culprits == (3,)


@pytest.mark.parametrize(
    ("order", "has_left"),
    [
        ("abbc" * 20, False),
        ("abbc" * 20 + "abca", True),
        (("ab" * 9 + "c") * 3, False),
        ("", False),
    ],
)
def test_a_rank_leaves_its_order_only_by_what_it_never_did_before(order, has_left):
    habits = Habits()
    for name in order:
        habits.add(IssuedCall("", 0, name))
    assert habits.has_left_its_order == has_left
