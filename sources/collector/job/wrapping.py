"""Puts a span around each call of a function, unnoticed by TorchScript, Dynamo and cloudpickle."""

from __future__ import annotations

import contextlib
import functools
import inspect
from types import FunctionType
from typing import Any, Callable

from .spans import is_compiling


def wrap(function: Callable[..., Any], span: Any, call: Callable[..., Any] | None = None) -> Any:
    """A function that passes for `function`, and runs it, or `call`, in a span like `span`."""
    # The wrappers use no globals of ours, and these two names hide none of the job's.
    _ks_call, _ks_span = call or function, span

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        with _ks_span._for_a_call():
            return await _ks_call(*args, **kwargs)

    def yielding(*args: Any, **kwargs: Any) -> Any:
        with _ks_span._for_a_call():
            return (yield from _ks_call(*args, **kwargs))

    async def streaming(*args: Any, **kwargs: Any) -> Any:
        with _ks_span._for_a_call():
            items = _ks_call(*args, **kwargs)
            advance = items.asend(None)
            while True:
                try:
                    item = await advance
                except StopAsyncIteration:
                    return
                try:
                    advance = items.asend((yield item))
                except GeneratorExit:
                    await items.aclose()
                    raise
                except BaseException as error:
                    advance = items.athrow(error)

    def calling(*args: Any, **kwargs: Any) -> Any:
        if _ks_span._is_compiling():
            return _ks_call(*args, **kwargs)
        with _ks_span._for_a_call():
            return _ks_call(*args, **kwargs)

    wrapper = awaiting if inspect.iscoroutinefunction(function) else calling
    wrapper = yielding if inspect.isgeneratorfunction(function) else wrapper
    wrapper = streaming if inspect.isasyncgenfunction(function) else wrapper
    # Dynamo counts recompiles by code object, and remembers shapes by its name.
    name = str(getattr(function, "__qualname__", wrapper.__name__)).replace(".", "_")
    code = wrapper.__code__.replace(co_name=name if name.isidentifier() else wrapper.__name__)
    # TorchScript reads the function's source, but looks its names up in the wrapper's globals.
    namespace = getattr(function, "__globals__", globals())
    return functools.wraps(function)(FunctionType(code, namespace, closure=wrapper.__closure__))


class _NoSpan:
    _is_compiling = staticmethod(is_compiling)
    _for_a_call = contextlib.nullcontext


def wrap_without_span(function: Callable[..., Any], call: Callable[..., Any]) -> Any:
    """A function that passes for `function`, and runs `call` in its place unless Dynamo traces."""

    def either(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if is_compiling() else call(*args, **kwargs)

    return wrap(function, _NoSpan(), either)
