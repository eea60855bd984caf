"""How the ranks of one job compare, as the page, `top`, the metrics and `report` get it."""

from typing import Any

from msgspec import Struct, structs

from ...model.text import ranks_text
from ...model.verdict import NO_OUTLINES, Layout, Replay
from .waits import FEWEST_COLLECTIVES

TITLES = {
    "straggler": "A straggler",
    "stage_imbalance": "A long pipeline stage",
    "pipeline_bubble": "Too few microbatches",
    "uneven_work": "Uneven work",
    "gc": "Garbage collection",
    "slow_link": "A slow link",
    "waiting_for_a_rank": "Waiting for one rank",
}


class Straggler(Struct):
    rank: int
    share: float  # of the time, which the others lose by waiting for it
    instead: str  # what it spent more time on than they did; may be empty
    inferred: bool
    line: str = ""  # likewise, in words
    text: str = ""

    def __post_init__(self) -> None:
        places = ", at ".join(filter(None, (self.instead, self.line)))
        self.text = f"the others wait for rank {self.rank} {self.share:.0%} of the time"
        self.text += f", while it is in {places}" if places else ""
        self.text += " (inferred from issue order)" if self.inferred else ""

    @property
    def details(self) -> dict[str, Any]:
        """Of its incident."""
        return {name: value for name, value in structs.asdict(self).items() if name != "text"}


class JobSummary(Struct):
    job: str
    ranks: int
    matched: int
    inferred: int  # of those that were matched
    lacks_sequence: bool
    in_step: bool
    waited_ns: list[tuple[int, int]]  # by rank
    stragglers: list[Straggler]
    has_suspect: bool = False  # one that is not named yet
    doubt: str = ""  # why the waits in collectives cannot rule a straggler out
    replay: Replay = Replay(no_verdict=NO_OUTLINES)
    layout: Layout | None = None
    costs: list[tuple[int, float]] = []  # by rank, as shares of the step
    transfer_shares: dict[str, float] = {}  # of the time in each collective; the rest is waiting
    # These follow from the others.
    imbalance: float | None = None
    verdict: str = ""

    def __post_init__(self) -> None:
        replay = self.replay
        if replay.even_ns and not replay.no_verdict:
            self.imbalance = round(replay.replayed_ns / replay.even_ns, 3)
        said = [late.text for late in self.stragglers] + [
            f"{TITLES.get(cause.rule, cause.rule).lower()} ({ranks_text(cause.ranks)}) "
            f"costs {cause.share:.0%} of the step"
            for cause in replay.causes
            if cause.rule != "straggler"
        ]
        self.verdict = "; ".join(said) or self._without_a_cause()

    def _without_a_cause(self) -> str:
        if self.has_suspect:
            return "no verdict yet"
        if not self.replay.no_verdict:
            return "no rank, stage or link holds the others up"
        doubt = self.doubt or "the ranks are not in step" * (not self.in_step)
        doubt = doubt or "too few collectives were matched" * (self.matched < FEWEST_COLLECTIVES)
        if doubt:
            return "no verdict: " + ", and ".join(dict.fromkeys((doubt, self.replay.no_verdict)))
        return f"no straggler, and no verdict on other causes: {self.replay.no_verdict}"
