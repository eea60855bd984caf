"""The process that a batch comes from."""

import itertools
import socket
import time
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from .digest import Cut
from .extent import EarlierWork
from .incident import Incident
from .redaction import redact, redact_command

MAX_LANE_NAMES = 8192
REPLAY_HOST = "replay"  # for a file that names none
SUMMARY_KEY = "kinestream_summary"  # in the header of a file that has only steps and collectives
FIRST_EXTRA_TID = 1_000_000_000  # in a file, of the lanes for what overlaps on its own
PIDS_APART = 1 << 24  # in a file that several processes share
_keys = itertools.count(1)


class Origin(NamedTuple):
    """Where a process's activities come from, and so what is left for this agent to do."""

    derives_spans: bool = True  # add the `gpu_user_annotation` spans
    derives_steps: bool = False  # add a `ProfilerStep#N` span for each step
    lacks_steps: bool = False  # infer steps for the answers only, and write no span
    has_heartbeat: bool = False  # so its silence is a hang
    is_remote: bool = False  # another agent has linked and analysed it
    is_summarised: bool = False  # only its digests come
    has_startup: bool = False  # its activities may begin with the process's own start
    has_only_stacks: bool = False  # and readings, as when it is read from outside
    has_optimizer: bool = True  # or else its backward passes end its steps


PLUGIN, SIMULATOR = Origin(), Origin(derives_steps=True)
COLLECTOR = Origin(derives_steps=True, has_heartbeat=True, has_startup=True)
OUTSIDE = Origin(has_only_stacks=True)
HOST_STREAM, HOST_SUMMARY = Origin(is_remote=True), Origin(is_remote=True, is_summarised=True)


@dataclass(eq=False)
class Process:
    """A profiled process, or a replayed file. Ids are unique only within one.

    Its source fills in the fields as it learns them.
    """

    pid: int
    host: str = field(default_factory=socket.gethostname)
    name: str = ""
    rank: int = 0
    world_size: int | None = None
    started_ns: int = field(default_factory=time.time_ns)
    helper: bool = False  # a launcher or a DataLoader worker, and not a rank
    simulated: bool = False
    _: KW_ONLY
    origin: Origin = PLUGIN
    launched_ns: int = 0  # when its Python began, if that is known, which is before `started_ns`
    gpu_status: str = ""  # "on", or why there is no GPU data; empty before CUDA starts
    gpu_lag_ns: int = 0  # the age of the oldest buffer that CUPTI has not handed back
    header: dict[str, Any] = field(default_factory=dict)  # top-level keys for its trace files
    pid_names: dict[int, str] = field(default_factory=dict)
    thread_names: dict[tuple[int, int], str] = field(default_factory=dict)
    key: int = field(default_factory=lambda: next(_keys))  # pids repeat, and this does not
    job: str = ""  # the same on all ranks of one job
    command: str = ""  # its command line, if that is known, without its secrets
    trace_ids: dict[str, str] = field(default_factory=dict)  # of the run that a file has recorded
    recorded: list[Incident] = field(default_factory=list)  # what was said in that run
    retold_types: frozenset[str] = frozenset()  # of which `recorded` has all, so none is found anew
    stack_lag_ns: int = 0  # how far its sampled stacks are behind its other activities
    cut: Cut | None = None  # if it is read from a file that was cut out of its stream
    # A file knows ahead the step in which each GPU's work begins, and the one in which all ends.
    gpu_starts_ns: dict[int, int] = field(default_factory=dict)
    gpu_end_ns: int = 0
    earlier_work: EarlierWork | None = None
    outlives_agent: bool = False  # its stream has ended only because its agent was stopped

    def __setattr__(self, field_name: str, value: Any) -> None:
        """Every source and every reader of old files comes through here, so none keeps a secret."""
        if field_name == "command":
            value = redact_command(value)
        elif field_name == "name":  # a process can put its whole command into its title
            value = redact(value)
        super().__setattr__(field_name, value)

    def name_thread(self, pid: int, tid: int, name: str) -> None:
        self.thread_names.pop((pid, tid), None)
        self.thread_names[pid, tid] = name
        if len(self.thread_names) > MAX_LANE_NAMES:
            # The main thread is always the oldest, and the last one that should lose its name.
            oldest = next(key for key in self.thread_names if key != (self.pid, self.pid))
            del self.thread_names[oldest]
