"""What a viewer is shown of the time before the agent's memory. The store is read off the loop."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

import trio

from ...stream.model.errors import KinestreamError, describe
from ...stream.model.process import Process
from ...stream.model.rows import Period
from ...stream.recording.excerpts import Excerpt
from .messages import Detail, HistoryMessage, ShownProcess, SummaryMessage
from .timeline.timeline import Timeline
from .timeline.track import Track
from .view_requests import Stretch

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
    """Its methods block, and are called one at a time. `living` have their keys already."""

    def history(self, at_ns: int | None, living: list[Process]) -> HistoryMessage | None: ...
    def load(self, asked: Stretch, instead_of: dict[int, int | None]) -> Loaded: ...
    def summary(self, asked: Stretch, is_wanted: Callable[[], bool]) -> SummaryMessage | None: ...
    def excerpts(self, period: Period, whole: set[int], living: list[Process]) -> list[Excerpt]: ...


class PastReader:
    """Shared by all viewers, so that they take one thread between them."""

    def __init__(self, open_past: Callable[[], Past], timeline: Timeline) -> None:
        self._past, self._timeline = functools.cache(open_past), timeline
        self._thread = trio.CapacityLimiter(1)

    async def _call(self, ask: Callable[[Past], T]) -> T:
        return await trio.to_thread.run_sync(
            lambda: ask(self._past()), abandon_on_cancel=True, limiter=self._thread
        )

    async def history(self, at_ns: int | None) -> HistoryMessage | None:
        living = [track.process for track in self._timeline.tracks.values()]
        return await self._call(lambda past: past.history(at_ns, living))

    async def load(self, asked: Stretch) -> Loaded:
        """A process that memory has in full is left to memory."""
        assert asked.start_ns is not None
        from_ns, to_ns = asked.start_ns, asked.start_ns + asked.span_ns
        instead_of: dict[int, int | None] = {}
        for track in self._timeline.shown():
            is_whole = track.first_ns <= from_ns and None not in track.batches(from_ns, to_ns)
            instead_of[track.process.key] = None if is_whole else track.first_ns
        return await self._call(lambda past: past.load(asked, instead_of))

    async def summary(self, asked: Stretch, is_wanted: Callable[[], bool]) -> SummaryMessage | None:
        return await self._call(lambda past: past.summary(asked, is_wanted))

    async def excerpts(self, period: Period, whole: set[int]) -> list[Excerpt]:
        living = [track.process for track in self._timeline.tracks.values()]
        return await self._call(lambda past: past.excerpts(period, whole, living))


class ViewerPast:
    """Keeps up with what one viewer looks at, and calls `on_news` when there is more to send."""

    def __init__(self, reader: PastReader, on_news: Callable[[], None]) -> None:
        self.loaded, self.problem = Loaded(), ""
        self.history: HistoryMessage | None = None
        self.summary: tuple[Stretch, SummaryMessage] | None = None
        self._reader, self._on_news = reader, on_news
        self._view: Stretch | None = None
        self._summarised: Stretch | None = None
        self._done_view: Stretch | None = None
        self._changed, self._history_due = trio.Event(), -math.inf

    @property
    def is_loading(self) -> bool:
        return self._view != self._done_view

    def look_at(self, view: Stretch | None, summarised: Stretch | None) -> None:
        self._view = view if view and view.start_ns is not None else None
        self._summarised = summarised if summarised and summarised.start_ns is not None else None
        if self._view and self._summarised:  # the panel's process comes first, on the screen or not
            keys = *(self._summarised.processes or ()), *(self._view.processes or ())
            self._view = replace(self._view, processes=tuple(dict.fromkeys(keys)))
        if self._view is None:
            self.loaded, self._done_view = Loaded(), None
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
                self.problem, self._done_view = describe(error), self._view
                self._history_due = trio.current_time() + HISTORY_SECONDS
                self._on_news()
            with trio.move_on_at(self._history_due):
                await self._changed.wait()

    def close(self) -> None:
        """Ends a long read that was begun for this viewer."""
        self.look_at(None, None)

    async def _catch_up(self) -> None:
        view, shown = self._view, self.history
        middle_ns = (view.start_ns or 0) + view.span_ns // 2 if view else None
        has_left = shown and middle_ns and not shown.from_ns <= middle_ns <= shown.to_ns
        if (has_left and self.is_loading) or trio.current_time() >= self._history_due:
            began = trio.current_time()
            self.history = await self._reader.history(middle_ns)
            took_s = trio.current_time() - began
            self._history_due = began + max(HISTORY_SECONDS, took_s / _HISTORY_SHARE)
            self._on_news()
        if view and view != self._done_view:
            loaded = await self._reader.load(view)
            if self._view:
                self.loaded, self._done_view = loaded, view
            self._on_news()
        asked = self._summarised
        if asked and not self.is_loading and self.has_summary_of(asked):
            if self.summary is None or self.summary[0] != asked:

                def is_wanted() -> bool:
                    return asked == self._summarised and not self.is_loading

                if found := await self._reader.summary(asked, is_wanted):
                    self.summary = asked, found
                    self._on_news()
