"""The limits of a process's cgroups and their parents, in version 1 or 2."""

import os
from pathlib import PurePosixPath
from typing import NamedTuple

from .files import number_after, numbers_in, read

_NO_LIMIT = 1 << 60  # version 1 writes a number beyond this


class Room(NamedTuple):
    """Under one limit on memory."""

    owner: str  # a cgroup's folder, or empty for the host
    limit_bytes: int
    free_bytes: int


class Quota(NamedTuple):
    cores: float
    throttled_ns: int  # so far: the periods in which it ran out


def folders_of(root: str, pid: int, controller: str) -> list[str]:
    """Its own first. A container may see only the last, which is then its own."""
    paths: dict[str, str] = {}
    for line in os.fsdecode(read(f"{root}/proc/{pid}/cgroup")).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        paths |= dict.fromkeys(controllers.split(","), path)
    mount = f"{root}/sys/fs/cgroup" + f"/{controller}" * (controller in paths)
    own = PurePosixPath(paths.get(controller) or paths.get("", ""))
    if not own.is_absolute() or ".." in own.parts:  # it lies outside our cgroup namespace
        return []
    return [f"{mount}{group}".rstrip("/") for group in (own, *own.parents)]


def room_in(folder: str) -> Room | None:
    """The page cache counts as free, since the kernel gives it up before it kills."""
    for limit_file, usage_file, prefix in (
        ("memory.max", "memory.current", b""),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", b"total_"),
    ):
        limit = numbers_in(read(f"{folder}/{limit_file}"))
        if limit and limit[0] < _NO_LIMIT and (used := numbers_in(read(f"{folder}/{usage_file}"))):
            stat = read(f"{folder}/memory.stat")
            keys = prefix + b"active_file", prefix + b"inactive_file", b"slab_reclaimable"
            cached = sum(number_after(key, stat) or 0 for key in keys)
            return Room(folder, limit[0], min(max(limit[0] - used[0] + cached, 0), limit[0]))
    return None


def room_on_host(root: str) -> Room | None:
    text = read(f"{root}/proc/meminfo")
    total_kb, free_kb = number_after(b"MemTotal", text), number_after(b"MemAvailable", text)
    return Room("", total_kb << 10, free_kb << 10) if total_kb and free_kb is not None else None


def quota_in(folder: str) -> Quota | None:
    match numbers_in(read(f"{folder}/cpu.max") or _quota_of_version_1(folder)):
        case [quota_us, period_us] if period_us:
            periods = number_after(b"nr_throttled", read(f"{folder}/cpu.stat")) or 0
            return Quota(quota_us / period_us, periods * period_us * 1000)
    return None


def _quota_of_version_1(folder: str) -> bytes:
    return b" ".join(read(f"{folder}/cpu.cfs_{name}_us") for name in ("quota", "period"))
