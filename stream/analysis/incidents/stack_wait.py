"""Holds candidates until their stacks have come, which is seconds after their activities."""

from collections.abc import Iterable

from ...model.frames import line_of
from ...model.incident import Incident
from ...model.rows import FOREVER
from ...model.text import duration_text
from ..stacks.recent_stacks import RecentStacks
from .base import Candidate, News

MAX_HELD = 1024  # any more are concluded with the stacks that there are
_LEAST_SHARE = 0.2  # of an incident's excess time, for a line to be named


class StackWait:
    def __init__(self) -> None:
        self._held: list[Candidate] = []

    @property
    def needed_ns(self) -> int:
        """The time up to which stacks are awaited, or 0."""
        return max((candidate.end_ns for candidate in self._held), default=0)

    @property
    def earliest_ns(self) -> int:
        return min((candidate.start_ns for candidate in self._held), default=FOREVER)

    def release(self, found: Iterable[Incident | Candidate], news: News) -> list[Incident]:
        """Takes what the detectors have found, and returns what can be told now."""
        candidates, self._held, incidents = self._held, [], []
        for item in found:
            if isinstance(item, Candidate):
                candidates.append(item)
            else:
                incidents.append(item)
        candidates.sort(key=lambda held: held.start_ns - (0 if held.in_order else held.end_ns))
        for candidate in candidates:
            if self._may_wait(candidate, news) and not candidate.is_ready(news):
                if candidate.is_held:
                    self._held.append(candidate)
            elif incident := candidate.conclude(news):
                incidents.append(incident)
        return sorted(incidents, key=lambda incident: incident.end_ns)

    def _may_wait(self, candidate: Candidate, news: News) -> bool:
        waited_ns = abs(news.digest.end_ns - candidate.end_ns)  # the clock can be set back
        has_room = len(self._held) < MAX_HELD
        return has_room and not news.is_final and waited_ns < candidate.patience_ns


def awaiting_line(incident: Incident, tid: int, stacks: RecentStacks) -> Candidate:
    """Has the incident told with the line of code on which that thread spent most of it."""
    start_ns, end_ns = incident.start_ns, incident.end_ns

    def conclude(_: News) -> Incident:
        stack, time_ns = stacks.busiest(tid, stacks.sampled_from_ns(tid, start_ns, end_ns), end_ns)
        return with_line(incident, stack, time_ns, end_ns - start_ns)

    return Candidate(start_ns, end_ns, lambda news: end_ns <= news.stacks_until_ns, conclude)


def with_line(incident: Incident, stack: str, time_ns: int, excess_ns: int) -> Incident:
    """Names the stack's line, if its `time_ns` explains enough of the excess."""
    if not stack or time_ns < _LEAST_SHARE * excess_ns:
        return incident
    line = line_of(stack)
    text = f"; {duration_text(time_ns)} in {line.in_words}"
    return incident.extended(text, line=line.as_data(), line_ns=time_ns)
