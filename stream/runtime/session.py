"""What a plug-in is given."""

from collections import deque

from ..config.settings import Config
from ..config.trace_ids import TraceIds
from .observers import Event, Observers


class Session(TraceIds):
    """One run of an agent: its trace IDs, its options and its observers."""

    def __init__(
        self, config: Config, observers: Observers, ids: dict[str, str] | None = None
    ) -> None:
        super().__init__(config.trace_id, config.group_trace_id)
        self._local |= ids or {}
        self.config = config
        self.observers = observers
        self.trace_notes: deque[Event] = deque(maxlen=256)  # from the `trace` observer to the files

    def _set(self, name: str, value: str) -> None:
        super()._set(name, value)
        self.observers.tell("trace_ids", **self.ids())
