"""Holds one form of file to its budget: follows the jobs, and sorts their batches. No I/O."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ...stream.model.batch import Batch
from ...stream.model.incident import Incident
from ...stream.model.losses import Ledger
from ...stream.model.process import Process
from ...stream.model.rows import FOREVER, NO_ROWS, Period
from .budget import Account
from .pace import SECOND
from .schedule import Schedule
from .stretches import CopyOf, Piece, Stretches

_PLAN_SECONDS = 0.2


class Form(NamedTuple):
    stage: str
    by_launch: bool  # see Stretches
    period_of: Callable[[Incident], Period | None]  # what it must have of an incident
    can_defer: bool = False  # what the history lacks of that can be read from the store


class Sorted(NamedTuple):
    """A batch with no rows, and those of its process that are to be written."""

    own: Stretches
    batch: Batch
    pieces: list[Piece]
    left_out: int = 0  # of this batch
    given_up: int = 0  # of those left out so far, how many can now no longer be recalled


class Thinner:
    def __init__(self, form: Form, account: Account, copy_of: CopyOf, ledger: Ledger) -> None:
        self._form, self._account, self._copy_of, self._ledger = form, account, copy_of, ledger
        self._schedule = Schedule(account)
        self._processes: dict[Process, Stretches] = {}
        self._plan_at_s = 0.0

    def sort(self, batch: Batch, now_s: float) -> Iterator[Sorted]:
        """It can bring an incident, and so activities of the job's other processes."""
        if now_s >= self._plan_at_s:
            self._plan_at_s = now_s + _PLAN_SECONDS
            self._schedule.plan(now_s)
        own = self._follow(batch)
        self._hand_out()
        own.pace.see(batch)
        self._plan_incidents(own, batch)
        for peer in self._hand_out():
            if peer is not own:
                given_up, pieces = peer.forget(self._copy_of), self._recall(peer)
                yield Sorted(peer, peer.latest, pieces, 0, given_up)
        given_up, recalled = own.forget(self._copy_of), self._recall(own)
        pieces, left_out = own.sort(batch)
        if left_out:
            self._ledger.leave_out(self._form.stage, left_out)
        if batch.final:
            given_up += own.forget(self._copy_of, everything=True)
            self._schedule.leave(own.job, own.pace)
            del self._processes[batch.process]
        yield Sorted(own, replace(batch, rows=NO_ROWS), recalled + pieces, left_out, given_up)
        own.forget_stretches()

    def _follow(self, batch: Batch) -> Stretches:
        bare = replace(batch, rows=NO_ROWS, losses=(), digest=None, incidents=(), standings={})
        job, own = batch.snapshot.job, self._processes.get(batch.process)
        if own is None:
            own = self._processes[batch.process] = Stretches(bare, self._form.by_launch)
            own.begin(self._schedule.join(job, own.pace).gapless)
        elif job != own.job and own.thinned_ns == FOREVER:  # it has learned its job's name
            self._schedule.leave(own.job, own.pace)
            own.job = job
            own.begin(self._schedule.join(job, own.pace).gapless)
        if batch.clock_ns < own.pace.clock_ns - 5 * SECOND:
            own.follow_clock(batch.clock_ns)
        own.latest = bare
        return own

    def _hand_out(self) -> list[Stretches]:
        """Gives each process the new windows of its job. Returns those that have got any."""
        told = []
        for name, job in self._schedule.jobs.items():
            windows, job.planned = job.planned, []
            for own in self._processes.values() if windows else ():
                if own.job == name:
                    own.pending += windows
                    told.append(own)
        return told

    def _plan_incidents(self, own: Stretches, batch: Batch) -> None:
        job = self._schedule.jobs[own.job]
        if not self._account.affords_incident:
            return
        # A slow step is known seconds before it is told, and by then the history has less of it.
        steps = batch.digest.steps if batch.digest else ()
        periods = [(step.start_ns, step.end_ns) for step in steps if step.is_slow]
        for period in (*periods, *filter(None, map(self._form.period_of, batch.incidents))):
            # A job that was never thinned has the past already. An incident can reach ahead too.
            if not job.gapless or job.gapless.start or period[1] > batch.clock_ns:
                job.add_incident(*own.pace.edges_around(*period))

    def _recall(self, own: Stretches) -> list[Piece]:
        pieces: list[Piece] = []
        for stretch in own.find_edges():
            if self._form.can_defer and stretch.whole and own.gone_ns > stretch.whole[0][0]:
                stretch.is_deferred = True
                pieces.append(Piece(stretch, NO_ROWS))
            else:
                pieces += [Piece(stretch, NO_ROWS, is_recalled=True)]
                pieces += own.recall(stretch, self._copy_of)
        if count := sum(len(piece.rows) for piece in pieces):
            self._ledger.recall(self._form.stage, count)
        return pieces
