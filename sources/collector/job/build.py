"""Compiles the PyTorch observer against the job's own torch, once per torch build."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from types import ModuleType

from .library import NATIVE_FOLDER

COMPILE_SECONDS = 300
# The other ranks that waited for the lock should not each repeat a build that has just failed.
RETRY_SECONDS = 60
_SOURCES = (
    "torch/observer.cpp",
    "torch/allocator.hpp",
    "torch/collectives.hpp",
    "torch/describe.hpp",
    "torch/gloo.hpp",
    "collector.h",
    "wire.h",
)


class BuildError(Exception):
    pass


def cache_folders() -> list[str]:
    """Where a built observer is looked for. The first that can be written gets a new one."""
    chosen = os.environ.get("KINESTREAM_CACHE_DIR")
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [chosen or os.path.join(cache, "kinestream"), _private_temporary_folder()]


def _private_temporary_folder() -> str:
    return os.path.join(tempfile.gettempdir(), f"kinestream-cache-{os.getuid()}")


def _is_trusted(folder: str) -> bool:
    """Anyone could have made a folder in /tmp, and what is in it gets loaded into the job."""
    if folder != _private_temporary_folder():
        return True
    status = os.lstat(folder)
    return status.st_uid == os.getuid() and not status.st_mode & 0o077


def _file_name(torch: ModuleType) -> str:
    build = (torch.__version__, torch.version.git_version, _abi(torch), os.uname().machine)
    digest = hashlib.sha256(repr(tuple(map(str, build))).encode())
    for name in _SOURCES:
        with open(os.path.join(NATIVE_FOLDER, name), "rb") as source:
            digest.update(source.read())
    return f"observer-{digest.hexdigest()[:16]}.so"


def release_of(torch: ModuleType) -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def _abi(torch: ModuleType) -> int:
    return int(torch._C._GLIBCXX_USE_CXX11_ABI)


def find_compiler() -> list[str] | None:
    chosen = os.environ.get("CXX")
    for words in [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if words and shutil.which(words[0]):
            return words
    return None


def cached_observer(torch: ModuleType) -> str | None:
    name = _file_name(torch)
    for folder in cache_folders():
        if os.path.exists(os.path.join(folder, name)) and _is_trusted(folder):
            return os.path.join(folder, name)
    return None


def build_observer(torch: ModuleType, retry_seconds: float = RETRY_SECONDS) -> str:
    """Return the path of the observer for this torch, compiling it if no one has."""
    if cached := cached_observer(torch):
        return cached
    if not (compiler := find_compiler()):
        raise BuildError("there is no C++ compiler")
    target = os.path.join(writable_cache_folder(), _file_name(torch))
    with open(target + ".lock", "w") as lock:
        # On a file system without locks each rank builds its own, which is slower but safe.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(target):
            log = target + ".log"
            if not os.path.exists(log) or time.time() - os.path.getmtime(log) >= retry_seconds:
                _compile(torch, compiler, target, log)
            if not os.path.exists(target):
                raise BuildError(f"the observer did not compile (see {log})")
    return target


def writable_cache_folder() -> str:
    for folder in cache_folders():
        with contextlib.suppress(OSError):
            private = folder == _private_temporary_folder()
            os.makedirs(folder, mode=0o700 if private else 0o755, exist_ok=True)
            if os.access(folder, os.W_OK) and _is_trusted(folder):
                return folder
    raise BuildError(f"{cache_folders()[0]} cannot be written")


def compile_arguments(torch: ModuleType, source: str, target: str) -> list[str]:
    root = os.path.dirname(torch.__file__ or "")
    version = release_of(torch)
    return [
        "-std=c++20" if version >= (2, 12) else "-std=c++17",
        *("-O2", "-DNDEBUG", "-shared", "-fPIC", "-fno-plt", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={_abi(torch)}",
        f"-DKS_TORCH_VERSION={100 * version[0] + version[1]}",
        *("-isystem", os.path.join(root, "include"), source),
        *("-idirafter", os.path.join(sys.prefix, "include")),  # where conda-forge has the headers
        # No rpath: these are loaded already, wherever torch is installed.
        *("-L", os.path.join(root, "lib"), "-ltorch_cpu", "-lc10", "-o", target),
    ]


def _compile(torch: ModuleType, compiler: list[str], target: str, log: str) -> None:
    partial = f"{target}.{os.uname().nodename}-{os.getpid()}"
    command = compiler + compile_arguments(torch, os.path.join(NATIVE_FOLDER, _SOURCES[0]), partial)
    try:
        subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=COMPILE_SECONDS,
            check=True,
        )
        os.replace(partial, target)
    except (OSError, subprocess.SubprocessError) as error:
        with open(log, "wb") as file:
            file.write(f"{error}\n".encode(errors="replace"))
            file.write(getattr(error, "output", None) or b"")
