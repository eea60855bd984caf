"""Tells when a process has had the minute after its start-up, in which every op is recorded."""

from ...model.digest import Digest
from ...model.extent import CPU
from ...model.kinds import Kind
from ...model.tally import COUNT, column_of, most_on_a_device
from .cost import OVERHEAD

MINUTE_NS = 60 * 10**9
_FIRST_CALL = "generate"  # until which an inference job loads its model


class SharedMinute:
    """Of a job's processes that have no steps, so that workers which come and go get only one.

    It runs from the first op. But steps may be still to come, and then this is start-up. So loading
    and compiling never end it: that takes a whole minute of ops, or ops that cost too much.
    """

    def __init__(self) -> None:
        self._latest_ns = self._worked_until_ns = 0
        self.start_over()

    def start_over(self) -> None:
        self.is_over = self._has_begun = False
        self._passed_ns = self._worked_ns = 0

    def skip(self, now_ns: int) -> None:
        self._latest_ns = now_ns

    def add(self, from_ns: int, now_ns: int, has_worked: bool, is_costly: bool) -> None:
        """The periods of several processes overlap, and count once."""
        if has_worked:
            self._worked_ns += max(now_ns - max(from_ns, self._worked_until_ns), 0)
            self._worked_until_ns = max(now_ns, self._worked_until_ns)
        if self._has_begun:
            self._passed_ns += max(now_ns - self._latest_ns, 0)
        self._has_begun |= has_worked
        self._latest_ns = max(now_ns, self._latest_ns)
        if self._passed_ns >= MINUTE_NS and (is_costly or self._worked_ns >= MINUTE_NS):
            self.is_over = True


class FirstMinute:
    """Of one process. Times are the agent's steady ones, since the wall clock can be set."""

    def __init__(self, budget: float) -> None:
        """`budget` is 0.01 for 1%."""
        self.is_over = False
        self._budget, self._has_worked = budget, False
        self._latest_ns: int | None = None
        self._passed_ns: int | None = None  # since the end of its start-up

    def skip(self, now_ns: int) -> None:
        """The time until now was a pause."""
        self._latest_ns = now_ns

    def add(self, digest: Digest, now_ns: int, shared: SharedMinute, is_helper: bool) -> None:
        from_ns = now_ns if self._latest_ns is None else self._latest_ns
        self._latest_ns = now_ns
        compiling_ns = most_on_a_device(digest.tables, "idle", "compilation:")
        has_worked = _has_work(digest) and 2 * compiling_ns <= now_ns - from_ns
        self._has_worked |= has_worked
        if self._passed_ns is not None:
            self._passed_ns += max(now_ns - from_ns - compiling_ns, 0)
        elif not is_helper and _ends_startup(digest):
            self._passed_ns = 0
            shared.start_over()
        if self._passed_ns is None:
            is_costly = has_worked and digest.readings.get((OVERHEAD, CPU), 0) > self._budget
            shared.add(from_ns, now_ns, has_worked, is_costly)
            self.is_over |= shared.is_over and self._has_worked
        else:
            self.is_over = self._passed_ns >= MINUTE_NS
            shared.add(from_ns, now_ns, has_worked, is_costly=self.is_over)


def _has_work(digest: Digest) -> bool:
    counts = column_of(digest.tables, "activities", COUNT)
    return any(counts.get(kind.label) for kind in (Kind.CPU_OP, Kind.KERNEL))


def _ends_startup(digest: Digest) -> bool:
    names = (name.partition("\n")[0] for name in column_of(digest.tables, "spans"))
    return bool(digest.steps) or _FIRST_CALL in names
