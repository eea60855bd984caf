"""Keeps the stacks of one process coming."""

import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import trio

from ....stream.model.batch import Shipment
from ....stream.model.kinds import Kind
from ....stream.model.rows import FOREVER, Rows
from ....stream.model.stacks import StackNeeds, StackProgress
from ....stream.runtime.control import Control
from ....stream.runtime.observers import Observers
from .. import frames
from ..peers import Peer
from .access import PTRACE_FIX, DeniedError, SamplerError, has_ended
from .inside import InsideStacks
from .lanes import StackLanes
from .places import places
from .py_spy import PySpyRun
from .schedule import Schedule
from .thread_state import ThreadWatch
from .workers import Workers

ONLY_STALLS = "Python stacks are taken only in hangs and slow steps"
# The share of py-spy's CPU time that the job is taken to lose, through caches and shared cores.
_FELT_SHARE = 0.1
_TICK_SECONDS = 1.0  # while no shipment comes
_LAST_SECONDS, _RETRY_SECONDS = 1.0, 0.2
_MOST_FAILURES = 2  # in a row
_YOUNGEST_NS = 250_000_000  # a process that ends sooner is not worth starting py-spy for
_LONGEST_EXIT_NS = 30 * 10**9


class _Lapse(NamedTuple):
    """Why a process has had no samples. It may only be exiting, so this is not told at once."""

    at_ns: int
    gap_start_ns: int = 0
    text: str = ""


