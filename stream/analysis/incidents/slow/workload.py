"""How much work each thread has asked for lately, which is a request's size if it states none."""

from collections import deque
from functools import cached_property

import numpy as np

from ....columns.intervals import groups
from ....columns.memo import Memo
from ....columns.table import Array
from ....model.kinds import Kind
from ....model.metadata import decode_metadata, whole
from ....model.rows import NO_TIME, Rows
from ....model.tally import sum_by
from ...tables.sums import Sums

WORK_TIME, OPS = "its time on the GPU, or with none in ops", "its ops"
# The last two are those of the spans inside it, such as `generate`.
AMOUNTS = ("its launches", WORK_TIME, OPS, "its prompt_tokens", "its new_tokens")
ANY_THREAD = -1
_MOST_ROWS, _MOST_BLOCKS = 1 << 18, 1024


def _tokens_in(members: bytes) -> tuple[int, int]:
    values = decode_metadata(members) if b'_tokens"' in members else {}
    return whole(values, "prompt_tokens"), whole(values, "new_tokens")


_tokens = Memo(_tokens_in, limit=1024)


class _Block:
    """One digest's. Nothing is worked out unless a span asks for it."""

    def __init__(self, sums: Sums, counts_ops: bool) -> None:
        work, is_op = sums.work, (sums.spans["kind"] == Kind.CPU_OP.value) & counts_ops
        ops = sums.spans.pick(is_op, "start_ns", "end_ns", "tid")
        is_sized = sums.annotations["metadata"] != b""
        spans = sums.annotations.pick(is_sized, "start_ns", "tid", "metadata")
        # Copies, since a slice would keep its whole batch alive.
        self.times = np.concatenate([work["launch_ns"], ops["start_ns"], spans["start_ns"]])
        self._tids = np.concatenate([work["launch_tid"], ops["tid"], spans["tid"]])
        self._durations = [own["end_ns"] - own["start_ns"] for own in (work, ops)]
        self._metadata = spans["metadata"].tolist()
        self.period = (self.times.min(), self.times.max()) if len(self.times) else (0, 0)

    @cached_property
    def by_thread(self) -> dict[int, tuple[Array, Array]]:
        """Times in order, and the sums of the amounts before each."""
        work, ops = map(len, self._durations)
        amounts = np.zeros((len(self.times), len(AMOUNTS)), np.int64)
        amounts[:work, 0], amounts[work : work + ops, 2] = 1, 1
        amounts[: work + ops, 1] = np.concatenate(self._durations)
        if self._metadata:
            amounts[work + ops :, 3:] = [*map(_tokens.__getitem__, self._metadata)]
        order, found = self.times.argsort(kind="stable"), {}
        for tid, at in [*groups(self._tids.take(order)), (ANY_THREAD, np.arange(len(order)))]:
            sums = np.zeros((len(at) + 1, len(AMOUNTS)), np.int64)
            amounts.take(own := order.take(at), axis=0).cumsum(axis=0, out=sums[1:])
            found[tid] = self.times.take(own), sums
        return found


class Workload:
    def __init__(self) -> None:
        self._blocks: deque[_Block] = deque()
        self._forgotten_ns = NO_TIME
        self._counts_ops = True  # while all are observed, and there is no GPU work to count

    def add(self, sums: Sums, is_observed: bool) -> None:
        self._counts_ops &= is_observed and not len(sums.work)
        if len((block := _Block(sums, self._counts_ops)).times):
            self._blocks.append(block)
        rows = sum(len(block.times) for block in self._blocks)
        while len(self._blocks) > 1 and (rows > _MOST_ROWS or len(self._blocks) > _MOST_BLOCKS):
            rows -= len(self._blocks[0].times)
            self._forget_oldest()

    def forget(self, until_ns: int) -> None:
        while self._blocks and self._blocks[0].period[1] < until_ns:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        self._forgotten_ns = int(self._blocks.popleft().period[1])

    def in_periods(self, periods: Rows, count: int) -> list[dict[str, float]]:
        """For each of `count` owners, which the periods name by `id`, the amounts that it has."""
        totals = np.zeros((count, len(AMOUNTS)), np.int64)
        starts, ends = periods["start_ns"], periods["end_ns"]
        for tid, at in groups(periods["tid"]):
            edges = starts.take(at), ends.take(at)
            first_ns, last_ns = edges[0].min(), edges[1].max()
            for block in self._blocks:
                is_near = block.period[0] < last_ns and block.period[1] >= first_ns
                if is_near and tid in block.by_thread:
                    moments, sums = block.by_thread[tid]
                    before, until = (sums[moments.searchsorted(own)] for own in edges)
                    np.add.at(totals, periods["id"].take(at), until - before)
        # What has been forgotten is taken to have been like the rest.
        known = np.maximum(ends - np.maximum(starts, self._forgotten_ns), 0)
        times = [sum_by(periods["id"], own, count) + 1 for own in (ends - starts, known)]
        scaled = (totals * (times[0] / times[1])[:, np.newaxis]).tolist()
        found = [dict(zip(AMOUNTS, own, strict=True)) for own in scaled]
        for own in () if self._counts_ops else found:
            del own[OPS]
        return found
