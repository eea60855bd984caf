"""Reports `record_function` from Python, in a job that has no observer."""

from __future__ import annotations

from typing import Any

from .spans import connect, span
from .wrapping import wrap_without_span


def watch(record_function: Any) -> None:
    enter, leave = record_function.__enter__, record_function.__exit__
    connect()

    def entering(self: Any) -> Any:
        self._kinestream_span = own = span(self.name)
        own.__enter__()
        return enter(self)

    def leaving(self: Any, *error: Any) -> Any:
        if own := vars(self).pop("_kinestream_span", None):
            own.__exit__()
        return leave(self, *error)

    record_function.__enter__ = wrap_without_span(enter, entering)
    record_function.__exit__ = wrap_without_span(leave, leaving)
