"""Marks the moment at which PyTorch runs out of GPU memory, whether or not the job catches that."""

from __future__ import annotations

import contextlib
import ctypes
import json
import sys
from typing import Any

_INSTANT = 11
_MOST_FRAMES = 128


def watch(library: ctypes.PyDLL, torch: Any) -> None:
    def observe(device: int, wanted: int, limit: int, free: int) -> None:
        with contextlib.suppress(Exception):
            frames: list[str] = []
            frame = sys._getframe().f_back
            while frame and len(frames) < _MOST_FRAMES:
                code = frame.f_code
                frames.append(f"{code.co_filename}({frame.f_lineno}): {code.co_name}")
                frame = frame.f_back
            sizes = {"bytes": wanted, "free bytes": free, "total bytes": limit}
            told = {"device": device, **sizes, "Python stack": frames[::-1]}
            library.ks_point(_INSTANT, b"CUDA out of memory", json.dumps(told).encode())

    def attach() -> None:
        with contextlib.suppress(Exception):  # not every allocator takes an observer
            torch._C._cuda_attach_out_of_memory_observer(observe)

    # Attaching would start CUDA, so it waits until the job has.
    with contextlib.suppress(AttributeError):
        torch.cuda._lazy_call(attach)
