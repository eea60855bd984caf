"""Builds the simulated GPU, against the NVIDIA files that the Makefile installs."""

import fcntl
import hashlib
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build" / "standin"
NVIDIA = Path(sys.prefix) / "nvidia"
RELEASES = ("12.1", "12.9", "13.1", "13.5")
NEWEST = RELEASES[-1]
# The environment with PyTorch's CUDA build. As a release, it stands for the headers in it.
CUDA_BUILD = ROOT / ".venv-cuda"

_SHARED = "cc", "-O2", "-g", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-Bsymbolic"
_CORE = "gpu.c", "graphs.c", "cupti.c", "records.c", "script.c"
_LIBRARIES = "runtime.c", "memory.c", "cublas.c", "nccl.c"
_TORCH_LIBRARIES = "c10_cuda", "torch_cuda", "torch_cpu", "torch_python", "caffe2_nvrtc"
_NVIDIAS = re.compile(r"(cuda|cublas|cupti|nccl|cu(?!File))[A-Z]")


def cuda_packages():
    return next(CUDA_BUILD.glob("lib/python3*/site-packages"))


def _header_folders(release):
    if release == CUDA_BUILD:
        own = [cuda_packages() / "nvidia" / name / "include" for name in ("cu13", "nccl")]
    else:
        own = NVIDIA.glob(f"{release}.*/nvidia/*/include")
    return [*own, *NVIDIA.glob("common/nvidia/*/include")]


def includes(release):
    return [flag for folder in _header_folders(release) for flag in ("-isystem", str(folder))]


def cbids(release, domain):
    """The id of each call of the "runtime" or the "driver", by the name in NVIDIA's header."""
    headers = (folder / f"cupti_{domain}_cbid.h" for folder in _header_folders(release))
    text = next(filter(Path.exists, headers)).read_text()
    return {name: int(cbid) for name, cbid in re.findall(r"_CBID_(_*cu\w+) *= *(\d+)", text)}


def real_libcupti(release):
    return next(NVIDIA.glob(f"{release}.*/nvidia/*/lib/libcupti.so.*"))


def _make_once(name, recipe, make):
    """A file in a folder that changes with its recipe. Tests in parallel ask for the same ones."""
    target = BUILD / hashlib.sha256(repr(recipe).encode()).hexdigest()[:12] / name
    target.parent.mkdir(parents=True, exist_ok=True)
    with (target.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            unfinished = Path(tempfile.mkdtemp(dir=target.parent), name)
            make(unfinished)
            unfinished.rename(target)
    return target


def _write_once(name, text):
    return _make_once(name, text, lambda target: target.write_text(text))


def compile_once(name, command):
    sources = {Path(word) for word in map(str, command) if word.endswith(".c")}
    headers = {header for source in sources for header in source.parent.rglob("*.h")}
    recipe = command, [path.read_bytes() for path in sorted(sources | headers)]
    return _make_once(name, recipe, lambda to: subprocess.run([*command, "-o", to], check=True))


def build_standin(release=NEWEST, flags=()):
    """The GPU and its CUPTI, which is all that a script needs."""
    command = [*_SHARED, *flags, *includes(release), *(HERE / name for name in _CORE), "-ldl"]
    for domain in ("runtime", "driver"):
        lines = (f"CBID({domain.upper()}, {name})\n" for name in cbids(release, domain))
        command += ["-I", _write_once(f"{domain}_cbids.inc", "".join(lines)).parent]
    return compile_once("libcupti-standin.so", command)


def build_driver(folder, standin, flags=(), release=NEWEST):
    """Put libcuda and NVML in a folder, for LD_LIBRARY_PATH."""
    for name, source in (("libcuda.so.1", "driver.c"), ("libnvidia-ml.so.1", "nvml.c")):
        command = [*_SHARED, f"-Wl,-soname,{name}", *flags, *includes(release), HERE / source]
        (folder / name).symlink_to(compile_once(name, [*command, standin, "-ldl"]))
    (folder / "libcuda.so").symlink_to("libcuda.so.1")  # Triton links against it
    return folder


def _symbols(which, *libraries):
    listed = subprocess.check_output(["nm", "-D", "-j", which, *libraries], text=True)
    return {line.partition("@")[0] for line in listed.splitlines()}


def _build_refusals(*simulated):
    """What else PyTorch imports says its name and fails, and never reaches the real library."""
    torch = [cuda_packages() / f"torch/lib/lib{name}.so" for name in _TORCH_LIBRARIES]
    missing = _symbols("--undefined-only", *torch) - _symbols("--defined-only", *simulated)
    refusal = '{ fprintf(stderr, "simulated GPU: %s is not simulated\\n", __func__); return 801; }'
    lines = [f"int {name}(void) {refusal}" for name in sorted(missing) if _NVIDIAS.match(name)]
    source = _write_once("refusals.c", "\n".join(["#include <stdio.h>", *lines]))
    return compile_once("librefusals.so", [*_SHARED, source])


class CudaBuild(NamedTuple):
    """The programs run PyTorch's CUDA build on the simulated GPU."""

    python: Path
    torchrun: Path
    driver: Path  # for the LD_LIBRARY_PATH of an agent, which reads NVML


def build_cuda():
    core = build_standin(CUDA_BUILD)

    def make_driver(folder):
        folder.mkdir()
        build_driver(folder, core, release=CUDA_BUILD)

    sources = [(HERE / name).read_bytes() for name in ("driver.c", "nvml.c")]
    driver = _make_once("driver", (core, sources), make_driver)
    command = [*_SHARED, *includes(CUDA_BUILD), *(HERE / name for name in _LIBRARIES)]
    libraries = [core, driver / "libcuda.so.1"]
    libraries.append(compile_once("libcudart-standin.so", [*command, *libraries, "-ldl"]))
    libraries.append(_build_refusals(*libraries))
    # PyTorch finds its libraries by RPATH, so only preloading comes before them.
    variables = {
        "LD_PRELOAD": " ".join(map(str, libraries)),
        "LD_LIBRARY_PATH": driver,
        "TRITON_LIBCUDA_PATH": driver,
        "TRITON_CACHE_DIR": BUILD / "triton",
        "TORCHINDUCTOR_CACHE_DIR": BUILD / "inductor",
        "OMP_NUM_THREADS": 1,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    setting = shlex.join(f"{name}={value}" for name, value in variables.items())

    def make_programs(folder):
        folder.mkdir()
        for name in ("python", "torchrun"):
            program = shlex.quote(str(CUDA_BUILD / "bin" / name))
            (folder / name).write_text(f'#!/bin/sh\nexec env {setting} {program} "$@"\n')
            (folder / name).chmod(0o755)

    programs = _make_once("bin", setting, make_programs)
    return CudaBuild(programs / "python", programs / "torchrun", driver)


class Work(NamedTuple):
    category: str
    correlation: int
    device: int
    stream: int
    start_ns: int
    end_ns: int
    name: str  # mangled, and only a kernel's


def read_log(path):
    """What one process's GPU did. With STANDIN_LOG set to a folder, each writes `PID.tsv` there."""
    rows = (line.split("\t") for line in path.read_text().splitlines())
    return [Work(category, *map(int, numbers), name) for category, *numbers, name in rows]
