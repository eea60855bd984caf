"""What /view sends. The page's types are generated from these. See docs/protocol.md."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import UNSET, Meta, UnsetType, field

from ...stream.analysis.ranks.job_summary import JobSummary
from ...stream.columns.table import Array
from ...stream.model.frames import PythonFrame
from ...stream.model.incident import ReportedIncident
from ...stream.model.losses import Dropped, LeftOut, Loss
from ...stream.recording.goodput import TotalGoodput
from ...stream.results.finding import Finding
from ...stream.results.flame import Flame
from ...stream.results.records import (
    Large,
    NameTables,
    ProcessInfo,
    ProcessTimes,
    Record,
    SpanBucket,
)
from ...stream.results.trend import TrendCell

Numbers = Annotated[Array, Meta(extra={"typescript": "number[]"})]
LaneSort = Literal["annotations", "work", "other", "marks", "counter"]
DetailLevel = Literal["exact", "partly_exact", "steps", "minutes"]


class ListedTable(Record):
    name: str  # its key in a summary
    heading: str
    tab: str
    has_estimates: bool  # if the summary has an `op_coverage`
    is_searchable: bool  # whether it can be the `table` of a view or a search


class HelloMessage(Record, tag="hello"):
    version: int
    live: bool
    trace_id: str
    group_trace_id: str
    has_store: bool
    only_store: bool
    has_traces: bool
    kinds: list[str]
    causes: dict[str, str]  # of idle time, in words
    tables: list[ListedTable]
    losses: dict[str, str] | None = None  # of goodput, in words


class ShownIncident(Record):
    type: str
    start_ns: int
    end_ns: int
    text: str
    process: int
    rank: int
    details: dict[str, Any] | None = None  # these are not in the history
    id: int | None = None  # and a hang that goes on has none of these three
    pid: int | None = None
    host: str | None = None


class ProcessCost(Record):
    process: int
    overhead: float
    op_coverage: float


class StuckRank(Record):
    process: int
    rank: int
    line: str | None


class StatusMessage(Record, tag="status"):
    ended: bool
    paused: bool
    simulated: bool
    first_ns: int | None
    now_ns: int | None
    forgotten_ns: int | None
    activities: int
    gpu_work: int
    linked: int
    unobserved: int
    costs: list[ProcessCost]
    dropped: list[Dropped]
    left_out: list[LeftOut]
    lag_ns: int
    gpu_lag_ns: int
    hangs: list[ShownIncident]
    stuck: list[StuckRank]
    jobs: list[JobSummary]
    cpu_share: float | None
    memory_bytes: int
    goodput: TotalGoodput | None = None


class ShownProcess(ProcessInfo):
    devices: list[int]
    ended: bool
    gpu_status: str


class ProcessesMessage(Record, tag="processes"):
    processes: list[ShownProcess]


class IncidentsMessage(Record, tag="incidents"):
    incidents: list[ReportedIncident]


class ShownStep(NamedTuple):
    number: int
    start_ns: int
    duration_ns: int
    busy_ns: int | None
    is_slow: bool
    time_ns: int  # its pace on the GPU where the host runs ahead, and otherwise its duration


class StepsMessage(Record, tag="steps"):
    process: int
    steps: list[ShownStep]


class SummaryMessage(NameTables, tag="summary"):
    exact: bool
    start_ns: int
    end_ns: int
    findings: list[Finding]
    processes: list[ProcessTimes]
    # If it is exact: the stretch of its tables. The time split can be of less.
    asked_ns: tuple[int, int] | None = None
    flame: Flame | None = None


class LaneInfo(Record):
    lane: str
    sort: LaneSort
    name: str
    device: int
    pid: int
    tid: int
    stack_of: int | None = None  # the thread whose sampled stacks it has


class LaneItems(LaneInfo, kw_only=True):
    start: Numbers
    duration: Numbers
    kind: Numbers
    label: Numbers
    op: Numbers
    count: Numbers
    value: Annotated[Array, Meta(extra={"typescript": "(number | null)[]"})]


class FrameMessage(Record, tag="frame"):
    process: int
    origin_ns: int
    cell_ns: int
    patch: bool
    from_ns: int | None
    gaps: list[Loss]
    lanes: list[LaneItems]
    matches: list[LaneItems]
    open: list[LaneItems]
    labels: list[str]
    view: str = ""  # put in after encoding, since views share frames


class ShownPlace(Record):
    start_ns: int
    process: int
    lane: str
    end_ns: int


class Placed(ShownPlace):
    kind: str
    label: str
    launch_ns: int | None


class ShownActivity(Placed):
    name: str
    op: str | None
    op_observed: bool
    annotation: str | None
    launch_delay_ns: int | None
    external_id: Large | None
    correlation: Large | None
    tid: Large
    metadata: dict[str, Any]
    frames: list[PythonFrame] | None = None  # of a sampled stack, outermost first


class SelectionMessage(Record, tag="selection"):
    place: ShownPlace
    activity: ShownActivity | None  # None if it is no longer held, and then the rest is left out
    launch: Placed | UnsetType | None = UNSET
    op: Placed | UnsetType | None = UNSET
    work: list[Placed] | None = None
    work_count: int | None = None
    work_ns: int | None = None


class FoundMessage(Record, tag="found"):
    text: str
    table: str
    count: int
    index: int | None
    place: ShownPlace | None
    buckets: list[SpanBucket] | None = None


class RefusedMessage(Record, tag="refused"):
    reason: str


class ListedRun(Record):
    run: int
    start_ns: int
    end_ns: int
    command: str


class HistoryMessage(Record, tag="history"):
    """What the store has, and of one run in it all that the strip shows."""

    first_ns: int
    last_ns: int
    runs: list[ListedRun]
    run: int
    notice: str  # empty unless that run is unfinished
    from_ns: int
    to_ns: int
    simulated: bool
    trend: list[TrendCell]
    incidents: list[ShownIncident]
    dropped: list[Dropped]
    left_out: list[LeftOut]
    jobs: list[JobSummary]
    goodput: TotalGoodput | None = None  # of that run's job, with its other runs


class Detail(Record):
    process: int
    detail: DetailLevel
    # The times that have exact activities, or None if the stretch is too long to tell.
    exact_ns: list[tuple[int, int]] | None = field(name="exact")


class DetailMessage(Record, tag="detail"):
    processes: list[Detail]
