"""Completes synchronisation records, for which CUPTI names a context and an event but no device."""

import bisect

import numpy as np

from ...stream.columns.memo import Memo
from ...stream.columns.table import Array
from ...stream.model.metadata import decode_metadata, encode_metadata
from ...stream.model.rows import NO_ROWS, Rows

MAX_EVENTS = 4096
MAX_WAITING = 4096
_RECORDS_KEPT = 32  # of one event, from earlier shipments
_ALL_STREAMS = 0xFFFFFFFF
_ON_AN_EVENT = ("Event Sync", "Stream Wait Event")


class Syncs:
    def __init__(self) -> None:
        self.device_of_context: dict[int, int] = {}
        self._events: dict[int, list[tuple[int, int]]] = {}  # its (correlation, stream) records
        self._latest: set[int] = set()  # the events that keep all records of the last shipment
        self._waiting = NO_ROWS  # here `id` is the event's
        self._decoded = Memo(decode_metadata)

    def note_events(self, events: Array, correlations: Array, streams: Array) -> None:
        # Events are reused, and the record that a wait refers to need not be the latest.
        for event in self._latest & self._events.keys():
            del self._events[event][:-_RECORDS_KEPT]
        self._latest = set(events.tolist())
        for event, correlation, stream in np.column_stack((events, correlations, streams)).tolist():
            known = self._events.pop(event, [])
            bisect.insort(known, (correlation, stream))
            self._events[event] = known
            if len(self._events) > MAX_EVENTS:
                del self._events[next(iter(self._events))]

    def complete(self, syncs: Rows, buffers_done: int) -> Rows:
        """Return those whose event's record, which may be in an earlier buffer, must have come."""
        syncs = Rows.concat([self._waiting, syncs])
        if not len(syncs):
            return NO_ROWS
        certain = syncs["buffer"] < buffers_done
        ready = certain.copy()
        ready[(~ready).nonzero()[0][:-MAX_WAITING]] = True
        self._waiting, syncs = syncs.where(~ready), syncs.where(ready)
        if not len(syncs):
            return NO_ROWS
        streams = np.where(syncs["tid"] == _ALL_STREAMS, -1, syncs["tid"])
        columns = syncs["metadata"], streams, syncs["id"], syncs["correlation"], certain[ready]
        described = [self._describe(*row) for row in zip(*map(list, columns), strict=True)]
        devices, metadata = zip(*described, strict=True)
        return syncs.without("id").replace(
            tid=streams, device=np.array(devices, np.int16), metadata=np.array(metadata, object)
        )

    def _describe(
        self, members: bytes, stream: int, event: int, correlation: int, certain: bool
    ) -> tuple[int, bytes]:
        values = dict(self._decoded[members])
        device = self.device_of_context.get(values.get("context", 0), 0)
        values |= {"stream": int(stream), "device": device}
        if values.get("cuda_sync_kind") in _ON_AN_EVENT:
            known = self._events.get(event, [])
            before = bisect.bisect_left(known, (correlation,))
            recorded, on_stream = known[before - 1] if before and certain else (-1, -1)
            values |= {
                "wait_on_stream": on_stream,
                "wait_on_cuda_event_record_corr_id": recorded,
                "wait_on_cuda_event_id": int(event),
            }
        return device, encode_metadata(values)
