"""How far a hub has read, kept in its trace folder for the hub that replaces it."""

import contextlib
import hashlib
import os
from pathlib import Path

import msgspec


class Position(msgspec.Struct):
    created: str  # tells the stream from an earlier one of its name
    first: int  # the sequence number from which the totals count
    last: int  # the latest that the sinks have had
    expected: dict[str, tuple[int, int]] = {}  # next from each publisher, by which a gap is counted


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

    def resume(self, created: str, oldest: int, newest: int) -> Position:
        """Where to read from, given what the stream holds.

        If it still holds all that the last hub counted, that is read again and the totals go on
        where they were. Otherwise they start from zero, and nothing is counted a second time.
        """
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            known = msgspec.json.decode(self._path.read_bytes(), type=Position)
            if known.created == created and 0 < known.first <= known.last + 1 <= newest + 1:
                if known.first >= oldest:
                    return Position(created, known.first, known.last)
                first = max(known.last + 1, oldest)
                return Position(created, first, first - 1, known.expected)
        return Position(created, max(oldest, 1), max(oldest, 1) - 1)

    def save(self, position: Position) -> None:
        """Raises OSError."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_suffix(".new")
        draft.write_bytes(msgspec.json.encode(position))
        draft.replace(self._path)
