"""Suspends a span with the generator that it is in."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from types import CodeType, FrameType
from typing import Any

from . import billing, monitoring, turns
from .wrapping import is_wrapper

_GENERATORS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ENTERING = "__enter__", "__aenter__"


class _Followed:
    __slots__ = ("chain", "key")

    def __init__(self, key: bytes) -> None:
        self.key = key  # of its outermost span, which takes the others along
        self.chain: turns.Chain = None  # while it is suspended


_by_frame: dict[int, _Followed] = {}


def follow(frame: FrameType, key: bytes) -> int:
    """For a span that has begun in a generator. A result other than 0 is for `forget`."""
    code, caller = frame.f_code, frame.f_back
    is_wrapped = caller and is_wrapper(caller.f_code) and id(caller) in _by_frame
    is_awaitable = code.co_flags & inspect.CO_ITERABLE_COROUTINE  # whose yields are awaits
    if id(frame) in _by_frame or is_wrapped or is_awaitable or _is_context_manager(frame):
        return 0
    if is_wrapper(code) or monitoring.watch_yields(code, _on_yield, _on_resume):
        _by_frame[id(frame)] = _Followed(key)
        return id(frame)
    if _yields_in_block(code, frame.f_lasti):
        turns.disown(key)
    return 0


def forget(frame_id: int) -> None:
    _by_frame.pop(frame_id, None)


def suspend(frame: FrameType) -> None:
    if followed := _by_frame.get(id(frame)):
        started = billing.start()
        followed.chain = turns.suspend(followed.key) or followed.chain
        billing.stop(started)


def resume(frame: FrameType) -> None:
    if (followed := _by_frame.get(id(frame))) and followed.chain:
        started = billing.start()
        turns.resume(followed.chain)
        followed.chain = None
        billing.stop(started)


def _on_yield(code: CodeType, _offset: int, value: object) -> None:
    is_async = code.co_flags & inspect.CO_ASYNC_GENERATOR  # which yields for an await too
    if not is_async or type(value).__name__ == "async_generator_wrapped_value":
        suspend(sys._getframe(1))


def _on_resume(_code: CodeType, _offset: int) -> None:
    resume(sys._getframe(1))


def _is_context_manager(frame: FrameType) -> bool:
    """Its span is meant for the block that runs while it is suspended."""
    while frame.f_back and frame.f_code.co_flags & _GENERATORS:
        frame = frame.f_back
    return frame.f_code.co_name in _ENTERING


@functools.lru_cache(maxsize=256)
def _yields_in_block(code: CodeType, offset: int) -> bool:
    """Whether the `with` block that is being entered at this offset holds a `yield`."""
    bytecode: Any = dis.Bytecode(code)
    rest = [instruction for instruction in bytecode if instruction.offset >= offset]
    end = len(code.co_code)  # unless the block's handler is known to follow its body
    if rest[0].opname == "SETUP_WITH":
        end = rest[0].argval
    elif sys.version_info[:2] == (3, 11) and rest[0].opname == "BEFORE_WITH":
        entries = bytecode.exception_entries
        end = next((entry.target for entry in entries if entry.start == rest[1].offset), end)
    yields = {"YIELD_VALUE", "YIELD_FROM"}
    if code.co_flags & inspect.CO_ASYNC_GENERATOR:  # whose awaits look like those
        yields = {"ASYNC_GEN_WRAP" if sys.version_info[:2] == (3, 11) else "YIELD_VALUE"}
    return any(instruction.opname in yields for instruction in rest if instruction.offset < end)
