"""Watches calls and lines through `sys.monitoring`, from Python 3.12."""

from __future__ import annotations

import ctypes
import dis
import inspect
import sys
from types import CodeType, FunctionType
from typing import Any, Callable

from . import native
from .hooks import call_first

# The first two are reserved for nobody. Whichever we have, we leave it to a tool that asks for it.
_TOOL_IDS = (4, 3, 5, 0, 1, 2)
_NAME = "kinestream"
_MOST_WATCHED = 1024

_monitoring: Any = getattr(sys, "monitoring", None)
_tool: int | None = None
_callbacks: dict[int, Callable[..., object]] = {}  # by event
_watched: dict[int, tuple[CodeType, int]] = {}  # by id, since copies of code are equal
_everywhere = 0


def _events(*names: str) -> int:
    return sum(getattr(_monitoring.events, name) for name in names)


def _apply(is_on: bool) -> None:
    _monitoring.set_events(_tool, _everywhere * is_on)
    for event, callback in _callbacks.items():
        _monitoring.register_callback(_tool, event, callback if is_on else None)
    for code, events in _watched.values():
        _monitoring.set_local_events(_tool, code, events * is_on)


def _take_tool_id(but: int | None = None) -> None:
    global _tool
    _tool = None
    for tool in _TOOL_IDS:
        if tool != but and _monitoring.get_tool(tool) is None:
            _monitoring.use_tool_id(tool, _NAME)
            _tool = tool
            return _apply(True)
    return None


def _make_way(wanted: object = None, *_: object, **__: object) -> None:
    if _tool is not None and wanted == _tool:
        _apply(False)
        _monitoring.free_tool_id(_tool)
        _take_tool_id(but=_tool)


def _has_tool_id() -> bool:
    if _monitoring is None:
        return False
    if not _callbacks:
        on_start, on_end = native.builtin("ks_on_start"), native.builtin("ks_on_end")
        _callbacks[_events("PY_START")] = on_start
        _callbacks[_events("PY_RETURN")] = _callbacks[_events("PY_UNWIND")] = on_end
        call_first(_monitoring, "use_tool_id", _make_way)
    if _tool is None or _monitoring.get_tool(_tool) != _NAME:
        _take_tool_id()
    return _tool is not None


def _watch(mark: native.Mark, *events: str) -> bool:
    if not _has_tool_id() or not native.library().ks_monitor(ctypes.byref(native.keep(mark))):
        return False
    _watched[id(mark.code)] = mark.code, _events(*events)
    return True


def _own_code(code: CodeType) -> CodeType:
    """A copy, since all that one decorator has wrapped share their code.

    A generator that is closed at a yield outside any `try` is ended with no event. The copy lacks
    the note by which Python knows such a yield.
    """
    if not code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        return code.replace()
    edited = bytearray(code.co_code)
    for instruction in dis.get_instructions(code):
        if sys.version_info >= (3, 13) and instruction.opname == "RESUME":
            edited[instruction.offset + 1] &= 3
        elif sys.version_info < (3, 13) and instruction.opname == "YIELD_VALUE":
            edited[instruction.offset + 1] = max(edited[instruction.offset + 1], 2)
    return code.replace(co_code=bytes(edited))


def watch_calls(function: FunctionType, mark: native.Mark) -> bool:
    """Returns False if only a wrapper can."""
    global _everywhere
    if _monitoring is None:
        return False
    mark.code = _own_code(function.__code__)
    if not _watch(mark, "PY_START", "PY_RETURN"):
        return False
    _everywhere = _events("PY_UNWIND")  # which cannot be had for one function
    _apply(True)
    function.__code__ = mark.code
    return True


def watch_yields(
    code: CodeType, on_yield: Callable[..., None], on_resume: Callable[..., None]
) -> bool:
    """Also of a generator that is running. Returns False if they cannot be seen."""
    if _monitoring is None:
        return False
    yielding, resuming = _monitoring.events.PY_YIELD, _monitoring.events.PY_RESUME
    events = _watched.get(id(code), (code, 0))[1]
    if events & yielding:
        return _tool is not None
    if len(_watched) >= _MOST_WATCHED or not _has_tool_id():
        return False
    _callbacks[yielding], _callbacks[resuming] = on_yield, on_resume
    _watched[id(code)] = code, events | yielding | resuming
    _apply(True)
    return True


def watch_lines(code: CodeType, on_line: Callable[[int], bool], on_end: Callable[[], None]) -> bool:
    """`on_line` says whether it wants to hear of that line again."""
    if not _watch(native.Mark(code, on_end=on_end), "LINE", "PY_RETURN"):
        return False
    _callbacks[_events("LINE")] = lambda _, line: None if on_line(line) else _monitoring.DISABLE
    _apply(True)
    return True


def forget(code: CodeType) -> None:
    if _watched.pop(id(code), None) and _tool is not None:
        _monitoring.set_local_events(_tool, code, 0)
