"""What a plug-in is given."""

from collections import deque
from typing import Any

from ..config.settings import Config
from ..config.trace_ids import NAMES, TraceIds
from .observers import Event, Observers


class Session(TraceIds):
    """One run of an agent: its trace IDs, its options and its observers."""

    def __init__(
        self, config: Config, observers: Observers, ids: dict[str, str] | None = None
    ) -> None:
        super().__init__(config.trace_id, config.group_trace_id)
        for name, value in (ids or {}).items():
            setattr(self, name, value)
        self.config = config
        self.observers = observers
        self.trace_notes: deque[Event] = deque(maxlen=256)  # from the `trace` observer to the files

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in NAMES and hasattr(self, "observers"):
            self.observers.tell("trace_ids", **self.ids())
