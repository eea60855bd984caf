"""Graphs, autograd's thread, several GPUs and other profilers, on the CUDA build."""

import json
from collections import Counter

import kinestream as api
import pytest
from websockets.sync.client import connect

from tests import standin
from tests.planted_causes import assert_predicted


def incidents_of(job):
    return api.report(job.folder)["incidents"]


def test_kernels_that_torch_compile_replays_stand_under_the_users_spans(on_cuda):
    script = """
        import torch, torch._inductor.config
        from torch.profiler import record_function
        torch._inductor.config.compile_threads = 1
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).cuda()
        compiled = torch.compile(model, mode="reduce-overhead")
        def step(forward, backward):
            with record_function(forward):
                loss = compiled(torch.ones(8, 64, device="cuda")).sum()
            with record_function(backward):
                loss.backward()
            model.zero_grad()
        for _ in range(3):  # in which the graphs are captured
            step("warm-up", "warm-up")
        torch.cuda._sleep(1)
        for _ in range(10):
            step("fwd", "bwd")
        torch.cuda.synchronize()
    """
    kernels = on_cuda(script).succeeds().traces().of("kernel")
    (warm,) = (one["ts"] for one in kernels if "spin_kernel" in one["name"])
    replayed = [one for one in kernels if "graph id" in one["args"] and one["ts"] > warm]
    spans = {(one["name"], one["args"]["Annotation"]) for one in replayed if "gemm" in one["name"]}
    assert spans == {("simulated_gemm_tn", "fwd"), ("simulated_gemm_nt", "bwd")}
    assert {one["args"]["Annotation"] for one in replayed if "triton" in one["name"]} == {
        "fwd",
        "bwd",
    }


@pytest.mark.parametrize("end_of_step", ["optimizer.step()", "kinestream.step()"])
def test_each_replay_of_a_graph_that_holds_a_step_is_a_step(on_cuda, end_of_step):
    script = f"""
        import os, time, kinestream, torch
        model, inputs = torch.nn.Linear(8, 8).cuda(), torch.ones(4, 8, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
        def step():
            model(inputs).sum().backward()
            {end_of_step}
        step()
        whole, forward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(whole):
            step()
        with torch.cuda.graph(forward):
            model(inputs)
        if not (child := os.fork()):  # where any call of CUDA raises
            kinestream.step()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        step()
        for _ in range(100):
            forward.replay()
            time.sleep(0.01)
            whole.replay()
        torch.cuda.synchronize()
    """
    job = on_cuda(script, "--budget", 1).succeeds()
    process = max(api.report(job.folder)["processes"], key=lambda one: len(one["steps"]))
    replays = process["steps"][3:]
    assert [one["number"] for one in replays] == [*range(3, 103)]
    assert len({one["split_ns"]["busy"] for one in replays}) == 1  # each has the same work
    assert min(one["duration_ns"] for one in replays) > 10**7


def test_a_slow_step_on_two_gpus_counts_its_time_once(on_cuda):
    script = """
        import time, torch
        weight = torch.nn.Parameter(torch.ones(8, device="cuda:0"))
        optimizer = torch.optim.SGD([weight], 0.1)
        def planted():
            time.sleep(1)
        for step in range(40):
            (weight * 2).sum().backward()
            torch.ones(8, device="cuda:1").sum().item()
            planted() if step == 25 else time.sleep(0.05)
            optimizer.step()
    """
    job = on_cuda(script, "--stack-hz", 50).succeeds()  # at 10, one late sample is the whole margin
    (slow,) = (one for one in incidents_of(job) if one["details"].get("step") == 25)
    assert slow["details"]["line"]["function"] == "planted"
    assert 0.9e9 < slow["details"]["line_ns"] <= slow["details"]["time_ns"]


def test_a_diff_on_two_gpus_gives_a_line_its_time_on_the_clock(on_cuda, kinestream):
    script = """
        import time, kinestream, torch
        def planted():
            time.sleep({})
        for _ in range(30):
            for device in range(2):
                torch.ones(8, device=device).sum().item()
            planted()
            kinestream.step()
    """
    for name, seconds in (("before", 0.05), ("after", 0.1)):
        on_cuda(script.format(seconds), "--trace-dir", name).succeeds()
    found = json.loads(kinestream("diff", "before", "after", "--json").succeeds().stdout)
    assert "planted" in found["lines"][0]["label"]
    assert 40e6 < found["lines"][0]["change_ns"] < 60e6


def test_a_slow_span_around_backward_has_the_work_of_autograds_thread(on_cuda):
    script = """
        import time, kinestream, sim, torch
        class Late(torch.autograd.Function):
            forward = staticmethod(lambda context, values: values + 1)
            @staticmethod
            def backward(context, gradient):
                time.sleep(1 if request == 20 else 0.03)
                torch.cuda._sleep(20_000_000)
                return gradient
        weight = torch.ones(8, device="cuda", requires_grad=True)
        for request in range(30):
            with kinestream.span("request", number=request):
                loss = Late.apply(weight).sum()
                with torch.profiler.record_function("gradients"):
                    loss.backward()
            torch.cuda.synchronize()
    """
    job = on_cuda(script, "--linger", 100)
    job.says("serving for")
    (slow,) = (one for one in incidents_of(job) if one["details"]["metadata"] == {"number": 20})
    details = slow["details"]
    assert details["cause"] == "op" and "LateBackward" in details["name"]
    assert 20e6 < details["gpu_ns"] < 21e6 and details["line"]["function"] == "Late.backward"
    assert details["line"]["file"].endswith("job.py")

    with connect(f"ws{job.url[4:]}view", proxy=None, max_size=None) as page:
        page.send(json.dumps({"type": "search", "text": "request"}))
        messages = map(json.loads, page)
        found = next(one for one in messages if one["type"] == "found")
        page.send(json.dumps(found["place"] | {"type": "select"}))
        selection = next(one for one in messages if one["type"] == "selection")
    assert 20e6 < selection["work_ns"] < 21e6
    job.stop()


