"""Which incidents are too many to post."""

from collections import deque

from ...stream.analysis.incidents.policy import policy_of
from ...stream.columns.recent import Recent

WINDOW_SECONDS = 600.0
# Of one type and one job in that time.
MOST, MOST_RECURRING = 10, 3
JOBS_AT_FULL_RATE = 5


class RateLimit:
    """Each type has its own allowance, so a flood of one takes nothing from another."""

    def __init__(self) -> None:
        self._passed = Recent[tuple[str, str | None], deque[float]](1024)

    def allows(self, incident_type: str, job: str, now_s: float) -> bool:
        most = MOST_RECURRING if policy_of(incident_type).recurs else MOST
        limits = {(incident_type, job): most, (incident_type, None): most * JOBS_AT_FULL_RATE}
        windows = {key: self._passed.get(key, deque(maxlen=limits[key])) for key in limits}
        for times in windows.values():
            if len(times) == times.maxlen and now_s - times[0] < WINDOW_SECONDS:
                return False
        for key, times in windows.items():
            times.append(now_s)
            self._passed[key] = times
        return True
