"""Turns one process's shipments into batches."""

from dataclasses import replace

from ..model.batch import Batch, Shipment
from ..model.kinds import ALL_KINDS, Kind
from ..model.process import Process
from ..model.rows import NO_ROWS, Rows
from ..model.sampling import is_stretch
from .correlator import Correlator
from .gpu_spans import GpuSpans
from .observation import Observation
from .steps import Steps


class Linker:
    def __init__(self, process: Process) -> None:
        self.correlator = Correlator()
        self.steps = Steps(process)
        self._observation = Observation()
        self._gpu_spans = GpuSpans()

    def feed(self, shipment: Shipment, kinds: frozenset[Kind] = ALL_KINDS) -> Batch:
        process, open_spans = shipment.process, shipment.open_spans
        if (marked := self._observation.mark(shipment.rows)) is not shipment.rows:
            shipment = replace(shipment, rows=marked)
        others, *linked = self.correlator.feed_apart(shipment)
        calls, work = map(self._observation.limit_links, linked)
        gpu_spans = steps = NO_ROWS
        if Kind.GPU_USER_ANNOTATION in kinds and process.origin.derives_spans:
            gpu_spans = self._gpu_spans.feed(work, shipment)
        if process.origin.derives_steps:
            blind, final = shipment.after_blindness, shipment.final
            others, steps = self.steps.feed(others, blind, open_spans, final)
        linked = [calls.coded(), work.without("launch_annotation").coded()]
        rows = Rows.concat([others, steps, *linked, gpu_spans])
        # Filter last, since unwanted calls and ops still carry the links of wanted kernels.
        if kinds != ALL_KINDS:
            rows = rows.where(rows.is_kind(kinds) | is_stretch(rows))
            open_spans = open_spans.where(open_spans.is_kind(kinds))
        return Batch(process, rows, shipment.clock_ns, open_spans, shipment.losses, shipment.final)
