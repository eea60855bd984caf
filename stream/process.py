"""The process that a batch comes from."""

import itertools
import socket
import time
from dataclasses import dataclass, field
from typing import Any

MAX_LANE_NAMES = 8192
REPLAY_HOST = "replay"  # for a file that names none
SUMMARY_KEY = "kinestream_summary"  # in the header of a file that has only steps and collectives
PIDS_APART = 1 << 24  # in a file that several processes share
_keys = itertools.count(1)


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
    derives_spans: bool = True  # False when its source already holds the derived spans
    derives_steps: bool = False
    gpu_status: str = ""  # "on", or why there is no GPU data; empty before CUDA starts
    gpu_lag_ns: int = 0  # the age of the oldest buffer that CUPTI has not handed back
    header: dict[str, Any] = field(default_factory=dict)  # top-level keys for its trace files
    pid_names: dict[int, str] = field(default_factory=dict)
    thread_names: dict[tuple[int, int], str] = field(default_factory=dict)
    key: int = field(default_factory=lambda: next(_keys))  # pids repeat, and this does not
    lacks_steps: bool = False  # a file with no step spans: they are inferred, and not written
    has_heartbeat: bool = False  # so its silence is a hang
    is_remote: bool = False  # it comes from another agent
    is_summarised: bool = False  # of which only digests come, and an outline drawn from them
    job: str = ""  # the same on all ranks of one job

    def name_thread(self, pid: int, tid: int, name: str) -> None:
        self.thread_names.pop((pid, tid), None)
        self.thread_names[pid, tid] = name
        if len(self.thread_names) > MAX_LANE_NAMES:
            # The main thread is always the oldest, and the last one that should lose its name.
            oldest = next(key for key in self.thread_names if key != (self.pid, self.pid))
            del self.thread_names[oldest]
