"""What the analysis found in a stretch of one process's stream.

Digests add up, so the metrics, the page, a hub and `report` all show sums of the same numbers.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from .frames import up_to_line
from .latencies import folded
from .stacks import ThreadStack
from .tally import HISTOGRAM_WIDTH, NS, OTHER, Tally, merge

CPU = -1  # in place of a device
# Each table and its number of columns.
WIDTHS = {
    "activities": 2,  # by kind
    "links": 2,  # GPU work, "linked" to an op or "unlinked", unless its op was not observed
    "cpu_ops": 2,  # time on the CPU, that of the ops inside included
    "kernels": HISTOGRAM_WIDTH,
    "delays": HISTOGRAM_WIDTH,  # from launch to start, under the one name ""
    "classes": 2,
    "ops": 2,  # GPU time by op
    "annotations": 2,
    "spans": 2,  # the durations of annotations. See latencies.py
    "copies": 3,  # by direction
    "collectives": 3,
    "bus": 3,  # those whose size and group are known, with the bytes that crossed a link
    "shapes": 2,  # see analysis/shapes.py
    "peak_memory": 2,  # see analysis/memory.py
    "symptoms": 2,  # time lost, by "symptom:place". See analysis/symptoms.py
    "throttling": 2,  # NVML's readings by reason. See analysis/readings.py
    "step_causes": 2,  # that part of "idle" which is in whole steps. The row STEPS counts those
    "step_annotations": 2,  # the same by the main thread's innermost annotation
    "split": 2,
    "no_data": 2,  # the time that is neither busy nor idle, since records were lost; under ""
    "idle": 2,  # by "cause:name". With no GPU, what the main thread did all the time
    "cost": 2,  # the "overhead" that we caused, the job's "own" time, and that with ops "observed"
    # The parts of other tables that were start-up. See analysis/startup.py.
    "startup": 2,
    "startup_idle": 2,
    "startup_lines": 2,
    "startup_symptoms": 2,
    "startup_symptom_lines": 2,
    # Only with stacks. A name is the user's line and, after a newline, the innermost frame.
    "lines": 2,  # idle time. With no GPU, the main thread's time
    "worker_lines": 2,  # of DataLoader workers, while the process waited for them
    "step_lines": 2,  # that part of "lines" which is in whole steps. The row STEPS counts those
    "symptom_lines": 2,  # here a name is the symptom and, after a newline, the user's line
    # Only under a budget:
    "coverage": 2,  # GPU work and time, "observed" or "not_observed"
    # Estimates of what the tables above have as not observed. See analysis/estimates.py.
    "unobserved_ops": 2,
    "unobserved_idle": 2,
    "unobserved_cpu_ops": 2,
}
# By whole stack, for flame graphs. They are too large for the store and for a hub.
LOCAL_TABLES = ("stacks", "idle_stacks")
UNTRIMMED = ("activities", "split", "classes", "step_causes")  # whose few names are ours
STEPS = "steps"
Tables = dict[tuple[str, int], Tally]  # by table and device


class Step(NamedTuple):
    number: int
    start_ns: int
    end_ns: int
    split: dict[str, int]  # summed over the process's devices; empty with none
    is_slow: bool
    # From when the GPU finished the step before until it finished this one, if that differs from
    # the time on the host, as when the host runs ahead. Otherwise 0.
    gpu_pace_ns: int = 0
    # 1 if all its ops were observed, or else the share of it that was chosen for that by chance.
    # None if that is not known, or if a capture made its ops cost more than usual.
    op_coverage: float | None = 1.0

    @property
    def is_full(self) -> bool:
        return self.op_coverage == 1

    @property
    def time_ns(self) -> int:
        return self.gpu_pace_ns or self.end_ns - self.start_ns


INCIDENT_EVENT = "kinestream_incident"  # the metadata event that records one in a trace file
LASTING = ("hang", "slowdown")  # each goes on until an incident of its type with "_ended"


class Incident(NamedTuple):
    type: str  # slow_step, slow_span, out_of_memory, straggler, or the start or end of a LASTING
    start_ns: int
    end_ns: int
    text: str
    details: dict[str, Any]


class Order(IntEnum):
    """How far a collective's number can be trusted to be the same on every rank."""

    GIVEN = 0  # PyTorch's own sequence number
    COUNTED = 1
    AFTER_DROP = 2
    SEVERAL_GROUPS = 3


class CollectiveCall(NamedTuple):
    """One rank's part in a collective."""

    group: str  # empty if it is not known
    size: int
    number: int
    name: str
    start_ns: int
    end_ns: int
    order: int


@dataclass
class Digest:
    start_ns: int
    end_ns: int
    tables: Tables = field(default_factory=dict)
    readings: dict[tuple[str, int], float] = field(default_factory=dict)  # gauges, by device
    steps: list[Step] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    hang: Incident | None = None  # the one that is going on
    collectives: list[CollectiveCall] = field(default_factory=list)
    entered: dict[str, CollectiveCall] = field(default_factory=dict)  # the latest begun, by group
    stacks: list[ThreadStack] = field(default_factory=list)  # the latest, if any are new


def is_of_stacks(table: str) -> bool:
    """Stacks come late, so in a digest such a table is for all the time since the last one."""
    return table in LOCAL_TABLES or table.endswith("lines")


def merge_tables(parts: Iterable[Mapping[tuple[str, int], Tally]]) -> Tables:
    found: dict[tuple[str, int], list[Tally]] = {}
    for tables in parts:
        for key, one in tables.items():
            found.setdefault(key, []).append(one)
    return {key: merge(tallies) for key, tallies in found.items()}


def merge_digests(digests: list[Digest]) -> Digest:
    """Of one process, oldest first."""
    return Digest(
        digests[0].start_ns,
        digests[-1].end_ns,
        merge_tables(one.tables for one in digests),
        {key: value for one in digests for key, value in one.readings.items()},
        [step for one in digests for step in one.steps],
        [incident for one in digests for incident in one.incidents],
        digests[-1].hang,
        [call for one in digests for call in one.collectives],
        digests[-1].entered,
        next((one.stacks for one in reversed(digests) if one.stacks), []),
    )


def trimmed(tables: Tables, most: int) -> Tables:
    """With at most about `most` names in a table, and the same totals."""
    return {key: _trim(key[0], one, most) for key, one in tables.items()}


def _trim(table: str, one: Tally, most: int) -> Tally:
    if len(one.names) <= most or table in UNTRIMMED:
        return one
    if table == "spans":
        return folded(one, most)
    if is_of_stacks(table):
        return _trim_stacks(one, most)
    if table == "peak_memory":  # the lower peaks are of no use, also in a sum
        return (
            one.take((-one.longest[:, 0]).argsort()[:most].tolist())
            if one.longest is not None
            else one.heaviest(most)
        )
    if not table.endswith(("idle", "symptoms")):
        return one.heaviest(most)
    kept = set(one.heaviest(most).names)  # the others keep their cause
    return one.renamed(lambda name: name if name in kept else name.partition(":")[0] + ":")


def _trim_stacks(one: Tally, most: int) -> Tally:
    """Light stacks first lose the frames under the user's line, and only then that line."""
    kept = set(one.heaviest(most // 2).names)
    one = one.renamed(lambda name: name if name in kept else up_to_line(name))
    kept = {one.names[at] for at in (-one.values[:, NS]).argsort()[:most].tolist()} | {STEPS}
    return one.renamed(lambda name: name if name in kept else OTHER)
