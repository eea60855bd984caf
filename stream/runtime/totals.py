"""How many activities a session has had so far. Digests have them too, but half a second later."""

from collections import Counter

import numpy as np

from ..analysis.time.idle import UNOBSERVED
from ..model.digest import Tables
from ..model.extent import CPU
from ..model.kinds import GPU_WORK, KIND_BY_LABEL, Kind
from ..model.rows import Rows
from ..model.sampling import is_sampled
from ..model.tally import COUNT


class Totals:
    def __init__(self) -> None:
        self._by_kind = np.zeros(len(Kind), np.int64)
        self.gpu_work = 0
        self.linked = 0  # GPU work with an op
        self.unobserved = 0  # GPU work whose op was not observed
        self.incidents = Counter[str]()

    @property
    def by_kind(self) -> dict[Kind, int]:
        return dict(zip(Kind, self._by_kind.tolist(), strict=True))

    @property
    def activities(self) -> int:
        return int(self._by_kind.sum())

    def add(self, rows: Rows) -> None:
        self._by_kind += np.bincount(rows["kind"], minlength=len(Kind))
        is_work = rows.is_kind(GPU_WORK)
        self.gpu_work += int(np.count_nonzero(is_work))
        self.linked += int(np.count_nonzero(rows["op_id"][is_work]))
        if is_sampled(rows):
            self.unobserved += int(np.count_nonzero(rows["probability"][is_work] == 0))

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
