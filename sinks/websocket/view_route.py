"""The route of the page and of other dashboards: each gets what its viewport can show.

Nothing is queued for a viewer. It is sent the present state whenever it can take more, so one that
stalls holds no memory, and misses nothing that the agent still has.
"""

import contextlib
import math
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import trio
from msgspec.structs import replace
from websockets.trio.server import ServerConnection

from ...stream.model.batch import Batch
from ...stream.results.encoding import encode
from . import limits
from .connections import Clients
from .limits import Allowance
from .messages import DetailMessage, RefusedMessage
from .past import Loaded, ViewerPast
from .timeline.track import Track
from .timeline.view_frames import Cursor, level_for
from .view_messages import FRAME_SECONDS, OVERVIEW_SECONDS, ViewMessages
from .view_requests import (
    History,
    Request,
    RequestError,
    Search,
    Select,
    Summary,
    View,
    parse_request,
)

MAX_VIEWS = 4  # on one connection
_TRACKS_A_FRAME = 64  # with more, as on a large hub, frames come less often
_SETTLED_NS = 60 * 10**9  # the answers for a stretch no longer change this long after it
# A message, or what makes one on a thread. That returns nothing if there is nothing to send.
_Message = bytes | Callable[[], Awaitable[bytes]]


class _Viewport:
    def __init__(self, view: View) -> None:
        self.view = view
        self.level = level_for(view.span_ns, view.pixels)
        self.cursors: dict[Track, Cursor] = {}
        self.latest: dict[Track, int] = {}  # the hash of each one's last frame
        self.due = -math.inf


class _Viewer:
    def __init__(self, source: ViewMessages, connection: ServerConnection) -> None:
        self.wake = trio.Event()
        self.is_done = False
        self._source = source
        self._connection = connection
        self._viewports: dict[str, _Viewport] = {}
        self._summary: Summary | None = None
        self._is_summarised = False
        self._questions: dict[type, Select | Search | RequestError] = {}  # the latest of each sort
        self._sent: dict[str, bytes] = {}
        self._past: ViewerPast | None = None
        self._bytes = Allowance(limits.VIEW_BYTES_PER_SECOND, limits.VIEW_BYTES_BURST)

    def hear(self, data: str | bytes, nursery: trio.Nursery) -> None:
        try:
            self._take(parse_request(data), nursery)
        except RequestError as error:
            self._questions[RequestError] = error.with_traceback(None)
        if self._past:
            main = next(iter(self._viewports.values()), None)
            self._past.look_at(main.view if main else None, self._summary)
        self.wake.set()

    def _take(self, request: Request, nursery: trio.Nursery) -> None:
        if isinstance(request, History):
            if self._source.past and not self._past:
                self._past = ViewerPast(self._source.past, lambda: self.wake.set())
                nursery.start_soon(self._past.run)
        elif isinstance(request, Summary):
            self._summary, self._is_summarised = request, False
            self._sent.pop("summary", None)
        elif not isinstance(request, View):
            self._questions[type(request)] = request
        elif request.id not in self._viewports and len(self._viewports) >= MAX_VIEWS:
            raise RequestError(f"a connection can have {MAX_VIEWS} views")
        else:
            before = self._viewports.get(request.id)
            viewport = self._viewports[request.id] = _Viewport(request)
            if before and replace(before.view, processes=request.processes) == request:
                viewport.cursors = before.cursors

    def close(self) -> None:
        if self._past:
            self._past.look_at(None, None)
        self._source.timeline.unpin(self)

    async def talk(self) -> None:
        await self._send(self._source.greeting())
        while True:
            self.wake, is_last = trio.Event(), self._source.has_ended
            messages = self._messages(is_last)
            while True:
                async with self._source.cpu.turn():
                    message = next(messages, None)
                if message is None:
                    break
                if made := message if isinstance(message, bytes) else await message():
                    await self._send(made)
            if self.is_done and is_last and not self.wake.is_set():
                return
            await self.wake.wait()

    async def _send(self, message: bytes) -> None:
        with trio.fail_after(limits.SEND_SECONDS):
            await self._connection.send(message, text=True)
        if debt_s := self._bytes.spend(len(message)):
            await trio.sleep(debt_s)

    def _messages(self, is_last: bool) -> Iterator[_Message]:
        source, past = self._source, self._past
        loaded = past.loaded if past else Loaded()
        if past:
            details = encode(DetailMessage([*loaded.details.values()]))
            for name, message in (past.messages | {"detail": details}).items():
                yield from self._if_new(name, message)
        for key in loaded.tracks.keys() & source.timeline.tracks.keys():
            loaded.tracks[key].take_open_spans(source.timeline.tracks[key])
        for name, message in source.overviews(self._summary, loaded).items():
            yield from self._if_new(name, message)
        while self._questions:
            question = self._questions.pop(next(iter(self._questions)))
            if isinstance(question, RequestError):
                yield encode(RefusedMessage(str(question)))
            else:
                yield partial(source.answer, question, loaded)
        for viewport in list(self._viewports.values()):
            is_main = viewport.view.id == next(iter(self._viewports))
            if is_last or trio.current_time() >= viewport.due or (is_main and loaded.tracks):
                yield from self._frames(viewport, loaded if is_main else Loaded())
        if (asked := self._summary) and past and past.has_summary_of(asked):
            self._is_summarised = False
            if asked in past.summary:
                yield from self._if_new("summary", past.summary[asked])
        elif asked and not self._is_summarised:
            self._is_summarised = source.timeline.now_ns - _SETTLED_NS > asked.period()[1]
            yield partial(self._new_summary, asked)

    async def _new_summary(self, asked: Summary) -> bytes:
        message = await self._source.summary(asked)
        # The user may have moved on meanwhile.
        return next(self._if_new("summary", message), b"") if asked == self._summary else b""

    def _if_new(self, name: str, message: bytes) -> Iterator[bytes]:
        if self._sent.get(name) != message:
            self._sent[name] = message
            yield message

    def _frames(self, viewport: _Viewport, loaded: Loaded) -> Iterator[_Message]:
        source, view = self._source, viewport.view
        # Until a cell has gone by, a new frame would look the same.
        wait_s = min(2**viewport.level / 1e9, OVERVIEW_SECONDS) - FRAME_SECONDS
        viewport.due = trio.current_time() + wait_s
        bounds, tracks = view.period(source.timeline.now_ns), source.tracks(view.processes, loaded)
        if view.id == next(iter(self._viewports)):
            if view.start_ns is None:
                source.timeline.unpin(self)
            elif not viewport.cursors:
                source.timeline.pin(self, *bounds)
        known = viewport.cursors
        viewport.cursors = {track: known.get(track) or Cursor(viewport.level) for track in tracks}
        viewport.latest = {track: viewport.latest.get(track, 0) for track in tracks}
        for track, cursor in viewport.cursors.items():
            if self._viewports[view.id] is not viewport:  # the user has moved on
                return
            if track.process.key in loaded.tracks and self._past and self._past.is_loading:
                continue  # it is of the stretch before
            if (view.match or view.table) and cursor.version is None:
                yield partial(source.first_frame_of_search, view, track, cursor, bounds)
                continue
            message = source.frame(view, track, cursor, bounds)
            if message and hash(message) != viewport.latest[track]:
                viewport.latest[track] = hash(message)
                yield message


