"""Attaches the observer to an imported torch."""

from __future__ import annotations

import ctypes
from types import ModuleType

from .build import build_observer
from .library import encode, start

_is_observed = False


def observe(torch: ModuleType) -> None:
    """Never raises: whatever goes wrong, the job goes on and the agent says why it has no ops."""
    global _is_observed
    collector = start()
    if collector is None or _is_observed:
        return
    _is_observed = True
    try:
        observer = ctypes.CDLL(build_observer(torch))
        observer.ks_observe_torch(collector.ks_begin, collector.ks_end, collector.ks_watch_settings)
    except Exception as error:
        advice = "install g++, or run `kinestream doctor --build` where there is one"
        collector.ks_set_fact(b"ops", encode(f"no PyTorch ops, because {error}; {advice}"))
