"""The Python that runs inside a profiled job.

The job may have another environment and any Python from 3.8, so this package uses the standard
library only and imports nothing else of kinestream. A process that imports no GPU package and
never annotates pays for three small files.
"""

from __future__ import annotations

import os
import sys
import time

from .lending import Lender
from .targets import Target, names_of_script, targets

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from ctypes import CDLL
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_GPU_PACKAGES = frozenset({"cuda", "cupy", "jax", "nvtx", "pycuda", "tensorflow", "tensorrt"})
# The function with which each of these starts to use CUPTI, and what to call it.
_PROFILERS = {
    "jax._src.profiler": ("start_trace", "jax.profiler"),
    "tensorflow.python.profiler.profiler_v2": ("start", "TensorFlow's profiler"),
    "torch.profiler._cupti_monitor": ("CuptiMonitor.start", "torch.profiler"),  # 2.13
    "torch.profiler._cupti.monitor": ("CuptiMonitor._ensure_subscribed", "torch.profiler"),
    "torch.profiler._cuspy.core": ("Cuspy._ensure_subscribed", "torch.profiler"),  # 2.15
    "triton.profiler.profile": ("start", "Triton's Proton"),
}
_COMPILER = "torch._dynamo.callback"
_WORKERS = "multiprocessing.popen_fork"
_FOR_CHECKPOINTS = (
    "safetensors.torch",
    "torch.distributed.checkpoint.state_dict_saver",
    "torch._dynamo.eval_frame",
)
_WATCHED = {"torch", _COMPILER, _WORKERS, *_PROFILERS, *_FOR_CHECKPOINTS}
# What runs a span's work by turns or in other threads, and the part and function that follow it.
_SCHEDULERS = {
    "asyncio": ("tasks", "watch_asyncio"),
    "uvloop": ("tasks", "watch_uvloop"),
    "concurrent.futures.thread": ("executors", "watch_futures"),
    "anyio._backends._asyncio": ("executors", "watch_anyio"),
}
_targets: list[Target] = []
# The collector is loaded well into the imports. This is when the job would say that it began.
_LAUNCH = os.getpid(), time.time_ns()


def _part(name: str) -> ModuleType:
    """A module of the copy that sitecustomize loaded, if it did: hooks must go in only once."""
    from importlib import import_module

    package = "_kinestream_job" if "_kinestream_job" in sys.modules else __name__
    return import_module(f"{package}.{name}")


def collector() -> CDLL | None:
    """The running collector, started if need be; None if this process is not profiled."""
    library: CDLL | None = _part("library").start()
    return library


def install(is_starting: bool = False) -> None:
    """Attach to each watched module: now if it is imported, and otherwise as soon as it is.

    `is_starting` says that Python has yet to run its script.
    """
    _targets[:] = targets()
    _WATCHED.update(["__main__"], (target.module for target in _targets))
    for name in _WATCHED & sys.modules.keys() - ({"__main__"} if is_starting else set()):
        _attach(sys.modules[name])
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
        sys.meta_path.append(Lender())
    if is_starting and (given := [target for target in _targets if target.is_given]):
        _part("main_script").ScriptWatch(given, _mark)


def watch_schedulers() -> None:
    """Once the collector is loaded. By themselves, these modules are no reason to load it."""
    _WATCHED.update(_SCHEDULERS)
    for name in _SCHEDULERS:
        if name in sys.modules:
            _watch_scheduler(sys.modules[name])


def _watch_scheduler(module: ModuleType) -> None:
    from contextlib import suppress

    part, function = _SCHEDULERS[module.__name__]
    with suppress(AttributeError):  # what has moved is left alone
        getattr(_part(part), function)(module)


def _mark(module: ModuleType, target: Target) -> None:
    _part("marks").mark_or_report(module, target)


def _attach(module: ModuleType) -> None:
    names = names_of_script(vars(module)) if module.__name__ == "__main__" else {module.__name__}
    for target in _targets:
        if target.module in names:
            _mark(module, target)
    if module.__name__ == "torch":
        _part("pytorch").observe(module)
        if _LAUNCH[0] == os.getpid() and (library := collector()):
            library.ks_set_fact(b"launched_ns", b"%d" % _LAUNCH[1])
    elif module.__name__ in _SCHEDULERS:
        _watch_scheduler(module)
    elif module.__name__ == _WORKERS:
        _part("termination").watch(module)
    elif module.__name__ == _COMPILER and (library := collector()):
        _part("hooks").annotate_compiling(library, module)
    elif module.__name__ in _FOR_CHECKPOINTS and (library := collector()):
        _part("checkpoints").watch(library, module)
    elif module.__name__ in _PROFILERS and (library := collector()):
        _part("hooks").stand_down_before(library, module, *_PROFILERS[module.__name__])


class _Finder:
    """Lets the usual finders find a watched module, and attaches once its import has finished."""

    _searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _GPU_PACKAGES:
            collector()  # CUDA or NVTX would load it, but without the hooks in Python
        if name not in _WATCHED or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        loader = spec.loader if spec else None
        # A loader that is a class, or has slots, serves other modules too.
        if loader is None or isinstance(loader, type) or not hasattr(loader, "__dict__"):
            return spec
        execute = loader.exec_module

        def execute_and_attach(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            _attach(module)

        vars(loader)["exec_module"] = execute_and_attach
        return spec


_finder = _Finder()
