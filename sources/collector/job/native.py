"""Makes builtins of the functions in native/core/calls.c."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from ctypes import c_char_p, c_int, c_uint32, c_void_p, py_object
from typing import Any, TypeVar

Kept = TypeVar("Kept")

_METH_FASTCALL = 0x80
_API = (
    *("Py_IncRef", "Py_DecRef", "PyObject_CallObject", "PyObject_CallFunction"),
    *("PyEval_GetFrame", "PyEval_GetGlobals", "PyFrame_GetLineNumber", "PyDict_GetItemString"),
    *("PyUnicode_AsUTF8", "PyLong_AsVoidPtr", "PyErr_Clear"),
)
_python = ctypes.PyDLL(None)  # not `pythonapi`, whose argument types the job may have set


class Mark(ctypes.Structure):
    """`struct ks_mark`"""

    _fields_ = (
        ("code", py_object),
        ("name", c_char_p),
        ("on_start", py_object),
        ("on_end", py_object),
        ("on_turn", py_object),
        ("frames", c_int),
        ("calls", c_uint32),
        ("open", c_uint32),
    )


class _Method(ctypes.Structure):
    """`PyMethodDef`"""

    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p))


def keep(value: Kept) -> Kept:
    """For what C points to. It must outlive the clearing of modules at exit."""
    _python.Py_IncRef(py_object(value))
    return value


@functools.lru_cache(maxsize=None)
def library() -> ctypes.PyDLL:
    """The collector, which this does not start."""
    loaded = ctypes.PyDLL(os.environ["KINESTREAM_COLLECTOR"])
    recursion: tuple[str | None, ...] = ("Py_EnterRecursiveCall", "Py_LeaveRecursiveCall", None)
    if sys.version_info < (3, 9):
        recursion = (None, None, "PyThreadState_Get")
    found = [ctypes.cast(_python[name], c_void_p) if name else None for name in _API + recursion]
    loaded.ks_use_python((c_void_p * (1 + len(found)))(id(None), *found))
    return loaded


def builtin(name: str, mark: Mark | None = None) -> Any:
    method = keep(_Method(name.encode(), ctypes.cast(library()[name], c_void_p), _METH_FASTCALL))
    address = None if mark is None else ctypes.addressof(keep(mark))
    _python.PyCFunction_NewEx.restype = py_object
    return _python.PyCFunction_NewEx(ctypes.byref(method), py_object(address), None)


def context_of(mark: Mark) -> Any:
    """A context manager for the calls of a marked function."""
    methods = {"__enter__": builtin("ks_on_enter", mark), "__exit__": builtin("ks_on_exit", mark)}
    return type("MarkedCall", (), methods)()


@functools.lru_cache(maxsize=None)
def _c_list(names: tuple[str, ...]) -> object:
    return keep((c_char_p * (len(names) + 1))(*map(str.encode, names)))


def set_tracer(tracer: object, modules: tuple[str, ...], frame: object, first_line: int) -> None:
    """As `sys.settrace`, for the lines of one frame or, if that is None, the calls in `modules`."""
    library().ks_trace_only(_c_list(modules), py_object(frame) if frame else None, first_line)
    _python.PyEval_SetTrace(library().ks_trace, py_object(tracer))
