"""Observers: the console and the plug-ins that are told what a session is doing."""

import contextlib
import queue
import sys
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..columns.recent import Recent
from ..model.errors import Bug, Level, describe
from ..model.text import printable

EventType = Literal[
    "registered",
    "message",
    "stage",
    "trace_ids",
    "devices",
    "destination",
    "event_counts",
    "metadata",
    "incident",
    "unregistered",
]
QUEUE_EVENTS = 1024
_MAX_REMEMBERED = 1024


@dataclass(frozen=True)
class Event:
    """Something that observers are told. docs/plugins.md lists the `data` of each type."""

    type: EventType
    data: Mapping[str, Any]
    time_ns: int = field(default_factory=time.time_ns)


Observer = Callable[[Event], object]


def console(event: Event) -> None:
    """The default primary observer: one line on stderr for each message."""
    if event.type == "message":
        level = "" if event.data["level"] == "info" else f"{event.data['level']}: "
        say(level + event.data["text"])


def say(text: str) -> None:
    # One write, so that the job's own output cannot land inside the line.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"kinestream: {printable(text)}\n")
        sys.stderr.flush()


class _Guarded:
    """An observer on a thread of its own, so that it can raise or hang and harm nothing."""

    def __init__(self, name: str, observer: Observer, complain: Callable[[str], None]) -> None:
        self.name = name
        self.missed = 0
        self._observer = observer
        self._complain = complain
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._deliver, name=f"observer {name}", daemon=True)
        self.thread.start()

    def tell(self, event: Event) -> None:
        if self._events.qsize() < QUEUE_EVENTS or event.type == "unregistered":
            self._events.put(event)
        else:
            self.missed += 1

    def _deliver(self) -> None:
        event, has_failed = None, False
        while event is None or event.type != "unregistered":
            event = self._events.get()
            try:
                self._observer(event)
            except BaseException as error:  # even SystemExit is only this observer's failure
                if not has_failed:
                    self._complain(f"observer {self.name} failed: {describe(error)}")
                has_failed = True


class Observers:
    """One primary observer and any number beside it. Safe to use from any thread."""

    def __init__(self, primary: Observer = console) -> None:
        self._primary = _Guarded("primary", primary, self.warn_once)
        self._all = [self._primary]
        self._lock = threading.Lock()
        self._said = Recent[Hashable, bool](_MAX_REMEMBERED)
        self._primary.tell(Event("registered", {"primary": True}))

    def add(self, name: str, observer: Observer) -> None:
        guarded = _Guarded(name, observer, self.warn_once)
        guarded.tell(Event("registered", {"primary": False}))
        self._all.append(guarded)

    def tell(self, event_type: EventType, /, **data: object) -> None:
        time_ns = time.time_ns()
        for guarded in self._all:
            guarded.tell(Event(event_type, dict(data), time_ns))

    def log(self, text: str, level: Level = "info") -> None:
        self.tell("message", level=level, text=text)

    def log_once(self, text: str, level: Level = "info", key: Hashable = None) -> None:
        """For what every rank or every batch would repeat. Texts with one `key` are the same."""
        key = key or text
        with self._lock:
            is_new, self._said[key] = key not in self._said, True
        if is_new:
            self.log(text, level)

    def warn_once(self, text: str) -> None:
        self.log_once(text, "warning")

    def log_bug(self, part: str, error: BaseException) -> None:
        self.tell_bug(Bug.of(part, error))

    def tell_bug(self, bug: Bug) -> None:
        """Once for each place."""
        text = f"internal error in {bug.part}; the rest goes on: {bug.description} ({bug.place})"
        self.log_once(text, "error", key=(bug.part, bug.place))

    def close(self, patience_s: float = 1.0) -> None:
        """Unregister them all, the primary last so that it hears of any that hang."""
        for group in (self._all[1:], self._all[:1]):
            deadline = time.monotonic() + patience_s
            for guarded in group:
                guarded.tell(Event("unregistered", {"missed_events": guarded.missed}))
            for guarded in group:
                guarded.thread.join(max(deadline - time.monotonic(), 0))
                if guarded.thread.is_alive():
                    self.log(f"observer {guarded.name} hangs and was left behind", "warning")
        self._all = []
