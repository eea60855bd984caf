"""Turns broker messages into the batches of processes that last. No I/O."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from ...stream.columns.recent import Recent
from ...stream.link.steps import STEP_TID
from ...stream.model.batch import Batch
from ...stream.model.digest import Digest
from ...stream.model.kinds import Kind
from ...stream.model.losses import Ledger, Loss
from ...stream.model.process import REPLAY_HOST, SUMMARY_KEY, Process
from ...stream.model.rows import NO_ROWS, Rows
from ...stream.model.snapshot import snapshot_of
from ...stream.wire.nats.envelopes import decode_message
from ...stream.wire.nats.schema import Envelope, MalformedError, PackedProcess
from .silence import SILENT_SECONDS, Heard, SavedProcess

MAX_PROCESSES = 16_384
_MOST_SAVED = 1024
_MAX_PUBLISHERS = 1 << 16
_COLLECTIVES_TID = STEP_TID - 1
_Key = tuple[str, int, int, int]


class RemoteProcesses:
    def __init__(self, ledger: Ledger, warn: Callable[[str], None]) -> None:
        self._ledger = ledger
        self._warn = warn
        self._declared: deque[Loss] = deque(maxlen=16)
        self.expected = Recent[str, tuple[int, int]](_MAX_PUBLISHERS)  # sequence and activities
        # Not by publisher, so that a process stays itself when its agent is replaced.
        self._known: dict[_Key, Heard] = {}  # the least recently heard comes first
        self._silent = Recent[_Key, int](MAX_PROCESSES)  # the clocks of those that we have ended
        self._seats = Recent[tuple[str, int], _Key](MAX_PROCESSES)  # by job and rank

    def declare(self, loss: Loss) -> None:
        """An uncounted loss, from any thread. The next batch takes it to the trace files."""
        self._ledger.record(loss)
        self._declared.append(loss)

    def take(
        self, message: bytes, now_s: float, dropped: int = 0, sent_ns: int = 0, subject: str = ""
    ) -> list[Batch]:
        """`sent_ns` is when the broker got it, and `subject` the filter by which it came."""
        try:
            envelope, parts = decode_message(message)
        except MalformedError as error:
            self._ledger.add("subscribe", "bad_message", 1)
            self._warn(f"skipped a message from NATS: {error}")
            return []
        if (missed := self._missed_before(envelope, dropped)) is None:
            return []
        batches = []
        for part in parts:
            if (batch := self._adopt(part)) is None:
                self._ledger.add("subscribe", "too_many_processes", len(part) or 1)
                continue
            if missed:  # of any process on that host; the first carries the news
                known = self._known.get(key := _key(batch.process))
                since_ns = known.clock_ns if known else self._silent.get(key, batch.clock_ns)
                period = min(since_ns, batch.clock_ns), batch.clock_ns
                loss, missed = Loss("subscribe", "missed", missed, *period), 0
                batch = replace(batch, losses=(*batch.losses, loss))
            while self._declared:
                batch = replace(batch, losses=(*batch.losses, self._declared.popleft()))
            heard = Heard(
                batch.process, envelope.publisher, subject, batch.clock_ns, sent_ns, now_s
            )
            batches += [*self._note(heard, batch.final), batch]
        self._ledger.add("subscribe", "missed", missed)
        return batches

    def _missed_before(self, envelope: Envelope, dropped: int) -> int | None:
        """How many activities were lost before this message. None if it is a duplicate."""
        if_first = envelope.sequence, max(envelope.sent_before - dropped, 0)
        sequence, activities = self.expected.get(envelope.publisher, if_first)
        if envelope.sequence < sequence:
            return None
        sent = envelope.sent_before + envelope.activities
        self.expected[envelope.publisher] = envelope.sequence + 1, sent
        return max(envelope.sent_before - activities, 0)

    def _adopt(self, batch: Batch) -> Batch | None:
        told = batch.process
        if _key(told) not in self._known and len(self._known) >= MAX_PROCESSES:
            return None
        process = known.process if (known := self._known.get(_key(told))) else told
        for name in PackedProcess.__struct_fields__:
            setattr(process, name, getattr(told, name))
        process.origin, process.pid_names[process.pid] = told.origin, process.name
        process.command = told.command or process.command
        if told.origin.is_summarised:
            told.header = {SUMMARY_KEY: True}
        if told.header and told.header != process.header:
            process.header = told.header
        for lane, name in list(told.thread_names.items()):
            if process.thread_names.get(lane) != name:
                process.name_thread(*lane, name)
        rows = _outline(process, batch.digest) if told.origin.is_summarised else batch.rows
        snapshot = snapshot_of(process, rows, batch.open_spans)
        return replace(batch, process=process, rows=rows, snapshot=snapshot)

    def _note(self, heard: Heard, is_final: bool) -> list[Batch]:
        """Returns the end of the process that this one has replaced, if there is one."""
        process, key = heard.process, _key(heard.process)
        if self._silent.pop(key, None) is not None:
            self._warn(f"{process.host} is heard again, and its processes go on")
        self._known.pop(key, None)
        if not is_final:
            self._known[key] = heard
        if process.helper or (process.world_size or 0) < 2:
            return []
        seat = process.job, process.rank
        holder = self._known.get(self._seats.get(seat, key), heard)
        if holder.process.helper or (holder.process.job, holder.process.rank) != seat:
            holder = heard  # it has learned its place since
        # One that has been heard since the newcomer began is alive, and only has the same names.
        is_gone = (
            holder.sent_ns < heard.started_ns
            and heard.sent_ns - holder.sent_ns > holder.quiet_s * 1e9
        )
        if holder is heard or is_gone:
            self._seats[seat] = key
        return [self._end(holder, heard.sent_ns, "a rank of it was restarted")] if is_gone else []

    def _end(self, heard: Heard, now_ns: int, when: str) -> Batch:
        del self._known[key := _key(heard.process)]
        self._silent[key] = heard.clock_ns
        self._warn(
            f"{heard.process.host} has gone silent, and {when}; "
            "what its processes had not sent is missing and uncounted"
        )
        return heard.last_batch(now_ns)

    def expire(self, now_s: float, now_ns: int) -> list[Batch]:
        """Ends the processes that have been silent for too long."""
        silent = [heard for heard in self._known.values() if now_s - heard.heard_s > SILENT_SECONDS]
        return [self._end(heard, now_ns, f"{SILENT_SECONDS:g} s have passed") for heard in silent]

    def in_doubt(self, since_s: float, now_s: float) -> bool:
        """Whether a process has not been heard since then, and a few seconds would tell why."""
        return any(
            heard.heard_s < since_s and heard.speaks_often and not heard.is_overdue(now_s)
            for heard in self._known.values()
        )

    def finish(self, now_s: float, now_ns: int) -> list[Batch]:
        """Ends the processes that are silent as the hub ends. The others go on without it."""
        known = self._known.values()
        # A helper's summaries are too rare to tell by, so it shares the fate of its agent.
        gone = {heard.publisher for heard in known if heard.is_overdue(now_s)} - {
            heard.publisher for heard in known if heard.speaks_often and not heard.is_overdue(now_s)
        }
        silent = [heard for heard in known if heard.is_overdue(now_s) or heard.publisher in gone]
        return [self._end(heard, now_ns, "the hub is ending") for heard in silent]

    def saved(self, subject: str) -> list[SavedProcess]:
        """If they are many, those that have been silent for longest."""
        own = (heard for heard in self._known.values() if heard.subject == subject)
        return [heard.saved() for heard in itertools.islice(own, _MOST_SAVED)]

    def restore(self, processes: list[SavedProcess], subject: str, now_s: float) -> None:
        for saved in processes[: max(MAX_PROCESSES - len(self._known), 0)]:
            heard = Heard.restored(saved, subject, now_s)
            if self._known.setdefault(key := _key(heard.process), heard) is heard:
                if not heard.process.helper:
                    self._seats.setdefault((heard.process.job, heard.process.rank), key)


def _key(process: Process) -> _Key:
    """A live process can learn its rank late. Replayed files may differ in nothing else."""
    rank = process.rank if process.host == REPLAY_HOST else 0
    return process.host, process.pid, process.started_ns, rank


def _outline(process: Process, digest: Digest | None) -> Rows:
    """The steps and collectives of a summary, as something to draw and to write."""
    if digest is None:
        return NO_ROWS
    steps = [(f"ProfilerStep#{step.number}", step.start_ns, step.end_ns) for step in digest.steps]
    calls = [(call.name, call.start_ns, call.end_ns) for call in digest.collectives]
    parts = []
    for spans, kind, category, tid, lane in (
        (steps, Kind.USER_ANNOTATION, Kind.USER_ANNOTATION.label, STEP_TID, "steps"),
        (calls, Kind.OTHER, "collective", _COLLECTIVES_TID, "collectives"),
    ):
        if spans:
            process.thread_names[process.pid, tid] = lane
            names, starts, ends = zip(*spans, strict=True)
            place = {"kind": kind, "category": category, "pid": process.pid, "tid": tid}
            parts.append(Rows.of(name=names, start_ns=starts, end_ns=ends, **place))
    return Rows.concat(parts)
