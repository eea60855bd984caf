"""Follows spans through trio's tasks and worker threads, from the first span in a run."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from . import billing, executors
from .turns import OF_TASK, Chain, enter, enter_late, leave, running_spans


class _Instrument:
    def __init__(self) -> None:
        self._chains: weakref.WeakKeyDictionary[Any, Chain] = weakref.WeakKeyDictionary()

    def task_spawned(self, task: Any) -> None:
        self._chains[task] = running_spans(OF_TASK)

    def before_task_step(self, task: Any) -> None:
        started = billing.start()
        enter(self._chains.get(task))
        billing.stop(started)

    def after_task_step(self, task: Any) -> None:
        started = billing.start()
        self._chains[task] = leave()
        billing.stop(started)


_instrument = _Instrument()


def note_span(key: bytes) -> None:
    if enter_late(key):
        sys.modules["trio"].lowlevel.add_instrument(_instrument)
        executors.watch_trio(sys.modules["trio._threads"])
