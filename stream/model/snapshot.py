"""A process as it was when a batch was made, for the threads that write that batch later."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, structs

from ..columns.loops import group_rows
from .process import Origin, Process
from .rows import Rows

# Up to this many names, copying them all is cheaper than finding those that a batch needs.
FEW_NAMES = 64
Lane = tuple[int, int]  # a pid and a tid


class Snapshot(Struct, frozen=True):
    """Plain data, with the fields of a Process.

    It names at least the lanes of its batch. With all of a process's names, each batch in a queue
    could hold a copy of thousands.
    """

    key: int
    origin: Origin
    pid: int
    host: str
    name: str
    rank: int
    world_size: int | None
    started_ns: int
    helper: bool
    simulated: bool
    job: str
    command: str
    gpu_status: str
    gpu_lag_ns: int
    outlives_agent: bool
    header: Mapping[str, Any]  # its values are shared, since no source changes one in place
    trace_ids: Mapping[str, str]  # the session's, or else those of the file that it was read from
    pid_names: Mapping[int, str]
    thread_names: Mapping[Lane, str]

    def with_names_of(self, *earlier: "Snapshot") -> "Snapshot":
        """For a batch that also holds the rows of theirs."""
        pid_names, thread_names = dict[int, str](), dict[Lane, str]()
        for snapshot in (*earlier, self):
            pid_names |= snapshot.pid_names
            thread_names |= snapshot.thread_names
        return structs.replace(self, pid_names=pid_names, thread_names=thread_names)


def snapshot_of(process: Process, *tables: Rows) -> Snapshot:
    """Call on the thread that changes the process. `tables` are the rows to name the lanes of."""
    pid_names, thread_names = process.pid_names, process.thread_names
    if len(pid_names) + len(thread_names) > FEW_NAMES:
        lanes = lanes_in(process.pid, *tables)
        pid_names = {pid: pid_names[pid] for pid, _ in lanes if pid in pid_names}
        thread_names = {lane: thread_names[lane] for lane in lanes if lane in thread_names}
    fields = {name: getattr(process, name) for name in Snapshot.__struct_fields__}
    fields["header"], fields["trace_ids"] = dict(process.header), dict(process.trace_ids)
    fields["pid_names"], fields["thread_names"] = dict(pid_names), dict(thread_names)
    return Snapshot(**fields)


def lanes_in(pid: int, *tables: Rows) -> list[Lane]:
    """The main thread of the process with this pid, and each lane that has a row."""
    lanes = [(pid, pid)]
    for rows in filter(len, tables):
        pids, tids = rows["pid"], rows["tid"]
        firsts, _ = group_rows((pids << 32) ^ tids)
        lanes += zip(pids.take(firsts).tolist(), tids.take(firsts).tolist(), strict=True)
    return list(dict.fromkeys(lanes))
