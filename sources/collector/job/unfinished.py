"""Keeps a call's span open for the coroutine or generator that it has returned.

A plain decorator around an `async def` makes a function that looks like any other.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from . import spans, turns
from .wrapping import wrap_started


class _Rest:
    """To a wrapper it is a span. The span is suspended until the job first runs what it got."""

    _is_compiling = bool

    def __init__(self, span: spans.span, result: Any) -> None:
        self._span, self._result = span, result
        self._suspend, self._resume = span._suspend, span._resume
        self._chain = turns.suspend(span._key)

    def take(self) -> Any:
        result, self._result = self._result, None
        return result

    def _for_a_call(self) -> _Rest:
        return self

    def __enter__(self) -> None:
        turns.resume(self._chain)
        self._span._follow(sys._getframe(1))

    def __exit__(self, *_error: object) -> None:
        self._span.__exit__()

    def __del__(self) -> None:
        """If it was never run, the wrapper has given the one warning that is due."""
        if (result := self.take()) is not None:
            with contextlib.suppress(Exception):
                self._span.__exit__()
                result.close()


def continued(span: spans.span, result: Any) -> Any:
    """What passes for `result`, and ends the span with it."""
    rest = _Rest(span, result)
    return wrap_started(result, rest.take, rest)
