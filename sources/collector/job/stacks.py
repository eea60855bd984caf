"""Lets the collector take this process's Python stacks, where the agent cannot from outside."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import signal
import sys

# Linux never sends it. We register for it only to learn the address of faulthandler's handler.
_SIGSTKFLT = 16


class _Python(ctypes.Structure):
    """`struct ks_python`"""

    _fields_ = (
        ("take_gil", ctypes.c_void_p),
        ("release_gil", ctypes.c_void_p),
        ("version", ctypes.c_int),
        ("signal", ctypes.c_int),
    )


def install(library: ctypes.CDLL) -> None:
    python = _Python(version=100 * sys.version_info[0] + sys.version_info[1])
    # An embedded Python, or one that is not CPython, may lack any of this.
    with contextlib.suppress(ImportError, AttributeError, OSError, RuntimeError, ValueError):
        import faulthandler

        python.take_gil = ctypes.cast(ctypes.pythonapi.PyGILState_Ensure, ctypes.c_void_p)
        python.release_gil = ctypes.cast(ctypes.pythonapi.PyGILState_Release, ctypes.c_void_p)
        if signal.getsignal(_SIGSTKFLT) == signal.SIG_DFL:
            faulthandler.register(_SIGSTKFLT, library.ks_open_stack_file(), all_threads=True)
            python.signal = _SIGSTKFLT
    library.ks_watch_python(ctypes.byref(python))
    atexit.register(library.ks_forget_python)
