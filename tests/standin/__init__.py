"""Builds the stand-in libcupti, and finds the NVIDIA files that the Makefile installs."""

import fcntl
import hashlib
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "standin"
NVIDIA = Path(sys.prefix) / "nvidia"
RELEASES = ("12.1", "12.9", "13.1", "13.5")
NEWEST = RELEASES[-1]


def includes(release):
    folders = [
        *NVIDIA.glob(f"{release}.*/nvidia/*/include"),
        *NVIDIA.glob("common/nvidia/*/include"),
    ]
    return [flag for folder in folders for flag in ("-isystem", str(folder))]


def real_libcupti(release):
    return next(NVIDIA.glob(f"{release}.*/nvidia/*/lib/libcupti.so.*"))


def compile_once(name, command):
    """Compile to a file whose folder changes with the command and with any of the sources."""
    digest = hashlib.sha256(repr(command).encode())
    sources = {Path(word) for word in map(str, command) if word.endswith((".c", ".cpp"))}
    for path in sorted(sources | {header for one in sources for header in one.parent.rglob("*.h")}):
        digest.update(path.read_bytes())
    target = BUILD / digest.hexdigest()[:12] / name
    target.parent.mkdir(parents=True, exist_ok=True)
    with (target.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            subprocess.run([*command, "-o", target], check=True)
    return target


def build_standin(release=NEWEST, flags=()):
    command = ["cc", "-O2", "-g", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-Bsymbolic", *flags]
    sources = [HERE / "cupti.c", HERE / "driver.c", HERE / "graphs.c"]
    return compile_once("libcupti-standin.so", [*command, *includes(release), *sources, "-ldl"])


def build_torch_gpu():
    torch = Path(find_spec("torch").origin).parent
    command = ["c++", "-std=c++20", "-DNDEBUG", "-shared", "-fPIC", "-isystem", torch / "include"]
    libraries = ["-L", torch / "lib", "-ltorch_cpu", "-lc10"]
    return compile_once("torch_gpu.so", [*command, HERE / "torch_gpu.cpp", *libraries])


def build_driver(folder, standin, flags=()):
    """Put a stand-in libcuda.so.1 and libnvidia-ml.so.1 in a folder, for LD_LIBRARY_PATH."""
    for name, source in (("libcuda.so.1", "libcuda.c"), ("libnvidia-ml.so.1", "libnvml.c")):
        command = ["cc", "-Wall", "-Werror", "-shared", "-fPIC", f"-Wl,-soname,{name}", *flags]
        built = compile_once(name, [*command, *includes(NEWEST), HERE / source, standin, "-ldl"])
        (folder / name).symlink_to(built)
    return folder
