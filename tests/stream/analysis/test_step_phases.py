"""A step's data, forward, backward, optimizer and other time. The truth is planted."""

import numpy as np
import pytest
from kinestream.stream.link.observation import Observation
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.rows import Rows
from kinestream.stream.model.sampling import stretch_rows
from kinestream.stream.wire.nats.packed_digests import pack_digest, unpack_digest
from kinestream.stream.wire.store.summaries import steps_from, stored_steps

from tests.activities import MS, SECOND, Driver, annotation, kernel, metrics_sink, span
from tests.traces import Trace, diff

ON_THE_HOST = {"data": 10, "other": 5, "forward": 20, "backward": 30, "optimizer": 8}


def step_rows(number, start, has_ops=True):
    """Also the time at which each phase begins."""
    edges = dict(
        zip([*ON_THE_HOST, "end"], np.cumsum([0, *ON_THE_HOST.values()]) * MS + start, strict=True)
    )
    rows = [
        annotation("enumerate(DataLoader)#next", edges["data"], edges["other"]),
        span("kinestream.backward", edges["backward"], edges["optimizer"], Kind.OTHER),
        annotation("Optimizer.step#SGD.step", edges["optimizer"], edges["end"]),
        annotation(f"ProfilerStep#{number}", start, edges["end"]),
    ]
    if has_ops:  # a copy that records nothing, and then a frozen layer before the first that does
        first, sequence = edges["forward"], 2 * number
        for name, at, length in (("to", -4 * MS, MS), ("embedding", 0, MS), ("mm", MS, 9 * MS)):
            rows.append(span(f"aten::{name}", first + at, first + at + length, sequence=sequence))
        rows.append(span("aten::sum", first + 10 * MS, first + 19 * MS, sequence=sequence + 1))
    return rows, edges


@pytest.mark.parametrize("observed", [10, 4])
def test_phases_need_no_annotation_and_no_ops_once_some_steps_have_had_them(observed):
    driver, now, observation = Driver(), SECOND, Observation()
    for number in range(10):
        rows, edges = step_rows(number, now, number < observed)
        chance = np.array([float(number < observed)])
        rows.append(stretch_rows(1, np.array([now]), np.array([edges["end"]]), chance, chance < 0))
        driver.ship(now := int(edges["end"]), observation.mark(Rows.concat(rows)))
    driver.ship(now + 1, final=True)
    steps = driver.total.steps
    for step in steps[1:]:
        assert step.phases == pytest.approx(
            {key: ms * MS for key, ms in ON_THE_HOST.items()}, abs=2
        )
    assert (
        unpack_digest(pack_digest(driver.total)).steps == steps == steps_from(stored_steps(steps))
    )
    metrics = metrics_sink()
    for batch in driver.batches:
        metrics.add(batch)
    assert (
        'step_phase_seconds_total{phase="backward",rank="0",process="1"} 0.27'
        in metrics.snapshot()().decode()
    )


def test_a_phase_has_the_time_that_the_gpu_took_for_its_work_though_the_host_ran_ahead():
    driver, now, gpu = Driver(), SECOND, SECOND + 16 * MS
    on_the_gpu = {"forward": 100, "backward": 200, "optimizer": 50}
    for number in range(10):
        rows, edges = step_rows(number, now)
        for phase, time_ms in on_the_gpu.items():
            rows.append(kernel("gemm", gpu, gpu := gpu + time_ms * MS, edges[phase] + 1))
        driver.ship(now := int(edges["end"]), *rows)
    driver.ship(gpu + 1, final=True)
    expected = {"data": 0, "other": 0} | {phase: ms * MS for phase, ms in on_the_gpu.items()}
    assert [step.phases for step in driver.total.steps[1:]] == [expected] * 9


def loop_trace(optimizer_calls, backward_us=5000):
    trace = Trace()
    for number in range(8):
        start = (5000 + backward_us) * number
        for at in range(2):
            numbered = {"Sequence number": 2 * number + at}
            trace.add("cpu_op", "aten::mm", start + 1000 + 1500 * at, 1400, **numbered)
        for at in range(2):
            node, time_us = "autograd::engine::evaluate_function: MmBackward0", backward_us // 2
            trace.add("cpu_op", node, start + 4000 + time_us * at, time_us, tid=2)
        for at in range(optimizer_calls):
            called = start + 4000 + backward_us + 100 * at
            trace.add("user_annotation", "Optimizer.step#SGD.step", called, 100)
    return trace


@pytest.mark.parametrize("optimizer_calls", [0, 3])
def test_a_file_has_steps_and_phases_by_its_backward_ops(report_on, tmp_path, optimizer_calls):
    (process,) = report_on(loop_trace(optimizer_calls).write(tmp_path / "trace.json"))["processes"]
    steps = process["steps"]
    assert [step["duration_ns"] for step in steps[1:]] == [10 * MS] * 7
    times = {"forward": 3000, "backward": 5000, "optimizer": 100 * optimizer_calls}
    assert {key: steps[3]["phases_ns"][key] // 1000 for key in times} == times


def test_diff_names_the_phase_that_grew(tmp_path):
    sides = (loop_trace(1, time_us).write(tmp_path / f"{time_us}.json") for time_us in (5000, 8000))
    grown, _ = diff(*sides)["breakdown"]["phases"]
    assert (grown["label"], grown["change_ns"]) == ("backward", 3 * MS)
