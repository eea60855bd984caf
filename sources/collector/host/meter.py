"""Turns one rank's readings into counters, and adds them to its shipments. No I/O."""

from collections import Counter, deque
from dataclasses import replace
from typing import NamedTuple

from ....stream.model.batch import Shipment
from ....stream.model.host import (
    LIMITS,
    MEMORY,
    TIME,
    WORKERS,
    Limit,
    Memory,
    Record,
    State,
    Time,
    Workers,
    host_rows,
)
from ....stream.model.kinds import CALLS, GPU_WORK, SPANS
from ....stream.model.rows import Rows
from .cgroups import Quota
from .processes import Usage
from .waits import LoadingWaits

_WORK = SPANS | CALLS | GPU_WORK
_MOST_HELD = 32
_CLOCK_STEP_NS = 30 * 10**9  # a reading that is further from the job's clock has no place on it
_IDLE_SHARE, _IDLE_BYTES = 0.1, 1 << 20


class Reading(NamedTuple):
    own: Usage
    workers: dict[int, Usage]  # by pid
    limits: dict[str, Limit]  # by a key of LIMITS
    quotas: dict[str, Quota]  # by cgroup
    idle_ns: dict[int, int]  # by core; empty with no workers


class _Followed:
    """One process. The kernel times two of its states, and the rest goes to its last sleep seen."""

    def __init__(self, first: Usage, inherited_bytes: int = 0) -> None:
        self.latest, self.inherited_bytes = first, inherited_bytes
        self._sleep = State.POLLING

    def advance(self, now: Usage) -> Counter[State]:
        """Its main thread's time since the last call. Any thread's work counts as running."""
        before, self.latest, self._sleep = self.latest, now, now.sleep or self._sleep
        left_ns, times_ns = max(now.at_ns - before.at_ns, 0), Counter[State]()
        for state, time_ns in (
            (State.CORE, now.core_wait_ns - before.core_wait_ns),
            (State.DISK, now.stat.disk_ns - before.stat.disk_ns),
            (State.RUNNING, now.stat.cpu_ns - before.stat.cpu_ns),
            (self._sleep, left_ns),
        ):
            times_ns[state] += (spent_ns := min(max(time_ns, 0), left_ns))
            left_ns -= spent_ns
        return times_ns


