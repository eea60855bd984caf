"""Marks functions as spans or steps, with no edit to the job: --span, --step and the defaults."""

from __future__ import annotations

import functools
import inspect
import itertools
import time
from types import ModuleType
from typing import Any

from . import spans
from .hooks import encode
from .library import start
from .targets import Target

_numbers = itertools.count()


class _Step(spans.span):
    """A span whose end is also that of a step."""

    __slots__ = ("_began_ns",)
    _function = "ks_step"

    def __enter__(self) -> None:
        if not spans.is_compiling():
            self._began_ns = time.monotonic_ns()
            super().__enter__()

    def __exit__(self, *error: object) -> None:
        if not spans.is_compiling():
            super().__exit__(*error)
            took = next(_numbers), time.monotonic_ns() - self._began_ns
            spans.end_step(self._function, b'{"step":%d,"call_ns":%d}' % took)


class _ModelStep(_Step):
    __slots__ = ()
    _function = "ks_model_step"


_SORTS = {"span": spans.span, "step": _Step, "model_step": _ModelStep}


def mark(module: ModuleType, target: Target) -> str:
    """Returns why it could not be done, or nothing."""
    *path, name = target.path.split(".")
    try:
        owner = functools.reduce(getattr, path, module)
        found: Any = inspect.getattr_static(owner, name)
    except AttributeError:
        return f"{target.module} has no {target.path}"
    is_wrapped = isinstance(found, (staticmethod, classmethod))
    function = found.__func__ if is_wrapped else found
    if isinstance(function, type) or not callable(function):
        return f"{target.path} is a {type(function).__name__}, and not a function"
    if getattr(function, "_kinestream_mark", None) in (target.sort, "step"):
        return ""
    marked = _SORTS[target.sort](target.label)(function)
    marked._kinestream_mark = target.sort
    if is_wrapped:
        marked = type(found)(marked)
    elif isinstance(owner, type) and not hasattr(function, "__get__"):
        marked = staticmethod(marked)
    try:
        setattr(owner, name, marked)
    except (AttributeError, TypeError):
        return f"{target.path} cannot be replaced"
    return ""


def mark_or_report(module: ModuleType, target: Target) -> None:
    try:
        problem = mark(module, target)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    if target.is_given and (collector := start()):
        told = f"{target.module}:{target.path} {problem}"
        # Another process of the job may have it, so the agent judges when they have ended.
        collector.ks_set_fact(b"mark.%d" % target.number, encode(told))
