"""By how much a wait for a free core stretches the CPU time that we take from a process."""

import contextlib
import time
from pathlib import Path

_PERIOD_NS = 150_000_000
_MOST = 8.0


def stretch_of(running_ns: int, waiting_ns: int, period_ns: int) -> float:
    """A thread that mostly sleeps waits once for each waking, however long it then runs."""
    awake = min((running_ns + waiting_ns) / period_ns, 1)
    return min(1 + awake * waiting_ns / running_ns, _MOST) if running_ns > 0 else 1.0


class Crowding:
    """Judges by the main thread. It is 1 for a process that /proc does not show."""

    def __init__(self, pid: int) -> None:
        self._path = Path(f"/proc/{pid}/schedstat")
        self._stretch, self._read_ns = 1.0, 0
        self._times: list[int] = []
        self.stretch()

    def stretch(self) -> float:
        if (period_ns := time.monotonic_ns() - self._read_ns) >= _PERIOD_NS:
            self._read_ns += period_ns
            with contextlib.suppress(OSError, ValueError):
                before = self._times
                running_ns, waiting_ns = map(int, self._path.read_bytes().split()[:2])
                self._times = [running_ns, waiting_ns]
                if before:
                    changes = running_ns - before[0], max(waiting_ns - before[1], 0)
                    self._stretch = stretch_of(*changes, period_ns)
        return self._stretch
