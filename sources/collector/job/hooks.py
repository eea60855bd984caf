"""Ties the collector to the interpreter's life."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import gc
import os
import sys
import threading
from types import ModuleType
from typing import Any, Callable

from . import billing, fork_warning, native, stacks


def encode(text: str) -> bytes:
    """Any string as a C string. The agent replaces what is not UTF-8."""
    return text.replace("\0", "\ufffd").encode(errors="replace")


def call_first(
    owner: object,
    name: str,
    first: Callable[..., object],
    on_error: Callable[[], object] = lambda: None,
) -> None:
    """Make `owner.name`, if there is one, call `first` with its arguments before it runs."""
    original = getattr(owner, name, None)
    # Each `profile()` and each attachment asks again.
    if original is None or getattr(original, "_ks_first", None) is first.__code__:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        except BaseException:
            on_error()
            raise

    vars(wrapper)["_ks_first"] = first.__code__
    if isinstance(owner, ModuleType):
        wrapper.__module__ = owner.__name__  # so that it can still be pickled
    if original in os.supports_fd:
        os.supports_fd.add(wrapper)
    setattr(owner, name, wrapper)


def _is_a_worker() -> bool:
    """Of multiprocessing. One that is still importing the script has no parent yet."""
    process: Any = sys.modules.get("multiprocessing.process")
    is_starting = getattr(getattr(process, "_current_process", None), "_inheriting", False)
    return is_starting or getattr(process, "_parent_process", None) is not None


def install_hooks(library: ctypes.CDLL) -> None:
    # Early, while the CUDA context is sure to be alive.
    atexit.register(library.ks_flush)
    # These run no exit handler, and every multiprocessing worker leaves through the first.
    for name in ("_exit", "execv", "execve"):
        call_first(os, name, lambda *_, **__: library.ks_farewell(), library.ks_stay)

    from . import failure  # which uses this module

    failure.watch(library)
    if _is_a_worker():
        library.ks_expect_termination()
    billing.connect(library)
    stacks.install(library)
    if sys.version_info >= (3, 12):
        fork_warning.install()

    # A C function and not a Python one, in which a Ctrl-C would be raised and then ignored.
    gc.callbacks.append(callback := native.builtin("ks_on_collection"))

    @atexit.register
    def leave_out_the_last_collection() -> None:
        """It frees all that the job had, which holds no work up."""
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(callback)

    # Before 3.14 the system does not know Python's names. A new thread calls this method first.
    call_first(
        threading.Thread,
        "_set_native_id",
        lambda thread: library.ks_name_thread(encode(thread.name)),
    )


def _names_no_other_backend(*_: object, backend: object = None, **__: object) -> bool:
    return backend in (None, "cupti")  # Proton has others


def stand_down_before(
    library: ctypes.CDLL,
    module: object,
    function: str,
    tool: str,
    uses_cupti: Callable[..., bool] = _names_no_other_backend,
) -> None:
    """CUPTI has room for one tool, so we let go of it before another starts."""

    def stand_down(*args: Any, **kwargs: Any) -> None:
        if uses_cupti(*args, **kwargs):
            library.ks_stand_down(tool.encode())

    owner, _, name = function.rpartition(".")
    call_first(getattr(module, owner, None) if owner else module, name, stand_down)


def follow_rank(library: ctypes.CDLL, c10d: object) -> None:
    """Launchers such as mp.spawn give a process its rank only through torch.distributed."""

    def tell(group: Any) -> None:
        with contextlib.suppress(AttributeError):  # it is None once it has been destroyed
            place = b"%d %d" % (group.rank(), group.size())
            library.ks_read_environment()
            library.ks_set_fact(b"distributed", place)

    call_first(c10d, "_update_default_pg", tell)
    # A worker that was forked before we attached has its rank's group in its memory.
    is_worker = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", bool)()
    if (group := getattr(getattr(c10d, "_world", None), "default_pg", None)) and not is_worker:
        tell(group)


def annotate_compiling(library: ctypes.CDLL, callbacks: object) -> None:
    """Not as a callback of our own, which `torch._dynamo.reset()` would remove."""
    name, handler = b"torch.compile", getattr(callbacks, "CompilationCallbackHandler", None)
    if hasattr(handler, "run_start_callbacks") and hasattr(handler, "run_end_callbacks"):
        call_first(handler, "run_start_callbacks", lambda *_, **__: library.ks_annotate(name, None))
        call_first(handler, "run_end_callbacks", lambda *_, **__: library.ks_end(name))
