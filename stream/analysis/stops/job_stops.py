"""What is known of one job's hang and crash. It needs only digests, so a hub has the same."""

from collections import Counter

from ...model.calls import RankCalls
from ...model.digest import Digest
from ...model.ending import KILLED, STOPS, Ending
from ...model.incident import Incident
from ...model.process import Process
from ...model.rows import NO_TIME
from ..ranks.rank_stacks import RankStacks
from .crashes import Evidence, Failure, describe_crash, is_settled, what_happened
from .hang_verdict import HangVerdict, hang_verdict

# For the other ranks to end: once one has failed by itself, and while only victims have.
_SHORT_WAIT_NS, _LONG_WAIT_NS = 5 * 10**9, 15 * 10**9
_CLEARING_UP_NS = 10 * 10**9  # a launcher also ends the ranks that had yet to be heard of


class JobStops:
    def __init__(self, stacks: RankStacks) -> None:
        self.ranks: dict[int, Process] = {}
        self._stacks, self._world_size = stacks, 0
        self._living: set[Process] = set()
        self._calls: dict[int, RankCalls] = {}
        self._ends: dict[int, tuple[int, Ending | None]] = {}
        self._last_lines: dict[int, str] = {}
        self._gone: set[int] = set()  # that died with no warning, so their last calls are missing
        self._mute: set[int] = set()  # that hang on a host of an earlier release, with no calls
        self._verdict: HangVerdict | None = None
        self._failures: list[Failure] = []
        self._waited_ns = Counter[Process]()
        self._doomed: set[Process] = set()  # that were there at a crash which has been told
        self._crashed_ns = NO_TIME

    @property
    def is_over(self) -> bool:
        return not self._living

    def admits(self, process: Process) -> bool:
        """A rank counts as a helper until its first op, and so do its workers for good."""
        holder = self.ranks.get(process.rank)
        if holder is None or holder is process:
            return True
        if holder in self._living:
            return holder.helper and not process.helper
        return not process.helper or process.started_ns > self._ends[process.rank][0]

    def add(self, process: Process, digest: Digest, is_final: bool) -> None:
        rank, ending = process.rank, digest.ending
        if self.ranks.get(rank) is not process:
            self._seat(process)
        is_mute = bool(digest.hang and not digest.calls)
        if digest.calls != self._calls.get(rank) or is_final or is_mute != (rank in self._mute):
            self._verdict = None
        (self._mute.add if is_mute else self._mute.discard)(rank)
        if is_final and not (rank in self._calls or (digest.calls and not _is_sudden(ending))):
            self._gone.add(rank)
        self._calls.pop(rank, None)
        if digest.calls:
            self._calls[rank] = digest.calls
        if self._failures:
            self._waited_ns[process] += digest.end_ns - digest.start_ns
        if is_final:
            self._living.discard(process)
            self._ends[rank] = digest.end_ns, ending
            self._last_lines[rank] = self._line(process)
        if ending and not self._follows_a_crash(process, ending):
            self._failures.append(Failure(process, ending))

    def _seat(self, process: Process) -> None:
        rank, self._world_size, self._verdict = process.rank, process.world_size or 0, None
        if rank in self.ranks:
            self._living.discard(self.ranks[rank])
        self.ranks[rank] = process
        self._living.add(process)
        self._gone.discard(rank)
        self._ends.pop(rank, None)
        self._calls.pop(rank, None)

    def leave(self, process: Process) -> None:
        """It has turned out to have another rank or job."""
        for rank in [rank for rank, holder in self.ranks.items() if holder is process]:
            del self.ranks[rank]
            self._calls.pop(rank, None)
        self._living.discard(process)

    def _follows_a_crash(self, process: Process, ending: Ending) -> bool:
        is_soon = ending.at_ns < self._crashed_ns + _CLEARING_UP_NS
        is_ended = ending.cause in STOPS or ending.cause == KILLED
        if process in self._doomed:
            return is_soon or is_ended or bool(ending.waited or ending.hung_ns)
        return is_soon and ending.cause in STOPS

    @property
    def verdict(self) -> HangVerdict:
        if self._verdict is None:
            unseen = set(range(min(self._world_size, 1 << 16))) - self.ranks.keys() | self._mute
            self._verdict = hang_verdict(self._calls, self._world_size, unseen, self._gone)
        return self._verdict

    def is_waiting(self, rank: int) -> bool:
        calls = self._calls[rank].calls if rank in self._calls else ()
        return not all(call.is_done for call in calls)

    def _line(self, process: Process) -> str:
        return line.in_words if (line := self._stacks.line(process)) else ""

    def whereabouts(self, rank: int) -> str:
        if rank not in self._ends:
            hang = self._stacks.hangs.get(process := self.ranks[rank])
            if hang and hang.details.get("cause") == "silent":
                return "is stopped or frozen"
            return f"is at {line}" if (line := self._line(process)) else ""
        if not (ending := self._ends[rank][1]):
            return "has ended"
        if rank in self._gone:
            return what_happened(ending)
        return f"was at {line}" if (line := self._last_lines[rank]) else ""

    def take_crash(self) -> tuple[Process, Incident] | None:
        """Once the other ranks have ended too, or have had time to."""
        wait_ns = _SHORT_WAIT_NS if is_settled(self._failures) else _LONG_WAIT_NS
        is_due = not self._living or max(self._waited_ns.values(), default=0) >= wait_ns
        if not (self._failures and is_due):
            return None
        failures, self._failures, self._waited_ns = self._failures, [], Counter()
        self._doomed = set(self._living)
        self._crashed_ns = max(failure.ending.at_ns for failure in failures)
        odd_sizes = {rank: own.odd_size for rank, own in self._calls.items() if own.odd_size}
        return describe_crash(
            failures, Evidence(self.ranks, self.verdict, odd_sizes, self.whereabouts)
        )


def _is_sudden(ending: Ending | None) -> bool:
    return bool(ending and not ending.waited)
