"""Running totals of a session, for its closing summary."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..analysis.ranks.collective_names import with_collectives_as_ops
from ..analysis.time.idle import UNOBSERVED
from ..columns.loops import group_rows
from ..columns.memo import factorize
from ..model.digest import CPU, Tables
from ..model.kinds import GPU_WORK, KIND_BY_LABEL, Kind
from ..model.rows import Rows
from ..model.sampling import NOT_OBSERVED, is_sampled
from ..model.tally import COUNT

MAX_PAIRS = 1 << 14
_HELD_ROWS = 1 << 14
_COLUMNS = "name", "op", "annotation", "metadata", "start_ns", "end_ns"


@dataclass
class KernelTotal:
    kernel: str
    op: str
    count: int = 0
    total_ns: int = 0


class Totals:
    def __init__(self) -> None:
        self._by_kind = np.zeros(len(Kind), np.int64)
        self.gpu_work = 0
        self.linked = 0  # GPU work with an op
        self.unobserved = 0  # GPU work whose op was not observed
        self._kernel_ns = 0
        self._held: list[Rows] = []  # kernels, since adding many at once costs far less
        self._pairs: dict[tuple[str, str], KernelTotal] = {}

    @property
    def by_kind(self) -> dict[Kind, int]:
        return dict(zip(Kind, self._by_kind.tolist(), strict=True))

    @property
    def activities(self) -> int:
        return int(self._by_kind.sum())

    def add(self, rows: Rows) -> None:
        if not len(rows):
            return
        self._by_kind += np.bincount(rows["kind"], minlength=len(Kind))
        is_work = rows.is_kind(GPU_WORK)
        if not is_work.any():
            return
        self.gpu_work += int(is_work.sum())
        self.linked += int(np.count_nonzero(rows["op_id"][is_work]))
        if is_sampled(rows):
            ops, is_unobserved = rows["op"].copy(), is_work & (rows["probability"] == 0)
            ops[is_unobserved] = NOT_OBSERVED
            rows, self.unobserved = rows.replace(op=ops), self.unobserved + int(is_unobserved.sum())
        if len(kernels := rows.pick(rows["kind"] == Kind.KERNEL.value, *_COLUMNS)):
            self._held.append(kernels)
            if len(self._held) > 64 or sum(map(len, self._held)) > _HELD_ROWS:
                self._add_held()

    def add_tables(self, tables: Tables) -> None:
        """Count a process of which a hub gets only digests."""
        if kinds := tables.get(("activities", CPU)):
            for label, count in kinds.column(COUNT).items():
                self._by_kind[KIND_BY_LABEL[label]] += count
        if links := tables.get(("links", CPU)):
            self.gpu_work += sum(links.column(COUNT).values())
            self.linked += links.column(COUNT).get("linked", 0)
        if coverage := tables.get(("coverage", CPU)):
            self.gpu_work += (unobserved := coverage.column(COUNT).get(UNOBSERVED, 0))
            self.unobserved += unobserved

    @property
    def kernel_ns(self) -> int:
        self._add_held()
        return self._kernel_ns

    def _add_held(self) -> None:
        kernels, self._held = Rows.concat(self._held), []
        if not len(kernels):
            return
        kernels = with_collectives_as_ops(kernels)
        (names, name_at), (ops, op_at) = factorize(kernels["name"]), factorize(kernels["op"])
        firsts, pair_at = group_rows(keys := name_at.astype(np.int64) * len(ops) + op_at)
        pairs = keys.take(firsts)
        sums = np.zeros(len(pairs), np.int64)
        np.add.at(sums, pair_at, kernels["end_ns"] - kernels["start_ns"])
        self._kernel_ns += int(sums.sum())
        counts = np.bincount(pair_at).tolist()
        for pair, count, total_ns in zip(pairs.tolist(), counts, sums.tolist(), strict=True):
            key = names[pair // len(ops)], ops[pair % len(ops)]
            total = self._pairs.get(key) or self._pairs.setdefault(key, KernelTotal(*key))
            total.count += count
            total.total_ns += total_ns
        if len(self._pairs) > MAX_PAIRS:
            kept = _heaviest(MAX_PAIRS // 2, self._pairs.values())
            self._pairs = {(total.kernel, total.op): total for total in kept}

    def top_kernels(self, count: int) -> list[KernelTotal]:
        """The pairs of kernel and op that took the most GPU time."""
        self._add_held()
        pairs = self._pairs.values()
        return _heaviest(count, _shared_out(pairs) if self.unobserved else pairs)


def _heaviest(count: int, totals: Iterable[KernelTotal]) -> list[KernelTotal]:
    return heapq.nlargest(count, totals, key=lambda total: total.total_ns)


def _shared_out(totals: Iterable[KernelTotal]) -> Iterator[KernelTotal]:
    """A kernel's unobserved launches go to the ops of its observed ones."""
    by_kernel: dict[str, list[KernelTotal]] = {}
    for total in totals:
        by_kernel.setdefault(total.kernel, []).append(total)
    for own in by_kernel.values():
        observed = [one for one in own if one.op != NOT_OBSERVED] or own
        by_count = sum(one.count for one in own) / sum(one.count for one in observed)
        by_time = sum(one.total_ns for one in own) / max(sum(one.total_ns for one in observed), 1)
        for one in observed:
            count, total_ns = round(one.count * by_count), round(one.total_ns * by_time)
            yield replace(one, count=count, total_ns=total_ns)
