"""Reads the small files of /proc and /sys. One that is gone or refused reads as empty."""

import os
import re

_MOST_BYTES = 1 << 16


def read(path: str) -> bytes:
    """In three system calls, since each makes a thread wait for the GIL again."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, _MOST_BYTES)
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return b""


def number_after(key: bytes, text: bytes) -> int | None:
    """From a line such as `VmSize:  12 kB` or `oom_kill 3`."""
    found = re.search(rb"\n%b:?[ \t]+([0-9]{1,20})\b" % key, b"\n" + text)
    return int(found[1]) if found else None


def numbers_in(text: bytes) -> list[int]:
    """Empty if any word is no number, as for a limit of `max` or `-1`."""
    words = text.split()
    return list(map(int, words)) if all(word.isdigit() and len(word) < 21 for word in words) else []