class ViewRoute:
    def __init__(self, source: ViewMessages) -> None:
        self._source = source
        self._viewers = Clients[_Viewer]()
        self._news = trio.Event()

    def __len__(self) -> int:
        return len(self._viewers)

    def add(self, batch: Batch) -> None:
        self._source.timeline.add(batch)
        if self._viewers:
            self._news.set()

    def finish(self) -> None:
        self._source.has_ended = True
        if self._viewers:
            self._refresh(at_once=True)

    async def run(self) -> None:
        """Wakes the viewers when there is news. With none of them, it does nothing."""
        while True:
            with trio.move_on_after(OVERVIEW_SECONDS if self._viewers else math.inf):
                await self._news.wait()
            self._news = trio.Event()
            self._refresh(at_once=False)
            await trio.sleep(
                FRAME_SECONDS * max(len(self._source.timeline.tracks) / _TRACKS_A_FRAME, 1)
            )

    def _refresh(self, at_once: bool) -> None:
        self._source.refresh(at_once)
        for viewer in self._viewers:
            viewer.wake.set()

    async def say_goodbye(self) -> None:
        """Let each viewer have the final state, but do not wait for one that has stalled."""
        for viewer in self._viewers:
            viewer.is_done = True
        self._refresh(at_once=True)
        await self._viewers.wait_until_gone()
        self._viewers.cut_off()

    async def serve(self, connection: ServerConnection) -> None:
        self._source.refresh(at_once=not self._viewers)
        self._news.set()
        with contextlib.closing(_Viewer(self._source, connection)) as viewer:
            await self._viewers.serve(viewer, connection, viewer.talk, viewer.hear)
