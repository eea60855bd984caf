"""The collector against CUPTI's documented habits, through the stand-in."""

import json
import os
import re
import subprocess
import sys
from collections import Counter

import pytest

from tests import standin
from tests.support import JOBS, ROOT, eventually, require


@pytest.mark.parametrize("release", standin.RELEASES)
def test_every_record_is_read_in_full_with_kinetos_names(simulate, release):
    script = """
        sim.set_knobs(device=1)
        with sim.op("op"):
            for cbid in (10, 16, 17):
                sim.gpu.standin_call(1, cbid)
            sim.gpu.standin_call(0, 310)
            sim.launch("_ZN2at6native4fillIfEEvPT_", 7, 1500)
            sim.graph_launch("node", 1)
            sim.memcpy(4000, 8, 500)
            sim.memcpy(64, 8, 32, peer=3)
            sim.memset(512, 8, 256)
            sim.gpu.standin_event_record(5, 8)
            print(sim.gpu.standin_event_record(5, 9))
            sim.gpu.standin_sync(2, 5, 7)
            sim.gpu.standin_event_record(5, 10)
            sim.gpu.standin_sync(4, 0, -1)
            sim.gpu.standin_overhead()
    """
    job = simulate(script, release=release).succeeds()
    traces, linked = job.traces(), {"External id": 1, "device": 1, "context": 2}
    found = {e["name"]: e for e in traces.events if e["ph"] == "X"}

    def args_of(name):
        return {k: v for k, v in found[name]["args"].items() if k not in ("correlation", "Op name")}

    shape = {
        "grid": [128, 2, 3],
        "block": [256, 4, 1],
        "registers per thread": 40,
        "shared memory": 1120,
    }
    assert args_of("void at::native::fill<float>(float*)") == linked | shape | {"stream": 7}
    assert args_of("node") == linked | shape | {
        "stream": 7,
        "graph id": 9,
        "graph node id": 9 << 32 | 1,
    }
    moved = linked | {"stream": 8, "memory bandwidth (GB/s)": 2}
    assert args_of("Memcpy HtoD (Pinned -> Device)") == moved | {
        "bytes": 4000,
        "memory bandwidth (GB/s)": 8,
    }
    assert args_of("Memcpy PtoP (Device -> Device)") == moved | {
        "bytes": 64,
        "fromDevice": 1,
        "inDevice": 1,
        "toDevice": 3,
    }
    assert args_of("Memset (Device)") == moved | {"bytes": 512}
    assert args_of("Stream Wait Event") == linked | {
        "cuda_sync_kind": "Stream Wait Event",
        "stream": 7,
        "wait_on_stream": -1 if release == "12.9" else 9,  # tracing events is intrusive there
        "wait_on_cuda_event_record_corr_id": -1 if release == "12.9" else int(job.stdout),
        "wait_on_cuda_event_id": 5,
    }
    assert args_of("Context Sync") == linked | {"cuda_sync_kind": "Context Sync", "stream": -1}
    assert found["Instrumentation"]["tid"] == found["op"]["tid"]
    assert args_of("cudaLaunchKernel") == {"External id": 1, "cbid": 211}
    assert not {"cudaGetLastError", "cudaSetDevice", "cudaGetDevice"} & found.keys()
    assert not traces.of("cuda_driver")


