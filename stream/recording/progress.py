"""How far a process's steps had got at any time. A week of them is read only where it matters."""

import itertools

import numpy as np

from ..columns.table import Array
from ..model.recorded import RecordedProcess
from ..model.rows import FOREVER, NO_TIME, Period
from ..wire.store.tables import Minutes
from .recording import Recording
from .selection import STEP_LAG_NS

_MOST_STEPS = 2000  # of a run whose steps are all read
_NO_STEPS = np.zeros((0, 4), np.int64)


class Progress:
    def __init__(
        self, recording: Recording, recorded: RecordedProcess, minutes: Minutes, times: list[int]
    ) -> None:
        """It is exact at the first step, at the last and at `times`, if those steps are left."""
        minutes = minutes.where(minutes["last_step"] >= 0)
        rows = _stretches(recording, recorded, minutes, times) if len(minutes) else _NO_STEPS
        self.starts, self.ends, self.times, self._counts = (rows[:, at] for at in range(4))
        self.steps = int(self._counts.sum())
        whole = minutes.where(minutes["steps"] > 0)
        self.usual_ns = int(np.median(whole["host_median_ns"][:3])) if len(whole) else 0
        self.has_startup = bool(len(minutes)) and not minutes["first_step"][0]
        if self.has_startup:  # which step 0 holds. Its own part is taken to be as long as usual
            self.starts[0] = max(self.starts[0], self.ends[0] - self.usual_ns)
            self.times[0] = self.ends[0] - self.starts[0]

    @property
    def period(self) -> Period:
        return int(self.starts[0]), int(self.ends[-1])

    def steps_by(self, time_ns: int) -> int:
        """How many had ended."""
        at = int(self.ends.searchsorted(time_ns, "right"))
        before = int(self._counts[:at].sum())
        if at == len(self.ends) or time_ns <= self.starts[at]:
            return before
        share = (time_ns - self.starts[at]) / (self.ends[at] - self.starts[at])
        return before + int(share * self._counts[at])

    def start_of_step(self, time_ns: int) -> int:
        """Of the one at that time, if it was read."""
        at = int(self.ends.searchsorted(time_ns, "right"))
        is_single = at < len(self.ends) and self._counts[at] == 1
        return min(int(self.starts[at]), time_ns) if is_single else time_ns

    def around(self, time_ns: int) -> Period:
        """From the end of a step to the end of the next, as far as that is known."""
        at = int(self.ends.searchsorted(time_ns, "right"))
        since_ns = int(self.ends[at - 1]) if at else 0
        return since_ns, int(self.ends[at]) if at < len(self.ends) else FOREVER


def _stretches(
    recording: Recording, recorded: RecordedProcess, minutes: Minutes, times: list[int]
) -> Array:
    """A row for each step that is read, and for the many between two of those.

    Its columns are the start, the end, the time that lies in steps, and their number.
    """
    is_read = np.full(len(minutes), minutes["steps"].sum() <= _MOST_STEPS)
    is_read[[0, -1]] = True
    for time_ns in times:  # a step is in the first minute that ends after it, or in the next
        first, last = minutes["end_ns"].searchsorted([time_ns, time_ns + STEP_LAG_NS])
        is_read[first : last + 2] = True
    edges = [0, *(np.flatnonzero(np.diff(is_read)) + 1).tolist(), len(minutes)]
    parts = [minutes.between(*own) for own in itertools.pairwise(edges)]
    read = [_read(recording, recorded, part) for part in parts[::2]]
    found = read[:1]
    for skipped, (before, after) in zip(parts[1::2], itertools.pairwise(read), strict=True):
        sums = skipped["step_total_ns"].sum(), skipped["steps"].sum()
        found += [np.array([[before[-1, 1], after[0, 0], *sums]]), after]
    starts, ends, spent, counts = np.concatenate(found).T
    ends = np.maximum.accumulate(ends)  # a clock can be set back
    starts = starts.clip(np.append(NO_TIME, ends[:-1]), ends)
    return np.column_stack([starts, ends, np.minimum(spent, ends - starts), counts])


def _read(recording: Recording, recorded: RecordedProcess, minutes: Minutes) -> Array:
    from_ns, to_ns = int(minutes["start_ns"][0]), int(minutes["end_ns"][-1])
    steps = recording.steps({recorded: (from_ns - STEP_LAG_NS, to_ns)})[recorded]
    first, last = minutes["first_step"].min(), minutes["last_step"].max()
    steps = steps.where((steps["number"] >= first) & (steps["number"] <= last))
    time_ns, count = (int(minutes[name].sum()) for name in ("step_total_ns", "steps"))
    if len(steps) >= count + (first == 0):
        ones = np.ones(len(steps), np.int64)
        return np.column_stack([steps["start_ns"], steps.ends, steps["duration_ns"], ones])
    # Single steps are given up before minutes are.
    rows = []
    if first == 0:
        from_ns = recorded.extent.startup_ns or to_ns - time_ns
        rows.append((recorded.start_ns, from_ns, 0, 1))
    if count:
        rows.append((from_ns, min(to_ns, from_ns + time_ns), time_ns, count))
    return np.array(rows, np.int64)
