"""Turns broker messages into the batches of processes that last. No I/O."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from ...stream.link.steps import STEP_TID
from ...stream.model.batch import Batch
from ...stream.model.digest import Digest
from ...stream.model.kinds import Kind
from ...stream.model.losses import Ledger, Loss
from ...stream.model.process import REPLAY_HOST, SUMMARY_KEY, Process
from ...stream.model.rows import NO_ROWS, Rows
from ...stream.wire.nats.envelopes import decode_message
from ...stream.wire.nats.schema import Envelope, MalformedError, PackedProcess

MAX_PROCESSES = 16_384
SILENT_SECONDS = 120.0
_MAX_PUBLISHERS = 1 << 16
_COLLECTIVES_TID = STEP_TID - 1


class RemoteProcesses:
    def __init__(self, ledger: Ledger, warn: Callable[[str], None]) -> None:
        self._ledger = ledger
        self._warn = warn
        self._declared: deque[Loss] = deque(maxlen=16)
        self.expected: OrderedDict[str, tuple[int, int]] = OrderedDict()  # sequence and activities
        # Not by publisher, so that a process stays itself when its agent is replaced.
        self._known: dict[tuple[str, int, int, int], tuple[Process, int, float]] = {}

    def declare(self, loss: Loss) -> None:
        """An uncounted loss, from any thread. The next batch takes it to the trace files."""
        self._ledger.record(loss)
        self._declared.append(loss)

    def take(self, message: bytes, now_s: float, dropped: int = 0) -> list[Batch]:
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
            if (batch := self._adopt(part, now_s)) is None:
                self._ledger.add("subscribe", "too_many_processes", len(part) or 1)
                continue
            if missed:  # of any process on that host; the first carries the news
                since_ns = self._known.get(_key(batch.process), (0, batch.clock_ns))[1]
                period = min(since_ns, batch.clock_ns), batch.clock_ns
                loss, missed = Loss("subscribe", "missed", missed, *period), 0
                batch = replace(batch, losses=(*batch.losses, loss))
            while self._declared:
                batch = replace(batch, losses=(*batch.losses, self._declared.popleft()))
            if batch.final:
                self._known.pop(_key(batch.process), None)
            else:
                self._known[_key(batch.process)] = batch.process, batch.clock_ns, now_s
            batches.append(batch)
        self._ledger.add("subscribe", "missed", missed)
        return batches

    def _missed_before(self, envelope: Envelope, dropped: int) -> int | None:
        """How many activities were lost before this message. None if it is a duplicate."""
        own = envelope.sequence, envelope.sent_before
        sequence, activities = self.expected.get(
            envelope.publisher, (own[0], max(own[1] - dropped, 0))
        )
        if envelope.sequence < sequence:
            return None
        self.expected[envelope.publisher] = own[0] + 1, own[1] + envelope.activities
        self.expected.move_to_end(envelope.publisher)
        if len(self.expected) > _MAX_PUBLISHERS:
            self.expected.popitem(last=False)
        return max(envelope.sent_before - activities, 0)

    def _adopt(self, batch: Batch, now_s: float) -> Batch | None:
        told = batch.process
        if _key(told) not in self._known and len(self._known) >= MAX_PROCESSES:
            return None
        process = self._known.get(_key(told), (told,))[0]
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
        return replace(batch, process=process, rows=rows)

    def expire(self, now_s: float) -> Iterator[Batch]:
        """Ends the processes of hosts that have been silent for too long."""
        for key, (process, clock_ns, heard_s) in list(self._known.items()):
            if now_s - heard_s > SILENT_SECONDS:
                del self._known[key]
                self._warn(f"{process.host} has sent nothing for {SILENT_SECONDS:g} s")
                yield Batch(
                    process, NO_ROWS, clock_ns, final=True, digest=Digest(clock_ns, clock_ns)
                )


def _key(process: Process) -> tuple[str, int, int, int]:
    """A live process can learn its rank late. Replayed files may differ in nothing else."""
    return (
        process.host,
        process.pid,
        process.started_ns,
        process.rank * (process.host == REPLAY_HOST),
    )


def _outline(process: Process, digest: Digest | None) -> Rows:
    """The steps and collectives of a summary, as something to draw and to write."""
    if digest is None:
        return NO_ROWS
    steps = [(f"ProfilerStep#{one.number}", one.start_ns, one.end_ns) for one in digest.steps]
    calls = [(one.name, one.start_ns, one.end_ns) for one in digest.collectives]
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
