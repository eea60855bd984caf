"""The histogram of annotations, whose exemplars lead to the page."""

from bisect import bisect_left

import numpy as np

from ...stream.model.latencies import COARSE_NS, distributions, family_of
from ...stream.model.process import Process
from ...stream.model.tally import COUNT, NS, Tally
from .series import SeriesTable

_RECENT_NS = 60 * 10**9  # for so long, an exemplar gives way only to a longer span
_BOUNDS_NS, _WIDTH = COARSE_NS.tolist(), NS + len(COARSE_NS) + 2


class SpanHistograms:
    def __init__(self, table: SeriesTable) -> None:
        self._table = table
        # By the labels of a series, and by bucket: a duration, a start and a pid.
        self._longest: dict[str, dict[int, tuple[int, int, int]]] = {}

    def add(self, labels: str, process: Process, spans: Tally) -> None:
        found = [(family_of[name], buckets) for name, buckets in distributions(spans)]
        places = [[bisect_left(_BOUNDS_NS, bucket.upper_ns) for bucket in own] for _, own in found]
        rows = [[0] * _WIDTH for _ in found]
        for row, (_, buckets), own in zip(rows, found, places, strict=True):
            for bucket, at in zip(buckets, own, strict=True):
                row[COUNT] += bucket.spans
                row[NS] += bucket.total_ns
                row[NS + 1 + at] += bucket.spans
        values = np.array(rows, np.int64).reshape(-1, _WIDTH)
        self._table.add(labels, Tally([name for name, _ in found], values))
        for (name, buckets), own in zip(found, places, strict=True):
            longest = self._longest.setdefault(self._table.labels_for(labels, name), {})
            for bucket, at in zip(buckets, own, strict=True):
                time_ns, start_ns, _ = longest.get(at, (0, 0, 0))
                if bucket.max_ns > time_ns or bucket.max_start_ns > start_ns + _RECENT_NS:
                    longest[at] = bucket.max_ns, bucket.max_start_ns, process.pid
        if len(self._longest) > 2 * len(series := self._table.all_labels()) + 16:
            self._longest = {text: self._longest[text] for text in series if text in self._longest}

    def exemplars(self) -> dict[tuple[str, int], str]:
        """The label's value is what the page's address takes after `#span=`."""
        return {
            (labels, at): f' # {{span_at="{start_ns}-{start_ns + time_ns}-{pid}"}} '
            f"{time_ns / 1e9} {(start_ns + time_ns) / 1e9:.3f}"
            for labels, own in self._longest.items()
            for at, (time_ns, start_ns, pid) in own.items()
        }
