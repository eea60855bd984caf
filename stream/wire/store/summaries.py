"""The parts of digests as the store holds them, and back."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ...analysis.tables.declarations import STORED
from ...analysis.time.split import PARTS
from ...columns.intervals import groups
from ...columns.memo import factorize
from ...model.digest import PHASES, CollectiveCall, Step, Tables
from ...model.interruption import Interruption
from ...model.tally import Tally, sum_by, with_longest
from .tables import NULL, PHASE_COLUMNS, Collectives, Digests, Interruptions, Minutes, Steps

_SUMS = ("count", "total_ns", "bytes")


def stored_tables(tables: Tables) -> Digests:
    own = [(key, tally) for key, tally in tables.items() if tally.names]
    sizes = [len(tally.names) for _, tally in own]
    values = np.zeros((sum(sizes), len(_SUMS)), np.int64)
    longest = np.full((len(values), 2), NULL)
    for ((answer, _), tally), last in zip(own, itertools.accumulate(sizes), strict=True):
        width = STORED[answer].kept_width
        values[last - len(tally.names) : last, :width] = tally.values[:, :width]
        if tally.longest is not None:
            longest[last - len(tally.names) : last] = tally.longest
    return Digests(dict(zip(_SUMS, values.T, strict=True))).replace(
        max_ns=longest[:, 0],
        max_start_ns=np.where(longest[:, 1] == 0, NULL, longest[:, 1]),
        answer=np.array([answer for (answer, _), _ in own], object).repeat(sizes),
        device=np.array([device for (_, device), _ in own], np.int64).repeat(sizes),
        name=np.array([name for _, tally in own for name in tally.names], object),
    )


def summed_tables(digests: Digests) -> Tables:
    """Of rows of one process."""
    answers, index = factorize(digests["answer"])
    tables = {}
    for key, at in groups(index.astype(np.int64) << 16 | (digests["device"] + 1) & 0xFFFF):
        if (answer := answers[key >> 16]) in STORED:  # a later release may have more
            names, slots = factorize(digests["name"].take(at))
            columns = _SUMS[: STORED[answer].kept_width]
            sums = [sum_by(slots, digests[name].take(at), len(names)) for name in columns]
            found = Tally(names, np.column_stack(sums))
            if (longest := digests["max_ns"].take(at)).max() >= 0:
                found = with_longest(found, slots, longest, digests["max_start_ns"].take(at))
            tables[answer, (key & 0xFFFF) - 1] = found.renamed(str)
    return tables


def stored_steps(steps: Sequence[Step]) -> Steps:
    if not steps:
        return Steps()
    numbers, starts, ends, splits, are_slow, paces, coverages, phases, _ = zip(*steps, strict=True)
    parts = {f"{part}_ns": [split.get(part, NULL) for split in splits] for part in PARTS}
    parts |= {f"{phase}_ns": [own.get(phase, NULL) for own in phases] for phase in PHASES}
    parts["gpu_pace_ns"], durations = [pace or NULL for pace in paces], np.subtract(ends, starts)
    parts["op_coverage"] = [np.nan if share is None else share for share in coverages]
    return Steps.of(number=numbers, start_ns=starts, duration_ns=durations, slow=are_slow, **parts)


def steps_from(stored: Steps) -> list[Step]:
    own = "number", "start_ns", "duration_ns", "slow", "gpu_pace_ns", "op_coverage"
    rows, steps = stored.tuples(*own, *(f"{part}_ns" for part in PARTS)), []
    phases = (
        dict(zip(PHASES, times, strict=True)) if times[0] >= 0 else {}
        for times in stored.tuples(*PHASE_COLUMNS)
    )
    for number, start_ns, duration_ns, is_slow, pace_ns, coverage, *parts in rows:
        split = dict(zip(PARTS, parts, strict=True)) if parts[0] >= 0 else {}
        end_ns, coverage = start_ns + duration_ns, None if math.isnan(coverage) else coverage
        step = Step(number, start_ns, end_ns, split, is_slow, max(pace_ns, 0), coverage)
        steps.append(step._replace(phases=next(phases)))
    return steps


def as_minutes(steps: Steps) -> Minutes:
    """Each step as a period of its own, so that one computation serves steps and minutes."""
    steps = steps.where(steps["number"] != 0) if steps["number"].any() else steps
    times = dict.fromkeys(("step_total_ns", "step_median_ns", "step_max_ns"), steps.times)
    times |= {"host_median_ns": steps["duration_ns"], "op_coverage": steps["op_coverage"]}
    times |= {name: steps[name] for name in PHASE_COLUMNS}
    parts = ("busy_ns", "idle_ns", "exposed_communication_ns")
    return Minutes({name: np.maximum(steps[name], 0) for name in parts}).replace(
        start_ns=steps["start_ns"], end_ns=steps.ends, steps=np.ones(len(steps), np.int64), **times
    )


def stored_interruptions(interruptions: Sequence[Interruption]) -> Interruptions:
    if not interruptions:
        return Interruptions()
    columns = zip(*interruptions, strict=True)
    return Interruptions.of(**dict(zip(Interruption._fields, columns, strict=True)))


def stored_calls(calls: Sequence[CollectiveCall]) -> Collectives:
    names, sizes, numbers, collectives, starts, ends, orders = zip(*calls, strict=True)
    return Collectives.of(
        start_ns=starts,
        duration_ns=np.subtract(ends, starts),
        name=collectives,
        group_name=names,
        group_size=sizes,
        number=numbers,
        numbering=orders,
    )


def calls_from(stored: Collectives) -> list[CollectiveCall]:
    names = "group_name", "group_size", "number", "name", "start_ns", "end_ns", "numbering"
    return [CollectiveCall(*row) for row in stored.replace(end_ns=stored.ends).tuples(*names)]
