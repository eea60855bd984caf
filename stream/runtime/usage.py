"""What the agent's own process uses."""

import os


def resident_bytes() -> int:
    """0 if it cannot be read, as when no file descriptor is left."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(256).split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0
