"""Which ranks are stages of a pipeline, and which do the same work."""

from collections.abc import Mapping

import numpy as np

from ....model.outline import Outline
from ....model.verdict import Layout


def _upstream(step: Outline) -> int | None:
    """The rank that it hears from before it sends anything. In a ring, none waits for that."""
    is_send, receives = step["name"] == "send", np.flatnonzero(step["name"] == "recv")
    if not len(receives):
        return None
    first, first_send = receives[0], np.append(np.flatnonzero(is_send), len(step))[0]
    if first + step["overlaps"][first] >= first_send or step["peer"][first] < 0:
        return None
    return int(step["peer"][first])


def stages_of(steps: Mapping[int, Outline]) -> dict[int, int]:
    """From one step of each rank. With no pipeline, all are in stage 0."""
    upstream = {rank: _upstream(step) for rank, step in steps.items()}
    stages: dict[int, int] = {}
    waiting = {rank for rank in steps if upstream[rank] not in steps}
    for stage in range(len(steps)):
        stages |= dict.fromkeys(waiting, stage)
        if not (waiting := {rank for rank in steps if upstream[rank] in waiting}):
            break
    return dict.fromkeys(steps, 0) | stages


def group_sizes_of(steps: Mapping[int, Outline], stages: Mapping[int, int]) -> list[int]:
    """Of the groups that the first rank shares only with ranks of its stage."""
    members: dict[str, list[int]] = {}
    for rank, step in steps.items():
        for channel in set(step["channel"][(step["peer"] < 0) & (step["size"] > 1)].tolist()):
            members.setdefault(channel, []).append(rank)
    first = min(steps)
    groups = {frozenset(ranks) for ranks in members.values() if first in ranks}
    within = {ranks for ranks in groups if all(stages[rank] == stages[first] for rank in ranks)}
    # A group of the whole stage beside smaller ones, as for the loss, is no axis of a mesh.
    axes = [ranks for ranks in within if not any(other < ranks for other in within)]
    return sorted(map(len, axes))


def layout_of(stages: Mapping[int, int], group_sizes: list[int]) -> Layout:
    by_stage: dict[int, list[int]] = {}
    for rank in sorted(stages):
        by_stage.setdefault(stages[rank], []).append(rank)
    ranks = [by_stage[stage] for stage in sorted(by_stage)]
    return Layout(len(ranks), max(map(len, ranks)), ranks, group_sizes)
