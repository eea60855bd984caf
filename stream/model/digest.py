"""What the analysis found in a stretch of one process's stream.

Digests add up, so the metrics, the page, a hub and `report` all show sums of the same numbers.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct

from .calls import RankCalls
from .ending import Ending
from .extent import Extent, Neighbour
from .incident import Incident
from .interruption import Interruption
from .outline import Outline
from .rows import Period
from .stacks import ThreadStack
from .tally import Tally, merge
from .verdict import Replay

STEPS = "steps"
PHASES = ("data", "forward", "backward", "optimizer", "other")
NO_STEPS = "no steps were found, so none was judged; name the function that does one with --step"
Tables = dict[tuple[str, int], Tally]  # by table and device. See analysis/tables/declarations.py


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
    phases: dict[str, int] = {}  # noqa: RUF012 (never changed). Empty with no backward pass
    # Of a server's step: how many times as long as a typical one its size takes. 0 if not known.
    load: float = 1.0

    @property
    def is_full(self) -> bool:
        return self.op_coverage == 1

    @property
    def time_ns(self) -> int:
        return self.gpu_pace_ns or self.end_ns - self.start_ns


class Cut(Struct, frozen=True, omit_defaults=True, rename={"period": "period_ns"}):
    """A period that was cut out of a process's stream, with what its activities do not tell."""

    period: Period
    extent: Extent | None = None  # with one, only what touches the period is summed
    steps: list[Step] | None = None  # those that have their middle in it
    neighbours: tuple[Neighbour, ...] = ()
    whole_steps_only: bool = True  # False if it continues a stream that has the rest of a step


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


class Standing(Struct, frozen=True, omit_defaults=True):
    """A rank's part in its job. A batch has it since the job began, and the store for a minute."""

    matched: int = 0
    inferred: int = 0
    waited_ns: int = 0
    in_step: bool = True
    straggler: tuple[float, str, bool] | None = None  # its share, what it does instead, if inferred
    line: str = ""  # the straggler's
    lacks_sequence: bool = False
    rank: int = 0
    may_change: bool = False  # even after the rank has ended, as the other ranks are heard
    stage: int | None = None
    cost: float | None = None  # to the job, as a share of its step
    # Only the job's first rank has these. See JobSummary.
    replay: Replay | None = None
    doubt: str = ""
    group_sizes: list[int] = []
    transfer_shares: dict[str, float] = {}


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
    calls: RankCalls | None = None  # of a rank that has stalled or ended
    stacks: list[ThreadStack] = field(default_factory=list)  # the latest, if any are new
    extent: Extent = field(default_factory=Extent)
    regular: list[Period] = field(default_factory=list)  # the periods of regular phases
    judged_ns: int = 0  # every step and span that ended earlier has had its verdict
    is_moving: bool = (
        False  # it has lately been seen to work, so ranks that wait for it do not hang
    )
    outlines: list[Outline] = field(default_factory=list)  # of sampled steps
    ending: Ending | None = None
    interruptions: list[Interruption] = field(default_factory=list)  # of earlier steps too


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
        digests[-1].calls,
        next((one.stacks for one in reversed(digests) if one.stacks), []),
        functools.reduce(lambda earlier, later: later.extent.after(earlier), digests, Extent()),
        [period for one in digests for period in one.regular],
        digests[-1].judged_ns,
        digests[-1].is_moving,
        [outline for one in digests for outline in one.outlines],
        digests[-1].ending,
        [interruption for one in digests for interruption in one.interruptions],
    )
