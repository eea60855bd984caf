"""Attaches the observer to an imported torch."""

from __future__ import annotations

import ctypes
import sys
from types import ModuleType

from .build import build_observer
from .hooks import call_first, encode
from .library import start

_is_observed = False


def observe(torch: ModuleType) -> None:
    """Never raises: whatever goes wrong, the job goes on and the agent says why it has no ops."""
    global _is_observed
    collector = start()
    if collector is None or _is_observed:
        return
    _is_observed = True
    # Kineto takes CUPTI over without asking, and its trace is whole only if we let go first.
    profiler = sys.modules.get("torch.autograd.profiler")
    call_first(
        profiler, "_prepare_profiler", lambda *_, **__: collector.ks_stand_down(b"torch.profiler")
    )
    try:
        observer = ctypes.CDLL(build_observer(torch))
        observer.ks_observe_torch(collector.ks_begin, collector.ks_end, collector.ks_watch_settings)
    except Exception as error:
        advice = "install g++, or run `kinestream doctor --build` where there is one"
        collector.ks_set_fact(b"ops", encode(f"no PyTorch ops, because {error}; {advice}"))
