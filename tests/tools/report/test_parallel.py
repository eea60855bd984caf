"""What `report` says of the calls between ranks, on made-up trace files."""

import json

import kinestream as api
import pytest
from kinestream.sources import simulator

from tests.traces import Trace

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"
STEP_US, GRADIENTS = 100_000, 150_000_000


def write_job(folder, transfer_us, wait_us, with_steps=True):
    """In each step another of the two ranks comes `wait_us` late."""
    for rank in range(2):
        trace = Trace(100 + rank)
        for step in range(20):
            began, waited = 1000 + step * STEP_US, wait_us * (step % 2 == rank)
            computed = STEP_US - transfer_us - waited - 100
            fields = {"Collective name": "allreduce", "Process Group Name": "0", "Group size": 2}
            fields |= {"In msg nelems": GRADIENTS, "dtype": "Float", "Seq": step}
            trace.launch("aten::mm", "gemm", began + 50, computed)
            trace.launch("nccl", ALL_REDUCE, began + 50 + computed, transfer_us + waited, **fields)
            if with_steps:
                trace.add("user_annotation", f"ProfilerStep#{step + 1}", began, STEP_US)
        trace.write(folder / f"{rank}.json", distributedInfo={"rank": rank, "world_size": 2})


@pytest.mark.parametrize("with_steps", [True, False])
def test_bus_bandwidth_and_the_links_are_about_transfers_and_not_waits(tmp_path, with_steps):
    write_job(tmp_path, transfer_us=20_000, wait_us=6000, with_steps=with_steps)
    report = api.report(tmp_path)
    for process in report["processes"]:
        (row,) = process["devices"][0]["collectives"]
        assert row["bus_bytes"] / row["bus_ns"] == pytest.approx(30, rel=0.001)
        assert row["transfer_share"] == pytest.approx(20 / 23, rel=0.001)
    (found,) = report["findings"]
    assert found["share"] == pytest.approx(0.2, abs=0.005) and "check the links" in found["remedy"]

    alone = api.report(tmp_path / "0.json")
    assert "links" not in alone["findings"][0]["remedy"] and "at least 26.1 GB/s" in str(alone)
    assert alone["jobs"][0]["verdict"].startswith("no verdict: only 1 of its 2 ranks")


@pytest.mark.parametrize(("with_steps", "rules"), [(True, ["uneven_work"]), (False, [])])
def test_waiting_is_never_called_exposed_communication(tmp_path, with_steps, rules):
    write_job(tmp_path, transfer_us=1000, wait_us=40_000, with_steps=with_steps)
    assert [finding["rule"] for finding in api.report(tmp_path)["findings"]] == rules


@pytest.mark.parametrize(("threads", "is_named"), [(2, True), (4, False)])
def test_gloo_with_no_names_has_a_verdict_only_as_a_single_group(tmp_path, threads, is_named):
    for rank in range(4):
        trace = Trace(100 + rank)
        for step in range(20):
            began, own_us = step * STEP_US, 90_000 if rank == 2 else 40_000
            trace.add("user_annotation", f"ProfilerStep#{step + 1}", began, STEP_US)
            for at in range(4):
                start = began + own_us if at == 0 else began + 92_000 + at * 1000
                times = start, began + 92_900 + at * 1000 - start
                trace.add("user_annotation", "gloo:all_reduce", *times, tid=2 + at % threads)
        trace.write(tmp_path / f"{rank}.json", distributedInfo={"rank": rank, "world_size": 4})
    (job,) = api.report(tmp_path)["jobs"]
    assert [late["rank"] for late in job["stragglers"]] == [2] * is_named
    assert is_named or "do not say which ranks they are between" in job["verdict"]
    assert "no straggler" not in job["verdict"]


def test_the_demo_predicts_its_own_step_without_the_straggler(tmp_path, monkeypatch):
    reports = []
    for slow_rank in (2, None):
        monkeypatch.setattr(simulator, "_SLOW_RANK", slow_rank)
        (folder := tmp_path / str(slow_rank)).mkdir()
        for rank, events in enumerate(simulator.simulated_ranks()):
            trace = simulator.header_of(rank) | {"traceEvents": events}
            (folder / f"{rank}.json").write_text(json.dumps(trace))
        reports.append(api.report(folder))
    slow, healthy = reports
    (found,) = (finding for finding in slow["findings"] if finding["rule"] == "straggler")
    assert (found["ranks"], found["line"]["function"], found["at_most"]) == ([2], "augment", False)
    measured_ns = healthy["runs"][0]["step_times"]["median_ns"]
    assert found["predicted_step_ns"] == pytest.approx(measured_ns, rel=0.03)
    assert not healthy["jobs"][0]["replay"]["causes"]


def write_ranks(folder, traces):
    for rank, trace in enumerate(traces):
        trace.write(folder / f"{rank}.json", distributedInfo={"rank": rank, "world_size": 4})


def all_reduce(trace, start, end, number, ranks=(0, 1, 2, 3), stream=8, queued=0):
    fields = {"Process Group Name": str(stream), "Process Group Ranks": str([*ranks])}
    fields |= {"Collective name": "allreduce", "Group size": len(ranks), "Seq": number}
    trace.launch("nccl", ALL_REDUCE, start, end - start, stream, queued=queued, **fields)


def write_overlapped(folder, late_us, steps=20, with_steps=True):
    """Ten all-reduces run beside the backward pass. `late_us` has rank 1's delay in each step."""
    traces, now = [Trace(100 + rank) for rank in range(4)], 1000
    for step in range(steps):
        began, link, delays = now, now, [0, late_us(step), 0, 0]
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
