"""Everything that needs a physical GPU: `make test-gpu`."""

import os
import shutil
import statistics
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from kinestream.tools.measure.runs import WORKLOADS, seen_in, traced

from tests.support import GPU_WORK, require

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(200)]
HERE = Path(__file__).parent
PYTHON = os.environ.get("GPU_PYTHON", "python3")


def test_doctor_sees_its_kernel_arrive(kinestream):
    assert (
        "arrived linked to its op\n"
        in kinestream("doctor", "--build", "--python", PYTHON).succeeds().stdout
    )


@pytest.mark.parametrize("workload", ["eager", "launch_bound", "graph", "copies", "triton"])
def test_names_counts_and_links_equal_torch_profilers(workload):
    events = traced(PYTHON, [workload])
    ours, theirs = (seen_in(own, workload) for own in events)
    assert any(event.get("cat") in GPU_WORK for event in events[0])
    assert theirs.total() > 0
    if workload == "triton":  # torch names an op after each Triton kernel only for its own profiler
        assert Counter(name for name, _ in ours.elements()) == Counter(
            name for name, _ in theirs.elements()
        )
        assert all(op and "Compiled" in op for _, op in ours)
    elif workload == "graph":  # torch gives a graph's kernels no op
        assert Counter((name, None) for name, _ in ours.elements()) == theirs
        assert Counter(op for _, op in ours.elements())["aten::add_"] == 500
    else:
        assert ours == theirs
    if workload == "copies":
        copies = [event for event in events[0] if event.get("cat") == "gpu_memcpy"]
        assert copies[-1]["args"]["Annotation"] == "copying"


def test_plain_cuda_c_program(kinestream, tmp_path):
    nvcc = require(shutil.which("nvcc"), "nvcc")
    subprocess.run([nvcc, "-arch=native", HERE / "saxpy.cu", "-o", tmp_path / "saxpy"], check=True)
    traces = kinestream("run", "--", tmp_path / "saxpy").succeeds().traces()
    assert traces.names("kernel") == ["saxpy(float, float*)"] * 10
    assert traces.names("cuda_runtime").count("cudaLaunchKernel") == 10


def test_30_million_graph_kernels_have_valid_times(kinestream):
    job = kinestream("run", "--no-trace", "--linger", 30, "--", PYTHON, HERE / "long_graph_run.py")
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


def test_slowdown_is_measured(kinestream):
    table = kinestream("doctor", "--measure", "--python", PYTHON).succeeds().stdout
    print(f"\n{table}")
    assert "Same links" in table and "needs a GPU" not in table


def test_gpu_lag_is_measured(kinestream):
    job = kinestream("run", "--", PYTHON, WORKLOADS, "time", 10, "eager")
    viewer = job.viewer("kind=kernel")
    job.succeeds()
    lags_ms = [
        (batch.clock_ns - batch["end_ns"].min()) / 1e6 for batch in viewer.batches if len(batch)
    ]
    print(f"GPU lag: median {statistics.median(lags_ms):.0f} ms, longest {max(lags_ms):.0f} ms")
    assert "dropped: nothing" in job.stderr
