"""Adds up one process's digests, a minute at a time. No I/O."""

import json
import statistics
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ...stream.analysis.stragglers import Job
from ...stream.model.digest import CPU, WIDTHS, Digest, Tables, merge_tables, trimmed
from ...stream.model.tally import COUNT, NS, Tally
from ...stream.wire.store.summaries import stored_tables
from ...stream.wire.store.tables import MINUTE_NS, Digests, Minutes, Readings, StoreTable

NAMES_KEPT = 256  # of each table; the rest add up under `other`
LINES_KEPT = 32  # and names of the other tables below
_SHORT_TABLES = "lines", "spans", "symptoms", "step_annotations", "peak_memory"
_STARTS_KEPT = 16  # of the names with the most time, and of those with the longest calls
_CLOCK_STEP_BACK_NS = 10**9
_MERGED_AT_ONCE = 16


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
        named = next(((one[1:4], one.line) for one in job.stragglers if one.rank == rank), ())
        state = RankState(job.matched, job.inferred, waited_ns, job.is_in_step, *named)
        return state._replace(lacks_sequence=job.lacks_sequence, has_suspect=job.has_suspect)


class Minute:
    """It ends with the first digest that reaches past a whole minute of the clock."""

    def __init__(self, start_ns: int, before: RankState) -> None:
        self.start_ns = self.end_ns = start_ns
        self.has_news = False
        self._before = before
        self._tables: list[Tables] = []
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
        stored = ((key, one) for key, one in digest.tables.items() if key[0] in WIDTHS)
        self._tables.append({key: one.narrowed(3) for key, one in stored})
        if len(self._tables) >= _MERGED_AT_ONCE:
            self._tables = [trimmed(merge_tables(self._tables), 16 * NAMES_KEPT)]
        for key, value in digest.readings.items():
            if key in self._readings or len(self._readings) < NAMES_KEPT:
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
        self._tables, self.has_news = [merge_tables(self._tables)], False
        tables, period = self._tables[0], {"start_ns": self.start_ns, "end_ns": self.end_ns}
        lines = {key: one for key, one in tables.items() if key[0].endswith(_SHORT_TABLES)}
        kept = trimmed(tables, NAMES_KEPT) | trimmed(lines, LINES_KEPT)
        kept |= {key: _with_few_starts(one) for key, one in kept.items() if key not in lines}
        digests = stored_tables(kept)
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
