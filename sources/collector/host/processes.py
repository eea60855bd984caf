"""What /proc says of one process's memory and time. None of it walks the process's pages."""

import os
import re
import time
from typing import NamedTuple

from ....stream.model.host import State
from .files import number_after, numbers_in, read

TICK_NS = 10**9 // os.sysconf("SC_CLK_TCK")
_WORKER_NAME = b"pt_data_worker"  # which PyTorch gives to a DataLoader's
# Places in /proc/PID/stat, counted from the state.
_USER, _SYSTEM, _STARTED, _BLOCK_IO = 11, 12, 19, 39
# By the kernel function that a thread sleeps in. The first that matches wins.
_SLEEPS = {
    State.LOCK: re.compile(rb"flock|locks_|setlk|posix_lock|lock_file|semtimedop"),
    State.DISK: re.compile(rb"request_wait_answer|fuse_"),
    State.POLLING: re.compile(rb"poll|select|\A0?\Z"),
}
_FUTEX_PRIVATE = 128


class Stat(NamedTuple):
    is_worker: bool
    state: bytes
    started_ticks: int  # since the host was started
    cpu_ns: int  # of all threads
    disk_ns: int  # of the main thread; 0 unless the kernel accounts for delays

    @property
    def started_ns(self) -> int:
        """At the latest."""
        age_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - (self.started_ticks + 1) * TICK_NS
        return time.time_ns() - age_ns


class Usage(NamedTuple):
    stat: Stat
    at_ns: int
    core_wait_ns: int  # of the main thread
    sleep: State | None  # what the main thread waits for at this moment
    private_bytes: int  # resident or swapped, and backed by no file
    shared_bytes: int
    mapped_bytes: int
    data_bytes: int
    cores: int  # a bit for each that it may run on


def stat_of(root: str, pid: int) -> Stat | None:
    # The name may hold spaces and brackets.
    head, _, tail = read(f"{root}/proc/{pid}/stat").rpartition(b")")
    fields = tail.split()
    try:
        user, system, started, disk = (
            int(fields[at]) for at in (_USER, _SYSTEM, _STARTED, _BLOCK_IO)
        )
    except (IndexError, ValueError):
        return None
    is_worker = head.partition(b"(")[2] == _WORKER_NAME
    return Stat(is_worker, fields[0], started, (user + system) * TICK_NS, disk * TICK_NS)


def usage_of(root: str, pid: int, stat: Stat) -> Usage | None:
    """None for a process that has ended."""
    folder, at_ns = f"{root}/proc/{pid}", time.time_ns()
    sleep, status = _sleep_of(folder, stat.state), read(f"{folder}/status")
    keys = b"RssAnon", b"VmSwap", b"RssShmem", b"VmSize", b"VmData"
    anonymous, swapped, shared, mapped, data = (
        (number_after(key, status) or 0) << 10 for key in keys
    )
    if not mapped:
        return None
    mask = re.search(rb"\nCpus_allowed:\s+([0-9a-f][0-9a-f,]*)", status)
    cores = int(mask[1].replace(b",", b""), 16) if mask else 0
    core_wait_ns = sum(numbers_in(read(f"{folder}/schedstat"))[1:2])
    return Usage(stat, at_ns, core_wait_ns, sleep, anonymous + swapped, shared, mapped, data, cores)


def _sleep_of(folder: str, state: bytes) -> State | None:
    if state != b"S":
        return State.DISK if state == b"D" else None
    function = read(f"{folder}/wchan")
    if b"futex" in function:
        # A private one is a wait for its own threads, and any other a lock between processes.
        call = re.match(rb"[0-9]+ \S+ 0x([0-9a-f]+)", read(f"{folder}/syscall"))
        if not call:
            return State.POLLING
        return State.ASLEEP if int(call[1], 16) & _FUTEX_PRIVATE else State.LOCK
    return next((sleep for sleep, names in _SLEEPS.items() if names.search(function)), State.ASLEEP)


def children_of(root: str, pid: int) -> list[int]:
    """Those that its main thread has started."""
    return numbers_in(read(f"{root}/proc/{pid}/task/{pid}/children"))


def size_limits_of(root: str, pid: int) -> tuple[int | None, int | None]:
    """RLIMIT_AS and RLIMIT_DATA."""
    text = read(f"{root}/proc/{pid}/limits")
    return number_after(b"Max address space", text), number_after(b"Max data size", text)


def idle_times(root: str) -> dict[int, int]:
    """For how many nanoseconds each core has had nothing to run."""
    lines = re.findall(
        rb"\ncpu([0-9]{1,5})(?: [0-9]+){3} ([0-9]{1,20}) ([0-9]{1,20})", read(f"{root}/proc/stat")
    )
    return {int(core): (int(idle) + int(in_io)) * TICK_NS for core, idle, in_io in lines}
