"""Gathers the outlines of steps until all ranks have sent theirs, and replays a sample of them."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from msgspec import Struct, structs

from ....model.outline import Outline, lot_of
from ....model.verdict import NO_OUTLINES, Replay
from ..rank_usage import WINDOW_NS
from .causes import FEWEST_STEPS, diagnose, steps_to_rule_out
from .layout import group_sizes_of, stages_of
from .step_graph import NoVerdictError, StepGraph
from .trials import Trials

MOST_STEPS, _MOST_ROWS = 64, 1 << 19
FEW_STEPS = 16
_REPLAY_NS, _NS_A_ROW = 5 * 10**9, 30_000  # between two replays
_CHANGE = 0.03
_WAITING_ROWS = 4096  # of each rank
_OUTLIERS, _OUTLYING = 2, 1.5
_LEFT_OUT = 1.1  # by which the steps that are not replayed may raise the mean


class Replayed(Struct, frozen=True):
    replay: Replay = Replay(no_verdict=NO_OUTLINES)
    stages: dict[int, int] = {}  # by rank
    group_sizes: list[int] = []
    costs: dict[int, float] = {}
    transfer_shares: dict[str, float] = {}  # of the time in each kind of call
    inferred: bool = False  # some collectives were matched by their order alone
    most_savings: dict[int, float] = {}  # see Trials


class _Step:
    def __init__(self) -> None:
        self.outlines: dict[int, Outline] = {}
        self.rows = self.at_ns = 0


class StepSample:
    """Times are the job's age."""

    def __init__(self) -> None:
        self.latest, self.has_sends = Replayed(), False
        self._waiting: dict[int, _Step] = {}
        self._whole: dict[int, _Step] = {}
        self._waiting_rows = self._rows = self._replayed_ns = self._last_step_ns = 0
        self._has_news = False

    def is_young(self, steps: int, ranks: int) -> bool:
        """Whether a verdict may be about to come, for a job that has had so many steps."""
        if not self._whole or not self.latest.replay.no_verdict:
            return False
        is_awaited = self._has_news and FEWEST_STEPS <= len(self._whole) <= FEW_STEPS
        return is_awaited or steps < steps_to_rule_out(max(ranks, 2)) + _OUTLIERS

    def add(self, rank: int, outline: Outline, ranks: tuple[int, int], age_ns: int) -> None:
        """`ranks` are how many have been heard, and how many the job has."""
        number = int(outline["step"][0])
        step = self._waiting.setdefault(number, _Step())
        self._has_news |= self.latest.replay.no_verdict == NO_OUTLINES
        self.has_sends = self.has_sends or "send" in outline["name"].tolist()
        if rank not in step.outlines:
            step.outlines[rank], step.at_ns = outline, age_ns
            step.rows += len(outline)
            self._waiting_rows += len(outline)
        if len(step.outlines) >= ranks[1]:
            # A rank sends its steps in order, so an earlier one that lacks a rank always will.
            for earlier in [own for own in self._waiting if own <= number]:
                self._waiting_rows -= self._waiting.pop(earlier).rows
            self._keep(number, step)
            self._last_step_ns = int(outline["duration_ns"][0])
        while self._waiting_rows > _WAITING_ROWS * ranks[0] and len(self._waiting) > FEWEST_STEPS:
            self._waiting_rows -= self._waiting.pop(next(iter(self._waiting))).rows

    def _keep(self, number: int, step: _Step) -> None:
        if number in self._whole:  # as in each lap of a replayed file
            self._remove(number)
        self._whole[number], self._has_news = step, True
        self._rows += step.rows
        self._expire(step.at_ns)
        if len(self._whole) > MOST_STEPS:
            self._remove(max(self._whole, key=lot_of))
        while self._rows > _MOST_ROWS and len(self._whole) > FEWEST_STEPS:
            self._remove(next(iter(self._whole)))

    def _remove(self, number: int) -> None:
        self._rows -= self._whole.pop(number).rows
        self._has_news = True

    def _expire(self, age_ns: int) -> None:
        """Slow steps stay for longer, so that there are enough of them."""
        for number, step in list(self._whole.items()):
            if step.at_ns >= age_ns - WINDOW_NS * (1 if len(self._whole) > FEW_STEPS else 10):
                break
            self._remove(number)

    def is_due(self, age_ns: int, at_once: bool) -> bool:
        """It is replayed more often while it is new or the pace changes, but never all the time."""
        steps, replay = len(self._whole), self.latest.replay
        usual_ns = _REPLAY_NS if steps > FEW_STEPS else _REPLAY_NS // 5
        has_changed = abs(self._last_step_ns - replay.step_ns) > _CHANGE * replay.step_ns
        due_ns = self._replayed_ns + max(
            usual_ns, self._rows * _NS_A_ROW // (3 if has_changed else 1)
        )
        if at_once or age_ns >= due_ns or replay.steps < FEWEST_STEPS == steps:
            self._expire(age_ns)
            return self._has_news
        return False

    def replay(self, excuses: Mapping[int, float], age_ns: int) -> None:
        """See `Trials` for the excuses."""
        self._has_news, self._replayed_ns = False, age_ns
        self.latest = _replayed([self._whole[at].outlines for at in sorted(self._whole)], excuses)


