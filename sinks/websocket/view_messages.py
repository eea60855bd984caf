"""Makes the messages of /view, each once for all the viewers that need it.

Summaries, searches and selections take long, so a thread makes them from a snapshot.
"""

from collections.abc import Callable, Hashable
from functools import partial

import msgspec
import trio

from ...stream.analysis.tables.declarations import ESTIMATES, LISTED
from ...stream.analysis.time.idle import CAUSES
from ...stream.config.trace_ids import TraceIds
from ...stream.model.kinds import Kind
from ...stream.model.rows import FOREVER, NO_TIME
from ...stream.recording.goodput import LOSSES
from ...stream.results.encoding import encode
from ...stream.runtime.control import Control
from ...stream.runtime.status import Status
from .limits import CpuShare
from .messages import HelloMessage, ListedTable, SelectionMessage
from .past import Loaded, PastReader
from .timeline import lookup, overview
from .timeline.matches import SEARCHABLE, Match
from .timeline.selections import EXACT_ROWS, summary_of
from .timeline.timeline import Timeline
from .timeline.track import Track
from .timeline.view_frames import Cursor, Cut, frame
from .track_snapshot import TrackSnapshot
from .view_requests import MAX_PROCESSES, Search, Select, Stretch, Summary, View

VERSION = 1
FRAME_SECONDS = 0.08
OVERVIEW_SECONDS = 1.0
_MOST_CACHED_BYTES, _MOST_SHARED = 8 << 20, 256


