"""What a detector is given, and what it yields. See policy.py for how to add one."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...model.digest import Digest
from ...model.incident import Incident
from ...model.process import Process
from ...model.rows import Period, Rows
from ..stacks.lines import StretchLines
from ..stacks.recent_stacks import RecentStacks
from ..tables.sums import Sums
from ..time.steps import SlowStep
from .memory_watch import MemoryWatch
from .slow.regular_phases import RegularPhases
from .slow.span_times import SpanTimes
from .slow.step_times import StepTimes
from .slow.workload import Workload


class News(NamedTuple):
    """What is new with one digest."""

    digest: Digest
    parts: list[Rows]  # its activities, from which `gather` picks those of some kinds
    sums: Sums  # the same taken apart, with only a few columns
    open_spans: Rows
    slow_steps: list[SlowStep]
    step_lines: dict[int, StretchLines]  # of slow steps whose stacks have come, by `done_ns`
    settled_ns: int  # all GPU work that was launched before this time has come
    stacks_until_ns: int  # every stack before this time has come
    silent_ns: int  # for how long nothing has been heard of the process
    is_final: bool


class Context(NamedTuple):
    """What the detectors of one process share."""

    process: Process
    hang_ns: int
    stacks: RecentStacks
    span_times: SpanTimes
    step_times: StepTimes
    workload: Workload
    phases: RegularPhases  # of the steps
    hangs: deque[Period]  # the latest
    memory: MemoryWatch  # it has had each digest before any detector


class Candidate(NamedTuple):
    """What may become an incident once its stacks have come. Most come from `awaiting_line`."""

    start_ns: int
    end_ns: int  # it needs the stacks up to this time
    is_ready: Callable[[News], bool]
    conclude: Callable[[News], Incident | None]
    patience_ns: int = 30 * 10**9  # this long after its end, it is concluded with what there is
    is_held: bool = True  # if not, its detector yields it with each digest for as long as it stands
    in_order: bool = False  # of time. Otherwise the longest is first, as it may account for others


class Detector(ABC):
    """Watches the activities of one process, on its host."""

    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    def check(self, news: News) -> Iterable[Incident | Candidate]:
        """Called with each digest. An incident is told at once."""

    def start_over(self) -> None:  # noqa: B027
        """Called during a pause, and after a change of the clock."""


class DigestDetector(ABC):
    """Watches only the digests of one process, so a hub runs it too and finds the same."""

    @abstractmethod
    def check(self, digest: Digest, is_final: bool) -> Iterable[Incident]: ...
