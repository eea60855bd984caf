"""`kinestream doctor`: what works on this machine, and the fix for what does not."""

import contextlib
import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..sources.collector.injection import collector_path, without_injection
from ..sources.collector.job.build import BuildError, find_compiler, writable_cache_folder
from ..sources.collector.stacks.sampler import ONLY_STALLS
from ..sources.gpu.cuda_probe import probe
from ..sources.gpu.nvml import Nvml
from ..stream.config.reserve import bytes_to_spare
from ..stream.config.settings import DEFAULT_PORT, Config
from ..stream.model.errors import KinestreamError, describe
from ..stream.model.text import printable
from .agent.endpoints import check_trace_dir, open_port, url_of
from .client.remote import fetch
from .demo import gpu_workload

_SECONDS, _STACKS_SECONDS = 360, 20
_WAIT = "import _kinestream_job as j, sys; j.collector(); print(flush=True); sys.stdin.read()"
_FIND_CUPTI = "from cuda.pathfinder import load_nvidia_dynamic_lib as f; print(f('cupti').abs_path)"
# By path, since the job's Python need not have kinestream.
_CHECK_TORCH = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("_kinestream_job", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module(spec.name + ".check").report(sys.argv[2] == "True")
"""


class Finding(NamedTuple):
    # "note" is for something that kinestream runs without.
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
    fix: str = ""


def _plain_environment() -> dict[str, str]:
    """With none of the options or the injection that this process's environment may hold."""
    kept = "KINESTREAM_LIBCUPTI", "KINESTREAM_CACHE_DIR"
    return {
        name: value
        for name, value in without_injection(os.environ).items()
        if name in kept or not name.startswith("KINESTREAM_")
    }


def run_unprofiled(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        list(map(str, command)),
        env=_plain_environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_SECONDS,
    )


def _driver(probed: dict[str, Any]) -> Finding:
    if not probed.get("devices"):
        fix = "install NVIDIA's driver, or give the container a GPU; CPU ops work without"
        return Finding("note", "driver", f"no usable GPU: {probed.get('error', 'no devices')}", fix)
    major, minor = divmod(probed["driver_version"] // 10, 100)
    names = ", ".join(device["name"] for device in probed["devices"].values())
    return Finding("ok", "driver", f"CUDA {major}.{minor}; {names}")


def _nvml() -> Finding:
    try:
        nvml = Nvml()
        readings = [nvml.read(uuid) for uuid in nvml.users()]
    except Exception as error:
        fix = "give a container NVIDIA_DRIVER_CAPABILITIES=compute,utility; all else works without"
        return Finding("note", "NVML", f"no GPU readings: {describe(error)}", fix)
    if lacking := [name for name in nvml.counters if not any(name in one for one in readings)]:
        return Finding("note", "NVML", f"this driver or GPU gives no {', '.join(lacking)}")
    return Finding("ok", "NVML", ", ".join(nvml.counters))


def _cupti() -> Finding:
    path = os.environ.get("KINESTREAM_LIBCUPTI")
    if path and not os.path.exists(path):
        return Finding(
            "FAIL",
            "CUPTI",
            f"KINESTREAM_LIBCUPTI names {path}, which is not there",
            "correct or unset it",
        )
    if path := path or run_unprofiled(sys.executable, "-c", _FIND_CUPTI).stdout.strip():
        return Finding("ok", "CUPTI", path)
    fix = "pip install nvidia-cuda-cupti (or -cu12); a CUDA build of PyTorch brings its own"
    return Finding("note", "CUPTI", "no libcupti in this environment or on the system", fix)


def _compiler() -> Finding:
    if compiler := find_compiler():
        return Finding("ok", "compiler", " ".join(compiler))
    fix = "install g++ or set CXX; or run `kinestream doctor --build` while building the image"
    return Finding("note", "compiler", "no C++ compiler, which PyTorch ops need once", fix)


def _torch(python: str, build: bool) -> Iterator[Finding]:
    job_package = collector_path().parents[1] / "job" / "__init__.py"
    try:
        found = json.loads(
            run_unprofiled(python, "-c", _CHECK_TORCH, job_package, build).stdout.splitlines()[-1]
        )
    except (OSError, ValueError, IndexError, subprocess.SubprocessError) as error:
        reason = describe(error) if isinstance(error, OSError) else "it gave no answer"
        yield Finding(
            "FAIL", "torch", f"cannot ask {python}: {reason}", "give the job's Python with --python"
        )
        return
    if "version" not in found:
        fix = "if the job has its own environment, name its Python with --python"
        yield Finding("FAIL" if build else "note", "torch", found["error"], fix)
        return
    yield Finding(
        "ok",
        "torch",
        f"{found['version']} ({'CUDA ' + found['cuda'] if found['cuda'] else 'no CUDA'})",
    )
    if "error" in found:
        yield Finding("FAIL", "observer", found["error"], "install g++ 10 or later, or set CXX")
    elif found["observer"]:
        yield Finding("ok", "observer", found["observer"])
    else:
        yield Finding(
            "note",
            "observer",
            "not built yet; the first job will build it",
            "kinestream doctor --build",
        )


def _stacks(python: str) -> Finding:
    """Profiles a job that waits, and asks its agent where it is."""
    command = sys.executable, "-m", "kinestream", "run", "--listen", "127.0.0.1:0", "--no-trace"
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    groups: list[object] = []
    with subprocess.Popen(
        [*command, "--", python, "-c", _WAIT], env=_plain_environment(), errors="replace", **pipes
    ) as run:
        assert run.stdout and run.stderr
        url = next(filter(None, (re.search(r"http://\S+", line) for line in run.stderr)), None)
        deadline = time.monotonic() + _STACKS_SECONDS
        if url and run.stdout.readline():
            while not groups and time.monotonic() < deadline:
                time.sleep(0.1)
                groups = [
                    one for job in fetch(url[0], "stacks", None)["jobs"] for one in job["groups"]
                ]
        said = run.communicate()[1]
    if limited := re.search(
        rf"({ONLY_STALLS}: .*?)(?:\. To sample them all the time, (.*))?$", said, re.M
    ):
        return Finding("note", "stacks", limited[1], limited[2] or "")
    if groups:
        return Finding("ok", "stacks", "sampled from outside the job")
    return Finding("note", "stacks", f"none came from {python}", "use CPython 3.8 to 3.15")


def _port(config: Config) -> Finding:
    try:
        with open_port(config.listen) as port:
            if config.listen or port.getsockname()[1] == DEFAULT_PORT:
                return Finding("ok", "port", f"{url_of(port)} is free")
        text = f"{DEFAULT_PORT} is taken, so a free port will be used"
        return Finding("note", "port", text, "choose a fixed one for Prometheus with --listen")
    except KinestreamError as error:
        return Finding("FAIL", "port", str(error), "choose another with --listen")


def _folders(config: Config) -> Iterator[Finding]:
    existed = config.trace_dir.exists()
    try:
        check_trace_dir(config.trace_dir)
        free_mb = max(bytes_to_spare(config.trace_dir, config.reserve_mb), 0) / 1e6
        quota_mb = config.keep_mb + config.store_mb * config.writes("store")
        text = (
            f"{config.trace_dir} has {free_mb:,.0f} MB free above the reserve, "
            f"for a quota of {quota_mb:,.0f}"
        )
        fix = "" if free_mb >= quota_mb else "lower --keep-mb or --store-mb"
        yield Finding("note" if fix else "ok", "traces", text, fix)
    except KinestreamError as error:
        yield Finding("FAIL", "traces", str(error), "choose another folder with --trace-dir")
    if not existed:
        with contextlib.suppress(OSError):
            config.trace_dir.rmdir()
    try:
        yield Finding("ok", "cache", writable_cache_folder())
    except BuildError as error:
        yield Finding("FAIL", "cache", str(error), "set KINESTREAM_CACHE_DIR")


def _kernel() -> Finding:
    with tempfile.TemporaryDirectory() as folder:
        options = "--listen", "127.0.0.1:0", "--trace-dir", folder
        job = sys.executable, "-m", gpu_workload.__name__, 0
        done = run_unprofiled(sys.executable, "-m", "kinestream", "run", *options, "--", *job)
        traces = [
            json.loads(gzip.decompress(path.read_bytes())) for path in Path(folder).rglob("*.gz")
        ]
    events = (event for trace in traces for event in trace["traceEvents"])
    arrived = {(e["args"].get("Op name"), e["name"]) for e in events if e.get("cat") == "kernel"}
    if arrived == {(op, kernel) for op, kernel, _ in gpu_workload.STEP}:
        simulated = any(trace["kinestream"]["simulated"] for trace in traces)
        return Finding(
            "ok", "kernel", "launched, and arrived linked to its op" + " (simulated)" * simulated
        )
    reasons = [line for line in done.stderr.splitlines() if "error" in line or "no GPU" in line]
    text = "it arrived, but not linked to its op" if arrived else "it did not arrive"
    fix = "close other profilers, and check that CUPTI's major version is one the driver supports"
    return Finding("FAIL", "kernel", "; ".join([text, *reasons[:1]]), fix)


def _findings(config: Config, python: str, build: bool) -> Iterator[Finding]:
    yield Finding("ok", "collector", str(collector_path()))
    probed = probe(without_injection(os.environ))
    yield _driver(probed)
    yield _nvml()
    yield _cupti()
    yield _compiler()
    yield from _torch(python, build)
    yield _stacks(python)
    yield _port(config)
    yield from _folders(config)
    if probed.get("devices"):
        yield _kernel()


def diagnose(config: Config, python: str, build: bool) -> int:
    status = 0
    for finding in _findings(config, python, build):
        print(f"{finding.verdict:<5} {finding.subject:<10} {printable(finding.text)}", flush=True)
        if finding.fix:
            print(f"{'':<17}fix: {finding.fix}")
        status |= finding.verdict == "FAIL"
    return status
