"""Why a parallel job is slow. The truth is a simulation of the same job with the fault removed."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kinestream.sinks.nats.packer import Packer
from kinestream.stream.analysis.incidents.tracker import IncidentTracker
from kinestream.stream.analysis.ranks.job import Job
from kinestream.stream.analysis.ranks.rank_usage import RankUsage
from kinestream.stream.analysis.ranks.replay.step_sample import Replayed
from kinestream.stream.analysis.ranks.usages import Usages
from kinestream.stream.columns.loops import Graph
from kinestream.stream.model.digest import Digest
from kinestream.stream.model.extent import CPU
from kinestream.stream.model.metadata import encode_metadata
from kinestream.stream.model.outline import NUMBERS, Outline, whole_steps
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.model.tally import tally_of
from kinestream.stream.model.verdict import Cause
from kinestream.stream.wire.nats.envelopes import decode_message
from kinestream.tools.bench.parallel_job import ParallelJob

from tests.activities import MS, SECOND, Driver, annotation, kernel

STEPS = 18


def batches_of(job, offsets=None, ranks=None, change=lambda rank, rows: rows):
    """Each rank is on a host of its own. They are in order of time."""
    found = []
    for rank in ranks or range(job.ranks):
        began = 10**6 * SECOND + (offsets[rank] if offsets else 0)
        driver = Driver(Process(1, f"host{rank}", rank=rank, world_size=job.ranks))
        rows = change(rank, job.activities(rank, began))
        rounds = (rows["end_ns"] - began) // (4 * SECOND)
        for at in range(last := rounds.max() + 1):
            own, final = rows.where(rounds == at), at == last - 1
            found.append((at, driver.ship(began + (at + 1) * 4 * SECOND, own, final=final)))
    return [batch for _, batch in sorted(found, key=lambda pair: pair[0])]


def judged(job, steps=STEPS, **how):
    job.run(steps)
    tracker = IncidentTracker()
    for batch in batches_of(job, **how):
        tracker.add(batch)
    summary = tracker.jobs[""].summary("")
    named = {told.rank for told in tracker.incidents if told.type == "straggler"}
    assert named == {late.rank for late in summary.stragglers}
    return summary


def on(job, ranks, value, otherwise=0):
    """A fault of these ranks."""
    values = np.where(np.isin(np.arange(job.ranks), ranks), value, otherwise)
    return lambda _, stage: values.reshape(job.stages, job.replicas, job.shards)[stage]


def by_turns(job, value):
    """A fault of another rank in each step."""
    return lambda step, stage: on(job, [random.Random(step).randrange(job.ranks)], value)(0, stage)


def lengths(job):
    dice = np.random.default_rng(0)
    drawn = dice.lognormal(-0.125, 0.5, (64, job.replicas, 1))
    return lambda step, _: drawn[step]


MESH = ParallelJob(stages=1, replicas=2, shards=2, microbatches=1, layers=3, forward_ns=100 * MS)
PIPELINE = ParallelJob(stages=4, replicas=2)
CUBE = ParallelJob(stages=2, replicas=2, shards=2, microbatches=8, layers=12, forward_ns=20 * MS)
WIDE = ParallelJob(stages=2, replicas=8, microbatches=8)
ALONE = ParallelJob(stages=4, replicas=1)
LONG_LAST = {"slowness": lambda _, stage: 1.6 if stage == 3 else 1}
# The healthy job, the fault, the rule, its ranks, and what differs in the job once it is fixed.
CASES = {
    "a slow GPU in a mesh": (MESH, {"slowness": on(MESH, [2], 1.5, 1)}, "straggler", [2], {}),
    "a slow host in a mesh": (MESH, {"delay_ns": on(MESH, [1], 90 * MS)}, "straggler", [1], {}),
    "a slow GPU in a stage": (
        PIPELINE,
        {"slowness": on(PIPELINE, [3], 2, 1)},
        "straggler",
        [3],
        {},
    ),
    "one of many calls": (CUBE, {"slowness": on(CUBE, [5], 1.4, 1)}, "straggler", [5], {}),
    "a whole host": (WIDE, {"delay_ns": on(WIDE, [2, 3], 80 * MS)}, "straggler", [2, 3], {}),
    "a wait that is not recorded": (
        *(WIDE, {"slowness": on(WIDE, [0], 2.5, 1), "hides_a_wait": True}),
        *("straggler", [0], {}),
    ),
    "no sequence numbers": (
        *(CUBE, {"slowness": on(CUBE, [2], 1.4, 1), "has_sequence": False}),
        *("straggler", [2], {}),
    ),
    "a long last stage": (
        PIPELINE,
        LONG_LAST,
        "stage_imbalance",
        [6, 7],
        {"forward_ns": 11.5 * MS},
    ),
    "a slow rank with no replica": (
        *(ALONE, {"slowness": on(ALONE, [1], 2, 1)}),
        *("stage_imbalance", [1], {"forward_ns": 12.5 * MS}),
    ),
    "a loader in the first stage": (
        *(PIPELINE, {"delay_ns": on(PIPELINE, [0, 1], 200 * MS)}),
        *("stage_imbalance", [0, 1], {}),
    ),
    "two stragglers": (
        WIDE,
        {"slowness": lambda *at: on(WIDE, [1], 3, 1)(*at) * on(WIDE, [3], 1.9, 1)(*at)},
        "straggler",
        [1, 3],
        {},
    ),
    "two that are late at times": (
        *(WIDE, {"delay_ns": lambda step, at: on(WIDE, [0, 1], 300 * MS * (step % 2))(step, at)}),
        *("waiting_for_a_rank", [0, 1], {}),
    ),
    "uneven hosts with no replica": (
        ALONE,
        {"delay_ns": by_turns(ALONE, 400 * MS)},
        "uneven_work",
        None,
        {},
    ),
    "few microbatches": (
        *(PIPELINE, {"microbatches": 4, "forward_ns": 40 * MS}),
        *("pipeline_bubble", list(range(8)), {}),
    ),
    "sequence lengths": (WIDE, {"slowness": lengths(WIDE)}, "uneven_work", None, {}),
    "uneven hosts": (MESH, {"delay_ns": by_turns(MESH, 200 * MS)}, "uneven_work", [0, 1, 2, 3], {}),
    "collections": (MESH, {"gc_ns": by_turns(MESH, 100 * MS)}, "gc", [0, 1, 2, 3], {}),
    "a slow pair": (
        *(PIPELINE, {"link_ns": on(PIPELINE, [3], 8 * MS, MS // 5)}),
        *("slow_link", [3, 5], {}),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_planted_cause_comes_first_and_its_fix_is_predicted(case):
    healthy, fault, rule, ranks, fixed = CASES[case]
    replay = judged(replace(healthy, **fault)).replay
    (first,) = replay.causes
    assert (first.rule, sorted(first.ranks)) == (rule, ranks or sorted(first.ranks))
    assert first.on_gpu == ("slowness" in fault)
    assert replay.error < 0.02
    fixed = {name: round(value) for name, value in fixed.items()}
    measured_ns = replace(healthy, **fixed).run(STEPS)
    assert replay.step_ns * (1 - first.share) == pytest.approx(measured_ns, rel=0.1)


@pytest.mark.parametrize(
    ("job", "layout"),
    [(MESH, (1, 4, [2, 2])), (PIPELINE, (4, 2, [2])), (CUBE, (2, 4, [2, 2])), (ALONE, (4, 1, []))],
)
def test_a_healthy_twin_has_its_layout_and_no_cause(job, layout):
    summary = judged(replace(job))
    assert (summary.layout.stages, summary.layout.replicas, summary.layout.group_sizes) == layout
    assert np.ravel(summary.layout.ranks).tolist() == list(range(job.ranks))
    assert summary.verdict == "no rank, stage or link holds the others up"
    assert 1 <= summary.imbalance < 1.03


def test_the_cost_and_the_critical_path_are_the_origins_and_not_those_of_a_rank_that_it_delays():
    job = replace(PIPELINE, slowness=on(PIPELINE, [3], 2, 1))
    summary = judged(job)
    even_ns = replace(PIPELINE, forward_ns=round(11.25 * MS)).run(STEPS)
    assert summary.imbalance == pytest.approx(job.run(STEPS) / even_ns, rel=0.02)
    costs = dict(summary.costs)
    assert costs.pop(3) == pytest.approx(1 - 1 / summary.imbalance, abs=0.02)
    assert max(costs.values()) < 0.01
    path, step_ns = summary.replay.critical_path, summary.replay.step_ns
    assert sum(piece.duration_ns for piece in path) == pytest.approx(step_ns, rel=0.03)
    assert sum(piece.duration_ns for piece in path if piece.rank == 3) > 0.8 * step_ns
    assert len({piece.rank for piece in path}) > 1


def test_two_causes_are_told_apart():
    slow = on(PIPELINE, [6], 1.3, 1)
    job = replace(PIPELINE, slowness=lambda *at: slow(*at) * LONG_LAST["slowness"](*at))
    found = {cause.rule: cause.ranks for cause in judged(job).replay.causes}
    assert found == {"straggler": [6], "stage_imbalance": [6, 7]}
    job = replace(PIPELINE, **LONG_LAST, gc_ns=by_turns(PIPELINE, 400 * MS))
    assert {cause.rule for cause in judged(job).replay.causes} == {"gc", "stage_imbalance"}


@given(st.lists(st.integers(-3600 * SECOND, 3600 * SECOND), min_size=4, max_size=4))
@settings(max_examples=4)
def test_no_answer_depends_on_the_clocks(offsets):
    job = replace(ALONE, **LONG_LAST, microbatches=6)
    assert judged(job, 8, offsets=offsets) == judged(job, 8)


def without_peers(_, rows):
    return rows.replace(metadata=np.full(len(rows), b"", object))


def one_step_later(rank, rows):
    def renumbered(name):
        return name if "#" not in name or rank else f"ProfilerStep#{int(name[13:]) + 1}"

    return rows.replace(name=np.array(list(map(renumbered, rows["name"])), object))


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ({"ranks": range(6)}, "only 6 of its 8 ranks are here"),
        ({"steps": 3}, "too few steps"),
        ({"change": without_peers}, "too few"),
        ({"change": one_step_later}, "number their steps differently"),
    ],
)
def test_with_too_little_to_go_on_there_is_no_verdict_and_no_rank_is_blamed(how, why):
    summary = judged(replace(PIPELINE, **LONG_LAST), **how)
    assert summary.verdict.startswith("no verdict: ") and why in summary.verdict
    assert (summary.imbalance, summary.stragglers, summary.costs) == (None, [], [])


def test_a_rank_that_becomes_slow_is_named_within_a_minute_and_cleared_once_it_is_not():
    slow = on(WIDE, [9], 2, 1)
    job = replace(WIDE, forward_ns=80 * MS)
    job.slowness = lambda step, stage: slow(step, stage) if 30 <= step < 45 else 1
    job.run(80)
    tracker, named = IncidentTracker(), []
    for batch in batches_of(job):
        tracker.add(batch)
        if tracker.jobs[""].stragglers:
            named.append((batch.clock_ns / SECOND - 10**6, tracker.jobs[""].stragglers[0].rank))
    began_s = 30 * replace(job, slowness=lambda *_: 1).run(2) / SECOND
    assert {rank for _, rank in named} == {9} and began_s < named[0][0] < began_s + 60
    assert not tracker.jobs[""].replay.causes


def test_a_hub_of_many_ranks_gets_the_same_verdict_from_summaries_without_their_calls(monkeypatch):
    monkeypatch.setattr("kinestream.sinks.nats.packer.MANY_RANKS", 4)
    job = replace(CUBE, slowness=on(CUBE, [5], 1.4, 1))
    local, hub, packer = judged(job), Job(), Packer(is_summary=True)
    for sent in batches_of(job):
        for message in packer.pack([sent]):
            for batch in decode_message(message.data)[1]:
                if batch.digest:  # every other summary only says that the rank lives
                    assert not batch.digest.collectives
                    hub.add(sent.process, batch.digest)
    hub.judge(at_once=True)
    assert hub.replay == local.replay and [late.rank for late in hub.stragglers] == [5]


@pytest.fixture(scope="module")
def outlines():
    job = replace(PIPELINE, stages=2, microbatches=2)
    job.run(6)
    return [(own.process, step) for own in batches_of(job) for step in own.digest.outlines]


@given(st.data())
@settings(max_examples=60)
def test_outlines_with_any_numbers_give_a_verdict_or_none_and_never_raise(outlines, data):
    job, values = Job(), st.integers(-2, 40) | st.integers(-(2**63), 2**63 - 1)
    edits = st.tuples(st.integers(0, len(outlines) - 1), st.sampled_from(NUMBERS), values)
    changes = data.draw(st.lists(edits, max_size=12))
    for at, (process, outline) in enumerate(outlines):
        columns = {name: column.copy() for name, column in outline.columns.items()}
        for name, value in (edit[1:] for edit in changes if edit[0] == at):
            columns[name][data.draw(st.integers(0, len(outline) - 1))] = value
        job.add(process, Digest(0, 1, outlines=whole_steps(Outline(columns))))
    job.judge(at_once=True)
    replay = job.summary("").replay
    assert bool(replay.no_verdict) != bool(replay.critical_path)
    assert all(0 < cause.share <= 1 for cause in replay.causes)


@given(st.lists(st.tuples(*[st.integers(0, 7)] * 2, st.integers(0, 99)), min_size=1, max_size=20))
def test_longest_paths_are_those_of_plain_relaxation(edges):
    expected = [0] * 8
    for _ in range(9):
        before = expected.copy()
        for source, target, length in edges:
            expected[target] = max(expected[target], expected[source] + length + 1)
    sources, targets, lengths = np.array(edges).T
    found = Graph(8, sources, targets).longest_paths(lengths + 1)
    if before != expected:  # only a cycle goes on growing
        assert found is None
    else:
        times, last = found
        assert times.tolist() == expected
        assert all(times == np.where(last < 0, 0, times[sources[last]] + lengths[last] + 1))


def test_a_rank_that_is_late_by_chance_in_the_first_steps_is_no_straggler():
    late = [0, 3, 3, 3, 3, 0, 2, 1, 2, 0, 1, 3, 0, 2, 1, 3, 0, 2]
    job = replace(
        MESH, forward_ns=SECOND, delay_ns=lambda at, _: on(MESH, [late[at]], 3 * SECOND)(0, 0)
    )
    assert [cause.rule for cause in judged(job).replay.causes] == ["uneven_work"]


def overlapped(slowness, steps=STEPS):
    """Four ranks whose six all-reduces run beside the backward pass. Returns the step too."""
    now, rows = 0, [[] for _ in slowness]
    for step in range(steps):
        began, link = now, now
        for bucket in range(6):
            ready = [began + MS + round((bucket + 1) * 40 * MS * factor) for factor in slowness]
            fields = {"Process Group Name": "0", "Group size": 4, "Seq": 6 * step + bucket}
            before, link = link, max(*ready, link) + 20 * MS
            for own, at, factor in zip(rows, ready, slowness, strict=True):
                own.append(kernel("gemm", start := at - round(40 * MS * factor), at, start - 2))
                more = {"tid": 8, "metadata": encode_metadata(fields)}
                own.append(kernel("ncclDevKernel_AllReduce", max(at, before), link, at - 3, **more))
        now = link + MS
        for own in rows:
            own.append(annotation(f"ProfilerStep#{step}", began, now))
    return rows, now / steps


def test_a_stragglers_fix_is_predicted_where_all_reduces_overlap_the_backward_pass():
    job, (rows, step_ns) = Job(), overlapped([1, 3, 1, 1])
    for rank, own in enumerate(rows):
        driver = Driver(Process(1, rank=rank, world_size=4))
        job.add(driver.process, driver.ship(round(STEPS * step_ns), *own, final=True).digest)
    job.judge(at_once=True)
    (cause,) = job.replay.causes
    assert (cause.rule, cause.ranks) == ("straggler", [1])
    assert step_ns * (1 - cause.share) == pytest.approx(overlapped([1] * 4)[1], rel=0.03)


def test_a_job_whose_slow_steps_make_other_calls_is_not_called_healthy():
    def with_a_logging_call(_, rows):
        slow = rows.where(np.isin(rows["name"], [f"ProfilerStep#{at}" for at in range(0, 99, 4)]))
        fields = encode_metadata({"Process Group Name": "log", "Group size": 1})
        calls = (kernel("nccl", at + 5, at + 9, metadata=fields) for at in slow["start_ns"])
        return Rows.concat([rows, *calls])

    job = replace(
        PIPELINE, delay_ns=lambda at, stage: on(PIPELINE, [0], SECOND)(at, stage) * (at % 4 == 0)
    )
    assert judged(job, change=with_a_logging_call).verdict.startswith("no verdict")


def test_the_line_of_collections_is_from_the_samples_of_all_their_ranks():
    usages = Usages({rank: RankUsage() for rank in range(3)})
    for rank, line in enumerate(["a.py(9): sync", "a.py(4): collect", "a.py(4): collect"]):
        lines = {("symptom_lines", CPU): tally_of({f"gc\n{line}": SECOND})}
        usages[rank].add(Digest(0, 10 * SECOND, lines))
    assert usages.placed(Cause("gc", [0, 1, 2], 0.5, ""), Replayed()).line == "a.py(4): collect"
