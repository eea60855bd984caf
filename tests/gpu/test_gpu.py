"""Everything that needs a physical GPU: `make test-gpu`."""

import json
import os
import shutil
import statistics
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.support import GPU_WORK, require

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(200)]
HERE = Path(__file__).parent
JOB = [os.environ.get("GPU_PYTHON", "python3"), HERE / "workloads.py"]


def measured_links(events):
    """The GPU work that was launched inside the span "measured", counted by name and op."""
    (span,) = [e for e in events if (e.get("cat"), e["name"]) == ("user_annotation", "measured")]
    ops = {e["args"]["External id"]: e["name"] for e in events if e.get("cat") == "cpu_op"}
    work = [e for e in events if e.get("cat") in GPU_WORK and e["ts"] >= span["ts"]]
    return Counter((e["name"], ops.get(e["args"].get("External id"))) for e in work)


def test_doctor_sees_its_kernel_arrive(kinestream):
    assert (
        "arrived linked to its op\n"
        in kinestream("doctor", "--build", "--python", JOB[0]).succeeds().stdout
    )


@pytest.mark.parametrize("workload", ["eager", "graph", "copies", "triton"])
def test_names_counts_and_links_equal_torch_profilers(kinestream, tmp_path, workload):
    subprocess.run([*JOB, workload, tmp_path / "peer.json"], check=True)
    theirs = measured_links(json.loads((tmp_path / "peer.json").read_text())["traceEvents"])
    traces = kinestream("run", "--", *JOB, workload).succeeds().traces()
    ours = measured_links([event | {"ts": event["start_ns"]} for event in traces.events])
    assert theirs.total() > 0
    if workload == "triton":  # torch names an op after each Triton kernel only for its own profiler
        assert Counter(name for name, _ in ours.elements()) == Counter(
            name for name, _ in theirs.elements()
        )
        assert all(op and "Compiled" in op for _, op in ours)
    else:
        assert ours == theirs
    if workload == "copies":
        assert traces.of("gpu_memcpy")[-1]["args"]["Annotation"] == "copying"


def test_plain_cuda_c_program(kinestream, tmp_path):
    nvcc = require(shutil.which("nvcc"), "nvcc")
    subprocess.run([nvcc, "-arch=native", HERE / "saxpy.cu", "-o", tmp_path / "saxpy"], check=True)
    traces = kinestream("run", "--", tmp_path / "saxpy").succeeds().traces()
    assert traces.names("kernel") == ["saxpy(float, float*)"] * 10
    assert traces.names("cuda_runtime").count("cudaLaunchKernel") == 10


def test_30_million_graph_kernels_have_valid_times(kinestream):
    job = kinestream("run", "--no-trace", "--linger", 30, "--", *JOB, "long_graph_run")
    viewer = job.viewer("kind=counter")
    while "serving for" not in job.stderr and job.process.poll() is None:
        seen = len(viewer.messages)
        viewer.wait_for(
            lambda seen=seen: len(viewer.messages) > seen or "serving for" in job.stderr
        )
    assert job.metric("dropped_total") == 0
    assert job.metric("kernel_duration_seconds_count") >= 30_000_000
    assert viewer.activities("nvml")
    job.stop()


def test_slowdown_and_gpu_lag_are_measured(kinestream):
    plain_s = float(subprocess.run([*JOB, "timed"], check=True, capture_output=True).stdout)
    job = kinestream("run", "--", *JOB, "timed")
    viewer = job.viewer("kind=kernel")
    profiled_s = float(job.succeeds().stdout)
    lags_ms = [
        (batch.clock_ns - batch["end_ns"].min()) / 1e6 for batch in viewer.batches if len(batch)
    ]
    print(f"\nslowdown: {profiled_s / plain_s:.3f}x")
    print(f"GPU lag: median {statistics.median(lags_ms):.0f} ms, longest {max(lags_ms):.0f} ms")
    assert "dropped: nothing" in job.stderr
