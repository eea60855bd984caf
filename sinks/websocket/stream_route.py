"""The exact stream, for the clients of /ws. A slow one delays only itself."""

import fnmatch
import re
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import trio
from msgspec import Struct
from websockets.trio.server import ServerConnection

from ...stream.columns.memo import Memo
from ...stream.config.trace_ids import TraceIds
from ...stream.config.values import parse_kinds
from ...stream.model.batch import Batch
from ...stream.model.kinds import ALL_KINDS, Kind
from ...stream.model.losses import Ledger
from ...stream.model.process import Process
from ...stream.model.rows import Rows
from ...stream.runtime.control import Control
from ...stream.runtime.fanout import Outlet
from ...stream.runtime.history import History
from ...stream.runtime.status import Status
from ...stream.wire.websocket import VERSION, Counts, Hello, activity_messages, gap_message, pack
from .connections import Clients
from .limits import MAX_OLD_HISTORIES, SEND_SECONDS

VIEWER_ROWS = 1 << 17
_STATUS_SECONDS = 1.0


@dataclass(frozen=True)
class Selection:
    """What a client has asked for in its URL."""

    kinds: frozenset[Kind] = ALL_KINDS
    pids: frozenset[int] = frozenset()
    name: str | None = None  # a shell pattern
    history: bool = False

    @staticmethod
    def parse(query: dict[str, list[str]]) -> "Selection":
        """Raises ValueError with the reason."""
        if unknown := query.keys() - {"kind", "pid", "name", "history", "token"}:
            raise ValueError(f"unknown parameter {min(unknown)!r}; use kind, pid, name or history")
        kinds, pids = ",".join(query.get("kind", [])), ",".join(query.get("pid", []))
        if not re.fullmatch(r"([0-9]{1,10}(,[0-9]{1,10})*)?", pids):
            raise ValueError(f"pid {pids!r} is not a list of process ids")
        name = query["name"][-1] if "name" in query else None
        if name is not None and len(name) > 256:
            raise ValueError("name is longer than 256 characters")
        try:
            wanted = parse_kinds(kinds) if kinds else ALL_KINDS
        except ValueError as error:
            raise ValueError(f"kind {kinds!r} {error}") from None
        history = query.get("history", ["0"])[-1] not in ("0", "false")
        return Selection(
            wanted, frozenset(int(pid) for pid in pids.split(",") if pid), name, history
        )


class _Header(Struct, tag="process"):
    key: int
    header: dict[str, Any]


class _HistoryEnd(Struct, tag="history_end"):
    forgotten_ns: int | None


class _Viewer:
    def __init__(self, selection: Selection, ledger: Ledger) -> None:
        self.outlet = Outlet("viewer", ledger, VIEWER_ROWS)
        self.earlier: deque[Batch] = deque()  # of the history, and not yet sent
        self.history_end = 0  # the number of the last of them
        self.selection = selection
        self._headers: WeakKeyDictionary[Process, object] = WeakKeyDictionary()
        self._matches = Memo[str, bool](
            lambda name: fnmatch.fnmatchcase(name, selection.name or ""), 4096
        )

    def introduce(self, process: Process) -> list[bytes]:
        """The process's trace header, if this viewer has not had it yet."""
        if self._headers.get(process) is process.header:
            return []
        self._headers[process] = process.header
        return [pack(_Header(process.key, process.header))]

    def skip_forgotten(self, history: History) -> None:
        """Free the batches that only this viewer still holds. It gets a gap for them."""
        while self.earlier and self.earlier[0].number and history.copy_of(self.earlier[0]) is None:
            if (selected := self.select(self.earlier.popleft())) is not None:
                self.outlet.offer(selected, sheds=True)

    def select(self, batch: Batch) -> Batch | None:
        selection = self.selection
        if selection.pids and batch.process.pid not in selection.pids:
            return None
        if selection.kinds == ALL_KINDS and selection.name is None:
            return batch
        return replace(
            batch, rows=self._filter(batch.rows), open_spans=self._filter(batch.open_spans)
        )

    def _filter(self, rows: Rows) -> Rows:
        rows = rows.where(rows.is_kind(self.selection.kinds))
        if self.selection.name is not None:
            rows = rows.where(self._matches.column(rows["name"], np.bool_))
        return rows