def _replayed(sampled: list[dict[int, Outline]], excuses: Mapping[int, float]) -> Replayed:
    if not (steps := _alike(sampled)):
        return Replayed(Replay(no_verdict="no step was seen on all ranks"))
    stages = stages_of(steps[-1])
    shape = stages, group_sizes_of(steps[-1], stages)
    try:
        if 2 * (len(steps) + _OUTLIERS) < len(sampled):
            raise NoVerdictError("the steps differ in the calls that they make")
        graph = StepGraph({rank: [step[rank] for step in steps] for rank in stages})
        trials = Trials(graph, stages, excuses)
    except NoVerdictError as error:
        return Replayed(Replay(len(steps), no_verdict=str(error)), *shape)
    replay, examples = diagnose(trials), graph.rows.only("sequence", "peer").take(graph.examples)
    if (
        not replay.causes
        and not replay.no_verdict
        and _mean_ns(sampled) > _LEFT_OUT * _mean_ns(steps)
    ):
        why = "steps that make other calls than the rest are much slower"
        replay = structs.replace(replay, no_verdict=why, critical_path=[])
    inferred = bool(np.any((examples["sequence"] < 0) & (examples["peer"] < 0)))
    costs = {} if replay.no_verdict else trials.costs()
    most_savings = trials.most_savings(has_verdict=not replay.no_verdict)
    return Replayed(replay, *shape, costs, graph.transfer_shares(), inferred, most_savings)


def _time_ns(step: dict[int, Outline]) -> int:
    return int(max(outline["duration_ns"][0] for outline in step.values()))


def _mean_ns(steps: list[dict[int, Outline]]) -> float:
    """Without the slowest few."""
    return float(np.mean(sorted(map(_time_ns, steps))[: max(len(steps) - _OUTLIERS, 1)]))


def _alike(steps: list[dict[int, Outline]]) -> list[dict[int, Outline]]:
    """Those with the usual calls, without a checkpoint or a slow start that stands out."""
    if not steps:
        return []
    ranks = sorted(steps[-1])
    forms = [tuple(len(step.get(rank, ())) for rank in ranks) for step in steps]
    ((usual, _),) = Counter(reversed(forms)).most_common(1)
    steps = [step for step, form in zip(steps, forms, strict=True) if form == usual and all(form)]
    if len(steps) < FEWEST_STEPS + _OUTLIERS:
        return steps
    times = np.array(list(map(_time_ns, steps)))
    longest = times.argsort()[-_OUTLIERS:]
    outliers = set(longest[times[longest] > _OUTLYING * np.median(times)].tolist())
    return [step for at, step in enumerate(steps) if at not in outliers]
