"""Annotations in a job's own code. Outside a profiled run they do nothing, and they never raise."""

from __future__ import annotations

import functools
import itertools
import json
import os
import sys
import warnings
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import TYPE_CHECKING, Any, Callable, TypeVar, cast

from . import billing

if TYPE_CHECKING:
    from collections.abc import Iterator
    from ctypes import PyDLL
    from types import FrameType

    from .awaits import Waits

Function = TypeVar("Function", bound=Callable[..., Any])

_INSTANT, _COUNTER = 11, 12
_GENERATOR_FLAGS = 0x220  # of a code object: plain or async
_RESUMABLE = CoroutineType, GeneratorType, AsyncGeneratorType
_LONGEST_ARRAY = 1024
_LONGEST_NS_FOR_A_BYTE = 200  # of metadata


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
_library: Any = None  # for a span that outlives its session, which it still holds open
_waits: Waits | None = None
_graph_steps: Any = None
_generators: Any = None
_modules = sys.modules
_ends_point_turn = billing.turns()


def is_compiling() -> bool:
    """Whether torch.compile is tracing the caller. A call to us would break its graph."""
    compiler = _modules.get("torch.compiler")
    return compiler is not None and getattr(compiler, "is_dynamo_compiling", bool)()


def connect() -> None:
    """Send annotations to the collector if this process is profiled now, and nowhere if not."""
    global _collector, _steps, _library, _graph_steps
    import ctypes

    from . import _part, collector

    library, _steps = collector(), itertools.count()
    # PyDLL keeps the GIL: giving it up for so short a call could cost the job a whole time slice.
    _collector = None if library is None else ctypes.PyDLL(library._name)
    _library, _graph_steps = _collector or _library, _part("graph_steps")
    if library:
        billing.connect(library)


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
    started = billing.start()
    try:
        text = _encode(metadata).encode()
    except Exception:
        members = []
        for key, value in metadata.items():
            try:
                members.append(_encode({key: value})[1:-1])
            except Exception as error:
                _warn(f"metadata field {key!r} was left out: {type(error).__name__}: {error}")
        text = f"{{{','.join(members)}}}".encode()
    billing.stop(started, billing.LONGEST_NS + _LONGEST_NS_FOR_A_BYTE * len(text))
    return text


def _warn(text: str) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("default")  # a job's own filter could make it an exception
        warnings.warn(f"kinestream: {text}", RuntimeWarning, stacklevel=4)


def _c_string(name: object) -> bytes:
    return str(name).replace("\0", "\ufffd").encode(errors="replace")


@functools.lru_cache(maxsize=None)
def _follower(name: str) -> Any:
    from . import _part

    return _part(name)


def suspend() -> None:
    """The calling generator is about to yield."""
    if _generators:
        _generators.suspend(sys._getframe(1))


def resume() -> None:
    if _generators:
        _generators.resume(sys._getframe(1))


