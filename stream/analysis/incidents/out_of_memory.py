"""Tells that the GPU's memory has run out, from the mark that the job leaves."""

from collections.abc import Iterator

from ...model.frames import line_of
from ...model.incident import Incident
from ...model.kinds import Kind
from ...model.metadata import decode_metadata, whole
from ...model.rows import NO_TIME
from ...model.stacks import stack_in
from ..tables.sums import gather
from .base import Detector, News

_MARK = "CUDA out of memory"
_QUIET_NS = 10 * 10**9  # a job that searches for its batch size runs out many times in a row


class OutOfMemoryDetector(Detector):
    _told_ns = NO_TIME

    def check(self, news: News) -> Iterator[Incident]:
        marks = gather(news.parts, frozenset({Kind.INSTANT}), "name", "start_ns", "metadata")
        marks = marks.where(marks["name"] == _MARK)
        for at_ns, metadata in sorted(marks.tuples("start_ns", "metadata")):
            if abs(at_ns - self._told_ns) > _QUIET_NS:
                self._told_ns = at_ns
                yield _describe(at_ns, metadata)


def _describe(at_ns: int, metadata: bytes) -> Incident:
    values = decode_metadata(metadata)
    device, wanted, free = (whole(values, key) for key in ("device", "bytes", "free bytes"))
    text = (
        f"GPU {device} ran out of memory: {wanted / 1e6:,.0f} MB wanted, {free / 1e6:,.0f} MB free"
    )
    details = {"device": device, "bytes": wanted, "free_bytes": free}
    incident = Incident("out_of_memory", at_ns, at_ns, text, details)
    if stack := stack_in(values):
        return incident.extended(f"; at {line_of(stack).in_words}", line=line_of(stack).as_data())
    return incident
