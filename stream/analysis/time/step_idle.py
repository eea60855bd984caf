"""The idle time of whole steps, by cause and by annotation, with which `diff` explains a change."""

from typing import NamedTuple

import numpy as np

from ...columns.intervals import flatten_innermost, intersect
from ...columns.table import Array
from ...model.digest import STEPS, Tables, merge_tables
from ...model.kinds import Kind
from ...model.latencies import family_of
from ...model.rows import FOREVER, NO_ROWS, Rows
from ...model.tally import Tally, merge, tally, tally_of
from ..tables.classify import Role
from ..tables.trimming import trimmed
from .idle import Explanation

_MOST_NAMES = 256


def annotated_on(spans: Rows, tid: int) -> Rows:
    """Ordered, disjoint stretches, each named for the thread's innermost annotation."""
    if not len(spans):
        return NO_ROWS
    own = spans.where((spans["kind"] == Kind.USER_ANNOTATION.value) & (spans["tid"] == tid))
    if not len(own) or not len(own := own.where(own["role"] != Role.STEP.value)):
        return NO_ROWS
    starts, ends, at = flatten_innermost(own["start_ns"], own["end_ns"])
    return Rows({"start_ns": starts, "end_ns": ends, "name": family_of.column(own["name"])[at]})


class Idle(NamedTuple):
    """Of one device in one stretch."""

    device: int
    gaps: Rows
    explanation: Explanation
    annotated: Rows
    counts_steps: bool = True

    def in_steps(self, starts: Array, ends: Array, count: int) -> Tables:
        """The steps are ordered and disjoint. `count` of them end here."""
        causes = tally_of(self.explanation.by_cause(starts, ends))
        tables = {
            ("step_causes", self.device): merge([causes, _counted(count * self.counts_steps)])
        }
        if len(own := self.annotated) and len(self.gaps):
            idle = intersect(starts, ends, self.gaps["start_ns"], self.gaps["end_ns"])[:2]
            firsts, lasts, at = intersect(*idle, own["start_ns"], own["end_ns"])
            if len(at):
                tables["step_annotations", self.device] = tally(own["name"][at], lasts - firsts)
        return tables


def _counted(steps: int) -> Tally:
    return Tally([STEPS], np.array([[steps, 0]]))


class StepIdle:
    """Holds back the step that is going on, which may be step 0 or never end."""

    def __init__(self) -> None:
        self._open: Tables = {}

    def account(self, devices: list[Idle], numbers: list[int], edges: Array) -> Tables:
        """Step `numbers[i]` lasts from `edges[i]` to the next edge."""
        found = []
        if len(at := (np.array(numbers) > 0).nonzero()[0]):
            found = [one.in_steps(edges[at], edges[at + 1], len(at)) for one in devices]
            found += [self._open] * (numbers[0] > 0)
        later = edges[len(numbers) :][:1], np.array([FOREVER])
        held = [{} if numbers else self._open, *(one.in_steps(*later, 0) for one in devices)]
        self._open = trimmed(merge_tables(held), _MOST_NAMES)
        return merge_tables(found)
