"""Finds the time that went to imports, which is start-up even after a job's first op."""

import itertools

from ...columns.intervals import intersect
from ...columns.memo import Memo, of_distinct
from ...columns.table import Array
from ...model.digest import Tables
from ...model.frames import frames_of
from ...model.rows import FOREVER, NO_ROWS, NO_TIME, Rows
from ...model.tally import tally, tally_of
from ..time.account import DeviceAccount
from ..time.startup import STARTUP_CAUSES
from ..time.symptoms import WHOLE
from .lines import MAX_ROWS, Attributed

_TOP_LEVEL = "<module>"
_SHORTEST_NS = 1_000_000  # a window with no such wait holds no import


def _is_import(stack: str) -> bool:
    """A stack has no frames of importlib, so an import is a module that other code has entered.

    A tool that runs the user's script or cell, as runpy, pdb and Jupyter do, enters one too.
    """
    return any(
        frame.function == _TOP_LEVEL
        and not frame.file.startswith("<")
        and (caller.is_users if frame.is_users else "runpy" not in caller.file)
        for caller, frame in itertools.pairwise(frames_of(stack))
    )


_imports = Memo(_is_import, limit=1 << 11)


def _importing(stacks: Rows) -> Array:
    return of_distinct(stacks["name"], _imports.__getitem__, bool)


class Imports:
    """Of one process. It holds the causes of each device's waits until their stacks have come."""

    def __init__(self) -> None:
        self._waits: dict[int, Rows] = {}

    def add_gaps(self, account: DeviceAccount) -> None:
        if len(account.explanation.longer_than(_SHORTEST_NS)):
            held = self._waits.get(account.device, NO_ROWS)
            waits = Rows.concat([held, account.explanation.pieces(*STARTUP_CAUSES)])
            self._waits[account.device] = waits.between(max(len(waits) - MAX_ROWS, 0), len(waits))

    def take(self, found: Attributed, until_ns: int) -> tuple[Tables | None, Tables]:
        """The tables of the imports that have ended, or None if none can have, and of the rest.

        A script may do all its work while it is imported. Only the job's going on tells that.
        """
        is_import = _importing(found.main)
        imports, others = found.main.where(is_import), found.main.where(~is_import)
        # What runs at the exit is outside the script.
        after_ns = [ns for ns, stack in others.tuples("start_ns", "name") if _TOP_LEVEL in stack]
        ended, edge_ns = None, NO_TIME
        if after_ns:
            later = imports["start_ns"][imports["start_ns"] > after_ns[-1]]
            edge_ns = int(later.min(initial=FOREVER))
            ended = self._tables(found, imports, NO_TIME, edge_ns)
        going_on = self._tables(found, imports, edge_ns, FOREVER)
        self._waits = {at: own.where(own["end_ns"] > until_ns) for at, own in self._waits.items()}
        return ended, going_on

    def _tables(self, found: Attributed, imports: Rows, from_ns: int, to_ns: int) -> Tables:
        def own(rows: Rows) -> Rows:
            rows = rows.where((rows["start_ns"] >= from_ns) & (rows["start_ns"] < to_ns))
            return rows.where(_importing(rows))

        idle = {device: own(rows) for device, rows in found.idle.items()}
        blamed = {symptom: own(rows) for symptom, rows in found.blamed.items()}
        tables = Attributed(idle, NO_ROWS, NO_ROWS, blamed, NO_ROWS).tables()
        if not len(imports := own(imports)):
            return tables
        for device, waits in self._waits.items():
            starts, ends, at = intersect(
                imports["start_ns"], imports["end_ns"], waits["start_ns"], waits["end_ns"]
            )
            times = tally(waits["name"].take(at), ends - starts).column()
            tables["idle", device] = tally_of(times)
            lost = {WHOLE: sum(times.values()), "gc:": times.get("gc:", 0)}
            tables["symptoms", device] = tally_of(lost)
        return tables
