"""Gives the work that a span hands to a pool of threads to that span."""

from __future__ import annotations

import ctypes
import functools
import time
from typing import Any, Callable

from . import billing
from .turns import OF_THREAD, enter_executor, leave, running_spans
from .wrapping import hidden

_WATCHED = "_kinestream_hands_over"


class _Handover:
    """Made where work is submitted, and entered where it is done."""

    __slots__ = ("_chain", "_submitted_ns")

    def __init__(self) -> None:
        started = billing.start()
        self._chain, self._submitted_ns = running_spans(OF_THREAD), time.monotonic_ns()
        billing.stop(started)

    def __enter__(self) -> None:
        started = billing.start()
        enter_executor(self._chain, ctypes.c_int64(time.monotonic_ns() - self._submitted_ns))
        billing.stop(started)

    def __exit__(self, *_error: object) -> None:
        started = billing.start()
        leave()
        billing.stop(started)


def _handed_over(function: Callable[..., Any]) -> Callable[..., Any]:
    handover = _Handover()

    @hidden
    def work(*args: Any) -> Any:
        with handover:
            return function(*args)

    return work


def _is_new(owner: Any) -> bool:
    is_new = _WATCHED not in vars(owner)
    setattr(owner, _WATCHED, True)
    return is_new


def watch_futures(module: Any) -> None:
    """The work item and not `submit`, so that the function and its tracebacks stay the job's."""
    item = module._WorkItem
    make, run = item.__init__, item.run

    @functools.wraps(make)
    def making(self: Any, *args: Any, **kwargs: Any) -> None:
        make(self, *args, **kwargs)
        self._kinestream_handover = _Handover()

    @functools.wraps(run)
    @hidden
    def running(self: Any, *args: Any) -> Any:
        # An item that was waiting when we came has none.
        with getattr(self, "_kinestream_handover", None) or _Handover():
            return run(self, *args)

    if _is_new(item):
        item.__init__, item.run = making, running


def watch_anyio(module: Any) -> None:
    """Starlette runs a plain endpoint this way. Before anyio 4, the function is the module's."""
    owner = getattr(module, "AsyncIOBackend", module)
    run = owner.run_sync_in_worker_thread

    @functools.wraps(run)
    def running(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return run(_handed_over(function), *args, **kwargs)

    if _is_new(owner):
        owner.run_sync_in_worker_thread = running if owner is module else staticmethod(running)


def watch_trio(module: Any) -> None:
    start = module.start_thread_soon

    def starting(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return start(_handed_over(function), *args, **kwargs)

    if _is_new(module):
        module.start_thread_soon = starting
