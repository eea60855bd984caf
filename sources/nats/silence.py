"""When a remote process was last heard of, and what is lost if it is never heard again. No I/O."""

from dataclasses import dataclass

import msgspec

from ...stream.model.batch import Batch
from ...stream.model.digest import Digest
from ...stream.model.losses import UNCOUNTED, Loss
from ...stream.model.process import Process
from ...stream.model.rows import LATEST_NS, NO_ROWS
from ...stream.wire.nats.envelopes import pack_process, unpack_process
from ...stream.wire.nats.schema import PackedProcess, Time, Word

SILENT_SECONDS = 120.0
# A living process is heard more often than this: by its stream, its summary or a helper's summary.
_QUIET_SECONDS, _SUMMARY_QUIET_SECONDS, _HELPER_QUIET_SECONDS = 6.0, 12.0, 45.0
_HELD_BACK_NS = 6 * 10**9  # by its agent: stacks, and records that wait for a link


class SavedProcess(msgspec.Struct, array_like=True):
    """A living process, for the hub that replaces this one."""

    process: PackedProcess
    is_summary: bool
    publisher: Word
    clock_ns: Time
    sent_ns: Time


@dataclass
class Heard:
    process: Process
    publisher: str
    subject: str  # the filter by which it came
    clock_ns: int  # its own
    sent_ns: int  # the broker's time
    heard_s: float  # the hub's, which stands still while the hub cannot hear

    @property
    def quiet_s(self) -> float:
        """A silence that is longer than any of a healthy process."""
        if not self.process.origin.is_summarised:
            return _QUIET_SECONDS
        return _HELPER_QUIET_SECONDS if self.process.helper else _SUMMARY_QUIET_SECONDS

    @property
    def speaks_often(self) -> bool:
        return self.quiet_s < _HELPER_QUIET_SECONDS

    def is_overdue(self, now_s: float) -> bool:
        return now_s - self.heard_s > self.quiet_s

    @property
    def started_ns(self) -> int:
        """On the broker's clock, since those of two hosts need not agree."""
        return self.sent_ns - max(self.clock_ns - self.process.started_ns, 0)

    def last_batch(self, now_ns: int) -> Batch:
        """Its end, which declares the time since it was heard, on its own clock."""
        process, clock_ns = self.process, self.clock_ns
        since_ns = max(clock_ns - process.gpu_lag_ns - _HELD_BACK_NS, process.started_ns)
        until_ns = min(clock_ns + max(now_ns - self.sent_ns, 0), LATEST_NS)
        loss = Loss("hub", "host_silent", UNCOUNTED, min(since_ns, clock_ns), until_ns)
        digest = Digest(clock_ns, clock_ns)
        return Batch(process, NO_ROWS, clock_ns, losses=(loss,), final=True, digest=digest)

    def saved(self) -> SavedProcess:
        process, is_summary = pack_process(self.process), self.process.origin.is_summarised
        return SavedProcess(process, is_summary, self.publisher, self.clock_ns, self.sent_ns)

    @staticmethod
    def restored(saved: SavedProcess, subject: str, now_s: float) -> "Heard":
        process = unpack_process(saved.process, saved.is_summary)
        return Heard(process, saved.publisher, subject, saved.clock_ns, saved.sent_ns, now_s)
