"""Adds up one process's digests, a minute at a time. No I/O."""

import json
import statistics
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ...stream.analysis.ranks.stragglers import Job
from ...stream.analysis.tables.declarations import STORED, RowKey
from ...stream.analysis.tables.trimming import DigestSum, trim
from ...stream.model.digest import CPU, Digest, Tables
from ...stream.model.tally import COUNT, NS, Tally
from ...stream.wire.store.summaries import stored_tables
from ...stream.wire.store.tables import MINUTE_NS, Digests, Minutes, Readings, StoreTable

_MOST_NAMES, _MOST_READINGS = 4096, 256
_STARTS_KEPT = 16  # of the names with the most time, and of those with the longest calls
_CLOCK_STEP_BACK_NS = 10**9


class RankState(NamedTuple):
    """A rank's part in its job, since the agent began."""

    matched: int = 0
    inferred: int = 0
    waited_ns: int = 0
    in_step: bool = True
    straggler: tuple[float, str, bool] | None = None
    line: str = ""  # the straggler's
    lacks_sequence: bool = False
    has_suspect: bool = False

    @staticmethod
    def of(job: Job, rank: int) -> "RankState":
        waited_ns = job.ranks[rank].waited_ns if rank in job.ranks else 0
        named = next(
            (
                ((one.share, one.instead, one.inferred), one.line)
                for one in job.stragglers
                if one.rank == rank
            ),
            (),
        )
        state = RankState(job.matched, job.inferred, waited_ns, job.is_in_step, *named)
        return state._replace(lacks_sequence=job.lacks_sequence, has_suspect=job.has_suspect)


class Minute:
    """It ends with the first digest that reaches past a whole minute of the clock."""

    def __init__(self, start_ns: int, before: RankState) -> None:
        self.start_ns = self.end_ns = start_ns
        self.has_news = False
        self._before = before
        self._sum = DigestSum(_MOST_NAMES)
        self._readings = defaultdict[tuple[str, int], list[float]](list)
        self._numbers: list[int] = []
        self._durations: list[int] = []
        self._on_host: list[int] = []
        self._coverages: list[float] = []

    @property
    def is_over(self) -> bool:
        return self.end_ns // MINUTE_NS > self.start_ns // MINUTE_NS

    def is_continued_by(self, digest: Digest) -> bool:
        return -_CLOCK_STEP_BACK_NS < digest.start_ns - self.end_ns < MINUTE_NS

    def add(self, digest: Digest) -> None:
        self.end_ns, self.has_news = max(self.end_ns, digest.end_ns), True
        self._sum.add({key: tally for key, tally in digest.tables.items() if key[0] in STORED})
        for key, value in digest.readings.items():
            if key in self._readings or len(self._readings) < _MOST_READINGS:
                self._readings[key].append(value)
        self._numbers += [step.number for step in digest.steps]
        self._durations += [step.time_ns for step in digest.steps if step.number]
        self._on_host += [step.end_ns - step.start_ns for step in digest.steps if step.number]
        self._coverages += [
            np.nan if step.op_coverage is None else step.op_coverage
            for step in digest.steps
            if step.number
        ]

    def rows(self, now: RankState) -> dict[type[StoreTable], StoreTable]:
        """So far, and without the columns that say whose they are."""
        tables, period = self._sum.tables, {"start_ns": self.start_ns, "end_ns": self.end_ns}
        digests = stored_tables({key: _as_stored(key[0], tally) for key, tally in tables.items()})
        self.has_news = False
        return {
            Digests: digests.replace(**{end: np.full(len(digests), period[end]) for end in period}),
            Readings: self._stored_readings(period),
            Minutes: Minutes.of(**period, **self._steps(), **_sums(tables), **self._job(now)),
        }

    def _stored_readings(self, period: dict[str, int]) -> Readings:
        if not self._readings:
            return Readings()
        (names, devices), values = zip(*self._readings, strict=True), self._readings.values()
        return Readings.of(
            **period,
            name=names,
            device=devices,
            lowest=list(map(min, values)),
            mean=[sum(own) / len(own) for own in values],
            highest=list(map(max, values)),
        )

    def _steps(self) -> dict[str, float]:
        durations = sorted(self._durations) or [0]
        return {
            "steps": len(self._durations),
            "first_step": min(self._numbers, default=-1),
            "last_step": max(self._numbers, default=-1),
            "step_total_ns": sum(durations),
            "step_median_ns": durations[len(durations) // 2],
            "step_max_ns": durations[-1],
            "host_median_ns": statistics.median_high(self._on_host or [0]),
            "op_coverage": statistics.fmean(self._coverages or [np.nan]),
        }

    def _job(self, now: RankState) -> dict[str, object]:
        # A job that is restarted counts from zero again.
        before = self._before if self._before.matched <= now.matched else RankState()
        told: dict[str, object] = {
            "matched": now.matched - before.matched,
            "inferred": now.inferred - before.inferred,
            "in_step": now.in_step,
            "straggler": now.straggler,
        }
        told |= {"line": now.line} if now.line else {}
        told |= {"lacks_sequence": True} if now.lacks_sequence else {}
        job = "{}" if now == RankState() else json.dumps(told)
        return {"waited_ns": now.waited_ns - before.waited_ns, "job": job}


def _as_stored(table: str, tally: Tally) -> Tally:
    tally = trim(table, tally, STORED[table].stored_names)
    return _with_few_starts(tally) if STORED[table].key is RowKey.NAME else tally


def _with_few_starts(table: Tally) -> Tally:
    """When each name's longest call began would take as much room as all the rest."""
    if table.longest is None or len(table.names) <= 2 * _STARTS_KEPT:
        return table
    longest = table.longest * [1, 0]
    for weights in (table.values[:, NS], table.longest[:, 0]):
        at = weights.argsort()[-_STARTS_KEPT:]
        longest[at] = table.longest[at]
    return table._replace(longest=longest)


def _sums(tables: Tables) -> dict[str, int]:
    splits = [one.column() for (table, _), one in tables.items() if table == "split"]
    kinds = tables.get(("activities", CPU))
    return {"activities": int(kinds.values[:, COUNT].sum()) if kinds else 0} | {
        f"{part}_ns": sum(split.get(part, 0) for split in splits)
        for part in ("busy", "idle", "exposed_communication")
    }
