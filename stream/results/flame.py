"""A flame graph of one process, from its tables."""

from collections import Counter

from ..model.digest import Tables
from ..model.frames import PythonFrame, parsed_frame
from ..model.tally import Tally, merge
from .records import Record

WEIGHTS = ("wall", "idle")
_LEAST_SHARE = 0.002  # a narrower frame cannot be seen


class FlameFrame(PythonFrame):
    depth: int
    offset_ns: int
    total_ns: int


class Flame(Record):
    weight: str
    whole: bool  # False if only lines are left of the stacks
    total_ns: int
    frames: list[FlameFrame]


def weighted_stacks(tables: Tables, weight: str) -> tuple[Tally | None, bool]:
    """The time in each stack, and whether the stacks are whole.

    Summaries in the store and on a hub have only the idle time by line.
    """
    for table in ("stacks" if weight == "wall" else "idle_stacks", "lines"):
        if found := [tally for (name, _), tally in tables.items() if name == table]:
            return merge(found), table != "lines"
    return None, True


def describe_flame(tables: Tables, weight: str) -> Flame:
    """Each frame comes after its caller, and the heavier of two siblings first."""
    stacks, is_whole = weighted_stacks(tables, weight)
    times = [(name.split("\n"), ns) for name, ns in stacks.column().items()] if stacks else []
    total_ns, frames = sum(ns for _, ns in times), list[FlameFrame]()

    def add_callees(own: list[tuple[list[str], int]], depth: int, start_ns: int) -> None:
        callees: dict[str, list[tuple[list[str], int]]] = {}
        weights = Counter[str]()
        for stack, time_ns in own:
            if len(stack) > depth:
                callees.setdefault(stack[depth], []).append((stack, time_ns))
                weights[stack[depth]] += time_ns
        for text, time_ns in weights.most_common():
            if time_ns > _LEAST_SHARE * total_ns:
                frame = parsed_frame[text].as_data()
                frames.append(
                    FlameFrame(**frame, depth=depth, offset_ns=start_ns, total_ns=time_ns)
                )
                add_callees(callees[text], depth + 1, start_ns)
                start_ns += time_ns

    add_callees(times, 0, 0)
    return Flame(weight if is_whole else "idle", is_whole, total_ns, frames)
