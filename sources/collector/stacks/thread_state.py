"""What the system says of a stalled thread. It needs no right to ptrace."""

import re
from pathlib import Path

from ....stream.model.stacks import ThreadState
from ..procfs import task_folder

_INPUT = re.compile(r"poll|select|accept|_read|recv|sk_wait|wait_woken|unix_stream|wait_for_more")
_BUSY_BYTES = 1 << 20  # by all its threads, which a logger alone does not reach


def _bytes_moved(folder: Path) -> int:
    return sum(map(int, re.findall(r"[rw]char: ([0-9]+)", (folder / "io").read_text())))


class ThreadWatch:
    def __init__(self, pid: int) -> None:
        self._pid, self._folder = pid, Path(f"/proc/{pid}")
        self._before: tuple[int, int, int] | None = None

    def state(self, tid: int) -> ThreadState:
        before, self._before = self._before, None
        if not tid:
            return ThreadState.UNKNOWN
        try:
            task = task_folder(self._pid, tid)
            self._before = now = tid, _bytes_moved(task), _bytes_moved(self._folder)
            waits_in = (task / "wchan").read_text()
            is_running = (task / "stat").read_bytes().rpartition(b")")[2].split()[0] == b"R"
        except (OSError, IndexError):
            return ThreadState.UNKNOWN
        if before and before[0] == tid and (now[1] > before[1] or now[2] > before[2] + _BUSY_BYTES):
            return ThreadState.IN_IO
        if is_running:
            return ThreadState.RUNNING
        return ThreadState.AWAITS_INPUT if _INPUT.search(waits_in) else ThreadState.BLOCKED
