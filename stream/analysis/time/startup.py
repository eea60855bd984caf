"""Keeps a job's start-up apart from the rest of its time.

Start-up lasts until the first op, the first `generate` or the end of step 0. Whether those
will come is not known at the time, so its tables are held back, and subtracted when they are shown.
"""

from ...link.steps import STEP_TID
from ...model.digest import Cut, Tables, merge_tables
from ...model.extent import CPU
from ...model.kinds import SPANS
from ...model.rows import Rows
from ...model.tally import tally_of
from ..tables.declarations import STARTUP_PARTS
from ..tables.trimming import DigestSum

_BEGUN = {("startup", CPU): tally_of({"begun": 1})}
_NAMELESS = ("python:", "gc:")  # other causes are worth seeing wherever they are
_LONGEST_NS = 3600 * 10**9
_MOST_NAMES = 64
_FIRST_CALL = "generate"


class Startup:
    def __init__(self, began_ns: int, has_startup: bool) -> None:
        self.until_ns = 0  # as far as is known
        self._began_ns, self._is_over = began_ns, not has_startup
        self._has_worked = self._has_generated = False
        self._held = DigestSum(_MOST_NAMES)  # which is start-up if a later end comes
        self._found: list[Tables] = [_BEGUN] if has_startup else []

    @staticmethod
    def within(cut: Cut) -> "Startup":
        startup = Startup(0, has_startup=False)
        if cut.extent and cut.extent.startup_ns:
            startup.until_ns = cut.extent.startup_ns
            startup._found = [_BEGUN] if cut.period[0] < startup.until_ns else []
        return startup

    def see(self, spans: Rows, open_spans: Rows) -> None:
        if self._is_over:
            return
        begun = Rows.concat([spans, open_spans])
        starts, is_step = begun["start_ns"], begun["tid"] == STEP_TID
        if not self._has_worked and len(first := starts[begun.is_kind(SPANS) & ~is_step]):
            self._has_worked = True
            self._reach(int(first.min()))
        # Before it, an inference job loads its model.
        if not self._has_generated and len(first := starts[begun["name"] == _FIRST_CALL]):
            self._has_generated = True
            self._reach(max(int(first.min()), self.until_ns))
        steps = spans.where(spans["tid"] == STEP_TID)
        for end_ns in steps["end_ns"][steps["name"] == "ProfilerStep#0"].tolist():
            self._reach(end_ns)
        self._is_over = len(steps) > 0

    def _reach(self, until_ns: int) -> None:
        self._found.append(self._held.tables)
        self.until_ns, self._held = until_ns, DigestSum(_MOST_NAMES)

    def add(self, tables: Tables, end_ns: int) -> None:
        """Takes those of a window that lies on one side of `until_ns`."""
        self._is_over |= end_ns > self._began_ns + _LONGEST_NS
        if end_ns <= self.until_ns:
            self._found.append(_as_startup(tables))
        elif not self._is_over:
            self._held.add(_as_startup(tables))

    def take(self) -> Tables:
        found, self._found = merge_tables(self._found), []
        return {key: tally for key, tally in found.items() if tally.names}


def _as_startup(tables: Tables) -> Tables:
    parts = {}
    for (table, device), tally in tables.items():
        if table == "idle":
            tally = tally_of({key: ns for key, ns in tally.column().items() if key in _NAMELESS})
        if table in STARTUP_PARTS:
            parts[STARTUP_PARTS[table], device] = tally
    return parts
