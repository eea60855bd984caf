"""The observer and the annotations, with real PyTorch and the real nvtx package."""

import json
import sys
from collections import Counter


def test_shapes_equal_torch_profilers_and_odd_tensors_do_no_harm(run):
    script = """
        import json, torch

        def work():
            matrix = torch.ones(3, 4, dtype=torch.bfloat16)
            torch.cat([matrix.t(), matrix.t()]).long().sum(dim=[0])

        with torch.profiler.profile(record_shapes=True) as profiler:
            work()
        profiler.export_chrome_trace("peer.json")
        print(json.dumps(json.load(open("peer.json"))["traceEvents"]))
        torch.eye(3).to_sparse() * 2
        torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]) * 2
    """
    job = run(script, "--record-shapes").succeeds()
    keys, names = (
        ("Input Dims", "Input Strides", "Input type"),
        ("aten::cat", "aten::t", "aten::sum"),
    )
    theirs = json.loads(job.stdout)
    for name in names:
        expected = next(event["args"] for event in theirs if event["name"] == name)
        ours = job.traces().of("cpu_op", name=name)[0]["args"]
        assert [ours[key] for key in keys] == [expected[key] for key in keys]
    assert job.traces().of("cpu_op", name="aten::mul")[0]["args"]["Input Dims"][0] == [3, 3]


def test_backward_ops_point_to_their_forward_ops(run):
    traces = (
        run("import torch; torch.ones(2, requires_grad=True).exp().sum().backward()")
        .succeeds()
        .traces()
    )
    at = {op["start_ns"]: op for op in traces.of("cpu_op")}
    ends = {(flow["id"], flow["ph"]): at[flow["start_ns"]] for flow in traces.of("fwdbwd")}
    pairs = [(ends[number, "s"], ends[number, "f"]) for number, phase in ends if phase == "s"]
    assert {(a["name"], b["name"]) for a, b in pairs} == {
        ("aten::exp", "ExpBackward0"),
        ("aten::sum", "SumBackward0"),
    }
    assert all(a["args"]["Sequence number"] == b["args"]["Sequence number"] for a, b in pairs)
    assert not any("Input Dims" in op["args"] for op in at.values())


def test_kernel_in_a_compiled_region_links_to_the_region(simulate):
    job = simulate("""
        import torch

        def backend(graph, _):
            return lambda *inputs: (sim.launch("triton_fused"), graph(*inputs))[1]

        compiled = torch.compile(lambda x: x.sin() + 1, backend=backend, fullgraph=True)
        compiled(torch.ones(4))
        print(torch.autograd.profiler._is_profiler_enabled, torch._C._autograd._profiler_enabled())
    """).succeeds()
    ((_, op),) = job.traces().links()
    assert op.startswith("Torch-Compiled Region") and job.stdout == "False False\n"


def test_nvtx_package_and_garbage_collections_appear_with_no_gpu(run):
    job = run("""
        import gc, threading, nvtx
        with nvtx.annotate("outer", domain="mine", payload=7):
            started = nvtx.start_range("started")
            nvtx.mark("marked")
            gc.collect()
        close = nvtx.annotate("in thread")(nvtx.end_range)
        thread = threading.Thread(target=close, args=(started,), name="closer")
        thread.start()
        thread.join()
    """).succeeds()
    traces = job.traces()
    assert traces.names("user_annotation", "instant") == ["outer", "started", "marked", "in thread"]
    (outer,) = traces.of("user_annotation", name="outer")
    assert outer["args"].items() >= {"domain": "mine", "payload": 7}.items()
    assert any(
        outer["start_ns"] < gc["start_ns"] < gc["end_ns"] < outer["end_ns"]
        for gc in traces.of("python_gc")
    )
    assert "closer" in [event["args"]["name"] for event in traces.events if event["ph"] == "M"]


def test_running_out_of_registered_nvtx_strings_is_said(run):
    script = "import nvtx\nfor n in range(9000): nvtx.mark(f'{n:01000}')"
    job = run(script, "--no-trace", "--observer", "jsonl").succeeds()
    assert job.stderr.count("too many NVTX strings") == 1
    assert job.counts()["activities"]["instant"] == 9000


def test_ranks_that_start_at_once_compile_once_and_a_prebuilt_observer_needs_no_compiler(
    kinestream, run, tmp_path
):
    (tmp_path / "cxx").write_text(f'#!/bin/sh\necho built >> {tmp_path}/builds\nexec c++ "$@"\n')
    (tmp_path / "cxx").chmod(0o755)
    cache = {"KINESTREAM_CACHE_DIR": tmp_path / "cache", "TMPDIR": tmp_path}
    ranks = 'for rank in 0 1 2; do RANK=$rank "$0" -c "import torch; torch.ones(1)" & done; wait'
    job = kinestream(
        "run", "--", "sh", "-c", ranks, sys.executable, CXX=tmp_path / "cxx", **cache
    ).succeeds()
    assert (tmp_path / "builds").read_text() == "built\n"
    assert job.traces().names("cpu_op").count("aten::ones") == 3
    assert {trace["distributedInfo"]["rank"] for trace in job.traces().files} == {0, 1, 2}

    job = run("import torch; torch.zeros(1)", CXX="no-such-compiler", **cache).succeeds()
    assert "aten::zeros" in job.traces().names("cpu_op")


