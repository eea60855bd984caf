"""How much of a disk we may still use."""

import os
from pathlib import Path

DEFAULT_SHARE, DEFAULT_MOST_BYTES = 0.05, 10 << 30


def bytes_to_spare(file: int | Path, reserve_mb: float | None = None) -> float:
    """The free space above the reserve, on the disk of this descriptor or path."""
    disk = os.statvfs(file)
    if not disk.f_blocks:  # some network and FUSE file systems report no size
        return float("inf")
    default = min(DEFAULT_SHARE * disk.f_blocks * disk.f_frsize, DEFAULT_MOST_BYTES)
    return disk.f_bavail * disk.f_frsize - (default if reserve_mb is None else reserve_mb * 1e6)
