"""The counters that say how a process uses its host. Each is one activity, about once a second."""

import contextlib
from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from .kinds import Kind
from .rows import Rows

CATEGORY = "host"
MEMORY, TIME, WORKERS = "Host memory", "Host CPU", "Loader"
# A process has the tighter of the first two, and each of the others that is set.
LIMITS = {name: f"Memory limit ({name})" for name in ("cgroup", "host", "RLIMIT_AS", "RLIMIT_DATA")}
# A replayed file can hold anything, and these bounds keep every sum within a table's integers.
_Whole = Annotated[int, Meta(ge=0, le=1 << 50)]
_Count = Annotated[int, Meta(ge=0, le=1 << 12)]
_Cores = Annotated[float, Meta(ge=0, le=1 << 12)]
_Percent = Annotated[float, Meta(ge=0, le=100 << 12)]


class State(StrEnum):
    """What a process is doing. The values are names in tables and labels of metrics."""

    RUNNING = "running"
    CORE = "core"  # it could run, and waits for a core
    DISK = "disk"
    LOCK = "lock"  # it waits for one that another process holds
    ASLEEP = "asleep"  # in the middle of its work: on a timer, a socket, a pipe or its own threads
    POLLING = "polling"  # for the network or for its next task, which look alike; or not known


class Memory(Struct):
    """Without mapped files, which the kernel can take back."""

    used_bytes: _Whole = field(name="bytes")
    mapped_bytes: _Whole = field(name="mapped bytes")  # its whole address space
    worker_bytes: _Whole = field(name="worker bytes")  # what they have added to what they inherited
    worker_mapped_bytes: _Whole = field(name="worker mapped bytes")


class Limit(Struct):
    limit_bytes: _Whole = field(name="limit bytes")
    free_bytes: _Whole = field(name="free bytes")
    ranks: _Count = 1  # that share it


class Time(Struct):
    period_ns: _Whole = field(name="period ns")
    running: _Percent = field(name="running %")  # of one core, by all threads
    core: _Percent = field(name="core wait %")
    disk: _Percent = field(name="disk wait %")
    throttled: _Percent = field(name="throttled %")


class Workers(Struct, omit_defaults=True):
    """The shares are of their time together, and are named after each `State`."""

    period_ns: _Whole = field(name="period ns")
    count: _Count
    cores: _Cores  # that they may use
    running: _Percent = field(name="running %")
    core: _Percent = field(name="core wait %")
    disk: _Percent = field(name="disk wait %")
    lock: _Percent = field(name="lock wait %")
    asleep: _Percent = field(name="asleep %")
    polling: _Percent = field(name="polling %")
    throttled: _Percent = field(default=0, name="throttled %")
    free_cores: _Cores | None = field(default=None, name="free cores")
    waited_ns: _Whole = field(default=0, name="waited ns")  # by their rank, for batches
    restarts: _Count = 0
    restart_ns: _Whole = field(default=0, name="restart ns")  # what those added to the waits

    @property
    def shares(self) -> dict[State, float]:
        return {state: min(getattr(self, state.value) / 100, 1) for state in State}


Record = Memory | Limit | Time | Workers
_Record = TypeVar("_Record", Memory, Limit, Time, Workers)
# The series that the timeline draws, and that the store keeps of each minute.
SHOWN = {
    MEMORY: ("bytes", "worker bytes"),
    TIME: ("running %", "core wait %", "disk wait %", "throttled %"),
    WORKERS: ("count", "running %", "core wait %", "disk wait %", "lock wait %"),
    **dict.fromkeys(LIMITS.values(), ("free bytes",)),
}


def host_rows(pid: int, at_ns: int, records: Mapping[str, Record]) -> Rows:
    return Rows.of(
        kind=Kind.COUNTER,
        category=CATEGORY,
        name=list(records),
        metadata=[msgspec.json.encode(record)[1:-1] for record in records.values()],
        start_ns=at_ns,
        end_ns=at_ns,
        pid=pid,
    )


def records_in(counters: Rows, name: str, record: type[_Record]) -> Iterator[tuple[int, _Record]]:
    """Each with its time. `counters` need a category, a name, metadata and a start."""
    if len(own := counters.where(counters["name"] == name)):
        for category, at_ns, members in own.tuples("category", "start_ns", "metadata"):
            if category == CATEGORY:
                with contextlib.suppress(msgspec.DecodeError):
                    yield at_ns, msgspec.json.decode(b"{%b}" % members, type=record)
