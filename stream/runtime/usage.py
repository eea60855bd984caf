"""What the agent and its workers use, and may use."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path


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


def usable_cores(root: Path = Path("/")) -> int:
    """Those that it may run on, within the CPU limits of its container or its service."""
    cores, cgroups = [len(os.sched_getaffinity(0))], root / "sys/fs/cgroup"
    with contextlib.suppress(OSError, ValueError):  # cgroup v1, as a container sees it
        quota, period = (cgroups / f"cpu/cpu.cfs_{name}_us" for name in ("quota", "period"))
        cores.append(math.ceil(int(quota.read_text()) / int(period.read_text())))
    with contextlib.suppress(OSError):
        own = Path((root / "proc/self/cgroup").read_text().partition("0::/")[2].strip())
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # it has no limit
                quota_us, period_us = map(int, (cgroups / group / "cpu.max").read_text().split())
                cores.append(math.ceil(quota_us / period_us))
    return min(count for count in cores if count > 0)
