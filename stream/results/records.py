"""The records that the page, `top` and `report --json` share. See docs/answers.md."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType, defstruct, field

from ..analysis.tables.declarations import LISTED
from ..model.frames import PythonFrame

# It can reach 2^53, and is then a string in a browser. So can every field that ends in `_ns`.
Large = Annotated[int, Meta(extra={"typescript": "number | string"})]


class Record(Struct, omit_defaults=True):
    """A field that has its default is left out of the JSON."""


def with_tables(names: Iterable[str], row: Any) -> type[Struct]:
    """A base for records that have each of these tables under its own name."""
    # An empty list differs from this default, so an empty table keeps its key.
    fields = [(name, Sequence[row], ()) for name in names]
    return defstruct("WithTables", fields, bases=(Record,), kw_only=True)


class Total(Record):
    name: str
    label: str
    total_ns: int


class IdleCause(Total):
    cause: str


class NameRow(Total):
    count: int
    bytes: Large | None = None
    max_ns: int | None = None  # of the longest call, where that is known
    max_start_ns: int | UnsetType | None = UNSET
    kernel_class: str | None = field(default=None, name="class")
    bus_bytes: Large | None = None  # of a collective
    bus_ns: int | None = None  # the time of those calls whose bytes on the bus are known
    # Of the job's time in this collective. Without it, `bus_ns` includes waiting for other ranks.
    transfer_share: float | None = None


class ShapeRow(Total):
    count: int
    dims: list[Any] | None
    dtype: str
    shape_label: str
    flops: Large | None
    tflops: float | None
    at_most: bool  # a causal mask would halve them


class SpanBucket(Struct, array_like=True):
    upper_ns: int
    count: int
    max_ns: int
    max_start_ns: int
    process: int | None  # that has the longest


class SpanRow(Total):
    count: int
    p50_ns: int
    p99_ns: int
    max_ns: int
    max_start_ns: int
    buckets: list[SpanBucket] | None = None


if TYPE_CHECKING:
    _Listed = Record
else:
    _Listed = with_tables(LISTED, NameRow)


class NameTables(_Listed, kw_only=True):
    shapes: list[ShapeRow]
    spans: list[SpanRow]
    # Only where times by op are estimates: the share of the time that they rest on.
    op_coverage: float | None = None

    def rows(self, table: str) -> Sequence[NameRow]:
        """Of a table that is declared with a heading."""
        rows: Sequence[NameRow] = getattr(self, table)
        return rows


class Line(PythonFrame):
    innermost: PythonFrame | None
    total_ns: int


class DeviceTimes(Record):
    device: int
    split_ns: dict[str, int]
    unknown_ns: int
    idle_ns: dict[str, int]  # by cause
    idle: list[IdleCause]
    lines: list[Line]
    mean_launch_delay_ns: int | None
    classes: list[NameRow]
    copies: list[NameRow]
    collectives: list[NameRow]
    earlier_ns: int = 0  # of work that was launched before the trace began


class Startup(Record):
    total_ns: int
    lines: list[Line]


class HeldMemory(Record):
    name: str
    label: str
    bytes: Large


class MemoryPeak(Record):
    device: int | None
    bytes: Large
    at_ns: int
    sampled: bool
    ops: list[HeldMemory]


class StepFigures(Record):
    """With no steps it is false, and empty in the JSON."""

    count: int = 0
    median_ns: int = -1
    host_median_ns: int = -1
    gpu_pace_median_ns: int | None = None
    max_ns: int = -1
    busy_ns: int = -1
    idle_ns: int = -1
    exposed_communication_ns: int = -1
    phases_ns: dict[str, int] | None = None  # of the steps that have a backward pass

    def __bool__(self) -> bool:
        return self.count > 0


class ProcessInfo(Record):
    key: int
    pid: int
    host: str
    name: str
    rank: int
    world_size: int | None
    helper: bool
    simulated: bool
    job: str


class ProcessTimes(ProcessInfo):
    devices: list[DeviceTimes]
    main_thread: list[IdleCause]
    lines: list[Line]
    startup: Startup | None
    worker_lines: list[Line]
    regular_phases: list[NameRow]
    memory: list[MemoryPeak]
    step_times: StepFigures
    op_coverage: float | None = None
    # Only where the lines and the flame graph are for another stretch than the rest.
    lines_ns: tuple[int, int] | None = None
