"""Links, from the stand-in's buffers through the real collector, socket and correlator."""

import gzip
import json
import re
import shutil
from collections import Counter

import kinestream
import pytest

from tests.support import GPU_WORK, eventually, shared


@pytest.mark.parametrize("release", ["12.9", "13.5"])
def test_kernels_of_nested_ops_reach_all_three_sinks_linked(simulate, release):
    script = """
        import random
        sim.set_knobs(buffer_records=97, shuffle=1)
        def run_op(depth):
            with sim.op(name := f"op {random.randrange(40)}"):
                for _ in range(depth):
                    run_op(depth - 1)
                sim.launch(f"kernel of {name}", ns=200)
        random.seed(0)
        for _ in range(100):
            run_op(3)
        print(sim.knob("correlation"), sim.knob("pushes") - sim.knob("pops"), sim.knob("misuses"))
    """
    job = simulate(script, "--linger", 80, release=release)
    viewer = job.viewer()
    launched, unpopped, misuses = map(int, job.line().split())
    assert launched > 1500 and unpopped == misuses == 0
    job.says("serving for")

    links = job.traces().links()
    assert len(links) == launched
    assert all(kernel == f"kernel of {op}" for kernel, op in links)
    assert Counter((k.name, k.op) for k in viewer.until_end().activities("kernel")) == Counter(
        links
    )
    per_op = Counter(op for _, op in links)
    assert {s.labels["kernel"]: s.value for s in job.samples("kernel_duration_seconds_count")} == {
        f"kernel of {op}": count for op, count in per_op.items()
    }
    seconds = {s.labels["op"]: s.value for s in job.samples("op_gpu_seconds_total")}
    assert seconds == pytest.approx({op: count * 200e-9 for op, count in per_op.items()})
    assert job.stop().status == 0


def test_real_trace_as_shuffled_raw_records_gives_kinetos_links(simulate):
    path = shared("traces/a100_ddp_nccl.json.gz")
    job = simulate(f"import play_trace; play_trace.play({str(path)!r})").succeeds()

    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    expected = {
        e["args"]["correlation"]: e["args"]["External id"]
        for e in events
        if e.get("cat") in GPU_WORK
    }
    traces = job.traces()
    kinetos_id = {op["args"]["External id"]: op["args"]["was"] for op in traces.of("cpu_op")}
    found = [
        (e["args"]["correlation"], kinetos_id[e["args"]["External id"]])
        for e in traces.of(*GPU_WORK)
    ]
    assert len(found) == 3774
    assert dict(found) == expected


def test_one_graph_launch_owns_421_kernels_in_two_buffers(simulate):
    job = simulate("""
        sim.set_knobs(buffer_records=300, shuffle=2)
        with sim.op("replay"):
            print(sim.graph_launch("node", 421))
    """).succeeds()
    traces = job.traces()
    assert traces.links() == [("node", "replay")] * 421
    assert {kernel["args"]["correlation"] for kernel in traces.of("kernel")} == {int(job.stdout)}
    assert len(traces.of("ac2g")) == 2 * 421


def test_kernel_outside_any_op_has_no_link_though_an_op_has_its_number(simulate):
    job = simulate("""
        for _ in range(30):
            with sim.op("bystander"):
                pass
        sim.set_knobs(correlation=22)
        sim.launch("stray")
    """).succeeds()
    traces = job.traces()
    assert 23 in [op["args"]["External id"] for op in traces.of("cpu_op")]
    for event in (*traces.of("kernel"), *traces.of("cuda_runtime")):
        assert event["args"]["correlation"] == 23 and "External id" not in event["args"]
    assert traces.links() == [("stray", None)]


@pytest.mark.parametrize("release", ["12.9", "13.5"])
def test_two_threads_in_different_ops_at_once(simulate, release):
    script = """
        import threading
        together = threading.Barrier(2)

        def work(name):
            for _ in range(50):
                with sim.op(name):
                    together.wait()
                    sim.launch(f"{name} kernel")
                    together.wait()

        sim.set_knobs(buffer_records=7, shuffle=3)
        threads = [threading.Thread(target=work, args=(name,)) for name in ("left", "right")]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    """
    traces = simulate(script, release=release).succeeds().traces()
    assert Counter(traces.links()) == {("left kernel", "left"): 50, ("right kernel", "right"): 50}
    assert len({(op["name"], op["tid"]) for op in traces.of("cpu_op")}) == 2


def test_kernel_stamped_before_its_launch(simulate):
    job = simulate("""
        sim.checkpoint()
        sim.set_knobs(skew_ns=2000)
        with sim.op("op"):
            sim.launch("early")
    """)
    viewer = job.viewer()
    traces = job.succeeds().traces()
    (kernel,) = viewer.until_end().activities("kernel")
    assert (kernel.op, kernel.launch_ns - kernel.start_ns, kernel.launch_delay_ns) == (
        "op",
        2000,
        0,
    )
    assert traces.links() == [("early", "op")]
    assert traces.of("ac2g") == []


def test_wrapped_correlation_id_never_finds_a_stale_launch(simulate):
    job = simulate("""
        for quarter in range(4):
            sim.set_knobs(correlation=(quarter << 30) + 6)
            with sim.op(f"old {quarter}"):
                sim.launch("old")
        sim.flush()
        sim.set_knobs(correlation=6)
        sim.launch("wrapped")
        sim.set_knobs(correlation=(1 << 30) + 6, untraced_calls=1)
        sim.launch("wrapped, with no launch record")
    """).succeeds()
    assert job.traces().links() == [
        *(("old", f"old {quarter}") for quarter in range(4)),
        ("wrapped", None),
        ("wrapped, with no launch record", None),
    ]


