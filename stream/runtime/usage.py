"""What the agent and its workers use."""

import os
from dataclasses import dataclass


@dataclass
class WorkerUsage:
    """Of all workers together, as of the last second."""

    count: int = 0
    cpu_s: float = 0.0  # with that of those that have ended
    resident_bytes: int = 0


def resident_bytes(pid: int | str = "self") -> int:
    """0 if it cannot be read, as when no file descriptor is left."""
    try:
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
            return int(file.read(256).split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0
