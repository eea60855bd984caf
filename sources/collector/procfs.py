"""What /proc says of another process."""

from pathlib import Path


def stat_fields(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on, or none if the process is gone."""
    try:
        # The name before them may hold spaces and brackets.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []
