"""Time in which a process did something other than its steps. Goodput is made from these."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

COMPILATION, CHECKPOINTS, EVALUATION, STALLS = "compilation", "checkpoints", "evaluation", "stalls"
# These take no time. They say that a library has finished a checkpoint, how long it was from the
# launch to the end of the first step, and that the steps go at the pace of a server's traffic.
SAVED, BEGUN, SERVING = "saved", "begun", "serving"


class Interruption(NamedTuple):
    cause: str
    start_ns: int
    end_ns: int
    time_ns: int  # less than its period, once several have been joined
    visits: int = 1


def joined(interruptions: Iterable[Interruption], most: int) -> list[Interruption]:
    """Joins the nearest of one cause until `most` are left. The sums and the last end stay true."""
    ordered = sorted(interruptions)
    lengths = {
        at: later.end_ns - earlier.start_ns
        for at, (earlier, later) in enumerate(itertools.pairwise(ordered), 1)
        if earlier.cause == later.cause
    }
    chosen = set(sorted(lengths, key=lengths.__getitem__)[: max(len(ordered) - most, 0)])
    left: list[Interruption] = []
    for at, later in enumerate(ordered):
        if at in chosen:
            cause, start_ns, end_ns, time_ns, visits = left.pop()
            sums = time_ns + later.time_ns, visits + later.visits
            later = Interruption(cause, start_ns, max(end_ns, later.end_ns), *sums)
        left.append(later)
    return left
