"""Which rank the others wait for. It compares durations, so the hosts' clocks need not agree."""

import heapq
import itertools
import statistics
from collections import Counter, deque
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, structs

from ...columns.intervals import covered_before, union
from ...columns.table import Array
from ...model.digest import STEPS, CollectiveCall, Digest, Order, Standing
from ...model.extent import CPU
from ...model.frames import parsed_frame
from ...model.process import REPLAY_HOST, Process
from ...model.rows import Period
from ...model.tally import COUNT, OTHER
from ..budget.step_coverage import MOST_COST
from ..stacks.lines import by_line
from ..tables.classify import COMMUNICATION, SYNCHRONISING
from ..tables.view import as_shown, coverage_of
from ..time.idle import STARTUP, UNOBSERVED, in_words
from .collective_numbers import IN_GRAPH, MAX_GROUPS
from .matching import ByOrder, BySequence, Match

MAX_RANKS = 1 << 16
WINDOW_NS = 60 * 10**9
WINDOW_WAITS = 1 << 19  # one per rank and collective
FEWEST_COLLECTIVES = 12
LEAST_SHARE = 0.1  # of the time that the others must have waited for it
# Among equals, a rank waits about as long as it is waited for.
LEAST_RATIO = 3
_OUTLIERS = 2  # one late start or one checkpoint does not make a straggler
_GROWTH = 1.1
_USES_KEPT, _PHASES_KEPT = 24, 256
_BILL_ERROR = 2  # what we cost a rank is under this many times its estimate
_LINE_WAIT_NS = 8 * 10**9  # a verdict waits this long for the ranks' stacks
_NO_REASONS = COMMUNICATION, "collective:", f"{UNOBSERVED}:", f"{STARTUP}:"


class Straggler(Struct):
    rank: int
    share: float  # of the time, which the others spent waiting for it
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
    """How the ranks of one job compare."""

    job: str
    ranks: int
    matched: int
    inferred: int  # of those that were matched
    lacks_sequence: bool
    in_step: bool
    waited_ns: list[tuple[int, int]]  # by rank
    stragglers: list[Straggler]
    has_suspect: bool = False  # one that is not named yet


class _Waits(NamedTuple):
    ranks: Array
    waits_ns: Array
    last_rank: int
    caused_ns: int  # how long the others waited for that one, at the median
    began_ns: int  # on its clock
    at_ns: int  # the job's age
    inferred: bool
    our_share: float  # the most of its time that went to our observing more of it than of them


