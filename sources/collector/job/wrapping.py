"""Puts a span around each call of a function, with as little trace of it as a wrapper can leave.

TorchScript, Dynamo and cloudpickle see through it. It has the function's own parameters, and
keeps no argument alive. Warnings do not count its frame, nor from 3.11 do tracebacks and logging.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import keyword
import sys
import textwrap
from types import AsyncGeneratorType, CodeType, CoroutineType, FunctionType, GeneratorType
from typing import Any, Callable, TypeVar, cast

from .spans import is_compiling

Function = TypeVar("Function", bound=Callable[..., Any])

# `stacklevel` skips the frames of a file whose name has both "importlib" and "_bootstrap".
_FILE = "<kinestream, skipped like importlib._bootstrap>"
_MOST_HELD = 16  # functions that are searched for one inside them

# These run in the job's globals, so all their names begin with _ks.
_CALLING = """
if _ks_span._is_compiling():
    return {call}
"""
_SPAN = """
try:
    with (_ks_own := _ks_span._for_a_call()):
{body}
except BaseException as _ks_error:
    {hide}
    raise
"""
# Before 3.11 `raise` ignores this. An exception may refuse to have its attributes set.
_HIDE = "BaseException.with_traceback(_ks_error, _ks_error.__traceback__.tb_next)"
_OUTLASTING = """
_ks_result = {call}
return _ks_span._outlast((_ks_own, _ks_call), _ks_result) or _ks_result
"""
# `yield from` would not tell us of each item. A box lets go of what passes through.
_YIELDING = """
_ks_items = {call}
_ks_next, _ks_box = _ks_items.send, [None]
while True:
    try:
        _ks_box.append(_ks_next(_ks_box.pop()))
    except StopIteration as _ks_stop:
        return _ks_stop.value
    _ks_span._suspend()
    try:
        _ks_box.append((yield _ks_box.pop()))
        _ks_next = _ks_items.send
    except GeneratorExit:
        _ks_span._resume()
        _ks_items.close()
        raise
    except BaseException as _ks_thrown:
        {hide}
        _ks_box.append(_ks_thrown)
        _ks_next = _ks_items.throw
    _ks_span._resume()
"""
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
    _ks_span._suspend()
    try:
        _ks_box.append(_ks_items.asend((yield _ks_box.pop())))
    except GeneratorExit:
        _ks_span._resume()
        await _ks_items.aclose()
        raise
    except BaseException as _ks_thrown:
        {hide}
        _ks_box.append(_ks_items.athrow(_ks_thrown))
    _ks_span._resume()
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


_NONE = _Parameters((lambda: None).__code__)


def result_type(function: object) -> type | None:
    """What its call gives, if that is something to be resumed."""
    if inspect.isasyncgenfunction(function):
        return AsyncGeneratorType
    if inspect.iscoroutinefunction(function):
        return CoroutineType
    return GeneratorType if inspect.isgeneratorfunction(function) else None


def hidden_result_types(function: object) -> set[type | None]:
    """Those of the functions that a decorator's wrapper holds, and that these hold in turn."""
    found = [function]
    for wrapper in itertools.islice(found, _MOST_HELD):
        held = [getattr(wrapper, "__wrapped__", None)]
        for cell in getattr(wrapper, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # it is empty
                held.append(cell.cell_contents)
        found += [inner for inner in held if type(inner) is FunctionType and inner not in found]
    return set(map(result_type, found)) - {None}


def is_unfinished(function: object, result: object) -> bool:
    """A generator may be only a function's way to give a result, but a coroutine is its work."""
    sort = type(result)
    if sort is GeneratorType or sort is AsyncGeneratorType:
        return sort in hidden_result_types(function)
    return sort is CoroutineType


def _source(sort: type | None, parameters: _Parameters, may_outlast: bool) -> str:
    call = f"_ks_call({parameters.passed(lets_go=True)})"
    # Python keeps the arguments of a call with stars until it returns.
    if starred := " or ".join(parameters.star + parameters.stars):
        call = f"({call} if {starred} else _ks_call({parameters.passed(False, lets_go=True)}))"
    hide = _HIDE if sys.version_info >= (3, 11) else "pass"
    head, first = "def", ""
    plain, thrown = f"_ks_call({parameters.passed()})", hide.replace("error", "thrown")
    if sort is AsyncGeneratorType:
        head, body = "async def", _STREAMING.format(call=call, hide=thrown)
    elif sort is CoroutineType:
        head, body = "async def", f"return await {call}"
    elif sort is GeneratorType:
        first = _CALLING.format(call=f"(yield from {plain})")
        body = _YIELDING.format(call=call, hide=thrown)
    else:
        first = _CALLING.format(call=plain)
        body = _OUTLASTING.format(call=call) if may_outlast else f"return {call}"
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


def wrap(
    function: Callable[..., Any],
    span: Any,
    call: Callable[..., Any] | None = None,
    may_outlast: bool = True,
) -> Any:
    """A function that passes for `function`, and runs it, or `call`, in a span like `span`.

    With `may_outlast`, the span is shown what a plain function has returned.
    """
    own = _Parameters(function.__code__) if type(function) is FunctionType and not call else _ANY
    parameters = own if own.are_plain() else _ANY
    source = _source(result_type(function), parameters, may_outlast)
    wrapper = _disguised(_maker(source)(call or function, span), function)
    if parameters is not _ANY:
        wrapper.__defaults__ = function.__defaults__
        wrapper.__kwdefaults__ = function.__kwdefaults__
    return wrapper


def wrap_started(result: Any, take: Callable[[], Any], span: Any) -> Any:
    """The same for a coroutine or generator that has been made, and that `take` gives."""
    wrapped = _maker(_source(type(result), _NONE, False))(take, span)()
    wrapped.__name__, wrapped.__qualname__ = result.__name__, result.__qualname__
    return wrapped


def is_wrapper(code: CodeType) -> bool:
    return code.co_filename == _FILE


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
