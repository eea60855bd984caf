"""Every table of answers, declared once.

A table has a row of integers for each name, for each device or for the host. Tables add up.
"""

from dataclasses import dataclass
from enum import Enum

from ...model.kinds import GPU_WORK, KIND_BY_LABEL, Kind
from ...model.tally import HISTOGRAM_WIDTH
from ..time.idle import UNOBSERVED
from ..time.split import PARTS
from . import host, summing
from .summing import Summing, time_by


class Columns(Enum):
    TIME = 2  # a count and nanoseconds
    BYTES = 3  # those, and bytes
    HISTOGRAM = HISTOGRAM_WIDTH  # those, and buckets that only the metrics keep


class RowKey(Enum):
    """What a row's name is, which says how a table is trimmed. See trimming.py."""

    NAME = "any text"
    OURS = "one of a few words of ours"
    CAUSE = "cause:name"
    SYMPTOM = "symptom:place"
    LATENCY = "a name and a bucket of durations; see model/latencies.py"
    STACK = "frames, one on each line"
    PEAK = "a peak of memory; see model/memory.py"


@dataclass(frozen=True)
class Table:
    name: str
    key: RowKey = RowKey.NAME
    columns: Columns = Columns.TIME
    # How it is summed from activities. Without this, account.py or a part of it makes the table.
    summing: Summing | None = None
    heading: str = ""  # with one, the page, `top` and `report` list its heaviest names
    tab: str = ""  # a shorter heading, for the page
    only_without_gpu: bool = False  # where there are kernels, a terminal does not show it
    is_compared: bool = True  # if it has a heading, `diff` lists the names that changed most
    names_kernels: bool = False  # so its rows have a kernel's short label and its class
    summed_like: Summing | None = None  # with no `summing`, the page finds a row's calls by this
    # The names that the store keeps of each minute. With 0 it reaches neither the store nor a hub.
    stored_names: int = 256
    names: frozenset[str] | None = None  # all that it can have
    needs_stacks: bool = False  # so a digest has it for all the time since the last one that did
    estimate_of: str = ""  # it shares out what that table has as not observed
    startup_of: str = ""  # it is the part of that table which was start-up
    earlier_of: str = ""  # it is the part of that table which was launched before a trace began

    @property
    def kept_width(self) -> int:
        return Columns.TIME.value if self.columns is Columns.HISTOGRAM else self.columns.value


def _of_lines(name: str, startup_of: str = "") -> Table:
    return Table(name, RowKey.STACK, stored_names=32, needs_stacks=True, startup_of=startup_of)


_DECLARED = (
    # Sums over activities.
    Table(
        "kernels",
        columns=Columns.HISTOGRAM,
        summing=time_by("name", frozenset({Kind.KERNEL}), histogram=True),
        heading="Kernel",
        tab="Kernels",
        names_kernels=True,
    ),
    Table("ops", summing=time_by("op", GPU_WORK), heading="GPU time by op", tab="GPU by op"),
    Table(
        "annotations",
        summing=summing.ANNOTATIONS,
        heading="GPU time by annotation",
        tab="By span",
        is_compared=False,
    ),
    Table(
        "cpu_ops",
        heading="CPU time by op, inner ops included",
        tab="CPU ops",
        only_without_gpu=True,
        summed_like=summing.CPU_OPS,
    ),
    Table("kernel_ops", summing=summing.KERNEL_OPS, stored_names=0),
    Table("classes", RowKey.OURS, summing=summing.CLASSES),
    Table("delays", RowKey.OURS, Columns.HISTOGRAM, summing.LAUNCH_DELAYS, names=frozenset({""})),
    Table("copies", columns=Columns.BYTES, summing=summing.COPIES),  # by direction
    Table("collectives", columns=Columns.BYTES, summing=summing.COLLECTIVES),
    Table("bus", columns=Columns.BYTES, summing=summing.BUS),
    Table("activities", RowKey.OURS, names=frozenset(KIND_BY_LABEL)),
    Table("links", RowKey.OURS, names=frozenset({"linked", "unlinked"})),  # of observed GPU work
    Table("spans", RowKey.LATENCY, stored_names=32),  # the durations of annotations
    Table("shapes"),
    Table("peak_memory", RowKey.PEAK, stored_names=32),
    Table("throttling"),  # NVML's readings, by reason
    Table("host_time", RowKey.OURS, summing=host.HOST_TIME),  # by state, its own and its workers'
    Table("loader", RowKey.OURS, summing=host.LOADER),  # waits for batches, by the workers' state
    # Time. With no GPU, all of the main thread's time is "idle".
    Table("split", RowKey.OURS, names=frozenset(PARTS)),
    Table("no_data", RowKey.OURS, names=frozenset({""})),  # neither busy nor idle
    Table("idle", RowKey.CAUSE),
    Table("symptoms", RowKey.SYMPTOM, stored_names=32),
    Table("step_causes", RowKey.OURS),  # the idle time in whole steps. The row STEPS counts those
    Table("step_annotations", stored_names=32),  # the same by the innermost annotation
    Table("regular_phases", stored_names=32),  # what they add to steps and spans, from a detector
    Table("replays", RowKey.OURS),  # of whole steps. See time/step_replay.py
    # Lines of code. A name is the user's line and the innermost frame.
    _of_lines("lines"),  # of the idle time
    _of_lines("worker_lines"),  # of DataLoader workers, while the process waited for them
    _of_lines("step_lines"),  # the part of "lines" in whole steps. The row STEPS counts those
    _of_lines("step_line_squares"),  # of a rank: each step's time in a line, in ms, squared
    _of_lines("symptom_lines"),  # here a name is the symptom and the user's line
    Table("stacks", RowKey.STACK, stored_names=0, needs_stacks=True),  # whole, for flame graphs
    Table("idle_stacks", RowKey.STACK, stored_names=0, needs_stacks=True),
    # Start-up. A sum that has the first of these holds all of it.
    Table("startup", RowKey.OURS),
    Table("startup_idle", RowKey.CAUSE, startup_of="idle"),
    Table("startup_symptoms", RowKey.SYMPTOM, stored_names=32, startup_of="symptoms"),
    _of_lines("startup_lines", startup_of="lines"),
    _of_lines("startup_symptom_lines", startup_of="symptom_lines"),
    *(
        Table(f"earlier_{name}", earlier_of=name)
        for name in ("kernels", "ops", "annotations", "classes")
    ),
    # The budget.
    Table("cost", RowKey.OURS, names=frozenset({"overhead", "own", "observed"})),
    Table("coverage", RowKey.OURS, names=frozenset({"observed", UNOBSERVED})),
    Table("unobserved_ops", estimate_of="ops"),
    Table("unobserved_cpu_ops", estimate_of="cpu_ops"),
    Table("unobserved_idle", RowKey.CAUSE, estimate_of="idle"),
)
TABLES = {table.name: table for table in _DECLARED}
LISTED = {name: table for name, table in TABLES.items() if table.heading}
STORED = {name: table for name, table in TABLES.items() if table.stored_names}
ESTIMATES = {table.estimate_of: name for name, table in TABLES.items() if table.estimate_of}
EARLIER_PARTS = {table.earlier_of: name for name, table in TABLES.items() if table.earlier_of}
STARTUP_PARTS = {table.startup_of: name for name, table in TABLES.items() if table.startup_of}
