"""Annotations in a job's own code. Outside a profiled run they do nothing, and they never raise."""

from __future__ import annotations

import functools
import itertools
import json
import os
import warnings
from typing import TYPE_CHECKING, Any, Callable, TypeVar, cast

if TYPE_CHECKING:
    from ctypes import PyDLL

Function = TypeVar("Function", bound=Callable[..., Any])

_INSTANT, _COUNTER = 11, 12
_LONGEST_ARRAY = 1024


class RawJson:
    """Metadata that is JSON text already, and should be stored as the value that it spells."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


class _Unloaded:
    """Stands for the collector until the first annotation, so that importing us starts nothing."""

    def __getattr__(self, name: str) -> Any:
        connect()
        return getattr(_collector, name) if _collector else lambda *_: 0


_collector: PyDLL | _Unloaded | None = (
    _Unloaded() if os.environ.get("KINESTREAM_COLLECTOR") else None
)
_steps = itertools.count()


def connect() -> None:
    """Send annotations to the collector if this process is profiled now, and nowhere if not."""
    global _collector, _steps
    import ctypes

    from .sources.collector.job import collector

    library, _steps = collector(), itertools.count()
    # PyDLL keeps the GIL: giving it up for so short a call could cost the job a whole time slice.
    _collector = None if library is None else ctypes.PyDLL(library._name)


def _plain(value: Any) -> Any:
    if isinstance(value, RawJson):
        return json.loads(value.text)
    if isinstance(value, (set, frozenset, range)):
        return list(value)
    if hasattr(value, "tolist") and hasattr(value, "shape"):  # NumPy's and PyTorch's
        is_small = functools.reduce(int.__mul__, value.shape, 1) <= _LONGEST_ARRAY
        return value.tolist() if is_small else f"{type(value).__name__}{list(value.shape)}"
    return str(value)


_encode = json.JSONEncoder(default=_plain, separators=(",", ":"), check_circular=False).encode


def _json(metadata: dict[str, Any]) -> bytes:
    try:
        return _encode(metadata).encode()
    except Exception:
        members = []
        for key, value in metadata.items():
            try:
                members.append(_encode({key: value})[1:-1])
            except Exception as error:
                _warn(f"metadata field {key!r} was left out: {type(error).__name__}: {error}")
        return f"{{{','.join(members)}}}".encode()


def _warn(text: str) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("default")  # a job's own filter could make it an exception
        warnings.warn(f"kinestream: {text}", RuntimeWarning, stacklevel=4)


def _c_string(name: object) -> bytes:
    return str(name).replace("\0", "\ufffd").encode(errors="replace")


class span:
    """Record a block, or each call of a function, with any typed metadata.

    with kinestream.span("load", shard=3): ...

    @kinestream.span("evaluate")
    def evaluate(): ...
    """

    __slots__ = ("_key", "_metadata", "_name", "_open")
    _key: bytes

    def __init__(self, name: str, /, **metadata: Any) -> None:
        self._name = name
        self._metadata = metadata
        self._open = 0

    def __enter__(self) -> None:
        if _collector is None:
            return
        if not self._open:
            # The collector knows an open span by the address of its name.
            name = self._name
            self._key = (
                name.encode() if type(name) is str and name.isprintable() else _c_string(name)
            )
        metadata = self._metadata
        self._open += _collector.ks_annotate(self._key, _json(metadata) if metadata else None)

    def __exit__(self, _type: object, _error: object, _traceback: object) -> None:
        if self._open:
            self._open -= 1
            (_collector or _any_collector()).ks_end(self._key)

    def __call__(self, function: Function) -> Function:
        import inspect

        name, metadata = self._name, self._metadata

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            with span(name, **metadata):
                return await function(*args, **kwargs)

        def yielding(*args: Any, **kwargs: Any) -> Any:
            with span(name, **metadata):
                return (yield from function(*args, **kwargs))

        async def streaming(*args: Any, **kwargs: Any) -> Any:
            with span(name, **metadata):
                items = function(*args, **kwargs)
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
            with span(name, **metadata):
                return function(*args, **kwargs)

        wrapper = awaiting if inspect.iscoroutinefunction(function) else calling
        wrapper = yielding if inspect.isgeneratorfunction(function) else wrapper
        wrapper = streaming if inspect.isasyncgenfunction(function) else wrapper
        return cast(Function, functools.wraps(function)(wrapper))


def _any_collector() -> PyDLL:
    """For a span that outlives its session, which the collector still holds open."""
    import ctypes

    from .sources.collector.injection import collector_path

    return ctypes.PyDLL(str(collector_path()))


def mark(name: str, /, **metadata: Any) -> None:
    """Record a moment."""
    if _collector is not None:
        _collector.ks_point(_INSTANT, _c_string(name), _json(metadata) if metadata else None)


def counter(name: str, /, value: float | None = None, **series: float) -> None:
    """Record a sample of a number, or of several that belong on one chart."""
    if _collector is not None:
        samples = series if value is None else {"value": value, **series}
        _collector.ks_point(_COUNTER, _c_string(name), _json(samples))


def step() -> None:
    """End one step of the job and begin the next."""
    if _collector is not None:
        _collector.ks_step(b'{"step":%d}' % next(_steps))
