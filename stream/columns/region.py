"""Keeps NumPy's large arrays apart from the heap.

There, small objects that last would cut up the holes that passing arrays leave, until those come to
half of the agent's size. Giving the holes back and faulting them in again doubles its CPU time.
"""

import ctypes
import importlib
import resource
from ctypes import POINTER, PYFUNCTYPE, c_char_p, c_void_p, py_object
from typing import Any

from .loops import LIBRARY_PATH

_SET_HANDLER = 304  # the place of PyDataMem_SetHandler in NumPy's C API, which is part of its ABI
_CAPSULE_NAME = b"mem_handler"  # which must outlive the capsule
_library = ctypes.CDLL(LIBRARY_PATH)
_library.region_handler.restype = c_void_p


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def use_region() -> None:
    """For this context, and so for the trio tasks and their threads that are started from it."""
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return  # its 512 MiB of addresses would count against `ulimit -v`
    pointer_in = _python_function("PyCapsule_GetPointer", POINTER(c_void_p), py_object, c_char_p)
    capsule_of = _python_function("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
    # As NumPy's own header finds it for every C extension.
    numpy_api = pointer_in(
        importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API, None
    )
    set_handler = PYFUNCTYPE(py_object, py_object)(numpy_api[_SET_HANDLER])
    set_handler(capsule_of(_library.region_handler(), _CAPSULE_NAME, None))


def trim_region() -> None:
    _library.region_trim()
