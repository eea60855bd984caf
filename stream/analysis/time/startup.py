"""Keeps a job's start-up apart from the rest of its time.

Start-up lasts until the first op, the first `generate` or the end of step 0. Whether those
will come is not known at the time, so its tables are held back, and subtracted when they are shown.
"""

import functools
from collections.abc import Callable

import numpy as np

from ...link.steps import STEP_TID
from ...model.digest import CPU, Tables, merge_tables
from ...model.kinds import SPANS
from ...model.rows import FOREVER, NO_TIME, Rows
from ...model.tally import Tally, tally_of
from ..stacks.lines import Attributed
from ..tables.trimming import trimmed
from .idle import Explanation
from .symptoms import Symptoms

BEGUN = {("startup", CPU): tally_of({"begun": 1})}  # a sum that has this holds all of start-up
_NAMELESS = ("python:", "gc:")  # other causes are worth seeing wherever they are
_LONGEST_NS = 3600 * 10**9
_MOST_LINES = 64
_FIRST_CALL = "generate"
Between = Callable[[int, int], Tally]


def _end_of_step_0(spans: Rows) -> int:
    """The end of step 0 if it is among these, or else NO_TIME."""
    steps = spans.where(spans["tid"] == STEP_TID)
    return int(next(iter(steps["end_ns"][steps["name"] == "ProfilerStep#0"]), NO_TIME))


def _nameless(idle: Tally) -> Tally:
    return tally_of({key: ns for key, ns in idle.column().items() if key in _NAMELESS})


class Startup:
    def __init__(self, began_ns: int, has_startup: bool) -> None:
        self._until_ns, self._is_over = NO_TIME, not has_startup
        self._began_ns, self._has_worked, self._has_generated = began_ns, False, False
        self._held: Tables = {}  # which are start-up if either comes
        self._found: list[Tables] = [BEGUN] * has_startup

    @staticmethod
    def among(spans: Rows, has_first_op: bool) -> "Startup":
        """For a stretch that is looked at on its own."""
        startup = Startup(0, has_first_op or _end_of_step_0(spans) != NO_TIME)
        startup.see(spans, Rows(), FOREVER)
        return startup

    def see(self, spans: Rows, open_spans: Rows, clock_ns: int) -> None:
        if self._is_over:
            return
        if not self._has_worked:
            starts = [
                one["start_ns"][one.is_kind(SPANS) & (one["tid"] != STEP_TID)]
                for one in (spans, open_spans)
            ]
            if len(first := np.concatenate(starts)):
                self._has_worked = True
                self._reach(int(first.min()))
        # Before it, an inference job loads its model.
        calls = [one["start_ns"][one["name"] == _FIRST_CALL] for one in (spans, open_spans)]
        if not self._has_generated and len(first := np.concatenate(calls)):
            self._has_generated = True
            self._reach(max(int(first.min()), self._until_ns))
        if (end_ns := _end_of_step_0(spans)) != NO_TIME:
            self._reach(end_ns)
        self._is_over = (spans["tid"] == STEP_TID).any() or clock_ns > self._began_ns + _LONGEST_NS

    def _reach(self, until_ns: int) -> None:
        self._found.append(self._held)
        self._until_ns, self._held = until_ns, {}

    def add_idle(self, device: int, explanation: Explanation, from_ns: int) -> None:
        self._add("idle", device, lambda *period: _nameless(explanation.between(*period)), from_ns)

    def add_symptoms(self, device: int, symptoms: Symptoms, from_ns: int) -> None:
        self._add("symptoms", device, symptoms.between, from_ns)

    def add_lines(self, found: Attributed, from_ns: int) -> None:
        for device in found.idle:
            self._add("lines", device, functools.partial(found.lines_of, device), from_ns)
        self._add("symptom_lines", CPU, found.symptom_lines, from_ns)

    def _add(self, table: str, device: int, between: Between, from_ns: int) -> None:
        """`between` gives part of a period that begins at `from_ns`, and has been explained."""
        key = f"startup_{table}", device
        if from_ns < self._until_ns:
            self._found.append({key: between(from_ns, self._until_ns)})
        if not self._is_over:
            later = between(max(from_ns, self._until_ns), FOREVER)
            self._held = trimmed(merge_tables([self._held, {key: later}]), _MOST_LINES)

    def take(self) -> Tables:
        found, self._found = self._found, []
        return {key: one for key, one in merge_tables(found).items() if one.names} if found else {}
