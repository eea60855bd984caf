"""Tells an agent that is still writing a store from one that never finished.

An agent keeps an empty, locked file there until all its processes have ended and are written. An
empty file needs no room on the disk, and the kernel unlocks it however the agent ends.
"""

import contextlib
import fcntl
from pathlib import Path
from typing import NamedTuple

WRITERS_FOLDER = ".writers"
MARKED_WITHIN_NS = 30 * 10**9  # of the first activity that its agent has


class Writer(NamedTuple):
    path: Path
    since_ns: int
    is_alive: bool


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def writers_in(store: Path) -> dict[str, Writer]:
    """By agent."""
    writers = {}
    for path in (store / WRITERS_FOLDER).glob("[0-9a-f]" * 12):
        with contextlib.suppress(OSError):
            is_alive = is_locked(path)  # first, since one that has just finished is gone
            writers[path.name] = Writer(path, path.stat().st_mtime_ns, is_alive)
    return writers
