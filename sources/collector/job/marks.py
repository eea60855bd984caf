"""Marks functions as spans or steps, with no edit to the job: --span, --step and the defaults."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import time
from types import ModuleType, SimpleNamespace
from typing import Any, Callable

from . import spans, vllm
from .hooks import encode
from .library import start
from .targets import UNCALLED, Target
from .wrapping import wrap

_STEP_FUNCTIONS = {"step": "ks_step", "model_step": "ks_model_step"}
_numbers = itertools.count()


def _tell(target: Target, problem: str) -> None:
    # Another process of the job may do better, so the agent judges when they have ended.
    if target.is_given and (collector := start()):
        told = f"{target.module}:{target.path} {problem}"
        collector.ks_set_fact(b"mark.%d" % target.number, encode(told))


class _Mark:
    _is_compiling = staticmethod(spans.is_compiling)

    def __init__(self, target: Target) -> None:
        self.target = target
        self.step_function = _STEP_FUNCTIONS.get(target.sort)
        self.open_steps: set[_Step] = set()
        self._was_called = False

    def _for_a_call(self) -> spans.span:
        if spans.is_compiling():
            return spans.span("")
        if not self._was_called:
            self._was_called = True
            _tell(self.target, "")
        if self.step_function and self.open_steps:
            self._give_up_steps()
        return _Step(self) if self.step_function else spans.span(self.target.label)

    def _give_up_steps(self) -> None:
        self.step_function = None
        if self.target.is_given and (collector := start()):
            text = f"calls of {self.target.path} overlap, so they are spans and no longer steps"
            collector.ks_set_fact(b"warning.step", encode(text))

    def __reduce__(self) -> tuple[Any, ...]:
        """A function that is pickled by value must load in a Python without us."""
        unmarked = {"_for_a_call": contextlib.nullcontext, "_is_compiling": bool}
        return SimpleNamespace, (), unmarked


class _Step(spans.span):
    """A span whose end is also that of a step."""

    __slots__ = ("_began_ns", "_mark")

    def __init__(self, mark: _Mark) -> None:
        super().__init__(mark.target.label)
        self._mark = mark

    def __enter__(self) -> None:
        self._mark.open_steps.add(self)
        self._began_ns = time.monotonic_ns()
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._mark.open_steps.discard(self)
        if function := self._mark.step_function:
            spans.end_step(function, _numbers, time.monotonic_ns() - self._began_ns)


def _inherited(owner: Any, name: str) -> Callable[..., Any]:
    """What comes after `owner` depends on the class of each object."""
    return lambda own, /, *args, **kwargs: getattr(super(owner, own), name)(*args, **kwargs)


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
    marked = wrap(function, _Mark(target), _inherited(owner, name) if is_inherited else None)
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