class HostMeter:
    """An idle process gets no counters. What it has used meanwhile is in its next ones."""

    def __init__(self, pid: int) -> None:
        self.waits = LoadingWaits()
        self._pid = pid
        self._held: deque[Reading] = deque(maxlen=_MOST_HELD)
        self._rank: _Followed | None = None
        self._workers: dict[tuple[int, int], _Followed] = {}  # by pid and start
        self._before: Reading | None = None
        self._told: Reading | None = None
        self._untold_ns = Counter[State]()
        self._has_worked = self._was_active = False

    def add(self, reading: Reading) -> None:
        self._held.append(reading)

    def attend(self, shipment: Shipment) -> Shipment:
        """A reading waits until the stream has got to its time."""
        self.waits.see(shipment)
        if not self._has_worked and len(shipment.rows):
            self._has_worked = bool(shipment.rows.is_kind(_WORK).any())
        parts, held = [], self._held
        while held and not 0 < (ahead_ns := held[0].own.at_ns - shipment.clock_ns) < _CLOCK_STEP_NS:
            reading = held.popleft()
            if (records := self._records(reading)) and abs(ahead_ns) < _CLOCK_STEP_NS:
                parts.append(host_rows(self._pid, reading.own.at_ns, records))
        return replace(shipment, rows=Rows.concat([shipment.rows, *parts])) if parts else shipment

    def _records(self, now: Reading) -> dict[str, Record]:
        before, self._before = self._before, now
        of_workers = self._advance_workers(now)
        if not (self._rank and self._told and before) or now.own.at_ns <= before.own.at_ns:
            self._rank, self._told = _Followed(now.own), now
            return {}
        own, told = self._rank.advance(now.own), self._told
        self._untold_ns += own
        waited_ns, restarts_ns = self.waits.take_waited_ns(), self.waits.take_restarts()
        both = own + of_workers
        is_busy = both[State.RUNNING] + both[State.DISK] > _IDLE_SHARE * own.total()
        has_changed = abs(now.own.private_bytes - told.own.private_bytes) > _IDLE_BYTES
        is_active = self._has_worked or is_busy or has_changed or waited_ns > 0
        was_active, self._was_active, self._has_worked = self._was_active, is_active, False
        if not (is_active or was_active):  # one more, so that its lines fall to zero
            return {}
        records: dict[str, Record] = {MEMORY: self._memory(now), TIME: self._time(told, now)}
        records |= {LIMITS[name]: limit for name, limit in now.limits.items()}
        if now.workers or restarts_ns or before.workers:
            records[WORKERS] = _describe_workers(before, now, of_workers, waited_ns, restarts_ns)
        self._told, self._untold_ns = now, Counter()
        return records

    def _advance_workers(self, now: Reading) -> Counter[State]:
        known, self._workers, times_ns = self._workers, {}, Counter[State]()
        for pid, usage in now.workers.items():
            if not (worker := known.get(key := (pid, usage.stat.started_ticks))):
                self.waits.note_start(started_ns := usage.stat.started_ns)
                at_start = usage._replace(
                    stat=usage.stat._replace(cpu_ns=0, disk_ns=0), at_ns=started_ns, core_wait_ns=0
                )
                # After a fork, its parent's pages count as its own, though they take no more room.
                worker = _Followed(at_start, min(usage.private_bytes, now.own.private_bytes))
            self._workers[key] = worker
            times_ns += worker.advance(usage)
        return times_ns

    def _memory(self, now: Reading) -> Memory:
        workers = self._workers.values()
        return Memory(
            now.own.private_bytes + now.own.shared_bytes,
            now.own.mapped_bytes,
            sum(max(own.latest.private_bytes - own.inherited_bytes, 0) for own in workers),
            sum(own.latest.mapped_bytes for own in workers),
        )

    def _time(self, told: Reading, now: Reading) -> Time:
        period_ns = max(now.own.at_ns - told.own.at_ns, 1)
        return Time(
            period_ns,
            _percent(now.own.stat.cpu_ns - told.own.stat.cpu_ns, period_ns),
            _percent(now.own.core_wait_ns - told.own.core_wait_ns, period_ns),
            _percent(self._untold_ns[State.DISK], period_ns),
            _throttled_percent(told, now),
        )


def _percent(part: float, whole: float) -> float:
    return round(100 * max(part, 0) / max(whole, 1), 1)


def _throttled_percent(before: Reading, now: Reading) -> float:
    times_ns = (
        quota.throttled_ns - before.quotas.get(folder, quota).throttled_ns
        for folder, quota in now.quotas.items()
    )
    return min(_percent(max(times_ns, default=0), now.own.at_ns - before.own.at_ns), 100)


def _describe_workers(
    before: Reading, now: Reading, times_ns: Counter[State], waited_ns: int, restarts_ns: list[int]
) -> Workers:
    period_ns, mask = now.own.at_ns - before.own.at_ns, 0
    for usage in now.workers.values():
        mask |= usage.cores
    cores, free_cores = float(mask.bit_count()), None
    quota = min((quota.cores for quota in now.quotas.values()), default=cores)
    if seen := [core for core in before.idle_ns.keys() & now.idle_ns if mask >> core & 1]:
        idle_ns = sum(now.idle_ns[core] - before.idle_ns[core] for core in seen)
        if quota < cores:
            used_ns = times_ns[State.RUNNING] + now.own.stat.cpu_ns - before.own.stat.cpu_ns
            idle_ns = min(idle_ns, round(quota * period_ns) - used_ns)
        free_cores = round(max(idle_ns, 0) / period_ns, 2)
    shares = {state: _percent(times_ns[state], times_ns.total()) for state in State}
    return Workers(
        period_ns,
        len(now.workers),
        round(min(cores, quota), 2),
        running=shares[State.RUNNING],
        core=shares[State.CORE],
        disk=shares[State.DISK],
        lock=shares[State.LOCK],
        asleep=shares[State.ASLEEP],
        polling=shares[State.POLLING],
        throttled=_throttled_percent(before, now),
        free_cores=free_cores,
        waited_ns=waited_ns,
        restarts=len(restarts_ns),
        restart_ns=sum(restarts_ns),
    )
