"""Which time of a trace file counts as idle, and when a sync is to blame for it."""

import pytest

from tests.support import shared
from tests.traces import Trace

T0 = 1_700_000_000_000_000


def devices(report):
    return {own["device"]: own for process in report["processes"] for own in process["devices"]}


def splits(report):
    found = {at: device["split_ns"] for at, device in devices(report).items()}
    return {at: (split["busy"] // 1000, split["idle"] // 1000) for at, split in found.items()}


def findings(report):
    return {finding["rule"]: finding["saving_ns"] // 1000 for finding in report["findings"]}


def test_field_case_of_a_wait_before_the_first_kernel(report_on):
    report = report_on(shared("cases/wait_before_first_kernel.json"))
    assert splits(report) == {0: (29_800, 70_200)} and findings(report) == {"data_loading": 70_000}


def one_step(unit=1000):
    """It loads for 6 units, computes for 3 and logs for 1."""
    trace = Trace().add("user_annotation", "ProfilerStep#7", T0, 10 * unit)
    trace.add("user_annotation", "load_batch", T0, 6 * unit - 10)
    trace.add("user_annotation", "log", T0 + 9 * unit, unit)
    return trace.launch("aten::mm", "gemm", T0 + 6 * unit, 3 * unit)


@pytest.mark.parametrize("unit", [1000, 5_000_000])
def test_all_of_a_whole_step_counts_on_each_gpu_and_in_any_selection(report_on, tmp_path, unit):
    trace = one_step(unit).launch("aten::mm", "gemm", T0 + 7 * unit, unit, stream=9)
    trace.events[-1] |= {"pid": 1, "args": trace.events[-1]["args"] | {"device": 1}}
    path = trace.write(tmp_path / "t.json")
    whole = report_on(path)
    assert splits(whole) == {0: (3 * unit, 7 * unit), 1: (unit, 9 * unit)}
    for device in devices(whole).values():
        assert device["idle_ns"]["data_loading"] == (6 * unit - 10) * 1000
        assert device["idle_ns"]["annotation"] == unit * 1000
    assert devices(report_on(path, "--steps", "7")) == devices(whole)
    assert splits(report_on(path, "--to", T0 + 8 * unit))[0] == (2 * unit, 6 * unit)


def test_with_no_step_the_time_before_the_first_kernel_is_set_up(report_on, tmp_path):
    trace = one_step()
    del trace.events[0]
    report = report_on(trace.write(tmp_path / "t.json"))
    assert splits(report) == {0: (3000, 0)} and not report["findings"]


def test_a_gpu_that_was_busy_with_work_from_before_the_trace_was_not_idle(report_on, tmp_path):
    queued = one_step()
    queued.events[-2]["ts"] = queued.events[-3]["ts"] = T0 + 100
    unlaunched = one_step().add("kernel", "earlier", T0 + 2000, 4000, pid=0, tid=7, correlation=1)
    assert splits(report_on(queued.write(tmp_path / "a.json"))) == {0: (3000, 1000)}
    assert splits(report_on(unlaunched.write(tmp_path / "b.json"))) == {0: (7000, 1000)}


def test_a_file_that_is_cut_short_may_lack_its_last_work(report_on, tmp_path):
    path = one_step().write(tmp_path / "t.json")
    path.write_text(path.read_text()[:-2] + ', {"ph": "X", "cat": "ker')
    assert splits(report_on(path)) == {0: (3000, 6000)}


def test_field_case_of_a_sync_before_queued_work(report_on):
    assert not report_on(shared("cases/sync_blamed_for_queued_work.json"))["findings"]


@pytest.mark.parametrize("gap", [80_000, 4_000_000])
def test_a_sync_is_not_to_blame_for_a_gap_before_work_that_was_launched(report_on, tmp_path, gap):
    trace = Trace().launch("aten::mm", "gemm", 100, 200).launch("aten::mm", "gemm", 320, gap)
    trace.events[-1]["ts"] += gap
    trace.add("cuda_runtime", "cudaDeviceSynchronize", 330, 2 * gap)
    report = report_on(trace.write(tmp_path / "t.json"))
    assert not report["findings"] and devices(report)[0]["idle_ns"]["launch"] == (gap + 8) * 1000


def test_a_sync_is_to_blame_for_a_gap_before_work_that_it_held_up(report_on, tmp_path):
    trace = Trace().launch("aten::mm", "gemm", 100, 5000)
    trace.add("cuda_runtime", "cudaDeviceSynchronize", 110, 5000)
    trace.launch("aten::mm", "gemm", 8100, 5000)
    assert findings(report_on(trace.write(tmp_path / "t.json"))) == {"sync": 3000}


def test_work_from_before_a_real_trace_is_no_part_of_its_step(report_on):
    report = report_on(shared("traces/h100_qwen.json.gz"))
    (process,) = report["processes"]
    (gpu,) = process["devices"]
    # Kineto's own span of the step on the GPU has this length, and the model has 24 layers.
    assert process["step_times"]["median_ns"] == pytest.approx(34_892_421, abs=1000)
    assert [row["count"] for row in gpu["classes"] if row["name"] == "attention"] == [24]
    assert gpu["earlier_ns"] > 13 * 10**6


@pytest.mark.parametrize(
    ("first_us", "step_us", "busy_us"), [(4100, 1000, 1000), (9000, 6000, 1000)]
)
def test_work_that_was_queued_before_the_trace_is_apart(
    report_on, cli, tmp_path, first_us, step_us, busy_us
):
    trace = Trace().add("user_annotation", "ProfilerStep#3", 100, first_us + 900)
    trace.add("kernel", "earlier", 0, 4000, 0, 7, device=0, stream=7, correlation=5)
    path = trace.launch("aten::mm", "own", first_us, 1000).write(tmp_path / "trace.json")
    for selection in ((), ("--steps", 3)):
        report = report_on(path, *selection)
        (gpu,), (step,) = (report["processes"][0][key] for key in ("devices", "steps"))
        assert [row["name"] for row in report["kernels"]] == ["own"]
        assert (step["gpu_pace_ns"], step["split_ns"]["busy"]) == (step_us * 1000, busy_us * 1000)
        assert step["split_ns"]["idle"] == (step_us - busy_us) * 1000 and gpu["earlier_ns"]
    assert "left out of steps, kernels and ops: 4.0 ms" in cli("report", path).stdout
