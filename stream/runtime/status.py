"""What the pipeline has seen so far, for the parts that report on it."""

from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..analysis.incidents.tracker import IncidentTracker
from ..model.losses import Ledger
from ..model.process import Process
from ..recording.memory import MemoryRecording
from .fanout import Outlet
from .totals import Totals
from .usage import WorkerUsage


@dataclass
class UploadCounts:
    sent_bytes: int = 0
    waiting_files: int = 0
    failures: int = 0
    lost_files: int = 0  # that the quota took first


class Bill(NamedTuple):
    """What profiling has cost a process lately."""

    overhead: float = 0.0  # 0.01 is 1%
    coverage: float = 1.0
    billed_ns: int = 0  # for how long it has had one


class Status:
    def __init__(self, live: bool = True) -> None:
        self.live = live  # False for a replay, which has its own time and can wait for slow sinks
        self.ledger, self.totals, self.answers = Ledger(), Totals(), IncidentTracker()
        self.recording = MemoryRecording()
        self.bills = WeakKeyDictionary[Process, Bill]()  # for as long as the recording has them
        self.uploads: UploadCounts | None = None
        self.budget: float | None = None  # 0.01 is 1%
        self.workers = WorkerUsage()
        self.outlets: list[Outlet] = []
        self.lags_ns: dict[Process, int] = {}  # how far we are behind each living process
        # The built-in sinks have had all that ended before these times.
        self.delivered_ns: dict[Process, int] = {}
        self.all_delivered_ns = 0
        self.simulated, self.is_streaming = False, True

    @property
    def lag_s(self) -> float:
        return max(self.lags_ns.values(), default=0) / 1e9