class StreamRoute:
    def __init__(self, history: History, status: Status, control: Control, ids: TraceIds) -> None:
        self._history, self._status, self._control, self._ids = history, status, control, ids
        self._viewers = Clients[_Viewer]()
        self._has_ended = False
        # Viewers without a filter share one batch object, and so one encoding.
        self._encoded: WeakKeyDictionary[Batch, list[bytes]] = WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self._viewers)

    def offer(self, batch: Batch) -> None:
        for viewer in self._viewers:
            # The history is ahead of this sink, so a new viewer may have had the batch already.
            is_new = not 0 < batch.number <= viewer.history_end
            if is_new and (selected := viewer.select(batch)) is not None:
                viewer.outlet.offer(selected)
        reading = sorted(
            (viewer for viewer in self._viewers if viewer.earlier),
            key=lambda viewer: viewer.history_end,
        )
        for viewer in reading[:-MAX_OLD_HISTORIES]:
            viewer.skip_forgotten(self._history)

    def finish(self) -> None:
        self._has_ended = True
        for viewer in self._viewers:
            viewer.outlet.finish()

    async def say_goodbye(self) -> None:
        """Wait while the viewers take what is queued for them, but not for one that has stalled."""
        delivered = None
        for _ in range(10):
            before, delivered = delivered, [viewer.outlet.delivered for viewer in self._viewers]
            if before == delivered:
                break
            await self._viewers.wait_until_gone()
        self._viewers.cut_off()

    async def serve(self, connection: ServerConnection, selection: Selection) -> None:
        viewer = _Viewer(selection, self._status.ledger)
        if selection.history:
            viewer.earlier.extend(self._history.batches())
            viewer.history_end = self._history.latest
        if self._has_ended:
            viewer.outlet.finish()
        await self._viewers.serve(viewer, connection, lambda: self._stream(connection, viewer))

    async def _stream(self, connection: ServerConnection, viewer: _Viewer) -> None:
        async def send(messages: Iterable[bytes]) -> None:
            for message in messages:
                with trio.fail_after(SEND_SECONDS):
                    await connection.send(message)

        forgotten_ns = self._history.forgotten_ns
        await send([self._greeting(), self._counts("status")])
        if viewer.selection.history:
            while viewer.earlier:
                if (selected := viewer.select(viewer.earlier.popleft())) is not None:
                    await send(viewer.introduce(selected.process))
                    await send([*map(gap_message, selected.losses), *activity_messages(selected)])
            await send([pack(_HistoryEnd(forgotten_ns))])
        status_due = trio.current_time() + _STATUS_SECONDS
        while True:
            batch = None
            with trio.move_on_at(status_due):
                if (batch := await anext(viewer.outlet, None)) is None:
                    break
            if batch is not None:
                await send([*viewer.introduce(batch.process), *self._messages(batch)])
            if trio.current_time() >= status_due:
                await send([self._counts("status")])
                status_due = trio.current_time() + _STATUS_SECONDS
        await send([*map(gap_message, viewer.outlet.untold_losses()), self._counts("end")])

    def _messages(self, batch: Batch) -> list[bytes]:
        messages = self._encoded.get(batch)
        if messages is None:
            messages = [*map(gap_message, batch.losses), *activity_messages(batch)]
            if len(self._viewers) > 1:
                self._encoded[batch] = messages
        return messages

    def _greeting(self) -> bytes:
        control = self._control
        hello = Hello(
            version=VERSION,
            **self._ids.ids(),
            live=self._status.live,
            paused=control.paused,
            sampled=control.has_collectors and control.standing.is_sampled,
            time_ns=time.time_ns(),
            control_socket=control.socket_path,
            kinds=[kind.label for kind in Kind],
        )
        return pack(hello)

    def _counts(self, message_type: str) -> bytes:
        status, totals = self._status, self._status.totals
        counts = totals.activities, totals.gpu_work, totals.linked, totals.unobserved
        paused, dropped = self._control.paused, status.ledger.listed()
        return pack(Counts(message_type, *counts, status.simulated, paused, dropped))
