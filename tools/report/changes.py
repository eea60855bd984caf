"""The records of a diff, as `--json` prints them. See docs/answers.md."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from msgspec import UNSET, UnsetType

from ...stream.analysis.tables.declarations import LISTED
from ...stream.results.records import Record, with_tables
from .documents import Source

COMPARED = [name for name, table in LISTED.items() if table.is_compared]
Verdict = Literal["pass", "regression", "not_comparable", "not_judged"]


class Change(Record):
    before_ns: int
    after_ns: int
    change_ns: int
    percent: float | None  # None for something new
    # Of a row in a table:
    label: str | None = None
    name: str | None = None
    before_count: float | None = None
    after_count: float | None = None
    rest: bool = False  # whatever else it takes to give the whole


class SpanChange(Record):
    name: str
    label: str
    before_count: int
    after_count: int
    p50: Change
    p99: Change
    max: Change


class Obstacle(Record):
    """Why two sides cannot be compared."""

    reason: str
    text: str


if TYPE_CHECKING:
    _Compared = Record
else:
    _Compared = with_tables(COMPARED, Change)


class Diff(_Compared):
    version: int
    simulated: bool
    verdict: Verdict
    not_comparable: list[Obstacle]
    fail_over: float | None
    exceeded: list[str]  # keys of `totals`
    sides: list[Source]
    per_step: bool
    steps: list[int]
    totals: dict[str, Change]
    breakdown: dict[str, list[Change]]
    lines: list[Change]
    spans: list[SpanChange]
    op_coverage: list[float | None] | None = None
    # Only if both sides have steps:
    tail: dict[str, Change] | None = None
    margin_ns: int | UnsetType | None = UNSET
    within_spread: bool | UnsetType | None = UNSET
    too_few_steps: bool | None = None
    notes: list[str] | None = None

    def rows(self, table: str) -> Sequence[Change]:
        rows: Sequence[Change] = getattr(self, table)
        return rows
