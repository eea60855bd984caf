"""Tells the collector which task an event loop is running, so that a span has only its own turns.

A task keeps the spans that it has open, and those that were open where it was created.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from types import SimpleNamespace
from typing import Any, Callable

from . import billing
from .turns import OF_TASK, enter, enter_late, leave, running_spans
from .wrapping import hidden

_CHAIN = "_kinestream_spans"
_task_types: tuple[type, ...] = ()
_watched: set[type] = set()
_late: dict[int, Any] = {}  # by thread: the task that was running when we came
_ends_turn = billing.turns()


def _end_late_turn() -> None:
    if (task := _late.pop(threading.get_ident(), None)) is not None:
        setattr(task, _CHAIN, leave())


def _task_of(callback: Any) -> Any:
    """The task whose step this is, or None."""
    try:
        owner = getattr(callback, "__self__", None)
    except Exception:  # as from a proxy whose object has gone
        return None
    return owner if issubclass(type(owner), _task_types) else None


def _taking_turns(run: Callable[..., Any]) -> Callable[..., Any]:
    """`run` runs a handle's callback."""

    @hidden
    def run_turn(handle: Any) -> Any:
        if _late:
            _end_late_turn()
        if _ends_turn():
            billing.charge_turn(lambda: _rehearse(_NO_HANDLE), lambda: id(_NO_HANDLE))
        task = _task_of(handle._callback)
        try:
            enter(getattr(task, _CHAIN, None))
            return run(handle)
        finally:
            if (chain := leave()) != getattr(task, _CHAIN, None) and task is not None:
                setattr(task, _CHAIN, chain)

    return run_turn


_NO_HANDLE = SimpleNamespace(_callback=None)
_rehearse = _taking_turns(id)


def _inheriting(create_task: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create_task)
    @hidden
    def create(loop: Any, *args: Any, **kwargs: Any) -> Any:
        started = billing.start()
        chain = running_spans(OF_TASK)
        billing.stop(started)
        if sys.version_info >= (3, 12) and (loop.get_task_factory() or kwargs.get("eager_start")):
            try:  # its first turn may lie inside this call
                enter(chain)
                task = create_task(loop, *args, **kwargs)
            finally:
                chain = leave()
        else:
            task = create_task(loop, *args, **kwargs)
        if chain and isinstance(task, _task_types):
            setattr(task, _CHAIN, chain)
        return task

    return create


def watch_asyncio(asyncio: Any) -> None:
    global _task_types
    if asyncio.BaseEventLoop not in _watched:
        _watched.add(asyncio.BaseEventLoop)
        _task_types = asyncio.Task, asyncio.tasks._PyTask
        asyncio.Handle._run = functools.wraps(run := asyncio.Handle._run)(_taking_turns(run))
        asyncio.BaseEventLoop.create_task = _inheriting(asyncio.BaseEventLoop.create_task)


class _Step:
    """Stands for a handle, in a loop whose own are not asyncio's."""

    __slots__ = ("_args", "_callback")

    def __init__(self, callback: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._callback, self._args = callback, args

    @hidden
    def run(self) -> None:
        self._callback(*self._args)


def _watch_other_loop(loop_type: Any) -> None:
    """Such as uvloop's. Every step of a task goes through `call_soon`."""
    if not _watched.isdisjoint(loop_type.__mro__):
        return
    _watched.add(loop_type)
    call_soon, run_turn = loop_type.call_soon, _taking_turns(_Step.run)
    ends_turn = billing.turns()

    @functools.wraps(call_soon)
    @hidden
    def schedule(loop: Any, callback: Any, *args: Any, **kwargs: Any) -> Any:
        if _task_of(callback) is None:
            return call_soon(loop, callback, *args, **kwargs)
        if ends_turn():
            billing.charge_turn(lambda: _Step(id, (loop,)).run(), lambda: None)
        return call_soon(loop, run_turn, _Step(callback, args), **kwargs)

    with contextlib.suppress(TypeError):  # a class that is written in C
        loop_type.call_soon = schedule
        loop_type.create_task = _inheriting(loop_type.create_task)


def watch_uvloop(uvloop: Any) -> None:
    _watch_other_loop(uvloop.Loop)


def note_span(key: bytes, loop: Any, task: Any) -> None:
    """A span has begun in this task. The collector may have started only now, in mid-turn."""
    if not enter_late(key):
        if sys.version_info >= (3, 12) and isinstance(task, _task_types):
            # An eager task that is made with no `create_task`, as aiohttp's are, has no turn yet.
            setattr(task, _CHAIN, running_spans(OF_TASK))
        return
    _late[threading.get_ident()] = task
    if not isinstance(loop, sys.modules["asyncio"].BaseEventLoop):
        _end_late_turn()  # now, since steps that it has scheduled already will go unseen
        _watch_other_loop(type(loop))
