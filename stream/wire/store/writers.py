"""Tells an agent that is still writing a store from one that never finished.

An agent keeps an empty, locked file AGENT-TIME there until all its processes are written. An
empty file needs no room on the disk.
"""

import re
from pathlib import Path
from typing import NamedTuple

from ..locks import is_locked

WRITERS_FOLDER = ".writers"


class Writer(NamedTuple):
    path: Path
    since_ns: int
    is_alive: bool


def writers_in(store: Path) -> dict[str, Writer]:
    """By agent."""
    writers = {}
    for path in (store / WRITERS_FOLDER).glob("*-*"):
        if named := re.fullmatch("([0-9a-f]{12})-([0-9]{1,19})", path.name):
            is_alive = is_locked(path)
            if path.exists():  # or it has just finished
                writers[named[1]] = Writer(path, int(named[2]), is_alive)
    return writers
