"""What the jobs are asked to collect: the standing settings, a pause, or one request."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace

import trio

from ..analysis.budget.first_minute import SharedMinute
from ..config.settings import PAUSED, Collection
from ..model.errors import KinestreamError
from ..model.kinds import Kind
from ..model.process import Process
from ..model.sampling import Plan
from ..model.stacks import StackNeeds


class BusyError(KinestreamError):
    """Another request is in force."""


class Control:
    """A request overrides a pause, so a job can stay paused and still be captured on demand."""

    def __init__(self, standing: Collection) -> None:
        self.standing = standing
        self.paused = False
        self.has_collectors = False
        self.socket_path: str | None = None  # where the agent's owner sends commands
        self.plans: dict[Process, Plan] = {}  # of those whose ops are sampled
        self.minutes = weakref.WeakValueDictionary[str, SharedMinute]()  # by job
        self.stack_needs: dict[Process, StackNeeds] = {}
        self.stacks_wanted_ns = 0  # someone waits for every rank's stack of this time
        self.is_watched: Callable[[], bool] = lambda: False  # by a viewer or a subscriber
        self.gathering: set[Process] = set()  # whose shipments their source is holding back
        self.reaped: dict[int, int] = {}  # the status of each pid that `run` has waited for
        self.stop_request: tuple[int, int] | None = None  # a signal that `run` has had, and when
        self._busy: dict[Process, trio.Event] = {}
        self._request: tuple[str, Collection] | None = None
        self.serial = 1  # of the settings in force
        self._applied: dict[object, int] = {}
        self._changed, self._acknowledged = trio.Event(), trio.Event()

    @property
    def current(self) -> Collection:
        if self._request:
            return self._request[1]
        return PAUSED if self.paused else self.standing

    @property
    def is_capturing(self) -> bool:
        return self._request is not None

    @property
    def holds_back(self) -> bool:
        """Whether a capture needs a request in order to get all that the settings name."""
        return self.has_collectors and (self.paused or self.standing.is_sampled)

    def collection_for(self, process: Process | None) -> Collection:
        """A process that has a plan has had its first minute."""
        current = self.current
        return replace(current, has_first_minute=False) if process in self.plans else current

    def set_plan(self, process: Process, plan: Plan) -> None:
        is_first, self.plans[process] = process not in self.plans, plan
        if is_first and self.standing.has_first_minute:
            self._announce()

    def plan_for(self, process: Process) -> Plan:
        return Plan(is_capturing=True) if self.is_capturing else self.plans.get(process, Plan())

    @property
    def shown_kinds(self) -> frozenset[Kind]:
        """Wider than `current`, since what was collected before a change still arrives after it."""
        return self.standing.kinds | self.current.kinds

    def set_busy(self, process: Process, is_busy: bool) -> None:
        """While a worker is behind with a process, only that one's source waits."""
        if is_busy:
            self._busy.setdefault(process, trio.Event())
        elif process in self._busy:
            self._busy.pop(process).set()

    async def wait_for_room(self, process: Process) -> None:
        if process in self._busy:
            await self._busy[process].wait()

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self._announce()

    @contextlib.contextmanager
    def request(self, trace_id: str, collection: Collection) -> Iterator[None]:
        if self._request:
            raise BusyError(f"capture {self._request[0]} is in progress; try again after it")
        self._request = trace_id, collection
        self._announce()
        try:
            yield
        finally:
            self._request = None
            self._announce()

    def _announce(self) -> None:
        self.serial += 1
        self._changed.set()
        self._changed = trio.Event()

    async def wait_for_change(self, known_serial: int) -> None:
        while self.serial == known_serial:
            await self._changed.wait()

    def acknowledge(self, collector: object, serial: int | None) -> None:
        """Note which settings a collector has in force; None when it has left."""
        if serial is None:
            self._applied.pop(collector, None)
        elif self._applied.get(collector) != serial:
            self._applied[collector] = serial
        else:
            return
        self._acknowledged.set()
        self._acknowledged = trio.Event()

    async def wait_until_applied(self, patience_s: float) -> int:
        """Returns how many collectors have not answered, such as those of stopped processes."""
        serial = self.serial

        def behind() -> int:
            return sum(applied < serial for applied in self._applied.values())

        with trio.move_on_after(patience_s):
            while behind():
                await self._acknowledged.wait()
        return behind()
