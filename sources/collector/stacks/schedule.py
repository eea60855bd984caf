"""How fast to sample one process, and when to end a recording. No I/O."""

from ....stream.config.settings import STACK_HZ
from ....stream.model.stacks import StackNeeds
from .py_spy import PySpyRun

SECOND = 10**9
# Starting py-spy costs as much as 60 samples, so a recording is long unless someone waits for it.
USUAL_NS, WATCHED_NS, QUIET_NS, SHORTEST_NS = 6 * SECOND, SECOND, 20 * SECOND, SECOND // 4
_QUIET_AFTER_NS, _HARDER_FOR_NS = 10 * SECOND, 5 * SECOND
_HARDER, _QUIETER = 4, 8  # times the rate
# Shares of a core at the default rate: for even sampling, and for all that comes on top.
_STEADY_SHARE, _EXTRA_SHARE = 0.009, 0.003
_MOST_SAVED_NS = SECOND


class Schedule:
    def __init__(self, hz: int) -> None:
        self.usual_hz = self._given_hz = hz
        self._scale = max(hz / STACK_HZ, 1)
        self._saved_ns, self._saved_at_ns = float(_MOST_SAVED_NS), 0
        self._overdue_ns = 0  # since when
        self._cpu_ns = 0

    def can_afford(self, now_ns: int, is_urgent: bool) -> bool:
        """Whether there is CPU time for an extra. Half of it is kept for stalls."""
        earned_ns = max(now_ns - self._saved_at_ns, 0) * _EXTRA_SHARE * self._scale
        self._saved_ns, self._saved_at_ns = min(self._saved_ns + earned_ns, _MOST_SAVED_NS), now_ns
        return self._saved_ns > (0 if is_urgent else _MOST_SAVED_NS / 2)

    def take_cpu_ns(self) -> int:
        """What py-spy has used since the last call."""
        cpu_ns, self._cpu_ns = self._cpu_ns, 0
        return cpu_ns

    def account_extra(self, cpu_ns: int) -> None:
        self._saved_ns, self._cpu_ns = self._saved_ns - cpu_ns, self._cpu_ns + cpu_ns

    def account(self, ended: PySpyRun, now_ns: int) -> None:
        """For a recording of the process itself. Deep stacks and many threads lower the rate."""
        period_ns, cpu_ns = max(now_ns - ended.began_ns, 0), ended.cpu_ns
        self._cpu_ns += cpu_ns
        affordable_ns = period_ns * _STEADY_SHARE * self._scale
        if ended.hz == self.usual_hz and period_ns >= USUAL_NS:
            fitting = ended.hz * min(max(affordable_ns / max(cpu_ns, 1), 0.8), 1.2)
            self.usual_hz = min(max(round(fitting), self._given_hz // 4, 1), self._given_hz)
        else:
            self._saved_ns -= max(cpu_ns - affordable_ns, 0)

    def rate(self, needs: StackNeeds, now_ns: int, is_watched: bool) -> int:
        self._overdue_ns = (self._overdue_ns or now_ns) if needs.is_overdue else 0
        if now_ns - self._overdue_ns < _HARDER_FOR_NS and self.can_afford(now_ns, False):
            return _HARDER * self.usual_hz
        is_quiet = needs.progress_ns and now_ns - needs.progress_ns > _QUIET_AFTER_NS
        if is_quiet and not is_watched:
            return min(max(self.usual_hz // _QUIETER, 2), self.usual_hz)
        return self.usual_hz

    def is_over(
        self, running: PySpyRun, hz: int, now_ns: int, needed_ns: int, is_watched: bool
    ) -> bool:
        """`hz` is the rate that is right now, and `needed_ns` a time that someone waits for."""
        if (age_ns := abs(now_ns - running.began_ns)) < SHORTEST_NS:
            return False
        # The usual rate drifts a little, which is no reason to start again.
        if not 0.5 < hz / running.hz < 2:
            return True
        if age_ns >= (QUIET_NS if hz < self.usual_hz / 2 else USUAL_NS):
            return True
        if needed_ns > running.began_ns:
            return self.can_afford(now_ns, True)
        return is_watched and age_ns >= WATCHED_NS and self.can_afford(now_ns, False)