def test_without_a_compiler_the_job_keeps_gpu_data_and_one_line_says_how_to_get_ops(
    simulate, kinestream, tmp_path
):
    script = """
        import nvtx, torch
        from torch.profiler import record_function
        with nvtx.annotate("range"):
            torch.ones(1)
            sim.launch("kernel")

        def marked(x):
            with record_function("scripted"):
                return x + 1

        assert torch.jit.script(marked)(torch.ones(1)) == 2
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        for _ in range(3):
            with record_function("forward"):
                assert torch.compile(marked, fullgraph=True, backend="eager")(torch.ones(1)) == 2
            optimizer.step()
    """
    bare = {
        "KINESTREAM_CACHE_DIR": tmp_path / "cache",
        "TMPDIR": tmp_path,
        "CXX": "no-such-compiler",
    }
    job = simulate(script, **bare).succeeds()
    names = job.traces().names("user_annotation", "kernel", "cpu_op")
    assert [one for one in names if one in ("range", "kernel")] == ["range", "kernel"]
    assert names.count("forward") == 3 and "ProfilerStep#2" in names and "aten::ones" not in names
    assert job.stderr.count("kinestream doctor --build") == 1
    doctor = kinestream("doctor", "--build", **bare).finish()
    assert doctor.status == 1 and "FAIL  observer   there is no C++ compiler" in doctor.stdout


def test_doctor_builds_the_observer_and_gives_a_fix_for_each_failure(kinestream):
    doctor = kinestream("doctor", "--build", "--trace-dir", "/proc/traces").finish()
    lines = doctor.stdout.splitlines()
    assert any(line.startswith("ok    observer") for line in lines)
    failed = [at for at, line in enumerate(lines) if line.startswith("FAIL")]
    assert [lines[at + 1].strip() for at in failed] == [
        "fix: choose another folder with --trace-dir"
    ]
    assert doctor.status == 1


def test_steps_are_right_after_a_profiler_with_many_optimizers_and_with_a_compiled_one(
    run, report_on
):
    script = """
        import torch
        model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(4)])
        def train(count, *steps):
            for _ in range(count):
                model(torch.ones(8)).sum().backward()
                for step in steps:
                    step()
        first = torch.optim.SGD(model.parameters(), lr=0.1)
        with torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1)
        ) as profiler:
            train(3, first.step, profiler.step)
        train(5, first.step)
        train(6, *(torch.optim.Adam([one]).step for one in model.parameters()))
        train(7, torch.compile(torch.optim.RMSprop(model.parameters()).step, backend="eager"))
    """
    job = run(script, "--files", "store", "--slow-step-factor", 0).succeeds()
    assert len(report_on(job.folder)["processes"][0]["steps"]) == 21


def test_cupti_is_let_go_before_the_monitor_of_torch_profiler_starts(simulate):
    script = """
        import torch
        from torch.profiler._cupti_monitor import CuptiMonitor
        class Monitor:
            @property
            def _started(self):
                print(sim.knob("subscribed"))
                raise SystemExit
        print(sim.knob("subscribed"))
        CuptiMonitor.start(Monitor())
    """
    assert simulate(script, "--no-trace").succeeds().stdout == "1\n0\n"


def test_a_compiled_optimizer_has_its_steps_and_no_further_break_or_frame(run, start):
    script = """
        import torch
        from torch._dynamo.utils import counters
        class Plain(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    weight.sub_(weight.grad)
        class Derived(torch.optim.SGD):
            def step(self):
                super().step()
        model, average = torch.nn.Linear(8, 1), torch.zeros(1)
        for make, options, is_whole in (
            (torch.optim.SGD, {"foreach": False}, False),
            (torch.optim.Adam, {"foreach": True}, False),
            (torch.optim.AdamW, {}, False),
            (Derived, {}, False),
            (Plain, {"defaults": {}}, True),
        ):
            torch._dynamo.reset(), counters.clear()
            optimizer = make(model.parameters(), **options)
            if make is torch.optim.AdamW:  # so that there is a graph after the step too
                optimizer.register_step_post_hook(lambda *_: average.add_(model.bias.detach()))
            update = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=is_whole)
            for step in (update, update, update, optimizer.step):
                model(torch.ones(8)).sum().backward()
                step()
            frames = counters["frames"]["total"] if make.__module__ != __name__ else None
            print(sum(counters["graph_break"].values()), frames)
    """
    job = run(script)
    assert start(sys.executable, "job.py").succeeds().stdout == job.succeeds().stdout
    names = [name for name in job.traces().names("user_annotation") if "Optimizer.step" in name]
    assert Counter(name.partition("#")[2] for name in names) == {
        **{f"{name}.step": 4 for name in ("SGD", "Adam", "AdamW")},
        "Derived.step": 5,  # PyTorch annotates both levels of the step that is not compiled
        "Plain.step": 1,
    }
