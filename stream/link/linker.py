"""Turns one process's shipments into batches."""

from ..model.batch import Batch, Shipment
from ..model.kinds import ALL_KINDS, Kind
from ..model.process import Process
from ..model.rows import NO_ROWS, Rows
from .correlator import Correlator
from .gpu_spans import GpuSpans
from .steps import Steps


class Linker:
    def __init__(self, process: Process) -> None:
        self.correlator = Correlator()
        self._steps = Steps(process)
        self._gpu_spans = GpuSpans()

    def feed(self, shipment: Shipment, kinds: frozenset[Kind] = ALL_KINDS) -> Batch:
        process, open_spans = shipment.process, shipment.open_spans
        others, calls, work = self.correlator.feed_apart(shipment)
        gpu_spans = steps = NO_ROWS
        if Kind.GPU_USER_ANNOTATION in kinds and process.origin.derives_spans:
            gpu_spans = self._gpu_spans.feed(work, shipment)
        if process.origin.derives_steps:
            steps = self._steps.feed(others, shipment.after_blindness)
        rows = Rows.concat([others, steps, calls, work, gpu_spans])
        # Filter last, since unwanted calls and ops still carry the links of wanted kernels.
        if kinds != ALL_KINDS:
            rows, open_spans = (part.where(part.is_kind(kinds)) for part in (rows, open_spans))
        return Batch(process, rows, shipment.clock_ns, open_spans, shipment.losses, shipment.final)