class _Rank:
    def __init__(self, process: Process) -> None:
        self.process, self.waited_ns = process, 0
        self.waited_before_ns = 0  # under an earlier process of this rank
        self.entered: dict[str, CollectiveCall] = {}
        self.uses: Counter[str] = Counter()  # where its time has gone lately
        self.lines: Counter[str] = Counter()
        self._visits: deque[Period] = deque(maxlen=_PHASES_KEPT)  # of regular phases
        self._step_starts: deque[int] = deque(maxlen=_PHASES_KEPT)
        self.lately_ns = 1.0
        # The steps that `lines` cover, or the time if there are none. It lags by up to a recording.
        self.sampled, self._unsampled_ns = 0.0, 0
        self.age_ns = 0
        self.calls_ns = 0  # the time that the calls of its latest digest span
        self.has_stacks, self._line_table = False, "lines"
        self.coverage, self._most_cost_share, self._has_steps = 1.0, 1.0, False

    def cost_share_beyond(self, coverage: float) -> float:
        """The most of its time that it would save at that coverage."""
        return min(max(self.coverage - coverage, 0) * (1 - 1 / MOST_COST), self._most_cost_share)

    def outside_phases(self, caused: list[_Waits]) -> list[int]:
        """Of the waits for it, those that it did not spend in a regular phase."""
        ends, times = np.array([(one.began_ns, one.caused_ns) for one in caused]).T
        # A visit begins with its step. What comes in every step is no phase, but a slow rank.
        starts = {start_ns for start_ns, _ in self._visits}
        pairs = filter(starts.issuperset, itertools.pairwise(self._step_starts))
        in_a_row = set(itertools.chain.from_iterable(pairs))
        if visits := [visit for visit in self._visits if visit[0] not in in_a_row]:
            phases = union(*np.array(visits).T)
            covered = covered_before(*phases, ends) - covered_before(*phases, ends - times)
            times = times[2 * covered < times]
        return [*map(int, times)]

    def _follow_cost(self, digest: Digest) -> None:
        if digest.steps:
            # A capture that makes ops cost more than usual counts as one more whole of them.
            shares = (2 if step.op_coverage is None else step.op_coverage for step in digest.steps)
            self.coverage, self._has_steps = statistics.fmean(shares), True
        elif not self._has_steps:
            coverage = coverage_of([digest.tables])
            self.coverage = 1 if coverage is None else coverage
        if bill := digest.tables.get(("cost", CPU)):
            times = Counter(bill.column())
            share = times["overhead"] / max(times["overhead"] + times["own"], 1)
            self._most_cost_share = _BILL_ERROR * share if self.coverage <= 1 else 1

    def add(self, digest: Digest) -> None:
        self._follow_cost(digest)
        period_ns = digest.end_ns - digest.start_ns
        self.age_ns += period_ns
        self.entered = digest.entered
        self._visits += digest.regular
        self._step_starts += [step.start_ns for step in digest.steps[-_PHASES_KEPT:]]
        if calls := digest.collectives:
            self.calls_ns = max(call.end_ns for call in calls) - min(
                call.start_ns for call in calls
            )
        self.has_stacks |= bool(digest.stacks)
        kept = 0.5 ** (4 * period_ns / WINDOW_NS)
        uses = Counter({key: int(ns * kept) for key, ns in self.uses.most_common(_USES_KEPT)})
        for (table, _), one in as_shown(digest.tables).items():
            if table in ("idle", "classes"):
                uses.update(one.column())
        self.uses, self.lately_ns = uses, self.lately_ns * kept + period_ns
        lines = Counter({key: int(ns * kept) for key, ns in self.lines.most_common(_USES_KEPT)})
        self.sampled *= kept
        if digest.steps and self._line_table == "lines":  # start-up takes each rank its own time
            lines, self.sampled, self._line_table = Counter(), 0, "step_lines"
        for (table, _), one in digest.tables.items():
            if table == self._line_table:
                lines.update(by_line(one).column())
        self.lines = lines
        self.sampled += self._newly_sampled(digest)

    def _newly_sampled(self, digest: Digest) -> int:
        """Not the sum of the lines: with a GPU they hold idle time, and a rank may have none."""
        if self._line_table == "step_lines":
            in_steps = digest.tables.get(("step_lines", CPU))
            return in_steps.column(COUNT).get(STEPS, 0) if in_steps else 0
        time_ns = self._unsampled_ns + digest.end_ns - digest.start_ns
        have_come = any(table in ("lines", "stacks") for table, _ in digest.tables)
        self._unsampled_ns = 0 if have_come else time_ns
        return time_ns - self._unsampled_ns


