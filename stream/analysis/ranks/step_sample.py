"""Gathers the outlines of steps until all ranks have sent theirs, and replays a sample of them."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...model.outline import Outline, lot_of
from ...model.verdict import Replay
from .causes import FEWEST_STEPS, Diagnosis
from .layout import group_sizes_of, stages_of
from .rank_usage import WINDOW_NS
from .step_graph import NoVerdictError, StepGraph

MOST_STEPS, MOST_ROWS = 64, 1 << 19
_KEPT_LONGER = 16  # steps, which stay for ten minutes if there are no newer ones
_WAITING_ROWS = 4096  # of each rank
_OUTLIERS, _OUTLYING = 2, 1.5


class Replayed(NamedTuple):
    replay: Replay
    stages: dict[int, int] = {}  # noqa: RUF012 (never changed). By rank
    group_sizes: list[int] = []  # noqa: RUF012
    costs: dict[int, float] = {}  # noqa: RUF012
    transfer_shares: dict[str, float] = {}  # noqa: RUF012. Of the time in each kind of call
    inferred: bool = False  # some collectives were matched by their order alone


class _Step:
    def __init__(self) -> None:
        self.outlines: dict[int, Outline] = {}
        self.rows = self.at_ns = 0


class StepSample:
    def __init__(self) -> None:
        self.has_news = self.has_outlines = self.has_sends = False
        self._waiting: dict[int, _Step] = {}
        self._whole: dict[int, _Step] = {}
        self._waiting_rows = 0

    def __len__(self) -> int:
        return len(self._whole)

    @property
    def rows(self) -> int:
        return sum(step.rows for step in self._whole.values())

    def add(self, rank: int, outline: Outline, ranks: tuple[int, int], age_ns: int) -> None:
        """`ranks` are how many have been heard, and how many the job has."""
        number = int(outline["step"][0])
        step = self._waiting.setdefault(number, _Step())
        self.has_outlines = True
        self.has_sends = self.has_sends or "send" in outline["name"].tolist()
        if rank not in step.outlines:
            step.outlines[rank], step.at_ns = outline, age_ns
            step.rows += len(outline)
            self._waiting_rows += len(outline)
        if len(step.outlines) >= ranks[1]:
            self._whole[number], self.has_news = step, True
            # A rank sends its steps in order, so earlier ones that still lack one never will be whole.
            for earlier in [own for own in self._waiting if own <= number]:
                self._waiting_rows -= self._waiting.pop(earlier).rows
            while len(self) > MOST_STEPS or (self.rows > MOST_ROWS and len(self) > FEWEST_STEPS):
                del self._whole[max(self._whole, key=lot_of)]
                self.expire(age_ns)
        while self._waiting_rows > _WAITING_ROWS * ranks[0] and len(self._waiting) > FEWEST_STEPS:
            self._waiting_rows -= self._waiting.pop(next(iter(self._waiting))).rows

    def expire(self, age_ns: int) -> None:
        for number, step in list(self._whole.items()):
            if step.at_ns >= age_ns - WINDOW_NS * (1 if len(self) > self._fewest() else 10):
                break
            del self._whole[number]
            self.has_news = True

    def _fewest(self) -> int:
        """A job so large that few steps fit must still make room for new ones."""
        fitting = MOST_ROWS * len(self) // max(self.rows, 1)
        return max(min(_KEPT_LONGER, fitting - 1), FEWEST_STEPS - 1)

    def replayed(self, excuses: Mapping[int, float]) -> Replayed:
        """See `Diagnosis` for the excuses."""
        self.has_news, steps = (
            False,
            _alike([self._whole[at].outlines for at in sorted(self._whole)]),
        )
        if not steps:
            return Replayed(Replay(no_verdict="no step was seen on all ranks"))
        stages = stages_of(steps[-1])
        shape = stages, group_sizes_of(steps[-1], stages)
        try:
            if 2 * len(steps) + 2 * _OUTLIERS < len(self):
                raise NoVerdictError("the steps differ in the calls that they make")
            graph = StepGraph({rank: [step[rank] for step in steps] for rank in stages})
            diagnosis = Diagnosis(graph, stages, excuses)
        except NoVerdictError as error:
            return Replayed(Replay(len(steps), no_verdict=str(error)), *shape)
        replay = diagnosis.replay()
        costs = dict(zip(graph.ranks, diagnosis.costs.round(4).tolist(), strict=True))
        examples = graph.rows.take(graph.examples)
        inferred = bool(np.any((examples["sequence"] < 0) & (examples["peer"] < 0)))
        return Replayed(
            replay, *shape, {} if replay.no_verdict else costs, graph.transfer_shares(), inferred
        )


def _alike(steps: list[dict[int, Outline]]) -> list[dict[int, Outline]]:
    """Those with the usual calls, without a checkpoint or a slow start that stands out."""
    if not steps:
        return []
    ranks = sorted(steps[-1])
    forms = [tuple(len(step.get(rank, ())) for rank in ranks) for step in steps]
    ((usual, _),) = Counter(reversed(forms)).most_common(1)
    steps = [step for step, form in zip(steps, forms, strict=True) if form == usual and all(form)]
    times = np.array([max(own["duration_ns"][0] for own in step.values()) for step in steps])
    longest = times.argsort()[-_OUTLIERS:]
    outliers = set(longest[times[longest] > _OUTLYING * np.median(times)].tolist())
    return [step for at, step in enumerate(steps) if at not in outliers]
