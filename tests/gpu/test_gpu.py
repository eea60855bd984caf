"""Everything that needs a physical GPU: `make test-gpu`, and the GPU kit.

The kit runs each test in a process of its own, and those that measure time with no other beside.
"""

import json
import os
import shutil
import statistics
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from kinestream.tools.measure.runs import WORKLOADS, seen_in, traced

from tests.support import GPU_WORK, require

pytestmark = pytest.mark.gpu
HERE = Path(__file__).parent
PYTHON = os.environ.get("GPU_PYTHON", "python3")
IS_SIMULATED = "libcupti-standin" in os.environ.get("LD_PRELOAD", "")
# The simulated GPU has no buffers of its own to use up, and only shows that the test runs.
GRAPH_KERNELS = 300_000 if IS_SIMULATED else 30_000_000


@pytest.fixture
def recorder(tmp_path):
    library = tmp_path / "recorder.so"
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "recorder.c", "-o", library], check=True)
    return library


@pytest.fixture
def results(tmp_path, request):
    """A folder for what is worth keeping."""
    folder = Path(os.environ.get("GPU_RESULTS", tmp_path), request.node.name)
    folder.mkdir()
    return folder


def test_doctor_sees_its_kernel_arrive(kinestream):
    doctor = kinestream("doctor", "--build", "--python", PYTHON).finish()
    print(doctor.stdout)
    label = " (simulated)" * IS_SIMULATED
    assert f"arrived linked to its op{label}\n" in doctor.succeeds().stdout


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
    # The simulated GPU can stand in only for a runtime that is a shared library.
    target = "-cudart=shared" if IS_SIMULATED else "-arch=native"
    subprocess.run([nvcc, target, HERE / "saxpy.cu", "-o", tmp_path / "saxpy"], check=True)
    traces = kinestream("run", "--", tmp_path / "saxpy").succeeds().traces()
    assert traces.names("kernel") == ["saxpy(float, float*)"] * 10
    assert traces.names("cuda_runtime").count("cudaLaunchKernel") == 10


def test_millions_of_graph_kernels_have_valid_times(kinestream):
    command = PYTHON, HERE / "long_graph_run.py", GRAPH_KERNELS // 1000
    job = kinestream("run", "--no-trace", "--linger", 30, "--", *command)
    viewer = job.viewer("kind=counter")
    assert job.line() == "done"
    job.says("serving for")
    assert job.metric("dropped_total") == 0
    assert job.metric("kernel_duration_seconds_count") >= GRAPH_KERNELS
    assert viewer.activities("nvml")
    job.stop()


def hand_over(kinestream, *arguments):
    job = kinestream("run", "--", PYTHON, HERE / "hand_over.py", *arguments).finish()
    print(job.stdout, job.stderr)
    return job, json.loads(job.succeeds().stdout.splitlines()[-1])


def test_kineto_has_all_its_kernels_after_our_hand_over(kinestream):
    job, counts = hand_over(kinestream)
    assert job.traces().names("kernel").count(counts["kernel"]) == counts["launched"]
    assert counts["kineto"] == counts["kineto_in_its_window"] == counts["launched"]


def test_cupti_can_be_taken_back_from_kineto_with_cupti_finalize(kinestream, recorder, results):
    """kinestream does not do this yet. If this passes on a physical GPU, it could."""
    _, counts = hand_over(kinestream, recorder, results)
    assert counts["taken_back"] == counts["taken_back_on_the_wall_clock"] == counts["launched"]


def test_raw_buffers_are_recorded(start, recorder, results):
    job = start(PYTHON, HERE / "record_buffers.py", recorder, results, WORKLOADS).succeeds()
    assert int(job.stdout) >= 1000  # kernels, of 500 launches and a graph of 500
    assert sum(path.stat().st_size for path in results.glob("*.bin")) > 1000 * 200
    assert "elementwise" in (results / "names.tsv").read_text()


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
