"""One rank's delay costs the job once, however many calls wait for it. The traces are made up."""

import kinestream as api
import pytest

from tests.traces import Trace

ALL_REDUCE, STEP_US = "ncclDevKernel_AllReduce_Sum_f32_RING_LL", 100_000


def write_ranks(folder, traces):
    for rank, trace in enumerate(traces):
        trace.write(folder / f"{rank}.json", distributedInfo={"rank": rank, "world_size": 4})


def all_reduce(trace, start, end, number, ranks=(0, 1, 2, 3), stream=8, queued=0):
    fields = {"Process Group Name": str(stream), "Process Group Ranks": str([*ranks])}
    fields |= {"Collective name": "allreduce", "Group size": len(ranks), "Seq": number}
    trace.launch("nccl", ALL_REDUCE, start, end - start, stream, queued=queued, **fields)


def write_overlapped(folder, late_us, steps=20, with_steps=True, others_us=lambda _: (0, 0)):
    """Ten all-reduces run beside the backward pass. `late_us` has rank 1's delay in each step."""
    traces, now = [Trace(100 + rank) for rank in range(4)], 1000
    for step in range(steps):
        began, link, delays = now, now, [0, late_us(step), *others_us(step)]
        for bucket in range(10):
            ready = [began + 100 + delay + (bucket + 1) * 10_000 for delay in delays]
            before, link = link, max(*ready, link) + (9000 if bucket == 9 else 1000)
            for trace, at in zip(traces, ready, strict=True):
                trace.launch("aten::mm", "gemm", at - 10_000, 9980)
                start = max(at, before)
                all_reduce(trace, start, link, 10 * step + bucket, queued=start - at + 5)
        now = link + 100
        for trace in traces if with_steps else ():
            trace.add("user_annotation", f"ProfilerStep#{step + 1}", began, now - began)
    write_ranks(folder, traces)


@pytest.mark.parametrize("steps", [3, 20])
@pytest.mark.parametrize("late_us", [0, 2000, 4000, 8000])
def test_waits_beside_compute_do_not_add_up_to_a_straggler(tmp_path, late_us, steps):
    write_overlapped(tmp_path, lambda _: late_us, steps)
    report = api.report(tmp_path)
    assert report["jobs"][0]["stragglers"] == []
    assert [own["rule"] for own in report["findings"] if own["share"] >= 0.1] == []


@pytest.mark.parametrize(("steps", "with_steps"), [(3, True), (20, True), (20, False)])
def test_a_straggler_costs_no_more_than_the_others_had_nothing_to_do(tmp_path, steps, with_steps):
    write_overlapped(tmp_path, lambda _: 40_000, steps, with_steps)
    (late,) = api.report(tmp_path)["jobs"][0]["stragglers"]
    # With no steps, the last transfer cannot be told from a wait.
    most_us = 40_000 if with_steps else 49_000
    assert late["rank"] == 1 and 0.9 * 40_000 < late["share"] * 149_200 < 1.05 * most_us


def test_the_last_of_several_late_ranks_is_not_blamed_for_them_all(tmp_path):
    """Without rank 1's delay, one of the next two would be nearly as late."""
    turns = [(16_000, 0), (0, 16_000), (0, 0)]
    write_overlapped(
        tmp_path, lambda step: 18_000 * (step % 3 < 2), 30, others_us=lambda step: turns[step % 3]
    )
    assert api.report(tmp_path)["jobs"][0]["stragglers"] == []


def test_long_waits_that_the_sampled_steps_lack_still_make_a_straggler(tmp_path):
    write_overlapped(tmp_path, lambda step: 2 * 10**6 * (step % 50 == 49), steps=200)
    (job,) = api.report(tmp_path)["jobs"]
    assert not job["replay"]["causes"] and not job["replay"]["no_verdict"]
    assert [late["rank"] for late in job["stragglers"]] == [1]


