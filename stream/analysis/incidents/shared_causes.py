"""Makes one incident of what several ranks of a job have seen at once.

It needs only digests, so a hub does the same for the ranks of all hosts.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

from ...model.digest import Digest
from ...model.incident import Incident
from ...model.process import Process
from ...model.rows import FOREVER, NO_TIME, Period
from .policy import policy_of

_APART_NS = 10**9  # at most, between the ends of one step on two ranks
_GRACE_NS = 3 * 10**9  # the rank that was waited for may be heard to end before the wait is
_MOST_HELD, _MOST_KEPT, _RANKS_LISTED = 1 << 16, 256, 256
_WAITS_FOR_RANKS = "communication", "collective", "gpu"


@dataclass(eq=False)
class _Seen:
    process: Process
    incident: Incident
    at_ns: int  # when it came, on its process's clock
    end_ns: int  # FOREVER while it lasts
    is_chosen: bool = False
    is_excused: bool = False  # at `at_ns`

    @property
    def is_victim(self) -> bool:
        return waits_for_ranks(self.incident)

    def overlaps(self, start_ns: int, end_ns: int) -> bool:
        return start_ns < self.end_ns and self.incident.start_ns < end_ns

    def shares_its_cause(self, other: "_Seen") -> bool:
        """Two ranks that stall in their own ways have two causes, and a third may wait for both."""
        groups = {policy_of(own.incident.type).shared_as for own in (self, other)}
        causes = {own.incident.details.get("cause") for own in (self, other)}
        is_alike = len(causes) == 1 or self.is_victim or other.is_victim
        is_alike |= policy_of(self.incident.type).is_lasting  # which holds up the whole job
        is_at_once = self.overlaps(other.incident.start_ns, other.end_ns)
        return self.process is not other.process and len(groups) == 1 and is_alike and is_at_once


def waits_for_ranks(incident: Incident) -> bool:
    return incident.details.get("cause") in _WAITS_FOR_RANKS or "waits" in incident.details


class SharedCauses:
    """Of one job. Each incident is told with a digest of its own process."""

    def __init__(self) -> None:
        self._held: list[_Seen] = []
        self._told: deque[_Seen] = deque(maxlen=_MOST_KEPT)
        self._regular: deque[Period] = deque(maxlen=_MOST_KEPT)  # of any rank
        self._heard_ns: dict[Process, int] = {}  # up to when each has said what it saw

    def note_told(self, process: Process, incident: Incident) -> None:
        """For one that an earlier agent has told."""
        self._end(process, incident)
        if policy_of(incident.type).shared_as:
            self._told.append(_seen(process, incident, incident.end_ns))

    def add(self, process: Process, found: list[Incident], digest: Digest) -> list[Incident]:
        """Takes what a rank has found, and returns what need not wait for the others."""
        self._heard_ns[process] = digest.judged_ns - _APART_NS
        self._regular += digest.regular
        passed = []
        for incident in found:
            policy = policy_of(incident.type)
            if policy.shared_as and len(self._held) < _MOST_HELD:
                self._held.append(_seen(process, incident, digest.end_ns))
            elif not policy.ends or self._end(process, incident):
                passed.append(incident)
        return passed

    def _end(self, process: Process, ending: Incident) -> bool:
        """Returns whether what it ends was told."""
        subject, was_told = policy_of(ending.type).ends, False
        for seen in self._told:
            if (seen.process, seen.incident.type, seen.end_ns) == (process, subject, FOREVER):
                seen.end_ns, was_told = ending.end_ns, True
        for seen in [own for own in self._held if own.process is process]:
            if seen.incident.type == subject:
                self._held.remove(seen)
                is_news = not any(map(seen.shares_its_cause, self._told))
                if policy_of(ending.type).replaces_start and is_news:
                    seen.end_ns, was_told = ending.end_ns, True
                    self._told.append(seen)
        return was_told

    def release(
        self, process: Process, now_ns: int, living: Collection[Process], excused: str = ""
    ) -> list[Incident]:
        """Those of this rank that are due. Any of the type `excused` stay held."""
        released = []
        for seen in [own for own in self._held if own.process is process]:
            if seen.incident.type == excused:
                seen.at_ns, seen.is_excused = now_ns, True
            elif seen.is_excused and now_ns - seen.at_ns < _GRACE_NS:
                continue
            elif seen in self._held and (incident := self._decide(seen, now_ns, living)):
                released.append(incident)
        if process not in living:
            self._forget(process, now_ns)
        return released

    def _decide(self, seen: _Seen, now_ns: int, living: Collection[Process]) -> Incident | None:
        if not seen.is_chosen:
            if any(map(seen.shares_its_cause, self._told)) or self._waits_for_a_phase(seen):
                self._held.remove(seen)
                return None
            group = [seen, *filter(seen.shares_its_cause, self._held)]
            if not self._is_due(group, now_ns, living):
                return None
            self._choose(group)
        if not seen.is_chosen:
            return None
        self._held.remove(seen)
        return seen.incident

    def _waits_for_a_phase(self, seen: _Seen) -> bool:
        """As for a checkpoint that another rank writes."""
        start_ns, end_ns = seen.incident.start_ns, seen.incident.end_ns
        shared = (min(end_ns, until) - max(start_ns, since) for since, until in self._regular)
        is_covered = 2 * max(shared, default=0) > end_ns - start_ns
        return seen.is_victim and seen.end_ns != FOREVER and is_covered

    def _is_due(self, group: list[_Seen], now_ns: int, living: Collection[Process]) -> bool:
        seen, heard = group[0], {own.process for own in group}
        longest_ns = policy_of(seen.incident.type).longest_wait_ns
        if seen.process not in living or abs(now_ns - seen.at_ns) > longest_ns:
            return True
        others = (self._heard_ns.get(peer, NO_TIME) for peer in living if peer not in heard)
        return all(heard_ns >= seen.incident.end_ns for heard_ns in others)

    def _choose(self, group: list[_Seen]) -> None:
        """The rank that the others wait for."""
        best = min(group, key=_most_telling_first)
        group = [best, *filter(best.shares_its_cause, group)]
        best.is_chosen = True
        self._told.append(best)
        for seen in group[1:]:
            if not seen.is_chosen:
                self._held.remove(seen)
        if len(ranks := sorted({own.process.rank for own in group})) > 1:
            text = f" (and on {len(ranks) - 1:,} more rank{'s' * (len(ranks) > 2)})"
            # A hang has the stacks of all ranks to say so.
            text *= not policy_of(best.incident.type).is_listed_by_rank
            best.incident = best.incident.extended(text, seen_by=ranks[:_RANKS_LISTED])

    def _forget(self, process: Process, now_ns: int) -> None:
        self._heard_ns.pop(process, None)
        self._held = [seen for seen in self._held if seen.process is not process]
        for seen in self._told:
            if seen.process is process:
                seen.end_ns = min(seen.end_ns, now_ns)


def _seen(process: Process, incident: Incident, at_ns: int) -> _Seen:
    end_ns = FOREVER if policy_of(incident.type).is_lasting else incident.end_ns
    return _Seen(process, incident, at_ns, end_ns)


def _most_telling_first(seen: _Seen) -> tuple[bool, int]:
    return seen.is_victim, seen.process.rank
