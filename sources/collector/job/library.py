"""Loads the collector into this process."""

from __future__ import annotations

import ctypes
import os
import sys

from .hooks import install_hooks

NATIVE_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "native")


class Span(ctypes.Structure):
    """`struct ks_span`"""

    _fields_ = (
        ("key", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("json", ctypes.c_char_p),
        ("sequence", ctypes.c_int64),
        ("origin", ctypes.c_uint32),
        ("kind", ctypes.c_uint8),
        ("flags", ctypes.c_uint8),
    )


_library: ctypes.CDLL | None = None
_has_failed = False


def start() -> ctypes.CDLL | None:
    global _library, _has_failed
    path = os.environ.get("KINESTREAM_COLLECTOR")
    if not path or _has_failed:
        return None
    if _library is None:
        try:
            _library = ctypes.CDLL(path)
        except OSError as error:
            _has_failed = True
            # One write, since ranks share the stream.
            print(f"kinestream: this process is not profiled: {error}\n", end="", file=sys.stderr)
            return None
        install_hooks(_library)
        from . import watch_schedulers  # `doctor` loads this module without its package

        watch_schedulers()
    return _library if _library.ks_start() else None