@pytest.mark.parametrize(("late_us", "shares"), [(0, []), (7000, []), (30_000, [0.3])])
def test_a_delay_that_two_groups_wait_for_counts_once(tmp_path, late_us, shares):
    """Rank 0 waits for rank 1, and then the other pair waits for them. There are no steps."""
    traces = [Trace(100 + rank) for rank in range(4)]
    for step in range(60):
        began = 1000 + step * STEP_US
        for rank, trace in enumerate(traces):
            at = began + 40_000 + late_us * (rank == 1)
            met = began + 40_100 + late_us * (rank < 2)
            trace.launch("aten::mm", "gemm", began + 50, at - began - 100)
            all_reduce(trace, at, met, step, (rank & 2, rank | 1), stream=8)
            trace.launch("aten::mm", "gemm", met + 50, 59_700 - late_us)
            start = met + 59_800 - late_us
            all_reduce(trace, start, began + STEP_US, step, (rank & 1, rank | 2), stream=9)
    write_ranks(tmp_path, traces)
    (job,) = api.report(tmp_path)["jobs"]
    assert [late["rank"] for late in job["stragglers"]] == [1] * len(shares)
    assert [late["share"] for late in job["stragglers"]] == pytest.approx(shares, abs=0.02)


def write_gloo_buckets(folder, late_us, steps_with_ops=20, with_ddp=True):
    """Ten all-reduces in each backward pass, for gloo's two threads. Rank 1 begins late."""
    traces, now = [Trace(100 + rank) for rank in range(4)], 1000
    for step in range(20):
        began, delays, ends = now, [0, late_us, 0, 0], [now, now]
        for bucket in range(10):
            ready = [began + 100 + delay + (bucket + 1) * 10_000 for delay in delays]
            ends.append(max(ready) + 500)
            for trace, at in zip(traces, ready, strict=True):
                start = max(at, ends[-3]) + 20
                times = start, ends[-1] - start
                trace.add("user_annotation", "gloo:all_reduce", *times, tid=2 + bucket % 2)
                if step < steps_with_ops:
                    trace.add("cpu_op", "c10d::allreduce_", at, 10)
        now = ends[-1] + 100
        for trace, delay in zip(traces, delays, strict=True):
            at = began + delay
            trace.add("user_annotation", f"ProfilerStep#{step + 1}", began, now - began)
            trace.add("library_range", "kinestream.backward", at + 90, now - at - 100)
            if with_ddp:
                trace.add("user_annotation", "DistributedDataParallel.forward", at + 10, 50)
    write_ranks(folder, traces)


@pytest.mark.parametrize("steps_with_ops", [0, 20])
@pytest.mark.parametrize("late_us", [0, 6000])
def test_a_small_delay_is_not_waited_for_in_each_of_ddps_buckets(tmp_path, late_us, steps_with_ops):
    write_gloo_buckets(tmp_path, late_us, steps_with_ops)
    (job,) = api.report(tmp_path)["jobs"]
    assert job["verdict"] == "no rank, stage or link holds the others up"


@pytest.mark.parametrize(
    ("late_us", "steps_with_ops"), [(15_000, 0), (60_000, 20), (60_000, 2), (200_000, 2)]
)
def test_a_stragglers_fix_leaves_the_backward_pass_on_gloo(tmp_path, late_us, steps_with_ops):
    write_gloo_buckets(tmp_path, late_us, steps_with_ops)
    found = api.report(tmp_path)["findings"][0]
    assert (found["rule"], found["ranks"]) == ("straggler", [1])
    assert found["predicted_step_ns"] == pytest.approx(100_700_000, rel=0.02)


def test_gloos_two_threads_wait_for_a_delay_only_once(tmp_path):
    write_gloo_buckets(tmp_path, 200_000, steps_with_ops=0)
    (late,) = api.report(tmp_path)["jobs"][0]["stragglers"]
    assert late["rank"] == 1 and late["share"] == pytest.approx(200 / 300.7, abs=0.04)


def test_without_ddp_each_call_in_a_backward_pass_holds_its_rank_up(tmp_path):
    write_gloo_buckets(tmp_path, 6000, with_ddp=False)
    (late,) = api.report(tmp_path)["jobs"][0]["stragglers"]
    assert late["rank"] == 1 and late["share"] == pytest.approx(60 / 106.7, abs=0.06)
