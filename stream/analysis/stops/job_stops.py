"""What is known of one job's hang and crash. It needs only digests, so a hub has the same."""

from collections import Counter
from typing import NamedTuple

from msgspec import structs

from ...model.calls import RankCalls
from ...model.digest import Digest
from ...model.ending import KILLED, STOPS, TIMEOUT, Ending
from ...model.incident import Incident
from ...model.process import Process
from ..ranks.channels import GLOO
from ..ranks.rank_stacks import RankStacks
from .crashes import Evidence, describe_crash, what_happened
from .hang_verdict import HangVerdict, hang_verdict, last_odd_size
from .origins import ABORT, Failure

# For the other ranks to end: once one has failed by itself, and while only victims have.
_SHORT_WAIT_NS, _LONG_WAIT_NS = 5 * 10**9, 15 * 10**9
_CLEARING_UP_NS = 10 * 10**9  # a launcher also ends the ranks that had yet to be heard of


class _Told(NamedTuple):
    """The latest crash, and the job as it was then."""

    last_ns: int
    living: frozenset[Process]
    ranks: frozenset[int]
    is_restarted: bool = False

    def accounts_for(self, process: Process, ending: Ending) -> bool:
        is_soon = ending.at_ns < self.last_ns + _CLEARING_UP_NS
        if process not in self.living:  # it may have been slow to start
            return is_soon and not self.is_restarted and process.rank not in self.ranks
        is_ended = ending.cause in STOPS or ending.cause == KILLED
        return is_soon or (not self.is_restarted and is_ended) or bool(ending.waited)


class JobStops:
    def __init__(self, stacks: RankStacks) -> None:
        self.ranks: dict[int, Process] = {}
        self._stacks, self._world_size = stacks, 0
        self._living: set[Process] = set()
        self._calls: dict[int, RankCalls] = {}
        self._ends: dict[int, Ending | None] = {}
        self._last_lines: dict[int, str] = {}
        self._gone: set[int] = set()  # that died with no warning, so their last calls are missing
        self._mute: set[int] = set()  # that hang on a host of an earlier release, with no calls
        self._verdict: HangVerdict | None = None
        self._failures: list[Failure] = []
        self._waited_ns = Counter[Process]()
        self._told: _Told | None = None

    @property
    def is_over(self) -> bool:
        return not self._living

    def admits(self, process: Process) -> bool:
        holder = self.ranks.get(process.rank)
        is_free = holder not in self._living or holder is process
        return is_free or bool(holder and holder.helper and not process.helper)

    def is_restart(self, process: Process) -> bool:
        return process.rank in self._ends and self.ranks[process.rank] is not process

    def start_over(self) -> None:
        """A restart can have fewer ranks. Those that are still alive may go on in it."""
        for rank in [*self._ends]:
            self._vacate(rank)
        if self._told:
            self._told = self._told._replace(is_restarted=True)

    def add(self, process: Process, digest: Digest, is_final: bool) -> None:
        rank, ending = process.rank, digest.ending
        if self.ranks.get(rank) is not process:
            self._vacate(rank)
            self.ranks[rank], self._world_size = process, process.world_size or 0
            self._living.add(process)
        is_mute = bool(digest.hang and not digest.calls)
        # A hang's verdict stands while its job is ended, which would have each rank ask anew.
        is_final_word = self._verdict and self._verdict.culprits and self._failures
        if digest.calls != self._calls.get(rank) or is_final or is_mute != (rank in self._mute):
            self._verdict = self._verdict if is_final_word else None
        (self._mute.add if is_mute else self._mute.discard)(rank)
        was_stalled = self._calls.pop(rank, None) is not None
        if digest.calls:
            self._calls[rank] = digest.calls
        if is_final and not was_stalled and not (digest.calls and (not ending or ending.waited)):
            self._gone.add(rank)
        if ending and ending.signal == ABORT and was_stalled and self._is_in_nccl(rank):
            ending = structs.replace(ending, waited=TIMEOUT)
        if self._failures:
            self._waited_ns[process] += digest.end_ns - digest.start_ns
        if is_final:
            self._living.discard(process)
            self._ends[rank], self._last_lines[rank] = ending, self._line(process)
        if ending and not (self._told and self._told.accounts_for(process, ending)):
            self._failures.append(Failure(process, ending))

    def _vacate(self, rank: int) -> None:
        if holder := self.ranks.pop(rank, None):
            self._living.discard(holder)
        for held in (self._calls, self._ends, self._last_lines):
            held.pop(rank, None)
        self._gone.discard(rank)
        self._mute.discard(rank)
        self._verdict = None

    def leave(self, process: Process, rank: int) -> None:
        """It has turned out to be a launcher, or to have another rank or job."""
        if self.ranks.get(rank) is process:
            self._vacate(rank)

    @property
    def verdict(self) -> HangVerdict:
        if self._verdict is None:
            named = (own.ranks for calls in self._calls.values() for own in calls.members.values())
            everyone = set(range(min(self._world_size, 1 << 16))).union(*set(named))
            unseen = everyone - self.ranks.keys() | self._mute
            self._verdict = hang_verdict(self._calls, self._world_size, unseen, self._gone)
        return self._verdict

    def is_waiting(self, rank: int) -> bool:
        calls = self._calls[rank].calls if rank in self._calls else ()
        return not all(call.is_done for call in calls)

    def _is_in_nccl(self, rank: int) -> bool:
        calls = self._calls[rank].calls if rank in self._calls else ()
        return any(not (call.is_done or call.channel.startswith(GLOO)) for call in calls)

    def _line(self, process: Process) -> str:
        return line.in_words if (line := self._stacks.line(process)) else ""

    def whereabouts(self, rank: int) -> str:
        if rank not in self._ends:
            if not (process := self.ranks.get(rank)):
                return ""
            hang = self._stacks.hangs.get(process)
            if hang and hang.details.get("cause") == "silent":
                return "is stopped or frozen"
            return f"is at {line}" if (line := self._line(process)) else ""
        if not (ending := self._ends[rank]):
            return "has ended"
        if rank in self._gone:
            return what_happened(ending)
        return f"was at {line}" if (line := self._last_lines[rank]) else ""

    def take_crash(self, at_once: bool = False) -> list[tuple[Process, Incident]]:
        """Once the other ranks have ended too, or have had time to."""
        if not (failures := self._failures):
            return []
        # SIGTERM is also a launcher's answer to a failure that has yet to be heard of.
        has_origin = any(not (own.ending.waited or own.ending.cause in STOPS) for own in failures)
        wait_ns = _SHORT_WAIT_NS if has_origin else _LONG_WAIT_NS
        if self._living and not at_once and max(self._waited_ns.values(), default=0) < wait_ns:
            return []
        crash = describe_crash(failures, self._evidence())
        last_ns = max(failure.ending.at_ns for failure in failures)
        self._told = _Told(last_ns, frozenset(self._living), frozenset(self.ranks))
        self._failures, self._waited_ns, self._verdict = [], Counter(), None
        return [crash]

    def _evidence(self) -> Evidence:
        sees_all = len(self.ranks) >= self._world_size
        return Evidence(
            self.ranks,
            self.verdict,
            self.whereabouts,
            {rank: odd for rank, own in self._calls.items() if (odd := last_odd_size(own))},
            left={rank for rank, ending in self._ends.items() if not ending},
            in_doubt=() if sees_all else set(filter(self._is_in_nccl, self._calls)),
        )
