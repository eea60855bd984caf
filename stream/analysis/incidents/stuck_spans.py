"""Finds annotations that stay open while others of their name end quickly."""

from typing import Any

import numpy as np

from ...columns.memo import of_distinct
from ...link.turns import turns_in
from ...model.catalog import SUSPENDED_FIELD
from ...model.frames import line_of
from ...model.metadata import decode_metadata, whole
from ...model.rows import NO_ROWS, NO_TIME, Rows
from ...model.text import duration_text
from .base import Context
from .slow.span_places import describe_span, place_of
from .slow.span_times import Span

_FACTOR = 2  # times what makes a span slow
_MOST_JUDGED = 16
_SUSPENDED = SUSPENDED_FIELD.encode()


def _suspended_ns(members: bytes) -> int:
    return whole(decode_metadata(members), SUSPENDED_FIELD) if _SUSPENDED in members else 0


class StuckSpans:
    def __init__(self, context: Context) -> None:
        self.overdue: list[Span] = []  # the oldest first
        self.current: Span | None = None  # the latest that has been told
        self._times, self._stacks = context.span_times, context.stacks
        self._limit_ns = context.hang_ns
        self._late: list[Span] = []
        self._turns = NO_ROWS  # that are going on
        self._others = 0

    def see(self, open_spans: Rows, ignored_tid: int) -> None:
        self._turns = turns_in(open_spans)
        if len(open_spans):  # a generator is not late for the time in which nobody asked it
            suspended = of_distinct(open_spans.held("metadata"), _suspended_ns, np.int64)
            open_spans = open_spans.replace(start_ns=open_spans["start_ns"] + suspended)
        overdue = self._times.overdue(open_spans)
        late = self._times.overdue(open_spans, _FACTOR) if overdue else []
        self.overdue = [span for span in overdue if span.tid != ignored_tid]
        self._late = [span for span in late if span.tid != ignored_tid]

    def find(self, watched_ns: int) -> Span | None:
        """`watched_ns` is for how long the process has been watched without a break."""
        stuck = [span for span in self._late if min(span.duration_ns, watched_ns) >= self._limit_ns]
        told_ns = self.current.start_ns if self.current else NO_TIME
        later = [span for span in stuck if self.is_news(span)]
        known = [span for span in stuck if span.start_ns >= told_ns]
        for span in (*later[:_MOST_JUDGED], *known[:_MOST_JUDGED], *stuck[:_MOST_JUDGED]):
            if not self._times.is_lull(span, place_of(span, self._stacks).stack):
                alike = [
                    other for other in stuck if other.tid != span.tid or other.name == span.name
                ]
                self._others = len(alike) - 1
                return span
        return None

    def is_news(self, span: Span) -> bool:
        """Not if it got stuck along with the span that has been told, but if it came well after."""
        return not self.current or span.start_ns > self.current.start_ns + self._limit_ns

    def describe(self, span: Span) -> tuple[str, dict[str, Any]]:
        """The details have a `line` only if the thread's own stack would mislead."""
        name, details = describe_span(span)
        text = f"{name} has not ended, though others take {duration_text(span.usual_ns)}"
        if self._others:
            text += f", and nor have {self._others:,} more"
        place = place_of(span, self._stacks, turns=self._turns)
        if place.awaits or place.tid != span.tid:
            who = "its task is waiting" if place.awaits else "its work in another thread is"
            text += f"; {who} at {line_of(place.stack).in_words}"
            details["line"] = line_of(place.stack).as_data()
        return text, details
