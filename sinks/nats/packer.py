"""Gathers batches into numbered messages, by subject. No I/O."""

import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakSet

from ...stream.analysis.tables.trimming import trimmed
from ...stream.columns.recent import Recent
from ...stream.config.broker import subject_of
from ...stream.model.batch import Batch, coalesced
from ...stream.model.digest import Digest
from ...stream.model.outline import MANY_RANKS
from ...stream.model.process import Process
from ...stream.model.rows import NO_ROWS
from ...stream.wire.nats.envelopes import MAX_BYTES, EncodedEntry, encode_entries, encode_message

NAMES_IN_A_SUMMARY = 16  # of each table; the rest add up under `other`
_HELPER_NS = 30 * 10**9  # between the summaries of a launcher or a DataLoader worker
_OF_MANY_NS = 7 * 10**9  # so that a rank of a large job sends every other one
_MAX_SUBJECTS = 4096
_LEAST_BYTES = 4096


class Message(NamedTuple):
    subject: str
    publisher: str
    sequence: int
    data: bytes  # empty if it was too large to make
    activities: int
    after_batches: int = 0  # how many batches were packed into earlier messages


class _Series:
    def __init__(self) -> None:
        self.publisher = secrets.token_hex(8)
        self.sequence = self.sent = 0


def _is_one_of_many(batch: Batch) -> bool:
    return (batch.snapshot.world_size or 0) > MANY_RANKS and not batch.snapshot.helper


def _is_due(batch: Batch) -> bool:
    """Most of what a summary costs a hub does not depend on the time that it covers."""
    digest, is_helper = batch.digest, batch.snapshot.helper
    if not (is_helper or _is_one_of_many(batch)):
        return True
    if not digest or digest.incidents or (digest.hang and not is_helper):
        return bool(digest)
    return digest.end_ns - digest.start_ns > (_HELPER_NS if is_helper else _OF_MANY_NS)


class Packer:
    def __init__(self, is_summary: bool) -> None:
        self._is_summary, self._most_bytes = is_summary, MAX_BYTES
        self._series = Recent[str, _Series](_MAX_SUBJECTS)
        self._stepping = WeakSet[Process]()
        self._waiting: dict[Process, Batch] = {}

    def limit_to(self, size: int) -> None:
        """Make later messages no larger than this before compression, within reason."""
        self._most_bytes = max(min(size, self._most_bytes), _LEAST_BYTES)

    def pack(self, batches: list[Batch]) -> Iterator[Message]:
        by_subject: dict[str, list[EncodedEntry]] = {}
        for batch in self._summaries(batches) if self._is_summary else coalesced(batches):
            pieces = by_subject.setdefault(subject_of(batch.snapshot.job, batch.snapshot.host), [])
            pieces += encode_entries(batch, self._is_summary, self._most_bytes)
        for subject, pieces in by_subject.items():
            held: list[EncodedEntry] = []
            size = 0
            for piece in pieces:
                if not piece.data:
                    yield self._message(subject, [piece])._replace(data=b"")
                    continue
                if held and size + len(piece.data) > self._most_bytes:
                    yield self._message(subject, held)
                    held, size = [], 0
                held.append(piece)
                size += len(piece.data)
            if held:
                yield self._message(subject, held)

    def _summaries(self, batches: list[Batch]) -> Iterator[Batch]:
        for batch in coalesced([replace(batch, rows=NO_ROWS) for batch in batches]):
            if (earlier := self._waiting.pop(batch.process, None)) is not None:
                (batch,) = coalesced([earlier, batch])
            if digest := batch.digest:
                batch = replace(batch, digest=self._brief(batch, digest))
            if batch.final or _is_due(batch):
                yield batch
                continue
            self._waiting[batch.process] = batch
            if not batch.snapshot.helper:  # or the hub would take it for dead
                yield replace(batch, losses=(), digest=None)

    def _brief(self, batch: Batch, digest: Digest) -> Digest:
        if digest.steps and _is_one_of_many(batch):
            self._stepping.add(batch.process)
        # A hub could not match every call of so many. It has the outlines instead.
        calls = [] if batch.process in self._stepping else digest.collectives
        return replace(digest, tables=trimmed(digest.tables, NAMES_IN_A_SUMMARY), collectives=calls)

    def _message(self, subject: str, pieces: list[EncodedEntry]) -> Message:
        own = self._series[subject] = self._series.get(subject) or _Series()
        data = encode_message(own.publisher, own.sequence, own.sent, pieces)
        activities = sum(piece.activities for piece in pieces)
        own.sequence, own.sent = own.sequence + 1, own.sent + activities
        return Message(subject, own.publisher, own.sequence, data, activities)
