"""DDP's all-reduces on gloo. They run beside the backward pass, which awaits them only at its end.

Nothing records that wait, so they would otherwise seem to hold the rank up like any other call.
"""

import numpy as np

from ....columns.intervals import union
from ....columns.memo import of_distinct
from ....link.backward import BackwardPasses
from ....model.digest import Step
from ....model.kinds import Kind
from ....model.rows import NO_ROWS, Rows
from ..channels import identities

_DDP, _ISSUE = "DistributedDataParallel.forward", "c10d::allreduce_"
_MOST_HELD = 1 << 16


class Buckets:
    def __init__(self) -> None:
        self._backward = BackwardPasses()
        self._held = dict.fromkeys(("forwards", "issues", "passes"), NO_ROWS)
        self._ready_ns = np.zeros(0, np.int64)  # into the last pass whose ops were observed

    def add(self, parts: list[Rows]) -> None:
        for part in parts:
            for key, name in (("forwards", _DDP), ("issues", _ISSUE)):
                is_own = of_distinct(part.held("name"), name.__eq__, np.bool_)
                self._hold(key, part.pick(is_own, "start_ns", "end_ns"))
            self._hold("passes", self._backward.feed(part))

    def _hold(self, key: str, new: Rows) -> None:
        if len(new):
            rows = Rows.concat([self._held[key], new.only("start_ns", "end_ns")])
            self._held[key] = rows.between(max(len(rows) - _MOST_HELD, 0), len(rows))

    def forget(self, before_ns: int) -> None:
        for key, rows in self._held.items():
            self._held[key] = rows.where(rows["start_ns"] >= before_ns)

    def _within(self, key: str, from_ns: int, to_ns: int) -> Rows:
        rows = self._held[key]
        return rows.where((rows["start_ns"] >= from_ns) & (rows["start_ns"] < to_ns))

    def with_waits(self, calls: Rows, step: Step) -> Rows:
        """A step's calls, with when each bucket was launched and first awaited."""
        starts = calls["start_ns"]
        launches, awaited = calls["launch_ns"].copy(), calls["awaited_ns"].copy()
        has_ddp = len(self._within("forwards", step.start_ns, step.end_ns))
        passes = self._within("passes", step.start_ns, step.end_ns) if has_ddp else NO_ROWS
        may_be = (calls["kind"] != Kind.KERNEL.value) & (calls["name"] == "allreduce")
        for from_ns, to_ns in zip(*union(passes["start_ns"], passes["end_ns"]), strict=True):
            # A bucket begins only once a thread of gloo is free. Its op says when it was ready.
            issues = np.sort(self._within("issues", from_ns, to_ns)["start_ns"])
            own = np.flatnonzero(may_be & (starts >= from_ns))
            if step.is_full and 0 < len(issues) <= len(own):
                own, self._ready_ns = own[: len(issues)], issues - from_ns
            else:
                own = own[starts[own] < to_ns]
            if len({identities[members].group for members in calls["metadata"][own]}) == 1:
                if len(own) == len(self._ready_ns):
                    launches[own] = np.minimum(from_ns + self._ready_ns, starts[own])
                awaited[own] = launches[own].max()
        return calls.replace(launch_ns=launches, awaited_ns=awaited)
