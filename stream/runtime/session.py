"""What the parts of one running agent share."""

from collections import deque

from ..analysis.answers import Answers
from ..analysis.totals import Totals
from ..config.settings import Config
from ..config.trace_ids import TraceIds
from ..model.losses import Ledger
from ..model.process import Process
from .control import Control
from .fanout import Outlet
from .history import History
from .observers import Event, Observers


class Session(TraceIds):
    """One run of an agent. Every source and sink gets it as its second argument."""

    def __init__(
        self,
        config: Config,
        observers: Observers,
        *,
        live: bool = True,
        ids: dict[str, str] | None = None,
    ) -> None:
        super().__init__(config.trace_id, config.group_trace_id)
        self._local |= ids or {}
        self.config = config
        self.observers = observers
        # False for a replay: its time is not the wall clock's, and it can wait for slow sinks.
        self.live = live
        self.control = Control(config.collection)
        self.control_socket: str | None = None
        self.ledger = Ledger()
        self.totals = Totals()
        self.answers = Answers()
        self.history = History(round(config.history_mb * (1 << 20)))
        self.outlets: list[Outlet] = []
        self.processes: list[Process] = []
        self.trace_notes: deque[Event] = deque(maxlen=256)  # for the trace writer to take
        self.simulated = False
        self.finished_files = 0
        self.is_streaming = True
        self.has_many_jobs = False  # so each gets a trace folder of its own
        self.is_catching_up = False  # a hub that reads again what the last one has counted
        self.lags_ns: dict[Process, int] = {}  # from a heartbeat's making to its handling

    @property
    def lag_s(self) -> float:
        return max(self.lags_ns.values(), default=0) / 1e9

    def _set(self, name: str, value: str) -> None:
        super()._set(name, value)
        self.observers.tell("trace_ids", **self.ids())
