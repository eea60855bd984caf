"""Ties the collector to the interpreter's life."""

from __future__ import annotations

import atexit
import ctypes


def install_hooks(library: ctypes.CDLL) -> None:
    # Early, while the CUDA context is sure to be alive.
    atexit.register(library.ks_flush)
