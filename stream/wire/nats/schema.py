"""The shape of a message between hosts, which msgspec holds it to. See docs/protocol.md."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ...model.calls import RankCalls
from ...model.ending import Ending
from ...model.errors import KinestreamError
from ...model.extent import Extent
from ...model.rows import LATEST_NS

Time = Annotated[int, Meta(ge=-LATEST_NS, le=LATEST_NS)]
Count = Annotated[int, Meta(ge=0, le=LATEST_NS)]
Number = Annotated[int, Meta(ge=0, lt=1 << 31)]
Device = Annotated[int, Meta(ge=-1, lt=1 << 15)]
Name = Annotated[str, Meta(max_length=1024)]
Word = Annotated[str, Meta(max_length=64)]


class MalformedError(KinestreamError):
    pass


class PackedRows(Struct, array_like=True):
    count: Annotated[int, Meta(ge=0, le=1 << 16)]
    columns: dict[str, bytes]
    texts: dict[str, list[str]]
    members: dict[str, list[bytes]]  # of JSON objects


PackedCall = tuple[Name, Count, Count, Word, Time, Time, Annotated[int, Meta(ge=0, le=3)]]
PackedIncident = tuple[Literal["slow_step", "hang", "hang_ended"], Time, Time, str, bytes]


class PackedDigest(Struct, array_like=True):
    start_ns: Time
    end_ns: Time
    tables: list[tuple[str, Device, list[str], bytes]]
    readings: Annotated[list[tuple[Name, Device, float]], Meta(max_length=1024)]
    steps: list[tuple[Count, Time, Time, list[Count], bool]]
    incidents: list[PackedIncident]
    hang: PackedIncident | None
    collectives: list[PackedCall]
    entered: Annotated[list[PackedCall], Meta(max_length=256)]  # empty; only its place is kept
    stacks: Annotated[list[tuple[Name, str, Time, Time]], Meta(max_length=64)] = []
    longest: list[tuple[int, bytes]] = []  # each with its table's place in `tables`
    gpu_paces: list[Count] = []  # of the steps, unless all are 0
    more_incidents: list[tuple[Word, Time, Time, str, bytes]] = []  # an older hub refuses these
    # Of the steps, unless every op was observed.
    op_coverages: list[Annotated[float, Meta(ge=0, le=1)] | None] = []
    extent: Extent | None = None
    phases: list[list[Count]] = []  # of the steps, unless none has any
    loads: list[Annotated[float, Meta(ge=0)]] = []  # of the steps, unless all are 1
    regular: list[tuple[Time, Time]] = []
    judged_ns: Time = 0
    is_moving: bool = False
    outlines: PackedRows | None = None
    calls: RankCalls | None = None
    ending: Ending | None = None
    interruptions: Annotated[
        list[tuple[Word, Time, Time, Count, Number]], Meta(max_length=256)
    ] = []


class PackedProcess(Struct, array_like=True):
    """Its fields are those of a Process."""

    pid: Time
    host: Name
    name: str
    rank: Number
    world_size: Time | None
    started_ns: Time
    helper: bool
    simulated: bool
    job: Name
    gpu_status: Name
    gpu_lag_ns: Count


class Entry(Struct, omit_defaults=True):
    """Part of one process's stream. It needs no earlier one."""

    process: PackedProcess
    clock_ns: Time
    is_summary: bool = False
    final: bool = False
    header: bytes = b"{}"
    threads: list[tuple[Time, Time, str]] = []
    rows: PackedRows | None = None
    open: PackedRows | None = None
    losses: Annotated[list[tuple[Word, Word, Count, Time, Time]], Meta(max_length=64)] = []
    digest: PackedDigest | None = None
    command: Name = ""


class Envelope(Struct):
    """`sequence` and `sent_before` count messages and activities, for one publisher and subject."""

    publisher: Word
    sequence: Count
    sent_before: Count
    activities: Count
    entries: bytes  # a msgpack array of them, compressed
