"""Puts batches into the store's tables. Blocks on the disk, and never raises for it."""

import math
from collections.abc import Mapping
from dataclasses import asdict

import numpy as np
from msgspec import structs

from ...stream.analysis.incidents.policy import owner_of, policy_of, subject_of
from ...stream.analysis.ranks.replay.causes import FEWEST_STEPS
from ...stream.model.batch import Batch
from ...stream.model.digest import CollectiveCall, Digest, Standing, Step
from ...stream.model.errors import describe
from ...stream.model.incident import Incident
from ...stream.model.losses import UNCOUNTED, Ledger, Loss, compact_losses
from ...stream.model.metadata import encode_metadata
from ...stream.model.outline import MANY_RANKS, Outline
from ...stream.model.process import Process
from ...stream.model.snapshot import Snapshot
from ...stream.runtime.observers import Observers
from ...stream.wire.store import tables
from ...stream.wire.store.processes import HoldingFile, StoredProcess, process_id
from ...stream.wire.store.summaries import stored_calls, stored_steps
from ...stream.wire.store.tables import Level, StoreTable
from ..files.free_space import reason_of
from .activity_files import ActivityFiles
from .drafts import Drafts
from .growing import FILE_ROWS, GrowingTable
from .keeping import TypicalSteps
from .minutes import StoredMinute
from .retention import Retention
from .thinning import STAGE, Held

_FILE_SHARE = 1 / 64  # of the quota, for one file of activities
_MOST_HELD = 1 << 13  # steps and collectives of one process
_WIDE = (tables.Processes, tables.Incidents)
# The minutes tell a reader when a file of digests or steps is missing, but not one of these.
_NOTED = (tables.Minutes, tables.Incidents, tables.Losses)
_OF_DIGESTS = (tables.Digests, tables.Minutes, tables.Steps, tables.Readings, tables.Interruptions)
_OF_RANKS = (tables.Collectives, tables.Outlines)
_GIVEN_UP = {
    Level.EXACT: "the oldest exact activities",
    Level.KEPT: "the exact activities of the oldest incidents",
    Level.SUMMARY: "the oldest history",
}


class _Member:
    """A living process, and what it has that is in no table yet."""

    def __init__(self, stored: StoredProcess, snapshot: Snapshot) -> None:
        self.stored, self.snapshot, self.typical = stored, snapshot, TypicalSteps()
        self.minute: StoredMinute | None = None
        self.standing, self.digested_ns = Standing(), 0
        self.steps: list[Step] = []
        self.calls: list[CollectiveCall] = []
        self.outlines: list[Outline] = []
        self.has_outlines = False  # in the store
        self.losses: tuple[Loss, ...] = ()

    def add_losses(self, *losses: Loss) -> None:
        self.losses = compact_losses((*self.losses, *losses))


