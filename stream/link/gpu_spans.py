"""Derives `gpu_user_annotation` spans: an annotation as seen from each stream that it fed."""

import numpy as np

from ..columns.intervals import groups
from ..columns.table import Array
from ..model.batch import Shipment
from ..model.kinds import GPU_WORK, Kind
from ..model.rows import FOREVER, NO_ROWS, NO_TIME, Rows
from .correlator import WAIT_NS

MAX_GROWING = 1 << 14
_KEPT = ("pid", "device", "tid", "annotation_id", "annotation", "start_ns", "end_ns")


class GpuSpans:
    """Grows one span per annotation and stream, from its first GPU work to its last.

    A span is finished when its annotation has closed and the stream has moved on to work that was
    launched later, or has shown nothing of it for `wait_ns`.
    """

    def __init__(self, wait_ns: int = WAIT_NS) -> None:
        self._wait_ns = wait_ns
        # Here `launch_ns` is a time by which the annotation had closed, or FOREVER.
        self._growing = NO_ROWS

    def feed(self, linked: Rows, shipment: Shipment) -> Rows:
        work = NO_ROWS
        if "launch_annotation" in linked.columns:  # a graph's work has that of its capture
            own = linked["launch_annotation"]
            linked = linked.replace(annotation=np.where(own == "", linked["annotation"], own))
        if "launch_ns" in linked.columns:
            work = linked.only(*_KEPT, "launch_ns").where(linked.is_kind(GPU_WORK))
        inside = work.where(work["annotation_id"] != 0)
        if len(inside):
            inside = inside.replace(
                launch_ns=np.full(len(inside), FOREVER),
                deadline_ns=np.full(len(inside), shipment.steady_ns + self._wait_ns),
            )
            self._growing = _merge(Rows.concat([self._growing, inside]))
        spans = self._growing
        if not len(spans):
            return NO_ROWS
        if shipment.watermark_ns is not None:
            is_open = np.isin(spans["annotation_id"], shipment.open_spans["id"])
            closed_ns = np.minimum(spans["launch_ns"], shipment.watermark_ns - 1)
            spans = spans.replace(launch_ns=np.where(is_open, FOREVER, closed_ns))
        idle = (spans["deadline_ns"] <= shipment.steady_ns) & (spans["launch_ns"] < FOREVER)
        done = idle | (_latest_launch(spans, work) > spans["launch_ns"]) | shipment.final
        done[(~done).nonzero()[0][:-MAX_GROWING]] = True
        self._growing = spans.where(~done)
        return _as_activities(spans.where(done))


def _streams(rows: Rows) -> Array:
    return np.asarray(rows["tid"] << 16 | rows["device"].astype(np.uint16))


def _merge(rows: Rows) -> Rows:
    streams = _streams(rows)
    order = np.lexsort((streams, rows["annotation_id"]))
    ids, streams = rows["annotation_id"].take(order), streams.take(order)
    firsts = np.append(0, ((ids[1:] != ids[:-1]) | (streams[1:] != streams[:-1])).nonzero()[0] + 1)
    return rows.take(order.take(firsts)).replace(
        start_ns=np.minimum.reduceat(rows["start_ns"].take(order), firsts),
        end_ns=np.maximum.reduceat(rows["end_ns"].take(order), firsts),
        deadline_ns=np.maximum.reduceat(rows["deadline_ns"].take(order), firsts),
    )


def _latest_launch(spans: Rows, work: Rows) -> Array:
    latest, streams = np.full(len(spans), NO_TIME), _streams(spans)
    for stream, rows in groups(_streams(work)):
        latest[streams == stream] = work["launch_ns"].take(rows).max()
    return latest


def _as_activities(spans: Rows) -> Rows:
    if not len(spans):
        return NO_ROWS
    return spans.only("pid", "device", "tid", "start_ns", "end_ns").replace(
        kind=np.full(len(spans), Kind.GPU_USER_ANNOTATION, np.uint8),
        name=spans["annotation"],
        id=spans["annotation_id"],
    )
