"""One crash for a job, from the made-up endings of its ranks."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kinestream.stream.analysis.incidents.tracker import IncidentTracker
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.calls import IssuedCall, Members, RankCalls
from kinestream.stream.model.digest import Digest
from kinestream.stream.model.ending import Ending
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import NO_ROWS

from tests.activities import MS, SECOND

HOW = {
    "raises": {"cause": "exception", "exception": "ValueError: bad"},
    "loses": {"cause": "exception", "exception": "Connection closed", "waited": "lost_peer"},
    "times_out": {"cause": "exception", "exception": "Timed out", "waited": "timeout"},
    "term": {"cause": "preempted", "signal": "SIGTERM"},
    "ctrl_c": {"cause": "interrupted"},
    "kill": {"cause": "killed", "signal": "SIGKILL"},
    "unknown": {"cause": "killed"},
    "abort": {"cause": "signal", "signal": "SIGABRT"},
}


def calls(number, is_done=False, **more):
    call = IssuedCall("world", number, "allreduce", 4, 16, is_done)
    return RankCalls([call], {"world": number}, {"world": Members(1 << 16)}, **more)


class Job:
    def __init__(self):
        self.tracker, self.told, self.now, self._pids = IncidentTracker(), [], 0, itertools.count(1)

    def launch(self, size, seen=None):
        self.now += SECOND
        self.ranks = {
            rank: Process(next(self._pids), rank=rank, world_size=size, started_ns=self.now)
            for rank in (range(size) if seen is None else seen)
        }
        for rank in self.ranks:
            self.say(rank)
        return self

    def say(self, rank, final=False, **more):
        digest = Digest(self.now - SECOND, self.now, **more)
        batch = Batch(self.ranks[rank], NO_ROWS, self.now, final=final, digest=digest)
        self.told += self.tracker.add(batch)

    def end(self, rank, how, after_ms=0, **more):
        ending = how and Ending(at_ns=self.now + after_ms * MS, **HOW[how])
        self.say(rank, final=True, ending=ending, **more)

    @property
    def culprits(self):
        return [crash.details["culprits"] for crash in self.told]


@pytest.mark.parametrize(
    ("endings", "culprits", "cause"),
    [
        ("loses 0, raises 400, term 900", [1], "exception"),
        ("raises 0, raises 3000, term 900", [0, 1], "exception"),
        ("loses 50, kill 0, kill 30000", [1], "killed"),
        ("loses 50, unknown 0, term 700", [1], "killed"),
        ("term 20, unknown 0, term 40", [], "preempted"),
        ("term 0, loses 60, kill 30000", [], "preempted"),
        ("ctrl_c 0, kill 10, kill 10", [], "interrupted"),
        ("loses 0, unknown 900, term 900", [], "exception"),
        ("kill 0, kill 30, kill 60", [], "killed"),
        ("abort 0, abort 30, abort 60", [], "signal"),
    ],
)
def test_the_culprit_does_not_depend_on_the_order_of_arrival(endings, culprits, cause):
    for order in itertools.permutations(enumerate(endings.split(", "))):
        job = Job().launch(3)
        for rank, ending in order:
            job.end(rank, ending.split()[0], int(ending.split()[1]))
        assert job.culprits == [culprits] and job.told[0].details["cause"] == cause


@given(st.lists(st.tuples(st.sampled_from([None, *HOW]), st.integers(0, 5000)), min_size=2))
def test_any_endings_give_one_crash_that_blames_no_victim(endings):
    job = Job().launch(len(endings))
    for rank, (how, after_ms) in enumerate(endings):
        job.end(rank, how, after_ms)
    assert len(job.told) == any(how for how, _ in endings)
    blamed = {endings[rank][0] for culprits in job.culprits for rank in culprits}
    assert blamed <= {"raises", "kill", "unknown", "abort"}


def test_a_job_with_no_launcher_is_told_of_once_though_its_victims_die_much_later():
    job = Job().launch(3)
    job.end(1, "kill")
    for _ in range(600):
        job.now += SECOND
        job.say(0, calls=calls(9)), job.say(2, calls=calls(9))
        assert job.told or job.now < 8 * SECOND
    job.end(0, "abort", calls=calls(9)), job.end(2, "term")
    assert job.culprits == [[1]]


def test_each_restart_has_its_own_crash_and_only_its_own_ranks():
    job = Job().launch(4)
    for rank in range(3):  # the host of the last is not heard again
        job.end(rank, "loses")
    job.launch(2)
    assert job.culprits == [[]]
    job.now += 5000 * SECOND
    job.end(0, "term", 500), job.end(1, "kill")
    job.launch(2)
    assert job.culprits == [[], [1]] and 2 not in job.told[1].details["victims"]


def test_ranks_that_fail_before_the_next_is_heard_of_are_one_crash():
    job = Job()
    for rank in range(4):
        job.launch(4, seen=[rank]).end(rank, "raises")
    assert job.culprits == [[0]]


def test_a_rank_that_leaves_early_is_named():
    job = Job().launch(2)
    job.end(1, None, calls=calls(8, is_done=True)), job.end(0, "loses", calls=calls(9))
    assert job.culprits == [[1]] and job.told[0].text.startswith("rank 1 had ended, while")


def test_an_abort_in_nccl_is_blamed_only_where_all_ranks_are_seen():
    for seen, culprits in (([0, 1], []), ([0, 1, 2], [0])):
        job = Job().launch(3, seen)
        for rank in seen:
            job.end(rank, "term" if rank else "abort", 500 * rank, calls=calls(9))
        assert job.culprits == [culprits]


def test_a_new_size_some_calls_ago_explains_no_abort():
    for number, culprit in ((9, 1), (3, 0)):
        job, odd = Job().launch(2), IssuedCall("world", number, "allreduce", 8, 32)
        job.end(0, "abort"), job.end(1, "loses", 5, calls=calls(9, odd_size=odd))
        assert job.culprits == [[culprit]]


def test_a_launcher_with_a_rank_in_its_environment_is_not_taken_for_that_rank():
    job = Job().launch(4, seen=[1, 2, 3])
    job.ranks[1].helper = True
    job.say(1)
    for rank in (2, 3):
        job.say(rank, calls=calls(9))
    for rank in (2, 3):
        job.end(rank, "times_out", calls=calls(9))
    assert job.culprits == [[]]


def test_a_launchers_sigterm_is_no_preemption_though_the_culprit_is_heard_of_late():
    job = Job().launch(3)
    job.end(0, "term")
    for _ in range(8):
        job.now += SECOND
        job.say(1)
    job.end(1, "term", -8000), job.end(2, "raises", -12000)
    assert job.culprits == [[2]]
