"""What the parts of one running agent share."""

import uuid

from .config import Config
from .fanout import Outlet
from .history import History
from .losses import Ledger
from .observers import Observers
from .process import Process
from .text import valid_unicode
from .totals import Totals


class TraceIds:
    """A trace ID, and the group trace ID that all ranks of a job share.

    One from the configuration wins over any that is set; with neither, one is generated.
    """

    def __init__(self, trace_id: str | None = None, group_trace_id: str | None = None) -> None:
        self._configured = {"trace_id": trace_id, "group_trace_id": group_trace_id}
        self._local = {name: uuid.uuid4().hex for name in self._configured}

    @property
    def trace_id(self) -> str:
        return self._get("trace_id")

    @trace_id.setter
    def trace_id(self, value: str) -> None:
        self._set("trace_id", value)

    @property
    def group_trace_id(self) -> str:
        return self._get("group_trace_id")

    @group_trace_id.setter
    def group_trace_id(self, value: str) -> None:
        self._set("group_trace_id", value)

    def ids(self) -> dict[str, str]:
        return {name: self._get(name) for name in self._local}

    def _get(self, name: str) -> str:
        return valid_unicode(self._configured[name] or self._local[name])

    def _set(self, name: str, value: str) -> None:
        if not isinstance(value, str) or not value:
            raise ValueError(f"{name} must be a string that is not empty")
        self._local[name] = value


class Session(TraceIds):
    """One run of an agent. Every source and sink gets it as its second argument."""

    def __init__(self, config: Config, observers: Observers, *, live: bool = True) -> None:
        super().__init__(config.trace_id, config.group_trace_id)
        self.config = config
        self.observers = observers
        # False for a replay: its time is not the wall clock's, and it can wait for slow sinks.
        self.live = live
        self.ledger = Ledger()
        self.totals = Totals()
        self.history = History()
        self.outlets: list[Outlet] = []
        self.processes: list[Process] = []
        self.simulated = False
        self.finished_files = 0

    def _set(self, name: str, value: str) -> None:
        super()._set(name, value)
        self.observers.tell("trace_ids", **self.ids())
