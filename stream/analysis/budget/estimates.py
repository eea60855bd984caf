"""Estimates the tables by op for the whole run, from the stretches in which ops were observed."""

from collections import defaultdict

import numpy as np

from ...columns.intervals import groups, intersect
from ...columns.memo import factorize
from ...model.digest import Tables
from ...model.extent import CPU
from ...model.kinds import GPU_WORK, Kind
from ...model.rows import NO_ROWS, NO_TIME, Rows
from ...model.sampling import is_sampled, stretches_in
from ...model.tally import Tally, merge
from ..ranks.collective_names import with_collectives_as_ops
from ..tables.sums import gather
from ..time.account import DeviceAccount, Window
from ..time.idle import UNOBSERVED, WITHOUT_OPS, Explanation
from .imputation import EPOCH_BITS, Amounts, Imputer
from .step_coverage import StepCoverage

_MAX_STRETCHES = 1 << 16


class Estimator:
    """Of one process. It does nothing until that process's ops are sampled."""

    def __init__(self) -> None:
        self._imputers = defaultdict[tuple[str, int], Imputer](Imputer)
        self._cpu_ops = Amounts()
        self.stretches = NO_ROWS
        self._coverage: list[Tally] = []
        self.step_coverage = StepCoverage()
        self.represented_ns = 0.0  # the unobserved time that the observed stretches stand for

    def add(self, parts: list[Rows]) -> None:
        if not (parts := [part for part in parts if is_sampled(part)]):
            return
        stretches = Rows.concat(map(stretches_in, parts))
        self.step_coverage.add(stretches)
        chosen = stretches.where(stretches["probability"] > 0)
        more = 1 / chosen["probability"].astype(float) - 1
        self.represented_ns += float(more @ (chosen["end_ns"] - chosen["start_ns"]))
        known = Rows.concat([self.stretches, stretches])
        self.stretches = known.take(known["start_ns"].argsort(kind="stable")[-_MAX_STRETCHES:])
        columns = "name", "start_ns", "end_ns", "probability"
        links = "op", "annotation", "metadata", "device", "launch_ns"
        work = with_collectives_as_ops(gather(parts, GPU_WORK, *columns, *links))
        self._coverage.append(_coverage(work, stretches))
        self._add_work(work)
        self._add_ops(gather(parts, frozenset({Kind.CPU_OP}), *columns))

    def _add_work(self, work: Rows) -> None:
        """A kernel's time goes to the ops that launched others of its name and length."""
        durations = work["end_ns"] - work["start_ns"]
        launched = np.where(work["launch_ns"] == NO_TIME, work["start_ns"], work["launch_ns"])
        rows = work.only("probability").replace(
            context=work["name"],
            name=work["op"],
            duration=durations,
            size=np.frexp(durations)[1],
            epoch=launched >> EPOCH_BITS,
        )
        for device, at in groups(np.maximum(work["device"], 0)):
            self._imputers["unobserved_ops", device].add(rows.take(at))

    def _add_ops(self, ops: Rows) -> None:
        """An op that was observed with probability p stands for 1/p of its kind."""
        if len(ops := ops.where((ops["probability"] > 0) & (ops["probability"] < 1))):
            names, index = factorize(ops.held("name"))
            more = 1 / ops["probability"].astype(float) - 1
            counts = np.bincount(index, more).tolist()
            times = np.bincount(index, more * (ops["end_ns"] - ops["start_ns"])).tolist()
            for amounts in zip(names, counts, times, strict=True):
                self._cpu_ops.add(*amounts)

    def add_idle(self, window: Window, own: DeviceAccount) -> None:
        """Idle time that was not observed goes to what was observed in the same annotation."""
        explanation, stretches, spans = own.as_seen, window.stretches, window.spans
        if not len(stretches) or not len(own.gaps):
            return
        observed = stretches.where(stretches["probability"] > 0)
        unobserved = stretches.where(stretches["probability"] == 0)
        gaps = _within(own.gaps, observed)
        spans = spans.where(spans["kind"] != Kind.CPU_OP.value) if len(gaps) else NO_ROWS
        contexts = Explanation(gaps, spans, window.main_tid, window.losses).pieces(*WITHOUT_OPS)
        known = (
            _within(explanation.pieces(), contexts, context="name") if len(contexts) else NO_ROWS
        )
        unknown = explanation.pieces(*WITHOUT_OPS)
        unknown = unknown.replace(context=unknown["name"])
        for pieces, during in ((known, observed), (unknown, unobserved)):
            if len(rows := _within(pieces, during, epoch="start_ns", probability="probability")):
                self._imputers["unobserved_idle", own.device].add(
                    rows.replace(
                        duration=rows["end_ns"] - rows["start_ns"],
                        size=np.zeros(len(rows), np.int64),
                        epoch=rows["epoch"] >> EPOCH_BITS,
                    )
                )

    def forget(self, until_ns: int) -> None:
        """No more idle time before then will be explained."""
        if len(self.stretches):
            self.stretches = self.stretches.where(self.stretches["end_ns"] > until_ns)

    def take(self, final: bool) -> Tables:
        """The tables that have grown since the last call."""
        if not self._coverage and not self._imputers:
            return {}
        tables = {key: imputer.take(final) for key, imputer in self._imputers.items()}
        tables["unobserved_cpu_ops", CPU] = self._cpu_ops.take()
        if self._coverage:
            tables["coverage", CPU], self._coverage = merge(self._coverage), []
        return {key: table for key, table in tables.items() if table.names}


def _coverage(work: Rows, stretches: Rows) -> Tally:
    missed = np.count_nonzero(work["probability"] == 0)
    durations = stretches["end_ns"] - stretches["start_ns"]
    missed_ns = durations[stretches["probability"] == 0].sum()
    values = [[len(work) - missed, durations.sum() - missed_ns], [missed, missed_ns]]
    return Tally(["observed", UNOBSERVED], np.array(values, np.int64))


def _within(rows: Rows, stretches: Rows, **taken: str) -> Rows:
    """The parts of `rows` that lie in the stretches, with the `taken` columns of each stretch."""
    if not len(rows) or not len(stretches):
        return NO_ROWS
    starts, ends, at = intersect(
        stretches["start_ns"], stretches["end_ns"], rows["start_ns"], rows["end_ns"]
    )
    around = stretches["start_ns"].searchsorted(starts, "right") - 1
    more = {name: stretches[column].take(around) for name, column in taken.items()}
    return rows.take(at).replace(start_ns=starts, end_ns=ends, **more)