@pytest.mark.parametrize("release", ["12.9", "13.1"])
def test_real_libcupti_and_cupti_python_agree_with_our_decoder(simulate, build_standin, release):
    build_standin(release)
    job = simulate(
        "import cupti_oracle",
        release=release,
        STANDIN_REAL_LIBCUPTI=standin.real_libcupti(release),
        PYTHONPATH=f"{JOBS}:{standin.NVIDIA / 'common'}",
    ).succeeds()
    records, traces = json.loads(job.stdout), job.traces()
    assert {record["kind"] for record in records} == {1, 2, 4, 5, 10, 17, 22, 38, 39} | (
        {36} if release == "13.1" else set()
    )
    categories = {
        1: "gpu_memcpy",
        22: "gpu_memcpy",
        2: "gpu_memset",
        4: "cuda_driver",
        5: "cuda_runtime",
        10: "kernel",
        17: "overhead",
        38: "cuda_sync",
    }
    op_ids = {r["correlation_id"]: r["external_id"] for r in records if r["kind"] == 39}
    event_record = next(
        (r for r in records if r["kind"] == 36), {"stream_id": -1, "correlation_id": -1}
    )
    timed = [record for record in records if record["kind"] in categories]
    assert len(timed) == len(traces.of(*categories.values()))
    for r in timed:
        (ours,) = [
            e
            for e in traces.of(categories[r["kind"]])
            if (e["start_ns"], e["end_ns"]) == (r["start"], r["end"])
        ]
        if r["kind"] == 17:
            assert (ours["name"], r["overhead_kind"]) == ("Instrumentation", 2 << 16)
            continue
        same = {
            "correlation": "correlation_id",
            "device": "device_id",
            "context": "context_id",
            "stream": "stream_id",
            "bytes": "bytes",
            "cbid": "cbid",
            "toDevice": "dst_device_id",
            "fromDevice": "src_device_id",
            "graph id": "graph_id",
            "graph node id": "graph_node_id",
            "registers per thread": "registers_per_thread",
            "wait_on_cuda_event_id": "cuda_event_id",
        }
        expected = {key: r[field] for key, field in same.items() if r.get(field)}
        expected["External id"] = op_ids[r["correlation_id"]]
        if r["kind"] == 10:
            assert ours["name"] == r["name"]
            expected |= {
                size: [r[f"{size}_{axis}"] for axis in "xyz"] for size in ("grid", "block")
            }
            expected["shared memory"] = r["static_shared_memory"] + r["dynamic_shared_memory"]
        if r["kind"] == 38:
            expected["wait_on_stream"] = event_record["stream_id"]
            expected["wait_on_cuda_event_record_corr_id"] = event_record["correlation_id"]
        assert ours["tid"] == r.get("thread_id", r.get("stream_id"))
        assert expected.items() <= ours["args"].items()
    assert {"cudaLaunchKernel", "cudaGraphLaunch", "cuLaunchKernel"} <= set(
        traces.names("cuda_runtime", "cuda_driver")
    )


def _fixed_addresses():
    """Sanitizers older than the kernel's address randomisation fail to start under it."""
    return ["setarch", "-R"] if subprocess.run(["setarch", "-R", "true"]).returncode == 0 else []


def _plain_program(library, flags=()):
    command = [
        "cc",
        "-g",
        "-O1",
        "-Wall",
        "-Werror",
        "-rdynamic",
        *flags,
        *standin.includes(standin.NEWEST),
    ]
    return standin.compile_once("plain", [*command, JOBS / "plain.c", library, "-ldl", "-pthread"])


