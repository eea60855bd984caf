"""Marks each backward pass, from whose rhythm the agent tells one iteration from the next."""

from __future__ import annotations

import ctypes
from typing import Any

from . import native

_METH_VARARGS_AND_KEYWORDS = 3
_NAME = "_engine_run_backward"  # since torch 2.3, `backward` and `grad` both end in it


def watch(library: ctypes.PyDLL, torch: Any) -> None:
    python, original = ctypes.PyDLL(None), getattr(torch.autograd, _NAME)
    false = ctypes.py_object(False)
    library.ks_watch_backward(python.PyObject_Call, python.PyDict_GetItemString, false)
    address = ctypes.cast(library.ks_run_backward, ctypes.c_void_p)
    method = native.keep(native._Method(_NAME.encode(), address, _METH_VARARGS_AND_KEYWORDS))
    python.PyCFunction_NewEx.restype = ctypes.py_object
    marked = python.PyCFunction_NewEx(ctypes.byref(method), ctypes.py_object(original), None)
    # torch.compiler puts the second back in place of the first.
    for module in (torch.autograd, torch.autograd.graph):
        setattr(module, _NAME, marked)
