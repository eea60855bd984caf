"""Marks the start of each cell of a notebook, since the wait for it is part of no step."""

from __future__ import annotations

import ctypes
import sys

_INSTANT = 11


def watch(library: ctypes.PyDLL) -> None:
    if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
        shell.events.register(
            "pre_run_cell", lambda *_: library.ks_point(_INSTANT, b"kinestream.cell", None)
        )