@pytest.mark.parametrize("release", ["12.9", "13.5"])
def test_c_program_is_profiled_through_injection_with_its_own_cupti(
    kinestream, build_standin, release
):
    # No KINESTREAM_LIBCUPTI: the collector must find the copy that the program has loaded.
    job = kinestream("run", "--", _plain_program(build_standin(release)), 2, 10, "fork").succeeds()
    traces = job.traces()
    assert job.stdout == "levels 0 0 -1\n"
    assert traces.names("kernel") == ["saxpy(int, float, float*, float*)"] * 20
    assert {kernel["args"]["Annotation"][:5] for kernel in traces.of("kernel")} == {"round"}
    assert Counter(name[:6] for name in traces.names("user_annotation")) == {
        "round ": 20,
        "handed": 2,
        "never ": 2,
        "outer": 1,
        "regist": 1,
        "payloa": 2,
    }
    (registered,) = traces.of("user_annotation", name="registered")
    assert (
        registered["args"].items() >= {"domain": 'dom"ain', "category": 4, "payload": -0.5}.items()
    )
    assert registered["end_ns"] <= traces.of("user_annotation", name="outer")[0]["end_ns"]
    assert traces.names("instant") == ["wide é世🔥", "still in it", "in the child"]
    pushed, started = traces.of("user_annotation", name="payload")
    assert traces.of("instant")[1]["start_ns"] <= pushed["end_ns"] <= started["start_ns"]
    assert started["end_ns"] <= traces.of("kernel")[0]["start_ns"]
    assert {"worker", "named by NVTX"} <= {
        e["args"]["name"] for e in traces.events if e["ph"] == "M"
    }


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_collector_is_clean_under_sanitizers(kinestream, build_standin, sanitizer):
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    strict = ["-std=c11", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror", "-g", "-O1"]
    sources = sorted((ROOT / "sources/collector/native").rglob("*.c"))
    forks = sanitizer != "thread"  # TSan cannot follow a fork with threads
    if forks:
        wrapped = [f"-Wl,--wrap={name}" for name in ("malloc", "calloc", "realloc", "free")]
        sources += [JOBS / "fork_safe_malloc.c", *wrapped]
    collector = standin.compile_once(
        "collector.so", ["cc", *strict, *flags, "-shared", "-fPIC", *sources]
    )
    program = _plain_program(build_standin(flags=flags), flags)
    injected = [f"{name}_INJECTION64_PATH={collector}" for name in ("CUDA", "NVTX")]
    arguments = [16, 1100, *["fork"] * forks]  # enough distinct names to fill the text table
    job = kinestream(
        "run", "--no-trace", "--", *_fixed_addresses(), "env", *injected, program, *arguments
    ).succeeds()
    assert "Sanitizer" not in job.stderr and "runtime error" not in job.stderr
    assert "17,600x  saxpy" in job.stderr and "dropped: nothing" in job.stderr


@pytest.mark.parametrize(
    ("sanitizer", "runtime"), [("address,undefined", "libasan.so"), ("thread", "libtsan.so")]
)
def test_observer_is_clean_under_sanitizers(kinestream, sanitizer, runtime):
    preload = [
        subprocess.run(
            ["c++", f"-print-file-name={name}"], capture_output=True, text=True
        ).stdout.strip()
        for name in (runtime, "libstdc++.so")
    ]
    require(os.path.exists(preload[0]), runtime)
    flags = f"-fsanitize={sanitizer} -fno-sanitize=vptr -fno-sanitize-recover=all"
    compiler = f"c++ -Wall -Wextra -Werror {flags}"
    cache = {"KINESTREAM_CACHE_DIR": ROOT / "build" / f"cache-{runtime}", "CXX": compiler}
    kinestream("doctor", "--build", **cache).finish()  # built outside the sanitised process
    script = """if True:
        import threading, train
        work = lambda: train.model(train.torch.ones(1, 2, 16)).sum().backward()
        threads = [threading.Thread(target=work) for _ in range(2)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    """
    sanitised = [
        f"LD_PRELOAD={' '.join(preload)}",
        "ASAN_OPTIONS=detect_leaks=0",
        "TSAN_OPTIONS=ignore_noninstrumented_modules=1",
        "OMP_NUM_THREADS=1",
    ]
    job = kinestream(
        "run",
        "--record-shapes",
        "--",
        *_fixed_addresses(),
        "env",
        *sanitised,
        sys.executable,
        "-c",
        script,
        PYTHONPATH=JOBS,
        **cache,
    ).succeeds()
    assert job.traces().of("cpu_op", name="aten::addmm")[0]["args"]["Input Dims"]


@pytest.mark.parametrize(
    ("version", "reason"), [(140000, "CUPTI 14 is newer"), (17, "older than CUDA 12.1")]
)
def test_unknown_cupti_is_reported_and_left_alone(simulate, version, reason):
    script = f"""
        sim.set_knobs(version={version})
        sim.init()
        with sim.op("op"):
            sim.launch("kernel")
        print(sim.knob("enabled"), sim.knob("subscribed"), sim.knob("pushes"))
    """
    job = simulate(script, init=False).succeeds()
    assert job.stdout == "0 0 0\n" and reason in job.stderr
    assert job.traces().names("cpu_op", "kernel") == ["op"]


def test_bad_times_are_counted_warned_once_and_kept_out_of_durations(simulate):
    script = """
        for bad in (0, 1, 2, 1, 0):
            sim.set_knobs(bad_times=bad)
            sim.graph_launch("node", 100)
            sim.flush()
    """
    job = simulate(script, "--linger", 50)
    job.says("serving for")
    assert job.metric("dropped_total", stage="cupti", reason="invalid_time") == 300
    assert job.metric("kernel_duration_seconds_sum") == pytest.approx(200 * 100e-9)
    assert job.traces().dropped() == {"invalid_time": 300}
    assert job.stop().stderr.count("no valid time") == 1


def test_cupti_drops_are_counted_exactly_and_the_gap_shows(simulate):
    script = """
        for no_space, count in ((0, 5), (1, 123), (0, 5)):
            sim.set_knobs(no_space=no_space)
            sim.graph_launch("node", count)
    """
    job = simulate(script, "--linger", 50)
    job.says("serving for")
    assert job.metric("dropped_total", stage="cupti", reason="no_buffer_space") == 123
    assert [gap["count"] for gap in job.viewer().until_end().of_type("gap")] == [123]
    assert job.traces().dropped() == {"no_buffer_space": 123}
    assert len(job.traces().of("kernel")) == 10
    assert "dropped: 123 cupti no_buffer_space" in job.stop().stderr


def test_another_tool_already_holds_cupti(simulate):
    script = """
        sim.set_knobs(subscribed=1)
        sim.gpu.standin_rival_start()
        with sim.op("op"):
            sim.launch("kernel")
        print(sim.gpu.standin_rival_stop())
    """
    job = simulate(script, init=False).succeeds()
    assert job.stdout == "1\n" and "already holds CUPTI" in job.stderr
    assert job.traces().names("cpu_op", "kernel") == ["op"]


# Each tool's module, with the least that has it start, and a program that starts it.
OTHER_TOOLS = {
    "jax.profiler": ("jax/_src/profiler.py", "def start_trace():", "module.start_trace()"),
    "torch.profiler": (  # as in torch 2.15
        "torch/profiler/_cuspy/core.py",
        "class Cuspy:\n def _ensure_subscribed(self):",
        "module.Cuspy()._ensure_subscribed()",
    ),
}


@pytest.mark.parametrize("tool", OTHER_TOOLS)
def test_a_known_tool_gets_the_subscription(simulate, tmp_path, tool):
    path, function, call = OTHER_TOOLS[tool]
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(f"import sim\n{function} print(sim.knob('subscribed'))")
    *packages, name = path.removesuffix(".py").split("/")
    script = f"""
        import sys, types
        sys.modules["{packages[0]}"] = package = types.ModuleType("{packages[0]}")
        package.__path__ = ["{packages[0]}"]
        from {".".join(packages)} import {name} as module
        print(sim.knob("subscribed"))
        {call}
    """
    job = simulate(script).succeeds()
    assert job.stdout == "1\n0\n" and f"{tool} started" in job.stderr


def test_tool_that_takes_over_unannounced_is_noticed(simulate):
    job = simulate("""
        import time
        sim.launch("ours")
        sim.flush()
        sim.gpu.standin_rival_start()
        launched = 0
        while sim.knob("subscribed"):
            launched += bool(sim.launch("theirs"))
            time.sleep(0.001)
        sim.launch("theirs")
        print(sim.gpu.standin_rival_stop() - launched)
    """).succeeds()
    assert job.stdout == "1\n" and "another tool in the job took over CUPTI" in job.stderr


def test_stuck_kernel_is_not_taken_for_another_tool_and_is_counted_at_exit(simulate):
    job = simulate("""
        sim.launch("never ends", ns=10**13)
        for _ in range(30):
            sim.collector.ks_flush()
            sim.launch("queued")
        raise SystemExit
    """).succeeds()
    assert "took over" not in job.stderr
    assert job.traces().dropped() == {"unfinished_at_stop": 31}


def test_devices_are_matched_by_uuid_and_the_agent_makes_no_context(run, with_driver):
    script = """
        import ctypes, sim
        ctypes.CDLL("libcuda.so.1").cuInit(0)
        sim.launch("kernel")
        sim.checkpoint()
    """
    job = run(script, CUDA_VISIBLE_DEVICES="1,0", STANDIN_NO_CONTEXT=1, **with_driver)
    viewer = job.viewer()
    readings = {one.name: one for one in viewer.wait_for(lambda: viewer.activities("nvml"))}
    assert {name: one.metadata for name, one in readings.items()} == {
        "GPU utilisation": {"compute %": 91, "memory %": 40},
        "GPU memory": {"used bytes": 1 << 33, "total bytes": 1 << 35},
        "GPU power": {"watts": 300.5},
        "GPU temperature": {"celsius": 70},
        "GPU throttling": {"power cap": 1, "hardware slowdown": 0, "thermal": 0, "power brake": 0},
        "GPU clock": {"MHz": 1800, "max MHz": 2000},
    }
    assert {one.device for one in readings.values()} == {0}
    with open(f"/proc/{job.agent_pid}/maps") as maps:
        assert "libcuda.so" not in maps.read()
    devices = job.succeeds().traces().files[-1]["deviceProperties"]
    assert [(one["id"], one["name"], one["numSms"]) for one in devices] == [
        (0, "Simulated GPU 1", 108),
        (1, "Simulated GPU 0", 108),
    ]


def test_doctor_and_demo_launch_kernels_where_there_is_a_driver(kinestream, with_driver, tmp_path):
    said = kinestream("doctor", **with_driver).succeeds().stdout
    assert "arrived linked to its op (simulated)" in said and "ok    NVML " in said
    old = standin.build_driver(tmp_path, with_driver["KINESTREAM_LIBCUPTI"], ["-DOLD_DRIVER"])
    broken = kinestream("doctor", LD_LIBRARY_PATH=old, KINESTREAM_LIBCUPTI="/nowhere.so").finish()
    assert "note  NVML       this driver or GPU gives no GPU memory\n" in broken.stdout
    assert broken.status == 1 and "FAIL  kernel     it did not arrive" in broken.stdout
    demo = kinestream("demo", **with_driver)
    eventually(lambda: demo.metric("op_gpu_seconds_total", op="demo::long"))
    demo.stop()


def test_a_budget_mutes_every_id_that_nvidias_header_has_for_a_query(simulate, build_standin):
    build_standin()
    queries = re.compile(
        r"cuda(PeekAtLastError|Func[GS]etAttributes?|Event(Query|ElapsedTime)|PointerGetAttributes"
        r"|DeviceGet(Attribute|StreamPriorityRange)|Stream(GetPriority|IsCapturing|GetCaptureInfo)"
        r"|OccupancyMaxActiveBlocksPerMultiprocessor(WithFlags)?)_"
    )
    ids = standin.cbids(standin.NEWEST, "runtime")
    muted = [cbid for name, cbid in ids.items() if queries.match(name)]
    assert {461, 486} < set(muted)
    script = f"for cbid in {[*muted, ids['cudaStreamQuery_v3020']]}: sim.gpu.standin_call(1, cbid)"
    traces = simulate(script, "--budget", 1).succeeds().traces()
    assert traces.names("cuda_runtime") == ["cudaStreamQuery"]


def test_a_kind_that_cupti_refuses_is_named_with_the_reason(simulate):
    script = "sim.set_knobs(refused=1 << 2); sim.init(); sim.memset(8); sim.launch('kernel')"
    job = simulate(script, init=False).succeeds()
    assert "CUPTI refused to trace gpu_memset: error 27 (CUPTI_ERROR_NOT_SUPPORTED)" in job.stderr
    assert "dropped: an unknown number (cupti refused_gpu_memset" in job.stderr
    assert job.traces().names("kernel", "gpu_memset") == ["kernel"]