class StoreWriter:
    """`continued` has the id of each process whose earlier part is in another store."""

    def __init__(
        self,
        drafts: Drafts,
        quota_bytes: float,
        ledger: Ledger,
        observers: Observers,
        continued: Mapping[Process, str] | None = None,
    ) -> None:
        self._continued = continued or {}
        self.retention = Retention(drafts.folder, quota_bytes, drafts.agent)
        self.has_news = False  # beyond the passing of time
        self._drafts, self._quota_bytes = drafts, quota_bytes
        self._ledger, self._observers = ledger, observers
        self._activities = ActivityFiles(drafts, self._lose)
        # A file should be a small part of a small quota, and a long row counts for many.
        most_rows = round(min(max(quota_bytes * _FILE_SHARE / 20, 256), FILE_ROWS))
        self._tables: dict[type[StoreTable], GrowingTable] = {
            table: GrowingTable(drafts, table, most_rows // (64 if table in _WIDE else 1))
            for table in tables.TABLES[1:]
        }
        self._members: dict[Process, _Member] = {}
        self._latest: _Member | None = None  # carries the losses that are nobody's
        self._is_failing = False

    @property
    def summarised_processes(self) -> int:
        return sum(member.snapshot.origin.is_summarised for member in self._members.values())

    def take_written_bytes(self) -> tuple[int, int]:
        """Since the last call: for new activities, and for all else."""
        drafts, rewritten = self._drafts, self.retention.take_written_bytes()
        return drafts.activity_meter.take(), drafts.other_meter.take() + rewritten

    def add(self, batch: Batch, held: Held | None = None) -> None:
        process, snapshot = batch.process, batch.snapshot
        if process not in self._members:
            self._drafts.mark_as_writing()
            key = self._continued.get(process) or process_id(snapshot, self._drafts.agent)
            self._members[process] = _Member(
                StoredProcess(process, id=key, agent=self._drafts.agent), snapshot
            )
        member = self._latest = self._members[process]
        member.snapshot = snapshot
        member.stored.note_names(snapshot)
        member.add_losses(*batch.losses)
        self.has_news |= bool(len(batch) or batch.losses or batch.incidents or batch.final)
        self.has_news |= bool(held and held.lacks_some)
        member.stored.follow(batch)
        if not snapshot.origin.is_summarised:
            self._activities.add(member.stored, snapshot.rank, batch.rows, held)
        for incident in batch.incidents:
            self._add_incident(
                self._members.get(owner_of(incident, batch, self._members), member), incident
            )
        if batch.digest:
            self._add_digest(member, batch.digest)
        for rank, standing in batch.standings.items():
            if (peer := self._members.get(rank)) and peer.digested_ns:
                minute = self._minute_of(peer, peer.digested_ns)
                minute.has_news, minute.standing, peer.standing = True, standing, standing
        if member.minute and member.minute.is_over:
            self._put_minute(member, is_over=True)
        if member.minute is None or len(member.steps) + len(member.calls) > _MOST_HELD:
            self._put_lists(member)
        steps = batch.digest.steps if batch.digest else []
        if held:  # the typical step must be one whose activities are there
            steps = [step for step in steps if held.has(step.start_ns, step.end_ns)]
        if step := member.typical.add(steps, batch.final):
            self._keep(member, step.start_ns, step.end_ns, "typical_step")
        is_large = self._activities.open_bytes > _FILE_SHARE * self._quota_bytes
        if is_large or any(table.is_due for table in self._tables.values()):
            self.commit()

    def _add_digest(self, member: _Member, digest: Digest) -> None:
        if member.minute and not member.minute.is_continued_by(digest):
            self._put_minute(member, is_over=True)
        self._minute_of(member, max(digest.start_ns, member.stored.start_ns)).add(digest)
        member.digested_ns = digest.end_ns
        member.steps += digest.steps
        member.calls += digest.collectives
        if (
            member.snapshot.world_size or 0
        ) <= MANY_RANKS or not member.snapshot.origin.is_summarised:
            member.outlines += digest.outlines
        self.has_news |= bool(digest.steps)

    def _minute_of(self, member: _Member, start_ns: int) -> StoredMinute:
        is_trimmed = self._quota_bytes != math.inf
        member.minute = member.minute or StoredMinute(start_ns, member.standing, is_trimmed)
        return member.minute

    def _add_incident(self, member: _Member, incident: Incident) -> None:
        job, policy = member.snapshot.job, policy_of(incident.type)
        details = f"{{{encode_metadata(incident.details).decode()}}}"
        self._put(member, tables.Incidents.of(**incident._asdict() | {"details": details}))
        if policy_of(subject_of(incident)).slows_steps:
            member.typical.is_slowed = not policy.ends
        is_shared = policy.is_shared or "seen_by" in incident.details
        for peer in self._members.values() if is_shared else [member]:
            if policy.kept and peer.snapshot.job == job:
                self._keep(peer, *policy.kept(incident.start_ns, incident.end_ns), incident.type)

    def _keep(self, member: _Member, start_ns: int, end_ns: int, reason: str) -> None:
        if not member.snapshot.origin.is_summarised:
            kept = tables.Kept.of(start_ns=start_ns, end_ns=end_ns, reason=reason)
            self._put(member, kept)
            self.retention.keep(kept.replace(process=np.array([member.stored.id], object)))

    def _put(
        self,
        member: _Member,
        rows: StoreTable,
        key: str | None = None,
        is_provisional: bool = False,
    ) -> None:
        stored = member.stored
        if len(rows):
            owner = np.array([stored.id], object), np.array([member.snapshot.rank])
            rows = rows.replace(process=owner[0].repeat(len(rows)), rank=owner[1].repeat(len(rows)))
        file_id = self._tables[type(rows)].put(rows, key, is_provisional)
        if file_id and isinstance(rows, _NOTED):
            period = int(rows["start_ns"].min()), int(rows.ends.max())
            stored.note_file(file_id, HoldingFile(rows.FOLDER, *period))

    def _put_minute(self, member: _Member, is_over: bool) -> None:
        if member.minute and (is_over or member.minute.has_news):
            for rows in member.minute.rows():
                self._put(member, rows, member.stored.id, not is_over)
        if is_over:
            member.minute = None

    def _put_lists(self, member: _Member) -> None:
        if member.steps:
            self._put(member, stored_steps(member.steps))
        if member.calls and not member.snapshot.origin.is_summarised:
            self._put(member, stored_calls(member.calls))
        # Fewer can give no verdict, and would only make the store of a short trace larger.
        member.has_outlines |= len(member.outlines) >= FEWEST_STEPS
        if member.outlines and member.has_outlines:
            self._put(member, tables.Outlines(Outline.concat(member.outlines).columns))
            member.outlines = []
        member.steps, member.calls = [], []
        self._put_losses(member)

    def _put_losses(self, member: _Member) -> None:
        for loss in member.losses:
            self._put(member, tables.Losses.of(**asdict(loss)))
        member.losses = ()

    def commit(self, is_last: bool = False) -> None:
        """Make all that was added safe from a crash.

        The table of processes comes last, and only once every row before it is written or
        declared lost. So its times and endings vouch for the other tables.
        """
        done = set()
        for member in self._members.values():
            if is_last and not member.stored.has_ended:  # as when a hub is stopped
                member.stored.has_ended = True
                member.snapshot = structs.replace(member.snapshot, outlives_agent=True)
            if member.stored.has_ended and (is_last or not member.standing.may_change):
                done.add(member)
            self._put_lists(member)
            self._put_minute(member, member in done)
        # What went wrong takes a few kilobytes, and at the end is worth the disk's reserve.
        written = [self._write(table, is_last) for table in (*_OF_DIGESTS, *_OF_RANKS, tables.Kept)]
        written.append(self._write(tables.Incidents, is_last, uses_reserve=is_last))
        has_worked = self._activities.commit() and all(written)
        for process, member in list(self._members.items()):
            self._put_losses(member)
            self._put(
                member, member.stored.row(member.snapshot), member.stored.id, member not in done
            )
            if member in done:
                del self._members[process]
        has_told = self._write(tables.Losses, is_last, uses_reserve=is_last)
        if has_told and (is_last or all(written)):
            self.has_news = not self._write(tables.Processes, is_last, uses_reserve=is_last)
        else:
            self.has_news = True
            self._give_up(tables.Processes, is_last)
        if not self.has_news and not self._members:
            self._drafts.mark_as_finished()
        has_worked &= not self.has_news
        if has_worked and self._is_failing:
            self._is_failing = False
            self._observers.log("writing the store again")
        if level := self.retention.enforce(self._drafts.published, self._activities.open_bytes):
            quota = f"{self._quota_bytes / 1e6:g} MB"
            self._observers.log_once(f"the store gives up {_GIVEN_UP[level]} to stay under {quota}")

    def _write(self, table: type[StoreTable], is_last: bool, uses_reserve: bool = False) -> bool:
        try:
            self._tables[table].commit(uses_reserve)
        except OSError as error:
            self._report(error)
            self._give_up(table, is_last)
            return False
        return True

    def _give_up(self, table: type[StoreTable], is_last: bool) -> None:
        for file in self._tables[table].give_up(everything=is_last):
            loss = Loss(STAGE, f"{table.FOLDER}_lost", UNCOUNTED, file.start_ns, file.end_ns)
            self._ledger.record(loss)
            if self._latest:
                self._put(self._latest, tables.Losses.of(**asdict(loss)))

    def _lose(
        self, owner: StoredProcess, count: int, start_ns: int, end_ns: int, error: OSError
    ) -> None:
        self._report(error)
        self._ledger.record(loss := Loss(STAGE, reason_of(error), count, start_ns, end_ns))
        if member := self._members.get(owner.process):
            member.add_losses(loss)

    def _report(self, error: OSError) -> None:
        if not self._is_failing:
            self._is_failing = True
            text = f"cannot write the store in {self._drafts.folder}: {describe(error)}"
            self._observers.log(f"{text}; dropping and counting until it works", "error")
