"""Tells whether a file's writer is alive. The kernel unlocks it however the writer ends."""

import fcntl
from pathlib import Path


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
