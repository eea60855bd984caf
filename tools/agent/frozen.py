"""Keeps a frozen file system from holding up the job.

A thread that touches one cannot be killed, and its process cannot be reaped until the thaw. So
only processes that nobody waits for touch the trace folder.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from ...sources.collector.procfs import stat_fields

PROBE_SECONDS = 5.0
_PROBE = """
import os, sys
os.makedirs(sys.argv[1], exist_ok=True)
os.close(os.open(sys.argv[1], os.O_TMPFILE | os.O_WRONLY))  # which leaves nothing behind
"""


def is_frozen(folder: Path) -> bool:
    """A folder that refuses us has at least answered."""
    probe = subprocess.Popen(
        [sys.executable, "-ISc", _PROBE, folder],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        probe.wait(PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        probe.kill()
        return True
    return False


def has_exited(pid: int) -> bool:
    """Its main thread has, whatever holds the others."""
    return stat_fields(pid)[:1] == [b"Z"]


def leave(status: int) -> NoReturn:
    """A thread that is stuck would keep the job's streams open, and with them a pipeline."""
    os.closerange(0, 3)
    os._exit(status)
