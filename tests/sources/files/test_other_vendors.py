"""Traces of devices other than NVIDIA's, and ids that are missing, sparse or shared."""

import json

import pytest
from kinestream.stream.model.text import kernel_label

from tests.support import shared
from tests.traces import Trace


def devices(report):
    return [device for process in report["processes"] for device in process["devices"]]


def busy_and_idle(report):
    splits = {device["device"]: device["split_ns"] for device in devices(report)}
    return {at: (split["busy"] // 1000, split["idle"] // 1000) for at, split in splits.items()}


def times(report, table):
    return {row["name"]: row["total_ns"] // 1000 for row in report[table]}


def written(tmp_path, events):
    (tmp_path / "t.json").write_text(json.dumps(events))
    return tmp_path / "t.json"


def process_named(pid, name):
    return {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}


def span(pid, name, start, duration, tid=1, **args):
    return {
        "ph": "X",
        "pid": pid,
        "tid": tid,
        "name": name,
        "ts": str(start),
        "dur": duration,
        "args": args,
    }


@pytest.mark.parametrize(
    ("case", "split", "ops"),
    [
        ("xpu_launches", (15_200, 24_800), {"aten::mm": 15_200}),
        ("other_devices", (32_000, 8_000), {"aten::mm": 32_000}),
        ("rocm_no_external_id", (300, 700), {"aten::mm": 200, "aten::sum": 100}),
        ("sparse_op_ids", (100, 950), {"aten::mm": 50, "aten::relu": 50}),
    ],
)
def test_field_cases(report_on, case, split, ops):
    report = report_on(shared(f"cases/{case}.json"))
    assert busy_and_idle(report) == {0: split} and times(report, "ops") == ops
    assert not devices(report)[0]["idle_ns"].get("unknown")


@pytest.mark.parametrize("calls", ["xpu_runtime", "xpu_driver", "privateuse1_runtime"])
def test_launches_of_any_back_end_explain_idle_time(report_on, tmp_path, calls):
    trace = Trace().launch("aten::mm", "gemm", 100, 100)
    trace.add("user_annotation", "next_batch", 200, 300).launch("aten::mm", "gemm", 510, 100)
    for event in trace.events:
        event["cat"] = event["cat"].replace("cuda_runtime", calls)
    (device,) = devices(report_on(trace.write(tmp_path / "t.json")))
    assert device["idle_ns"]["data_loading"] == 300_000 and not device["idle_ns"].get("unknown")


def mtia():
    work = [("fc", 0, 500), ("event_wait", 500, 200), ("dma_request", 700, 300)]
    on_device = (span(77, *piece) | {"cat": "mtia_ccp_events"} for piece in work)
    return [process_named(77, "MTIA 2"), *on_device], 2


def ascend():
    """With its name last, and with the lanes in which msprof sums up the same time again."""
    tasks = [("AI_CORE", 0, 500), ("EVENT_WAIT", 500, 200), ("SDMA_SQE", 700, 300)]
    on_device = (span(81_920_417, *task, **{"Task Type": task[0]}) for task in tasks)
    summed = span(81_920_545, "Computing", 0, 500), process_named(81_920_545, "Overlap Analysis")
    return [*on_device, *summed, process_named(81_920_417, "Ascend Hardware")], 0


def rocm_profile_data():
    return [
        {},
        process_named("3", "GPU3"),
        span("3", "Cijk_Ailk", 0, "500", desc="KernelExecution"),
        span("3", "CopyHostToDevice", 700, "300", desc="CopyHostToDevice"),
        span("3", "forward", 0, "1000", desc="UserMarker frame: 2 ops"),
        span("3", "Graph 0x1", 0, "1000", kernels="2"),
        span("4711", "hipLaunchKernel", 0, "900", desc=""),
    ], 3


@pytest.mark.parametrize("producer", [mtia, ascend, rocm_profile_data])
def test_work_counts_and_waits_and_markers_do_not(cli, tmp_path, producer):
    events, device = producer()
    outcome = cli("report", "--json", written(tmp_path, events)).succeeds()
    report = json.loads(outcome.stdout)
    assert busy_and_idle(report) == {device: (800, 200)} and outcome.stderr == ""
    assert devices(report)[0]["split_ns"]["copy"] == 300_000


@pytest.mark.parametrize(
    ("events", "named"),
    [
        ([span(5, "conv", 0, 9, stream=1) | {"cat": "zeta_jobs"}], "category 'zeta_jobs' on pid 5"),
        ([span(5, "conv", 0, 9) | {"cat": "hpu_op"}], "category 'hpu_op' on pid 5"),
        (
            [span(5, "fusion.1", 0, 9), process_named(5, "/device:TPU:0")],
            "no category on /device:TPU:0",
        ),
        ([span(5, "main", 0, 9) | {"cat": "fee"}, process_named(5, "MainProcess")], None),
    ],
)
def test_what_looks_like_device_work_and_is_not_understood_is_named(cli, tmp_path, events, named):
    said = cli("report", written(tmp_path, events)).succeeds().stderr
    assert f"do not count as busy time: {named}" in said if named else said == ""


def two_launches(op_ids, call_ids, correlations=(901, 902)):
    trace = Trace()
    for at, op in enumerate(("aten::add", "aten::mul")):
        own = [{} if ids[at] is None else {"External id": ids[at]} for ids in (op_ids, call_ids)]
        link = {"correlation": correlations[at]}
        trace.add("cpu_op", op, 100 * at, 40, **own[0])
        trace.add("cuda_runtime", "hipLaunchKernel", 100 * at + 10, 10, **link, **own[1])
        trace.add("kernel", "k", 100 * at + 30, 5 + at, pid=0, tid=7, **link, **own[1])
    return trace


@pytest.mark.parametrize(
    ("op_ids", "call_ids", "correlations"),
    [
        ((1, 2), (None, None), (901, 902)),
        ((None, None), (None, None), (901, 902)),
        ((7, 7), (7, 7), (901, 902)),
        ((3, 3 + 2**24), (3, 3 + 2**24), (9, 9 + 2**25)),
        ((2**63 + 5, 2**64 - 1), (2**63 + 5, 2**64 - 1), (-(2**31), 2**63)),
    ],
)
def test_each_kernel_has_its_op_whatever_the_ids(
    report_on, tmp_path, op_ids, call_ids, correlations
):
    report = report_on(two_launches(op_ids, call_ids, correlations).write(tmp_path / "t.json"))
    assert times(report, "ops") == {"aten::add": 5, "aten::mul": 6}


def test_where_a_file_has_ids_a_launch_without_one_has_no_op(report_on, tmp_path):
    report = report_on(two_launches((1, 2), (1, None)).write(tmp_path / "t.json"))
    assert times(report, "ops") == {"aten::add": 5, "": 6}


@pytest.mark.parametrize("suffix", ["", " [clone .kd]", ".kd", " [clone .part.0] [clone .kd]"])
def test_a_label_leaves_out_what_the_compiler_added(suffix):
    name = f"void at::native::index_kernel<4, at::native::fill_functor<int> >(long){suffix}"
    assert kernel_label(name).partition("#")[0] == "index_kernel<fill_functor>"


def test_field_case_of_a_rocm_name(report_on):
    (kernel,) = report_on(shared("cases/rocm_kd_names.json"))["kernels"]
    assert kernel["label"].startswith("reduce_kernel<sum_functor>")


def test_backward_work_of_a_real_job_has_the_forward_threads_annotation(report_on):
    report = report_on(shared("traces/dlrm_8_ranks"))
    assert times(report, "annotations")["## backward ##"] == 4365


def training(trace, tid, autograd_tid, start):
    numbered = {"Sequence number": 40, "Fwd thread id": 0}
    trace.add("cpu_op", "aten::mm", start, 10, tid=tid, **numbered)
    trace.add("user_annotation", f"backward of {tid}", start + 50, 200, tid=tid)
    trace.launch("MmBackward0", "gemm", start + 100, 30, op_args=numbered | {"Fwd thread id": 1})
    for event in trace.events[-3:-1]:
        event["tid"] = autograd_tid
    return trace


def test_the_forward_thread_is_found_though_it_runs_backward_ops_and_a_loader_runs_more_ops(
    report_on, tmp_path
):
    trace = training(Trace(), 1, 2, 0)
    trace.add("cpu_op", "autograd::engine::evaluate_function: AccumulateGrad", 200, 5)
    for at in range(20):
        trace.add("cpu_op", "aten::stack", 10 * at, 5, tid=3, **{"Sequence number": 0})
    report = report_on(trace.write(tmp_path / "t.json"))
    assert times(report, "annotations") == {"backward of 1": 30}


def test_of_two_threads_that_train_neither_is_guessed(report_on, tmp_path):
    trace = training(training(Trace(), 1, 2, 0), 3, 2, 20)
    assert times(report_on(trace.write(tmp_path / "t.json")), "annotations") == {"": 60}
