"""Reports `record_function` from Python, in a job that has no observer."""

from __future__ import annotations

from typing import Any

from .spans import connect, span
from .wrapping import wrap


class _NoSpan:
    """`wrap` is used only for a wrapper that TorchScript and Dynamo do not notice."""

    _is_compiling = staticmethod(span._is_compiling)

    def _for_a_call(self) -> _NoSpan:
        return self

    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...


def watch(record_function: Any) -> None:
    enter, leave = record_function.__enter__, record_function.__exit__
    connect()

    def entering(self: Any) -> Any:
        if not span._is_compiling():
            self._kinestream_span = own = span(self.name)
            own.__enter__()
        return enter(self)

    def leaving(self: Any, *error: Any) -> Any:
        if not span._is_compiling() and (own := vars(self).pop("_kinestream_span", None)):
            own.__exit__()
        return leave(self, *error)

    record_function.__enter__ = wrap(enter, _NoSpan(), entering)
    record_function.__exit__ = wrap(leave, _NoSpan(), leaving)
