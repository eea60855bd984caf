"""`kinestream doctor`: what works on this machine, and the fix for what does not."""

import contextlib
import gzip
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from ..sources.collector.injection import collector_path, without_injection
from ..sources.collector.job.build import BuildError, find_compiler, writable_cache_folder
from ..sources.collector.stacks.sampler import ONLY_STALLS
from ..sources.gpu.cuda_probe import Driver, probe
from ..sources.gpu.nvml import Nvml
from ..stream.config.reserve import bytes_to_spare
from ..stream.config.settings import DEFAULT_PORT, Config
from ..stream.model.errors import KinestreamError, describe
from ..stream.model.text import printable
from .agent.endpoints import check_trace_dir, open_port, url_of
from .client.remote import fetch
from .demo import gpu_workload

_SECONDS, _STACKS_SECONDS = 360, 20
_LIMITED_STACKS = re.compile(rf"(?m)({ONLY_STALLS}: .*?)(?:\. To sample them all the time, (.*))?$")
_WAIT = "import _kinestream_job as j, sys; j.collector(); print(flush=True); sys.stdin.read()"
_FIND_CUPTI = "from cuda.pathfinder import load_nvidia_dynamic_lib as f; print(f('cupti').abs_path)"
# By path, since the job's Python need not have kinestream.
_CHECK_TORCH = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("_kinestream_job", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module(spec.name + ".check").report(sys.argv[2] == "True")
"""


class Check(NamedTuple):
    # "note" is for something that kinestream runs without.
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
    fix: str = ""


class _Torch(msgspec.Struct):
    """What job/check.py has found."""

    version: str = ""
    cuda: str | None = None
    observer: str | None = None
    error: str | None = None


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


def _driver(driver: Driver) -> Check:
    if not driver.devices:
        fix = "install NVIDIA's driver, or give the container a GPU; CPU ops work without"
        return Check("note", "driver", f"no usable GPU: {driver.error or 'no devices'}", fix)
    major, minor = divmod(driver.version // 10, 100)
    names = ", ".join(str(device["name"]) for device in driver.devices.values())
    return Check("ok", "driver", f"CUDA {major}.{minor}; {names}")


def _nvml() -> Check:
    try:
        nvml = Nvml()
        readings = [nvml.read(uuid) for uuid in nvml.users()]
    except Exception as error:
        fix = "give a container NVIDIA_DRIVER_CAPABILITIES=compute,utility; all else works without"
        return Check("note", "NVML", f"no GPU readings: {describe(error)}", fix)
    if lacking := [name for name in nvml.counters if not any(name in read for read in readings)]:
        return Check("note", "NVML", f"this driver or GPU gives no {', '.join(lacking)}")
    return Check("ok", "NVML", ", ".join(nvml.counters))


def _cupti() -> Check:
    path = os.environ.get("KINESTREAM_LIBCUPTI")
    if path and not os.path.exists(path):
        text = f"KINESTREAM_LIBCUPTI names {path}, which is not there"
        return Check("FAIL", "CUPTI", text, "correct or unset it")
    if path := path or run_unprofiled(sys.executable, "-c", _FIND_CUPTI).stdout.strip():
        return Check("ok", "CUPTI", path)
    fix = "pip install nvidia-cuda-cupti (or -cu12); a CUDA build of PyTorch brings its own"
    return Check("note", "CUPTI", "no libcupti in this environment or on the system", fix)


def _compiler() -> Check:
    if compiler := find_compiler():
        return Check("ok", "compiler", " ".join(compiler))
    fix = "install g++ or set CXX; or run `kinestream doctor --build` while building the image"
    return Check("note", "compiler", "no C++ compiler, which PyTorch ops need once", fix)


def _torch(python: str, build: bool) -> Iterator[Check]:
    job_package = collector_path().parents[1] / "job" / "__init__.py"
    try:
        printed = run_unprofiled(python, "-c", _CHECK_TORCH, job_package, build).stdout
        torch = msgspec.json.decode(printed.splitlines()[-1], type=_Torch)
    except (OSError, ValueError, IndexError, subprocess.SubprocessError) as error:
        reason = describe(error) if isinstance(error, OSError) else "it gave no answer"
        fix = "give the job's Python with --python"
        yield Check("FAIL", "torch", f"cannot ask {python}: {reason}", fix)
        return
    if not torch.version:
        fix = "if the job has its own environment, name its Python with --python"
        yield Check("FAIL" if build else "note", "torch", str(torch.error), fix)
        return
    cuda = f"CUDA {torch.cuda}" if torch.cuda else "no CUDA"
    yield Check("ok", "torch", f"{torch.version} ({cuda})")
    if torch.error is not None:
        yield Check("FAIL", "observer", torch.error, "install g++ 10 or later, or set CXX")
    elif torch.observer:
        yield Check("ok", "observer", torch.observer)
    else:
        text = "not built yet; the first job will build it"
        yield Check("note", "observer", text, "kinestream doctor --build")


def _stacks(python: str) -> Check:
    """Profiles a job that waits, and asks its agent where it is."""
    command = sys.executable, "-m", "kinestream", "run", "--listen", "127.0.0.1:0", "--no-trace"
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    has_stacks = False
    with subprocess.Popen(
        [*command, "--", python, "-c", _WAIT], env=_plain_environment(), errors="replace", **pipes
    ) as run:
        assert run.stdout and run.stderr
        url = next(filter(None, (re.search(r"http://\S+", line) for line in run.stderr)), None)
        deadline = time.monotonic() + _STACKS_SECONDS
        if url and run.stdout.readline():
            while not has_stacks and time.monotonic() < deadline:
                time.sleep(0.1)
                has_stacks = any(job["groups"] for job in fetch(url[0], "stacks", None)["jobs"])
        said = run.communicate()[1]
    if limited := _LIMITED_STACKS.search(said):
        return Check("note", "stacks", limited[1], limited[2] or "")
    if has_stacks:
        return Check("ok", "stacks", "sampled from outside the job")
    return Check("note", "stacks", f"none came from {python}", "use CPython 3.8 to 3.15")


def _port(config: Config) -> Check:
    try:
        with open_port(config.listen) as port:
            if config.listen or port.getsockname()[1] == DEFAULT_PORT:
                return Check("ok", "port", f"{url_of(port)} is free")
        text = f"{DEFAULT_PORT} is taken, so a free port will be used"
        return Check("note", "port", text, "choose a fixed one for Prometheus with --listen")
    except KinestreamError as error:
        return Check("FAIL", "port", str(error), "choose another with --listen")


def _folders(config: Config) -> Iterator[Check]:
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
        yield Check("note" if fix else "ok", "traces", text, fix)
    except KinestreamError as error:
        yield Check("FAIL", "traces", str(error), "choose another folder with --trace-dir")
    if not existed:
        with contextlib.suppress(OSError):
            config.trace_dir.rmdir()
    try:
        yield Check("ok", "cache", writable_cache_folder())
    except BuildError as error:
        yield Check("FAIL", "cache", str(error), "set KINESTREAM_CACHE_DIR")


def _kernel() -> Check:
    with tempfile.TemporaryDirectory() as folder:
        options = "--listen", "127.0.0.1:0", "--trace-dir", folder
        job = sys.executable, "-m", gpu_workload.__name__, 0
        done = run_unprofiled(sys.executable, "-m", "kinestream", "run", *options, "--", *job)
        paths = Path(folder).rglob("*.gz")
        traces = [msgspec.json.decode(gzip.decompress(path.read_bytes())) for path in paths]
    events = (event for trace in traces for event in trace["traceEvents"])
    kernels = (event for event in events if event.get("cat") == "kernel")
    arrived = {(kernel["args"].get("Op name"), kernel["name"]) for kernel in kernels}
    if arrived == {(op, kernel) for op, kernel, _ in gpu_workload.STEP}:
        simulated = any(trace["kinestream"]["simulated"] for trace in traces)
        text = "launched, and arrived linked to its op"
        return Check("ok", "kernel", f"{text} (simulated)" if simulated else text)
    reasons = [line for line in done.stderr.splitlines() if "error" in line or "no GPU" in line]
    text = "it arrived, but not linked to its op" if arrived else "it did not arrive"
    fix = "close other profilers, and check that CUPTI's major version is one the driver supports"
    return Check("FAIL", "kernel", "; ".join([text, *reasons[:1]]), fix)


def _checks(config: Config, python: str, build: bool) -> Iterator[Check]:
    yield Check("ok", "collector", str(collector_path()))
    driver = probe(without_injection(os.environ))
    yield _driver(driver)
    yield _nvml()
    yield _cupti()
    yield _compiler()
    yield from _torch(python, build)
    yield _stacks(python)
    yield _port(config)
    yield from _folders(config)
    if driver.devices:
        yield _kernel()


def diagnose(config: Config, python: str, build: bool) -> int:
    status = 0
    for check in _checks(config, python, build):
        print(f"{check.verdict:<5} {check.subject:<10} {printable(check.text)}", flush=True)
        if check.fix:
            print(f"{'':<17}fix: {check.fix}")
        status |= check.verdict == "FAIL"
    return status
