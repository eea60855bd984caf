"""Turns one collector's raw shipments into columns. No I/O."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ...stream.columns.coded import Coded
from ...stream.columns.memo import Memo, of_distinct
from ...stream.columns.table import Array
from ...stream.link.correlator import Unwrapper
from ...stream.link.turns import TURN_CATEGORY, is_turn
from ...stream.model.batch import Shipment
from ...stream.model.kinds import ALL_KINDS, GPU_WORK, LINKED, Kind
from ...stream.model.losses import GPU_STOPPED, NO_END, UNCOUNTED, Loss
from ...stream.model.metadata import ASYNC_RANGE, decode_metadata, join_metadata, mark_unfinished
from ...stream.model.process import MAX_LANE_NAMES, Process
from ...stream.model.rows import COLUMNS, FOREVER, LATEST_NS, NO_ROWS, Rows, kind_table
from ...stream.model.sampling import LANE_NAMES, stretch_rows
from . import frames
from .graph_links import GraphLinks
from .syncs import Syncs
from .texts import TextType, describe_text

MAX_TEXT_BYTES = 16 << 20
# The NVTX ranges of NCCL and its like are shown, but are no annotations of the job's.
LIBRARY_CATEGORY = "library_range"
# CUPTI promises no order, and a record can be put in a buffer some time after its launch.
SETTLE_MARGIN_NS = 200_000_000

_KNOWN = kind_table(ALL_KINDS).copy()
_KNOWN[frames.EXTERNAL : frames.TIMING + 1] = _KNOWN[[frames.TURN, frames.NOTHING]] = True
_CORRELATED = kind_table(LINKED).copy()
_CORRELATED[[frames.EXTERNAL, frames.CUDA_EVENT]] = True
_ON_THE_CPU = kind_table(LINKED - GPU_WORK)
_TRANSFERS = kind_table(GPU_WORK - {Kind.KERNEL})
# The correlator takes rows apart like this, which is free if they come in this order.
_GROUPS = (kind_table(LINKED) * 2 + kind_table(GPU_WORK)).astype(np.uint8)
_PLACED = (TextType.KERNEL, TextType.MEMCPY, TextType.MEMSET)


class Decoder:
    def __init__(self, process: Process, warn: Callable[[str], None]) -> None:
        self.tids: dict[int, int] = {}  # by the ident that Python has for each thread
        self._process = process
        self._warn = warn
        self._names = COLUMNS["name"].filled(256)
        self._details = COLUMNS["metadata"].filled(256)
        self._text_bytes = 0
        self._graph_links = GraphLinks(warn)
        self._described = Memo(self._describe, limit=4096)
        self._unwrapper = Unwrapper()
        self._syncs = Syncs()
        self._open_spans: list[Rows] = []
        self._still_open = NO_ROWS
        self._suspended: list[Array] = []  # the ids of those whose generators are
        self._may_launch, self._timed_ops, self._spans_ns = False, (0, 0), 0
        self._clock_ns, self._watermark_ns = process.started_ns, 0
        self._has_told_gpu_end = False

    @property
    def heard_ns(self) -> int:
        return self._clock_ns

    def decode(self, raw: frames.RawShipment, steady_ns: int) -> Shipment:
        if not 0 <= raw.watermark_ns < LATEST_NS:
            raise frames.ProtocolError("its watermark is not a time")
        period = self._period_of_drops(raw)
        counts = dict(zip(frames.DROPS, raw.dropped, strict=True))
        self._may_launch |= bool(raw.flags & frames.GPU_ON)
        self._learn(raw.texts)
        rows = externals = NO_ROWS
        self._timed_ops, self._spans_ns = (0, 0), 0
        if len(raw.records):
            rows, externals = self._sort_out(raw.records, counts)
        complete, open_spans = bool(raw.flags & frames.COMPLETE), NO_ROWS
        if complete:
            open_spans, self._open_spans = Rows.concat(self._open_spans), []
            ends = np.maximum(open_spans["start_ns"], raw.watermark_ns)
            self._still_open = open_spans = open_spans.replace(end_ns=ends)
            if self._suspended:  # nothing is waiting for them, so they are no sign of a hang
                is_suspended = np.isin(open_spans["id"], np.concatenate(self._suspended))
                open_spans = open_spans.where(~is_suspended | is_turn(open_spans))
                self._suspended = []
            self._clock_ns = raw.watermark_ns
            self._process.gpu_lag_ns = max(raw.watermark_ns - (raw.oldest_buffer_ns or FOREVER), 0)
            rows = Rows.concat([rows, self._syncs.complete(NO_ROWS, raw.buffers_done)])
        elif len(self._still_open):
            spans = self._still_open
            # The other way round is far slower.
            ended = rows["id"][np.isin(rows["id"], spans["id"]) & ~is_turn(rows)]
            self._still_open = spans.where(~np.isin(spans["id"], ended))
        return Shipment(
            self._process,
            rows,
            externals,
            watermark_ns=raw.watermark_ns if complete else None,
            open_spans=open_spans,
            buffers_done=raw.buffers_done,
            clock_ns=self._clock_ns,
            steady_ns=steady_ns,
            may_launch=self._may_launch,
            is_crowded=bool(raw.flags & frames.CROWDED),
            timed_ops=self._timed_ops,
            spans_ns=self._spans_ns,
            settled_ns=self._clock_ns - self._process.gpu_lag_ns - SETTLE_MARGIN_NS,
            losses=(
                *(Loss(*why, count, *period) for why, count in counts.items() if count),
                *self._end_of_gpu_data(raw, period[0]),
            ),
        )

    def _period_of_drops(self, raw: frames.RawShipment) -> tuple[int, int]:
        """A later frame of a shipment counts what was dropped while the earlier ones waited."""
        is_later, self._watermark_ns = raw.watermark_ns == self._watermark_ns, raw.watermark_ns
        end_ns = max(time.time_ns(), raw.watermark_ns) if is_later else raw.watermark_ns
        return min(self._clock_ns - self._process.gpu_lag_ns, raw.watermark_ns), end_ns

    def _end_of_gpu_data(self, raw: frames.RawShipment, since_ns: int) -> tuple[Loss, ...]:
        """Once, if another tool has taken CUPTI from us."""
        is_off = self._process.gpu_status not in ("", "on")
        has_ended = is_off and self._may_launch and raw.flags & frames.COMPLETE
        if self._has_told_gpu_end or not has_ended:
            return ()
        self._has_told_gpu_end = True
        return (Loss("cupti", GPU_STOPPED, UNCOUNTED, since_ns, NO_END),)

    def skip(self, raw: frames.RawShipment, steady_ns: int) -> Shipment:
        """In place of a shipment that `decode` has failed on: only its losses."""
        self._learn(raw.texts)  # later shipments use them
        records = raw.records
        is_activity = (records["kind"] < frames.EXTERNAL) & (records["flags"] & frames.OPEN == 0)
        counts = dict(zip(frames.DROPS, raw.dropped, strict=True))
        counts["agent", "decode_failed"] = int(is_activity.sum())
        period = self._period_of_drops(raw)
        return Shipment(
            self._process,
            watermark_ns=None,
            buffers_done=0,
            clock_ns=self._clock_ns,
            steady_ns=steady_ns,
            may_launch=self._may_launch,
            after_blindness=True,
            losses=tuple(Loss(*why, count, *period) for why, count in counts.items() if count),
        )

    def finish(self, cut_short: int, steady_ns: int) -> Shipment:
        """The last shipment. Spans that the process never closed end where it was last seen."""
        spans = mark_unfinished(self._still_open)
        loss = Loss("collector", "job_died_mid_frame", cut_short, self._clock_ns, self._clock_ns)
        return Shipment(
            self._process,
            Rows.concat([spans, self._syncs.complete(NO_ROWS, FOREVER)]),
            clock_ns=self._clock_ns,
            steady_ns=steady_ns,
            may_launch=self._may_launch,
            losses=(loss,) if cut_short else (),
            final=True,
        )

    def _describe(self, text: tuple[int, bytes]) -> tuple[str, bytes]:
        name, metadata = describe_text(*text, self._warn)
        if text[0] in _PLACED and len(self._syncs.device_of_context) < 1024:
            place = decode_metadata(metadata)
            self._syncs.device_of_context[place["context"]] = place["device"] & 0x7FFF
        return name, metadata

    def _learn(self, texts: list[tuple[int, int, bytes]]) -> None:
        for text_id, text_type, content in texts:
            if text_id >= len(self._names):
                more = 2 * text_id - len(self._names)
                self._names = np.append(self._names, COLUMNS["name"].filled(more))
                self._details = np.append(self._details, COLUMNS["metadata"].filled(more))
            if text_id < frames.TEXT_IDS:
                self._text_bytes += len(content)
                if self._text_bytes > MAX_TEXT_BYTES:
                    raise frames.ProtocolError(f"its names take more than {MAX_TEXT_BYTES:,} bytes")
            self._names[text_id], self._details[text_id] = self._described[text_type, content]

    def _sort_out(self, records: Array, counts: dict[tuple[str, str], int]) -> tuple[Rows, Rows]:
        kinds = records["kind"].copy()
        if not _KNOWN.take(kinds).all():
            raise frames.ProtocolError("its shipment holds a record of an unknown kind")
        if max(records[text].max() for text in ("name", "detail", "link")) >= len(self._names):
            raise frames.ProtocolError("its shipment uses a name that it never sent")
        ids, correlated = records["id"].copy(), _CORRELATED.take(kinds).nonzero()[0]
        ids[correlated] = self._unwrapper.widen(ids.take(correlated) & 0xFFFFFFFF)

        for record in records.take((kinds == frames.THREAD_NAME).nonzero()[0]):
            name = self._names[record["name"]]
            self._process.name_thread(self._process.pid, int(record["tid"]), name)
            if len(self.tids) >= MAX_LANE_NAMES:
                self.tids.clear()
            self.tids[int(record["id"])] = int(record["tid"])
        timings = records.take((kinds == frames.TIMING).nonzero()[0])
        if 0 < (count := int(timings["id"].sum())) <= (time_ns := int(timings["value"].sum())):
            self._timed_ops = count, time_ns
        self._spans_ns = int(timings["start_ns"].sum())
        if len(at := (kinds == frames.CUDA_EVENT).nonzero()[0]):
            self._syncs.note_events(records["value"][at], ids[at], records["tid"][at])
        at = (kinds == frames.EXTERNAL).nonzero()[0]
        externals = Rows({"correlation": ids.take(at), "op_id": records["value"].take(at)})

        is_activity, is_open = kinds < frames.EXTERNAL, records["flags"] & frames.OPEN != 0
        has_begun = (records["start_ns"] > 0) & (records["start_ns"] < LATEST_NS)
        if len(at := (is_activity & is_open & has_begun).nonzero()[0]):
            self._open_spans = [*self._open_spans[-7:], self._rows(records.take(at), ids.take(at))]
            if len(at := at[records["flags"].take(at) & frames.SUSPENDED != 0]):
                self._suspended = [*self._suspended[-7:], ids.take(at)]
        closed = is_activity & ~is_open
        closed &= self._has_times(records, closed, counts)
        if len(at := (closed & (kinds == Kind.CUDA_SYNC.value)).nonzero()[0]):
            syncs = self._rows(records.take(at), ids.take(at)).replace(id=records["value"][at])
            overflow = self._syncs.complete(syncs, 0)
        else:
            overflow = NO_ROWS
        at = (closed & (kinds != Kind.CUDA_SYNC.value)).nonzero()[0]
        at = at.take(_GROUPS.take(kinds.take(at)).argsort(kind="stable"))
        stretches = self._stretches(records, kinds == frames.STRETCH)
        rows = self._rows(records.take(at), ids.take(at))
        return Rows.concat([stretches, rows, overflow]), externals

    def _stretches(self, records: Array, is_stretch: Array) -> Rows:
        if not is_stretch.any():
            return NO_ROWS
        records, process = records[is_stretch], self._process
        starts, ends, chances = records["start_ns"], records["end_ns"], records["value"]
        if not ((starts > 0) & (starts < ends) & (ends < LATEST_NS)).all():
            raise frames.ProtocolError("its shipment holds a stretch with no valid time")
        for tid, name in LANE_NAMES.items():
            process.name_thread(process.pid, tid, name)
        mid_step = records["flags"] & frames.MID_STEP != 0
        return stretch_rows(process.pid, starts, ends, chances / frames.ALWAYS, mid_step)

    def _has_times(
        self, records: Array, closed: Array, counts: dict[tuple[str, str], int]
    ) -> Array:
        starts, ends = records["start_ns"], records["end_ns"]
        good: Array = (starts > 0) & (ends >= starts) & (ends < LATEST_NS)
        if (closed & ~good).any():
            # The clock can be set back during a call, whose kernel still needs it for its link.
            is_timed = (ends > 0) & (ends < starts) & (starts < LATEST_NS)
            good |= is_timed & _ON_THE_CPU.take(records["kind"])
            bad = closed & ~good
            unfinished = int(np.count_nonzero(bad & (records["flags"] & frames.FORCED != 0)))
            counts["cupti", "unfinished_at_stop"] = unfinished
            counts["cupti", "invalid_time"] = int(bad.sum()) - unfinished
            if counts["cupti", "invalid_time"]:
                self._warn(
                    "CUPTI gave records with no valid time, often a sign that it has run out of "
                    "device memory; they are counted as dropped and left out of all durations"
                )
        return good

    def _rows(self, records: Array, ids: Array) -> Rows:
        kinds, values = records["kind"].copy(), records["value"]
        if (turns := kinds == frames.TURN).any():
            kinds[turns], ids = Kind.OTHER.value, np.where(turns, values, ids)
        columns: dict[str, Any] = {
            "kind": kinds,
            "name": Coded.of_ids(records["name"], self._names),
            "metadata": Coded.of_ids(records["detail"], self._details),
            "start_ns": records["start_ns"].copy(),
            "end_ns": np.maximum(records["start_ns"], records["end_ns"]),
            "pid": np.full(len(records), self._process.pid),
            "tid": records["tid"].astype(np.int64),
            "id": ids,
        }
        origins, linked = records["origin"].astype(np.int64), _CORRELATED.take(kinds)
        if (is_op := kinds == Kind.CPU_OP.value).any():
            columns["sequence"] = np.where(is_op, values, -1)
            columns["origin_tid"] = np.where(is_op, origins, 0)
        if (is_collective := records["flags"] & frames.COLLECTIVE != 0).any():
            columns["collective"] = is_collective
        # In the metadata, so that it still holds when a trace file is linked again.
        is_async = (records["flags"] & frames.DETACHED != 0) & (kinds == Kind.USER_ANNOTATION.value)
        if is_async.any():
            metadata = columns["metadata"] = self._details.take(records["detail"])
            metadata[is_async] = of_distinct(
                metadata[is_async], lambda own: join_metadata(own, ASYNC_RANGE), object
            )
        if linked.any():
            columns["id"] = np.where(linked, 0, ids)
            columns["correlation"] = np.where(linked, ids, -1)
            columns["buffer"] = origins
        if linked.any() or (kinds == Kind.COUNTER.value).any():
            columns["device"] = records["device"].copy()
        if (in_graph := records["flags"] & frames.IN_GRAPH != 0).any():
            numbers = records["id"] >> 32 & 0xFFFFFFFF
            columns["graph_node"] = np.where(in_graph, (origins & 0x7FFFFFFF) << 32 | numbers, 0)
        if records["link"].any():
            columns |= self._graph_links.columns(records["link"], self._names, Rows(columns))
        if (moved := _TRANSFERS.take(kinds)).any():
            duration_ns = np.maximum(columns["end_ns"] - columns["start_ns"], 1)
            columns["gb_per_s"] = np.where(moved, values / duration_ns, np.nan)
        if (of_library := records["flags"] & frames.LIBRARY != 0).any() or turns.any():
            categories = Rows(columns)["category"].copy()
            categories[turns] = TURN_CATEGORY
            categories[of_library], kinds[of_library] = LIBRARY_CATEGORY, Kind.OTHER.value
            columns["category"] = categories
        return Rows(columns)
