"""Attaches the observer to an imported torch."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from types import ModuleType

from . import optimizers, out_of_memory, record_function
from .build import build_observer
from .hooks import encode, follow_rank, stand_down_before
from .library import start

_is_observed = False


def observe(torch: ModuleType) -> None:
    """Never raises: whatever goes wrong, the job goes on and the agent says why it has no ops."""
    global _is_observed
    collector = start()
    if collector is None or _is_observed:
        return
    _is_observed = True
    collector.ks_set_fact(b"torch", encode(str(getattr(torch, "__version__", "seen"))))
    # Whatever activities are asked for: on a machine with a GPU, Kineto registers its own buffer
    # and clock callbacks in any case.
    profiler = sys.modules.get("torch.autograd.profiler")
    stand_down_before(collector, profiler, "_prepare_profiler", "torch.profiler")
    follow_rank(collector, sys.modules.get("torch.distributed.distributed_c10d"))
    with contextlib.suppress(AttributeError):
        keeping_the_gil = ctypes.PyDLL(collector._name)
        optimizers.watch(keeping_the_gil, torch)
        out_of_memory.watch(keeping_the_gil, torch)
    try:
        observer = ctypes.CDLL(build_observer(torch))
        observer.ks_observe_torch(
            collector.ks_begin,
            collector.ks_end,
            collector.ks_watch_thread,
            collector.ks_watch_settings,
        )
        collector.ks_watch_allocator(observer.ks_read_allocator)
    except Exception as error:
        advice = "install g++, or run `kinestream doctor --build` where there is one"
        collector.ks_set_fact(b"warning.ops", encode(f"no PyTorch ops, because {error}; {advice}"))
        with contextlib.suppress(AttributeError):
            record_function.watch(torch.autograd.profiler.record_function)
