"""Tells the activities whose ops were observed from those whose ops were not."""

import numpy as np

from ..columns.table import Array
from ..model.rows import CAPTURED, NO_ROWS, NO_TIME, Rows
from ..model.sampling import stretches_in

MAX_STRETCHES = 1 << 13
# An op that began just before a stretch can still launch in it.
_RUN_IN_NS = 2_000_000


class Observation:
    """Gives each activity a `probability`, from a process's first stretch on."""

    def __init__(self) -> None:
        self._stretches = NO_ROWS
        self._forgotten_ns = NO_TIME

    def mark(self, rows: Rows) -> Rows:
        """By when each began. A source sends a stretch no later than what happened in it."""
        if len(new := stretches_in(rows)):
            first_ns, known = int(new["start_ns"][0]), self._stretches
            # Any that lie ahead are from before the clock was set back.
            known = Rows.concat([known.where(known["start_ns"] < first_ns), new])
            self._forgotten_ns = min(self._forgotten_ns, first_ns)
            if len(known) > MAX_STRETCHES:
                known = known.between(MAX_STRETCHES // 2, len(known))
                self._forgotten_ns = int(known["start_ns"][0])
            self._stretches = known
        if not len(self._stretches) or not len(rows):
            return rows
        return rows.replace(probability=self._at(rows["start_ns"])[0])

    def limit_links(self, rows: Rows) -> Rows:
        """For calls and their work. Outside a stretch, the op they name may be an outer one."""
        if not len(self._stretches) or not len(rows):
            return rows
        times = np.where(rows["launch_ns"] == NO_TIME, rows["start_ns"], rows["launch_ns"])
        chances, is_early = self._at(times)
        chances[is_early & (rows["op_id"] == 0)] = 0
        chances[rows["op_id"] <= CAPTURED] = 1
        ids, names = rows["op_id"].copy(), rows["op"].copy()
        ids[chances == 0], names[chances == 0] = 0, ""
        return rows.replace(probability=chances, op_id=ids, op=names)

    def _at(self, times: Array) -> tuple[Array, Array]:
        """The probability at each time, and whether an unobserved op may still have been open."""
        at = self._stretches["start_ns"].searchsorted(times, "right") - 1
        around = self._stretches.take(at)
        is_inside = (at >= 0) & (times < around["end_ns"])
        chances = np.where(is_inside, around["probability"], np.float32(1))
        chances[times < self._forgotten_ns] = 0
        return chances, is_inside & around["mid_step"] & (times < around["start_ns"] + _RUN_IN_NS)
