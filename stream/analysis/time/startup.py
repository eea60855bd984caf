"""Keeps a job's start-up apart from the rest of its time.

Start-up lasts until the first op, the first `generate` or the end of step 0. Whether those
will come is not known at the time, so its tables are held back, and subtracted when they are shown.
In a job with no steps, later imports are start-up too.
"""

from ...link.steps import STEP_TID
from ...model.digest import Cut, Tables, merge_tables
from ...model.extent import CPU
from ...model.kinds import SPANS
from ...model.rows import Rows
from ...model.tally import tally_of
from ..tables.declarations import STARTUP_PARTS
from ..tables.trimming import DigestSum
from ..tables.view import without_part

_BEGUN = {("startup", CPU): tally_of({"begun": 1})}
STARTUP_CAUSES = ("python", "annotation", "gc")  # the others are worth seeing wherever they are
_LONGEST_NS = 3600 * 10**9
_MOST_NAMES = 64
_FIRST_CALL = "generate"


class Startup:
    def __init__(self, began_ns: int, has_startup: bool) -> None:
        self.until_ns = 0  # as far as is known
        self._began_ns, self._is_over = began_ns, not has_startup
        self._has_worked = self._has_generated = False
        self._held = DigestSum(_MOST_NAMES)  # which is start-up if a later end comes
        self.takes_imports = has_startup
        self._is_cut = False
        # Of the held time: the imports that have ended and were counted, and one that goes on.
        self._imported, self._importing = DigestSum(_MOST_NAMES), DigestSum(_MOST_NAMES)
        self._found: list[Tables] = [_BEGUN] if has_startup else []

    @staticmethod
    def within(cut: Cut) -> "Startup":
        startup = Startup(0, has_startup=False)
        if cut.extent and cut.extent.startup_ns:
            startup.until_ns = startup._began_ns = cut.extent.startup_ns
            startup.takes_imports, startup._is_cut = not cut.steps, True
            startup._found = [_BEGUN] if cut.period[0] < startup.until_ns else []
        return startup

    def see(self, spans: Rows, open_spans: Rows) -> None:
        self.takes_imports = self.takes_imports and not (spans["tid"] == STEP_TID).any()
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
        counted = self._imported.tables
        self._found.append(
            {
                key: without_part(key[0], tally, counted[key]) if key in counted else tally
                for key, tally in self._held.tables.items()
            }
        )
        self.until_ns, self._held = until_ns, DigestSum(_MOST_NAMES)
        self._imported, self._importing = DigestSum(_MOST_NAMES), DigestSum(_MOST_NAMES)

    def add(self, tables: Tables, end_ns: int) -> None:
        """Takes those of a window that lies on one side of `until_ns`."""
        self._is_over |= end_ns > self._began_ns + _LONGEST_NS
        if end_ns <= self.until_ns:
            self._found.append(_as_startup(tables))
        elif not self._is_over:
            self._held.add(_as_startup(tables))

    def add_imports(self, ended: Tables | None, going_on: Tables, end_ns: int) -> None:
        """Takes parts of what `add` has had. With `ended`, every earlier import is over too."""
        self.takes_imports = end_ns <= self._began_ns + _LONGEST_NS
        if end_ns <= self.until_ns:
            return
        if ended is not None:
            if tables := merge_tables([self._importing.tables, _as_startup(ended)]):
                self._found += [tables, _BEGUN if self._is_cut else {}]
                self._imported.add(tables)
                self._importing = DigestSum(_MOST_NAMES)
        self._importing.add(_as_startup(going_on))

    def take(self) -> Tables:
        found, self._found = merge_tables(self._found), []
        return {key: tally for key, tally in found.items() if tally.names}


def _as_startup(tables: Tables) -> Tables:
    parts = {}
    for (table, device), tally in tables.items():
        if table == "idle":
            times = tally.column().items()
            tally = tally_of({key: ns for key, ns in times if key.startswith(STARTUP_CAUSES)})
        if table in STARTUP_PARTS:
            parts[STARTUP_PARTS[table], device] = tally
    return parts
