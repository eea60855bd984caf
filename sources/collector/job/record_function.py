"""Reports `record_function` from Python, in a job that has no observer."""

from __future__ import annotations

from typing import Any

from . import billing
from .spans import connect, span
from .wrapping import wrap_without_span


class _Rehearsal:
    name = billing.REHEARSAL

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_error: object) -> None:
        pass


def _rehearse(context: Any) -> None:
    with context:
        pass


def _wrap(record_function: Any) -> None:
    enter, leave = record_function.__enter__, record_function.__exit__
    ends_turn = billing.turns()

    def entering(self: Any) -> Any:
        if ends_turn():  # the span charges for itself
            billing.charge_turn(
                lambda: _rehearse(_Rehearsal()), lambda: _rehearse(span(billing.REHEARSAL))
            )
        self._kinestream_span = own = span(self.name)
        own.__enter__()
        return enter(self)

    def leaving(self: Any, *error: Any) -> Any:
        if own := vars(self).pop("_kinestream_span", None):
            own.__exit__()
        return leave(self, *error)

    record_function.__enter__ = wrap_without_span(enter, entering)
    record_function.__exit__ = wrap_without_span(leave, leaving)


def watch(record_function: Any) -> None:
    connect()
    _wrap(record_function)
    _wrap(_Rehearsal)
