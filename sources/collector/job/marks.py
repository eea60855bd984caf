"""Marks functions as spans or steps, with no edit to the job: --span, --step and the defaults."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import itertools
import operator
import sys
import time
from types import ModuleType, SimpleNamespace
from typing import Any, Callable, Iterator

from . import billing, monitoring, native, spans, unfinished, vllm
from .hooks import encode
from .library import start
from .sizes import MEASURED
from .targets import UNCALLED, Target
from .wrapping import hidden, hidden_result_types, is_unfinished, result_type, wrap

_STEP_FUNCTIONS = {"step": "ks_step", "model_step": "ks_model_step"}
_numbers = itertools.count()


def _tell(target: Target, problem: str) -> None:
    # Another process of the job may do better, so the agent judges when they have ended.
    if target.is_given and (collector := start()):
        told = f"{target.module}:{target.path} {problem}"
        collector.ks_set_fact(b"mark.%d" % target.number, encode(told))


class _Mark:
    """The collector records a plain function's spans by itself. All else is done here."""

    _is_compiling = staticmethod(spans.is_compiling)
    _suspend, _resume = staticmethod(spans.suspend), staticmethod(spans.resume)

    def __init__(self, target: Target, is_resumable: bool) -> None:
        self.target, self._is_resumable = target, is_resumable
        self.step_function = _STEP_FUNCTIONS.get(target.sort)
        self.open_steps: set[_Step] = set()
        self.sizes: dict[str, Any] = {}  # of the latest call
        self._was_called = False
        self._open: dict[int, _Call] = {}  # by frame
        self._context: Any = None  # for a wrapper
        self.native = native.Mark(name=encode(target.label), on_turn=self._end_turn)
        self._runs_python = is_resumable or bool(self.step_function)
        if self._runs_python:
            self.native.on_start, self.native.on_end = self.on_start, self.on_end

    def wrap(self, function: Callable[..., Any], call: Callable[..., Any] | None = None) -> Any:
        self._context = native.context_of(self.native)
        if not self._is_resumable:
            self.native.frames = 2 if call else 1
            vars(self)["_for_a_call"] = itertools.repeat(self._context).__next__  # with no frame
        return wrap(function, self, call, may_outlast=self._is_resumable)

    def measuring(self, function: Callable[..., Any], measure: Any) -> Callable[..., Any]:
        """Calls the function, and gives the span around it the sizes that `measure` finds."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if spans.is_compiling():
                return function(*args, **kwargs)
            measured = measure(args, kwargs)
            self.sizes = measured.sizes
            spans.describe(self.target.label, measured.sizes)  # it may never return
            output = function(*args, **kwargs)
            measured.finish(output)
            spans.describe(self.target.label, measured.sizes)
            return output

        return hidden(call)

    def _for_a_call(self) -> Any:
        return spans.span("") if spans.is_compiling() else self._context

    def on_start(self) -> None:
        if self.step_function and self.open_steps:
            self._give_up_steps()
        call = _Step(self) if self.step_function else _Call(self.target.label)
        self._open[id(sys._getframe(1))] = call
        call.__enter__(2)

    def on_end(self) -> None:
        if call := self._open.pop(id(sys._getframe(1)), None):
            call.__exit__()

    def _outlast(self, called: tuple[object, object], result: object) -> Any:
        frame = id(sys._getframe(1))
        if frame in self._open and self._open[frame]._key and is_unfinished(called[1], result):
            return unfinished.continued(self._open.pop(frame), result)
        return None

    def _end_turn(self) -> None:
        try:
            if not self._was_called:
                _tell(self.target, "")
                self._was_called = True
            else:
                billing.charge_turn(*_rehearsal(bool(self._context), self._runs_python))
        except RecursionError:  # only from 3.12, since before that the collector makes room
            pass

    def _give_up_steps(self) -> None:
        self.step_function = None
        if self.target.is_given and (collector := start()):
            text = f"calls of {self.target.path} overlap, so they are spans and no longer steps"
            collector.ks_set_fact(b"warning.step", encode(text))

    def __reduce__(self) -> tuple[Any, ...]:
        """A function that is pickled by value must load in a Python without us."""
        unmarked: dict[str, Any] = dict.fromkeys(("_is_compiling", "_suspend", "_resume"), bool)
        unmarked.update(_for_a_call=contextlib.nullcontext, _outlast=operator.is_)
        return SimpleNamespace, (), unmarked


class _Call(spans.span):
    __slots__ = ()
    _ends_turn = staticmethod(bool)  # its mark charges for it


class _Step(_Call):
    """A span whose end is also that of a step."""

    __slots__ = ("_began_ns", "_mark")

    def __init__(self, mark: _Mark) -> None:
        super().__init__(mark.target.label)
        self._mark = mark

    def __enter__(self, frames_up: int = 1) -> None:
        self._mark.open_steps.add(self)
        self._began_ns = time.monotonic_ns()
        super().__enter__(frames_up + 1)

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._mark.open_steps.discard(self)
        if function := self._mark.step_function:
            call_ns = time.monotonic_ns() - self._began_ns
            spans.end_step(function, _numbers, call_ns, self._mark.sizes)


@functools.lru_cache(maxsize=None)
def _rehearsal(is_wrapped: bool, runs_python: bool) -> tuple[Callable[[], object], ...]:
    """A marked call that records nothing, and the same with no mark."""

    def plain(_argument: object) -> tuple[()]:
        return ()

    def resumable(_argument: object) -> Iterator[None]:
        yield

    calls = _Mark(Target("span", "", billing.REHEARSAL), is_resumable=runs_python)
    calls.native.name, calls.native.on_turn = None, ctypes.py_object()
    if not is_wrapped:  # sys.monitoring gives no events during a callback, so we make its calls
        event = native.builtin("ks_on_end")
        begin, end = (calls.on_start, calls.on_end) if runs_python else (event, event)
        return lambda: (begin(), end()), lambda: None
    function = resumable if runs_python else plain
    marked = calls.wrap(function)
    return lambda: [*marked(0)], lambda: [*function(0)]


def _inherited(owner: Any, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """What comes after `owner` depends on the class of each object."""

    def call(*args: Any, **kwargs: Any) -> Any:
        own = args[0] if args else None
        if owner in type(own).__mro__ or (isinstance(own, type) and owner in own.__mro__):
            return getattr(super(owner, own), name)(*args[1:], **kwargs)
        return function(*args, **kwargs)

    return hidden(call)


def mark(module: ModuleType, target: Target) -> str | None:
    """Returns what the agent should be told, if anything: why it failed, or UNCALLED."""
    *path, name = target.path.split(".")
    try:
        owner = functools.reduce(getattr, path, module)
        found: Any = inspect.getattr_static(owner, name)
    except AttributeError:
        return f"{target.module} has no {target.path}"
    if not isinstance(owner, (type, ModuleType)):
        return (
            f"{'.'.join(path)} is an object: name the method of its class, {type(owner).__name__}"
        )
    is_wrapped = isinstance(found, (staticmethod, classmethod))
    function = found.__func__ if is_wrapped else found
    # Any other callable has attributes that a wrapper would hide from the job.
    if not (inspect.isfunction(function) or inspect.isbuiltin(function)):
        return f"{target.path} is a {type(function).__name__}, and not a function"
    is_static = isinstance(found, staticmethod) or inspect.isbuiltin(function)
    is_inherited = name not in vars(owner)
    if is_inherited and is_static:
        return f"{target.path} is inherited: name the class that defines it"
    if not is_inherited and getattr(function, "_kinestream_mark", None) in (target.sort, "step"):
        return None
    # Only a wrapper can follow what a decorator's plain function returns.
    is_plain = not result_type(function)
    hides_one = is_plain and bool(hidden_result_types(function))
    calls = _Mark(target, is_resumable=hides_one or not is_plain)
    start()
    call = _inherited(owner, name, function) if is_inherited else None
    if measure := MEASURED.get(f"{target.module}:{target.path}"):
        call = calls.measuring(call or function, measure)
    if inspect.isfunction(function) and not call and not hides_one:
        if monitoring.watch_calls(function, calls.native):
            vars(function)["_kinestream_mark"] = target.sort
            return UNCALLED
    marked = calls.wrap(function, call)
    marked._kinestream_mark = target.sort
    with contextlib.suppress(ValueError):  # a builtin may have none
        marked.__signature__ = inspect.signature(function)  # getfullargspec ignores __wrapped__
    if is_wrapped:
        marked = type(found)(marked)
    elif isinstance(owner, type) and is_static:
        marked = staticmethod(marked)
    try:
        setattr(owner, name, marked)
    except (AttributeError, TypeError):
        return f"{target.path} cannot be replaced"
    return UNCALLED


def mark_or_report(module: ModuleType, target: Target) -> None:
    try:
        problem = vllm.mark(module) if target.sort == "vllm" else mark(module, target)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    if problem:
        _tell(target, problem)
