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