class Job:
    """The ranks of one distributed job."""

    def __init__(self, most_matches: int = WINDOW_WAITS // 32) -> None:
        self._most_matches = most_matches
        self.ranks: dict[int, _Rank] = {}
        self.living: set[Process] = set()
        self.matched = self.inferred = 0
        self.is_in_step = True
        self._has_numbered = self._has_unnumbered = False  # among NCCL's calls
        self.stragglers: list[Straggler] = []
        self._matchers: dict[tuple[str, bool], BySequence | ByOrder] = {}
        self._window: deque[_Waits] = deque()
        self._window_waits = 0
        self._age_ns = self._judged_ns = self._judged_matches = 0
        self._replaced: dict[Process, Standing] = {}
        self._told: object = None
        self._has_news = False
        self._suspected_ns: dict[int, int] = {}  # since when each has been a straggler
        self._excused: set[int] = set()  # that are stragglers only by their regular phases

    @property
    def lacks_sequence(self) -> bool:
        """Its PyTorch numbers no calls. One that does has none for those that a library makes."""
        return self._has_unnumbered and not self._has_numbered

    @property
    def has_suspect(self) -> bool:
        """One that is not named yet."""
        return len(self._suspected_ns) > len(self.stragglers)

    def summary(self, name: str) -> JobSummary:
        return JobSummary(
            job=name,
            ranks=len(self.ranks),
            matched=self.matched,
            inferred=self.inferred,
            lacks_sequence=self.lacks_sequence,
            in_step=self.is_in_step,
            waited_ns=[(rank, self.ranks[rank].waited_ns) for rank in sorted(self.ranks)],
            stragglers=list(self.stragglers),
            has_suspect=self.has_suspect,
        )

    def take_standings(self) -> dict[Process, Standing]:
        """Of all ranks, if they have changed since the last call."""
        state = self.matched, self.is_in_step, self.stragglers, len(self.ranks), bool(self.living)
        standings, self._replaced = self._replaced, {}
        if state != self._told or standings:
            self._told, may_change = state, bool(self.living)
            standings |= {
                own.process: self._standing(own, may_change) for own in self.ranks.values()
            }
        return standings

    def _standing(self, own: _Rank, may_change: bool) -> Standing:
        late = next((late for late in self.stragglers if late.rank == own.process.rank), None)
        return Standing(
            *(self.matched, self.inferred, own.waited_ns - own.waited_before_ns, self.is_in_step),
            straggler=(late.share, late.instead, late.inferred) if late else None,
            line=late.line if late else "",
            lacks_sequence=self.lacks_sequence,
            rank=own.process.rank,
            may_change=may_change,
        )

    def add(self, process: Process, digest: Digest) -> None:
        if process.rank not in self.ranks and len(self.ranks) >= MAX_RANKS:
            return
        if process.rank not in self.ranks:
            self.ranks[process.rank] = _Rank(process)
        own = self.ranks[process.rank]
        if own.process is not process:
            self._replaced[own.process] = self._standing(own, may_change=False)
            own.process, own.waited_before_ns = process, own.waited_ns
        own.add(digest)
        own.has_stacks |= process.stack_lag_ns > 0  # the first are on their way
        if self._suspected_ns and ("step_lines", CPU) in digest.tables:
            self._has_news = True  # stacks come after the collectives that they explain
        self._age_ns = max(self._age_ns, own.age_ns)
        clock = process.rank if process.host == REPLAY_HOST else process.host
        self._has_numbered |= any(call.order == Order.GIVEN for call in digest.entered.values())
        for call in digest.collectives:
            key = call.group, call.order == Order.GIVEN
            self._has_numbered |= key[1]
            could_be_numbered = call.group != "gloo" and not call.group.endswith(IN_GRAPH)
            self._has_unnumbered |= could_be_numbered and not key[1]
            if key not in self._matchers and len(self._matchers) < 16 * MAX_GROUPS:
                self._matchers[key] = BySequence() if key[1] else ByOrder()
            if call.size > 1 and key in self._matchers:
                for match in self._matchers[key].add(process.rank, clock, call):
                    self._take(match, inferred=not key[1])

    def forget_calls(self, rank: int) -> None:
        """Those of the process that had this rank before. Its successor counts from one again."""
        if rank in self.ranks:
            for matcher in self._matchers.values():
                matcher.forget(rank)

    def _take(self, match: Match | None, inferred: bool) -> None:
        self._has_news = True
        self.is_in_step = match is not None
        if match is None:
            self.stragglers = [one for one in self.stragglers if not one.inferred]
            if any(one.inferred for one in self._window):
                self._window = deque(one for one in self._window if not one.inferred)
                self._window_waits = sum(len(one.ranks) for one in self._window)
            return
        self.matched += 1
        self.inferred += inferred
        calls = list(match.values())
        if calls[0].name not in SYNCHRONISING:
            return
        durations = np.array([call.end_ns - call.start_ns for call in calls])
        waits, last = durations - durations.min(), int(durations.argmin())
        for rank, wait_ns in zip(match, waits.tolist(), strict=True):
            self.ranks[rank].waited_ns += wait_ns
        ranks, caused_ns = np.array(list(match)), int(np.sort(waits)[(len(waits) + 1) // 2])
        last_rank, times = int(ranks[last]), (calls[last].start_ns, self._age_ns)
        coverages = (self.ranks[rank].coverage for rank in match if rank != last_rank)
        our_share = self.ranks[last_rank].cost_share_beyond(statistics.median([*coverages] or [1]))
        self._window.append(_Waits(ranks, waits, last_rank, caused_ns, *times, inferred, our_share))
        self._window_waits += len(ranks)
        while self._window_waits > WINDOW_WAITS or len(self._window) > self._most_matches:
            self._window_waits -= len(self._window.popleft().ranks)

    def judge(self, at_once: bool = False) -> list[Straggler]:
        """Update `stragglers`, and return those that are news. A regular phase has been told.

        It does so each second of the job, and sooner while the evidence is growing quickly.
        """
        window = self._window
        has_grown = self.matched > _GROWTH * self._judged_matches
        if not (at_once or has_grown or self._age_ns >= self._judged_ns + 10**9):
            return []
        # Slow steps keep enough collectives for a verdict, but none is kept for ever.
        while window and window[0].at_ns < self._age_ns - WINDOW_NS * (
            1 if len(window) > 4 * FEWEST_COLLECTIVES else 10
        ):
            self._window_waits -= len(window.popleft().ranks)
            self._has_news = True
        if not self._has_news:
            return []
        self._judged_ns, self._judged_matches, self._has_news = self._age_ns, self.matched, False
        before = {one.rank for one in self.stragglers}
        told, self._excused = before - self._excused, set()
        found = self._verdict() if len(window) >= FEWEST_COLLECTIVES else []
        known = self._suspected_ns
        self._suspected_ns = {one.rank: known.get(one.rank, self._age_ns) for one in found}
        self.stragglers = [one for one in found if one.rank in before or not self._awaits_line(one)]
        self._has_news = len(self.stragglers) < len(found)
        self._excused -= told
        return [one for one in self.stragglers if one.rank not in told | self._excused]

    def _awaits_line(self, found: Straggler) -> bool:
        is_recent = self._age_ns < self._suspected_ns[found.rank] + _LINE_WAIT_NS
        may_come = bool(self.living) and self.ranks[found.rank].has_stacks
        return is_recent and may_come and not found.line

    def _verdict(self) -> list[Straggler]:
        blame: dict[int, list[_Waits]] = {}
        for one in self._window:
            blame.setdefault(one.last_rank, []).append(one)
        found = []
        for rank, own in blame.items():
            caused_ns = _without_outliers([one.caused_ns for one in own])
            period_ns = max(
                self.ranks[rank].calls_ns,
                abs(own[-1].began_ns - own[0].began_ns),
                self._window[-1].at_ns - self._window[0].at_ns,
                1,
            )
            # Where the others waited, since that is where a difference in coverage tells.
            our_share = sum(one.our_share * one.caused_ns for one in own) / max(
                sum(one.caused_ns for one in own), 1
            )
            if caused_ns < (least_ns := (LEAST_SHARE + our_share) * period_ns):
                continue
            # In all its groups, which clears a rank that is late only because it waited elsewhere.
            waits = [int(one.waits_ns[one.ranks == rank].sum()) for one in self._window]
            if caused_ns > LEAST_RATIO * _without_outliers(waits):
                share, inferred = min(caused_ns / period_ns, 1), any(one.inferred for one in own)
                found.append(
                    Straggler(rank, share, self._instead(rank), inferred, self._line(rank))
                )
                if _without_outliers(self.ranks[rank].outside_phases(own)) < least_ns:
                    self._excused.add(rank)
        return sorted(found, key=lambda one: -one.share)

    def _instead(self, rank: int) -> str:
        own, others = self.ranks[rank], [one for at, one in self.ranks.items() if at != rank]
        excess = {
            key: time_ns / own.lately_ns
            - statistics.median(one.uses[key] / one.lately_ns for one in others)
            for key, time_ns in own.uses.most_common(_USES_KEPT)
            if key not in _NO_REASONS
        }
        key = max(excess, key=excess.__getitem__, default="")
        if not key or excess[key] < LEAST_SHARE / 4:
            return ""
        return in_words(key) if ":" in key else f"{key} kernels"

    def _line(self, rank: int) -> str:
        own = self.ranks[rank]
        # Beside a rank whose stacks have not come yet, every line would seem to take longer.
        others = [
            one for one in self.ranks.values() if one is not own and one.sampled > own.sampled / 2
        ]
        excess_ns = {
            line: time_ns
            - own.sampled * statistics.median(one.lines[line] / one.sampled for one in others)
            for line, time_ns in own.lines.most_common(_USES_KEPT)
            if others and line != OTHER
        }
        line = max(excess_ns, key=excess_ns.__getitem__, default="")
        is_clear = line and excess_ns[line] >= own.lately_ns * LEAST_SHARE / 2
        return parsed_frame[line].in_words if is_clear else ""

    def absentees(self, rank: int) -> dict[str, Any] | None:
        """The ranks that have not entered a collective which this one has, if that can be told."""
        entered = self.ranks[rank].entered if rank in self.ranks else {}
        given = {group: call for group, call in entered.items() if call.order == Order.GIVEN}
        for group, call in sorted((given or entered).items(), key=lambda item: item[1].start_ns):
            calls = {
                at: one.entered[group] for at, one in self.ranks.items() if group in one.entered
            }
            if any(one.order > Order.COUNTED for one in calls.values()):
                continue
            if not given and not self.is_in_step:
                continue
            absent = {at for at, one in calls.items() if one.number < call.number}
            if call.size == len(self.ranks):
                absent |= self.ranks.keys() - calls.keys()
            if absent:
                return {"collective": call.name, "absent": sorted(absent), "inferred": not given}
        return None


def _without_outliers(values: list[int]) -> int:
    return sum(values) - sum(heapq.nlargest(_OUTLIERS, values))