class ViewMessages:
    """With `is_only_past` there is no agent, and so no stream."""

    def __init__(
        self,
        timeline: Timeline,
        status: Status,
        control: Control,
        ids: TraceIds,
        past: PastReader | None = None,
        is_only_past: bool = False,
        writes_traces: bool = False,
    ) -> None:
        self.past, self._is_only_past = past, is_only_past
        self._writes_traces = writes_traces
        self._status, self._control, self._ids = status, control, ids
        self.timeline = timeline
        self.has_ended = False
        self.cpu = CpuShare()
        self._cost = overview.OwnCost()
        self._frames: dict[Hashable, tuple[bytes, int]] = {}
        self._frame_bytes = self._shown = 0
        self._overviews: dict[Hashable, bytes] = {}
        self._summaries: dict[Summary, bytes] = {}
        self._overviews_until = 0.0

    def refresh(self, at_once: bool = False) -> None:
        """Take in what has arrived."""
        self.timeline.flush()
        # The first of a process should not wait for the next second.
        known, self._shown = self._shown, len(self.timeline.tracks)
        at_once |= known != self._shown
        self._frames, self._frame_bytes = {}, 0
        if at_once or trio.current_time() >= self._overviews_until:
            self._overviews, self._overviews_until = {}, trio.current_time() + OVERVIEW_SECONDS
            self._summaries = {}

    def greeting(self) -> bytes:
        tables = [
            ListedTable(
                name, own.heading, own.tab or own.heading, name in ESTIMATES, name in SEARCHABLE
            )
            for name, own in LISTED.items()
        ]
        hello = HelloMessage(
            VERSION,
            live=self._status.live,
            trace_id=self._ids.trace_id,
            group_trace_id=self._ids.group_trace_id,
            has_store=bool(self.past),
            only_store=self._is_only_past,
            has_traces=self._writes_traces,
            kinds=[kind.label for kind in Kind],
            causes={name: cause.words for name, cause in CAUSES.items()},
            tables=tables,
            losses=LOSSES,
        )
        return encode(hello)

    def _shared(self, name: str, key: Hashable, make: Callable[[], msgspec.Struct]) -> bytes:
        if (name, key) not in self._overviews:
            if len(self._overviews) > _MOST_SHARED:
                self._overviews.clear()
            self._overviews[name, key] = encode(make())
        return self._overviews[name, key]

    def overviews(self, asked: Stretch | None, loaded: Loaded) -> dict[str, bytes]:
        status, timeline = self._status, self.timeline
        state = status, timeline, self._cost, self.has_ended, self._control.paused
        found = {
            "processes": self._shared("processes", None, lambda: overview.processes(timeline)),
            "status": self._shared("status", None, lambda: overview.describe_status(*state)),
            "incidents": self._shared("incidents", None, lambda: overview.incidents(status)),
        }
        if loaded.listed:
            found["processes"] = encode(overview.processes(timeline, loaded.listed))
        if asked and (tracks := self.tracks(asked.processes, loaded)):
            found["steps"] = self._shared("steps", tracks[0], lambda: overview.steps(tracks[0]))
        return found

    async def summary(self, asked: Summary) -> bytes:
        if known := self._summaries.get(asked):
            return known
        return await self.cpu.on_thread(partial(self._prepare_summary, asked))

    def _prepare_summary(self, asked: Summary) -> Callable[[], bytes]:
        # After a refresh this is no longer the cache, so a summary from before is not shared.
        summaries = self._summaries
        if known := summaries.get(asked):  # it was made for another viewer, while this one waited
            return lambda: known
        now_ns, tracks = self.timeline.now_ns, self.tracks(asked.processes, Loaded())
        period = (now_ns - asked.span_ns, now_ns) if asked.start_ns is None else asked.period()
        # Near the present it sums digests, since kernels come late.
        is_near = asked.start_ns is None and not all(track.has_ended for track in tracks)
        keys, most_rows = [track.process.key for track in tracks], 0 if is_near else EXACT_ROWS
        recording = self._status.recording.snapshot()

        def make() -> bytes:
            found = summary_of(recording, period, keys, most_rows, bool(asked.flame))
            message = encode(overview.describe_summary(found, period, asked.flame))
            if len(summaries) < _MOST_SHARED:
                summaries[asked] = message
            return message

        return make

    def tracks(self, keys: tuple[int, ...] | None, loaded: Loaded) -> list[Track]:
        if keys is None:
            shown = self.timeline.shown()
            return ([track for track in shown if not track.process.helper] or shown)[:MAX_PROCESSES]
        tracks = map((self.timeline.tracks | loaded.tracks).get, keys)
        return [track for track in tracks if track and track.version]

    def frame(self, view: View, track: Track, cursor: Cursor, bounds: tuple[int, int]) -> bytes:
        """Empty if there is no news."""
        if (cut := cursor.advance(track, *bounds, Match(view.match, view.table))) is None:
            return b""
        message, level = self._frame(track, cut)
        if level != cursor.level:
            cursor.level, cursor.version = level, None
            return self.frame(view, track, cursor, bounds)
        return _for_view(view, message)

    async def first_frame_of_search(
        self, view: View, track: Track, cursor: Cursor, bounds: tuple[int, int]
    ) -> bytes:
        """As `frame`. It looks at every activity in view, and later ones only at what is new."""

        def prepare() -> Callable[[], tuple[bytes, int]]:
            cut = cursor.advance(track, *bounds, Match(view.match, view.table))
            assert cut, "a cursor with no version always has news"
            return partial(_encoded_frame, TrackSnapshot(track), cut)

        while True:
            message, level = await self.cpu.on_thread(prepare)
            if level == cursor.level:
                return _for_view(view, message)
            cursor.level, cursor.version = level, None

    def _frame(self, track: Track, cut: Cut) -> tuple[bytes, int]:
        if (known := self._frames.get(key := (track, track.version, cut))) is None:
            known = _encoded_frame(track, cut)
            if self._frame_bytes < _MOST_CACHED_BYTES:
                self._frames[key] = known
                self._frame_bytes += len(known[0])
        return known

    async def answer(self, request: Select | Search, loaded: Loaded) -> bytes:
        if isinstance(request, Select):
            return await self.cpu.on_thread(partial(self._prepare_selection, request, loaded))
        return await self.cpu.on_thread(partial(self._prepare_search, request, loaded))

    def _prepare_selection(self, request: Select, loaded: Loaded) -> Callable[[], bytes]:
        place = request.place
        track = loaded.tracks.get(place.process) or self.timeline.tracks.get(place.process)
        if not track:
            return lambda: encode(SelectionMessage(place.shown, None))
        taken = TrackSnapshot(track)
        return lambda: encode(lookup.select(taken, place))

    def _prepare_search(self, request: Search, loaded: Loaded) -> Callable[[], bytes]:
        shown = {track.process.key: track for track in self.timeline.shown()} | loaded.tracks
        tracks, bounds = [*shown.values()], (NO_TIME, FOREVER)
        if request.span_ns:
            asked = Stretch(request.span_ns, start_ns=request.start_ns)
            tracks = self.tracks(request.processes, loaded)
            bounds = asked.period(self.timeline.now_ns)
        after = request.after.place if request.after else lookup.Place(NO_TIME, 0, 0, NO_TIME)
        taken, match = list[Track](map(TrackSnapshot, tracks)), Match(request.text, request.table)
        return lambda: encode(
            lookup.search(taken, match, after, request.backwards, bounds, request.lane)
        )


def _encoded_frame(track: Track, cut: Cut) -> tuple[bytes, int]:
    message, level = frame(track, cut)
    return encode(message), level


def _for_view(view: View, frame_message: bytes) -> bytes:
    return b'{"view":%b,%b' % (msgspec.json.encode(view.id), frame_message[1:])
