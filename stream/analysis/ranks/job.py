"""The ranks of one distributed job, and the verdict on them. The hosts' clocks need not agree."""

from collections import Counter

import numpy as np
from msgspec import structs

from ...model.digest import CollectiveCall, Digest, Order, Standing
from ...model.frames import parsed_frame
from ...model.outline import Outline
from ...model.process import REPLAY_HOST, Process
from ...model.verdict import NO_OUTLINES, Cause, Replay
from ..tables.classify import POINT_TO_POINT, SYNCHRONISING
from .channels import GLOO, IN_GRAPH
from .collective_numbers import MAX_GROUPS
from .job_summary import JobSummary, Straggler
from .matching import ByOrder, BySequence, Match
from .rank_usage import RankUsage
from .replay.layout import layout_of
from .replay.step_sample import StepSample
from .usages import Usages
from .waits import WINDOW_WAITS, Awaited, WaitWindow

MAX_RANKS = 1 << 16
_GROWTH = 1.1
_LINE_WAIT_NS = 8 * 10**9  # a verdict waits this long for the ranks' stacks
_MOST_NAMED = 8
_MANY_RANKS = 64  # whose standings are told only with each verdict
_EXPLAIN_WAITS = "uneven_work", "gc", "slow_link"


class _Rank:
    def __init__(self, process: Process) -> None:
        self.process, self.waited_ns, self.steps = process, 0, 0
        self.waited_before_ns = 0  # under an earlier process of this rank


