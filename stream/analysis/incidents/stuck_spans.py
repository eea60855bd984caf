"""Finds annotations that stay open while others of their name end quickly."""

from typing import Any

from ...model.frames import line_of
from ...model.rows import NO_TIME, Rows
from ...model.text import duration_text
from ..stacks.recent_stacks import RecentStacks
from .span_places import describe_span, place_of
from .span_times import Span, SpanTimes

_FACTOR = 2  # times what makes a span slow
_MOST_JUDGED = 16


class StuckSpans:
    def __init__(self, times: SpanTimes, stacks: RecentStacks, limit_ns: int) -> None:
        self.overdue: list[Span] = []  # the oldest first
        self.current: Span | None = None  # the latest that has been told
        self._times, self._stacks, self._limit_ns = times, stacks, limit_ns
        self._late: list[Span] = []
        self._others = 0

    def see(self, open_spans: Rows, ignored_tid: int) -> None:
        self.overdue = [one for one in self._times.overdue(open_spans) if one.tid != ignored_tid]
        late = {one.id for one in self._times.overdue(open_spans, _FACTOR)} if self.overdue else ()
        self._late = [one for one in self.overdue if one.id in late]

    def find(self, longest_ns: int) -> Span | None:
        """`longest_ns` is for how long the process has been watched without a break."""
        stuck = [one for one in self._late if min(one.duration_ns, longest_ns) >= self._limit_ns]
        # What got stuck along with the one that was told is no news. What came well after it is.
        told_ns = self.current.start_ns if self.current else NO_TIME
        later = [one for one in stuck if one.start_ns > told_ns + self._limit_ns]
        known = [one for one in stuck if one.start_ns >= told_ns]
        for span in (*later[:_MOST_JUDGED], *known[:_MOST_JUDGED], *stuck[:_MOST_JUDGED]):
            if not self._times.is_lull(span, place_of(span, self._stacks).stack):
                self._others = (
                    sum(one.tid != span.tid or one.name == span.name for one in stuck) - 1
                )
                return span
        return None

    def is_news(self, span: Span) -> bool:
        return not self.current or span.start_ns > self.current.start_ns + self._limit_ns

    def describe(self, span: Span) -> tuple[str, dict[str, Any]]:
        """The details have a `line` only if the thread's own stack would mislead."""
        name, details = describe_span(span)
        text = f"{name} has not ended, though others take {duration_text(span.usual_ns)}"
        text += f", and nor have {self._others:,} more" * bool(self._others)
        if (place := place_of(span, self._stacks)).awaits:
            text += f"; its task is waiting at {line_of(place.stack).in_words}"
            details["line"] = line_of(place.stack).as_data()
        return text, details
