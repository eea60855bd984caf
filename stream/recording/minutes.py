"""The figures of one process for each minute, as memory and the store keep them. No I/O."""

import copy
import statistics
from collections import Counter

import msgspec
import numpy as np
from msgspec import structs

from ..model.digest import Digest, Standing
from ..model.metadata import encode_metadata
from ..model.tally import COUNT
from ..wire.store.tables import MINUTE_NS, Minutes

_CLOCK_STEP_BACK_NS = 10**9
_PARTS = "busy", "idle", "exposed_communication"


class Minute:
    """It ends with the first digest that reaches past a whole minute of the clock."""

    def __init__(self, start_ns: int, before: Standing) -> None:
        self.start_ns = self.end_ns = start_ns
        self.before = self.standing = before
        self._sums, self._phases = Counter[str](), Counter[str]()
        self._numbers: list[int] = []
        self._steps: list[tuple[int, int, float]] = []  # the time, that on the host, the coverage

    @property
    def is_over(self) -> bool:
        return self.end_ns // MINUTE_NS > self.start_ns // MINUTE_NS

    def is_continued_by(self, digest: Digest) -> bool:
        return -_CLOCK_STEP_BACK_NS < digest.start_ns - self.end_ns < MINUTE_NS

    def add(self, digest: Digest) -> None:
        self.end_ns = max(self.end_ns, digest.end_ns)
        for (table, _), tally in digest.tables.items():
            if table == "split":
                self._sums.update(tally.column())
            elif table == "activities":
                self._sums[table] += int(tally.values[:, COUNT].sum())
        self._numbers += [step.number for step in digest.steps]
        for step in (step for step in digest.steps if step.number):
            coverage = np.nan if step.op_coverage is None else step.op_coverage
            self._steps.append((step.time_ns, step.end_ns - step.start_ns, coverage))
            self._phases.update(step.phases)

    def snapshot(self) -> "Minute":
        taken = copy.copy(self)
        taken._sums, taken._numbers = self._sums.copy(), self._numbers.copy()
        taken._steps, taken._phases = self._steps.copy(), self._phases.copy()
        return taken

    def row(self) -> Minutes:
        """So far, and without the columns that say whose it is."""
        times, on_host, coverages = zip(*self._steps or [(0, 0, np.nan)], strict=True)
        # A job that is restarted counts from zero again.
        now = self.standing
        before = self.before if self.before.matched <= now.matched else Standing()
        new = {name: getattr(now, name) - getattr(before, name) for name in ("matched", "inferred")}
        told = msgspec.to_builtins(
            structs.replace(now, **new, waited_ns=0, rank=0, may_change=False)
        )
        return Minutes.of(
            start_ns=self.start_ns,
            end_ns=self.end_ns,
            activities=self._sums["activities"],
            **{f"{part}_ns": self._sums[part] for part in _PARTS},
            **{f"{phase}_ns": time_ns for phase, time_ns in self._phases.items()},
            steps=len(self._steps),
            first_step=min(self._numbers, default=-1),
            last_step=max(self._numbers, default=-1),
            step_total_ns=sum(times),
            step_median_ns=statistics.median_high(times),
            step_max_ns=max(times),
            host_median_ns=statistics.median_high(on_host),
            op_coverage=statistics.fmean(coverages),
            waited_ns=now.waited_ns - before.waited_ns,
            job=f"{{{encode_metadata(told).decode()}}}",
        )