class StackSampler:
    def __init__(
        self,
        peer: Peer,
        peers: Collection[Peer],
        tids: Mapping[int, int],
        control: Control,
        observers: Observers,
    ) -> None:
        self._peer, self._process = peer, peer.process
        self._control, self._observers = control, observers
        self._schedule = Schedule(control.standing.stack_hz)
        self._lanes = StackLanes(self._process, tids)
        self._workers = Workers(peer, peers, self._lanes, self._schedule)
        self._thread = ThreadWatch(peer.seen_pid)
        self._inside: InsideStacks | None = None  # while py-spy is given up, or has no place
        self._recordings: list[PySpyRun] = []  # two while one takes over from the other
        self._has_ended, self._held_ns, self._failures = False, 0, 0
        self._lapses: list[_Lapse] = []
        self._is_given_up = self._was_read = False
        self._wake, self._done = trio.Event(), trio.Event()

    @property
    def _needs(self) -> StackNeeds:
        return self._control.stack_needs.get(self._process) or StackNeeds()

    @property
    def _is_wanted(self) -> bool:
        is_collected = self._schedule.usual_hz and Kind.OTHER in self._control.current.kinds
        peer = self._peer
        return bool(is_collected and peer.python and peer.may_be_rank and not self._has_ended)

    def attend(self, shipment: Shipment) -> Shipment:
        """Add the stacks that have come, and say up to when there are no more."""
        self._tell_lapses(shipment)
        rows, losses = self._lanes.take(shipment.clock_ns)
        pending_ns = [run.began_ns for run in (*self._recordings, *self._workers.recordings)]
        if self._is_wanted:
            self._lanes.note_work(shipment.rows)
            clock_ns = shipment.clock_ns
            pending_ns.append(self._inside.until_ns(clock_ns) if self._inside else clock_ns)
        until_ns = min(pending_ns, default=FOREVER)
        self._process.stack_lag_ns = max(shipment.clock_ns - until_ns, 0)
        cost_ns = round(_FELT_SHARE * self._schedule.take_cpu_ns()) + self._held_ns
        thread, self._held_ns = self._thread.state(self._needs.suspect_tid), 0
        return replace(
            shipment,
            rows=Rows.concat([shipment.rows, rows]),
            losses=(*shipment.losses, *losses),
            stacks=StackProgress(until_ns, cost_ns, thread),
        )

    def _tell_lapses(self, shipment: Shipment) -> None:
        """Those that the process has outlived."""
        if not self._lapses or shipment.final or self._peer.is_exiting:
            return
        # With no collector in it, nothing says that its exit has begun.
        may_be_exiting = self._was_read and not self._process.origin.has_heartbeat
        alive_ns = shipment.clock_ns - _LONGEST_EXIT_NS * may_be_exiting
        while self._lapses and self._lapses[0].at_ns < alive_ns:
            lapse = self._lapses.pop(0)
            if lapse.gap_start_ns:
                self._lanes.declare_gap(lapse.gap_start_ns, lapse.at_ns)
            if lapse.text:
                self._peer.log(self._observers, lapse.text)

    def _note(self, lapse: _Lapse) -> None:
        self._lapses = [*self._lapses[-15:], lapse]

    def wake(self) -> None:
        """What the analysis needs may have changed."""
        if self._is_wanted or self._recordings:
            self._wake.set()

    def take_dump(self, raw: frames.RawStacks) -> None:
        if self._inside:
            self._lanes.add(self._inside.read(raw), hz=0)
            self._held_ns += raw.held_ns

    async def finish(self) -> None:
        """Wait for the last recordings."""
        self._has_ended = True
        self._wake.set()
        with trio.move_on_after(_LAST_SECONDS):
            await self._done.wait()

    async def run(self) -> None:
        try:
            async with trio.open_nursery() as nursery:
                while not self._has_ended:
                    self._steer(nursery, time.time_ns())
                    with trio.move_on_after(_TICK_SECONDS if self._is_wanted else float("inf")):
                        await self._wake.wait()
                    self._wake = trio.Event()
                self._steer(nursery, time.time_ns())
        except Exception as error:
            self._has_ended, self._recordings, self._workers.recordings = True, [], set()
            self._observers.log_bug(f"the stacks of pid {self._process.pid}", error)
        finally:
            places().processes.give_back(self)
            places().successors.give_back(self)
        self._done.set()

    def _steer(self, nursery: trio.Nursery, now_ns: int) -> None:
        needs, wanted_ns = self._needs, self._control.stacks_wanted_ns
        if self._is_wanted and not (self._recordings or self._inside):
            is_too_young = 0 <= now_ns - self._process.started_ns < _YOUNGEST_NS
            if is_too_young or has_ended(self._peer.seen_pid):
                return
        self._choose_means(now_ns)
        if not self._is_wanted or self._inside:
            for recording in (*self._recordings, *self._workers.recordings):
                recording.stop.set()
            if self._is_wanted and self._inside:
                self._inside.ask(needs, wanted_ns, now_ns)
            return
        needed_ns, is_watched = max(needs.until_ns, wanted_ns), self._control.is_watched()
        hz = self._schedule.rate(needs, now_ns, is_watched)
        match self._recordings:
            case []:
                self._start(nursery, hz)
            case [only] if only.ready.is_set():
                is_over = self._schedule.is_over(only, hz, now_ns, needed_ns, is_watched)
                if is_over and places().successors.take(self):
                    self._start(nursery, hz)
        if needs.awaits_data:
            self._workers.sample(nursery, needs.is_overdue or bool(needs.suspect_tid), now_ns)
        for recording in self._workers.recordings:
            if recording.began_ns < needed_ns:
                recording.stop.set()

    def _choose_means(self, now_ns: int) -> None:
        processes = places().processes
        if self._is_given_up or not self._is_wanted:
            if not self._recordings:
                processes.give_back(self)
        elif processes.take(self):
            self._inside = None
        elif not self._inside:
            self._inside = InsideStacks(self._peer.send)
            text = f"{processes.count} processes are sampled already. For the rest, {ONLY_STALLS}"
            self._note(_Lapse(now_ns, text=text))

    def _start(self, nursery: trio.Nursery, hz: int) -> None:
        before = self._recordings[-1] if self._recordings else None
        self._recordings.append(recording := PySpyRun(self._peer, hz, before))
        nursery.start_soon(self._record, recording, before is not None)

    async def _record(self, recording: PySpyRun, is_successor: bool) -> None:
        try:
            self._lanes.add(await recording.run(), recording.hz)
            self._schedule.account(recording, time.time_ns())
            self._failures, self._was_read = 0, True
        except SamplerError as error:
            await trio.sleep(0 if isinstance(error, DeniedError) else _RETRY_SECONDS)
            if not self._has_ended:
                self._fail(error, recording.began_ns if is_successor else 0)
        self._recordings.remove(recording)
        places().successors.give_back(self)

    def _fail(self, error: SamplerError, gap_start_ns: int) -> None:
        self._failures, text = self._failures + 1, ""
        if self._failures >= _MOST_FAILURES or isinstance(error, DeniedError):
            self._inside, self._is_given_up = InsideStacks(self._peer.send), True
            fix = f". To sample them all the time, {PTRACE_FIX}" * isinstance(error, DeniedError)
            text = f"{ONLY_STALLS}: {error}{fix}"
        self._note(_Lapse(time.time_ns(), gap_start_ns, text))
