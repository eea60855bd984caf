"""The main job: an installed wheel profiles torchrun, on the CUDA build and the simulated GPU."""

import json
import shutil
import subprocess
import sys
import sysconfig
from collections import Counter

import cxxfilt
import kinestream as api
import pytest
from kinestream.stream.model.catalog import COLLECTIVE_FIELDS

from tests import planted_causes, standin
from tests.browsing import Tab
from tests.support import GPU_WORK, ROOT, Traces, require

from .conftest import CUDA_JOBS, IMPORTABLE

STEPS = 12


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The wheel's `kinestream`, in an environment that borrows only its dependencies from ours."""
    wheel = require(next(ROOT.glob("dist/*.whl"), None), "the wheel; run `make test-cuda`")
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = sys.executable, "-m", "pip", "--python", folder / "bin/python"
    subprocess.run([*pip, "install", "--no-deps", "--no-index", wheel], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin/kinestream"


def launcher(cuda_build, ranks):
    loopback = "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"
    return cuda_build.torchrun, *loopback, "--nproc-per-node", ranks, "--local-addr", "127.0.0.1"


def torchrun(cuda_build, *arguments):
    return *launcher(cuda_build, 2), CUDA_JOBS / "parallel.py", *arguments


def files_by_rank(traces):
    """The events of each rank. torchrun itself has a file too, with no GPU work."""
    ranks = {}
    for trace in traces.files:
        if any(event.get("cat") in GPU_WORK for event in trace["traceEvents"]):
            ranks.setdefault(trace["distributedInfo"]["rank"], []).extend(trace["traceEvents"])
    return ranks


def as_logged(event):
    place = (event["args"][key] for key in ("correlation", "device", "stream"))
    name = event["name"] * (event["cat"] == "kernel")
    return standin.Work(event["cat"], *place, event["start_ns"], event["end_ns"], name)


def links_in(events):
    """Each piece of work in the order of its launch, with its op and a collective's fields."""
    ops = {one["args"]["External id"]: one["name"] for one in events if one.get("cat") == "cpu_op"}
    work = [one for one in events if one.get("cat") in GPU_WORK]
    work.sort(key=lambda one: one["args"]["correlation"])
    return [
        (
            one["name"],
            ops.get(one["args"].get("External id")),
            {key: one["args"][key] for key in one["args"].keys() & COLLECTIVE_FIELDS},
        )
        for one in work
    ]


def assert_links_equal_kinetos(ours, theirs):
    assert [name for name, *_ in ours] == [name for name, *_ in theirs] != []
    for (name, op, fields), (_, their_op, their_fields) in zip(ours, theirs, strict=True):
        if "SendRecv" in name and their_op is None:  # Kineto links no batch of sends and receives
            assert op == "record_param_comms" and fields.keys() & {"Dst Rank", "Src Rank"}
        else:
            assert op == their_op and fields.items() >= their_fields.items(), name


@pytest.mark.parametrize("mode", ["ddp", "fsdp", "pipeline"])
def test_a_healthy_job_reaches_every_sink_whole_with_kinetos_links(
    installed, cuda_build, start, page, tmp_path, mode
):
    command, log = torchrun(cuda_build, mode, STEPS), tmp_path / "log"
    log.mkdir()
    (tmp_path / "kineto").mkdir()
    start(*command, KINETO=tmp_path / "kineto", PYTHONPATH=IMPORTABLE).succeeds()
    env = {"LD_LIBRARY_PATH": cuda_build.driver, "STANDIN_LOG": log, "PYTHONPATH": IMPORTABLE}
    job = start(installed, "run", "--linger", 150, "--", *command, **env)
    viewer = job.viewer("history=1&kind=kernel,gpu_memcpy,gpu_memset")
    viewer.wait_for(lambda: viewer.activities("kernel"))
    job.says("serving for")
    with open(f"/proc/{job.agent_pid}/maps") as maps:
        assert str(ROOT / "stream") not in (mapped := maps.read())
        assert str(installed.parents[1]) in mapped

    ranks, done = files_by_rank(job.traces()), {}
    assert ranks.keys() == {0, 1}
    for rank, events in ranks.items():
        pid = next(one["pid"] for one in events if one.get("cat") == "cpu_op")
        logged = standin.read_log(log / f"{pid}.tsv")
        done[rank] = [work._replace(name=cxxfilt.demangle(work.name)) for work in logged]
        written = [as_logged(one) for one in events if one.get("cat") in GPU_WORK]
        assert Counter(written) == Counter(done[rank])
        kineto = json.loads((tmp_path / f"kineto/{rank}.json").read_text())["traceEvents"]
        assert_links_equal_kinetos(links_in(events), links_in(kineto))

        kernels = [work for work in done[rank] if work.category == "kernel"]
        seconds = sum(work.end_ns - work.start_ns for work in kernels) / 1e9
        assert job.metric("kernel_duration_seconds_count", rank=str(rank)) == len(kernels)
        assert job.metric("kernel_duration_seconds_sum", rank=str(rank)) == pytest.approx(seconds)
        assert job.metric("step_duration_seconds_count", rank=str(rank)) in (STEPS - 1, STEPS)

    # Kineto links no batch of sends, and yet its files can be replayed.
    (ranks,) = api.report(tmp_path / "kineto")["jobs"]
    assert ranks["layout"]["ranks"] == ([[0], [1]] if mode == "pipeline" else [[0, 1]])
    assert ranks["replay"]["matched"] >= ranks["replay"]["steps"] >= STEPS // 2

    everything = [*done[0], *done[1]]
    assert len(everything) == sum(len(standin.read_log(path)) for path in log.iterdir())
    streamed = Counter((one.correlation, one.start_ns) for one in viewer.until_end().activities())
    assert streamed == Counter((work.correlation, work.start_ns) for work in everything)

    tab = Tab(page, job.url)
    tab.press("0")
    tab.shows("#simulated", "imulated")
    products = sum(work.name == "simulated_gemm_nt" for work in everything)
    page.fill("#search", "simulated_gemm_nt")
    page.click("#next")
    tab.shows("#found", f"of {products:,}")
    tab.shows("#top", "simulated_gemm_nt")

    said = [line for line in job.stop().succeeds().stderr.splitlines() if "kinestream:" in line]
    assert not [line for line in said if "warning" in line or "no GPU" in line or "2.13" in line]
    assert {"kinestream: incidents: none", "kinestream: dropped: nothing"} <= set(said)


def test_communication_stands_under_the_users_spans_and_a_straggler_is_named(
    kinestream, cuda_build, tmp_path
):
    env = {"LD_LIBRARY_PATH": cuda_build.driver, "STRAGGLER": 1, "PYTHONPATH": IMPORTABLE}
    job = kinestream("run", "--", *torchrun(cuda_build, "fsdp", 16), **env).succeeds()
    assert "the others wait for rank 1" in job.stderr and "`augment`" in job.stderr
    traces, report = Traces(job.folder), api.report(job.folder, top=1000)
    assert {"ncclAllGather", "ncclReduceScatter"} <= set(traces.names("library_range"))
    under = {one["args"]["Annotation"] for one in traces.of("kernel") if "nccl" in one["name"]}
    assert under and all(name.startswith("FSDP::") for name in under)
    for table in ("spans", "annotations"):
        names = [one["name"] for one in report[table]]
        assert "fwd" in names and set(names).isdisjoint(traces.names("library_range"))

    shutil.copytree(job.folder, files := tmp_path / "files", ignore=shutil.ignore_patterns("store"))
    stored, read = (api.report(path, steps="3-14", top=1000) for path in (job.folder, files))
    assert stored["detail"] == read["detail"] == "exact"
    for key in ("jobs", "kernels", "ops", "annotations", "activities"):
        assert stored[key] == read[key], key
    assert [late["rank"] for late in stored["jobs"][0]["stragglers"]] == [1]


@pytest.mark.parametrize(
    ("shape", "causes", "layout"),
    [
        ("mesh", ["none", "host", "gpu", "uneven", "gc", "link"], (1, [2, 2])),
        ("pipeline", ["none", "stage", "bubble"], (4, [])),
    ],
)
def test_each_planted_cause_comes_first(kinestream, cuda_build, shape, causes, layout):
    command = *launcher(cuda_build, 4), planted_causes.SCRIPT, shape, ",".join(causes)
    env = {"LD_LIBRARY_PATH": cuda_build.driver, "PYTHONPATH": IMPORTABLE, "DEVICE": "cuda"}
    job = kinestream("run", "--", *command, STEPS=planted_causes.STEPS, **env)
    planted_causes.assert_causes_are_named(job, causes, layout)
