"""How far a hub has read, kept in its trace folder for the hub that replaces it."""

import hashlib
import os
import time
from pathlib import Path

import msgspec

from ...stream.model.losses import UNCOUNTED, Loss
from .silence import SavedProcess


class Position(msgspec.Struct):
    created: str  # tells the stream from an earlier one of its name
    first: int  # the sequence number from which the totals count
    last: int  # the latest that the sinks have had
    expected: dict[str, tuple[int, int]] = {}  # next from each publisher, by which a gap is counted
    last_ns: int = 0  # when the hub last had all that the stream held
    living: list[SavedProcess] = []  # one that has died since will never be heard of again


class PositionFile:
    def __init__(self, folder: Path, subject: str) -> None:
        name = hashlib.blake2s(subject.encode(), digest_size=6).hexdigest()
        self._path = folder / f".hub-{name}.json"

    @property
    def exists(self) -> bool:
        return os.path.exists(self._path)

    @property
    def is_among_others(self) -> bool:
        return not self.exists and any(self._path.parent.glob(".hub-*.json"))

    def resume(self, created: str, oldest: int, newest: int) -> tuple[Position, Loss | None]:
        """Where to read from, given what the stream holds, and what it no longer holds.

        If it still holds all that the last hub counted, that is read again and the totals go on
        where they were. Otherwise they start from zero, and nothing is counted a second time.
        """
        first = max(oldest, 1)
        try:
            known = msgspec.json.decode(self._path.read_bytes(), type=Position)
            last_ns = min(known.last_ns or self._path.stat().st_mtime_ns, time.time_ns())
        except (OSError, ValueError, msgspec.DecodeError):
            return Position(created, first, first - 1), None
        if known.created != created or not 0 < known.first <= known.last + 1 <= newest + 1:
            reason = "stream_replaced"
        elif known.first >= oldest:
            return Position(created, known.first, known.last, last_ns=last_ns), None
        else:
            reason, first = "expired" * (oldest > known.last + 1), max(known.last + 1, oldest)
        # Only a host that publishes again shows how many of its own are missing.
        loss = Loss("subscribe", reason, UNCOUNTED, last_ns, time.time_ns()) if reason else None
        return Position(created, first, first - 1, known.expected, last_ns, known.living), loss

    def save(self, position: Position) -> None:
        """Raises OSError."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_suffix(".new")
        draft.write_bytes(msgspec.json.encode(position))
        draft.replace(self._path)