class Job:
    def __init__(self, most_matches: int = WINDOW_WAITS // 32) -> None:
        self.ranks: dict[int, _Rank] = {}
        self.living: set[Process] = set()
        self.matched = self.inferred = 0
        self.is_in_step = True
        self.stragglers: list[Straggler] = []
        self.replay = Replay(no_verdict=NO_OUTLINES)  # its causes have their lines and kernels
        self._usages = Usages()
        self._calls_ns: dict[int, int] = {}  # that the calls of a rank's latest digest span
        self._waits, self._sample = WaitWindow(self._usages, most_matches), StepSample()
        self._matchers: dict[tuple[str, bool], BySequence | ByOrder] = {}
        self._in_calls_ns, self._in_transfers_ns = Counter[str](), Counter[str]()
        self._calls = self._matched_calls = self._world_size = 0
        self._has_numbered = self._has_unnumbered = False  # among NCCL's calls
        self._has_sends = self._has_news = self._was_judged = False
        self._age_ns = self._judged_ns = self._judged_matches = 0
        self._replaced: dict[Process, Standing] = {}
        self._told: object = None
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

    @property
    def _doubt(self) -> str:
        if len(self.ranks) < self._world_size:
            return f"only {len(self.ranks):,} of its {self._world_size:,} ranks are here"
        if self._has_sends or self._sample.has_sends:
            return "its ranks also wait in sends and receives"
        return "too few collectives were matched" * (2 * self._matched_calls < self._calls)

    def _transfer_shares(self) -> dict[str, float]:
        """Of all matched calls where there are those, and otherwise of the sampled steps."""
        shares = self._sample.latest.transfer_shares | {
            name: self._in_transfers_ns[name] / time_ns
            for name, time_ns in (+self._in_calls_ns).items()
        }
        return {name: float(f"{shares[name]:.4g}") for name in sorted(shares)}

    def summary(self, name: str) -> JobSummary:
        replayed = self._sample.latest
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
            doubt=self._doubt,
            replay=self.replay,
            layout=layout_of(replayed.stages, replayed.group_sizes) if replayed.stages else None,
            costs=sorted(replayed.costs.items()),
            transfer_shares=self._transfer_shares(),
        )

    def take_standings(self) -> dict[Process, Standing]:
        """Of all ranks, if they have changed since the last call."""
        standings, self._replaced = self._replaced, {}
        if len(self.ranks) > _MANY_RANKS and not self._was_judged and self.living:
            return standings
        self._was_judged, may_change = False, bool(self.living)
        state = self.matched, self.is_in_step, self.stragglers, self.replay, len(self.ranks)
        if (state, may_change) != self._told or standings:
            self._told, first = (state, may_change), min(self.ranks, default=0)
            for rank, own in self.ranks.items():
                standings[own.process] = self._standing(own, may_change, rank == first)
        return standings

    def _standing(self, own: _Rank, may_change: bool, is_first: bool = False) -> Standing:
        rank, replayed = own.process.rank, self._sample.latest
        late = next((late for late in self.stragglers if late.rank == rank), None)
        standing = Standing(
            *(self.matched, self.inferred, own.waited_ns - own.waited_before_ns, self.is_in_step),
            straggler=(late.share, late.instead, late.inferred) if late else None,
            line=late.line if late else "",
            lacks_sequence=self.lacks_sequence,
            rank=rank,
            may_change=may_change,
            stage=replayed.stages.get(rank),
            cost=replayed.costs.get(rank),
        )
        if not is_first:
            return standing
        shape = {"group_sizes": replayed.group_sizes, "transfer_shares": self._transfer_shares()}
        return structs.replace(standing, replay=self.replay, doubt=self._doubt, **shape)

    def add(self, process: Process, digest: Digest) -> None:
        rank = process.rank
        if rank not in self.ranks and len(self.ranks) >= MAX_RANKS:
            return
        if rank not in self.ranks:
            self.ranks[rank], self._usages[rank] = _Rank(process), RankUsage()
        own, usage = self.ranks[rank], self._usages[rank]
        if own.process is not process:
            self._replaced[own.process] = self._standing(own, False, rank == min(self.ranks))
            own.process, own.waited_before_ns = process, own.waited_ns
        usage.add(digest)
        own.steps += len(digest.steps)
        usage.has_stacks |= process.stack_lag_ns > 0  # the first are on their way
        self._world_size = process.world_size or 0
        self._age_ns = max(self._age_ns, usage.age_ns)
        for (table, _), tally in digest.tables.items():
            # Stacks come after the collectives that they explain.
            self._has_news |= table == "step_lines" and bool(
                self._suspected_ns or self.replay.causes
            )
            self._has_sends |= table == "collectives" and not POINT_TO_POINT.isdisjoint(tally.names)
        for outline in digest.outlines:
            self.add_outline(process, outline)
        if calls := digest.collectives:
            began_ns = min(call.start_ns for call in calls)
            self._calls_ns[rank] = max(call.end_ns for call in calls) - began_ns
            self._match(process, calls)

    def add_outline(self, process: Process, outline: Outline) -> None:
        self._sample.add(process.rank, outline, (len(self.ranks), self._world_size), self._age_ns)

    def _match(self, process: Process, calls: list[CollectiveCall]) -> None:
        clock = process.rank if process.host == REPLAY_HOST else process.host
        for call in calls:
            key = call.group, call.order == Order.GIVEN
            self._has_numbered |= key[1]
            could_be_numbered = not call.group.startswith(GLOO) and not call.group.endswith(
                IN_GRAPH
            )
            self._has_unnumbered |= could_be_numbered and not key[1]
            if key not in self._matchers and len(self._matchers) < 16 * MAX_GROUPS:
                self._matchers[key] = BySequence() if key[1] else ByOrder()
            self._calls += call.size > 1
            if call.size > 1 and key in self._matchers:
                for match in self._matchers[key].add(process.rank, clock, call):
                    self._take(match, inferred=not key[1])

    def forget_calls(self, rank: int) -> None:
        """Those of the process that had this rank before. Its successor counts from one again."""
        if rank in self.ranks:
            self._sample = StepSample()
            for matcher in self._matchers.values():
                matcher.forget(rank)

    def _take(self, match: Match | None, inferred: bool) -> None:
        self._has_news = True
        self.is_in_step = match is not None
        if match is None:
            if self.replay.no_verdict:
                self.stragglers = [late for late in self.stragglers if not late.inferred]
            self._waits.forget_inferred()
            return
        self.matched += 1
        self.inferred += inferred
        self._matched_calls += len(match)
        calls = list(match.values())
        if (name := calls[0].name) not in SYNCHRONISING:
            return
        durations = np.array([call.end_ns - call.start_ns for call in calls])
        waits = durations - (transfer_ns := int(durations.min()))
        for rank, wait_ns in zip(match, waits.tolist(), strict=True):
            self.ranks[rank].waited_ns += wait_ns
        self._in_calls_ns[name] += int(durations.sum())
        self._in_transfers_ns[name] += transfer_ns * len(calls)
        starts = [call.start_ns for call in calls]
        self._waits.add(list(match), starts, waits, transfer_ns, self._age_ns, inferred)

    def judge(self, at_once: bool = False) -> list[Straggler]:
        """Update the verdict, and return the stragglers that are news. A regular phase is none.

        It does so each second of the job, and sooner while the evidence is growing quickly.
        """
        has_grown = self.matched > _GROWTH * self._judged_matches
        has_replayed = self._replay_if_due(at_once)
        if not (at_once or has_grown or has_replayed or self._age_ns >= self._judged_ns + 10**9):
            return []
        if not (self._waits.expire(self._age_ns) or self._has_news or has_replayed):
            return []
        self._judged_ns, self._judged_matches = self._age_ns, self.matched
        before, self._was_judged = {late.rank for late in self.stragglers}, True
        told, awaited = before - self._excused, self._awaited(at_once)
        known, self._excused = self._suspected_ns, {own.rank for own in awaited if own.is_excused}
        self._suspected_ns = {own.rank: known.get(own.rank, self._age_ns) for own in awaited}
        found = map(self._straggler, awaited)
        self.stragglers = [
            late for late in found if late.rank in before or not self._awaits_line(late)
        ]
        causes = [
            self._usages.placed(self._as_awaited(own), self._sample.latest)
            for own in self._sample.latest.replay.causes
        ]
        self.replay = structs.replace(self._sample.latest.replay, causes=causes)
        self._has_news = self.has_suspect
        self._excused -= told
        return [late for late in self.stragglers if late.rank not in told | self._excused]

    def _replay_if_due(self, at_once: bool) -> bool:
        if is_due := self._sample.is_due(self._age_ns, at_once):
            self._sample.replay(self._usages.excuses(), self._age_ns)
        return is_due

    def _awaited(self, is_last_word: bool) -> list[Awaited]:
        """A replay follows a wait to its origin. The waits alone do so only with no pipeline."""
        sample, causes = self._sample, self._sample.latest.replay.causes
        for cause in causes:
            if cause.rule == "straggler":
                ranks = cause.ranks[:_MOST_NAMED]
                return [Awaited(rank, cause.share, sample.latest.inferred) for rank in ranks]
        is_explained = any(cause.rule in _EXPLAIN_WAITS for cause in causes)
        # In a few steps, one rank can be the last by chance.
        is_young = sample.is_young(max(own.steps for own in self.ranks.values()), len(self.ranks))
        is_too_soon = is_young and not is_last_word and not self.stragglers
        if self._has_sends or sample.has_sends or is_explained or is_too_soon:
            return []
        shares = {own.ranks[0]: own.share for own in causes if own.rule == "waiting_for_a_rank"}
        found = self._waits.awaited(self._calls_ns, sample.latest)
        return [late._replace(share=shares.get(late.rank, late.share)) for late in found]

    def _as_awaited(self, cause: Cause) -> Cause:
        """A rank that is late in only some steps is a straggler too, if the waits say so."""
        is_straggler = cause.rule == "waiting_for_a_rank" and cause.ranks[0] in self._suspected_ns
        return structs.replace(cause, rule="straggler") if is_straggler else cause

    def _straggler(self, late: Awaited) -> Straggler:
        usage, stages = self._usages[late.rank], self._sample.latest.stages
        others = self._usages.others([late.rank, *self._suspected_ns], stages)
        line = usage.longer_line(others)
        words = parsed_frame[line].in_words if line else ""
        return Straggler(late.rank, late.share, usage.instead(others), late.inferred, words)

    def _awaits_line(self, found: Straggler) -> bool:
        is_recent = self._age_ns < self._suspected_ns[found.rank] + _LINE_WAIT_NS
        may_come = bool(self.living) and self._usages[found.rank].has_stacks
        is_on_gpu = any(cause.on_gpu for cause in self._sample.latest.replay.causes)
        return is_recent and may_come and not found.line and not is_on_gpu
