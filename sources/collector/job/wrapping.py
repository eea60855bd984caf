"""Puts a span around each call of a function, with as little trace of it as a wrapper can leave.

TorchScript, Dynamo and cloudpickle see through it. It has the function's own parameters, and
keeps no argument alive. Warnings do not count its frame, nor from 3.11 do tracebacks and logging.
"""

from __future__ import annotations

import functools
import inspect
import keyword
import sys
import textwrap
from types import CodeType, FunctionType
from typing import Any, Callable, TypeVar, cast

from .spans import is_compiling

Function = TypeVar("Function", bound=Callable[..., Any])

# `stacklevel` skips the frames of a file whose name has both "importlib" and "_bootstrap".
_FILE = "<kinestream, skipped like importlib._bootstrap>"

# These run in the job's globals, so all their names begin with _ks.
_CALLING = """
if _ks_span._is_compiling():
    return _ks_call({arguments})
"""
_SPAN = """
try:
    with _ks_span._for_a_call():
{body}
except BaseException as _ks_error:
    {hide}
    raise
"""
# Before 3.11 `raise` ignores this. An exception may refuse to have its attributes set.
_HIDE = "BaseException.with_traceback(_ks_error, _ks_error.__traceback__.tb_next)"
# An event loop must know only the wrapper, or at its end it would close both at once.
_STREAMING = """
_ks_items, _ks_sys = {call}, __import__("sys")
_ks_hooks = _ks_sys.get_asyncgen_hooks()
_ks_sys.set_asyncgen_hooks(None, id)
_ks_box = [_ks_items.asend(None)]
_ks_sys.set_asyncgen_hooks(*_ks_hooks)
while True:
    try:
        _ks_box.append(await _ks_box.pop())
    except StopAsyncIteration:
        return
    try:
        _ks_box.append(_ks_items.asend((yield _ks_box.pop())))
    except GeneratorExit:
        await _ks_items.aclose()
        raise
    except BaseException as _ks_thrown:
        {hide}
        _ks_box.append(_ks_items.athrow(_ks_thrown))
"""


class _Parameters:
    """Those of some code, as source text."""

    def __init__(self, code: CodeType) -> None:
        names = list(code.co_varnames)
        self.positional = names[: code.co_argcount]
        self.named = names[code.co_argcount :][: code.co_kwonlyargcount]
        rest = iter(names[code.co_argcount + code.co_kwonlyargcount :])
        self.star = [next(rest)] if code.co_flags & inspect.CO_VARARGS else []
        self.stars = [next(rest)] if code.co_flags & inspect.CO_VARKEYWORDS else []
        self.all = [*self.positional, *self.star, *self.named, *self.stars]
        self._only_positional = code.co_posonlyargcount

    def are_plain(self) -> bool:
        return all(
            name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("_ks_")
            for name in self.all
        )

    def declared(self) -> str:
        parts = list(self.positional)
        if self._only_positional:
            parts.insert(self._only_positional, "/")
        if self.star or self.named:
            parts += ["*" + "".join(self.star), *self.named]
        return ", ".join(parts + [f"**{name}" for name in self.stars])

    def passed(self, with_stars: bool = True, lets_go: bool = False) -> str:
        parts = [("", name) for name in self.positional]
        parts += [("*", name) for name in self.star if with_stars]
        parts += [(f"{name}=", name) for name in self.named]
        parts += [("**", name) for name in self.stars if with_stars]
        if lets_go and parts:  # the last argument clears all, once they are on the stack
            cleared = ", ".join(f"{name} := None" for name in self.all)
            parts[-1] = parts[-1][0], f"({parts[-1][1]}, {cleared})[0]"
        return ", ".join(prefix + value for prefix, value in parts)


_ANY = _Parameters((lambda *args, **kwargs: None).__code__)


def _source(function: Callable[..., Any], parameters: _Parameters) -> str:
    call = f"_ks_call({parameters.passed(lets_go=True)})"
    # Python keeps the arguments of a call with stars until it returns.
    if starred := " or ".join(parameters.star + parameters.stars):
        call = f"({call} if {starred} else _ks_call({parameters.passed(False, lets_go=True)}))"
    hide = _HIDE if sys.version_info >= (3, 11) else "pass"
    head, first = "def", ""
    if inspect.isasyncgenfunction(function):
        head, body = "async def", _STREAMING.format(call=call, hide=hide.replace("error", "thrown"))
    elif inspect.iscoroutinefunction(function):
        head, body = "async def", f"return await {call}"
    elif inspect.isgeneratorfunction(function):
        body = f"return (yield from {call})"
    else:
        first, body = _CALLING.format(arguments=parameters.passed()), f"return {call}"
    body = first + _SPAN.format(body=textwrap.indent(body, " " * 8), hide=hide)
    return f"{head} wrapper({parameters.declared()}):{textwrap.indent(body, ' ' * 4)}"


@functools.lru_cache(maxsize=256)
def _maker(source: str) -> Callable[[Any, Any], FunctionType]:
    text = f"def make(_ks_call, _ks_span):\n{textwrap.indent(source, ' ' * 4)}\n    return wrapper"
    namespace: dict[str, Any] = {}
    exec(compile(text, _FILE, "exec"), namespace)
    maker: Callable[[Any, Any], FunctionType] = namespace["make"]
    return maker


def _disguised(wrapper: FunctionType, function: Callable[..., Any]) -> Any:
    # Dynamo counts recompiles by code object, and remembers shapes by its name.
    name = str(getattr(function, "__qualname__", "")).replace(".", "_")
    flags = getattr(getattr(function, "__code__", None), "co_flags", 0)
    code = wrapper.__code__.replace(
        co_name=name if name.isidentifier() else "wrapper",
        co_flags=wrapper.__code__.co_flags | flags & inspect.CO_ITERABLE_COROUTINE,
    )
    # TorchScript reads the function's source, but looks its names up in the wrapper's globals.
    namespace = getattr(function, "__globals__", globals())
    return functools.wraps(function)(FunctionType(code, namespace, closure=wrapper.__closure__))


def wrap(function: Callable[..., Any], span: Any, call: Callable[..., Any] | None = None) -> Any:
    """A function that passes for `function`, and runs it, or `call`, in a span like `span`."""
    own = _Parameters(function.__code__) if type(function) is FunctionType and not call else _ANY
    parameters = own if own.are_plain() else _ANY
    wrapper = _disguised(_maker(_source(function, parameters))(call or function, span), function)
    if parameters is not _ANY:
        wrapper.__defaults__ = function.__defaults__
        wrapper.__kwdefaults__ = function.__kwdefaults__
    return wrapper


def hidden(function: Function) -> Function:
    """Makes `stacklevel` skip a function of ours that calls the job's."""
    function.__code__ = function.__code__.replace(co_filename=_FILE)
    return function


def wrap_without_span(function: Callable[..., Any], call: Callable[..., Any]) -> Any:
    """A function that passes for `function`, and runs `call` in its place unless Dynamo traces."""
    _ks_function, _ks_call, _ks_is_compiling = function, hidden(call), is_compiling

    @hidden
    def either(*args: Any, **kwargs: Any) -> Any:
        return (_ks_function if _ks_is_compiling() else _ks_call)(*args, **kwargs)

    return _disguised(cast(FunctionType, either), function)
