"""Collects the events of one Chrome trace, from any producer."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from operator import attrgetter
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import UNSET

from ...stream.model.incident import INCIDENT_EVENT, Incident
from ...stream.model.rows import NO_TIME
from ...stream.wire.nats.schema import Time
from .decoding import Event
from .index import Index, IndexBuilder
from .interpreter import EventInterpreter, as_columns
from .lanes import Lanes
from .spool import Spool
from .values import checked_metadata, column_of_nanoseconds, nanoseconds
from .whole_numbers import all_whole

MALFORMED = "malformed_event"
_FLOWS = "f", "s", "t"
# The trace writer draws these again, from the links.
_REDRAWN_FLOWS = ("ac2g", "async", "async_gpu", "async_cpu_to_gpu", "fwdbwd", "forward_backward")
_MAX_OPEN, _MAX_INCIDENTS = 1 << 16, 1 << 12


class _RecordedIncident(msgspec.Struct):
    type: Annotated[str, msgspec.Meta(max_length=64)]
    start_ns: Time
    end_ns: Time
    text: str
    details: dict[str, Any]


@dataclass
class Contents:
    """Of one process in one file. Times are as the file has them, without its base."""

    index: Index = field(default_factory=dict)
    lanes: Lanes = field(default_factory=Lanes)
    has_steps: bool = False
    has_optimizer: bool = False
    incidents: list[Incident] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)

    def __len__(self) -> int:
        return len(self.index["kind"])


class EventReader:
    """`for_answers` leaves out the arguments that only a copy of the events would need."""

    def __init__(self, spool: Spool, for_answers: bool = False) -> None:
        self.contents = Contents()
        self._spool, self._index = spool, IndexBuilder()
        self._interpreter = EventInterpreter(self.contents.lanes, spool, for_answers)
        self._begun: defaultdict[tuple[int, int], list[dict[str, Any]]] = defaultdict(list)
        self._rows: list[tuple[bytes, Any, Any]] = []  # each packed, with its time and duration

    def read(self, events: list[Any]) -> None:
        """It takes the events apart."""
        if not events or not isinstance(events[0], Event):
            self._read_each(events)
            return
        spans, others = [], []
        for event in events:
            if event.ph == "X" and event.id is event.s is event.bp is UNSET:
                spans.append(event)
            elif not (event.cat in _REDRAWN_FLOWS and event.ph in _FLOWS):
                others.append(event.as_dict())
        self._read_each([event for event in others if event["ph"] == "M"])
        times, durations = ([*map(attrgetter(key), spans)] for key in ("ts", "dur"))
        self._index_rows(self._interpreter.columns_of(spans), times, durations)
        self._read_each([event for event in others if event["ph"] != "M"])

    def _read_each(self, events: list[Any]) -> None:
        skipped = self.contents.skipped
        for event in events:
            phase = event.get("ph") if type(event) is dict else None
            if phase == "X":
                self._add(event, event.get("dur") or 0)
            elif phase in _FLOWS:
                if event.get("cat") not in _REDRAWN_FLOWS:
                    skipped["flow_event"] += 1
            elif phase == "M" and event.get("name") == INCIDENT_EVENT:
                self._incident(event)
            elif phase == "M":
                self.contents.lanes.name(event)
            elif phase in ("B", "E"):
                self._pair(event)
            elif isinstance(phase, str):
                self._add(event, 0)
            elif event != {}:  # XLA ends its list with one
                skipped[MALFORMED] += 1
        if self._rows:
            (packed, times, durations), self._rows = zip(*self._rows, strict=True), []
            self._index_rows(as_columns(packed), times, durations)

    def finish(self) -> Contents:
        unfinished = []
        for event in (event for begun in self._begun.values() for event in begun):
            args = event.get("args")
            marked = (args if isinstance(args, dict) else {}) | {"unfinished": True}
            unfinished.append(event | {"ph": "i", "s": "t", "args": marked})
        self._read_each(unfinished)
        self.contents.has_steps = self._interpreter.has_steps
        self.contents.has_optimizer = self._interpreter.has_optimizer
        self._spool.flush()
        self.contents.index = self._index.finish()
        return self.contents

    def _add(self, event: dict[str, Any], duration: Any) -> None:
        self._rows.append((self._interpreter.packed_row_of(event), event.get("ts"), duration))

    def _index_rows(self, rows: Index, times: Sequence[Any], durations: Sequence[Any]) -> None:
        starts, lengths = column_of_nanoseconds(times), column_of_nanoseconds(durations)
        rows |= {"start_ns": starts, "end_ns": starts + np.maximum(lengths, 0)}
        if not (has_time := (starts != NO_TIME) & (lengths != NO_TIME)).all():
            self.contents.skipped[MALFORMED] += int((~has_time).sum())
            rows = {name: values[has_time] for name, values in rows.items()}
        self._index.add(rows)

    def _incident(self, event: dict[str, Any]) -> None:
        try:
            args = dict(event["args"])
            members = checked_metadata(args if type(args["start_ns"]) is int else all_whole(args))
            said = msgspec.json.decode(b"{%b}" % members, type=_RecordedIncident)
        except (KeyError, TypeError, ValueError, msgspec.DecodeError):
            self.contents.skipped[MALFORMED] += 1
            return
        if len(self.contents.incidents) < _MAX_INCIDENTS:
            self.contents.incidents.append(Incident(*msgspec.structs.astuple(said)))

    def _pair(self, event: dict[str, Any]) -> None:
        time_ns, begun = nanoseconds(event.get("ts")), self._begun[self.contents.lanes.of(event)]
        if time_ns == NO_TIME or (event["ph"] == "B" and len(begun) >= _MAX_OPEN):
            self.contents.skipped[MALFORMED] += 1
        elif event["ph"] == "B":
            begun.append(event)
        elif begun:
            begin, args = begun.pop(), event.get("args")
            if isinstance(args, dict) and isinstance(begin.setdefault("args", {}), dict):
                begin["args"] = args | begin["args"]
            self._add(begin, Decimal(time_ns - nanoseconds(begin["ts"])) / 1000)
        else:
            self.contents.skipped["end_without_begin"] += 1