class span:
    """Record a block, or each call of a function, with any typed metadata.

    with kinestream.span("load", shard=3): ...

    @kinestream.span("evaluate")
    def evaluate(): ...
    """

    __slots__ = ("_generator", "_key", "_metadata", "_name", "_others", "_waiting")

    def __init__(self, name: str, /, **metadata: Any) -> None:
        self._name = name
        self._metadata = metadata
        self._key, self._generator = b"", 0
        self._waiting: dict[int, Any] | None = None
        self._others: list[tuple[int, span]] | None = None

    def __enter__(self, frames_up: int = 1) -> None:
        if _collector is None or is_compiling():
            return
        if self._key:  # several tasks or threads share it, and each frame ends its own
            self._others = self._others or []
            self._others.append((_caller(), other := self._for_a_call()))
            other.__enter__(frames_up + 1)
            return
        if self._ends_turn():
            _charge_spans()
        name, metadata = self._name, self._metadata
        # The collector knows an open span by the address of its name. Python shares the shortest.
        is_plain = type(name) is str and len(name) > 1 and name.isprintable()
        self._key = key = name.encode() if is_plain else _c_string(name) + b"\0\0"
        if not _collector.ks_annotate(key, _json(metadata) if metadata else None):
            self._key = b""
        else:
            self._follow(sys._getframe(frames_up))

    def __exit__(self, *_error: object) -> None:
        if self._others:
            frame = _caller()
            own = [other for other in self._others if other[0] == frame or not self._key]
            if own:
                self._others.remove(own[-1])
                return own[-1][1].__exit__()
        if key := self._key:
            self._key = b""
            _library.ks_end(key)
            if self._waiting:
                self._waiting.pop(id(key), None)
            if self._generator:
                _generators.forget(self._generator)
        return None

    def _follow(self, frame: FrameType) -> None:
        """Through the turns of the generator and the task that it has begun in, if any."""
        global _generators
        self._generator = 0
        if frame.f_code.co_flags & _GENERATOR_FLAGS:
            _generators = _follower("generators")
            self._generator = _generators.follow(frame, self._key)
        if (tasks := _modules.get("_asyncio")) and (loop := tasks._get_running_loop()):
            self._follow_task(loop)
        elif (trio := _modules.get("trio._core._run")) and _is_in_trio_task(trio):
            _follower("trio_tasks").note_span(self._key)

    def _follow_task(self, loop: Any) -> None:
        global _waits
        key, metadata = self._key, self._metadata

        def tell(frames: tuple[str, ...]) -> None:
            _library.ks_describe_wait(key, _json({**metadata, "Python stack": frames}))

        if _waits is None:
            from .awaits import Waits

            _waits = Waits()
        if task := _modules["asyncio"].current_task(loop):
            started = billing.start()
            self._waiting = _waits.begin(id(key), loop, task, tell)
            _follower("tasks").note_span(key, loop, task)
            billing.stop(started)

    def __call__(self, function: Function) -> Function:
        from .wrapping import wrap

        return cast(Function, wrap(function, self))

    def _for_a_call(self) -> span:
        return span(self._name, **self._metadata)

    @staticmethod
    def _outlast(called: tuple[span, object], result: object) -> Any:
        """What to return in place of `result`, if the span of this call is to go on with that."""
        call, function = called
        if type(result) not in _RESUMABLE or not call._key:
            return None
        from .wrapping import is_unfinished

        if not is_unfinished(function, result):
            return None
        rest = call._for_a_call()
        rest._key, rest._waiting, call._key = call._key, call._waiting, b""
        return _follower("unfinished").continued(rest, result)

    _is_compiling = staticmethod(is_compiling)
    _suspend, _resume = staticmethod(suspend), staticmethod(resume)
    _ends_turn = staticmethod(billing.turns())


span.__module__ = "kinestream"  # so that a pickle loads where this module has another name


class _Unprofiled(span):
    """Costs what a span does outside a profiled run."""

    __slots__ = ()

    def __enter__(self, frames_up: int = 1) -> None:
        return


def _is_in_trio_task(trio: Any) -> bool:
    return hasattr(getattr(trio, "GLOBAL_RUN_CONTEXT", None), "task")


def _charge_spans() -> None:
    def rehearse(sort: type[span]) -> None:
        with sort(billing.REHEARSAL):
            pass

    billing.charge_turn(lambda: rehearse(span), lambda: rehearse(_Unprofiled))


def _charge_points() -> None:
    billing.charge_turn(lambda: mark(billing.REHEARSAL), lambda: None)


def _caller() -> int:
    """The frame of the `with`, or the one that has put the span on an ExitStack."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") == "contextlib":
        frame = frame.f_back
    return id(frame)


def mark(name: str, /, **metadata: Any) -> None:
    """Record a moment."""
    if _collector is not None and not is_compiling():
        if _ends_point_turn():
            _charge_points()
        _collector.ks_point(_INSTANT, _c_string(name), _json(metadata) if metadata else None)


def counter(name: str, /, value: float | None = None, **series: float) -> None:
    """Record a sample of a number, or of several that belong on one chart."""
    if _collector is not None and not is_compiling():
        if _ends_point_turn():
            _charge_points()
        samples = series if value is None else {"value": value, **series}
        _collector.ks_point(_COUNTER, _c_string(name), _json(samples))


def describe(name: str, metadata: dict[str, Any]) -> None:
    """Gives this thread's innermost open span of that name its metadata."""
    if _collector is not None and metadata:
        _collector.ks_describe_innermost(_c_string(name), _json(metadata))


def end_step(
    function: str, numbers: Iterator[int], call_ns: int = 0, sizes: dict[str, Any] | None = None
) -> None:
    """`call_ns` is how long it took, if it is the call of a function."""
    if _collector is not None:
        started = billing.start()
        call = b',"call_ns":%d' % call_ns if call_ns else b""
        call += b",%b" % _json(sizes)[1:-1] if sizes else b""
        getattr(_collector, function)(b'{"step":%d%b}' % (next(numbers), call))
        _graph_steps.repeat_at_replays(numbers, lambda: end_step(function, numbers))
        billing.stop(started)


def step() -> None:
    """End one step of the job and begin the next."""
    if isinstance(_collector, _Unloaded):
        connect()  # which begins the count
    end_step("ks_step", _steps)
