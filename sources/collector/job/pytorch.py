"""Attaches the observer to an imported torch."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from types import ModuleType
from typing import Any

from . import (
    backward,
    checkpoints,
    coalescing,
    gloo,
    graph_steps,
    notebook,
    optimizers,
    out_of_memory,
    record_function,
)
from .build import build_observer, release_of
from .hooks import encode, follow_rank, stand_down_before
from .library import start

_is_observed = False


def _uses_cupti(_first: object = None, activities: Any = (), *_: object, **__: object) -> bool:
    """Before torch 2.13, Kineto takes CUPTI whatever activities are asked for."""
    is_cpu_only = [activity.name for activity in activities] == ["CPU"]
    return not is_cpu_only or release_of(sys.modules["torch"]) < (2, 13)


def observe(torch: ModuleType) -> None:
    """Never raises: whatever goes wrong, the job goes on and the agent says why it has no ops."""
    global _is_observed
    collector = start()
    if collector is None or _is_observed:
        return
    _is_observed = True
    version = encode(str(getattr(torch, "__version__", "seen")))
    collector.ks_set_fact(b"torch", version)
    # A forked child has none of its parent's facts, and does not import torch again.
    os.register_at_fork(after_in_child=functools.partial(collector.ks_set_fact, b"torch", version))
    profiler = sys.modules.get("torch.autograd.profiler")
    for function in ("_prepare_profiler", "_toggle_collection_dynamic"):
        stand_down_before(collector, profiler, function, "torch.profiler", _uses_cupti)
    follow_rank(collector, sys.modules.get("torch.distributed.distributed_c10d"))
    keeping_the_gil = ctypes.PyDLL(collector._name)
    with contextlib.suppress(AttributeError):
        optimizers.watch(keeping_the_gil, torch)
        out_of_memory.watch(keeping_the_gil, torch)
        graph_steps.watch(torch)
        backward.watch(keeping_the_gil, torch)
    with contextlib.suppress(AttributeError):
        notebook.watch(keeping_the_gil)
    with contextlib.suppress(AttributeError):
        checkpoints.watch(collector, torch.serialization)
    try:
        observer = ctypes.CDLL(build_observer(torch))
        observer.ks_observe_torch(
            collector.ks_begin,
            collector.ks_end,
            collector.ks_watch_thread,
            collector.ks_watch_settings,
            collector.ks_ship_soon,
        )
        collector.ks_watch_allocator(observer.ks_read_allocator)
        with contextlib.suppress(AttributeError):  # not every build is distributed
            c10d, with_the_gil = torch.distributed.distributed_c10d, ctypes.PyDLL(observer._name)
            gloo.watch(with_the_gil, keeping_the_gil, c10d)
            coalescing.watch(with_the_gil, keeping_the_gil, c10d.ProcessGroup)
    except Exception as error:
        advice = "install g++, or run `kinestream doctor --build` where there is one"
        collector.ks_set_fact(b"warning.ops", encode(f"no PyTorch ops, because {error}; {advice}"))
        with contextlib.suppress(AttributeError):
            record_function.watch(torch.autograd.profiler.record_function)
