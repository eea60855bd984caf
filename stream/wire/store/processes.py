"""Processes as the store holds them, and back."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from ...model.extent import CPU, DevicePeriod, Extent
from ...model.metadata import encode_metadata
from ...model.process import HOST_SUMMARY, Process
from ...model.recorded import RecordedProcess
from ...model.redaction import redact
from ...model.rows import FOREVER, NO_TIME
from ...model.snapshot import Lane, Snapshot
from .tables import NULL, Processes

_OWN = ("pid", "host", "name", "rank", "command", "job", "helper", "simulated")
_IDS = ("trace_id", "group_trace_id")
_MOST_THREADS = 1024
_MOST_FILES = 256


class HoldingFile(NamedTuple):
    """A file with rows of a process from this period, so that a reader can miss it."""

    table: str
    start_ns: int
    end_ns: int


class _Details(msgspec.Struct):
    started_ns: int
    devices: list[int]
    header: dict[str, Any]
    pids: list[tuple[int, str]]
    threads: list[tuple[int, int, str]]
    files: dict[str, HoldingFile] = {}
    extent: Extent | None = None


def process_id(process: Process | Snapshot, agent: str) -> str:
    """A live process keeps it when its agent is replaced. Each replay of a file has its own."""
    origin = process.origin
    own = origin.is_remote if origin.has_heartbeat or origin.is_remote else (agent, process.key)
    identity = repr((process.host, process.pid, process.started_ns, own))
    return hashlib.blake2s(identity.encode(errors="replace"), digest_size=6).hexdigest()


@dataclass(eq=False)
class StoredProcess(RecordedProcess):
    id: str = ""
    agent: str = ""  # the first that has written it
    files: dict[str, HoldingFile] = field(default_factory=dict)  # by id
    # Known only to the writer:
    pid_names: dict[int, str] = field(default_factory=dict)
    thread_names: dict[Lane, str] = field(default_factory=dict)
    # Known only to a reader:
    agents: dict[str, int] = field(default_factory=dict)  # each with the time at which it took over
    whole_until_ns: int = FOREVER  # if its agent never recorded its ending

    def include(self, other: "StoredProcess") -> None:
        """What a later agent has written of the same process."""
        self.agents.setdefault(other.agent, self.end_ns)
        self.end_ns, self.has_ended = max(self.end_ns, other.end_ns), other.has_ended
        self.files |= other.files
        self.extent = other.extent.after(self.extent)
        self.process.helper &= other.process.helper
        self.process.thread_names |= other.process.thread_names

    def note_file(self, file_id: str, holding: HoldingFile) -> None:
        table, start_ns, end_ns = self.files.get(file_id, holding)
        self.files[file_id] = HoldingFile(
            table, min(start_ns, holding.start_ns), max(end_ns, holding.end_ns)
        )
        if len(self.files) > _MOST_FILES:
            del self.files[next(iter(self.files))]

    def note_names(self, process: Snapshot) -> None:
        self.pid_names |= process.pid_names
        self.thread_names |= process.thread_names
        while len(self.thread_names) > _MOST_THREADS:
            self.thread_names.popitem()

    def row(self, process: Snapshot) -> Processes:
        details = {
            "started_ns": process.started_ns,
            "devices": self.extent.gpus,
            "extent": msgspec.to_builtins(self.extent),
            "header": process.header,
            "pids": list(self.pid_names.items()),
            "threads": [(*lane, name) for lane, name in self.thread_names.items()],
            "files": {file_id: list(holding) for file_id, holding in self.files.items()},
        }
        gpu_start_ns, gpu_end_ns = self.extent.gpu_period or (NULL, NULL)
        return Processes.of(
            **{name: getattr(process, name) for name in _OWN},
            **{name: process.trace_ids.get(name, "") for name in _IDS},
            process=self.id,
            agent=self.agent,
            start_ns=self.start_ns,
            end_ns=self.end_ns,
            ended=self.has_ended and not process.outlives_agent,
            summarised=process.origin.is_summarised,
            world_size=NULL if process.world_size is None else process.world_size,
            gpu_start_ns=gpu_start_ns,
            gpu_end_ns=gpu_end_ns,
            details=f"{{{encode_metadata(details).decode()}}}",
        )


def processes_from(stored: Processes) -> list[StoredProcess]:
    """Raises ValueError if they cannot be processes."""
    found = []
    for values in stored.tuples(*stored.columns):
        row = dict(zip(stored.columns, values, strict=True))
        try:
            details = msgspec.json.decode(row["details"], type=_Details)
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None
        process = Process(**{name: row[name] for name in _OWN}, started_ns=details.started_ns)
        process.world_size = None if row["world_size"] == NULL else row["world_size"]
        process.header = details.header
        process.pid_names = {pid: redact(name) for pid, name in details.pids}
        process.thread_names = {(pid, tid): name for pid, tid, name in details.threads}
        process.trace_ids = {name: row[name] for name in _IDS if row[name]}
        if row["summarised"]:
            process.origin = HOST_SUMMARY
        found.append(
            StoredProcess(
                *(process, row["start_ns"], row["end_ns"], row["ended"]),
                extent=details.extent or _extent_in(row, details.devices),
                id=row["process"],
                agent=row["agent"],
                files=details.files,
                agents={row["agent"]: NO_TIME},
            )
        )
    return found


def _extent_in(row: dict[str, Any], gpus: list[int]) -> Extent:
    """Of a process whose details have none."""
    if row["gpu_start_ns"] == NULL:
        return Extent((DevicePeriod(CPU, row["start_ns"], row["end_ns"]),))
    return Extent(tuple(DevicePeriod(gpu, row["gpu_start_ns"], row["gpu_end_ns"]) for gpu in gpus))
