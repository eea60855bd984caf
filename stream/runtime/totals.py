"""How many activities a session has had so far. Digests have them too, but later."""

import operator
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ..analysis.time.idle import UNOBSERVED
from ..model.digest import Tables
from ..model.kinds import GPU_WORK, KIND_BY_LABEL, Kind
from ..model.rows import Rows
from ..model.sampling import is_sampled
from ..model.tally import COUNT, column_of


@dataclass
class Totals:
    kinds: Counter[str] = field(default_factory=Counter)  # by label
    gpu_work: int = 0
    linked: int = 0  # GPU work with an op
    unobserved: int = 0  # GPU work whose op was not observed
    incidents: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*map(operator.add, vars(self).values(), vars(other).values()))

    @property
    def activities(self) -> int:
        return self.kinds.total()

    def add(self, rows: Rows) -> None:
        counts = np.bincount(rows["kind"], minlength=len(Kind)).tolist()
        self.kinds.update(dict(zip(KIND_BY_LABEL, counts, strict=True)))
        is_work = rows.is_kind(GPU_WORK)
        self.gpu_work += int(np.count_nonzero(is_work))
        self.linked += int(np.count_nonzero(rows["op_id"][is_work]))
        if is_sampled(rows):
            self.unobserved += int(np.count_nonzero(rows["probability"][is_work] == 0))

    def add_tables(self, tables: Tables) -> None:
        """Count a process of which a hub gets only digests."""
        links = column_of(tables, "links", COUNT)
        unobserved = column_of(tables, "coverage", COUNT).get(UNOBSERVED, 0)
        self.kinds.update(column_of(tables, "activities", COUNT))
        self.gpu_work += sum(links.values()) + unobserved
        self.linked += links.get("linked", 0)
        self.unobserved += unobserved