def test_kernel_is_linked_while_its_op_and_annotation_are_still_open(simulate):
    job = simulate("""
        with sim.annotation("epoch"), sim.op("long op"):
            sim.launch("kernel")
            sim.checkpoint()
    """)
    viewer = job.viewer()
    (kernel,) = viewer.wait_for(lambda: viewer.activities("kernel"))
    assert (kernel.op, kernel.annotation) == ("long op", "epoch")
    viewer.wait_for(lambda: set(viewer.batches[-1].open_spans["name"]) == {"epoch", "long op"})
    job.succeeds()


def test_an_async_range_is_no_annotation_in_the_store_or_in_the_trace_files(simulate, tmp_path):
    job = simulate("""
        started = sim.begin("async", kind=2, flags=2)
        sim.launch("bare")
        inner = sim.begin("inner", kind=2)
        sim.launch("inside")
        sim.end(inner), sim.end(started)
    """).succeeds()
    shutil.copytree(job.folder, files := tmp_path / "files", ignore=shutil.ignore_patterns("store"))
    for path in (job.folder / "store", files):
        rows = (row for batch in kinestream.read(path) for row in batch)
        found = {row.name: row.annotation for row in rows if row.kind == kinestream.Kind.KERNEL}
        assert found == {"bare": None, "inside": "inner"}


def test_ops_that_end_out_of_order_or_elsewhere_leave_the_id_stack_right(simulate):
    job = simulate("""
        import threading
        outer, middle, inner = map(sim.begin, ["outer", "middle", "inner"])
        detached = sim.begin("async", flags=2)
        sim.end(middle)
        sim.launch("in inner")
        for key in (inner, detached):
            ender = threading.Thread(target=sim.end, args=(key,))
            ender.start()
            ender.join()
        with sim.op("next"):
            pass
        sim.launch("in outer")
        sim.end(outer)
        sim.launch("in none")
        print(sim.knob("pushes") - sim.knob("pops"), sim.knob("misuses"))
    """).succeeds()
    assert job.stdout == "0 0\n"
    assert job.traces().links() == [("in inner", "inner"), ("in outer", "outer"), ("in none", None)]
    assert "async" in job.traces().names("cpu_op")


def test_backward_on_autograds_thread_takes_the_forward_threads_annotation(on_cuda):
    script = """
        import torch
        loss = (torch.ones(4, device="cuda", requires_grad=True) * 2).sum()
        gradient = torch.ones((), device="cuda")
        with torch.profiler.record_function("backward pass"):
            loss.backward(gradient)
        torch.cuda.synchronize()
    """
    traces = on_cuda(script).succeeds().traces()
    of_autograd = {
        call["args"]["correlation"]
        for call in traces.of("cuda_runtime")
        if call["tid"] != call["pid"]
    }
    kernels = [one for one in traces.of("kernel") if one["args"]["correlation"] in of_autograd]
    assert {kernel["args"].get("Annotation") for kernel in kernels} == {"backward pass"}
    assert traces.names("gpu_user_annotation") == ["backward pass"]


def test_captured_launch_yields_no_kernel_and_nested_driver_call_no_second_link(simulate):
    job = simulate("""
        with sim.op("op"):
            with sim.Graph():
                sim.launch("captured")
            sim.set_knobs(nested_driver=1)
            sim.launch("real")
    """).succeeds()
    traces = job.traces()
    assert traces.links() == [("real", "op")]
    launches = [name for name in traces.names("cuda_runtime", "cuda_driver") if "Launch" in name]
    assert launches == ["cudaLaunchKernel", "cudaLaunchKernel", "cuLaunchKernel"]


def test_unfinished_kernel_holds_back_its_buffer_and_the_lag_shows(simulate):
    job = simulate("""
        with sim.op("op"):
            sim.set_knobs(stuck=1)
            sim.launch("stuck")
        sim.checkpoint()
        sim.set_knobs(stuck=0)
    """)
    eventually(lambda: job.metric("gpu_lag_seconds") > 0.3)
    assert job.metric("activities_total", kind="cpu_op") == 1
    assert job.metric("activities_total", kind="kernel") == 0
    assert job.succeeds().traces().links() == [("stuck", "op")]


NAMES = [
    'a "quote"',
    "back\\slash",
    "new\nline",
    "a\ttab",
    "emoji 🔥",
    "<img src=x onerror=alert(1)>",
]


def test_any_name_survives_every_sink(simulate, page):
    script = f"""
        for name in [*{NAMES!r}, b"bad \\xc0 byte", "\\x1b[2Jescape"]:
            with sim.op(name):
                sim.launch(name)
    """
    job = simulate(script, "--linger", 80)
    job.says("serving for")
    names = [*NAMES, "bad \ufffd byte", "\x1b[2Jescape"]
    assert job.traces().links() == [(name, name) for name in names]
    assert [(k.name, k.op) for k in job.viewer().until_end().activities("kernel")] == [
        (n, n) for n in names
    ]
    assert [sample.labels["op"] for sample in job.samples("op_gpu_seconds_total")] == [
        name.replace("\x1b", r"\x1b").replace("\t", r"\t") for name in names
    ]
    assert not re.search(rb"[\0-\t\v-\x1f\x7f]", job.get("metrics"))
    page.goto(job.url)
    page.locator("#top", has_text="<img src=x").wait_for()
    assert page.locator("img").count() == 0
    assert all(line.startswith("kinestream: ") for line in job.stop().stderr.splitlines())
    assert "\x1b" not in job.stderr