PROFILED = """
    import torch
    from torch.profiler import ProfilerActivity, profile
    value = torch.zeros(8, device="cuda")
    def work(op):
        for _ in range(50):
            op(1)
        torch.cuda.synchronize()
    work(value.add_)
    with profile(activities=[{activities}]) as profiler:
        work(value.mul_)
    work(value.sub_)
    events = profiler.events()
    print(sum(event.name == "aten::mul_" for event in events))
    print(sum(event.device_type == torch.autograd.DeviceType.CUDA for event in events))
"""


def test_a_window_of_torch_profiler_with_cpu_activities_only_leaves_us_the_gpu(on_cuda):
    job = on_cuda(PROFILED.format(activities="ProfilerActivity.CPU")).succeeds()
    assert job.stdout.split() == ["50", "0"] and "no GPU activity" not in job.stderr
    ops = Counter(op for _, op in job.traces().links())
    assert ops == {"aten::fill_": 1, "aten::add_": 50, "aten::mul_": 50, "aten::sub_": 50}


def test_a_window_with_cuda_activities_gets_cupti_and_all_its_kernels(on_cuda):
    job = on_cuda(
        PROFILED.format(activities="ProfilerActivity.CPU, ProfilerActivity.CUDA")
    ).succeeds()
    assert job.stdout.split() == ["50", "50"]
    assert "no GPU activity: torch.profiler started" in job.stderr
    traces = job.traces()
    assert Counter(op for _, op in traces.links()) == {"aten::fill_": 1, "aten::add_": 50}
    assert traces.names("cpu_op").count("aten::sub_") == 50


def test_a_cpu_only_window_that_toggles_cuda_gets_cupti(on_cuda):
    script = """
        import sim, torch
        from torch.profiler import ProfilerActivity, profile
        torch.ones(1, device="cuda")
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            for activity in (ProfilerActivity.CPU, ProfilerActivity.CUDA):
                profiler.toggle_collection_dynamic(False, [activity])
                print(sim.knob("subscribed"))
    """
    job = on_cuda(script).succeeds()
    assert job.stdout.split() == ["1", "0"] and "torch.profiler started" in job.stderr


def test_proton_gets_cupti_unless_it_has_another_backend(on_cuda):
    script = """
        import sys, sim, torch, triton.profiler as proton
        torch.ones(1, device="cuda")
        # Its native part brings a libcupti of its own, which needs a real driver.
        profile = sys.modules["triton.profiler.profile"]
        profile.libproton.start = lambda *_: print(sim.knob("subscribed"))
        profile.HookManager.register = lambda *_: None
        proton.start(backend="instrumentation")
        proton.start()
    """
    job = on_cuda(script).succeeds()
    assert job.stdout == "1\n0\n" and "Triton's Proton started" in job.stderr


def test_the_simulated_gpu_keeps_the_order_and_the_times_that_cuda_promises(
    start, cuda_build, tmp_path
):
    script = """
import ctypes, torch
gpu = ctypes.CDLL(None)
gpu.standin_set_kernel_ns(b"Mul", ctypes.c_int64(30_000_000))
values, side = torch.full((4,), 7, device="cuda"), torch.cuda.Stream()
began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
began.record()
values * 2
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    torch.cuda._sleep(10_000_000)
    ended.record()
ended.synchronize()
print(values.tolist(), began.elapsed_time(ended) >= 40)
"""
    job = start(cuda_build.python, "-c", script, STANDIN_LOG=tmp_path).succeeds()
    assert job.stdout == "[7, 7, 7, 7] True\n"
    _, product, spin, copy = standin.read_log(next(tmp_path.glob("*.tsv")))
    assert [one.end_ns - one.start_ns for one in (product, spin)] == [30_000_000, 10_000_000]
    assert product.stream != spin.stream and product.end_ns <= spin.start_ns
    assert copy.category == "gpu_memcpy" and spin.end_ns <= copy.start_ns


def test_a_loader_and_a_sync_have_the_step_that_their_fix_gives(on_cuda):
    script = """
        import time, sim, torch

        sim.set_kernel_time("gemm", 20_000_000)
        model = torch.nn.Linear(4, 4).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for loads, syncs in [(True, True), (False, True), (True, False)]:
            began = time.perf_counter_ns()
            for _ in range(20):
                with torch.profiler.record_function("load_batch"):
                    time.sleep(0.03 * loads)
                loss = model(torch.ones(2, 4, device="cuda")).sum()
                loss.backward()
                syncs and loss.item()
                optimizer.step()
            torch.cuda.synchronize()
            print((time.perf_counter_ns() - began) // 20)
    """
    job = on_cuda(script).succeeds()
    measured = dict(zip(("data_loading", "sync"), map(int, job.stdout.split()[1:]), strict=True))
    found = {own["rule"]: own for own in api.report(job.folder, steps="2-18")["findings"]}
    for rule, measured_ns in measured.items():
        assert not found[rule]["at_most"]
        assert 40e6 <= found[rule]["predicted_step_ns"] < found[rule]["step_ns"] - 20e6
        assert_predicted(rule, found[rule], measured_ns)
