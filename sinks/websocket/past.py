"""What a viewer is shown of the time before the agent's memory. The store is read off the loop."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import trio

from ...stream.model.errors import KinestreamError, describe
from ...stream.model.process import Process
from ...stream.model.rows import Period
from ...stream.recording.excerpts import Excerpt
from ...stream.results.encoding import encode
from ...stream.runtime.arrow_threads import on_arrow_thread
from .messages import Detail, HistoryMessage, RefusedMessage, ShownProcess, SummaryMessage
from .timeline.timeline import Timeline
from .timeline.track import Track
from .view_requests import Stretch, Summary

T = TypeVar("T")
HISTORY_SECONDS = 5.0  # between two looks at a store that is being written
_HISTORY_SHARE = 0.02  # of the time, at most, however long the run is


@dataclass
class Loaded:
    """One stretch of the store, in the finest detail that is left and can be shown."""

    listed: list[ShownProcess] = field(default_factory=list)  # every process of that time
    tracks: dict[int, Track] = field(default_factory=dict)  # of those that were asked for
    details: dict[int, Detail] = field(default_factory=dict)


class Past(Protocol):
    """Its methods block, and are called one at a time."""

    def meet(self, living: list[Process]) -> None: ...
    def history(self, at_ns: int | None) -> HistoryMessage | None: ...
    def load(self, asked: Stretch, instead_of: dict[int, int | None]) -> Loaded: ...
    def summary(self, asked: Summary, is_wanted: Callable[[], bool]) -> SummaryMessage | None: ...
    def excerpts(self, period: Period, whole: set[int]) -> list[Excerpt]: ...


class PastReader:
    """Shared by all viewers, so that they take one thread between them."""

    def __init__(self, open_past: Callable[[], Past], timeline: Timeline) -> None:
        self._past, self.timeline = functools.cache(open_past), timeline
        self._thread = trio.CapacityLimiter(1)

    async def ask(self, question: Callable[[Past], T]) -> T:
        living = [track.process for track in self.timeline.tracks.values()]

        def answer() -> T:
            self._past().meet(living)
            return question(self._past())

        return await on_arrow_thread(answer, limiter=self._thread)

    async def excerpts(self, period: Period, whole: set[int]) -> list[Excerpt]:
        return await self.ask(lambda past: past.excerpts(period, whole))


class ViewerPast:
    """Keeps up with what one viewer looks at, and calls `on_news` when there is more to send."""

    def __init__(self, reader: PastReader, on_news: Callable[[], None]) -> None:
        self.loaded = Loaded()
        self.messages: dict[str, bytes] = {}  # the history, and why the store cannot be read
        self.summary: dict[Summary, bytes] = {}  # only the latest
        self._reader, self._on_news = reader, on_news
        self._view: Stretch | None = None
        self._done_view: Stretch | None = None
        self._summarised: Summary | None = None
        self._run: Period | None = None  # that the history is about
        self._changed, self._history_due = trio.Event(), -math.inf

    @property
    def is_loading(self) -> bool:
        return self._view != self._done_view

    def look_at(self, view: Stretch | None, summarised: Summary | None) -> None:
        """At nothing, to end a long read that was begun for this viewer."""
        self._summarised = summarised if summarised and summarised.start_ns is not None else None
        if view and view.start_ns is not None:
            # The panel's process comes first, on the screen or not.
            first = self._summarised.processes if self._summarised else None
            keys = tuple(dict.fromkeys((*(first or ()), *(view.processes or ()))))
            self._view = Stretch(view.span_ns, start_ns=view.start_ns, processes=keys)
        else:
            self.loaded, self._view, self._done_view = Loaded(), None, None
        self._changed.set()

    def has_summary_of(self, asked: Stretch) -> bool:
        """Whether the store is to answer it."""
        return asked == self._summarised and any(
            key in self.loaded.tracks for key in asked.processes or ()
        )

    async def run(self) -> None:
        while True:
            self._changed = trio.Event()
            try:
                await self._catch_up()
            except (KinestreamError, OSError) as error:
                self.messages["refused"] = encode(RefusedMessage(describe(error)))
                self._done_view = self._view
                self._history_due = trio.current_time() + HISTORY_SECONDS
                self._on_news()
            with trio.move_on_at(self._history_due):
                await self._changed.wait()

    async def _catch_up(self) -> None:
        view, ask = self._view, self._reader.ask
        middle_ns = sum(view.period()) // 2 if view else None
        has_left = self._run and middle_ns and not self._run[0] <= middle_ns <= self._run[1]
        if (has_left and self.is_loading) or trio.current_time() >= self._history_due:
            began = trio.current_time()
            if history := await ask(lambda past: past.history(middle_ns)):
                self._run = history.from_ns, history.to_ns
                self.messages["history"] = encode(history)
            took_s = trio.current_time() - began
            self._history_due = began + max(HISTORY_SECONDS, took_s / _HISTORY_SHARE)
            self._on_news()
        if view and view != self._done_view:
            instead_of = self._reader.timeline.partly_held(*view.period())
            loaded = await ask(lambda past: past.load(view, instead_of))
            if self._view:
                self.loaded, self._done_view = loaded, view
            self._on_news()
        asked = self._summarised

        def is_wanted() -> bool:
            return asked == self._summarised and not self.is_loading

        if asked and is_wanted() and self.has_summary_of(asked) and asked not in self.summary:
            if found := await ask(lambda past: past.summary(asked, is_wanted)):
                self.summary = {asked: encode(found)}
                self._on_news()
