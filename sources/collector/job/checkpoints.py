"""Marks the moment at which a library has written a checkpoint, with how long that took.

It is no span: one that stays open for minutes would pass for a hang, and hide the user's line.
"""

from __future__ import annotations

import ctypes
import inspect
import sys
import threading
import time
from types import CodeType, ModuleType

from .spans import is_compiling
from .wrapping import wrap

_INSTANT = 11
# PyTorch's are inner functions, so that `torch.save` stays the object that it was. The old format
# is left out, since every tensor that is pickled goes through it.
_SAVERS = {
    "torch.serialization": "_save",
    "torch.distributed.checkpoint.state_dict_saver": "_save_state_dict",
    "safetensors.torch": "save_file",
}


class _Timer(threading.local):
    """Stands in for the span of a wrapper."""

    _is_compiling = staticmethod(is_compiling)

    def __init__(self, library: ctypes.PyDLL) -> None:
        self._mark, self._began_ns = library.ks_point, 0

    def _for_a_call(self) -> _Timer:
        return self

    def __enter__(self) -> None:
        self._began_ns = time.monotonic_ns()

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            told = b'{"duration_ns":%d}' % (time.monotonic_ns() - self._began_ns)
            self._mark(_INSTANT, b"kinestream.checkpoint", told)


_unskipped: list[CodeType] = [
    method.__code__
    for method in (is_compiling, _Timer._for_a_call, _Timer.__enter__, _Timer.__exit__)
]


def watch(library: ctypes.CDLL, module: ModuleType) -> None:
    """Call with each module that saves, and with Dynamo's. What has moved is left alone."""
    name = _SAVERS.get(module.__name__, "")
    saver = getattr(module, name, None)
    if inspect.isfunction(saver) and not hasattr(saver, "_kinestream_timed"):
        timed = wrap(saver, _Timer(ctypes.PyDLL(library._name)), may_outlast=False)
        timed._kinestream_timed = True
        setattr(module, name, timed)
        _unskipped.append(timed.__code__)
    # After a graph break, Dynamo would compile our frames too. It may be imported before or after.
    skip_code = getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None)
    while skip_code and _unskipped:
        skip_code(_unskipped.pop())
